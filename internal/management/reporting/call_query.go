package reporting

import (
	"context"
	"slices"
	"strings"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

const (
	maxScannedEvents = 8000 // in one batch
	// MaxCallsPerPage is the maximum of CallQuery.Limit.
	MaxCallsPerPage = 1000
)

// maxCallScanDuration bounds the search for one page. No index has the risk level, so matches can be far apart. Only tests change it.
var maxCallScanDuration = 2 * time.Second

// CallQuery selects the calls that match every non-empty filter. Its TimeRange applies to the first event of a call.
type CallQuery struct {
	TimeRange
	UserID       ids.UUID `json:"-" query:"userId"`                    // the user whom the call was for, or the owner of a shared gateway token
	Client       string   `json:"-" query:"client" validate:"max=500"` // the name or ID of a gateway token or signed-in client
	AgentID      ids.UUID `json:"-" query:"agentId"`
	ConnectionID ids.UUID `json:"-" query:"connectionId"`
	Tool         string   `json:"-" query:"tool" validate:"max=1000"` // with or without the connection's key
	Risk         string   `json:"-" query:"risk" validate:"omitempty,oneof=read write destructive"`
	Limit        int      `json:"-" query:"limit" validate:"min=1,max=1000"`
	Cursor       string   `json:"-" query:"cursor"`
}

// SetDefaults implements jsonapi.Defaulter.
func (q *CallQuery) SetDefaults() { q.Limit = 100 }

// CallPage is a page of calls, newest first. If SearchedBackTo is set, the search stopped at that time before the page was full.
type CallPage struct {
	Calls          []Call     `json:"calls"`
	NextCursor     *string    `json:"nextCursor"`
	SearchedBackTo *time.Time `json:"searchedBackTo,omitzero"`
}

// callStart is the first event of a call.
type callStart struct {
	Seq      int64
	EntityID string
}

// ListCalls returns one row for each call. It reads only audit events, which are retained longer than invocations.
func (s *Service) ListCalls(ctx context.Context, actor access.Actor, in CallQuery) (page CallPage, err error) {
	query, err := s.buildCallQuery(ctx, actor, in)
	if err != nil {
		return page, err
	}
	starts, searchedSeq, err := s.findCallStarts(ctx, query, in.Risk, in.Limit+1)
	if err != nil {
		return page, err
	}
	if len(starts) > in.Limit {
		starts, page.NextCursor = starts[:in.Limit], new(formatCursor(starts[in.Limit-1].Seq))
	} else if searchedSeq != 0 {
		page.NextCursor, page.SearchedBackTo = new(formatCursor(searchedSeq)), new(audit.GetSeqTime(searchedSeq))
	}
	invocationIDs := make([]string, len(starts))
	for i, start := range starts {
		invocationIDs[i] = start.EntityID
	}
	page.Calls, err = s.loadCalls(ctx, actor, invocationIDs)
	return page, err
}

func (s *Service) buildCallQuery(ctx context.Context, actor access.Actor, in CallQuery) (query eventQuery, err error) {
	if query, err = newEventQuery(actor, in.TimeRange, in.Cursor); err != nil {
		return query, err
	}
	if in.AgentID != "" {
		query.filters = append(query.filters, newIDFilter(actor.CompanyID, agentKey, in.AgentID))
	}
	if in.ConnectionID != "" {
		query.filters = append(query.filters, newIDFilter(actor.CompanyID, appKey, in.ConnectionID))
	}
	client, tool := strings.TrimSpace(in.Client), strings.TrimSpace(in.Tool)
	for _, lookup := range []keyLookup{
		newUserLookup(in.UserID),
		{client, "", tokenKey, `SELECT id::text FROM tokens WHERE company_id = $1 AND kind = 'gateway' AND lower($2) IN (id::text, lower(name))`},
		{tool, toolKey, toolKey, `SELECT key || '.' || $2 FROM connections WHERE company_id = $1`},
	} {
		if query.filters, err = s.appendLookupFilter(ctx, actor.CompanyID, query.filters, lookup); err != nil {
			return query, err
		}
	}
	return query, nil
}

// findCallStarts returns up to limit calls, newest first, whose first event matches query and riskClass.
// searchedSeq is the oldest event that it read if maxCallScanDuration elapsed first, and otherwise 0.
func (s *Service) findCallStarts(ctx context.Context, query eventQuery, riskClass string, limit int) (starts []callStart, searchedSeq int64, err error) {
	// PostgreSQL's json operators reject a document that has an escaped NUL, so the risk level is matched as text.
	riskPatterns := []string{}
	for _, level := range policy.ListRiskLevels(riskClass) {
		riskPatterns = append(riskPatterns, `%"riskLevel":"`+level+`"%`)
	}
	deadline := time.Now().Add(maxCallScanDuration)
	for batchSize := 4 * limit; ; batchSize = min(4*batchSize, maxScannedEvents) {
		seqs, err := query.findNewestSeqs(ctx, s.Pool, batchSize)
		if err != nil {
			return nil, 0, err
		}
		found, err := db.QueryAll[callStart](ctx, s.Pool, `
			SELECT seq, entity_id FROM unnest($2::bigint[]) requested, LATERAL (
				SELECT seq, entity_id FROM audit_events WHERE company_id = $1 AND seq = requested AND action = ANY ($3)
					AND (cardinality($4::text[]) = 0 OR details::text LIKE ANY ($4)) LIMIT 1) e
			WHERE seq = (SELECT min(seq) FILTER (WHERE action = ANY ($3)) FROM audit_events WHERE entity_id = e.entity_id)
			ORDER BY seq DESC LIMIT $5`, query.actor.CompanyID, seqs, startActions, riskPatterns, limit-len(starts))
		if starts = append(starts, found...); err != nil || len(starts) == limit || len(seqs) < batchSize {
			return starts, 0, err
		}
		if query.before = slices.Min(seqs); time.Now().After(deadline) {
			return starts, query.before, nil
		}
	}
}
