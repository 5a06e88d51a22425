package cli

import (
	"context"
	"io"
	"net/http"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/slack"
)

const slackChannelHelp = "`ID` of the Slack channel that a Slack app posts in"

type slackTokenSources struct{ bot, app secretSource }

func (s *slackTokenSources) registerFlags(flags *pflag.FlagSet) {
	s.bot.registerFlags(flags, "bot-token", "the Slack app's bot token")
	s.app.registerFlags(flags, "app-token", "the Slack app's app-level token")
}

func newAddSlackAppCommand(loader *envLoader) *cobra.Command {
	body := notify.NewChannel{Kind: notify.SlackAppKind}
	body.SetDefaults()
	var tokens slackTokenSources
	cmd := &cobra.Command{
		Use: "add-slack-app NAME", Short: "Add a Slack app, whose messages have Approve and Decline buttons", Args: cobra.ExactArgs(1),
		Long: "Create the app from the output of 'toolgate notifications slack-manifest', and invite it to the Slack channel. " +
			"Everyone in that channel can read the arguments of pending calls.",
		Example: "  toolgate notifications add-slack-app approvers --slack-channel C0123456789 --bot-token-env SLACK_BOT_TOKEN --app-token-env SLACK_APP_TOKEN",
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) (err error) {
			body.Name = args[0]
			if body.BotToken, err = readRequiredSecret(ctx, env, tokens.bot, "Bot token (xoxb-)"); err != nil {
				return err
			}
			if body.AppToken, err = readRequiredSecret(ctx, env, tokens.app, "App-level token (xapp-)"); err != nil {
				return err
			}
			return sendChannelRequest(ctx, env, http.MethodPost, env.Company.BuildPath("/notification-channels"), body, "Added")
		}),
	}
	cmd.Flags().StringVar(&body.SlackChannel, "slack-channel", "", slackChannelHelp)
	cmd.Flags().StringSliceVar(&body.Topics, "topics", body.Topics, topicsHelp)
	tokens.registerFlags(cmd.Flags())
	cobra.CheckErr(cmd.MarkFlagRequired("slack-channel"))
	return cmd
}

func newSlackManifestCommand() *cobra.Command {
	return &cobra.Command{
		Use: "slack-manifest", Short: "Print the manifest from which to create a Slack app", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := io.WriteString(cmd.OutOrStdout(), slack.Manifest)
			return err
		},
	}
}
