package callcontent

import (
	"cmp"

	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
)

// Columns selects a Row from the invocations table, which must have the alias i.
const Columns = `i.sealed_arguments_summary, i.sealed_edited_summary, i.sealed_result_summary, i.sealed_late_summary,
	i.arguments_summary AS legacy_arguments_summary, i.edited_summary AS legacy_edited_summary, i.result_summary AS legacy_result_summary`

// Row is the stored content of an invocation. The Legacy fields are the plaintext summaries that version 1 wrote.
type Row struct {
	SealedArgumentsSummary, SealedEditedSummary, SealedResultSummary, SealedLateSummary []byte
	LegacyArgumentsSummary, LegacyEditedSummary, LegacyResultSummary                    *redact.Summary
}

// LegacyTerminalEventColumn selects a LegacyTerminalEvent for the invocation with the alias i.
// The details are decoded in Go, because PostgreSQL's json operators reject a document that has an escaped NUL.
const LegacyTerminalEventColumn = `coalesce((SELECT details FROM audit_events WHERE i.error_code <> '' AND i.sealed_result_summary IS NULL AND entity_id = i.id
	AND action <> 'tool_gateway.late_answer' AND strpos(details::text, '"errorMessage"') > 0
	ORDER BY seq DESC LIMIT 1), '{}') AS legacy_terminal_event`

// LegacyTerminalEvent is the audit event in which version 1 stored a call's error message.
type LegacyTerminalEvent struct {
	ErrorMessage string `json:"errorMessage"`
}

// Summaries is the content of an invocation, by column.
type Summaries struct{ Requested, Edited, Result, LateResult Content }

// Open decrypts the row of the invocation with the ID invocationID.
// A column that fails authentication reads as UnreadableText, so that one corrupt row does not fail a whole page or block its call.
func (r Row) Open(keys *vault.Keys, invocationID string) Summaries {
	open := func(location Location, sealed []byte, content Content) Content {
		if content.unseal(keys, invocationID, location, sealed) != nil {
			unreadable := &redact.Summary{Summary: UnreadableText}
			return Content{ArgumentsSummary: unreadable, ResultSummary: unreadable}
		}
		return content
	}
	return Summaries{
		Requested:  open(ArgumentsColumn, r.SealedArgumentsSummary, Content{ArgumentsSummary: r.LegacyArgumentsSummary}),
		Edited:     open(EditedColumn, r.SealedEditedSummary, Content{ArgumentsSummary: r.LegacyEditedSummary}),
		Result:     open(ResultColumn, r.SealedResultSummary, Content{ResultSummary: r.LegacyResultSummary}),
		LateResult: open(LateColumn, r.SealedLateSummary, Content{}),
	}
}

// GetCurrentArguments returns the summary of the arguments that run: the edited ones, if there was an edit.
func (s Summaries) GetCurrentArguments() *redact.Summary {
	return cmp.Or(s.Edited.ArgumentsSummary, s.Requested.ArgumentsSummary)
}
