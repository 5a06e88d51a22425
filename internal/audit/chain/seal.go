package chain

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// clockSkewTolerance is how far the database clock may move backward before Verify reports new events as inserted.
const clockSkewTolerance = 5 * time.Minute

// SealAll links every company's unlinked events into its chain, and returns their number.
func (s *Service) SealAll(ctx context.Context) (int, error) {
	return s.forEachCompany(ctx, func(companyID ids.UUID) (int, error) { return s.sealCompany(ctx, companyID) })
}

// sealCompany links every unlinked event, not only those newer than the head: an event gets its seq at insertion, and may commit after events with
// a higher seq. No event is older than its transaction, so the oldest open transaction bounds the search.
func (s *Service) sealCompany(ctx context.Context, companyID ids.UUID) (sealedCount int, err error) {
	oldestTxStart, err := db.QueryValue[time.Time](ctx, s.Pool, `
		SELECT least(now(), min(xact_start)) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'`)
	var minSeq, expectedPosition int64
	for hasMore := true; hasMore && err == nil; {
		err = s.updateChain(ctx, companyID, func(tx pgx.Tx, state *chainState) error {
			if state.HeadPosition < expectedPosition {
				minSeq = 0 // an operator reset the chain between two batches
			}
			events, err := db.QueryAll[link](ctx, tx, `
				SELECT e.seq, e.id AS event_id, `+eventJSONSQL+` AS event FROM (`+selectUnlinkedSQL+`) unlinked, LATERAL (
					SELECT * FROM audit_events WHERE company_id = unlinked.company_id AND seq = unlinked.seq LIMIT 1) e ORDER BY e.seq`,
				replanQueryMode, companyID, max(minSeq, state.SettledSeq), batchSize)
			if err != nil {
				return err
			}
			sealedCount += len(events)
			if hasMore = len(events) == batchSize; hasMore {
				minSeq, expectedPosition = events[batchSize-1].Seq+1, state.HeadPosition+batchSize
			} else {
				state.SettledSeq = max(state.SettledSeq, audit.GetMinSeq(oldestTxStart.Add(-clockSkewTolerance)))
				if _, err := tx.Exec(ctx, `UPDATE audit_chains SET sealed_at = now() WHERE company_id = $1`, companyID); err != nil {
					return err
				}
			}
			return state.appendLinks(ctx, tx, events)
		})
	}
	return sealedCount, err
}

// selectUnlinkedSQL does one index lookup per event. OFFSET 0 prevents a join plan, which can be quadratic with stale statistics.
const selectUnlinkedSQL = `
	SELECT company_id, seq FROM audit_events a WHERE company_id = $1 AND seq >= $2
		AND NOT EXISTS (SELECT FROM audit_links WHERE company_id = a.company_id AND seq = a.seq OFFSET 0) ORDER BY seq LIMIT $3`
