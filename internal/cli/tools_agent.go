package cli

import (
	"context"
	"encoding/json/jsontext"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/platform/ids"
)

// agentTool is an element of the response of GET /hooks/v1/tools.
type agentTool struct {
	Scope              string         `json:"scope"`
	Description        string         `json:"description"`
	InputSchema        jsontext.Value `json:"input_schema"`
	Risk               string         `json:"risk"`
	MayRequireApproval bool           `json:"may_require_approval"`
}

// printAgentTools lists the tools that the agent of env's key may request, or shows the one whose scope is args[0].
func printAgentTools(ctx context.Context, env *Env, args []string) error {
	list, err := env.Client.Get[struct {
		Tools []agentTool `json:"tools"`
	}](ctx, "/hooks/v1/tools")
	if err != nil || len(args) == 0 {
		return env.Term.PrintList(list.Tools, err, "This agent may use no tools.", term.NewHeader("TOOL", "RISK", "ACCESS", "DESCRIPTION"), func(t agentTool) term.Row {
			access := "allowed"
			if t.MayRequireApproval {
				access = "ask_first"
			}
			return term.Row{term.Bold.Apply(t.Scope), colorStatus(t.Risk), colorStatus(access), getFirstLine(t.Description)}
		})
	}
	tool, err := apiclient.FindUnique("tool", args[0], list.Tools, func(t agentTool) (ids.UUID, string) { return "", t.Scope })
	return env.Term.PrintResult(tool, err, func() {
		env.Term.Out.Printf("%s\n", term.Bold.Apply(tool.Scope))
		env.Term.Out.PrintSection("Description", tool.Description)
		env.Term.Out.PrintSection("Arguments", term.FormatIndentedJSON(tool.InputSchema))
	})
}
