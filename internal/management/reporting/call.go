package reporting

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"slices"
	"strings"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// maxRetryDepth bounds the retries that are followed back to the call whose approval they reuse.
const maxRetryDepth = 100

// statusesByAction maps each action that changes a call's status, without gatewayPrefix, to that status.
var statusesByAction = map[string]string{
	"call_deferred": "deferred", "approval_requested": "awaiting_approval", "approval_granted": "authorized", "call_allowed": "executing",
	"call_completed": "succeeded", "call_failed": "failed", "call_denied": "denied", "call_cancelled": "cancelled",
	"approval_declined": "declined", "approval_expired": "expired",
}

// startActions are the actions that can be the first event of a call.
var startActions = []string{
	gatewayPrefix + "call_allowed", gatewayPrefix + "approval_requested", gatewayPrefix + "call_deferred",
	gatewayPrefix + "call_completed", gatewayPrefix + "call_failed", gatewayPrefix + "call_denied", gatewayPrefix + "call_cancelled",
}

// Call summarizes the audit events of one call. Its names are the current ones.
type Call struct {
	InvocationID    string    `json:"invocationId"`
	CreatedAt       time.Time `json:"createdAt"`
	Tool            string    `json:"tool"`
	RiskLevel       string    `json:"riskLevel"`
	Status          string    `json:"status"`
	ErrorCode       string    `json:"errorCode,omitzero"`
	User            Reference `json:"user,omitzero"` // whom the call was for, or the owner of a shared gateway token
	Client          Reference `json:"client,omitzero"`
	GatewayName     string    `json:"gatewayName,omitzero"`
	Agent           Reference `json:"agent,omitzero"`
	Connection      Reference `json:"connection,omitzero"`
	ActionRequestID ids.UUID  `json:"actionRequestId,omitzero"`
	RetryOf         string    `json:"retryOf,omitzero"`

	// ReasonCode is that of the first decision. Policy is the policy or trust rule that made it.
	ReasonCode string    `json:"reasonCode"`
	Policy     Reference `json:"policy,omitzero"`

	// ApprovedBy lists the votes for the final arguments. For a retry that reused an approval, it lists those of the original call.
	ApprovedBy         []Approver `json:"approvedBy"`
	DeclinedBy         Reference  `json:"declinedBy,omitzero"`
	EditedBy           Reference  `json:"editedBy,omitzero"`
	TrustRuleCreatedBy Reference  `json:"trustRuleCreatedBy,omitzero"`

	ArgumentsSummary string `json:"argumentsSummary"` // of the edited arguments, if EditedBy is set
	HasInvocation    bool   `json:"hasInvocation"`    // false once retention has deleted the invocation

	isHidden bool
}

// Reference identifies a user or an object. Name is empty if it has been deleted.
type Reference struct {
	ID   ids.UUID `json:"id"`
	Name string   `json:"name"`
}

// GetLabel returns Name, or else ID.
func (r Reference) GetLabel() string { return cmp.Or(r.Name, string(r.ID)) }

func newReference(id ids.UUID, name *string) Reference { return Reference{id, *cmp.Or(name, new(""))} }

// Approver is a user who approved a call.
type Approver struct {
	Reference
	ApprovedAt time.Time `json:"approvedAt"`
}

// IsTrusted reports whether a trust rule allowed the call.
func (c Call) IsTrusted() bool { return c.ReasonCode == policy.ReasonTrustRule }

// FormatApprovers returns the names of the approvers, or describes the trust rule that allowed the call.
func (c Call) FormatApprovers() string {
	var names []string
	for _, approver := range c.ApprovedBy {
		names = append(names, approver.GetLabel())
	}
	if len(names) == 0 && c.IsTrusted() {
		return strings.TrimSuffix("Trust rule “"+c.Policy.GetLabel()+"”, created by "+c.TrustRuleCreatedBy.GetLabel(), ", created by ")
	}
	return strings.Join(names, ", ")
}

// loadCalls returns those of invocationIDs that actor may see, in the same order.
func (s *Service) loadCalls(ctx context.Context, actor access.Actor, invocationIDs []string) ([]Call, error) {
	callsByID, err := s.summarizeCalls(ctx, actor, invocationIDs, maxRetryDepth)
	if err != nil {
		return nil, err
	}
	var calls []Call
	for _, id := range invocationIDs {
		if call := callsByID[id]; call != nil && !call.isHidden {
			calls = append(calls, *call)
		}
	}
	return calls, s.addCurrentState(ctx, actor, calls)
}

// loadEntityEvents returns the events about entityIDs whose action matches the regular expression actionPattern, oldest first.
func (s *Service) loadEntityEvents(ctx context.Context, companyID ids.UUID, entityIDs []string, actionPattern string) ([]Event, error) {
	return db.QueryAll[Event](ctx, s.Pool, buildEventsSQL(`
		SELECT found.* FROM unnest($2::text[]) requested,
			LATERAL (SELECT * FROM audit_events WHERE entity_id = requested AND `+disableIndexScan(`company_id = $1`)+` AND action ~ $3 OFFSET 0) found`,
	)+` ORDER BY e.seq`, companyID, slices.Compact(slices.Sorted(slices.Values(entityIDs))), actionPattern)
}

func (s *Service) summarizeCalls(ctx context.Context, actor access.Actor, invocationIDs []string, retryDepth int) (map[string]*Call, error) {
	// The pattern omits the events whose number a caller controls, such as call_replayed.
	const actionPattern = `\.(call_(allowed|deferred|completed|failed|denied|cancelled)|approval_(requested|voted|granted|declined|expired)|arguments_edited|outcome_resolved)$`
	events, err := s.loadEntityEvents(ctx, actor.CompanyID, invocationIDs, actionPattern)
	if err != nil {
		return nil, err
	}
	calls, requestedCalls := map[string]*Call{}, map[string]bool{}
	for _, e := range events {
		if calls[e.EntityID] == nil {
			calls[e.EntityID] = &Call{}
		}
		s.applyEvent(actor, calls[e.EntityID], e)
		requestedCalls[e.EntityID] = requestedCalls[e.EntityID] || e.Action == gatewayPrefix+"approval_requested"
	}
	var retries []*Call
	var originalIDs []string
	for id, call := range calls {
		if call.RetryOf != "" && call.ActionRequestID != "" && !requestedCalls[id] && retryDepth > 0 {
			retries, originalIDs = append(retries, call), append(originalIDs, call.RetryOf)
		}
	}
	if len(retries) == 0 {
		return calls, nil
	}
	originals, err := s.summarizeCalls(ctx, actor, originalIDs, retryDepth-1)
	for _, retry := range retries {
		if original := originals[retry.RetryOf]; original != nil {
			retry.ApprovedBy = original.ApprovedBy
		}
	}
	return calls, err
}

// applyEvent updates call with its next event.
func (s *Service) applyEvent(actor access.Actor, call *Call, e Event) {
	var details struct {
		RiskLevel        string     `json:"riskLevel"`
		ActionRequestID  ids.UUID   `json:"actionRequestId"`
		RetryOf          string     `json:"retryOf"`
		MatchedPolicyIDs []ids.UUID `json:"matchedPolicyIds"`
		ErrorCode        string     `json:"errorCode"`
		callcontent.EventContent
	}
	_ = json.Unmarshal(e.Details, &details) // an altered event, which chain verification reports, must not fail the page
	action, reasonCode, eventActor := strings.TrimPrefix(e.Action, gatewayPrefix), *cmp.Or(e.ReasonCode, new("")), newReference(e.ActorID, e.ActorDisplayName)
	if call.InvocationID == "" {
		*call = newCall(e)
		call.RiskLevel, call.RetryOf, call.ReasonCode = details.RiskLevel, details.RetryOf, reasonCode
		if len(details.MatchedPolicyIDs) > 0 {
			call.Policy.ID = details.MatchedPolicyIDs[0]
		}
	}
	call.isHidden = call.isHidden || !actor.CanSee(e.OwnerID)
	call.Status, call.ActionRequestID = cmp.Or(statusesByAction[action], call.Status), cmp.Or(details.ActionRequestID, call.ActionRequestID)
	call.ErrorCode = cmp.Or(details.ErrorCode, call.ErrorCode)
	switch {
	case action == "approval_voted", action == "approval_granted":
		call.ApprovedBy = append(call.ApprovedBy, Approver{eventActor, e.CreatedAt})
	case action == "approval_requested":
		call.ApprovedBy = nil
	case action == "arguments_edited":
		call.ApprovedBy, call.EditedBy = nil, eventActor
	case action == "approval_declined":
		call.DeclinedBy = eventActor
	case action == "outcome_resolved", reasonCode == invocation.CodeOutcomeUnknown, reasonCode == policy.ReasonRateLimited:
		call.Status = reasonCode
	}
	if (call.ArgumentsSummary == "" || action == "arguments_edited") && actor.CanReadContent(access.Call{UserID: e.UserID, IdentityOwnerID: e.OwnerID}) {
		if details.Open(s.Keys, e.EntityID); details.ArgumentsSummary != nil {
			call.ArgumentsSummary = details.ArgumentsSummary.Summary
		}
	}
}

// newCall returns the fields of a call that its first event has outside its details.
func newCall(e Event) Call {
	call := Call{
		InvocationID: e.EntityID, CreatedAt: e.CreatedAt, Tool: *cmp.Or(e.ToolName, new("")), User: Reference{ID: e.UserID},
		Agent: newReference(e.AgentID, e.AgentDisplayName), Connection: newReference(e.ConnectionID, e.ConnectionDisplayName),
	}
	if e.TokenDisplayName != nil {
		call.Client, call.GatewayName = newReference(e.TokenID, e.TokenDisplayName), *cmp.Or(e.GatewayDisplayName, new(""))
		if call.User.ID == "" && e.ActorType == "user" {
			call.User.ID = e.ActorID
		}
	}
	return call
}

// addCurrentState sets the names of users and policies, the creators of trust rules, and HasInvocation.
func (s *Service) addCurrentState(ctx context.Context, actor access.Actor, calls []Call) error {
	var invocationIDs, trustRuleIDs []string
	var userIDs, policyIDs []ids.UUID
	for _, call := range calls {
		invocationIDs, userIDs, policyIDs = append(invocationIDs, call.InvocationID), append(userIDs, call.User.ID), append(policyIDs, call.Policy.ID)
		if call.IsTrusted() {
			trustRuleIDs = append(trustRuleIDs, string(call.Policy.ID))
		}
	}
	states, err := db.QueryAll[struct {
		UserName, PolicyName string
		HasInvocation        bool
	}](ctx, s.Pool, `
		SELECT coalesce((SELECT name FROM users WHERE id = c.user_id), '') AS user_name, coalesce((SELECT name FROM policies WHERE id = c.policy_id), '') AS policy_name,
			(SELECT true FROM invocations WHERE id = c.invocation_id) IS TRUE AS has_invocation
		FROM unnest($1::text[], $2::uuid[], $3::uuid[]) WITH ORDINALITY AS c (invocation_id, user_id, policy_id, ordinal) ORDER BY ordinal`, invocationIDs, userIDs, policyIDs)
	if err != nil {
		return err
	}
	creations, err := s.loadEntityEvents(ctx, actor.CompanyID, trustRuleIDs, `^tool_trust_rule\.(created|remembered)$`)
	for i, state := range states {
		call := &calls[i]
		call.User.Name, call.Policy.Name, call.HasInvocation = state.UserName, state.PolicyName, state.HasInvocation
		if index := slices.IndexFunc(creations, func(e Event) bool { return e.EntityID == string(call.Policy.ID) }); index >= 0 {
			creation := creations[index]
			call.TrustRuleCreatedBy, call.Policy.Name = newReference(creation.ActorID, creation.ActorDisplayName), cmp.Or(call.Policy.Name, creation.GetSubjectName())
		}
	}
	return err
}
