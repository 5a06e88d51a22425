package dataflow

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// Service lists and clears held labels.
type Service struct{ Pool db.Store }

// Holder is a run or a token that holds labels.
type Holder struct {
	ID        ids.UUID  `json:"id"`
	Kind      string    `json:"kind"` // run, or the kind of the token, such as agent or gateway
	TokenName string    `json:"tokenName"`
	AgentID   ids.UUID  `json:"agentId"`
	AgentName string    `json:"agentName"`
	Labels    []string  `json:"labels" db:"-"`
	ExpiresAt time.Time `json:"expiresAt"` // of the label that expires last
	Sources   []Source  `json:"sources" db:"-"`
}

// HolderList is a page of holders, oldest first.
type HolderList struct {
	Holders []Holder `json:"holders"`
	jsonapi.Page
}

// ListHolders returns the runs and tokens that hold unexpired labels.
func (s *Service) ListHolders(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list HolderList, err error) {
	in = in.WithDefaultLimit()
	holders, err := db.QueryAll[Holder](ctx, s.Pool, `
		SELECT h.holder_id AS id, h.expires_at, coalesce(t.kind::text, 'run') AS kind, coalesce(t.name, '') AS token_name,
			a.id AS agent_id, coalesce(a.name, '') AS agent_name
		FROM (
			SELECT holder_id, max(expires_at) AS expires_at FROM held_labels WHERE company_id = $1 AND holder_id > $2 AND expires_at > now()
			GROUP BY holder_id ORDER BY holder_id LIMIT $3
		) h LEFT JOIN tokens t ON t.id = h.holder_id LEFT JOIN runs r ON r.id = h.holder_id LEFT JOIN agents a ON a.id = coalesce(t.agent_id, r.agent_id)
		ORDER BY h.holder_id`, actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	if err != nil {
		return list, err
	}
	list.Holders, list.Page = jsonapi.Paginate(in, holders, func(h Holder) ids.UUID { return h.ID })
	holderIDs := make([]ids.UUID, len(list.Holders))
	for i, h := range list.Holders {
		holderIDs[i] = h.ID
	}
	sources, err := listSources(ctx, s.Pool, actor.CompanyID, holderIDs...)
	sourcesByHolder, labelsByHolder := map[ids.UUID][]Source{}, map[ids.UUID]policy.Labels{}
	for _, source := range sources {
		sourcesByHolder[source.HolderID] = append(sourcesByHolder[source.HolderID], source.toSource(actor))
		labelsByHolder[source.HolderID] |= source.Labels
	}
	for i, id := range holderIDs {
		list.Holders[i].Sources, list.Holders[i].Labels = sourcesByHolder[id], labelsByHolder[id].ListNames()
	}
	return list, err
}

// ClearedLabels is the result of ClearLabels.
type ClearedLabels struct {
	HolderID ids.UUID `json:"holderId"`
	Labels   []string `json:"labels"`
}

// ClearLabels deletes a holder's labels and addresses. A call that was submitted earlier is still decided with them.
func (s *Service) ClearLabels(ctx context.Context, actor access.Actor, in jsonapi.ByID) (ClearedLabels, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "held_labels.cleared", func(tx pgx.Tx, entry *audit.Entry) (ClearedLabels, error) {
		deleted, err := db.QueryOne[struct {
			Labels  policy.Labels
			AgentID ids.UUID
		}](ctx, tx, "Label holder", `
			WITH deleted AS (DELETE FROM held_labels WHERE company_id = $1 AND holder_id = $2 RETURNING labels, expires_at)
			SELECT bit_or(labels) AS labels, coalesce((SELECT agent_id FROM tokens WHERE id = $2), (SELECT agent_id FROM runs WHERE id = $2)) AS agent_id
			FROM deleted WHERE expires_at > now() HAVING count(*) > 0`, actor.CompanyID, in.ID)
		if err != nil {
			return ClearedLabels{}, err
		}
		cleared := ClearedLabels{HolderID: in.ID, Labels: deleted.Labels.ListNames()}
		*entry = audit.Entry{ID: in.ID, AgentID: deleted.AgentID, Before: cleared}
		_, err = tx.Exec(ctx, `DELETE FROM received_addresses WHERE company_id = $1 AND holder_id = $2`, actor.CompanyID, in.ID)
		return cleared, err
	})
}
