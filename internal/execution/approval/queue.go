package approval

import (
	"cmp"
	"context"
	"math"

	"toolgate/internal/access"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/pubsub"
)

// CountLimit is the maximum result of CountPending.
const CountLimit = 1000

// visibleRequestsSQL has the same parameters $1 to $3 as selectItemsSQL.
var visibleRequestsSQL = `company_id = $1 AND ($3 OR (SELECT ` + isVisibleSQL + ` FROM invocations i WHERE i.id = r.invocation_id))`

// isDecidableSQL tests that a pending request has not expired, and that its caller still has access.
const isDecidableSQL = `expires_at > now() AND NOT (SELECT ` + invocation.CallerRevokedSQL + ` FROM invocations i WHERE i.id = r.invocation_id)`

// RequestView is an Item with the additional fields that the console displays.
type RequestView struct {
	Item
	DisplayNames
	Description string // of the tool, as last reviewed
	Account     string // the label of the provider account that an open call would use
}

// DisplayNames holds the names of the users and the policy that a request refers to.
type DisplayNames struct {
	RequesterName, OwnerName, DecidedByName string // the requester, the account's owner and the approver
	PolicyName                              string
}

// QueueFilter is the input of ListQueue.
type QueueFilter struct {
	Criteria
	Decided bool     // selects the requests that are not pending
	Before  ids.UUID // the page cursor
	Limit   int
}

// ListQueue returns a page of requests, newest first. It has the same visibility rule as List.
func (s *Service) ListQueue(ctx context.Context, actor access.Actor, in QueueFilter) ([]RequestView, jsonapi.Page, error) {
	statuses, page := []string{"pending"}, jsonapi.Paging{Limit: in.Limit}
	if in.Decided {
		statuses = []string{"approved", "rejected", "expired", "cancelled"}
	}
	args := []any{actor.CompanyID, actor.UserID, actor.IsAdmin(), statuses, cmp.Or(in.Before, "ffffffff-ffff-ffff-ffff-ffffffffffff"), page.GetLimitArg()}
	condition, args, err := s.buildCondition(ctx, actor, in.Criteria, statuses, args)
	if err != nil {
		return nil, jsonapi.Page{}, err
	}
	// The IDs are selected first, without a join, so that the plan is a bounded index scan for any number of requests.
	// CASE evaluates the filters before the slower revocation check.
	requestIDs, err := db.QueryValues[ids.UUID](ctx, s.Pool, `
		SELECT id FROM unnest($4::text[]) requested, LATERAL (
			SELECT id FROM action_requests r WHERE `+visibleRequestsSQL+` AND status = requested AND id < $5
				AND CASE WHEN `+condition+` THEN requested <> 'pending' OR `+isDecidableSQL+` END ORDER BY id DESC LIMIT $6
		) newest ORDER BY id DESC LIMIT $6`, args...)
	if err != nil {
		return nil, jsonapi.Page{}, err
	}
	requestIDs, next := jsonapi.Paginate(page, requestIDs, func(id ids.UUID) ids.UUID { return id })
	views, err := s.GetViews(ctx, actor, false, requestIDs...)
	return views, next, err
}

// GetViews returns those of requestIDs that actor may see. It omits arguments over maxListedArgumentBytes unless fullArguments is set.
func (s *Service) GetViews(ctx context.Context, actor access.Actor, fullArguments bool, requestIDs ...ids.UUID) ([]RequestView, error) {
	argumentBytes := maxListedArgumentBytes
	if fullArguments {
		argumentBytes = math.MaxInt32
	}
	rows, err := db.QueryAll[requestRow](ctx, s.Pool, `
		SELECT found.* FROM unnest($5::uuid[]) requested, LATERAL (`+selectItemsSQL+` AND r.id = requested LIMIT 1) found ORDER BY id DESC`,
		actor.CompanyID, actor.UserID, actor.IsAdmin(), argumentBytes, requestIDs)
	if err != nil {
		return nil, err
	}
	return s.buildViews(ctx, actor, rows)
}

// WatchRequests returns a watcher for changes to the company's action requests, and a channel that is closed at shutdown.
func (s *Service) WatchRequests(companyID ids.UUID) (changes *pubsub.Watcher, shutdown <-chan struct{}) {
	return s.Hub.Watch(invocation.GetApprovalsKey(companyID)), s.Hub.Done()
}

// CountPending counts the pending requests that actor may see, up to CountLimit.
func (s *Service) CountPending(ctx context.Context, actor access.Actor) (int, error) {
	return db.QueryValue[int](ctx, s.Pool, `
		SELECT count(*) FROM (
			SELECT FROM action_requests r WHERE `+visibleRequestsSQL+` AND status = 'pending' AND `+isDecidableSQL+` LIMIT $4
		) waiting`, actor.CompanyID, actor.UserID, actor.IsAdmin(), CountLimit)
}

func (s *Service) buildViews(ctx context.Context, actor access.Actor, rows []requestRow) ([]RequestView, error) {
	if len(rows) == 0 {
		return nil, nil
	}
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return nil, err
	}
	if err := s.markUnsatisfiableQuorums(ctx, actor, rows); err != nil {
		return nil, err
	}
	views := make([]RequestView, len(rows))
	requestIDs, grantIDs := make([]ids.UUID, len(rows)), make([]ids.UUID, len(rows))
	for i, r := range rows {
		views[i].Item, requestIDs[i] = s.buildItem(actor, r), r.ID
		if tool := snap.Catalog.FindByEntryID(r.CatalogEntryID); tool != nil {
			views[i].Description = tool.Description
			if account, err := tool.Connection.SelectAccount(r.Request.RequestedByAgentID, r.RequestedByUserID); err == nil && r.ResolvedAt == nil {
				grantIDs[i] = account.ID
			}
		}
	}
	names, err := db.QueryAll[struct {
		DisplayNames
		Account string
		Ordinal int
	}](ctx, s.Pool, `
		SELECT ordinal, coalesce((SELECT name FROM users WHERE id = i.user_id), '') AS requester_name,
			coalesce((SELECT name FROM users WHERE id = i.identity_owner_id), '') AS owner_name,
			coalesce((SELECT name FROM users WHERE id = r.decided_by_user_id), '') AS decided_by_name,
			coalesce((SELECT name FROM policies WHERE id = (i.decision #>> '{matchedPolicyIds,0}')::uuid), '') AS policy_name,
			coalesce((SELECT provider_tenant->>'name' FROM connection_grants
				WHERE id = grant_id AND subject_user_id IS NOT DISTINCT FROM i.identity_owner_id), '') AS account
		FROM unnest($1::uuid[], $2::uuid[]) WITH ORDINALITY AS requested (id, grant_id, ordinal),
			LATERAL (SELECT * FROM action_requests WHERE id = requested.id LIMIT 1) r,
			LATERAL (SELECT * FROM invocations WHERE id = r.invocation_id LIMIT 1) i`, requestIDs, grantIDs)
	if err != nil {
		return nil, err
	}
	for _, row := range names {
		views[row.Ordinal-1].DisplayNames, views[row.Ordinal-1].Account = row.DisplayNames, row.Account
	}
	return views, nil
}
