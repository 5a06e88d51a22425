// Package approval implements the approver's API: reading action requests, deciding them, and promoting them to trust rules.
package approval

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"fmt"
	"math"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
	"toolgate/internal/policy"
)

// maxListedArgumentBytes is the maximum size of the arguments that a list includes. Get has no limit.
const maxListedArgumentBytes = 16 << 10

// Service reads and decides action requests.
type Service struct {
	Pool        *pgxpool.Pool
	Keys        *vault.Keys
	Hub         *pubsub.Hub
	Snapshots   *snapshot.Cache
	Invocations invocation.Components
	Catalog     catalog.Services
	Rules       *rules.Service
}

// Request is an action request: the request for approval of one call.
type Request struct {
	ID                        ids.UUID       `json:"id"`
	CompanyID                 ids.UUID       `json:"companyId"`
	InvocationID              string         `json:"invocationId"`
	IssueID                   ids.UUID       `json:"issueId"`
	Status                    string         `json:"status"`
	CanonicalArgumentsHash    string         `json:"canonicalArgumentsHash"`
	CanonicalArgumentsSummary redact.Summary `json:"canonicalArgumentsSummary" db:"-"`
	PreviewMarkdown           string         `json:"previewMarkdown" db:"-"`
	ReasonCode                string         `json:"reasonCode"`
	Explanation               string         `json:"explanation"`
	MatchedPolicyIDs          []ids.UUID     `json:"matchedPolicyIds"`
	VersionHash               string         `json:"versionHash"`
	RequestedByAgentID        ids.UUID       `json:"requestedByAgentId"`
	RequestedByUserID         ids.UUID       `json:"requestedByUserId"`
	PayerUserID               ids.UUID       `json:"payerUserId"`
	IdentityOwnerUserID       ids.UUID       `json:"identityOwnerUserId"`
	DecidedByUserID           ids.UUID       `json:"decidedByUserId"`
	ResolvedByUserID          ids.UUID       `json:"resolvedByUserId"`
	DecidedAt                 *time.Time     `json:"decidedAt"`
	ExpiresAt                 time.Time      `json:"expiresAt"`
	ResolvedAt                *time.Time     `json:"resolvedAt"`
	CreatedAt                 time.Time      `json:"createdAt"`
	UpdatedAt                 time.Time      `json:"updatedAt"`

	// The canonical arguments are those that would be sent. OriginalArgumentsHash identifies the original arguments, which differ after an edit.
	OriginalArgumentsHash string                 `json:"askedArgumentsHash"`
	Edit                  *invocation.EditRecord `json:"edit" db:"-"`

	// While the request is pending, at least ApprovalsNeeded more users must approve. AwaitedUserIDs and AwaitedGroupIDs list those that a policy names.
	Quorums         []invocation.Quorum `json:"quorums" db:"-"`
	Approvals       []invocation.Vote   `json:"approvals" db:"-"`
	ApprovalsNeeded int                 `json:"approvalsNeeded" db:"-"`
	AwaitedUserIDs  []ids.UUID          `json:"awaitedUserIds" db:"-"`
	AwaitedGroupIDs []ids.UUID          `json:"awaitedGroupIds" db:"-"`

	// QuorumUnsatisfiable is set while too few members can approve. Any admin may then decline.
	QuorumUnsatisfiable bool `json:"quorumUnsatisfiable,omitzero" db:"-"`

	// ExceededBudgets lists the budgets that the canonical arguments exceed, with their totals at the time of the request or the edit.
	ExceededBudgets []policy.BudgetState `json:"exceededBudgets,omitempty" db:"-"`

	// RememberedUntil is the expiry of the trust rule that rememberForSeconds created. It is set only in the response to Approve.
	RememberedUntil *time.Time `json:"rememberedUntil,omitzero" db:"-"`

	// DataFlow is set if the tool sends data out, and the caller had received untrusted content.
	DataFlow *dataflow.Explanation `json:"dataFlow,omitzero" db:"-"`

	// RunsInClient is set for a call of a coding agent's own tool, which its client runs after the approval.
	RunsInClient bool `json:"runsInClient,omitzero"`

	// PossiblyRun warns that the ledger was restored from a backup, after which this call may have been approved and run.
	PossiblyRun bool `json:"possiblyRun"`

	// Arguments is set for a user who may decide the request, until the call completes. MaskedFields lists the values masked as secrets.
	Arguments    jsontext.Value `json:"arguments,omitzero" db:"-"`
	MaskedFields []string       `json:"maskedFields,omitzero" db:"-"`

	// ArgumentsUnreadable is set in place of Arguments if the stored ones are corrupt. The call then fails if it is approved.
	ArgumentsUnreadable bool `json:"argumentsUnreadable,omitzero" db:"-"`

	// ContentHidden is set if the reader may not read the arguments and the result. Their hashes are then empty too.
	ContentHidden bool `json:"contentHidden" db:"-"`

	// With the status failed, the ErrorCode outcome_unknown means that the call may have taken effect. A user then records a ManualResolution.
	ErrorCode        string `json:"errorCode,omitzero"`
	ManualResolution string `json:"finding,omitzero"`

	ResultSummary *string `json:"resultSummary" db:"-"`
	Error         *string `json:"error" db:"-"` // set only in the response to Approve
}

// IsEditable reports whether an approver can replace the arguments.
func (r Request) IsEditable() bool { return r.PayerUserID == "" && !r.RunsInClient }

// GetDisplayStatus returns Status, except that it returns outcome_unknown or the manual resolution for a call whose outcome is unknown.
func (r Request) GetDisplayStatus() string {
	return invocation.GetDisplayStatus(r.Status, r.ErrorCode, r.ManualResolution)
}

// Item is a Request with its tool, connection and agent, and the reader's permission to decide it.
type Item struct {
	Request            `json:"request"`
	ToolName           string   `json:"toolName"`
	ToolTitle          *string  `json:"toolTitle" db:"-"`
	Scope              string   `json:"scope"`
	CatalogEntryID     ids.UUID `json:"catalogEntryId"`
	ConnectionID       ids.UUID `json:"connectionId"`
	ConnectionName     string   `json:"connectionName"`
	ApplicationName    string   `json:"applicationName"`
	RiskLevel          string   `json:"riskLevel"`
	RequestedByAgentID ids.UUID `json:"requestedByAgentId" db:"-"`
	AgentName          *string  `json:"agentName"`
	TokenName          string   `json:"tokenName,omitzero"`        // set for a gateway's client
	TokenOwnerUserID   ids.UUID `json:"tokenOwnerUserId,omitzero"` // set for a gateway's client
	TokenOwnerName     string   `json:"tokenOwnerName,omitzero"`
	CanDecide          bool     `json:"canDecide" db:"-"`
	CannotDecideReason string   `json:"whyNot,omitzero" db:"-"`    // set if CanDecide is false
	MaxRememberSeconds int      `json:"maxRememberSeconds" db:"-"` // the greatest rememberForSeconds that the reader may send
	HasApproved        bool     `json:"hasApproved" db:"-"`
	ErrorMessage       string   `json:"-" db:"-"`

	Warnings []Warning `json:"warnings" db:"-"` // of a pending request
}

type requestRow struct {
	Item
	callcontent.Row
	LegacyTerminalEvent callcontent.LegacyTerminalEvent
	StoredStatus        string
	ApprovalState       invocation.ApprovalState
	AdminsOnly          bool
	SealedArguments     []byte
}

// selectItemsSQL takes $1 the company ID, $2 the user ID, $3 whether the user is an admin, and $4 the maximum size of the arguments to read.
var selectItemsSQL = `
	SELECT r.id, r.company_id, r.invocation_id, r.issue_id, r.status AS stored_status, ` + invocation.RequestStatusSQL + ` AS status, r.version_hash, r.possibly_run,
		coalesce(nullif(i.edited_hash, ''), i.arguments_hash) AS canonical_arguments_hash, i.arguments_hash AS original_arguments_hash,
		` + callcontent.Columns + `, r.approval_state,
		` + callcontent.LegacyTerminalEventColumn + `,
		i.decision->>'reasonCode' AS reason_code, i.decision->>'explanation' AS explanation, i.decision->'matchedPolicyIds' AS matched_policy_ids,
		i.agent_id AS requested_by_agent_id, i.user_id AS requested_by_user_id, r.payer_id AS payer_user_id, i.entry_point = 'client' AS runs_in_client,
		i.identity_owner_id AS identity_owner_user_id, r.decided_by_user_id, r.decided_by_user_id AS resolved_by_user_id,
		r.decided_at, r.expires_at, i.ended_at AS resolved_at, r.created_at, r.updated_at, i.error_code, i.manual_resolution,
		i.upstream_tool_name AS tool_name, i.scope, i.entry_id AS catalog_entry_id, i.connection_id, i.risk_level,
		(SELECT name FROM connections WHERE id = i.connection_id) AS connection_name,
		coalesce((SELECT name FROM applications WHERE id = i.application_id), '') AS application_name,
		(SELECT name FROM agents WHERE id = i.agent_id) AS agent_name,
		coalesce((SELECT name FROM tokens WHERE id = i.token_id AND kind = 'gateway'), '') AS token_name,
		token_owner.id AS token_owner_user_id, coalesce(token_owner.name, '') AS token_owner_name,
		(SELECT approvers = 'admins' FROM companies WHERE id = $1) AS admins_only,
		CASE WHEN octet_length(i.sealed_arguments) <= $4 THEN i.sealed_arguments END AS sealed_arguments
	FROM action_requests r JOIN invocations i ON i.id = r.invocation_id
	LEFT JOIN LATERAL (SELECT id, name FROM users WHERE i.token_kind = 'gateway' AND id = coalesce(i.user_id, ` + invocation.TokenOwnerSQL + `) LIMIT 1) token_owner ON true
	WHERE r.company_id = $1 AND ` + isVisibleSQL

// Filter is the input of List.
type Filter struct {
	Status string `json:"-" query:"status" validate:"oneof=pending approved executing executed failed rejected expired cancelled"`
	Criteria
	jsonapi.Paging
}

// SetDefaults implements jsonapi.Defaulter.
func (f *Filter) SetDefaults() { f.Status = "pending" }

// storedStatuses maps a public status to the values of action_requests.status that can produce it, so that List can use the index.
var storedStatuses = map[string][]string{
	"pending": {"pending"}, "rejected": {"rejected"}, "expired": {"expired", "pending"}, "cancelled": {"cancelled", "approved"},
	"approved": {"approved"}, "executing": {"approved"}, "executed": {"approved"}, "failed": {"approved"},
}

// List is a page of requests, oldest first.
type List struct {
	ActionRequests []Item `json:"actionRequests"`
	jsonapi.Page
}

// List returns the requests in one status that match in.Criteria.
func (s *Service) List(ctx context.Context, actor access.Actor, in Filter) (list List, err error) {
	page, statuses := in.WithDefaultLimit(), storedStatuses[in.Status]
	args := []any{actor.CompanyID, actor.UserID, actor.IsAdmin(), maxListedArgumentBytes, page.GetCursorArg(), in.Status, page.GetLimitArg()}
	condition, args, err := s.buildCondition(ctx, actor, in.Criteria, statuses, args)
	if err != nil {
		return list, err
	}
	selectByStatus := `(` + selectItemsSQL + ` AND r.status = $%d AND r.id > $5 AND ` + condition + ` AND ` + invocation.RequestStatusSQL + ` = $6 ORDER BY r.id LIMIT $7)`
	query, args := fmt.Sprintf(selectByStatus, len(args)+1), append(args, statuses[0])
	if len(statuses) > 1 {
		query, args = query+` UNION ALL `+fmt.Sprintf(selectByStatus, len(args)+1)+` ORDER BY id LIMIT $7`, append(args, statuses[1])
	}
	rows, err := db.QueryAll[requestRow](ctx, s.Pool, query, args...)
	if err != nil {
		return list, err
	}
	rows, list.Page = jsonapi.Paginate(page, rows, func(r requestRow) ids.UUID { return r.ID })
	if err := s.markUnsatisfiableQuorums(ctx, actor, rows); err != nil {
		return list, err
	}
	list.ActionRequests = make([]Item, len(rows))
	for i := range rows {
		if list.ActionRequests[i], err = s.buildTitledItem(ctx, actor, rows[i]); err != nil {
			return list, err
		}
	}
	return list, nil
}

// buildTitledItem is buildItem with ToolTitle set, if the tool has a title.
func (s *Service) buildTitledItem(ctx context.Context, actor access.Actor, r requestRow) (Item, error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return Item{}, err
	}
	if tool := snap.Catalog.FindByEntryID(r.CatalogEntryID); tool != nil && tool.Title != "" {
		r.ToolTitle = &tool.Title
	}
	return s.buildItem(actor, r), nil
}

// Get returns one request, with its arguments regardless of their size.
func (s *Service) Get(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Item, error) {
	found, err := s.findRequest(ctx, actor, in.ID, math.MaxInt32)
	if err != nil {
		return Item{}, err
	}
	return s.buildTitledItem(ctx, actor, found)
}

func (s *Service) findRequest(ctx context.Context, actor access.Actor, id ids.UUID, argumentBytes int) (requestRow, error) {
	found, err := db.QueryOne[requestRow](ctx, s.Pool, "Action request", selectItemsSQL+` AND r.id = $5`, actor.CompanyID, actor.UserID, actor.IsAdmin(), argumentBytes, id)
	if err != nil {
		return found, err
	}
	rows := []requestRow{found}
	err = s.markUnsatisfiableQuorums(ctx, actor, rows)
	return rows[0], err
}

func (s *Service) buildItem(actor access.Actor, r requestRow) Item {
	item := r.Item
	item.RequestedByAgentID, item.HasApproved = item.Request.RequestedByAgentID, r.ApprovalState.HasVoted(actor.UserID)
	if err := r.checkDecider(actor); err != nil {
		item.CannotDecideReason = err.Error()
	}
	item.CanDecide = item.CannotDecideReason == ""
	if item.CanDecide && item.Status == "pending" {
		item.MaxRememberSeconds, _ = r.getMaxRememberSeconds(actor)
	}
	item.ExceededBudgets = r.ApprovalState.ExceededBudgets
	item.Edit, item.Quorums, item.Approvals = r.ApprovalState.LastEdit, r.ApprovalState.Quorums, r.ApprovalState.Votes
	if item.Status == "pending" {
		item.ApprovalsNeeded, item.AwaitedUserIDs = r.ApprovalState.CountApprovalsNeeded(r.RequestedByUserID), r.ApprovalState.ListAwaitedApprovers(r.RequestedByUserID)
		item.AwaitedGroupIDs = r.ApprovalState.ListAwaitedGroups(r.RequestedByUserID)
	}
	if !actor.CanReadContent(access.Call{UserID: r.RequestedByUserID, IdentityOwnerID: r.IdentityOwnerUserID, ActorMayDecide: item.CanDecide}) {
		item.hideContent()
	} else {
		s.unsealContent(&item, r)
	}
	// Both lines are JSON, which contains no line break, so their content cannot terminate the Markdown code block.
	item.PreviewMarkdown = "```json\n" + string(jsonapi.MustMarshal(item.Scope)) + "\n" + item.CanonicalArgumentsSummary.Summary + "\n```"
	if item.CanDecide && r.SealedArguments != nil {
		arguments, err := s.Invocations.Store.UnsealArguments(item.InvocationID, r.SealedArguments)
		if item.ArgumentsUnreadable = err != nil; !item.ArgumentsUnreadable {
			item.Arguments, item.MaskedFields = redact.Mask(arguments)
		}
	}
	if evidence := r.ApprovalState.DataFlow; evidence != nil {
		item.DataFlow = s.Invocations.Store.GetLabelLedger().Explain(evidence, actor, item.Arguments)
	}
	if item.Status == "pending" {
		item.Warnings = item.listWarnings(r.SealedArguments)
	}
	return item
}

// RevealedArguments is the result of RevealArguments.
type RevealedArguments struct {
	Arguments     jsontext.Value `json:"arguments"`
	ArgumentsHash string         `json:"argumentsHash"`
}

// RevealArguments returns the unmasked arguments, so that an agent cannot use masking to hide a value from an approver. It is audited.
func (s *Service) RevealArguments(ctx context.Context, actor access.Actor, in jsonapi.ByID) (RevealedArguments, error) {
	found, err := s.findRequest(ctx, actor, in.ID, math.MaxInt32)
	if err == nil {
		err = found.checkDecider(actor)
	}
	if err != nil {
		return RevealedArguments{}, err
	}
	if found.SealedArguments == nil {
		return RevealedArguments{}, apierror.Conflict("arguments_erased", "The call has ended, and its arguments have been erased")
	}
	inv, err := s.Invocations.Store.Find(ctx, actor.CompanyID, found.InvocationID)
	if err == nil {
		err = s.Invocations.Store.RecordReveal(ctx, actor, inv)
	}
	if err != nil {
		return RevealedArguments{}, err
	}
	arguments, err := s.Invocations.Store.UnsealArguments(inv.ID, found.SealedArguments)
	return RevealedArguments{Arguments: arguments, ArgumentsHash: found.CanonicalArgumentsHash}, err
}

// unsealContent sets the item's summaries, edit changes and error message from the stored row.
func (s *Service) unsealContent(item *Item, stored requestRow) {
	summaries := stored.Open(s.Keys, item.InvocationID)
	item.CanonicalArgumentsSummary = *summaries.GetCurrentArguments()
	item.ErrorMessage = cmp.Or(summaries.Result.ErrorMessage, stored.LegacyTerminalEvent.ErrorMessage)
	if result := summaries.Result.ResultSummary; result != nil {
		item.ResultSummary = &result.Summary
	}
	if item.Edit != nil && summaries.Edited.Changes != nil {
		item.Edit.Changes = summaries.Edited.Changes
	}
}

// hideContent also clears the hashes, which would let the reader confirm a guess by making a call with the same arguments.
func (item *Item) hideContent() {
	item.ContentHidden, item.CanonicalArgumentsSummary = true, redact.Summary{Summary: callcontent.HiddenText}
	item.CanonicalArgumentsHash, item.OriginalArgumentsHash = "", ""
	if item.Edit != nil {
		item.Edit = &invocation.EditRecord{UserID: item.Edit.UserID, At: item.Edit.At}
	}
}
