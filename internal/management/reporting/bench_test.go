package reporting_test

import (
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// BenchmarkMillionEvents measures in-process HTTP requests, and reports the median and maximum duration of each.
func BenchmarkMillionEvents(b *testing.B) {
	f := newPopulatedFixture(b, 1_000_000)
	benchmarkGet := func(name, key, path string) {
		b.Run(name, func(b *testing.B) {
			for range 8 { // PostgreSQL may switch to a generic plan after five executions
				f.getJSON(b, key, path, nil)
			}
			var durations []time.Duration
			for b.Loop() {
				start := time.Now()
				f.getJSON(b, key, path, nil)
				durations = append(durations, time.Since(start))
			}
			slices.Sort(durations)
			b.ReportMetric(durations[len(durations)/2].Seconds()*1000, "ms-median")
			b.ReportMetric(durations[len(durations)-1].Seconds()*1000, "ms-max")
		})
	}
	for _, query := range []string{
		"", "agent=frequentAgent", "agent=rareAgent", "app=frequentApp", "app=rareApp", "userId=frequentUser", "tokenId=frequentToken", "invocationId=oldCall",
		"outcome=allowed", "outcome=blocked", "outcome=waiting",
		"search=e", "search=delete", "search=_19", "search=trust_rule", "search=service-49__get_contact_088", "search=nothing",
		"agent=frequentAgent&app=frequentApp", "agent=frequentAgent&app=frequentApp&outcome=allowed&search=e", "tokenId=frequentToken&app=frequentApp",
		"agent=frequentAgent&search=service 00", "agent=frequentAgent&search=service-00.", "app=frequentApp&search=agent 000",
		"app=frequentApp&search=service-01.", "app=frequentApp&search=service-1", "agent=frequentAgent&search=service-00.get",
		"agent=frequentAgent&tokenId=frequentToken&app=frequentApp", "agent=frequentAgent&search=agent 001", "outcome=allowed&search=agent 00&app=frequentApp",
		"outcome=allowed&search=deny", "outcome=allowed&search=_199", "outcome=failed&search=allow",
		"agent=rareAgent&search=_", "agent=rareAgent&outcome=blocked&search=get", "agent=frequentAgent&outcome=failed&userId=frequentUser&search=delete",
	} {
		benchmarkGet("feed?"+query, f.adminKey, f.buildFeedPath(f.placeholders.Replace(strings.ReplaceAll(query, " ", url.QueryEscape(" ")))+"&window=30d"))
	}
	b.Run("first search after a change", func(b *testing.B) {
		for b.Loop() {
			f.execSQL(b, `UPDATE companies SET config_version = config_version + 1`)
			f.getJSON(b, f.adminKey, f.buildFeedPath("window=30d&search=_19"), nil)
		}
	})
	benchmarkGet("feed?app=personalApp/auditor", f.auditorKey, f.buildFeedPath(f.placeholders.Replace("window=30d&app=personalApp")))
	for _, path := range []string{"frequentConnection/activity", "personalConnection/activity", "frequentConnection/usage?range=30d"} {
		benchmarkGet(path, f.auditorKey, "/api/tool-connections/"+f.placeholders.Replace(path))
	}

	// Each commit has 100 events, so that the result measures the insertion rather than the fsync.
	b.Run("write", func(b *testing.B) {
		recent, err := db.QueryAll[audit.Event](b.Context(), f.pool, `
			SELECT action, outcome, reason_code, entity_type, agent_id, user_id, token_id, application_id, connection_id, tool_name, details
			FROM audit_events ORDER BY company_id DESC, seq DESC LIMIT 10000`)
		require.NoError(b, err)
		for i := range recent {
			recent[i].Details = jsonapi.MustMarshal(recent[i].Details)
		}
		written := 0
		for b.Loop() {
			batch := &pgx.Batch{}
			for range 100 {
				event := recent[written%len(recent)]
				event.EntityID = ids.NewInvocation()
				audit.QueueEvent(batch, f.admin, event)
				written++
			}
			require.NoError(b, db.SendBatch(b.Context(), f.pool, batch))
		}
		b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(written), "µs/event")
	})
	var table, indexes string
	require.NoError(b, f.pool.QueryRow(b.Context(), `SELECT pg_size_pretty(pg_table_size('audit_events')), pg_size_pretty(pg_indexes_size('audit_events'))`).Scan(&table, &indexes))
	b.Logf("table %s, indexes %s", table, indexes)
}
