package reporting_test

import (
	"encoding/csv"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

func (f *fixture) buildCallsPath(query string) string {
	return "/api/companies/" + string(f.admin.CompanyID) + "/audit/calls?" + f.placeholders.Replace(query)
}

func (f *fixture) testListCallsMatchesInvocations(t *testing.T) {
	for query, condition := range map[string]string{
		"risk=destructive":                `risk_level = 'destructive'`,
		"userId=frequentUser&risk=write":  `user_id = 'frequentUser' AND risk_level <> 'read'`,
		"connectionId=personalConnection": `false`, // the auditor owns no identity
		"agentId=rareAgent":               `agent_id = 'rareAgent'`,
	} {
		expected, err := db.QueryValues[string](t.Context(), f.pool, `
			SELECT id FROM invocations WHERE identity_owner_id IS NULL AND id IN (SELECT entity_id FROM audit_events) AND `+f.placeholders.Replace(condition)+` ORDER BY created_at DESC`)
		require.NoError(t, err)
		actual := []string{}
		for cursor := new(""); cursor != nil; {
			var page reporting.CallPage
			f.getJSON(t, f.auditorKey, f.buildCallsPath(query+"&cursor="+url.QueryEscape(*cursor)), &page)
			for _, call := range page.Calls {
				actual = append(actual, call.InvocationID)
			}
			cursor = page.NextCursor
		}
		assert.Equal(t, expected, actual, query)
	}
}

func (f *fixture) testCallScanResumesAfterDeadline(t *testing.T) {
	reporting.ExpireCallScans(t)
	var page reporting.CallPage
	f.getJSON(t, f.adminKey, f.buildCallsPath("risk=destructive"), &page)
	assert.Less(t, len(page.Calls), 100)
	assert.NotNil(t, page.NextCursor)
	assert.NotNil(t, page.SearchedBackTo)
	f.testListCallsMatchesInvocations(t)

	expectedCount, err := db.QueryValue[int](t.Context(), f.pool, `SELECT count(*) FROM invocations WHERE risk_level = 'destructive' AND id IN (SELECT entity_id FROM audit_events)`)
	require.NoError(t, err)
	rows, err := csv.NewReader(f.sendGet(f.adminKey, strings.Replace(f.buildCallsPath("risk=destructive"), "?", ".csv?", 1)).Body).ReadAll()
	require.NoError(t, err)
	assert.Len(t, rows, 1+expectedCount, "the export must continue after each deadline")
}

// The events are those of an earlier release, which recorded a shared gateway token without its owner. Their invocations have been deleted.
func TestListCallsReadsOldEventsOfOwnedTokenAndRetry(t *testing.T) {
	f := newFixture(t)
	tokenID, requestID, originalID, retryID := ids.New(), ids.New(), ids.NewInvocation(), ids.NewInvocation()
	f.execSQL(t, `INSERT INTO tokens (id, kind, hash, name, company_id, creator_id) VALUES ($1, 'gateway', 'hash', 'Laptop', $2, $3)`, tokenID, f.admin.CompanyID, f.auditor.UserID)
	caller := access.Actor{Kind: access.GatewayToken, CompanyID: f.admin.CompanyID, TokenID: tokenID}
	type details struct {
		RiskLevel       string   `json:"riskLevel"`
		ActionRequestID ids.UUID `json:"actionRequestId"`
		RetryOf         string   `json:"retryOf,omitzero"`
		Explanation     string   `json:"explanation"`
	}
	lastMarchEvening := time.Date(2025, time.March, 31, 23, 30, 0, 0, time.UTC)
	for i, step := range []struct {
		actor                         access.Actor
		action, invocationID, retryOf string
	}{
		{caller, "approval_requested", originalID, ""}, {f.admin, "approval_granted", originalID, ""}, {caller, "call_failed", originalID, ""},
		{caller, "call_allowed", retryID, originalID}, {caller, "call_completed", retryID, originalID},
	} {
		eventID, err := audit.RecordEvent(t.Context(), f.pool, step.actor, audit.Event{
			Action: "tool_gateway." + step.action, EntityType: audit.EntityInvocation, EntityID: step.invocationID, TokenID: tokenID,
			Details: details{"write", requestID, step.retryOf, "NUL: \x00"},
		})
		require.NoError(t, err)
		f.execSQL(t, `UPDATE audit_events SET seq = $2 WHERE id = $1`, eventID, audit.GetMinSeq(lastMarchEvening)+int64(i))
	}
	path := "/api/companies/" + string(f.admin.CompanyID) + "/audit/calls?risk=write&from=2025-03-01&to=2025-03-31&userId=" + string(f.auditor.UserID)
	var page reporting.CallPage
	f.getJSON(t, f.adminKey, path, &page)
	require.Len(t, page.Calls, 2)
	for _, call := range page.Calls {
		assert.Equal(t, f.auditor.UserID, call.User.ID)
		assert.False(t, call.HasInvocation)
		require.Len(t, call.ApprovedBy, 1)
		assert.Equal(t, f.admin.UserID, call.ApprovedBy[0].ID)
	}
	f.getJSON(t, f.adminKey, path+"&timeZone=Europe/Paris", &page)
	assert.Empty(t, page.Calls, "in Paris the calls were made on April 1")
}
