package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/ids"
)

// labelHolders identifies a holder by the last characters of its ID, because an agent can have many.
var labelHolders = apiclient.Resource[dataflow.Holder]{
	Kind:     "label holder",
	Identify: func(h dataflow.Holder) (ids.UUID, string) { return h.ID, shortenID(h.ID) },
	List: func(ctx context.Context, company apiclient.Company) ([]dataflow.Holder, error) {
		return listAllPages(ctx, company, "/tools/label-holders", func(page dataflow.HolderList) ([]dataflow.Holder, ids.UUID) { return page.Holders, page.NextCursor })
	},
}

// listAllPages follows the cursors of the list at path, which is relative to the company.
func listAllPages[Page, T any](ctx context.Context, company apiclient.Company, path string, splitPage func(Page) ([]T, ids.UUID)) (all []T, _ error) {
	for query := ""; ; {
		page, err := company.Client.Get[Page](ctx, company.BuildPath(path+query))
		items, nextCursor := splitPage(page)
		if all, query = append(all, items...), "?cursor="+string(nextCursor); err != nil || nextCursor == "" {
			return all, err
		}
	}
}

func newLabelsCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "labels", Short: "Manage the data-flow labels of tools and callers"}
	header := term.NewHeader("ID", "KIND", "CALLER", "LABELS", "LEFT", "FROM")
	cmd.AddCommand(
		newListCommand(loader, labelHolders, "List the runs and tokens that hold labels", "No caller holds a label.", header, formatHolderRow),
		newResourceCommand(loader, labelHolders, "clear ID", "Clear the labels of a run or a token", clearLabels),
		newSetLabelsCommand(loader), newLabelRuleCommand(loader), newLabelShadowCommand(loader),
	)
	return cmd
}

func formatHolderRow(h dataflow.Holder) term.Row {
	var tools []string
	for _, source := range h.Sources {
		tools = append(tools, cmp.Or(source.Tool, hiddenCallText))
	}
	return term.Row{
		shortenID(h.ID), h.Kind, term.Bold.Apply(cmp.Or(h.AgentName, h.TokenName)), formatLabels(h.Labels), term.FormatDuration(time.Until(h.ExpiresAt)), strings.Join(tools, ", "),
	}
}

const hiddenCallText = "another user's call"

func formatLabels(names []string) string { return cmp.Or(strings.Join(names, ", "), "none") }

func clearLabels(ctx context.Context, env *Env, h dataflow.Holder) error {
	cleared, err := env.Client.Post[dataflow.ClearedLabels](ctx, env.Company.BuildPath("/tools/label-holders/"+string(h.ID)+"/clear"), struct{}{})
	return env.Term.PrintResult(cleared, err, func() { env.Term.Err.PrintSuccess("Cleared %s", formatLabels(cleared.Labels)) })
}

func newSetLabelsCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "set TOOL LABEL...", Short: "Override the labels of a tool", Args: cobra.MinimumNArgs(2), ValidArgsFunction: completeTool(loader),
		Long:    "A LABEL is untrusted_content, private_data or sends_out. Give none to remove all labels, or default to restore the defaults.",
		Example: "  toolgate labels set wiki.read untrusted_content private_data\n  toolgate labels set wiki.read default",
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			entry, err := env.Company.FindEntry(ctx, args[0])
			if err != nil {
				return err
			}
			names := args[1:]
			if slices.Equal(names, []string{"default"}) {
				names = nil
			}
			entry, err = env.Client.FetchJSON[catalog.Entry](ctx, http.MethodPatch, "/api/tool-catalog-entries/"+string(entry.ID), map[string][]string{"labels": names})
			return env.Term.PrintResult(entry, err, func() {
				env.Term.Err.PrintSuccess("The labels of %s are: %s", term.Bold.Apply(entry.Scope), formatLabels(entry.Labels))
			})
		}),
	}
}

func newLabelRuleCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "rule CONNECTION [require_approval | block | shadow | off]", Short: "Show or set the mode of a connection's data-flow rule",
		Args: cobra.RangeArgs(1, 2), ValidArgsFunction: completeFirstArg(completeNames(loader, apiclient.Connections)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			c, err := apiclient.Connections.Find(ctx, env.Company, args[0])
			if err == nil && len(args) == 2 {
				c, err = env.Client.FetchJSON[catalog.Connection](ctx, http.MethodPatch, apiclient.BuildConnectionPath(c.ID, ""), map[string]string{"dataFlow": args[1]})
			}
			return env.Term.PrintResult(c, err, func() { env.Term.Out.Printf("%s\n", string(c.DataFlow)) })
		}),
	}
}

func newLabelShadowCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "shadow", Short: "Count the calls for which connections in shadow mode would have required approval", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			reports, err := listAllPages(ctx, env.Company, "/tools/data-flow/shadow", func(page reporting.DataFlowShadowReport) ([]reporting.ConnectionShadowReport, ids.UUID) {
				return page.Connections, page.NextCursor
			})
			header := term.NewHeader("CONNECTION", "CALLS", "LATEST")
			return env.Term.PrintList(reports, err, "No connection is in shadow mode.", header, func(r reporting.ConnectionShadowReport) term.Row {
				latest := "-"
				if len(r.Examples) > 0 {
					latest = r.Examples[0].ToolName + " by " + r.Examples[0].CallerName + ", " + term.FormatAge(r.Examples[0].CreatedAt) + " ago"
				}
				return term.Row{term.Bold.Apply(r.Key), r.Changed, latest}
			})
		}),
	}
}

// buildDataFlowRows lists what the caller of a request had received, and the addresses that came from untrusted content.
func buildDataFlowRows(explanation *dataflow.Explanation) (rows []term.Row) {
	if explanation == nil {
		return nil
	}
	for _, source := range explanation.Sources {
		origin := strings.TrimSpace(cmp.Or(source.Tool, hiddenCallText) + " " + strings.Join(source.InvocationIDs, " "))
		rows = append(rows, term.NewField("Received", formatLabels(source.Labels)+" from "+origin))
	}
	for _, mark := range explanation.Marks {
		text := fmt.Sprintf("the %s %s first appeared in untrusted content, from %s %s", mark.Kind, mark.Address, cmp.Or(mark.Tool, hiddenCallText), mark.InvocationID)
		rows = append(rows, term.Row{term.Bold.Apply("Warning"), strings.TrimSpace(text)})
	}
	return rows
}
