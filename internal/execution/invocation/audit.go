package invocation

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

// eventDetails is the details object of a call's audit event. Text that quotes the arguments or the result belongs only in EventFields.
type eventDetails struct {
	InvocationID     string      `json:"invocationId"`
	ActionRequestID  ids.UUID    `json:"actionRequestId,omitzero"`
	RetryOf          *string     `json:"retryOf,omitzero"`
	GatewayID        ids.UUID    `json:"gatewayId,omitzero"`
	EntryPoint       EntryPoint  `json:"door"`
	Tool             string      `json:"tool"`
	UpstreamToolName string      `json:"upstreamToolName"`
	RiskLevel        policy.Risk `json:"riskLevel"`
	ReasonCode       string      `json:"reasonCode"`

	Decision            string                `json:"decision,omitzero"`
	Explanation         string                `json:"explanation,omitzero"`
	MatchedPolicyIDs    []ids.UUID            `json:"matchedPolicyIds,omitzero"`
	EffectiveProfileIDs []ids.UUID            `json:"effectiveProfileIds,omitzero"`
	Shadow              []policy.ShadowResult `json:"shadow,omitempty"`

	OriginalArgumentsHash string `json:"askedArgumentsHash,omitzero"`
	ArgumentsHash         string `json:"argumentsHash,omitzero"`
	ArgumentsRepaired     bool   `json:"argumentsRepaired,omitzero"`
	ApprovalsNeeded       int    `json:"approvalsNeeded,omitzero"`

	Origin *access.Origin `json:"origin,omitzero"` // of an approval decision that was made outside Toolgate

	ErrorCode string `json:"errorCode,omitzero"`
	LatencyMs *int64 `json:"latencyMs,omitzero"`

	ResultFilterIDs []ids.UUID    `json:"resultFilterIds,omitempty"`
	FilterReport    *FilterReport `json:"resultFilters,omitzero"`

	ManualResolution string `json:"finding,omitzero"`

	Input inputDetails `json:"input,omitzero"`

	callcontent.EventFields
}

func (inv *Invocation) newAuditEvent(action string, outcome audit.Outcome, reasonCode string, details eventDetails) audit.Event {
	details.InvocationID, details.ActionRequestID, details.RetryOf, details.GatewayID = inv.ID, inv.ActionRequestID, inv.RetryOf, inv.GatewayID
	details.EntryPoint, details.Tool, details.UpstreamToolName, details.RiskLevel, details.ReasonCode = inv.EntryPoint, inv.ToolName, inv.UpstreamToolName, inv.RiskLevel, reasonCode
	return audit.Event{
		Action: "tool_gateway." + action, Outcome: outcome, ReasonCode: reasonCode, EntityType: audit.EntityInvocation, EntityID: inv.ID,
		AgentID: inv.AgentID, UserID: inv.UserID, TokenID: inv.TokenID, RunID: inv.RunID, OwnerID: inv.IdentityOwnerID,
		ApplicationID: inv.ApplicationID, ConnectionID: inv.ConnectionID, ToolName: inv.Scope, Details: details,
	}
}

// RecordReveal writes the audit event for showing a call's unmasked arguments to actor.
func (s *Store) RecordReveal(ctx context.Context, actor access.Actor, inv *Invocation) error {
	batch := &pgx.Batch{}
	audit.QueueEvent(batch, actor, inv.newAuditEvent("arguments_revealed", audit.Unknown, "arguments_revealed", eventDetails{}))
	return s.commits.SendBatch(ctx, batch)
}

// buildDecisionDetails returns the details of a decision. The first decision of a call also records its arguments.
func (s *Store) buildDecisionDetails(c *call, d policy.Decision) eventDetails {
	details, content := c.describeDecision(d)
	details.EventFields = content.SealForEvent(s.keys, c.ID)
	return details
}

func (c *call) describeDecision(d policy.Decision) (details eventDetails, content callcontent.Content) {
	details = eventDetails{
		Decision: d.Effect.String(), Explanation: redact.RedactText(d.Explanation),
		MatchedPolicyIDs: d.MatchedPolicyIDs, EffectiveProfileIDs: d.EffectiveProfileIDs, ResultFilterIDs: d.ResultFilterIDs,
	}
	if c.Status == Pending {
		content.ArgumentsSummary, details.Shadow = c.summary, listDifferingShadows(d)
		details.ArgumentsRepaired = c.ArgumentRepair != nil
	}
	return details, content
}

// describeCompletion returns the details of the terminal audit event, and the content that is stored and deleted with the result.
func (s *Store) describeCompletion(c *call, terminal terminalResult) (details eventDetails, result callcontent.Content) {
	var content callcontent.Content
	if terminal.decision != nil {
		details, content = c.describeDecision(*terminal.decision)
	} else if first := c.Decision; first != nil {
		details.Decision, details.MatchedPolicyIDs = first.Effect.String(), first.MatchedPolicyIDs
	}
	result, details.FilterReport = s.summarizeResult(c, terminal), terminal.filterReport
	content.ResultSummary = result.ResultSummary
	if terminal.status != Failed { // the message of a failure can quote the upstream's response
		content.ErrorMessage = result.ErrorMessage
	}
	details.ErrorCode, details.EventFields = terminal.getErrorCode(), content.SealForEvent(s.keys, c.ID)
	if terminal.latency > 0 {
		details.LatencyMs = new(terminal.latency.Milliseconds())
	}
	return details, result
}

// summarizeResult first scrubs the secret arguments from the response, since a provider may echo one under any name.
func (s *Store) summarizeResult(c *call, terminal terminalResult) (result callcontent.Content) {
	scrubber := redact.NewScrubber(redact.ExtractSecrets(c.arguments))
	response := terminal.result
	if terminal.failure != nil {
		result.ErrorMessage = redact.RedactText(scrubber.ScrubText(terminal.failure.Message))
		if terminal.status == Failed {
			response = terminal.failure.Details
		}
	}
	if response != nil {
		result.ResultSummary = new(redact.Summarize(scrubber.ScrubJSON(response), s.keys.Hash([]byte("result"), []byte(c.CompanyID), response)))
		result.ResultSummary.SizeBytes = len(response)
	}
	return result
}
