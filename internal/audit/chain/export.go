package chain

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

// ExportRequest selects the events with a position greater than After.
type ExportRequest struct {
	After int `json:"-" query:"after" validate:"min=0"`
	// Content adds to each line the decrypted sealedContent of its event. The line's hash does not cover that field.
	Content bool `json:"-" query:"content"`
}

// Export returns the next batch of events as JSON Lines, or no bytes after the last event. Each line contains the event's
// JSON exactly as it was hashed, so that the chain can be verified externally.
func (s *Service) Export(ctx context.Context, actor access.Actor, in ExportRequest) (lines []byte, err error) {
	if !actor.IsAdmin() {
		return nil, apierror.Forbidden("Only an admin can export the audit, since it includes calls under personal identities")
	}
	err = db.RunInReadTx(ctx, s.Pool, func(tx pgx.Tx) error {
		lines, err = s.exportBatch(ctx, tx, actor, int64(in.After), in.Content)
		return err
	})
	if len(lines) > 0 || err != nil && !apierror.IsNotFound(err) {
		return lines, err
	}
	// Sealing only after the last page avoids a search for unlinked events on every page. A chain with an invalid signature is exported as stored.
	if sealedCount, err := s.sealCompany(ctx, actor.CompanyID); err != nil && !errors.Is(err, errInvalidSignature) {
		return nil, err
	} else if sealedCount > 0 {
		return s.Export(ctx, actor, in)
	}
	return nil, s.requirePosition(ctx, actor, int64(in.After))
}

// requirePosition rejects a position greater than the head's, since the client would skip the events up to that position.
func (s *Service) requirePosition(ctx context.Context, actor access.Actor, position int64) error {
	head, err := db.QueryValue[int64](ctx, s.Pool, `SELECT coalesce(max(head_position), 0) FROM audit_chains WHERE company_id = $1`, actor.CompanyID)
	if err == nil && position > head {
		return apierror.Conflict("audit_position_unknown",
			"The audit chain ends at position %d, before %d. If it was restored or reset, export it from the start", head, position)
	}
	return err
}

func (s *Service) exportBatch(ctx context.Context, tx pgx.Tx, actor access.Actor, afterPosition int64, withContent bool) (lines []byte, err error) {
	state, err := db.QueryOne[chainState](ctx, tx, "Chain", selectChainStateSQL, actor.CompanyID)
	if err != nil {
		return nil, err
	}
	afterPosition = max(afterPosition, state.StartPosition)
	previousHash, err := db.QueryValue[string](ctx, tx, `
		SELECT coalesce((SELECT encode(hash, 'hex') FROM audit_links WHERE company_id = $1 AND position = $2), $3)`, state.CompanyID, afterPosition, state.StartHash)
	if err != nil {
		return nil, err
	}
	batch, err := listLinks(ctx, tx, state, afterPosition)
	for _, l := range batch {
		lines = fmt.Appendf(lines, `{"position":%d,"previous":%q,"hash":%q,`, l.Position, previousHash, l.Hash)
		if withContent {
			lines = fmt.Appendf(lines, `"content":%s,`, jsonapi.MustMarshal(s.unsealContent(l)))
		}
		lines = fmt.Appendf(lines, `"event":%s}`+"\n", cmp.Or(l.Event, "null"))
		previousHash = l.Hash
	}
	return lines, err
}

// unsealContent returns the decrypted content of l's event, or nil if the event has no sealedContent.
func (s *Service) unsealContent(l link) *callcontent.EventContent {
	var event struct {
		Details callcontent.EventContent `json:"details"`
	}
	if json.Unmarshal([]byte(l.Event), &event) != nil || event.Details.SealedContent == nil {
		return nil
	}
	content := &callcontent.EventContent{SealedContent: event.Details.SealedContent}
	content.Open(s.Keys, l.EntityID)
	return content
}
