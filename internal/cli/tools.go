package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/testcall"
)

// toolWithAccess is a tool and, if --agent is set, that agent's access to it.
type toolWithAccess struct {
	catalog.Entry
	Access string `json:"access,omitzero"`
}

func newToolsCommand(loader *envLoader) *cobra.Command {
	var connection, agent string
	var review reviewFlags
	var listsAllKinds bool
	cmd := &cobra.Command{
		Use: "tools [TOOL]", Short: "List the tools, or show or review one", Args: cobra.MaximumNArgs(1), ValidArgsFunction: completeTool(loader),
		Example: "  toolgate tools --agent support\n  toolgate tools notes.create_note\n  toolgate tools --all\n  toolgate tools notes.mcp:instructions",
		RunE: loader.wrapInstanceCommand(func(ctx context.Context, env *Env, args []string) error {
			if review == (reviewFlags{}) && connection+agent == "" && hasAgentKey(ctx, env) {
				return printAgentTools(ctx, env, args)
			} else if err := selectCompany(ctx, env); err != nil {
				return err
			}
			if len(args) == 1 {
				return showOrReviewEntry(ctx, env, args[0], review)
			} else if review != (reviewFlags{}) {
				return errors.New("--accept, --reject and --risk need the name of one tool")
			}
			tools, err := listTools(ctx, env, connection, agent)
			if !listsAllKinds {
				warnAboutUnlistedReviews(env.Term.Err, tools)
				tools = slices.DeleteFunc(tools, func(t toolWithAccess) bool { return !t.IsTool() })
			}
			selectColumns := func(row term.Row) term.Row {
				if agent == "" {
					return slices.Delete(row, 3, 4) // ACCESS
				}
				return row
			}
			header := selectColumns(term.NewHeader("TOOL", "RISK", "REVIEW", "ACCESS", "DESCRIPTION"))
			return env.Term.PrintList(tools, err, "No tools have been discovered.", header, func(t toolWithAccess) term.Row {
				return selectColumns(term.Row{
					term.Bold.Apply(t.Scope), colorStatus(string(t.RiskLevel)), colorStatus(getReviewStatus(t.Entry)), colorStatus(t.Access), getFirstLine(t.Description),
				})
			})
		}),
	}
	addResourceFlag(cmd, loader, apiclient.Connections, &connection, "connection", "c", "list only the tools of the connection with this `key`")
	addResourceFlag(cmd, loader, apiclient.Agents, &agent, "agent", "a", "also show the access that the agent with this `name` has to each tool")
	cmd.Flags().BoolVar(&listsAllKinds, "all", false, "also list the instructions, resources and prompts of MCP servers")
	review.registerFlags(cmd)
	return cmd
}

func getReviewStatus(e catalog.Entry) string {
	switch {
	case e.Change != nil:
		return "changed"
	case e.PendingReviewSince != nil:
		return "new"
	}
	return "ok"
}

func listTools(ctx context.Context, env *Env, connectionKey, agentName string) (tools []toolWithAccess, err error) {
	connections, err := apiclient.Connections.List(ctx, env.Company)
	if err == nil && connectionKey != "" {
		var selected catalog.Connection
		selected, err = apiclient.FindUnique("connection", connectionKey, connections, apiclient.Connections.Identify)
		connections = []catalog.Connection{selected}
	}
	agentID, agentErr := apiclient.Agents.ResolveID(ctx, env.Company, agentName)
	if err := cmp.Or(err, agentErr); err != nil {
		return nil, err
	}
	defer env.Term.Err.StartSpinner("Loading the catalog")()
	accessByTool := map[string]string{}
	for _, c := range connections {
		if agentID != "" {
			response, err := env.Client.Get[testcall.AccessResponse](ctx, apiclient.BuildConnectionPath(c.ID, "/test-agents/"+string(agentID)+"/access"))
			if err != nil {
				return nil, err
			}
			for _, tool := range response.Access.Tools {
				accessByTool[tool.GatewayToolName] = tool.Decision
			}
		}
	}
	entries, err := env.Company.ListEntries(ctx, connections...)
	for _, entry := range entries {
		tools = append(tools, toolWithAccess{entry, accessByTool[entry.GatewayName]})
	}
	return tools, err
}

func printEntry(out *term.Writer, tool catalog.Entry) {
	out.Printf("%s\n", term.Bold.Apply(tool.Scope))
	identity := term.NewField("MCP name", tool.GatewayName)
	if !tool.IsTool() {
		identity = term.NewField("Kind", string(tool.EntryKind))
	}
	out.PrintFields([]term.Row{
		identity, term.NewField("Risk", colorStatus(string(tool.RiskLevel))), term.NewField("Review", colorStatus(getReviewStatus(tool))),
		term.NewField("Labels", formatLabels(tool.Labels)),
	})
	out.PrintSection("Description", tool.Description)
	if tool.EntryKind != "instructions" {
		out.PrintSection("Arguments", term.FormatIndentedJSON(tool.InputSchema))
	}
	if tool.Change != nil {
		out.PrintSection("Changes since the last review", term.FormatIndentedJSON(tool.Change.Diff))
	}
}

func completeTool(loader *envLoader) cobra.CompletionFunc {
	listAllTools := func(ctx context.Context, company apiclient.Company) ([]catalog.Entry, error) {
		connections, err := apiclient.Connections.List(ctx, company)
		if err != nil {
			return nil, err
		}
		return company.ListTools(ctx, connections...)
	}
	return completeFirstArg(newCompletion(loader, listAllTools, func(e catalog.Entry) (string, string) { return e.Scope, getFirstLine(e.Description) }))
}

func getFirstLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return strings.TrimSpace(line)
}
