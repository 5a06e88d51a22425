package reporting

import (
	"cmp"
	"encoding/csv"
	"io"
	"slices"
	"strings"
	"unicode"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

var (
	eventColumns = []string{"time", "action", "outcome", "reason", "actor_type", "actor", "agent", "app", "tool", "entity_type", "entity_id", "details", "client", "gateway"}
	callColumns  = []string{
		"time", "user", "client", "gateway", "agent", "app", "tool", "risk", "status", "error_code", "approved_by", "approved_at", "declined_by", "edited_by",
		"reason", "policy", "arguments", "invocation_id", "request_id", "user_id", "client_id", "approver_ids",
	}
)

// WriteEventsCSV writes every event that matches query, reading one page at a time from listEvents.
func WriteEventsCSV(w io.Writer, query Query, listEvents func(Query) (Page, error)) error {
	return writeCSV(w, eventColumns, Event.toCSVRow, func(cursor string) ([]Event, *string, error) {
		query.Cursor = cursor
		page, err := listEvents(query)
		return page.Events, page.NextCursor, err
	})
}

// WriteCallsCSV writes every call that matches query, reading one page at a time from listCalls.
func WriteCallsCSV(w io.Writer, query CallQuery, listCalls func(CallQuery) (CallPage, error)) error {
	return writeCSV(w, callColumns, Call.toCSVRow, func(cursor string) ([]Call, *string, error) {
		query.Cursor, query.Limit = cursor, MaxCallsPerPage
		page, err := listCalls(query)
		return page.Calls, page.NextCursor, err
	})
}

// writeCSV writes nothing if loading the first page fails.
func writeCSV[T any](w io.Writer, columns []string, toRow func(T) []string, loadPage func(cursor string) ([]T, *string, error)) error {
	header := slices.Clone(columns)
	header[0] = "\ufeff" + header[0] // without a byte order mark, Excel reads UTF-8 as a legacy encoding
	out, cursor := csv.NewWriter(w), new("")
	for rows := [][]string{header}; cursor != nil; rows = nil {
		items, nextCursor, err := loadPage(*cursor)
		if err != nil {
			return err
		}
		for _, item := range items {
			row := toRow(item)
			for i, cell := range row {
				row[i] = escapeCSVFormula(cell)
			}
			rows = append(rows, row)
		}
		if err := out.WriteAll(rows); err != nil {
			return err
		}
		cursor = nextCursor
	}
	return nil
}

func (e Event) toCSVRow() []string {
	toText := func(text *string) string { return *cmp.Or(text, new("")) }
	return []string{
		e.CreatedAt.UTC().Format(jsonapi.TimeLayout), e.Action, string(e.NormalizedOutcome), toText(e.ReasonCode), e.ActorType, toText(e.ActorDisplayName),
		toText(e.AgentDisplayName), toText(e.AppDisplayName), toText(e.ToolName), e.EntityType, e.EntityID, string(e.Details),
		toText(e.TokenDisplayName), toText(e.GatewayDisplayName),
	}
}

func (c Call) toCSVRow() []string {
	var approverIDs []string
	var approvedAt string
	for _, approver := range c.ApprovedBy {
		approverIDs, approvedAt = append(approverIDs, string(approver.ID)), approver.ApprovedAt.UTC().Format(jsonapi.TimeLayout)
	}
	return []string{
		c.CreatedAt.UTC().Format(jsonapi.TimeLayout), c.User.GetLabel(), c.Client.GetLabel(), c.GatewayName, c.Agent.GetLabel(), c.Connection.GetLabel(),
		c.Tool, c.RiskLevel, c.Status, c.ErrorCode, c.FormatApprovers(), approvedAt, c.DeclinedBy.GetLabel(), c.EditedBy.GetLabel(), c.ReasonCode, c.Policy.GetLabel(),
		c.ArgumentsSummary, c.InvocationID, string(c.ActionRequestID), string(c.User.ID), string(c.Client.ID), strings.Join(approverIDs, " "),
	}
}

// escapeCSVFormula inserts an apostrophe before each character that would start a spreadsheet formula: at the start of the cell,
// and after a semicolon, tab or line break, which some locales treat as a cell separator.
func escapeCSVFormula(cell string) string {
	var out strings.Builder
	isCellStart := true
	for _, r := range cell {
		if isCellStart && strings.ContainsRune("=+-@＝＋－＠", r) {
			out.WriteByte('\'')
		}
		out.WriteRune(r)
		isCellStart = strings.ContainsRune(";\t\r\n", r) || isCellStart && (r == '"' || unicode.IsSpace(r) || redact.IsInvisible(r))
	}
	return out.String()
}
