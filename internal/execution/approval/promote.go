package approval

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// anyArguments is the ArgumentMode of a trust rule that matches any arguments.
const anyArguments = "action"

// PromoteInput is the input of Promote. Its ID is the action request's.
type PromoteInput struct {
	jsonapi.ByID
	Name              string                    `json:"name" validate:"omitempty,name"`
	Description       *string                   `json:"description" validate:"omitnil,max=4000"`
	Priority          *int                      `json:"priority" validate:"omitnil,min=0,max=10000"` // if omitted, 40, or lower if the rule must precede a policy
	ApprovalThreshold int                       `json:"approvalThreshold" validate:"min=1,max=50"`
	ArgumentMode      string                    `json:"argumentMode" validate:"oneof=exact action"`
	Scope             TrustScope                `json:"scope"`
	Selectors         map[string]jsontext.Value `json:"selectors"`
	Conditions        jsontext.Value            `json:"conditions" validate:"object"` // as for a policy
	ArgumentFilters   jsontext.Value            `json:"argumentFilters" validate:"object"`
	ExpiresAt         *time.Time                `json:"expiresAt"`
	BatchApproval     jsontext.Value            `json:"batchApproval" validate:"object"`
}

// TrustScope chooses the selectors of a trust rule. It can narrow the approved scope, but not widen it.
type TrustScope struct {
	IncludeAgent        *bool `json:"includeAgent"`
	IncludeProject      *bool `json:"includeProject"`
	IncludeApplication  *bool `json:"includeApplication"`
	IncludeConnection   *bool `json:"includeConnection"`
	IncludeTool         *bool `json:"includeTool"`
	IncludeIssue        bool  `json:"includeIssue"`
	IncludeCatalogEntry bool  `json:"includeCatalogEntry"`
}

// SetDefaults implements jsonapi.Defaulter.
func (p *PromoteInput) SetDefaults() { p.ApprovalThreshold, p.ArgumentMode = 2, "exact" }

// approvedCall is an action request joined with its invocation.
type approvedCall struct {
	ID, PayerID, IdentityOwnerID         ids.UUID
	Approved, CountsTowardTrust          bool // the latter also requires that the call has not failed
	AwaitsReview                         bool // the tool is new or changed, so its calls require approval regardless of trust rules
	Edited, RequiresQuorum               bool
	VersionHash, SchemaHash              string
	InvocationID, ArgumentsHash          string
	UpstreamToolName                     string
	EntryID, ConnectionID, ApplicationID ids.UUID
	AgentID, ProjectID, IssueID          ids.UUID
	GatewayID, GatewayTokenID            ids.UUID
	PolicyID                             ids.UUID // the policy that required approval, if any

	waiver *policy.Waiver // set to create a time-limited rule
}

const selectApprovedCallsSQL = `
	SELECT r.id, r.payer_id, i.identity_owner_id, r.version_hash, r.schema_hash, r.invocation_id, i.edited_hash <> '' AS edited, r.requires_quorum,
		r.status = 'approved' AS approved, r.status = 'approved' AND (i.ended_at IS NULL OR i.status = 'succeeded') AS counts_toward_trust,
		i.arguments_hash, i.upstream_tool_name, i.entry_id, i.connection_id, i.application_id, i.agent_id, i.project_id, i.issue_id,
		i.gateway_id, CASE WHEN i.token_kind = 'gateway' THEN i.token_id END AS gateway_token_id,
		(i.decision #>> '{matchedPolicyIds,0}')::uuid AS policy_id,
		EXISTS (SELECT FROM catalog_entries WHERE id = i.entry_id AND (status = 'quarantined' OR pending_review_since IS NOT NULL AND reviewed_at IS NULL)) AS awaits_review
	FROM action_requests r JOIN invocations i ON i.id = r.invocation_id WHERE r.company_id = $1`

func findApprovedCall(ctx context.Context, q db.Querier, actor access.Actor, id ids.UUID) (approvedCall, error) {
	a, err := db.QueryOne[approvedCall](ctx, q, "Action request", selectApprovedCallsSQL+` AND r.id = $2`, actor.CompanyID, id)
	switch {
	case err != nil:
		return a, err
	case !actor.CanSee(a.IdentityOwnerID):
		return a, apierror.NotFound("Action request")
	case a.PayerID != "":
		return a, errCharge
	case a.Edited:
		return a, errEdited
	case a.RequiresQuorum:
		return a, errQuorum
	case !a.Approved:
		return a, errNotApproved
	}
	return a, nil
}

// buildCall returns the approved call without its arguments.
func (a approvedCall) buildCall(tools []*catalog.Tool) policy.Call {
	return rules.TrustSelectors{
		AgentID: a.AgentID, GatewayID: a.GatewayID, TokenID: a.GatewayTokenID, UserID: a.IdentityOwnerID,
		ProjectID: a.ProjectID, IssueID: a.IssueID, ConnectionID: a.ConnectionID, ToolName: a.UpstreamToolName,
	}.BuildCall(tools, a.ArgumentsHash)
}

// Errors for an action request that cannot be promoted to a trust rule.
var (
	errCharge      = apierror.Unprocessable("A charge always needs its payer's approval, so it cannot become a trust rule")
	errEdited      = apierror.Unprocessable("An edited call does not count toward a trust rule")
	errQuorum      = apierror.Unprocessable("A policy requires a quorum for this call, which no trust rule can waive")
	errNotApproved = apierror.Unprocessable("Trust rules can only be created from approved or executed action requests")
)

// Promote creates a trust rule from an action request that has at least in.ApprovalThreshold matching approvals. If an active
// rule has the same caller, tool and arguments, it updates and returns that rule.
func (s *Service) Promote(ctx context.Context, actor access.Actor, in PromoteInput) (rules.SavedPolicy, error) {
	tools, err := s.Rules.LoadTools(ctx, actor)
	if err != nil {
		return rules.SavedPolicy{}, err
	}
	return s.Rules.SavePolicy(ctx, actor, "tool_trust_rule.created", func(tx pgx.Tx, entry *audit.Entry) (rules.Policy, error) {
		source, err := findApprovedCall(ctx, tx, actor, in.ID)
		if err != nil {
			return rules.Policy{}, err
		}
		if !source.CountsTowardTrust {
			return rules.Policy{}, errNotApproved
		}
		count, err := in.countMatchingApprovals(ctx, tx, actor.CompanyID, source)
		if err != nil {
			return rules.Policy{}, err
		}
		if count < in.ApprovalThreshold {
			return rules.Policy{}, apierror.Unprocessable("Trust rule requires %d matching approved actions; found %d", in.ApprovalThreshold, count)
		}
		return in.saveRule(ctx, tx, actor, entry, source, count, tools)
	})
}

// countMatchingApprovals counts the approved calls that the rule would match, excluding failed, edited and quorum-approved ones.
func (p PromoteInput) countMatchingApprovals(ctx context.Context, q db.Querier, companyID ids.UUID, source approvedCall) (int, error) {
	return db.QueryValue[int](ctx, q, `
		SELECT count(*) FROM (`+selectApprovedCallsSQL+` AND r.status = 'approved') a
		WHERE counts_toward_trust AND NOT edited AND NOT requires_quorum AND entry_id = $2 AND version_hash = $3 AND schema_hash = $4
			AND (agent_id, project_id, gateway_token_id, identity_owner_id) IS NOT DISTINCT FROM ($5::uuid, $6::uuid, $7::uuid, $8::uuid)
			AND (NOT $9 OR issue_id IS NOT DISTINCT FROM $10::uuid) AND ($11 OR arguments_hash = $12)`,
		companyID, source.EntryID, source.VersionHash, source.SchemaHash,
		source.AgentID, source.ProjectID, source.GatewayTokenID, source.IdentityOwnerID,
		p.Scope.IncludeIssue, source.IssueID, p.ArgumentMode == anyArguments, source.ArgumentsHash)
}

// TrustAnyArguments creates a trust rule for the caller and tool version of an approved action request,
// with any arguments. It requires an admin, and is idempotent.
func (s *Service) TrustAnyArguments(ctx context.Context, actor access.Actor, actionRequestID ids.UUID) (rules.Policy, error) {
	if err := access.Admin.Check(actor); err != nil {
		return rules.Policy{}, err
	}
	tools, err := s.Rules.LoadTools(ctx, actor)
	if err != nil {
		return rules.Policy{}, err
	}
	rule, err := audit.ChangeConfig(ctx, s.Pool, actor, "tool_trust_rule.remembered", func(tx pgx.Tx, entry *audit.Entry) (rules.Policy, error) {
		source, err := findApprovedCall(ctx, tx, actor, actionRequestID)
		if err != nil {
			return rules.Policy{}, err
		}
		return PromoteInput{ApprovalThreshold: 1, ArgumentMode: anyArguments}.saveRule(ctx, tx, actor, entry, source, 1, tools)
	})
	return rule, explainMissingRule(err)
}

// saveRule validates the request against source, and stores the trust rule. It rejects a rule that would allow no call.
func (p PromoteInput) saveRule(ctx context.Context, tx pgx.Tx, actor access.Actor, entry *audit.Entry, source approvedCall, approvalCount int, tools []*catalog.Tool) (rules.Policy, error) {
	if p.ExpiresAt != nil && p.ExpiresAt.Before(time.Now()) {
		return rules.Policy{}, apierror.Unprocessable("expiresAt must be in the future")
	}
	filters, filtersErr := p.buildArgumentFilters(source)
	selectors, selectorsErr := p.buildSelectors(source)
	if err := cmp.Or(filtersErr, selectorsErr, policy.ValidateConditions(p.Conditions)); err != nil {
		return rules.Policy{}, err
	}
	if err := rules.ValidateSelectors(ctx, tx, actor.CompanyID, jsonapi.MustMarshal(p.Selectors)); err != nil {
		return rules.Policy{}, err
	}
	call := source.buildCall(tools)
	if call.Tool == nil || call.Tool.VersionHash != source.VersionHash {
		return rules.Policy{}, apierror.Unprocessable("The tool %s was changed or removed after this request, so the trust rule would not apply", source.UpstreamToolName)
	}
	if source.AwaitsReview {
		return rules.Policy{}, apierror.Unprocessable("The tool %s awaits review, so a trust rule would not apply. Accept the tool first", source.UpstreamToolName)
	}
	rule, err := rules.SaveTrustRule(ctx, tx, actor, rules.TrustRuleSpec{
		Name: p.Name, Description: p.Description, Priority: p.Priority, Selectors: jsonapi.MustMarshal(selectors), Conditions: p.Conditions,
		ApprovedCall: call, ApprovalPolicyID: source.PolicyID,
		Trust: policy.Trust{
			SourceActionRequestID: source.ID, SourceInvocationID: source.InvocationID, SourceApprovalCount: approvalCount,
			ApprovalThreshold: p.ApprovalThreshold, ArgumentFilters: filters, ExpiresAt: p.ExpiresAt, BatchApproval: p.BatchApproval,
			CatalogVersionHash: source.VersionHash, SchemaHash: source.SchemaHash, Waiver: source.waiver,
		},
	})
	*entry = audit.Entry{
		ID: rule.ID, After: rule.PolicyFields,
		AgentID: source.AgentID, ApplicationID: source.ApplicationID, ConnectionID: source.ConnectionID,
	}
	return rule, err
}

func (p PromoteInput) buildArgumentFilters(source approvedCall) (policy.ArgumentFilters, error) {
	filters := policy.ArgumentFilters{ExactHash: source.ArgumentsHash}
	if p.ArgumentMode == anyArguments {
		filters = policy.ArgumentFilters{AllowAny: true}
	}
	var requested policy.ArgumentFilters
	if !jsonapi.IsNull(p.ArgumentFilters) && (jsonapi.Unmarshal(p.ArgumentFilters, &requested) != nil || requested != filters) {
		return filters, apierror.Unprocessable(`argumentFilters must be the exactHash of the reviewed arguments; to trust any, send argumentMode "action" alone`)
	}
	return filters, nil
}

// buildSelectors restricts the rule to the approved caller: an agent or a gateway token, and the user whose identity it used.
func (p PromoteInput) buildSelectors(source approvedCall) (map[string]jsontext.Value, error) {
	selectors := map[string]jsontext.Value{}
	maps.Copy(selectors, p.Selectors)
	for _, selector := range []struct {
		key, value string
		include    *bool // nil means true
		optional   bool
	}{
		{key: "agentId", value: string(source.AgentID), include: p.Scope.IncludeAgent},
		{key: "gatewayId", value: string(source.GatewayID)},
		{key: "tokenId", value: string(source.GatewayTokenID)},
		{key: "userId", value: string(source.IdentityOwnerID)},
		{key: "projectId", value: string(source.ProjectID), include: p.Scope.IncludeProject},
		{key: "applicationId", value: string(source.ApplicationID), include: p.Scope.IncludeApplication},
		{key: "connectionId", value: string(source.ConnectionID), include: p.Scope.IncludeConnection},
		{key: "toolName", value: source.UpstreamToolName, include: p.Scope.IncludeTool},
		{key: "issueId", value: string(source.IssueID), include: &p.Scope.IncludeIssue, optional: true},
		{key: "catalogEntryId", value: string(source.EntryID), include: &p.Scope.IncludeCatalogEntry, optional: true},
	} {
		isOmitted := selector.include != nil && !*selector.include
		if selector.value == "" || isOmitted && selector.optional {
			continue
		}
		var requested string
		if raw, found := selectors[selector.key]; isOmitted || found && (json.Unmarshal(raw, &requested) != nil || !strings.EqualFold(requested, selector.value)) {
			return nil, apierror.Unprocessable("A trust rule must keep the %s that was reviewed", selector.key)
		}
		selectors[selector.key] = jsonapi.MustMarshal(selector.value)
	}
	return selectors, nil
}

// TrustOptions lists the trust rules that Promote would create from an action request at the default threshold.
type TrustOptions struct {
	Exact   bool // a rule for the approved arguments
	Any     bool // a rule for any arguments
	Trusted bool // a trust rule already allows such a call
}

// GetTrustOptions returns the TrustOptions of one action request.
func (s *Service) GetTrustOptions(ctx context.Context, actor access.Actor, actionRequestID ids.UUID) (options TrustOptions, err error) {
	source, err := findApprovedCall(ctx, s.Pool, actor, actionRequestID)
	if apierror.From(err) != nil || err == nil && (!source.CountsTowardTrust || source.AwaitsReview) {
		return options, nil
	} else if err != nil {
		return options, err
	}
	tools, err := s.Rules.LoadTools(ctx, actor)
	call := source.buildCall(tools)
	if err != nil || call.Tool == nil || call.Tool.VersionHash != source.VersionHash {
		return options, err
	}
	check, err := rules.CheckTrust(ctx, s.Pool, actor.CompanyID, call)
	if err != nil {
		return options, err
	}
	for _, filters := range check.Filters {
		if filters.Matches(source.ArgumentsHash) && check.OverriddenBy == nil {
			return TrustOptions{Trusted: true}, nil
		}
	}
	var p PromoteInput
	p.SetDefaults()
	exactCount, err := p.countMatchingApprovals(ctx, s.Pool, actor.CompanyID, source)
	if err != nil {
		return options, err
	}
	p.ArgumentMode = anyArguments
	anyCount, err := p.countMatchingApprovals(ctx, s.Pool, actor.CompanyID, source)
	return TrustOptions{Exact: exactCount >= p.ApprovalThreshold, Any: anyCount >= p.ApprovalThreshold}, err
}
