package cli

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/execution/notify"
)

const topicsHelp = "topics to subscribe to: approval, attention, or both"

func newNotificationsCommand(loader *envLoader) *cobra.Command {
	listCmd := newListCommand(loader, apiclient.Channels, "List the channels and their failures", "There are no channels.",
		term.NewHeader("NAME", "KIND", "HOST", "TOPICS", "STATUS", "WAITING", "FAILED", "PROBLEM"), func(c notify.Channel) term.Row {
			status := map[bool]string{true: "active", false: "disabled"}[c.Enabled]
			return term.Row{term.Bold.Apply(c.Name), c.Kind, c.Host, strings.Join(c.Topics, ","), colorStatus(status), c.PendingCount, c.FailedCount, term.Red.Apply(cmp.Or(c.AppError, c.LastError))}
		})
	newActionCommand := func(name, help, method, suffix, successMessage string) *cobra.Command {
		return newChannelCommand(loader, name, help, func(ctx context.Context, env *Env, path string) error {
			return sendChannelRequest(ctx, env, method, path+suffix, nil, successMessage)
		})
	}
	cmd := &cobra.Command{Use: "notifications", Aliases: []string{"notify"}, Short: "Send approval requests and alerts to a webhook or Slack"}
	cmd.AddCommand(listCmd, newAddChannelCommand(loader), newSetChannelCommand(loader), newAddSlackAppCommand(loader), newSlackManifestCommand(),
		newChannelCommand(loader, "log", "Show a channel's latest notifications", listNotifications),
		newChannelCommand(loader, "test", "Send a test message to a channel", testChannel),
		newActionCommand("retry", "Send a channel's failed and pending notifications now", http.MethodPost, "/retry", "Retried"),
		newActionCommand("dismiss", "Stop reporting a channel's failed notifications, without sending them", http.MethodPost, "/dismiss", "Dismissed the failures of"),
		newActionCommand("rotate-secret", "Replace a webhook's signing secret; messages are signed with both secrets for 24 hours", http.MethodPost, "/rotate-secret", "Rotated the secret of"),
		newActionCommand("remove", "Remove a channel", http.MethodDelete, "", "Removed"),
	)
	return cmd
}

// newChannelCommand returns a command that looks up the channel in its argument, and calls run with that channel's API path.
func newChannelCommand(loader *envLoader, name, help string, run func(ctx context.Context, env *Env, path string) error) *cobra.Command {
	return newResourceCommand(loader, apiclient.Channels, name+" NAME", help, func(ctx context.Context, env *Env, channel notify.Channel) error {
		return run(ctx, env, "/api/notification-channels/"+string(channel.ID))
	})
}

func sendChannelRequest(ctx context.Context, env *Env, method, path string, body any, successMessage string) error {
	channel, err := env.Client.FetchJSON[notify.Channel](ctx, method, path, body)
	return env.Term.PrintResult(channel, err, func() {
		env.Term.Out.PrintSuccess("%s %s", successMessage, term.Bold.Apply(channel.Name))
		if channel.Secret != "" {
			env.Term.Out.Printf("Its signing secret is shown only once: %s\n", channel.Secret)
		}
	})
}

func newAddChannelCommand(loader *envLoader) *cobra.Command {
	var body notify.NewChannel
	var source secretSource
	var isSlack bool
	body.SetDefaults()
	cmd := &cobra.Command{
		Use: "add NAME", Short: "Add a signed webhook or a Slack incoming webhook", Args: cobra.ExactArgs(1),
		Long:    "A webhook URL is often a credential, so it is read from a variable, a file, standard input or a prompt, and never from the command line.",
		Example: "  toolgate notifications add approvers --slack --url-env SLACK_WEBHOOK_URL",
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) (err error) {
			if body.Name, body.Kind = args[0], "webhook"; isSlack {
				body.Kind = "slack"
			}
			if body.URL, err = readRequiredSecret(ctx, env, source, "URL of "+body.Name); err != nil {
				return err
			}
			return sendChannelRequest(ctx, env, http.MethodPost, env.Company.BuildPath("/notification-channels"), body, "Added")
		}),
	}
	cmd.Flags().BoolVar(&isSlack, "slack", false, "the URL is a Slack incoming webhook")
	cmd.Flags().StringSliceVar(&body.Topics, "topics", body.Topics, topicsHelp)
	source.registerFlags(cmd.Flags(), "url", "the webhook URL")
	return cmd
}

func newSetChannelCommand(loader *envLoader) *cobra.Command {
	var source secretSource
	var tokens slackTokenSources
	var enabled bool
	var patch struct {
		URL          string   `json:"url,omitzero"`
		Topics       []string `json:"topics,omitzero"`
		Enabled      *bool    `json:"enabled,omitzero"`
		SlackChannel string   `json:"slackChannel,omitzero"`
		notify.SlackTokens
	}
	var cmd *cobra.Command
	cmd = newChannelCommand(loader, "set", "Update, enable or disable a channel", func(ctx context.Context, env *Env, path string) (err error) {
		if patch.URL, err = readOptionalSecret(ctx, env, source); err != nil {
			return err
		}
		if patch.BotToken, err = readOptionalSecret(ctx, env, tokens.bot); err != nil {
			return err
		}
		if patch.AppToken, err = readOptionalSecret(ctx, env, tokens.app); err != nil {
			return err
		}
		if cmd.Flags().Changed("enabled") {
			patch.Enabled = &enabled
		}
		return sendChannelRequest(ctx, env, http.MethodPatch, path, patch, "Updated")
	})
	cmd.Flags().StringSliceVar(&patch.Topics, "topics", nil, topicsHelp)
	cmd.Flags().BoolVar(&enabled, "enabled", false, "enable the channel, or disable it with --enabled=false")
	source.registerFlags(cmd.Flags(), "url", "the new URL")
	cmd.Flags().StringVar(&patch.SlackChannel, "slack-channel", "", slackChannelHelp)
	tokens.registerFlags(cmd.Flags())
	cmd.MarkFlagsOneRequired("topics", "enabled", "url-env", "url-file", "slack-channel", "bot-token-env", "bot-token-file", "app-token-env", "app-token-file")
	return cmd
}

func listNotifications(ctx context.Context, env *Env, channelPath string) error {
	list, err := env.Client.Get[notify.NotificationList](ctx, channelPath+"/notifications?limit=50")
	header := term.NewHeader("AGE", "TYPE", "STATUS", "ATTEMPTS", "PROBLEM")
	return env.Term.PrintList(list.Notifications, err, "The channel has no notifications.", header, func(n notify.Notification) term.Row {
		return term.Row{term.FormatAge(n.CreatedAt), n.Type, colorStatus(n.Status), n.Attempts, term.Red.Apply(n.LastError)}
	})
}

func testChannel(ctx context.Context, env *Env, channelPath string) error {
	result, err := env.Client.Post[notify.TestResult](ctx, channelPath+"/test", nil)
	err = env.Term.PrintResult(result, err, func() {
		if result.Sent {
			env.Term.Out.PrintSuccess("The test message was sent")
		}
	})
	if err == nil && !result.Sent {
		return newExitError(exitError, "the test message was not sent: %s", result.LastError)
	}
	return err
}
