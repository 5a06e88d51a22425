package reporting

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// maxUnaggregatedEvents limits the events that GetCallStats reads after the aggregation cursor.
const maxUnaggregatedEvents = 2000

// CallOutcomes are the terminal outcomes of a call. They match those of the audit feed, except that a call with an
// unknown outcome is counted under its manual resolution once it has one.
var CallOutcomes = []string{"succeeded", "failed", "blocked", "outcome_unknown", "happened", "did_not_happen"}

// selectUnknownOutcomesSQL selects the calls with an unknown outcome, which selectMeasuresSQL counts as failed, each with its manual resolution if
// any. They are rare and can be resolved at any time, so they are read from the events instead of being aggregated.
const selectUnknownOutcomesSQL = `
	SELECT created_at, coalesce((SELECT max(reason_code) FROM audit_events
		WHERE entity_id = e.entity_id AND action = 'tool_gateway.outcome_resolved'), 'outcome_unknown') AS measure
	FROM audit_events e WHERE company_id = $1 AND kind_key = $5 AND seq >= $6
		AND seq <= coalesce((SELECT max(seq) FROM events), (SELECT seq FROM call_stats_cursors WHERE company_id = $1))`

var statsWindows = map[string]struct {
	granularity string
	length      time.Duration
	periods     int
}{"24h": {"hour", time.Hour, 24}, "7d": {"day", day, 7}, "30d": {"day", day, 30}}

// Histogram counts durations by bucket.
type Histogram map[int]int

// GetQuantile returns the q-quantile of the durations to within 10%, or 0 if the histogram is empty.
func (h Histogram) GetQuantile(q float64) time.Duration {
	var total, cumulative int
	for _, count := range h {
		total += count
	}
	for _, bucket := range slices.Sorted(maps.Keys(h)) {
		if cumulative += h[bucket]; float64(cumulative) >= q*float64(total) {
			return time.Duration(math.Exp2(float64(bucket)/4) * float64(time.Millisecond))
		}
	}
	return 0
}

// Period has the statistics of the calls that completed in one interval.
type Period struct {
	Start               time.Time
	Calls               int
	OutcomeCounts       map[string]int // call count by outcome
	Declined, Undecided int            // subsets of the blocked calls; a policy denied the rest
	Latency             Histogram      // upstream latency of the succeeded calls
	ApprovalWait        Histogram      // time from approval request to approval decision
}

func newPeriod(start time.Time) Period {
	return Period{Start: start, OutcomeCounts: map[string]int{}, Latency: Histogram{}, ApprovalWait: Histogram{}}
}

func (p *Period) add(measure string, bucket, count int) {
	switch measure {
	case "latency":
		p.Latency[bucket] += count
	case "wait":
		p.ApprovalWait[bucket] += count
	case "declined":
		p.Declined += count
		p.add("blocked", bucket, count)
	case "unanswered":
		p.Undecided += count
		p.add("blocked", bucket, count)
	case "outcome_unknown", "happened", "did_not_happen":
		p.OutcomeCounts[measure] += count
		p.OutcomeCounts["failed"] -= count
	default:
		p.OutcomeCounts[measure] += count
		p.Calls += count
	}
}

// CallStats has the totals of a time window, and its periods by UTC hour or day.
type CallStats struct {
	Period
	Periods   []Period
	Hourly    bool
	IsLagging bool // the most recent calls are not included yet
}

// GetCallStats returns a company's statistics for window, which is 24h, 7d or 30d.
func (s *Service) GetCallStats(ctx context.Context, companyID ids.UUID, window string) (CallStats, error) {
	windowSpec, ok := statsWindows[window]
	if !ok {
		return CallStats{}, apierror.InvalidField("window", "must be one of 24h, 7d, 30d")
	}
	start := time.Now().UTC().Truncate(windowSpec.length).Add(time.Duration(1-windowSpec.periods) * windowSpec.length)
	rows, err := db.QueryAll[struct {
		Start         time.Time
		Measure       string
		Bucket, Count int
	}](ctx, s.Pool, `
		WITH events AS (
			SELECT seq, created_at, action, entity_id, details FROM audit_events
			WHERE company_id = $1 AND seq > coalesce((SELECT seq FROM call_stats_cursors WHERE company_id = $1), 0) ORDER BY seq LIMIT $4
		)
		SELECT start, measure, bucket, count FROM call_stats WHERE company_id = $1 AND granularity = $2 AND start >= $3
		UNION ALL SELECT date_trunc($2, created_at, 'UTC'), measure, bucket, count(*) FROM (`+selectMeasuresSQL+`) measured GROUP BY 1, 2, 3
		UNION ALL SELECT created_at, measure, 0, 1 FROM (`+selectUnknownOutcomesSQL+`) unknown_outcomes
		UNION ALL SELECT $3, 'unaggregated', 0, count(*) FROM events`,
		companyID, windowSpec.granularity, start, maxUnaggregatedEvents,
		audit.HashKindKey(companyID, "tool_gateway.call_failed", audit.Failed, string(audit.OutcomeUnknown)), audit.GetMinSeq(start))
	stats := CallStats{Period: newPeriod(start), Hourly: windowSpec.granularity == "hour"}
	for i := range windowSpec.periods {
		stats.Periods = append(stats.Periods, newPeriod(start.Add(time.Duration(i)*windowSpec.length)))
	}
	for _, row := range rows {
		if index := int(row.Start.Sub(start) / windowSpec.length); row.Measure == "unaggregated" {
			stats.IsLagging = row.Count == maxUnaggregatedEvents
		} else if index >= 0 && index < windowSpec.periods {
			stats.Periods[index].add(row.Measure, row.Bucket, row.Count)
			stats.add(row.Measure, row.Bucket, row.Count)
		}
	}
	return stats, err
}

// Call statistics are aggregated from the audit log by a scheduled job, so that a call does no extra
// write and the overview page does not scan the ledger.

const (
	aggregationBatchSize = 50_000
	// commitGracePeriod is the minimum age of an event before it is aggregated, since an event with a lower seq may commit after it.
	commitGracePeriod = time.Minute
)

// selectMeasuresSQL converts the rows of the CTE `events` into measures. An outcome has bucket 0. A duration's bucket is
// 4 × log2(milliseconds), so each bucket is 19% wider than the previous one.
const selectMeasuresSQL = `
	SELECT e.created_at, m.measure, round(4 * ln(greatest(m.ms, 1)) / ln(2))::int AS bucket
	FROM events e, LATERAL (VALUES
		(CASE e.action WHEN 'tool_gateway.call_completed' THEN 'succeeded' WHEN 'tool_gateway.call_failed' THEN 'failed'
			WHEN 'tool_gateway.call_denied' THEN 'blocked' WHEN 'tool_gateway.approval_declined' THEN 'declined'
			WHEN 'tool_gateway.approval_expired' THEN 'unanswered' WHEN 'tool_gateway.call_cancelled' THEN 'unanswered' END, 1::float8),
		('latency', CASE WHEN e.action = 'tool_gateway.call_completed' THEN (e.details->>'latencyMs')::float8 END),
		('wait', CASE WHEN e.action IN ('tool_gateway.approval_granted', 'tool_gateway.approval_declined')
			THEN (SELECT 1000 * date_part('epoch', e.created_at - approval_requested_at) FROM invocations WHERE id = e.entity_id) END)
	) m (measure, ms)
	WHERE m.measure IS NOT NULL AND m.ms IS NOT NULL`

// AggregateCallStats aggregates each company's events after its cursor, and deletes the rows that are older than any chart's window.
func AggregateCallStats(ctx context.Context, pool *pgxpool.Pool) error {
	if _, err := pool.Exec(ctx, `
		WITH expired AS (DELETE FROM call_stats WHERE start < now() - CASE granularity WHEN 'hour' THEN interval '2 days' ELSE interval '32 days' END)
		INSERT INTO call_stats_cursors SELECT id, 0 FROM companies ON CONFLICT DO NOTHING`); err != nil {
		return err
	}
	maxSeq := audit.GetMinSeq(time.Now().Add(-commitGracePeriod))
	laggingCompanyIDs, err := db.QueryValues[ids.UUID](ctx, pool, `
		SELECT company_id FROM call_stats_cursors m
		WHERE (SELECT max(seq) FROM audit_events WHERE company_id = m.company_id AND seq < $1) > m.seq`, maxSeq)
	for _, companyID := range laggingCompanyIDs {
		for eventCount := aggregationBatchSize; eventCount == aggregationBatchSize; {
			if eventCount, err = aggregateBatch(ctx, pool, companyID, maxSeq); err != nil {
				return fmt.Errorf("aggregate call statistics of company %s: %w", companyID, err)
			}
		}
	}
	return err
}

// aggregateBatch aggregates one batch of events and advances the cursor in one transaction, so that each event is counted once.
func aggregateBatch(ctx context.Context, pool *pgxpool.Pool, companyID ids.UUID, maxSeq int64) (eventCount int, err error) {
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		cursor, err := db.QueryValue[int64](ctx, tx, `SELECT seq FROM call_stats_cursors WHERE company_id = $1 FOR UPDATE`, companyID)
		if err != nil {
			return err
		}
		eventCount, err = db.QueryValue[int](ctx, tx, `
			WITH events AS (
				SELECT seq, created_at, action, entity_id, details FROM audit_events WHERE company_id = $1 AND seq > $2 AND seq < $3 ORDER BY seq LIMIT $4
			), upserted AS (
				INSERT INTO call_stats
				SELECT $1, granularity, date_trunc(granularity, created_at, 'UTC'), measure, bucket, count(*)
				FROM (`+selectMeasuresSQL+`) measured, unnest(ARRAY['hour', 'day']) granularity GROUP BY 2, 3, 4, 5
				ON CONFLICT (company_id, granularity, start, measure, bucket) DO UPDATE SET count = call_stats.count + excluded.count
			), updated_cursor AS (
				UPDATE call_stats_cursors SET seq = coalesce((SELECT max(seq) FROM events), seq) WHERE company_id = $1
			) SELECT count(*) FROM events`, companyID, cursor, maxSeq, aggregationBatchSize)
		return err
	})
	return eventCount, err
}
