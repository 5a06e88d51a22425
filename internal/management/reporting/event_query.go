package reporting

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
)

const (
	sampleSize = 2000 // the number of newest events read to estimate each filter's selectivity

	// The cost that each sampled match adds to an index scan, relative to one key lookup.
	skipCost   = 3  // an entry that fails the range condition needs no table access
	filterCost = 10 // any other entry is evaluated against the filters
)

// eventQuery selects the events with since <= seq < before that are visible to actor and match every filter.
// loadPage treats a before of 0 as no bound.
type eventQuery struct {
	actor         access.Actor
	since, before int64
	filters       []filter
	invocationID  string
}

// findNewestSeqs returns the seq of up to limit matching events, newest first.
//
// PostgreSQL's planner assumes independent filters and uniformly distributed matches, and scans the whole table when that
// is wrong. So this function chooses the plan: it samples the newest events, and if they do not fill the page, it scans the
// index of the filter with the lowest cost in the sample.
func (s eventQuery) findNewestSeqs(ctx context.Context, q db.Querier, limit int) ([]int64, error) {
	for i, f := range s.filters {
		if s.filters[i] = slices.DeleteFunc(f, func(t term) bool { return len(t.keys) == 0 }); len(s.filters[i]) == 0 {
			return nil, nil
		}
	}
	if s.invocationID != "" || len(s.filters) == 0 {
		return s.scanSeqs(ctx, q, limit)
	}
	sampled, err := s.sampleEvents(ctx, q)
	if err != nil || len(sampled.MatchedSeqs) >= limit || sampled.EventCount < sampleSize {
		return sampled.MatchedSeqs[:min(limit, len(sampled.MatchedSeqs))], err
	}
	s.before = sampled.OldestSeq
	olderSeqs, err := s.scanFilterIndex(ctx, q, s.findCheapestFilter(sampled.Costs), limit-len(sampled.MatchedSeqs))
	return append(sampled.MatchedSeqs, olderSeqs...), err
}

// scanSeqs handles the two queries that have only one applicable index: one call's events, and all events.
func (s eventQuery) scanSeqs(ctx context.Context, q db.Querier, limit int) ([]int64, error) {
	var args queryArgs
	condition := s.buildSeqCondition(&args) + " AND company_id = " + args.add(s.actor.CompanyID)
	if s.invocationID != "" {
		condition = disableIndexScan(condition) + " AND entity_id = " + args.add(s.invocationID)
	}
	sql := fmt.Sprintf(`SELECT seq FROM audit_events WHERE %s AND %s ORDER BY seq DESC LIMIT %s`, condition, s.buildFilterCondition(&args, s.filters), args.add(limit))
	return db.QueryValues[int64](ctx, q, sql, args...)
}

type eventSample struct {
	EventCount  int
	OldestSeq   int64
	MatchedSeqs []int64
	Costs       []int // of scanning each filter's index
}

func (s eventQuery) sampleEvents(ctx context.Context, q db.Querier) (eventSample, error) {
	var args queryArgs
	var counts, costs []string
	matchCondition := s.buildFilterCondition(&args, nil)
	for i, f := range s.filters {
		counts = append(counts, fmt.Sprintf("(%s)::int AS hits%d", strings.Join(f.buildConditions(&args), ")::int + ("), i))
		costs = append(costs, fmt.Sprintf("coalesce(sum(hits%d * cost), 0)", i))
		matchCondition += fmt.Sprintf(" AND hits%d > 0", i)
	}
	sql := fmt.Sprintf(`
		SELECT count(*) AS event_count, coalesce(min(seq), 0) AS oldest_seq, array_agg(seq ORDER BY seq DESC) FILTER (WHERE %s) AS matched_seqs, ARRAY[%s] AS costs
		FROM (
			SELECT seq, owner_id, %s, CASE WHEN %s THEN %d ELSE %d END AS cost
			FROM audit_events WHERE company_id = %s AND %s ORDER BY seq DESC LIMIT %d
		) newest`,
		matchCondition, strings.Join(costs, ", "), strings.Join(counts, ", "), buildRangeCondition(&args, s.filters), filterCost, skipCost,
		args.add(s.actor.CompanyID), s.buildSeqCondition(&args), sampleSize)
	return db.QueryOne[eventSample](ctx, q, "Sample", sql, args...)
}

func (s eventQuery) findCheapestFilter(costs []int) int {
	for i, f := range s.filters {
		for _, t := range f {
			costs[i] += len(t.keys)
		}
	}
	return slices.Index(costs, slices.Min(costs))
}

// scanFilterIndex merges the newest matching events for each key of filters[leadingIndex].
func (s eventQuery) scanFilterIndex(ctx context.Context, q db.Querier, leadingIndex, limit int) ([]int64, error) {
	var args queryArgs
	others := slices.Delete(slices.Clone(s.filters), leadingIndex, leadingIndex+1)
	commonCondition, limitParam := s.buildSeqCondition(&args)+" AND "+buildRangeCondition(&args, others)+" AND "+s.buildFilterCondition(&args, others), args.add(limit)
	var branches []string
	for _, t := range s.filters[leadingIndex] {
		where := commonCondition
		if t.column == kindKey || t.column == seqColumn { // only their indexes have company_id as the first column
			where += " AND company_id = " + args.add(s.actor.CompanyID)
		}
		branches = append(branches, fmt.Sprintf(`
			(SELECT seq FROM unnest(%s::bigint[]) requested,
				LATERAL (SELECT seq FROM audit_events WHERE %s = requested AND %s ORDER BY seq DESC LIMIT %s) found
			ORDER BY seq DESC LIMIT %[4]s)`, args.add(t.keys), t.column, where, limitParam))
	}
	sql := fmt.Sprintf(`SELECT DISTINCT seq FROM (%s) merged ORDER BY seq DESC LIMIT %s`, strings.Join(branches, " UNION ALL "), limitParam)
	return queryInIndexOrder(ctx, q, sql, args)
}

// queryInIndexOrder runs sql with enable_sort off, so that the planner uses the index that is ordered by seq within a
// key. It also disables JIT, which the inflated plan cost would trigger.
func queryInIndexOrder(ctx context.Context, q db.Querier, sql string, args queryArgs) (seqs []int64, err error) {
	batch := &pgx.Batch{}
	batch.Queue(`SELECT set_config('enable_sort', 'off', true), set_config('jit', 'off', true)`)
	batch.Queue(sql, args...).Query(func(rows pgx.Rows) (err error) {
		seqs, err = pgx.CollectRows(rows, pgx.RowTo[int64])
		return err
	})
	err = db.SendBatch(ctx, q, batch)
	return seqs, err
}

func (s eventQuery) buildSeqCondition(args *queryArgs) string {
	return "seq >= " + args.add(s.since) + " AND seq < " + args.add(s.before)
}

func (s eventQuery) buildFilterCondition(args *queryArgs, filters []filter) string {
	var conditions []string
	for _, f := range filters {
		conditions = append(conditions, "("+strings.Join(f.buildConditions(args), " OR ")+")")
	}
	return strings.Join(append(conditions, buildVisibilityCondition(args, s.actor, "owner_id")), " AND ")
}
