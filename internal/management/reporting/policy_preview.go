package reporting

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"maps"
	"math"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

const (
	maxPreviewEvents = 3000 // the audit events that one preview examines
	maxPreviewCalls  = 10
	// maxPreviewToolKeys bounds the index scans of one preview. For a policy that selects more tools, it examines the events of all tools.
	maxPreviewToolKeys = 100
)

// PolicyPreviewRequest is an unsaved policy. It accepts the fields of a policy, none of which is required.
type PolicyPreviewRequest struct {
	Name        string         `json:"name" validate:"max=200"`
	Description *string        `json:"description"`
	PolicyType  string         `json:"policyType" validate:"max=100"` // defaults to block
	Priority    *int           `json:"priority"`
	Enabled     *bool          `json:"enabled"`
	Shadow      *bool          `json:"shadow"`
	Selectors   jsontext.Value `json:"selectors" validate:"object"`
	Conditions  jsontext.Value `json:"conditions" validate:"object"`
	Config      jsontext.Value `json:"config" validate:"object"`
}

// PolicyPreview describes the recent calls that a policy selects. It counts only the calls that are visible to the actor.
type PolicyPreview struct {
	ValidationError string           `json:"validationError,omitzero"` // why the policy's conditions or config would be rejected
	Warnings        []policy.Warning `json:"warnings"`

	SelectedToolCount int                 `json:"selectedToolCount"`
	MatchedCallCount  int                 `json:"matchedCallCount"`
	IsTruncated       bool                `json:"truncated"` // older calls were not examined
	Tools             []PolicyPreviewTool `json:"tools"`     // the most called first
	Calls             []PolicyPreviewCall `json:"calls"`     // the newest maxPreviewCalls
}

// PolicyPreviewTool counts the selected calls of one tool.
type PolicyPreviewTool struct {
	ToolName  string `json:"toolName"`
	CallCount int    `json:"callCount"`
}

// PolicyPreviewCall is one selected call. ArgumentsSummary is null if the actor may not read the call's content.
type PolicyPreviewCall struct {
	InvocationID     string          `json:"invocationId"`
	ToolName         string          `json:"toolName"`
	CallerName       string          `json:"callerName"`
	Status           string          `json:"status"`
	ArgumentsSummary *redact.Summary `json:"argumentsSummary" db:"-"`
	CreatedAt        time.Time       `json:"createdAt"`
}

// recentCall has the attributes of a call that selectors test.
type recentCall struct {
	PolicyPreviewCall
	TokenKind                            access.TokenKind
	EntryID, TokenID, AgentID, UserID    ids.UUID
	GatewayID, IssueID, ProjectID, RunID ids.UUID
	RoutineID                            ids.UUID
}

func (c recentCall) toActor() access.Actor {
	return access.Actor{
		Kind: c.TokenKind, TokenID: c.TokenID, AgentID: c.AgentID, UserID: c.UserID, RunID: c.RunID,
		GatewayID: c.GatewayID, IssueID: c.IssueID, ProjectID: c.ProjectID, RoutineID: c.RoutineID,
	}
}

// PreviewPolicy returns the warnings of an unsaved policy, and the recent calls that it selects. It does not
// evaluate conditions on the arguments, which are erased when a call completes, or on the time.
func (s *Service) PreviewPolicy(ctx context.Context, actor access.Actor, in PolicyPreviewRequest) (preview PolicyPreview, err error) {
	draft := policy.Policy{Name: in.Name, Type: cmp.Or(in.PolicyType, policy.TypeBlock), Selectors: in.Selectors, Conditions: in.Conditions, Config: in.Config}
	selector, err := draft.CompileSelector()
	if err != nil {
		return preview, err
	}
	if err := draft.Validate(); err != nil {
		preview.ValidationError = err.Error()
	}
	if preview.Warnings, err = s.Rules.CheckDraft(ctx, actor, draft); err != nil {
		return preview, err
	}
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return preview, err
	}
	toolKeys := listSelectedToolKeys(snap, actor.CompanyID, draft.ParseUsage())
	calls, isTruncated, err := s.listRecentCalls(ctx, actor, toolKeys)
	if err != nil {
		return preview, err
	}
	calls = slices.DeleteFunc(calls, func(c recentCall) bool {
		tool := snap.Catalog.FindByEntryID(c.EntryID)
		return tool == nil || !selector.SelectsCall(&tool.Tool, new(snap.BuildCaller(c.toActor())))
	})
	preview.SelectedToolCount, preview.MatchedCallCount, preview.IsTruncated, preview.Tools = len(toolKeys), len(calls), isTruncated, countCallsByTool(calls)
	preview.Calls, err = s.addArgumentSummaries(ctx, actor, calls[:min(len(calls), maxPreviewCalls)])
	return preview, err
}

func listSelectedToolKeys(snap *snapshot.Snapshot, companyID ids.UUID, usage policy.Usage) (keys []int64) {
	for _, tool := range snap.Catalog.Entries {
		if !tool.Removed && usage.SelectsTool(&tool.Tool) {
			keys = append(keys, audit.HashIndexKey(companyID, tool.Scope))
		}
	}
	return keys
}

// listRecentCalls returns the calls of the newest events that actor may see, newest first. Invocations have no index by company and time.
func (s *Service) listRecentCalls(ctx context.Context, actor access.Actor, toolKeys []int64) (calls []recentCall, isTruncated bool, err error) {
	query := eventQuery{actor: actor, before: math.MaxInt64}
	if len(toolKeys) <= maxPreviewToolKeys {
		query.filters = []filter{{{toolKey, toolKeys}}}
	}
	seqs, err := query.findNewestSeqs(ctx, s.Pool, maxPreviewEvents)
	if err != nil {
		return nil, false, err
	}
	calls, err = db.QueryAll[recentCall](ctx, s.Pool, `
		SELECT i.id AS invocation_id, i.scope AS tool_name, i.status, i.created_at, `+callerNameColumn+`, i.token_kind, i.entry_id,
			i.token_id, i.agent_id, i.user_id, i.gateway_id, i.issue_id, i.project_id, i.run_id, i.routine_id
		FROM (SELECT DISTINCT entity_id FROM audit_events WHERE company_id = $1 AND seq = ANY ($2) AND entity_type = $3) e,
			LATERAL (SELECT * FROM invocations WHERE id = e.entity_id AND company_id = $1 LIMIT 1) i
		WHERE `+access.BuildCanSeeSQL("i.identity_owner_id", "$4", "$5")+`
		ORDER BY i.created_at DESC, i.id DESC`, actor.CompanyID, seqs, audit.EntityInvocation, actor.UserID, actor.IsAdmin())
	return calls, len(seqs) == maxPreviewEvents, err
}

func countCallsByTool(calls []recentCall) (tools []PolicyPreviewTool) {
	counts := map[string]int{}
	for _, c := range calls {
		counts[c.ToolName]++
	}
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		tools = append(tools, PolicyPreviewTool{name, counts[name]})
	}
	slices.SortStableFunc(tools, func(a, b PolicyPreviewTool) int { return b.CallCount - a.CallCount })
	return tools
}

func (s *Service) addArgumentSummaries(ctx context.Context, actor access.Actor, calls []recentCall) ([]PolicyPreviewCall, error) {
	invocationIDs, examples := make([]string, len(calls)), make([]PolicyPreviewCall, len(calls))
	for i, c := range calls {
		invocationIDs[i], examples[i] = c.InvocationID, c.PolicyPreviewCall
	}
	invocations, err := s.loadInvocations(ctx, actor, invocationIDs)
	for i, id := range invocationIDs {
		if found := invocations[id]; found != nil {
			examples[i].ArgumentsSummary, examples[i].Status = found.ArgumentsSummary, found.GetDisplayStatus()
		}
	}
	return examples, err
}
