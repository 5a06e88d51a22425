package reporting_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/testdb"
)

// referenceFeedSQL is the reference implementation of the feed, without index keys or sampling.
const referenceFeedSQL = `
	SELECT e.id FROM audit_events e
	LEFT JOIN agents g ON g.id = e.agent_id
	LEFT JOIN connections c ON c.id = e.connection_id
	LEFT JOIN applications a ON a.id = e.application_id
	LEFT JOIN invocations i ON i.id = e.entity_id
	WHERE e.company_id = @company AND e.created_at > now() - @window::text::interval
		AND @agent IN ('', e.agent_id::text) AND @app IN ('', e.application_id::text, e.connection_id::text)
		AND @userId IN ('', e.user_id::text) AND @tokenId IN ('', e.token_id::text)
		AND @invocationId IN ('', e.entity_id) AND @outcome IN ('', e.outcome)
		AND (@admin OR i.identity_owner_id IS NULL)
		AND strpos(lower(concat_ws(E'\n', g.name, c.name, a.name, e.action, e.reason_code, e.tool_name, replace(e.tool_name, '.', '__'))), lower(@search)) > 0
	ORDER BY e.seq DESC LIMIT 300`

func (f *fixture) testListEventsMatchesReferenceQuery(t *testing.T) {
	for _, window := range []string{"24h", "7d"} { // delete the events that would leave a window during the test
		f.execSQL(t, `DELETE FROM audit_events WHERE now() - $1::text::interval BETWEEN created_at - interval '15 minutes' AND created_at`, window)
	}
	choices := []struct {
		name   string
		values []string
	}{
		{"agent", []string{"frequentAgent", "rareAgent"}},
		{"app", []string{"frequentApp", "rareApp", "personalApp", "frequentConnection"}},
		{"userId", []string{"frequentUser"}},
		{"tokenId", []string{"frequentToken"}},
		{"outcome", []string{"allowed", "blocked", "failed", "asked_first", "unknown"}},
		{"search", []string{"e", "DELETE", "_1", "_19", "agent 00", "Service 01", "-03.get", "03__get_issue", "deny", "call_f", "%", "g_t", `'\`}},
		{"invocationId", []string{"oldCall"}},
	}
	random, nonEmptyCount := rand.New(rand.NewPCG(3, 4)), 0
	eventCounts := map[string]int{} // of the queries already verified
	for range 150 {
		query, args := url.Values{}, pgx.NamedArgs{"company": f.admin.CompanyID, "admin": random.IntN(3) > 0}
		for _, choice := range choices {
			args[choice.name] = ""
		}
		for range random.IntN(4) {
			choice := choices[random.IntN(len(choices))]
			args[choice.name] = f.placeholders.Replace(choice.values[random.IntN(len(choice.values))])
			query.Set(choice.name, args[choice.name].(string))
		}
		query.Set("window", []string{"30d", "30d", "30d", "30d", "7d", "24h"}[random.IntN(6)])
		args["window"] = query.Get("window")
		key := f.auditorKey
		if args["admin"] == true {
			key = f.adminKey
		}
		argsKey := fmt.Sprint(args)
		if eventCount, isDuplicate := eventCounts[argsKey]; isDuplicate {
			nonEmptyCount += min(1, eventCount)
			continue
		}

		expected, err := db.QueryValues[ids.UUID](t.Context(), f.pool, referenceFeedSQL, args)
		require.NoError(t, err)
		actual := []ids.UUID{}
		for len(actual) < 300 {
			var page reporting.Page
			f.getJSON(t, key, f.buildFeedPath(query.Encode()), &page)
			for _, event := range page.Events {
				actual = append(actual, event.ID)
			}
			if page.NextCursor == nil {
				break
			}
			require.Len(t, page.Events, 100, "only the last page is short")
			query.Set("cursor", *page.NextCursor)
		}
		require.Equal(t, expected, actual, "%v", args)
		eventCounts[argsKey] = len(actual)
		nonEmptyCount += min(1, len(actual))
	}
	assert.Greater(t, nonEmptyCount, 75, "most queries must match an event")
}

func TestListEventsRejectsInvalidParameters(t *testing.T) {
	f := newFixture(t)
	for query, expected := range map[string]string{
		"window=all":       `"error":"window must be one of 1h, 24h, 7d, 30d"`,
		"app=wiki":         `"error":"app must be an applicationId or connectionId UUID"`,
		"agent=7":          `"error":"agent must be an agentId UUID"`,
		"cursor=%21":       `"error":"Invalid audit cursor"`,
		"cursor=MTIz":      `"error":"Invalid audit cursor"`,
		"limit=0":          "limit must be at least 1",
		"limit=101":        "limit must be at most 100",
		"outcome=fine":     "outcome must be one of allowed, asked_first",
		"userId=me":        "userId must be a UUID",
		"invocationId=%00": "NUL",
	} {
		response := f.sendGet(f.adminKey, f.buildFeedPath(query))
		assert.Equal(t, http.StatusBadRequest, response.Code, query)
		assert.Contains(t, response.Body.String(), expected)
	}
	assert.JSONEq(t, `{"events":[],"nextCursor":null}`, f.sendGet(f.adminKey, f.buildFeedPath("")).Body.String())

	member := f.createAPIKey(t, testdb.CreateMember(t, f.pool, f.admin.CompanyID, access.Operator))
	assert.Contains(t, f.sendGet(member, f.buildFeedPath("")).Body.String(), "Missing permission: tools:view_audit")
}
