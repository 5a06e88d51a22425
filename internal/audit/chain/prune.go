package chain

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// EntityFilter returns a subset of entityIDs.
type EntityFilter func(ctx context.Context, q db.Querier, entityIDs []string) ([]string, error)

// Prune deletes one batch of each company's events older than cutoff, and returns the number deleted.
//
// It deletes only from the start of the chain, and stops at an invalid link, so that retention preserves evidence of tampering.
// The events of the entities that listRetained returns are retained and linked again at the head.
func (s *Service) Prune(ctx context.Context, cutoff time.Time, listRetained EntityFilter) (int, error) {
	return s.forEachCompany(ctx, func(companyID ids.UUID) (deletedCount int, err error) {
		hasExpired, err := db.QueryValue[bool](ctx, s.Pool, `SELECT coalesce(min(seq) < $2, false) FROM audit_links WHERE company_id = $1`, companyID, audit.GetMinSeq(cutoff))
		if err != nil || !hasExpired {
			return 0, err
		}
		err = s.updateChain(ctx, companyID, func(tx pgx.Tx, state *chainState) (err error) {
			deletedCount, err = state.pruneLinks(ctx, tx, audit.GetMinSeq(cutoff), listRetained)
			return err
		})
		return deletedCount, err
	})
}

func (c *chainState) pruneLinks(ctx context.Context, tx pgx.Tx, cutoffSeq int64, listRetained EntityFilter) (int, error) {
	expiredLinks, err := c.listExpiredLinks(ctx, tx, cutoffSeq)
	if err != nil {
		return 0, err
	}
	entityIDs := make([]string, len(expiredLinks))
	for i, l := range expiredLinks {
		entityIDs[i] = l.EntityID
	}
	retainedEntityIDs, err := listRetained(ctx, tx, entityIDs)
	if err != nil {
		return 0, err
	}
	var retainedLinks []link
	var deletedSeqs []int64
	for _, l := range expiredLinks {
		if slices.Contains(retainedEntityIDs, l.EntityID) {
			retainedLinks = append(retainedLinks, l)
		} else {
			deletedSeqs = append(deletedSeqs, l.Seq)
		}
	}
	if len(deletedSeqs) == 0 && len(expiredLinks) < batchSize {
		return 0, nil // relinking would expose no further expired links
	}

	last := expiredLinks[len(expiredLinks)-1]
	batch := &pgx.Batch{}
	batch.Queue(`DELETE FROM audit_links WHERE company_id = $1 AND position > $2 AND position <= $3`, c.CompanyID, c.StartPosition, last.Position)
	batch.Queue(`DELETE FROM audit_events WHERE company_id = $1 AND seq = ANY($2)`, c.CompanyID, deletedSeqs)
	if err := db.SendBatch(ctx, tx, batch); err != nil {
		return 0, err
	}
	c.StartPosition, c.StartHash = last.Position, last.Hash
	return len(deletedSeqs), c.appendLinks(ctx, tx, retainedLinks)
}

// listExpiredLinks returns the valid links at the start of the chain whose seq is less than cutoffSeq.
func (c *chainState) listExpiredLinks(ctx context.Context, tx pgx.Tx, cutoffSeq int64) ([]link, error) {
	batch, err := listLinks(ctx, tx, *c, c.StartPosition)
	checkpoint := Checkpoint{c.StartPosition, c.StartHash}
	for i, l := range batch {
		violation := checkpoint.advance(l)
		if violation != nil && i == 0 {
			return nil, fmt.Errorf("expired audit events are retained, since the chain is broken: %s", violation.Message)
		} else if violation != nil || l.Seq >= cutoffSeq {
			return batch[:i], nil
		}
	}
	return batch, err
}
