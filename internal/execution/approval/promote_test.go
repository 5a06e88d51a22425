package approval_test

import (
	"context"
	"encoding/json/v2"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
	"toolgate/internal/testdb"
)

type trustFixture struct {
	*rules.Service
	approvals    *approval.Service
	t            *testing.T
	pool         *pgxpool.Pool
	owner, agent access.Actor
	tool         policy.Tool
}

func newTrustFixture(t *testing.T) *trustFixture {
	pool := testdb.NewPool(t)
	owner := testdb.CreateCompany(t, pool)
	f := &trustFixture{
		Service: &rules.Service{Pool: pool}, t: t, pool: pool, owner: owner, agent: testdb.CreateAgent(t, pool, owner.CompanyID),
		tool: policy.Tool{
			EntryID: ids.New(), ConnectionID: ids.New(), ApplicationID: ids.New(), Name: "send", Risk: policy.RiskWrite,
			VersionHash: "v1", SchemaHash: "s1", Installs: &policy.Installs{Company: true},
		},
	}
	f.LoadTools = func(context.Context, access.Actor) ([]*catalog.Tool, error) {
		return []*catalog.Tool{{Tool: f.tool}}, nil
	}
	f.approvals = &approval.Service{Pool: pool, Rules: f.Service}
	return f
}

func (f *trustFixture) execSQL(sql string, args ...any) {
	f.t.Helper()
	_, err := f.pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

// decideCall returns the decision for the agent's call to the tool under the currently stored rules.
func (f *trustFixture) decideCall(modifiers ...func(*policy.Call)) policy.Decision {
	f.t.Helper()
	loaded, err := rules.LoadRules(f.t.Context(), f.pool, f.owner.CompanyID)
	require.NoError(f.t, err)
	call := policy.Call{Tool: new(f.tool), Caller: policy.Caller{ActorType: "agent", AgentID: f.agent.AgentID}, ArgumentsHash: "h1"}
	for _, change := range modifiers {
		change(&call)
	}
	return policy.Compile(loaded).Decide(call, time.Now())
}

func requireAPIError(t *testing.T, err error, kind apierror.Kind, message string) {
	t.Helper()
	require.ErrorContains(t, err, message)
	require.Equal(t, kind, apierror.From(err).Kind)
}

// insertApprovedCall stores an approved, succeeded call to the tool, and returns its action request's ID.
func (f *trustFixture) insertApprovedCall(caller access.Actor, argumentsHash string) ids.UUID {
	invocationID, id := ids.NewInvocation(), ids.New()
	f.execSQL(`
		INSERT INTO invocations (id, company_id, entry_point, token_kind, token_id, agent_id, gateway_id, entry_id, connection_id, application_id,
			tool_name, scope, upstream_tool_name, risk_level, arguments_hash, arguments_summary, timeout_ms, dedup_key, has_idempotency_key, dedup_active,
			provider_key, status, due_at, deliver, ended_at)
		VALUES ($1, $2, 'hook', $3, $4, $5, $6, $7, $8, $9, 'mail.send', 'mail.send', 'send', 'write', $10, '{}', 1000, $1, false, false, $1, 'succeeded', now(), false, now())`,
		invocationID, caller.CompanyID, caller.Kind, caller.TokenID, caller.AgentID, caller.GatewayID,
		f.tool.EntryID, f.tool.ConnectionID, f.tool.ApplicationID, argumentsHash)
	f.execSQL(`
		INSERT INTO action_requests (id, company_id, invocation_id, status, version_hash, schema_hash, expires_at)
		VALUES ($1, $2, $3, 'approved', 'v1', 's1', now())`, id, caller.CompanyID, invocationID)
	return id
}

func (f *trustFixture) promoteRequest(id ids.UUID, text string) (rules.SavedPolicy, error) {
	var in approval.PromoteInput
	in.SetDefaults()
	require.NoError(f.t, jsonapi.Decode([]byte(text), &in))
	in.ID = id
	return f.approvals.Promote(f.t.Context(), f.owner, in)
}

func (f *trustFixture) getTrustConfig() policy.Trust {
	list, err := f.ListTrustRules(f.t.Context(), f.owner, jsonapi.Paging{})
	require.NoError(f.t, err)
	require.Len(f.t, list.TrustRules, 1)
	var config policy.TrustConfig
	require.NoError(f.t, json.Unmarshal(list.TrustRules[0].Config, &config))
	return config.TrustRule
}

func setOtherArguments(c *policy.Call) { c.ArgumentsHash = "h2" }

func TestTrustRuleLifecycle(t *testing.T) {
	f, ctx := newTrustFixture(t), t.Context()
	_, err := f.CreatePolicy(ctx, f.owner, rules.CreateRequest{PolicyFields: rules.PolicyFields{Name: "Approval", PolicyType: policy.TypeRequireApproval, Enabled: true}})
	require.NoError(t, err)
	source := f.insertApprovedCall(f.agent, "h1")
	f.insertApprovedCall(f.agent, "h2")
	f.insertApprovedCall(testdb.CreateAgent(t, f.pool, f.owner.CompanyID), "h1")
	f.execSQL(`UPDATE action_requests SET status = 'rejected' WHERE id = $1`, f.insertApprovedCall(f.agent, "h1"))
	f.execSQL(`UPDATE action_requests SET version_hash = 'v0' WHERE id = $1`, f.insertApprovedCall(f.agent, "h1"))
	_, err = f.promoteRequest(source, `{}`)
	requireAPIError(t, err, apierror.KindUnprocessable, "requires 2 matching approved actions; found 1")

	f.insertApprovedCall(f.agent, "h1")
	rule, err := f.promoteRequest(source, `{"argumentFilters":{"exactHash":"h1"}}`)
	require.NoError(t, err)
	assert.Equal(t, 40, rule.Priority)
	assert.Equal(t, rule.ID, f.decideCall().TrustRuleID)
	assert.Equal(t, "requires_approval_policy", f.decideCall(setOtherArguments).ReasonCode)
	assert.Equal(t, "requires_approval_policy", f.decideCall(func(c *policy.Call) { c.Caller.AgentID = ids.New() }).ReasonCode)
	assert.Equal(t, "requires_review_changed_tool", f.decideCall(func(c *policy.Call) { c.Tool.VersionHash = "v2" }).ReasonCode)

	policies, err := f.ListPolicies(ctx, f.owner, jsonapi.Paging{})
	require.NoError(t, err)
	assert.Len(t, policies.Policies, 1)
	var patch jsonapi.Patch[rules.PolicyFields]
	patch.ID = rule.ID
	_, err = f.UpdatePolicy(ctx, f.owner, patch)
	requireAPIError(t, err, apierror.KindNotFound, "Policy not found")
	_, err = f.DeletePolicy(ctx, f.owner, jsonapi.ByID{ID: rule.ID})
	requireAPIError(t, err, apierror.KindNotFound, "Policy not found")

	for _, reason := range []string{"No longer needed", "Again"} {
		revoked, err := f.RevokeTrustRule(ctx, f.owner, rules.RevokeRequest{ByID: jsonapi.ByID{ID: rule.ID}, Reason: &reason})
		require.NoError(t, err)
		assert.False(t, revoked.Enabled)
	}
	version, hitBatch := testdb.RefreshActor(t, f.pool, f.owner).ConfigVersion, &pgx.Batch{}
	rules.QueueTrustHit(hitBatch, f.owner.CompanyID, rule.ID)
	require.NoError(t, db.SendBatch(ctx, f.pool, hitBatch))
	trust := f.getTrustConfig()
	assert.Equal(t, "No longer needed", *trust.RevocationReason)
	assert.EqualValues(t, 1, trust.HitCount)
	assert.Equal(t, 2, trust.SourceApprovalCount)
	assert.Equal(t, version, testdb.RefreshActor(t, f.pool, f.owner).ConfigVersion)
	assert.Equal(t, "requires_approval_policy", f.decideCall().ReasonCode)
}

func TestPromoteRejectsScopeWiderThanApproval(t *testing.T) {
	f := newTrustFixture(t)
	f.insertApprovedCall(f.agent, "h1")
	source := f.insertApprovedCall(f.agent, "h1")
	for text, message := range map[string]string{
		`{"scope":{"includeAgent":false}}`:       "must keep the agentId",
		`{"scope":{"includeTool":false}}`:        "must keep the toolName",
		`{"selectors":{"toolName":"delete"}}`:    "must keep the toolName",
		`{"selectors":{"connectionId":null}}`:    "must keep the connectionId",
		`{"argumentFilters":{"allowAny":true}}`:  "argumentFilters must be the exactHash",
		`{"argumentFilters":{"exactHash":"h2"}}`: "argumentFilters must be the exactHash",
		`{"expiresAt":"2020-01-01T00:00:00Z"}`:   "must be in the future",
	} {
		_, err := f.promoteRequest(source, text)
		requireAPIError(t, err, apierror.KindUnprocessable, message)
	}
	_, err := f.promoteRequest(source, `{"selectors":{"color":"red"}}`)
	requireAPIError(t, err, apierror.KindInvalid, "selectors.color")

	for change, message := range map[string]string{
		`UPDATE action_requests SET status = 'pending' WHERE id = $1`:                                                   "approved or executed",
		`UPDATE invocations SET status = 'failed' WHERE id = (SELECT invocation_id FROM action_requests WHERE id = $1)`: "approved or executed",
		`UPDATE action_requests SET payer_id = company_id WHERE id = $1`:                                                "payer's approval",
	} {
		id := f.insertApprovedCall(f.agent, "h1")
		f.execSQL(change, id)
		_, err := f.promoteRequest(id, `{"approvalThreshold":1}`)
		requireAPIError(t, err, apierror.KindUnprocessable, message)
	}
	_, err = f.promoteRequest(f.insertApprovedCall(testdb.CreateCompany(t, f.pool), "h1"), `{}`)
	requireAPIError(t, err, apierror.KindNotFound, "Action request not found")
}

func TestTrustAnyArgumentsMatchesOnlyApprovedCaller(t *testing.T) {
	f, ctx := newTrustFixture(t), t.Context()
	client := access.Actor{Kind: access.GatewayToken, CompanyID: f.owner.CompanyID, TokenID: ids.New()}
	source := f.insertApprovedCall(client, "h1")
	f.execSQL(`UPDATE invocations SET identity_owner_id = $1`, f.owner.UserID)

	_, err := f.approvals.TrustAnyArguments(ctx, testdb.CreateMember(t, f.pool, f.owner.CompanyID, access.Operator), source)
	requireAPIError(t, err, apierror.KindForbidden, "Missing permission: tools:admin")
	for range 2 {
		_, err = f.approvals.TrustAnyArguments(ctx, f.owner, source)
		require.NoError(t, err)
	}
	assert.True(t, f.getTrustConfig().ArgumentFilters.AllowAny)

	setCaller := func(tokenID, userID ids.UUID) func(*policy.Call) {
		return func(c *policy.Call) { c.Caller = policy.Caller{ActorType: "system", TokenID: tokenID, UserID: userID} }
	}
	assert.Equal(t, "allow_trust_rule", f.decideCall(setCaller(client.TokenID, f.owner.UserID), setOtherArguments).ReasonCode)
	assert.Equal(t, "deny_default", f.decideCall(setCaller(ids.New(), f.owner.UserID)).ReasonCode, "another token")
	assert.Equal(t, "deny_default", f.decideCall(setCaller(client.TokenID, ids.New())).ReasonCode, "another user's identity")
}
