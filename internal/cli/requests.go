package cli

import (
	"context"
	"encoding/json/jsontext"
	"net/http"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
)

// sendChange sends a request, and prints "verb name" if it succeeds. With --json it prints the response instead.
func sendChange(ctx context.Context, env *Env, method, path string, body any, verb, name string) error {
	response, err := env.Client.FetchJSON[jsontext.Value](ctx, method, path, body)
	return env.Term.PrintResult(response, err, func() { env.Term.Out.PrintSuccess("%s %s", verb, term.Bold.Apply(name)) })
}

// newResourceArgsCommand is newResourceCommand for a command with further arguments, which run receives. validateArgs counts all of them.
func newResourceArgsCommand[T any](loader *envLoader, resource apiclient.Resource[T], usage, help string, validateArgs cobra.PositionalArgs,
	run func(ctx context.Context, env *Env, item T, args []string) error) *cobra.Command {
	return &cobra.Command{
		Use: usage, Short: help, Args: validateArgs, ValidArgsFunction: completeFirstArg(completeNames(loader, resource)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			item, err := resource.Find(ctx, env.Company, args[0])
			if err != nil {
				return err
			}
			return run(ctx, env, item, args[1:])
		}),
	}
}

// fieldFlag is a string flag that sets one field of a request body.
type fieldFlag struct{ name, field, usage string }

// addFieldFlags adds flags to cmd. The returned function gives the fields of the flags that are set.
func addFieldFlags(cmd *cobra.Command, flags ...fieldFlag) (readFields func() apiclient.Fields) {
	for _, flag := range flags {
		cmd.Flags().String(flag.name, "", flag.usage)
	}
	return func() apiclient.Fields {
		fields := apiclient.Fields{}
		for _, flag := range flags {
			if parsed := cmd.Flags().Lookup(flag.name); parsed.Changed {
				fields[flag.field] = parsed.Value.String()
			}
		}
		return fields
	}
}

// newUpdateCommand returns a command that patches an object of resource with the fields of the flags that are set. It requires at least one.
func newUpdateCommand[T any](loader *envLoader, resource apiclient.Resource[T], usage, help string, buildPath func(*Env, T) string, flags ...fieldFlag) *cobra.Command {
	var readFields func() apiclient.Fields
	cmd := newResourceCommand(loader, resource, usage, help, func(ctx context.Context, env *Env, item T) error {
		_, name := resource.Identify(item)
		return sendChange(ctx, env, http.MethodPatch, buildPath(env, item), readFields(), "Saved", name)
	})
	readFields = addFieldFlags(cmd, flags...)
	var names []string
	for _, flag := range flags {
		names = append(names, flag.name)
	}
	cmd.MarkFlagsOneRequired(names...)
	return cmd
}
