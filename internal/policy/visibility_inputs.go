package policy

import (
	"fmt"
	"iter"
	"slices"
	"time"
)

// SelectsTokens reports whether any policy or profile entry has a tokenId constraint, or reads caller.tokenId.
// If none has, callers that differ only in TokenID see the same tools.
func (e *Engine) SelectsTokens() bool {
	for c := range e.listCriteria() {
		if c.mayRead("caller", "tokenId") || slices.ContainsFunc(c.constraints, func(c constraint) bool { return c.attribute == tokenID }) {
			return true
		}
	}
	return false
}

// GetNextTimeBoundary returns the first time after now at which a time window can open or close, or a trust rule expires.
// It is at most the start of the next hour. Until then, the Visibility of every tool is constant.
// An expression that reads now is assumed to change only at the start of a minute.
func (e *Engine) GetNextTimeBoundary(now time.Time) time.Time {
	next := now.Truncate(time.Hour).Add(time.Hour)
	addBoundary := func(boundary time.Time) {
		if boundary.After(now) && boundary.Before(next) {
			next = boundary
		}
	}
	for c := range e.listCriteria() {
		if c.mayRead("now") {
			addBoundary(now.Truncate(time.Minute).Add(time.Minute))
		}
		if c.window != nil {
			addBoundary(c.window.start)
			addBoundary(c.window.end.Add(time.Nanosecond)) // end is inclusive
		}
	}
	for _, r := range e.rules {
		if r.trust != nil && r.trust.ExpiresAt != nil {
			addBoundary(*r.trust.ExpiresAt)
		}
	}
	return next
}

// listCriteria yields the criteria of every policy and profile entry.
func (e *Engine) listCriteria() iter.Seq[*criteria] {
	return func(yield func(*criteria) bool) {
		for _, r := range e.rules {
			if !yield(&r.criteria) {
				return
			}
		}
		for _, p := range e.profiles {
			for _, entriesByValue := range p.entries {
				for _, entries := range entriesByValue {
					if slices.ContainsFunc(entries, func(e *entry) bool { return !yield(&e.criteria) }) {
						return
					}
				}
			}
		}
	}
}

// DescribeArgumentRules returns a value that changes when the set of arguments with which caller may call t can have changed.
// It is empty if no rule for t tests an argument.
func (e *Engine) DescribeArgumentRules(t *Tool, caller Caller, now time.Time) (description []byte) {
	s := e.newEvalContext(&caller, now)
	s.selectTool(t)
	s.collectCandidateRules()
	if slices.ContainsFunc(s.rules, func(r *rule) bool { return len(r.predicates) > 0 }) {
		for _, r := range s.rules {
			description = fmt.Appendf(description, "%s@%d,", r.ID, r.UpdatedAt.UnixMicro())
		}
	}
	for _, match := range append(s.contextMatches, s.gatewayMatch) {
		for _, conditional := range match.conditional {
			description = fmt.Appendf(description, "%d,%t,%s,", match.effect, conditional.exclude, []byte(match.profile.Entries[conditional.index].Conditions))
		}
	}
	return description
}
