package reporting

import (
	"context"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// ActivityQuery is the input of GetActivity. Its ID is the connection's, and its cursor paginates the call events.
type ActivityQuery struct {
	jsonapi.ByID
	Paging
}

// SetDefaults implements jsonapi.Defaulter.
func (q *ActivityQuery) SetDefaults() { q.Limit = 50 }

// Activity is a page of a connection's call events, the objects that they reference, and its latest configuration changes.
type Activity struct {
	ConnectionID ids.UUID `json:"connectionId"`
	Page
	LifecycleEvents []Event                   `json:"lifecycleEvents"`
	Issues          map[string]Issue          `json:"issues"`
	ActionRequests  map[string]*ActionRequest `json:"actionRequests"`
}

// Issue is an issue in the caller's system. Toolgate stores only its ID.
type Issue struct {
	ID ids.UUID `json:"id"`
}

type Connection struct {
	ID  ids.UUID `json:"id"`
	UID string   `json:"uid"`
}

func (s *Service) findConnection(ctx context.Context, actor access.Actor, id ids.UUID) (Connection, error) {
	return db.QueryOne[Connection](ctx, s.Pool, "Connection", `SELECT id, key AS uid FROM connections WHERE company_id = $1 AND id = $2`, actor.CompanyID, id)
}

// GetActivity returns a connection's latest events.
func (s *Service) GetActivity(ctx context.Context, actor access.Actor, in ActivityQuery) (Activity, error) {
	if _, err := s.findConnection(ctx, actor, in.ID); err != nil {
		return Activity{}, err
	}
	kinds, err := s.listEventKinds(ctx, actor.CompanyID)
	if err != nil {
		return Activity{}, err
	}
	loadPageOfKinds := func(kinds eventKinds, paging Paging) (Page, error) {
		return s.loadPage(ctx, eventQuery{actor: actor, filters: []filter{newIDFilter(actor.CompanyID, appKey, in.ID), {kinds.toTerm()}}}, paging)
	}
	calls, err := loadPageOfKinds(kinds.filter(func(k eventKind) bool { return !isConfigChange(k) }), in.Paging)
	if err != nil {
		return Activity{}, err
	}
	changes, err := loadPageOfKinds(kinds.filter(isConfigChange), Paging{Limit: in.Limit})
	activity := Activity{
		ConnectionID: in.ID, Page: calls, LifecycleEvents: changes.Events,
		Issues: map[string]Issue{}, ActionRequests: map[string]*ActionRequest{},
	}
	for _, event := range calls.Events {
		call := event.Invocation
		if call != nil && call.IssueID != "" {
			activity.Issues[string(call.IssueID)] = Issue{call.IssueID}
		}
		if call != nil && call.request != nil {
			activity.ActionRequests[string(call.request.ID)] = call.request
		}
	}
	return activity, err
}

var usageDays = map[string]int{"7d": 7, "30d": 30}

// UsageQuery is the input of GetUsage. Its ID is the connection's.
type UsageQuery struct {
	jsonapi.ByID
	Range string `json:"-" query:"range"`
}

// SetDefaults implements jsonapi.Defaulter.
func (q *UsageQuery) SetDefaults() { q.Range = "7d" }

// Usage has one bucket per UTC day, ending with the current day.
type Usage struct {
	Connection Connection `json:"connection"`
	Range      string     `json:"range"`
	Buckets    []Bucket   `json:"buckets"`
}

type Bucket struct {
	Date      string `json:"date"`
	Issuances struct {
		Total     int            `json:"total"`
		ByOutcome map[string]int `json:"byOutcome"`
		ByPath    map[string]int `json:"byPath"`
	} `json:"issuances"`
	Invocations struct {
		Total       int            `json:"total"`
		ByRiskLevel map[string]int `json:"byRiskLevel"`
	} `json:"invocations"`
	// Deliveries counts provider webhooks. Toolgate receives none; the field exists for Paperclip-compatible scripts.
	Deliveries struct {
		Received  int `json:"received"`
		Forwarded int `json:"forwarded"`
	} `json:"deliveries"`
}

// GetUsage counts a connection's completed calls and its token requests by creation date.
func (s *Service) GetUsage(ctx context.Context, actor access.Actor, in UsageQuery) (Usage, error) {
	days, ok := usageDays[in.Range]
	if !ok {
		return Usage{}, apierror.BadRequest("Usage range must be 7d or 30d")
	}
	connection, err := s.findConnection(ctx, actor, in.ID)
	if err != nil {
		return Usage{}, err
	}
	usage := Usage{Connection: connection, Range: in.Range, Buckets: make([]Bucket, days)}
	startDate := time.Now().UTC().Truncate(day).AddDate(0, 0, 1-days)
	for i := range usage.Buckets {
		b := &usage.Buckets[i]
		b.Date = startDate.AddDate(0, 0, i).Format(time.DateOnly)
		b.Invocations.ByRiskLevel, b.Issuances.ByOutcome, b.Issuances.ByPath = map[string]int{}, map[string]int{}, map[string]int{}
	}
	if err := s.countCalls(ctx, usage, startDate); err != nil {
		return Usage{}, err
	}
	return usage, s.countIssuances(ctx, actor, usage, startDate)
}

// countCalls counts one index range per day and risk level, which is faster than GROUP BY.
func (s *Service) countCalls(ctx context.Context, usage Usage, startDate time.Time) error {
	counts, err := db.QueryAll[struct {
		Day, Count int
		Level      string
	}](ctx, s.Pool, `
		SELECT day, level, (SELECT count(*) FROM invocations WHERE connection_id = $1 AND risk_level = level AND ended_at IS NOT NULL
			AND created_at >= midnight AND created_at < midnight + interval '24 hours')
		FROM generate_series(0, $3::int - 1) day,
			LATERAL (SELECT $2::timestamptz + day * interval '24 hours') AS starts (midnight),
			unnest(ARRAY['low', 'medium', 'high', 'critical', 'read', 'write', 'destructive']) level`,
		usage.Connection.ID, startDate, len(usage.Buckets))
	for _, c := range counts {
		if calls := &usage.Buckets[c.Day].Invocations; c.Count > 0 {
			calls.Total += c.Count
			calls.ByRiskLevel[c.Level] = c.Count
		}
	}
	return err
}

func (s *Service) countIssuances(ctx context.Context, actor access.Actor, usage Usage, startDate time.Time) error {
	kinds, err := s.listEventKinds(ctx, actor.CompanyID)
	if err != nil {
		return err
	}
	counts, err := db.QueryAll[struct {
		Day, Count    int
		Outcome, Path string
	}](ctx, s.Pool, `
		SELECT (created_at AT TIME ZONE 'UTC')::date - $4::date AS day, reason_code AS outcome, coalesce(details->>'path', '') AS path, count(*)
		FROM unnest($2::bigint[]) requested, LATERAL (
			SELECT * FROM audit_events WHERE company_id = $1 AND kind_key = requested AND seq >= $5 AND seq < $6 AND `+disableIndexScan("app_key = $3")+` OFFSET 0
		) issued GROUP BY 1, 2, 3`,
		actor.CompanyID, kinds.filter(func(k eventKind) bool { return k.Action == audit.TokenIssued }).toTerm().keys,
		audit.HashIndexKey(actor.CompanyID, usage.Connection.ID), startDate, audit.GetMinSeq(startDate), audit.GetMinSeq(startDate.AddDate(0, 0, len(usage.Buckets))))
	for _, c := range counts {
		issued := &usage.Buckets[c.Day].Issuances
		issued.Total += c.Count
		issued.ByOutcome[c.Outcome] += c.Count
		if c.Path != "" {
			issued.ByPath[c.Path] += c.Count
		}
	}
	return err
}
