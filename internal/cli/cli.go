// Package cli implements the client commands, which call a running Toolgate instance through its public API.
package cli

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
)

// NewCommands returns the client commands, to be added to the root command.
func NewCommands(host Host) []*cobra.Command {
	loader := &envLoader{host: host}
	var commands []*cobra.Command
	for _, newCommand := range []func(*envLoader) *cobra.Command{
		newConnectCommand, newApprovalsCommand, newCallCommand, newToolsCommand, newPolicyCommand, newLabelsCommand, newAuditCommand, newStatusCommand,
		newGatewaysCommand, newClientsCommand, newTokensCommand, newHookCommand, newSecretsCommand, newNotificationsCommand, newExportCommand, newPlanCommand, newApplyCommand,
		newRunCommand, newLoginCommand, newLogoutCommand, newDoctorCommand,
		newMembersCommand, newGroupsCommand,
		newAgentsCommand, newKeysCommand, newConnectionsCommand, newIdentitiesCommand, newTemplatesCommand, newRuntimesCommand, newResolveCommand,
		newCompaniesCommand, newWalletsCommand,
	} {
		cmd := newCommand(loader)
		cmd.GroupID = clientGroup
		loader.registerFlags(cmd.PersistentFlags())
		// Disable the root's hook, which would set any flag from its variable, such as --prune from TOOLGATE_PRUNE.
		cmd.PersistentPreRun = func(*cobra.Command, []string) {}
		cmd.SetFlagErrorFunc(newUsageError)
		wrapUsageErrors(cmd)
		commands = append(commands, cmd)
	}
	return commands
}

const clientGroup, serverGroup = "client", "server"

// GroupCommands divides root's help into two groups: the client commands, and all other commands.
func GroupCommands(root *cobra.Command) {
	root.AddGroup(&cobra.Group{ID: clientGroup, Title: "Use an instance:"}, &cobra.Group{ID: serverGroup, Title: "Run an instance:"})
	for _, cmd := range root.Commands() {
		cmd.GroupID = cmp.Or(cmd.GroupID, serverGroup)
	}
}

// wrapUsageErrors makes cmd and its subcommands exit with exitUsage on invalid arguments or an unknown subcommand.
func wrapUsageErrors(cmd *cobra.Command) {
	if !cmd.Runnable() {
		cmd.Args, cmd.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	}
	validateArgs := cmd.Args
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if err := cmp.Or(validateArgs(cmd, args), cmd.ValidateFlagGroups()); err != nil {
			return newUsageError(cmd, err)
		}
		return nil
	}
	if cmd.ValidArgsFunction == nil && !cmd.HasSubCommands() {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	for _, subcommand := range cmd.Commands() {
		wrapUsageErrors(subcommand)
	}
}

// newListCommand returns the subcommand "list", which prints every object of resource in a table.
func newListCommand[T any](loader *envLoader, resource apiclient.Resource[T], help, emptyMessage string, header term.Row, formatRow func(T) term.Row) *cobra.Command {
	return &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: help, Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			items, err := resource.List(ctx, env.Company)
			return env.Term.PrintList(items, err, emptyMessage, header, formatRow)
		}),
	}
}

// newResourceCommand returns a command whose only argument is the name or ID of an object of resource. It calls run with that object.
func newResourceCommand[T any](loader *envLoader, resource apiclient.Resource[T], usage, help string, run func(context.Context, *Env, T) error) *cobra.Command {
	return newResourceArgsCommand(loader, resource, usage, help, cobra.ExactArgs(1), func(ctx context.Context, env *Env, item T, _ []string) error {
		return run(ctx, env, item)
	})
}

// statusColors maps statuses, decisions, risk levels and plan actions to their colors.
var statusColors = func() map[string]term.Style {
	colors := map[string]term.Style{}
	for color, statuses := range map[term.Style][]string{
		term.Green:  {"ok", "active", "allow", "allowed", "executed", "create", "discover"},
		term.Yellow: {"require_approval", "ask_first", "asked_first", "pending", "waiting", "write", "high", "outcome_unknown", "changed", "new", "update", "reorder"},
		term.Red:    {"deny", "blocked", "failed", "error", "missing_secret", "rate_limited", "destructive", "critical", "delete"},
	} {
		for _, status := range statuses {
			colors[status] = color
		}
	}
	return colors
}()

func colorStatus(status string) term.StyledText { return statusColors[status].Apply(status) }

func derefString(text *string) string { return *cmp.Or(text, new("")) }
