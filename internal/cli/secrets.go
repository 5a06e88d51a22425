package cli

import (
	"context"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/secrets"
)

func newSecretsCommand(loader *envLoader) *cobra.Command {
	listCmd := newListCommand(loader, apiclient.Secrets, "List the secrets, without their values", "There are no secrets.",
		term.NewHeader("NAME", "VERSION", "CHANGED"), func(s secrets.Secret) term.Row {
			return term.Row{term.Bold.Apply(s.Name), s.LatestVersion, term.FormatAge(s.UpdatedAt) + " ago"}
		})
	var source secretSource
	setCmd := &cobra.Command{
		Use: "set NAME", Short: "Create or rotate a secret", Args: cobra.ExactArgs(1), ValidArgsFunction: completeFirstArg(completeNames(loader, apiclient.Secrets)),
		Long:    "Reads the value from a variable, a file, standard input or a prompt, and never from the command line.",
		Example: "  toolgate secrets set wiki-key\n  toolgate secrets set wiki-key --from-env WIKI_KEY",
		RunE:    loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error { return setSecret(ctx, env, args[0], source) }),
	}
	source.registerFlags(setCmd.Flags(), "from", "the value")
	setCmd.MarkFlagsMutuallyExclusive("from-env", "from-file")
	cmd := &cobra.Command{Use: "secrets", Aliases: []string{"secret"}, Short: "Store the secrets that a configuration file refers to"}
	cmd.AddCommand(listCmd, setCmd, newResourceCommand(loader, apiclient.Secrets, "delete NAME", "Erase a secret", func(ctx context.Context, env *Env, s secrets.Secret) error {
		return sendChange(ctx, env, http.MethodDelete, "/api/secrets/"+string(s.ID), nil, "Erased", s.Name)
	}))
	return cmd
}

func setSecret(ctx context.Context, env *Env, name string, source secretSource) error {
	existing, err := apiclient.Secrets.List(ctx, env.Company)
	if err != nil {
		return err
	}
	value, err := readRequiredSecret(ctx, env, source, "Value of "+name)
	if err != nil {
		return err
	}
	path, body := env.Company.BuildPath("/secrets"), apiclient.Fields{"name": name, "value": value}
	if index := slices.IndexFunc(existing, func(s secrets.Secret) bool { return s.Name == name }); index >= 0 {
		path, body = "/api/secrets/"+string(existing[index].ID)+"/rotate", apiclient.Fields{"value": value}
	}
	stored, err := env.Client.Post[secrets.Secret](ctx, path, body)
	return env.Term.PrintResult(stored, err, func() {
		env.Term.Out.PrintSuccess("Stored version %d of %s", stored.LatestVersion, term.Bold.Apply(name))
	})
}

// secretSource is the environment variable or file that contains a secret.
// No flag takes the secret itself, because other OS users can read a process's command line.
type secretSource struct{ variable, path string }

func (s *secretSource) registerFlags(flags *pflag.FlagSet, prefix, description string) {
	flags.StringVar(&s.variable, prefix+"-env", "", "read "+description+" from the environment variable `NAME`")
	flags.StringVar(&s.path, prefix+"-file", "", "read "+description+" from a `file`, or - for standard input")
}

// readOptionalSecret returns "" if source is zero.
func readOptionalSecret(ctx context.Context, env *Env, source secretSource) (secret string, err error) {
	switch {
	case source.variable != "":
		secret = os.Getenv(source.variable)
	case source.path != "":
		secret, err = env.Term.ReadFile(ctx, source.path)
	default:
		return "", nil
	}
	if secret = strings.TrimSpace(secret); err == nil && secret == "" {
		// The message omits the name, because the user may have passed the secret as the flag's value.
		err = newExitError(exitUsage, "the variable or file that should contain the secret is empty or not set")
	}
	return secret, err
}

// readRequiredSecret reads source. If source is zero, it reads stdin, with label as the prompt if stdin is a terminal.
func readRequiredSecret(ctx context.Context, env *Env, source secretSource, label string) (string, error) {
	if source == (secretSource{}) {
		if env.Term.IsStdinTerminal {
			return env.Term.PromptSecret(ctx, label)
		}
		source.path = "-"
	}
	return readOptionalSecret(ctx, env, source)
}
