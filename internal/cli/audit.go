package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/audit"
	"toolgate/internal/audit/chain"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/jsonapi"
)

const eventsPerPage = 100

type auditOptions struct {
	timeRange                                              reporting.TimeRange
	window, outcome, search, invocation, agent, connection string
	limit                                                  uint
	follow                                                 bool
}

func newAuditCommand(loader *envLoader) *cobra.Command {
	var opts auditOptions
	cmd := &cobra.Command{
		Use: "audit", Short: "Show audit events, oldest first", Args: cobra.NoArgs,
		Long:    "Shows the latest audit events. With --follow, it also streams new events, and --json prints one event per line.",
		Example: "  toolgate audit --outcome blocked --since 7d\n  toolgate audit --follow --agent support",
		RunE:    loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error { return runAudit(ctx, env, opts) }),
	}
	flags := cmd.Flags()
	flags.BoolVarP(&opts.follow, "follow", "f", false, "stream new events")
	flags.UintVarP(&opts.limit, "limit", "L", 30, "number of latest events to show; 0 shows all")
	addEnumFlag(cmd, &opts.window, "since", "", "24h", "maximum age of the events", "1h", "24h", "7d", "30d")
	addEnumFlag(cmd, &opts.outcome, "outcome", "", "", "only events with this outcome", "allowed", "asked_first", "waiting", "blocked", "failed", "outcome_unknown", "unknown")
	flags.StringVarP(&opts.search, "search", "S", "", "only events with this `text` in a name, an action or a reason, or with this ID")
	flags.StringVar(&opts.invocation, "invocation", "", "only events of the invocation with this `ID`")
	addResourceFlag(cmd, loader, apiclient.Agents, &opts.agent, "agent", "a", "only events of the agent with this `name`")
	addResourceFlag(cmd, loader, apiclient.Connections, &opts.connection, "connection", "c", "only events of the connection with this `key`")
	addTimeRangeFlags(cmd, &opts.timeRange)
	cmd.MarkFlagsMutuallyExclusive("since", "from")
	cmd.MarkFlagsMutuallyExclusive("since", "to")
	cmd.AddCommand(newAuditCallsCommand(loader), newAuditVerifyCommand(loader), newAuditHeadCommand(loader), newAuditExportCommand(loader))
	return cmd
}

func runAudit(ctx context.Context, env *Env, opts auditOptions) error {
	agentID, agentErr := apiclient.Agents.ResolveID(ctx, env.Company, opts.agent)
	connectionID, connectionErr := apiclient.Connections.ResolveID(ctx, env.Company, opts.connection)
	if err := cmp.Or(agentErr, connectionErr); err != nil {
		return err
	}
	query := jsonapi.EncodeQuery(opts.timeRange.ResolveDates(time.Local))
	for name, value := range map[string]string{
		"window": opts.window, "outcome": opts.outcome, "search": opts.search, "invocationId": opts.invocation, "agent": string(agentID), "app": string(connectionID),
	} {
		if value != "" {
			query.Set(name, value)
		}
	}
	stopSpinner := env.Term.Err.StartSpinner("Loading audit events")
	events, watermark, err := fetchEvents(ctx, env, query, func(count int, _ reporting.Event) bool { return opts.limit == 0 || count < int(opts.limit) })
	if stopSpinner(); err == nil && opts.follow {
		return followEvents(ctx, env, query, events, watermark)
	}
	emptyMessage := "No matching events in the last " + opts.window + "."
	if opts.timeRange != (reporting.TimeRange{}) {
		emptyMessage = "No matching events in that time range."
	}
	return env.Term.PrintList(events, err, emptyMessage, term.NewHeader("TIME", "EVENT", "WHO", "WHAT"), formatEventRow)
}

// fetchEvents reads events, newest first, while include returns true, and returns them oldest first.
// stopKey is the sort key of the event that include rejected, or "" if it rejected none.
func fetchEvents(ctx context.Context, env *Env, query url.Values, include func(count int, next reporting.Event) bool) (events []reporting.Event, stopKey string, err error) {
	defer func() { slices.Reverse(events) }()
	for cursor := ""; ; {
		page, err := env.Client.Get[reporting.Page](ctx, fmt.Sprintf("%s&%s&limit=%d%s", env.Company.BuildGatewayPath("/audit"), query.Encode(), eventsPerPage, cursor))
		for _, event := range page.Events {
			if !include(len(events), event) {
				return events, getSortKey(event), nil
			}
			events = append(events, event)
		}
		if err != nil || page.NextCursor == nil {
			return events, "", err
		}
		cursor = "&cursor=" + url.QueryEscape(*page.NextCursor)
	}
}

func getSortKey(e reporting.Event) string { return e.CreatedAt.UTC().Format(jsonapi.TimeLayout) }

func followEvents(ctx context.Context, env *Env, query url.Values, initial []reporting.Event, watermark string) error {
	tracker := rowTracker{watermark: watermark}
	for _, event := range initial {
		tracker.addRow(string(event.ID), getSortKey(event), time.Now())
		printStreamedEvent(env.Term, event)
	}
	return pollUntil(ctx, env, func() (bool, error) {
		startedAt := time.Now()
		events, _, err := fetchEvents(ctx, env, query, func(_ int, next reporting.Event) bool { return getSortKey(next) > tracker.watermark })
		if err != nil {
			return false, err
		}
		for _, event := range events {
			if tracker.addRow(string(event.ID), getSortKey(event), startedAt) {
				printStreamedEvent(env.Term, event)
			}
		}
		tracker.advanceWatermark(startedAt)
		return false, nil
	})
}

// printStreamedEvent uses fixed column widths, because the widths of later rows are unknown.
func printStreamedEvent(t *term.Terminal, event reporting.Event) {
	if t.JSON {
		t.Out.PrintJSONLine(event)
		return
	}
	row := formatEventRow(event)
	action := row[1].(term.StyledText)
	row[1], row[2] = action.Style.Apply(fmt.Sprintf("%-26s", action.Text)), fmt.Sprintf("%-16s", row[2])
	t.Out.PrintTable([]term.Row{row})
}

func formatEventRow(e reporting.Event) term.Row {
	details := []string{cmp.Or(derefString(e.ToolName), e.GetSubjectName()), derefString(e.ReasonCode), e.GetClientName()}
	if e.Invocation != nil {
		details = append(details, e.Invocation.ID)
		if e.NormalizedOutcome == audit.OutcomeUnknown {
			details[1] = e.GetDisplayOutcome()
		}
	}
	return term.Row{
		term.Faint.Apply(e.CreatedAt.Local().Format(time.DateTime)),
		statusColors[string(e.NormalizedOutcome)].Apply(strings.TrimPrefix(e.GetDisplayAction(), "tool_gateway.")),
		cmp.Or(derefString(e.ActorDisplayName), derefString(e.AgentDisplayName), e.ActorType),
		strings.Join(slices.DeleteFunc(details, func(detail string) bool { return detail == "" }), "  "),
	}
}

func newAuditHeadCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "head", Short: "Print the head of the audit chain, to store outside Toolgate", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			head, err := env.Client.Get[chain.Head](ctx, env.Company.BuildPath("/audit/head"))
			return env.Term.PrintResult(head, err, func() { env.Term.Out.Printf("%s\n", head.Head) })
		}),
	}
}

func newAuditVerifyCommand(loader *envLoader) *cobra.Command {
	var savedHead string
	cmd := &cobra.Command{
		Use: "verify", Short: "Verify that no audit event was modified or deleted", Args: cobra.NoArgs,
		Long: "Recomputes the hash of every event. If one was modified, deleted or inserted, it reports the first and exits with 1.",
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			stopSpinner := env.Term.Err.StartSpinner("Verifying the audit chain")
			report, err := env.Client.Get[chain.Report](ctx, env.Company.BuildPath("/audit/verify?head="+url.QueryEscape(trimSpaceAndBOM(savedHead))))
			stopSpinner()
			err = env.Term.PrintResult(report, err, func() {
				if report.Intact {
					env.Term.Out.Printf("The audit chain is intact: %s, up to %s\n", term.FormatCount(int(report.EventCount), "event"), report.Head)
				}
			})
			if err == nil && !report.Intact {
				return newExitError(exitError, "audit chain verification failed: %s", report.Violation.Message)
			}
			return err
		}),
	}
	cmd.Flags().StringVar(&savedHead, "head", "", "a previously saved `head` that the chain must contain")
	return cmd
}

func newAuditExportCommand(loader *envLoader) *cobra.Command {
	var after uint64
	var withContent bool
	cmd := &cobra.Command{
		Use: "export", Short: "Print the audit events and their hashes as JSON Lines", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			return exportAudit(ctx, env, after, withContent)
		}),
	}
	cmd.Flags().Uint64Var(&after, "after", 0, "only events after this `position`")
	cmd.Flags().BoolVar(&withContent, "content", false, "include each event's decrypted arguments, which its hash does not cover")
	return cmd
}

func exportAudit(ctx context.Context, env *Env, after uint64, withContent bool) error {
	for {
		page, err := env.Client.Fetch(ctx, http.MethodGet, env.Company.BuildPath(fmt.Sprintf("/audit/export?after=%d&content=%t", after, withContent)), nil)
		if err != nil || len(page) == 0 {
			return err
		}
		if _, err := (exportWriter{env.Term.Out}).Write(page); err != nil {
			return err
		}
		var lastEvent struct {
			Position uint64 `json:"position"`
		}
		lines := bytes.TrimSpace(page)
		if err := json.Unmarshal(lines[bytes.LastIndexByte(lines, '\n')+1:], &lastEvent); err != nil {
			return fmt.Errorf("parse the last line of the export: %w", err)
		}
		after = lastEvent.Position
	}
}
