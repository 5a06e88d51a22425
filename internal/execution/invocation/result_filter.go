package invocation

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

// resultFilters applies a call's result_filter policies to everything that its upstream sends. A nil value changes nothing.
type resultFilters struct {
	enforced   filterSet
	shadows    []policy.ResultFilter
	isMCP      bool
	definition jsontext.Value // of the tool, for its outputSchema
}

// newResultFilters returns nil if filters is empty. tool is nil for a task whose tool was deleted.
func newResultFilters(filters []policy.ResultFilter, tool *catalog.Tool) *resultFilters {
	if len(filters) == 0 {
		return nil
	}
	f := &resultFilters{isMCP: true}
	if tool != nil {
		f.isMCP, f.definition = tool.Connection.Kind.IsMCP, tool.Definition
	}
	for _, filter := range filters {
		if filter.Shadow {
			f.shadows = append(f.shadows, filter)
		} else {
			f.enforced = append(f.enforced, filter)
		}
	}
	return f
}

// filterSet is the policies that are applied in one scan, so that one's mask cannot hide a value from another.
type filterSet []policy.ResultFilter

// filterRun applies a filterSet to the parts of one message, and adds up their matches.
type filterRun struct {
	policies     filterSet
	filters      []*redact.Filter
	counts       []map[string]int
	isIncomplete bool
}

func (s filterSet) newRun() *filterRun {
	run := &filterRun{policies: s, filters: make([]*redact.Filter, len(s)), counts: make([]map[string]int, len(s))}
	for i, p := range s {
		run.filters[i] = p.Filter
	}
	return run
}

func (r *filterRun) maskJSON(v jsontext.Value, layout *redact.Layout) jsontext.Value {
	if len(v) == 0 || len(r.filters) == 0 {
		return v
	}
	return r.addResult(redact.FilterJSON(r.filters, v, layout))
}

func (r *filterRun) maskText(text string) string {
	if len(r.filters) == 0 {
		return text
	}
	return string(r.addResult(redact.FilterText(r.filters, []byte(text))))
}

func (r *filterRun) addResult(result redact.FilterResult) (output []byte) {
	r.isIncomplete = r.isIncomplete || result.IsIncomplete
	for i, counts := range result.Counts {
		for kind, count := range counts {
			if r.counts[i] == nil {
				r.counts[i] = map[string]int{}
			}
			r.counts[i][kind] += count
		}
	}
	return result.Output
}

// mustWithhold reports whether a policy with action block matched, or a scan was incomplete.
func (r *filterRun) mustWithhold() bool {
	return r.isIncomplete || slices.ContainsFunc(r.listMatches(), func(m FilterMatches) bool { return m.Action == redact.ActionBlock })
}

func (r *filterRun) listMatches() (matches []FilterMatches) {
	for i, p := range r.policies {
		if r.counts[i] != nil {
			matches = append(matches, FilterMatches{PolicyID: p.PolicyID, Action: cmp.Or(p.Config.Action, redact.ActionMask), Shadow: p.Shadow, Counts: r.counts[i]})
		}
	}
	return matches
}

// filterOutcome returns outcome masked or withheld, with its report. It must precede every commit, summary and delivery of outcome.
func (f *resultFilters) filterOutcome(outcome terminalResult) terminalResult {
	if f == nil {
		return outcome
	}
	run := f.enforced.newRun()
	filtered := f.maskOutcome(run, outcome)
	report := FilterReport{Matches: run.listMatches(), IsWithheld: run.mustWithhold()}
	if report.IsWithheld {
		filtered = newWithheldResult(outcome, run)
	} else if len(report.Matches) > 0 && f.isMCP {
		report.ViolatesSchema = !f.fitOutputSchema(outcome, &filtered)
	}
	for _, shadow := range f.shadows {
		run := filterSet{shadow}.newRun()
		f.maskOutcome(run, outcome)
		report.Matches = append(report.Matches, run.listMatches()...)
		filtered.shadowFilters = append(filtered.shadowFilters, rules.ShadowFilterResult{Filter: shadow, WouldMask: run.counts[0] != nil, WouldWithhold: run.mustWithhold()})
	}
	if report.IsWithheld || len(report.Matches) > 0 {
		filtered.filterReport = &report
	}
	return filtered
}

func (f *resultFilters) maskOutcome(run *filterRun, outcome terminalResult) terminalResult {
	maskResponse := func(response jsontext.Value) jsontext.Value {
		return run.maskJSON(response, selectLayout(response, f.isMCP))
	}
	if outcome.failure == nil {
		outcome.result = maskResponse(outcome.result)
		return outcome
	}
	failure := *outcome.failure
	outcome.failure = &failure
	// A message quotes the upstream after its first colon. That part is filtered alone, since a pattern may be anchored.
	if prefix, upstreamText, isQuoting := strings.Cut(failure.Message, ": "); isQuoting && (failure.Code == connectors.CodeToolError || failure.Code == connectors.CodeRPCError) {
		failure.Message = prefix + ": " + run.maskText(upstreamText)
	} else {
		failure.Message = run.maskText(failure.Message)
	}
	if unknown, isUnknown := failure.parseUnknownDetails(); isUnknown {
		unknown.Response = maskResponse(unknown.Response)
		failure.Details = jsonapi.MustMarshal(unknown)
	} else {
		failure.Details = maskResponse(failure.Details)
	}
	return outcome
}

func (e *Error) parseUnknownDetails() (details UnknownOutcomeDetails, isUnknown bool) {
	isUnknown = e.Code == CodeOutcomeUnknown && json.Unmarshal(e.Details, &details) == nil
	return details, isUnknown
}

// fitOutputSchema replaces the masks in masked that the tool's outputSchema rejects, and reports whether masking left the result valid.
func (f *resultFilters) fitOutputSchema(original terminalResult, masked *terminalResult) (isValid bool) {
	switch {
	case masked.failure == nil:
		masked.result, isValid = toolschema.FitMaskedResult(f.definition, original.result, masked.result)
	case masked.failure.Code == connectors.CodeToolError:
		masked.failure.Details, isValid = toolschema.FitMaskedResult(f.definition, original.failure.Details, masked.failure.Details)
	default:
		isValid = true
	}
	return isValid
}

// newWithheldResult returns outcome without any of the upstream's text. It still reports whether the call had an effect.
func newWithheldResult(outcome terminalResult, run *filterRun) terminalResult {
	reason := "a policy withheld its response, because of the content."
	if run.isIncomplete {
		reason = "its response was withheld, because it has too many matches or levels of nesting for a policy to filter it."
	}
	failure := &Error{Code: CodeResultWithheld}
	switch original := outcome.failure; {
	case original == nil:
		outcome.status, outcome.result = Failed, nil
		failure.Message = "The call ran and succeeded, but " + reason + " A retry would run it again and repeat its effect."
	case original.Code == CodeOutcomeUnknown:
		details, _ := original.parseUnknownDetails()
		failure = newUnknownResult(details.Cause, "In addition, "+reason, nil).failure
	case outcome.noEffect || outcome.status != Failed:
		failure = &Error{Code: original.Code, Retryable: original.Retryable, Message: "The call did not succeed, and " + reason}
	default:
		failure.Message = "The call ran and failed (" + original.Code + "), and " + reason + " A retry would run it again and could repeat an effect."
	}
	outcome.failure = failure
	return outcome
}

// queueShadowFilterCounts counts the call for each result filter in shadow mode.
func (r terminalResult) queueShadowFilterCounts(batch *pgx.Batch, invocationID string) {
	for _, result := range r.shadowFilters {
		rules.QueueShadowFilterCount(batch, invocationID, result)
	}
}
