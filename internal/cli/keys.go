package cli

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/platform/ids"
)

func newKeysCommand(loader *envLoader) *cobra.Command {
	var agentName string
	// newKeyCommand calls run with the path of the key collection: the agent's if --agent is set, and otherwise the user's.
	newKeyCommand := func(usage, help string, argCount int, run func(ctx context.Context, env *Env, path string, args []string) error) *cobra.Command {
		cmd := &cobra.Command{Use: usage, Short: help, Args: cobra.ExactArgs(argCount)}
		cmd.RunE = loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			if !cmd.Flags().Changed("agent") {
				return run(ctx, env, "/api/board-api-keys", args)
			}
			agent, err := apiclient.Agents.Find(ctx, env.Company, agentName) // an empty name is an error, and does not select the user's keys
			if err != nil {
				return err
			}
			return run(ctx, env, buildAgentPath(env, agent)+"/keys", args)
		})
		addResourceFlag(cmd, loader, apiclient.Agents, &agentName, "agent", "a", "use the keys of the agent with this `name`, instead of your own")
		return cmd
	}
	cmd := &cobra.Command{Use: "keys", Aliases: []string{"key"}, Short: "Manage your API keys, or those of an agent"}
	cmd.AddCommand(
		newKeyCommand("list", "List the keys that are not revoked", 0, printKeys),
		newKeyCommand("create NAME", "Create a key, and print it once", 1, createKey),
		newKeyCommand("revoke KEY", "Revoke a key, by name or ID", 1, revokeKey),
	)
	return cmd
}

func listUnrevokedKeys(ctx context.Context, env *Env, path string) ([]identity.Key, error) {
	keys, err := env.Client.Get[[]identity.Key](ctx, path)
	return slices.DeleteFunc(keys, func(k identity.Key) bool { return k.RevokedAt != nil }), err
}

func printKeys(ctx context.Context, env *Env, path string, _ []string) error {
	keys, err := listUnrevokedKeys(ctx, env, path)
	return env.Term.PrintList(keys, err, "There are no keys.", term.NewHeader("ID", "CREATED", "LAST USED", "NAME"), func(k identity.Key) term.Row {
		return term.Row{k.ID, k.CreatedAt.Local().Format(time.DateOnly), formatOptionalDate(k.LastUsedAt), term.Bold.Apply(k.Name)}
	})
}

func createKey(ctx context.Context, env *Env, path string, args []string) error {
	key, err := env.Client.Post[identity.MintedKey](ctx, path, apiclient.Fields{"name": args[0]})
	return env.Term.PrintResult(key, err, func() {
		env.Term.Err.PrintSuccess("Created the key %s. It is not shown again", term.Bold.Apply(key.Name))
		env.Term.Out.Printf("%s\n", key.Token)
	})
}

func revokeKey(ctx context.Context, env *Env, path string, args []string) error {
	keys, err := listUnrevokedKeys(ctx, env, path)
	if err != nil {
		return err
	}
	key, err := apiclient.FindUnique("key", args[0], keys, func(k identity.Key) (ids.UUID, string) { return k.ID, k.Name })
	if err != nil {
		return err
	}
	return sendChange(ctx, env, http.MethodDelete, path+"/"+string(key.ID), nil, "Revoked the key", key.Name)
}
