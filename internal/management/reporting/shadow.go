package reporting

import (
	"context"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// ShadowReport summarizes a shadow policy's effects since its last edit to a field other than the name and description.
type ShadowReport struct {
	PolicyID ids.UUID        `json:"policyId"`
	Shadow   bool            `json:"shadow"`
	Since    time.Time       `json:"since"`
	Matched  int64           `json:"matched"`
	Changed  int64           `json:"changed"` // the matched calls whose decision it would have changed
	Outcomes []ShadowOutcome `json:"outcomes"`
	Examples []ShadowExample `json:"examples"` // the most recent calls, those with a changed decision first
}

// DecisionPair is a call's actual decision, and its decision if the shadow policy were enforced.
type DecisionPair struct {
	Decision    string `json:"decision"`
	WouldDecide string `json:"wouldDecide"`
}

// ShadowOutcome counts the calls with one pair of decisions.
type ShadowOutcome struct {
	DecisionPair
	Count int64 `json:"count"`
}

// ShadowExample is one call that the policy matched.
type ShadowExample struct {
	DecisionPair
	InvocationID     string          `json:"invocationId"`
	ToolName         string          `json:"toolName"`
	AgentID          ids.UUID        `json:"agentId"`
	UserID           ids.UUID        `json:"userId"`
	GatewayID        ids.UUID        `json:"gatewayId"`
	CallerName       string          `json:"callerName"`
	ArgumentsSummary *redact.Summary `json:"argumentsSummary" db:"-"`
	CreatedAt        time.Time       `json:"createdAt"`
}

// GetShadowReport returns a policy's report. A call under a personal identity is an example only for that user and admins.
func (s *Service) GetShadowReport(ctx context.Context, actor access.Actor, in jsonapi.ByID) (ShadowReport, error) {
	report, err := db.QueryOne[ShadowReport](ctx, s.Pool, "Policy", `
		SELECT id AS policy_id, shadow, rule_updated_at AS since FROM policies WHERE company_id = $1 AND id = $2 AND policy_type <> 'trust_rule'`,
		actor.CompanyID, in.ID)
	if err != nil {
		return report, err
	}
	if report.Outcomes, err = db.QueryAll[ShadowOutcome](ctx, s.Pool, `
		SELECT actual_decision AS decision, shadow_decision AS would_decide, sum(call_count)::bigint AS count FROM shadow_counts
		WHERE policy_id = $1 AND policy_updated_at = $2 GROUP BY actual_decision, shadow_decision ORDER BY actual_decision = shadow_decision, count DESC, 1, 2`, report.PolicyID, report.Since); err != nil {
		return report, err
	}
	for _, outcome := range report.Outcomes {
		if report.Matched += outcome.Count; outcome.Decision != outcome.WouldDecide {
			report.Changed += outcome.Count
		}
	}
	report.Examples, err = s.listShadowExamples(ctx, actor, report)
	return report, err
}

// callerNameColumn selects the display name of the caller of the invocation i.
const callerNameColumn = `coalesce((SELECT name FROM users WHERE id = i.user_id AND i.entry_point = 'mcp'),
	(SELECT name FROM agents WHERE id = i.agent_id), (SELECT name FROM tokens WHERE id = i.token_id), '') AS caller_name`

func (s *Service) listShadowExamples(ctx context.Context, actor access.Actor, report ShadowReport) ([]ShadowExample, error) {
	rows, err := db.QueryAll[struct {
		ShadowExample
		callcontent.Row
		IdentityOwnerID ids.UUID
	}](ctx, s.Pool, `
		SELECT c.actual_decision AS decision, c.shadow_decision AS would_decide, i.id AS invocation_id, i.scope AS tool_name, i.agent_id, i.user_id, i.gateway_id,
			`+callcontent.Columns+`, i.identity_owner_id, i.created_at, `+callerNameColumn+`
		FROM (SELECT * FROM shadow_counts WHERE policy_id = $1 AND policy_updated_at = $2 ORDER BY actual_decision = shadow_decision, latest_invocation_ids[1] DESC LIMIT $3) c,
			unnest(c.latest_invocation_ids) example_id, LATERAL (SELECT * FROM invocations WHERE id = example_id LIMIT 1) i
		WHERE `+access.BuildCanSeeSQL("i.identity_owner_id", "$5", "$4")+`
		ORDER BY c.actual_decision = c.shadow_decision, i.id DESC LIMIT $3`, report.PolicyID, report.Since, rules.MaxShadowExamples, actor.IsAdmin(), actor.UserID)
	examples := make([]ShadowExample, len(rows))
	for i, row := range rows {
		examples[i] = row.ShadowExample
		examples[i].ArgumentsSummary = &redact.Summary{Summary: callcontent.HiddenText}
		if actor.CanReadContent(access.Call{UserID: row.UserID, IdentityOwnerID: row.IdentityOwnerID}) {
			examples[i].ArgumentsSummary = row.Open(s.Keys, row.InvocationID).Requested.ArgumentsSummary
		}
	}
	return examples, err
}
