package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
)

func newAgentsCommand(loader *envLoader) *cobra.Command {
	roleFlag := fieldFlag{"role", "role", "a `label` for what the agent does"}
	createCmd := &cobra.Command{Use: "create NAME", Short: "Create an agent; 'toolgate keys create --agent' gives it a key", Args: cobra.ExactArgs(1)}
	readFields := addFieldFlags(createCmd, roleFlag)
	createCmd.RunE = loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
		fields := readFields()
		fields["name"] = args[0]
		return sendChange(ctx, env, http.MethodPost, env.Company.BuildPath("/agents"), fields, "Created the agent", args[0])
	})
	cmd := &cobra.Command{Use: "agents", Aliases: []string{"agent"}, Short: "Manage agents"}
	cmd.AddCommand(
		newListCommand(loader, apiclient.AllAgents, "List the agents", "There are no agents.", term.NewHeader("ID", "STATUS", "ROLE", "NAME"),
			func(a identity.Agent) term.Row {
				return term.Row{a.ID, colorStatus(a.Status), a.Role, term.Bold.Apply(a.Name)}
			}),
		createCmd,
		newUpdateCommand(loader, apiclient.AllAgents, "update AGENT", "Change an agent's name, role or status", buildAgentPath,
			fieldFlag{"name", "name", "the new `name`"}, roleFlag, fieldFlag{"status", "status", "the `status`: active, paused, or terminated, which revokes its keys"}),
	)
	return cmd
}

func buildAgentPath(_ *Env, agent identity.Agent) string { return "/api/agents/" + string(agent.ID) }
