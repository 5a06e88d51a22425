package cli

import (
	"cmp"
	"context"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/term"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/jsonapi"
)

func addTimeRangeFlags(cmd *cobra.Command, timeRange *reporting.TimeRange) {
	cmd.Flags().StringVar(&timeRange.From, "from", "", "the first `date` in local time, such as 2026-03-01, or an RFC 3339 time")
	cmd.Flags().StringVar(&timeRange.To, "to", "", "the last `date` in local time, or an RFC 3339 time")
}

func newAuditCallsCommand(loader *envLoader) *cobra.Command {
	var flags callFilterFlags
	var timeRange reporting.TimeRange
	var limit uint
	var asCSV bool
	cmd := &cobra.Command{
		Use: "calls", Short: "List calls with their approvers, newest first", Args: cobra.NoArgs,
		Example: "  toolgate audit calls --user member@example.com --risk write --from 2026-03-01 --to 2026-03-31 --csv > march.csv",
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			criteria, err := flags.resolveCriteria(ctx, env)
			if err != nil {
				return err
			}
			query := reporting.CallQuery{
				TimeRange: timeRange.ResolveDates(time.Local), UserID: criteria.UserID, Client: criteria.Client,
				AgentID: criteria.AgentID, ConnectionID: criteria.ConnectionID, Tool: criteria.Tool, Risk: criteria.Risk,
			}
			listCalls := func(query reporting.CallQuery) (reporting.CallPage, error) {
				return env.Client.Get[reporting.CallPage](ctx, env.Company.BuildPath("/audit/calls?"+jsonapi.EncodeQuery(query).Encode()))
			}
			if asCSV {
				return reporting.WriteCallsCSV(exportWriter{env.Term.Out}, query, listCalls)
			}
			return printCalls(env, query, int(limit), listCalls)
		}),
	}
	flags.registerFlags(cmd, loader)
	addTimeRangeFlags(cmd, &timeRange)
	cmd.Flags().UintVarP(&limit, "limit", "L", 100, "maximum number of calls to list; 0 lists all")
	cmd.Flags().BoolVar(&asCSV, "csv", false, "print every matching call as CSV")
	cmd.MarkFlagsMutuallyExclusive("csv", "limit")
	return cmd
}

func printCalls(env *Env, query reporting.CallQuery, limit int, listCalls func(reporting.CallQuery) (reporting.CallPage, error)) error {
	var calls []reporting.Call
	cursor := new("")
	for cursor != nil && (limit == 0 || len(calls) < limit) {
		if query.Cursor, query.Limit = *cursor, reporting.MaxCallsPerPage; limit > 0 {
			query.Limit = min(query.Limit, limit-len(calls))
		}
		page, err := listCalls(query)
		if err != nil {
			return err
		}
		calls, cursor = append(calls, page.Calls...), page.NextCursor
	}
	if cursor != nil {
		defer env.Term.Err.Printf("Showing the newest %d calls; --limit 0 lists all of them.\n", len(calls))
	}
	header := term.NewHeader("TIME", "USER", "CALLER", "TOOL", "RISK", "STATUS", "APPROVED BY")
	return env.Term.PrintList(calls, nil, "No call matches.", header, func(c reporting.Call) term.Row {
		return term.Row{
			term.Faint.Apply(c.CreatedAt.Local().Format(time.DateTime)), c.User.GetLabel(), cmp.Or(c.Client.GetLabel(), c.Agent.GetLabel()),
			term.Bold.Apply(c.Tool), colorStatus(c.RiskLevel), colorStatus(c.Status), c.FormatApprovers(),
		}
	})
}

// exportWriter writes exact bytes to a file or pipe, and escapes control characters for a terminal. It returns a write error, such as a full disk.
type exportWriter struct{ out *term.Writer }

func (w exportWriter) Write(data []byte) (int, error) {
	text := string(data)
	if w.out.IsTerminal() {
		text = term.EscapeLines(text)
	}
	return len(data), w.out.WriteRaw(text)
}
