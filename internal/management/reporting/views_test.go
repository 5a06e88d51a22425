package reporting_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/testdb"
)

// connectionFixture is a fixture with one connection, and an agent with an active run.
type connectionFixture struct {
	*fixture
	agent                       access.Actor
	applicationID, connectionID ids.UUID
	path                        string
}

func newConnectionFixture(t *testing.T) connectionFixture {
	f := connectionFixture{fixture: newFixture(t), applicationID: ids.New(), connectionID: ids.New()}
	f.path, f.agent = "/api/tool-connections/"+string(f.connectionID), testdb.CreateAgent(t, f.pool, f.admin.CompanyID)
	f.agent.RunID, f.agent.IssueID = ids.New(), ids.New()
	f.execSQL(t, `INSERT INTO runs (id, company_id, agent_id, status) VALUES ($1, $2, $3, 'running')`, f.agent.RunID, f.agent.CompanyID, f.agent.AgentID)
	f.execSQL(t, `INSERT INTO applications (id, company_id, application_key, name, type, status) VALUES ($1, $2, 'wiki', 'Wiki', 'mcp_http', 'active')`,
		f.applicationID, f.admin.CompanyID)
	f.execSQL(t, `INSERT INTO connections (id, company_id, application_id, key, name, transport, status, enabled)
		VALUES ($1, $2, $3, 'wiki', 'Équipe 100%', 'remote_http', 'active', true)`, f.connectionID, f.admin.CompanyID, f.applicationID)
	return f
}

// insertInvocation stores an invocation. The caller chooses id, which determines the sort order.
func (f connectionFixture) insertInvocation(t *testing.T, id, status, decision, errorCode string, ownerID ids.UUID) {
	f.execSQL(t, `
		INSERT INTO invocations (id, company_id, entry_point, token_kind, token_id, agent_id, run_id, issue_id, entry_id, connection_id, application_id,
			tool_name, scope, upstream_tool_name, risk_level, arguments_hash, arguments_summary, timeout_ms, dedup_key, has_idempotency_key, dedup_active, provider_key,
			status, due_at, decision, error_code, identity_owner_id, deliver, sealed_arguments, ended_at)
		VALUES ($1, $2, 'hook', 'agent', $3, $4, $5, $6, $3, $7, $8, 'wiki.pages.edit', 'wiki.pages.edit', 'pages.edit', 'write', '', $9, 1, $1, false, false, '',
			$10::text, now(), json_build_object('decision', $11::text, 'reasonCode', $11 || '_reason'), $12, $13, false,
			CASE WHEN $10 = 'awaiting_approval' THEN ''::bytea END, CASE WHEN $10 <> 'awaiting_approval' THEN now() END)`,
		id, f.agent.CompanyID, f.agent.TokenID, f.agent.AgentID, f.agent.RunID, f.agent.IssueID, f.connectionID, f.applicationID,
		redact.Summary{Summary: `{"page":1}`}, status, decision, errorCode, ownerID)
}

func (f connectionFixture) recordCallEvent(t *testing.T, id, action string, outcome audit.Outcome, details map[string]string) {
	ownerID, err := db.QueryValue[ids.UUID](t.Context(), f.pool, `SELECT (SELECT identity_owner_id FROM invocations WHERE id = $1)`, id)
	require.NoError(t, err)
	_, err = audit.RecordEvent(t.Context(), f.pool, f.agent, audit.Event{
		Action: "tool_gateway." + action, Outcome: outcome, EntityType: audit.EntityInvocation, EntityID: id,
		ApplicationID: f.applicationID, ConnectionID: f.connectionID, ToolName: "wiki.pages.edit", Details: details, OwnerID: ownerID,
	})
	require.NoError(t, err)
}

func (f connectionFixture) recordConfigChange(t *testing.T, action string, ownerID ids.UUID) {
	_, err := audit.ChangeConfig(t.Context(), f.pool, f.admin, action, func(_ pgx.Tx, entry *audit.Entry) (any, error) {
		*entry = audit.Entry{ID: f.connectionID, ConnectionID: f.connectionID, OwnerID: ownerID, After: map[string]bool{"enabled": true}}
		return nil, nil
	})
	require.NoError(t, err)
}

func (f connectionFixture) buildDecisionsPath() string {
	return "/api/companies/" + string(f.admin.CompanyID) + "/tools/runs/" + string(f.agent.RunID) + "/decisions"
}

func TestEventsIncludeDisplayNamesAndActionRequest(t *testing.T) {
	f, requestID := newConnectionFixture(t), ids.New()
	f.recordConfigChange(t, "tool_connection.updated", "")
	f.insertInvocation(t, "inv_1", "denied", "deny", "deny_policy_block", "")
	f.recordCallEvent(t, "inv_1", "call_denied", audit.Blocked, map[string]string{"errorMessage": "Not on Fridays\x00"})
	f.insertInvocation(t, "inv_2", "awaiting_approval", "require_approval", "", "")
	f.execSQL(t, `INSERT INTO action_requests (id, company_id, invocation_id, status, version_hash, schema_hash, expires_at)
		VALUES ($1, $2, 'inv_2', 'pending', '', '', now() + interval '1 hour')`, requestID, f.admin.CompanyID)
	f.execSQL(t, `UPDATE invocations SET action_request_id = $1 WHERE id = 'inv_2'`, requestID)
	f.recordCallEvent(t, "inv_2", "approval_requested", audit.ApprovalRequested, nil)
	f.recordCallEvent(t, "inv_2", "arguments_revealed", "", nil)

	var page reporting.Page
	f.getJSON(t, f.adminKey, f.buildFeedPath("outcome=blocked"), &page)
	require.Len(t, page.Events, 1)
	denied := page.Events[0]
	assert.Equal(t, []string{"Test agent", "Test agent", "Équipe 100%", "Wiki", "Équipe 100%", "pages.edit"}, []string{
		*denied.ActorDisplayName, *denied.AgentDisplayName, *denied.AppDisplayName,
		*denied.ApplicationDisplayName, *denied.ConnectionDisplayName, *denied.ToolDisplayName,
	})
	assert.WithinDuration(t, denied.Invocation.CreatedAt, denied.CreatedAt, time.Minute)
	assert.Equal(t, `{"page":1}`, denied.Invocation.ArgumentsSummary.Summary)
	assert.Equal(t, "not_required", denied.Invocation.ApprovalState)
	assert.Nil(t, denied.LifecycleType)

	var activity reporting.Activity
	f.getJSON(t, f.auditorKey, f.path+"/activity", &activity)
	assert.Len(t, activity.Events, 3)
	require.Len(t, activity.LifecycleEvents, 1)
	changed := activity.LifecycleEvents[0]
	assert.Equal(t, []string{"updated", "Test owner", "Wiki"}, []string{*changed.LifecycleType, *changed.ActorDisplayName, *changed.ApplicationDisplayName})
	assert.Equal(t, "pending", activity.ActionRequests[string(requestID)].Status)
	assert.Contains(t, activity.Issues, string(f.agent.IssueID))

	var first, second reporting.RunDecisions
	f.getJSON(t, f.auditorKey, f.buildDecisionsPath()+"?limit=1", &first)
	require.Len(t, first.Decisions, 1)
	blocked := first.Decisions[0]
	assert.Equal(t, []string{"deny", "deny_reason", "Not on Fridays\x00"}, []string{*blocked.Decision, *blocked.ReasonCode, *blocked.DenialReason})
	f.getJSON(t, f.auditorKey, f.buildDecisionsPath()+"?limit=1&cursor="+*first.NextCursor, &second)
	assert.Nil(t, second.NextCursor)
	waiting := second.Decisions[0]
	assert.Equal(t, audit.ApprovalRequested, waiting.Outcome)
	assert.Equal(t, requestID, waiting.PendingAction.ID)
	assert.Equal(t, "tool_gateway.arguments_revealed", waiting.LatestAuditEvent.Action)
	assert.Len(t, waiting.AuditEvents, 2)
}

func TestPersonalIdentityEventsAreVisibleOnlyToOwnerAndAdmins(t *testing.T) {
	f := newConnectionFixture(t)
	owner := testdb.CreateMember(t, f.pool, f.admin.CompanyID, access.Operator)
	f.execSQL(t, `UPDATE memberships SET grants = '[{"permissionKey":"tools:view_audit"}]' WHERE principal_id = $1`, owner.UserID)
	f.recordConfigChange(t, "connection_grant.created", owner.UserID)
	f.recordCallEvent(t, "inv_1", "call_allowed", audit.Allowed, nil) // written before the invocation has an owner
	f.insertInvocation(t, "inv_1", "succeeded", "allow", "", owner.UserID)
	f.recordCallEvent(t, "inv_1", "call_completed", audit.Allowed, nil)

	for key, multiplier := range map[string]int{f.adminKey: 1, f.createAPIKey(t, owner): 1, f.auditorKey: 0} {
		for query, events := range map[string]int{"": 3, "outcome=allowed": 2, "invocationId=inv_1": 2, "search=wiki": 3} {
			var page reporting.Page
			f.getJSON(t, key, f.buildFeedPath(query), &page)
			assert.Len(t, page.Events, multiplier*events, query)
		}
		var activity reporting.Activity
		f.getJSON(t, key, f.path+"/activity", &activity)
		assert.Equal(t, []int{2 * multiplier, multiplier, multiplier}, []int{len(activity.Events), len(activity.LifecycleEvents), len(activity.Issues)})
		var run reporting.RunDecisions
		f.getJSON(t, key, f.buildDecisionsPath(), &run)
		assert.Len(t, run.Decisions, multiplier)
	}

	f.execSQL(t, `DELETE FROM invocations`)
	assert.NotContains(t, f.sendGet(f.auditorKey, f.buildFeedPath("")).Body.String(), "call_completed", "an event remains hidden after its invocation is deleted")
}

func TestEventsAreScopedToCompany(t *testing.T) {
	f := newConnectionFixture(t)
	f.insertInvocation(t, "inv_1", "succeeded", "allow", "", "")
	f.recordCallEvent(t, "inv_1", "call_completed", audit.Allowed, nil)
	otherOwner := testdb.CreateCompany(t, f.pool)
	key, auditPath := f.createAPIKey(t, otherOwner), "/api/tool-gateway/audit?companyId="+string(otherOwner.CompanyID)+"&"
	for _, query := range []string{"", "invocationId=inv_1", "agent=" + string(f.agent.AgentID), "app=" + string(f.applicationID), "search=call"} {
		assert.JSONEq(t, `{"events":[],"nextCursor":null}`, f.sendGet(key, auditPath+query).Body.String(), query)
	}
	for _, path := range []string{f.path + "/activity", f.path + "/usage", "/api/companies/" + string(otherOwner.CompanyID) + "/tools/runs/" + string(f.agent.RunID) + "/decisions"} {
		assert.Equal(t, http.StatusNotFound, f.sendGet(key, path).Code, path)
	}
}

func TestSearchMatchesLiteralTextAndRenamedAgent(t *testing.T) {
	f := newConnectionFixture(t)
	f.recordCallEvent(t, "inv_1", "call_completed", audit.Allowed, nil)
	countMatches := func(search string) int {
		var page reporting.Page
		f.getJSON(t, f.adminKey, f.buildFeedPath("outcome=allowed&search="+search), &page)
		return len(page.Events)
	}
	for search, expected := range map[string]int{"%C3%A9QUIPE": 1, "100%25": 1, "1%250": 0, "w_ki": 0, "scribe": 0, "%00": 0} {
		assert.Equal(t, expected, countMatches(search), search)
	}
	var rename jsonapi.Patch[identity.AgentFields]
	require.NoError(t, jsonapi.Unmarshal([]byte(`{"name":"Scribe"}`), &rename))
	rename.ID = f.agent.AgentID
	_, err := (&identity.Agents{Pool: f.pool}).UpdateAgent(t.Context(), f.admin, rename)
	require.NoError(t, err)
	assert.Equal(t, 1, countMatches("scribe"))
}

func (f *fixture) testUsageCountsCallsPerDay(t *testing.T) {
	connectionID := ids.UUID(f.placeholders.Replace("frequentConnection"))
	path := "/api/tool-connections/" + string(connectionID) + "/usage"
	for _, eventConnectionID := range []ids.UUID{connectionID, connectionID, ids.New()} {
		_, err := audit.RecordEvent(t.Context(), f.pool, f.admin, audit.Event{
			Action: audit.TokenIssued, ReasonCode: "minted", ConnectionID: eventConnectionID, Details: map[string]string{"path": "exchange"},
		})
		require.NoError(t, err)
	}

	var week, month reporting.Usage
	f.getJSON(t, f.auditorKey, path, &week)
	assert.Len(t, week.Buckets, 7)
	f.getJSON(t, f.auditorKey, path+"?range=30d", &month)
	require.Len(t, month.Buckets, 30)
	calls, issued := 0, map[string]int{}
	for _, bucket := range month.Buckets {
		expected, err := db.QueryValue[map[string]int](t.Context(), f.pool, `
			SELECT coalesce(json_object_agg(risk_level, count), '{}') FROM (SELECT risk_level, count(*) FROM invocations
			WHERE connection_id = $1 AND (created_at AT TIME ZONE 'UTC')::date::text = $2 GROUP BY 1) levels`, connectionID, bucket.Date)
		require.NoError(t, err)
		assert.Equal(t, expected, bucket.Invocations.ByRiskLevel, bucket.Date)
		assert.Equal(t, expected["read"]+expected["write"]+expected["destructive"], bucket.Invocations.Total)
		calls += bucket.Invocations.Total
		issued["total"] += bucket.Issuances.Total
		issued["minted"] += bucket.Issuances.ByOutcome["minted"]
		issued["exchange"] += bucket.Issuances.ByPath["exchange"]
	}
	assert.Greater(t, calls, 100)
	assert.Equal(t, map[string]int{"total": 2, "minted": 2, "exchange": 2}, issued)
	assert.Contains(t, f.sendGet(f.auditorKey, path+"?range=1y").Body.String(), `"error":"Usage range must be 7d or 30d"`)
}
