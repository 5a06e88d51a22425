// Package reporting implements the read models of the ledger: the audit feed, connection activity and usage, run
// decisions, call statistics, shadow reports and Prometheus gauges.
package reporting

import (
	"cmp"
	"context"
	"encoding/base64"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

const (
	day          = 24 * time.Hour
	cursorPrefix = "before:"
)

var windowDurations = map[string]time.Duration{"1h": time.Hour, "24h": day, "7d": 7 * day, "30d": 30 * day}

type Service struct {
	Pool      *pgxpool.Pool
	Keys      *vault.Keys
	Snapshots *snapshot.Cache
	Rules     *rules.Service

	nameIndexes sync.Map // *nameIndex by company ID
}

type Paging struct {
	Limit  int    `json:"-" query:"limit" validate:"min=1,max=100"`
	Cursor string `json:"-" query:"cursor"`
}

// Query selects the events that match every non-empty filter. Window, App and Agent have no validate tags, because their error messages are fixed.
type Query struct {
	TimeRange             // replaces Window if it has a bound
	Window       string   `json:"-" query:"window"`
	App          string   `json:"-" query:"app"`
	Agent        string   `json:"-" query:"agent"`
	Outcome      string   `json:"-" query:"outcome" validate:"omitempty,oneof=allowed asked_first waiting blocked failed outcome_unknown unknown"`
	Search       string   `json:"-" query:"search" validate:"max=500"`
	UserID       ids.UUID `json:"-" query:"userId"`
	TokenID      ids.UUID `json:"-" query:"tokenId"`
	InvocationID string   `json:"-" query:"invocationId" validate:"max=100"`
	Paging
}

// SetDefaults implements jsonapi.Defaulter.
func (q *Query) SetDefaults() { q.Window, q.Limit = "24h", 100 }

// Page is a page of events, newest first.
type Page struct {
	Events     []Event `json:"events"`
	NextCursor *string `json:"nextCursor"`
}

func (s *Service) ListEvents(ctx context.Context, actor access.Actor, in Query) (Page, error) {
	window, ok := windowDurations[in.Window]
	if !ok {
		return Page{}, apierror.BadRequest("window must be one of 1h, 24h, 7d, 30d")
	}
	query, err := newEventQuery(actor, in.TimeRange, in.Cursor)
	if err != nil {
		return Page{}, err
	}
	if query.invocationID = in.InvocationID; in.From == "" && in.To == "" {
		query.since = audit.GetMinSeq(time.Now().Add(-window))
	}
	if query.filters, err = s.buildFilters(ctx, query, in); err != nil {
		return Page{}, err
	}
	return s.loadPage(ctx, query, in.Paging)
}

// newEventQuery returns the query for the events in timeRange that follow cursor.
func newEventQuery(actor access.Actor, timeRange TimeRange, cursor string) (eventQuery, error) {
	since, before, rangeErr := timeRange.getSeqRange()
	cursorSeq, cursorErr := parseCursor(cursor)
	return eventQuery{actor: actor, since: since, before: min(before, cursorSeq)}, cmp.Or(rangeErr, cursorErr)
}

func (s *Service) buildFilters(ctx context.Context, query eventQuery, in Query) (filters []filter, err error) {
	actor := query.actor
	appID, err := ids.Parse(in.App)
	if in.App != "" && err != nil {
		return nil, apierror.BadRequest("app must be an applicationId or connectionId UUID")
	}
	agentID, err := ids.Parse(in.Agent)
	if in.Agent != "" && err != nil {
		return nil, apierror.BadRequest("agent must be an agentId UUID")
	}
	add := func(keyColumn column, id ids.UUID, others ...ids.UUID) {
		if id != "" {
			filters = append(filters, newIDFilter(actor.CompanyID, keyColumn, append(others, id)...))
		}
	}
	add(agentKey, agentID)
	add(tokenKey, in.TokenID)
	if filters, err = s.appendLookupFilter(ctx, actor.CompanyID, filters, newUserLookup(in.UserID)); err != nil {
		return nil, err
	}
	if appID != "" {
		connections, err := db.QueryValues[ids.UUID](ctx, s.Pool, `SELECT id FROM connections WHERE company_id = $1 AND application_id = $2`, actor.CompanyID, appID)
		if err != nil {
			return nil, err
		}
		add(appKey, appID, connections...)
	}

	text := strings.ToLower(strings.TrimSpace(in.Search))
	if in.Outcome == "" && text == "" {
		return filters, nil
	}
	kinds, err := s.listEventKinds(ctx, actor.CompanyID)
	if err != nil {
		return nil, err
	}
	if in.Outcome != "" {
		kinds = kinds.filter(func(k eventKind) bool {
			return string(audit.NormalizeOutcome(audit.Outcome(k.Outcome), k.ReasonCode)) == in.Outcome
		})
		filters = append(filters, filter{kinds.toTerm()})
	}
	if text != "" {
		names, err := s.loadNameIndex(ctx, actor)
		if err != nil {
			return nil, err
		}
		uncached, err := s.searchUncachedNames(ctx, query, kinds, strings.TrimSpace(in.Search))
		if err != nil {
			return nil, err
		}
		kinds = kinds.filter(func(k eventKind) bool { return k.matchesText(text) })
		filters = append(filters, slices.Concat(names.search(text), uncached, filter{kinds.toTerm()}))
	}
	return filters, nil
}

func (s *Service) loadPage(ctx context.Context, query eventQuery, paging Paging) (page Page, err error) {
	cursorSeq, err := parseCursor(paging.Cursor)
	if err != nil {
		return page, err
	}
	query.before = min(cursorSeq, cmp.Or(query.before, math.MaxInt64))
	seqs, err := query.findNewestSeqs(ctx, s.Pool, paging.Limit+1)
	if err != nil {
		return page, err
	}
	if len(seqs) > paging.Limit {
		seqs = seqs[:paging.Limit]
		page.NextCursor = new(formatCursor(seqs[len(seqs)-1]))
	}
	page.Events, err = s.loadEvents(ctx, query.actor, seqs)
	return page, err
}

func formatCursor(seq int64) string {
	return base64.RawURLEncoding.EncodeToString(strconv.AppendInt([]byte(cursorPrefix), seq, 10))
}

func parseCursor(cursor string) (before int64, err error) {
	if cursor == "" {
		return math.MaxInt64, nil
	}
	decoded, _ := base64.RawURLEncoding.DecodeString(cursor) // the round-trip comparison below rejects malformed input
	if before, err = strconv.ParseInt(strings.TrimPrefix(string(decoded), cursorPrefix), 10, 64); err != nil || cursor != formatCursor(before) {
		return 0, apierror.BadRequest("Invalid audit cursor")
	}
	return before, nil
}
