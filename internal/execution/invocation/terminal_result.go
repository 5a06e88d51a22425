package invocation

import (
	"encoding/json/jsontext"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// terminalResult is the input of completeCall.
type terminalResult struct {
	status   Status
	result   jsontext.Value
	failure  *Error
	noEffect bool
	latency  time.Duration // of the upstream request

	filterReport  *FilterReport
	shadowFilters []rules.ShadowFilterResult

	decision      *policy.Decision // stored, if the call has none yet
	actor         *access.Actor    // for the audit event; nil selects the call's own caller
	origin        *access.Origin   // of a decline
	expectOverdue *bool            // if not nil, the transition conflicts unless this equals whether due_at has passed
	skipDelivery  bool             // Submit returns a 503 or a 429, so no delivery is created

	isDeniedUnsent bool // the egress rules rejected its first request; noEffect is false, because a retry would be denied too
}

func (r terminalResult) getErrorCode() string {
	if r.failure == nil {
		return ""
	}
	return r.failure.Code
}

func (r terminalResult) getReasonCode() string {
	if r.failure == nil {
		return "tool_completed"
	}
	return r.failure.Code
}

func (r terminalResult) requireOverdue() terminalResult {
	r.expectOverdue = new(true)
	return r
}

// withDecision adds the decision of a call that was allowed, but failed before its claim.
func (r terminalResult) withDecision(auth authorizationResult) terminalResult {
	r.decision = &auth.Decision
	return r
}

// DenialDetails is the Error.Details of a call that a policy denied or rate-limited.
type DenialDetails struct {
	MatchedPolicyIDs []ids.UUID             `json:"matchedPolicyIds,omitempty"`
	RateLimitState   *policy.RateLimitState `json:"rateLimitState,omitzero"`
	ExceededBudgets  []policy.BudgetState   `json:"exceededBudgets,omitempty"`
}

// GetPublicExplanation returns a decision's explanation without any text that quotes the arguments.
func GetPublicExplanation(reasonCode, explanation string) string {
	if reasonCode == connectors.CodeEgressDenied && explanation != "" {
		return "The connection does not allow the destination of this call."
	}
	return explanation
}

func newDeniedResult(d policy.Decision) terminalResult {
	terminal := terminalResult{status: Denied, decision: &d, failure: &Error{Code: d.ReasonCode, Message: d.Explanation}}
	d.Explanation = GetPublicExplanation(d.ReasonCode, d.Explanation) // the decision is stored unencrypted
	if len(d.MatchedPolicyIDs) > 0 {
		terminal.failure.Details = jsonapi.MustMarshal(DenialDetails{MatchedPolicyIDs: d.MatchedPolicyIDs, RateLimitState: d.RateLimitState, ExceededBudgets: d.ExceededBudgets})
	}
	if d.Effect == policy.RateLimited {
		terminal.status, terminal.noEffect, terminal.failure.Retryable = RateLimited, true, true
	}
	return terminal
}

// newSendFailureResult converts a connector's failure. After a resend the outcome is always unknown, because f describes only the last send.
func newSendFailureResult(c *call, f *connectors.Failure) terminalResult {
	if f.Effect == connectors.EffectUnknown || c.SendCount > 1 {
		return newUnknownResult(f.Code, f.Message, f.Details)
	}
	return newDefiniteFailureResult(f)
}

// newUnclaimedFailureResult converts a failure that preceded this step's claim. The outcome is unknown if an earlier step sent the call.
func newUnclaimedFailureResult(c *call, f *connectors.Failure) terminalResult {
	if c.SendCount > 0 {
		return newUnknownResult(f.Code, f.Message, nil).requireOverdue()
	}
	return newDefiniteFailureResult(f)
}

func newDefiniteFailureResult(f *connectors.Failure) terminalResult {
	terminal := terminalResult{
		status: Failed, noEffect: f.Effect == connectors.EffectNone,
		failure: &Error{Code: f.Code, Message: f.Message, Retryable: f.Retryable, Details: f.Details},
	}
	if f.Code == connectors.CodeEgressDenied {
		terminal.status, terminal.isDeniedUnsent, terminal.noEffect = Denied, terminal.noEffect, false
	}
	return terminal
}

// UnknownOutcomeDetails is the Error.Details for outcome_unknown, and for a runtime that was unavailable.
type UnknownOutcomeDetails struct {
	Cause    string         `json:"cause"`
	Response jsontext.Value `json:"answer,omitzero"` // the upstream's response, if there was one
}

func newUnknownResult(cause, explanation string, response jsontext.Value) terminalResult {
	return terminalResult{status: Failed, failure: &Error{
		Code:    CodeOutcomeUnknown,
		Message: "The call may or may not have taken effect, and will not be sent again: check with the provider before you repeat it. " + explanation,
		Details: jsonapi.MustMarshal(UnknownOutcomeDetails{Cause: cause, Response: response}),
	}}
}
