package notify

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Notification is one event and its delivery status on one channel.
type Notification struct {
	ID            ids.UUID   `json:"id"`
	Type          string     `json:"type"`
	Path          string     `json:"path"` // of the related console page
	Status        string     `json:"status"`
	Attempts      int        `json:"attempts"`
	LastError     string     `json:"problem"`
	AttemptedAt   *time.Time `json:"attemptedAt"`
	NextAttemptAt *time.Time `json:"nextAttemptAt"`
	CreatedAt     time.Time  `json:"createdAt"`
}

// NotificationFilter selects a channel's notifications, optionally by status.
type NotificationFilter struct {
	jsonapi.ByID
	Status string `json:"-" query:"status" validate:"omitempty,oneof=pending sent failed skipped dismissed"`
	jsonapi.Paging
}

// NotificationList is a page of notifications, newest first.
type NotificationList struct {
	Notifications []Notification `json:"notifications"`
	jsonapi.Page
}

func (s *Service) ListNotifications(ctx context.Context, actor access.Actor, in NotificationFilter) (list NotificationList, err error) {
	page := in.WithDefaultLimit()
	rows, err := db.QueryAll[Notification](ctx, s.Pool, `
		SELECT n.id, event->>'type' AS type, event->>'path' AS path, status, attempts, last_error, attempted_at, n.created_at,
			CASE WHEN status = 'pending' THEN due_at END AS next_attempt_at
		FROM notifications n JOIN notification_channels c ON c.id = n.channel_id
		WHERE c.company_id = $1 AND channel_id = $2 AND $3 IN ('', status) AND n.id < $4 ORDER BY n.id DESC LIMIT $5`,
		actor.CompanyID, in.ID, in.Status, cmp.Or(page.Cursor, "ffffffff-ffff-ffff-ffff-ffffffffffff"), page.GetLimitArg())
	list.Notifications, list.Page = jsonapi.Paginate(page, rows, func(notification Notification) ids.UUID { return notification.ID })
	return list, err
}

type TestResult struct {
	Sent      bool   `json:"sent"`
	LastError string `json:"problem"`
}

// TestChannel sends a test message immediately, bypassing the queue. It does not retry.
func (s *Service) TestChannel(ctx context.Context, actor access.Actor, in jsonapi.ByID) (TestResult, error) {
	target, err := db.QueryOne[channelTarget](ctx, s.Pool, "Channel", `SELECT `+targetColumns+` FROM notification_channels c WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID)
	if err != nil {
		return TestResult{}, err
	}
	result, err := s.postNotification(ctx, queuedNotification{channelTarget: target, ID: ids.New(), CreatedAt: time.Now(), Event: Event{Type: EventTest, Path: "/notifications"}})
	return TestResult{Sent: result.IsAccepted(), LastError: target.describeFailure(result)}, err
}

// isObsoleteSQL is a predicate on the row n of notifications. A notification about a pending request is obsolete once the
// request is no longer pending, or a later notification about it was sent. An alert is obsolete once all of its subjects have cleared.
const isObsoleteSQL = `CASE
	WHEN n.event #>> '{request,status}' = 'pending' THEN
		NOT EXISTS (SELECT FROM action_requests WHERE id = (n.event #>> '{request,id}')::uuid AND status = 'pending' AND expires_at > now())
		OR EXISTS (SELECT FROM notifications later
			WHERE later.channel_id = n.channel_id AND later.id > n.id AND later.status = 'sent' AND later.event->>'path' = n.event->>'path')
	WHEN n.event #> '{concern,subjectIds}' IS NOT NULL THEN
		NOT EXISTS (SELECT FROM json_array_elements_text(n.event #> '{concern,subjectIds}') subject_id
			JOIN sent_alerts sent ON sent.channel_id = n.channel_id AND sent.subject = (n.event #>> '{concern,reason}') || '/' || subject_id)
	ELSE false END`

// RetryChannel queues a channel's failed notifications again, except obsolete ones, and makes the pending ones due now.
func (s *Service) RetryChannel(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Channel, error) {
	channel, err := audit.ChangeState(ctx, s.Pool, actor, "notification_channel.retried", func(tx pgx.Tx, entry *audit.Entry) (Channel, error) {
		channel, err := findChannel(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return channel, err
		}
		if !channel.Enabled {
			return channel, apierror.Conflict("channel_disabled", "The channel is off. Turn it on first")
		}
		entry.ID = in.ID
		batch := &pgx.Batch{}
		batch.Queue(`UPDATE notifications n SET status = 'skipped' WHERE channel_id = $1 AND status = 'failed' AND (`+isObsoleteSQL+`)`, in.ID)
		batch.Queue(`UPDATE notifications SET status = 'pending', due_at = now(), queued_at = now() WHERE channel_id = $1 AND status IN ('pending', 'failed')`, in.ID)
		if err := db.SendBatch(ctx, tx, batch); err != nil {
			return channel, err
		}
		return findChannel(ctx, tx, actor.CompanyID, in.ID)
	})
	if err == nil {
		(&QueuedChannels{in.ID}).Signal(s.Signaler, s.Log)
	}
	return channel, err
}

// DismissFailures marks a channel's failed notifications as dismissed. They are no longer reported, and a retry does not send them.
func (s *Service) DismissFailures(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Channel, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "notification_channel.failures_dismissed", func(tx pgx.Tx, entry *audit.Entry) (Channel, error) {
		before, err := findChannel(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return before, err
		}
		if _, err := tx.Exec(ctx, `UPDATE notifications SET status = 'dismissed' WHERE channel_id = $1 AND status = 'failed'`, in.ID); err != nil {
			return before, err
		}
		after, err := findChannel(ctx, tx, actor.CompanyID, in.ID)
		*entry = audit.Entry{ID: in.ID, Before: before, After: after}
		return after, err
	})
}
