package notify

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/retry"
	"toolgate/internal/platform/webhook"
)

// channelTarget is the columns of a channel that sending requires.
type channelTarget struct {
	ChannelID, CompanyID ids.UUID
	Kind                 string
	Enabled              bool
	SealedURL            []byte
	URLSecretID          ids.UUID
	SealedSecrets        [][]byte

	SlackChannel, SlackTeamID string
	BotTokenSecretID          ids.UUID
}

const targetColumns = `c.id AS channel_id, c.company_id, c.kind, c.enabled, c.sealed_url, c.url_secret_id, c.slack_channel, c.slack_team_id, c.bot_token_secret_id, ` + webhook.SelectSecretsSQL

type queuedNotification struct {
	channelTarget
	ID                  ids.UUID
	Event               Event
	Attempts            int
	DueIn               time.Duration
	QueuedAt, CreatedAt time.Time
}

// Backlog is the state of a channel's queue after an attempt. It is stored in the workflow history.
type Backlog struct {
	Empty bool          `json:"empty,omitempty"`
	DueIn time.Duration `json:"dueIn,omitempty"` // time until the next attempt; zero if it is due now
}

// sendNext makes one attempt to send the channel's oldest pending notification, if it is due.
// If the channel is disabled, it marks all pending notifications as failed.
func (s *Service) sendNext(ctx context.Context, channelID ids.UUID) (Backlog, error) {
	notification, err := db.QueryOne[queuedNotification](ctx, s.Pool, "Notification", `
		SELECT `+targetColumns+`, n.id, n.event, n.attempts, n.due_at - clock_timestamp() AS due_in, n.queued_at, n.created_at
		FROM notifications n JOIN notification_channels c ON c.id = n.channel_id
		WHERE n.channel_id = $1 AND n.status = 'pending' ORDER BY n.id LIMIT 1`, channelID)
	switch {
	case apierror.IsNotFound(err):
		return Backlog{Empty: true}, nil
	case err != nil:
		return Backlog{}, err
	case !notification.Enabled:
		_, err := s.Pool.Exec(ctx, `UPDATE notifications SET status = 'failed', last_error = 'The channel is off' WHERE channel_id = $1 AND status = 'pending'`, channelID)
		return Backlog{}, err
	case notification.DueIn > 0:
		return Backlog{DueIn: notification.DueIn}, nil
	}
	result, err := s.postNotification(ctx, notification)
	if errors.Is(err, errMessagesRemain) {
		return Backlog{}, nil
	} else if err != nil {
		return Backlog{}, err
	}
	return s.recordAttempt(ctx, notification, result)
}

func (s *Service) postNotification(ctx context.Context, notification queuedNotification) (webhook.Attempt, error) {
	if notification.Kind == SlackAppKind {
		return s.postToSlackApp(ctx, notification)
	}
	message, err := s.buildMessage(ctx, notification)
	if err != nil {
		return webhook.Attempt{}, err
	}
	url, err := s.loadURL(ctx, notification.channelTarget)
	if errors.Is(err, errInvalidURLSecret) { // retried, so that the notification is sent once the secret is corrected
		return webhook.Attempt{TransportError: "The channel's secret contains no valid URL", Attempts: notification.Attempts + 1}, nil
	} else if err != nil {
		return webhook.Attempt{}, err
	}
	post := webhook.Post{ID: string(notification.ID), URL: url, Body: jsonapi.MustMarshal(message), PreviousAttempts: notification.Attempts}
	if notification.Kind == slackKind {
		post.Body = jsonapi.MustMarshal(message.toSlackMessage())
	} else if post.Keys, err = webhook.UnsealKeys(s.Keys, getSecretAAD(notification.ChannelID), notification.SealedSecrets); err != nil {
		return webhook.Attempt{}, fmt.Errorf("unseal signing secret of channel %s: %w", notification.ChannelID, err)
	}
	return post.Send(ctx, s.Egress)
}

// recordAttempt stores result and schedules the retry. It audits a notification's first failure and its final failure.
func (s *Service) recordAttempt(ctx context.Context, notification queuedNotification, result webhook.Attempt) (Backlog, error) {
	status, action, retryIn := "pending", "notification.failed", result.GetRetryDelay(notification.QueuedAt)
	batch := &pgx.Batch{}
	switch {
	case result.IsAccepted():
		status = "sent"
	case result.Status == http.StatusGone:
		status, action = "failed", "notification_channel.gone"
		batch.Queue(`UPDATE notification_channels SET enabled = false WHERE id = $1 AND sealed_url = $2`, notification.ChannelID, notification.SealedURL)
	case retryIn == 0 || notification.isPermanentRejection(result):
		status, action, retryIn = "failed", "notification.abandoned", 0
	}
	batch.Queue(`
		UPDATE notifications SET status = $3, attempts = $4, last_error = $5, attempted_at = now(), due_at = now() + $6
		WHERE channel_id = $1 AND id = $2 AND status = 'pending'`, notification.ChannelID, notification.ID, status, result.Attempts, notification.describeFailure(result), retryIn)
	if status == "failed" || status == "pending" && result.Attempts == 1 {
		audit.QueueEvent(batch, access.NewSystemActor(notification.CompanyID), audit.Event{Action: action, EntityType: "notification_channel", EntityID: string(notification.ChannelID), Details: result})
	}
	return Backlog{DueIn: retryIn}, db.SendBatch(ctx, s.Pool, batch)
}

// maxRejectedAttempts limits the attempts after HTTP 401, 403 or 404, which a receiver also returns briefly during a deployment.
const maxRejectedAttempts = 5

// isPermanentRejection reports whether a retry would get the same HTTP status, and so only delay later notifications.
func (t channelTarget) isPermanentRejection(result webhook.Attempt) bool {
	switch result.Status {
	case http.StatusRequestTimeout, http.StatusTooManyRequests:
		return false
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound:
		return t.Kind == slackKind || result.Attempts >= maxRejectedAttempts
	}
	return result.Status/100 == 4
}

// slackErrorPattern matches Slack's error codes, such as channel_is_archived. Any other body is discarded, because it may echo the URL.
var slackErrorPattern = regexp.MustCompile(`^[a-z_]{1,64}$`)

func (t channelTarget) describeFailure(result webhook.Attempt) string {
	switch {
	case result.IsAccepted(), result.Status == 0, t.Kind == SlackAppKind:
		return result.TransportError
	case t.Kind == slackKind && slackErrorPattern.Match(result.ResponseBody):
		return fmt.Sprintf("Slack returned HTTP %d %s", result.Status, result.ResponseBody)
	default:
		return fmt.Sprintf("The receiver returned HTTP %d", result.Status)
	}
}

// ListOverdueChannels returns up to limit random channels whose oldest pending notification is more than 5 seconds overdue.
func (s *Service) ListOverdueChannels(ctx context.Context, limit int) ([]ids.UUID, error) {
	return db.QueryValues[ids.UUID](ctx, s.Pool, `
		SELECT id FROM notification_channels c
		WHERE (SELECT due_at FROM notifications WHERE channel_id = c.id AND status = 'pending' ORDER BY id LIMIT 1) < now() - interval '5 seconds'
		ORDER BY random() LIMIT $1`, limit)
}

// SendOrAbandonNext calls sendNext. After a permanent error it marks the oldest notification as failed, so that it does not block the channel.
func (s *Service) SendOrAbandonNext(ctx context.Context, channelID ids.UUID) (backlog Backlog, err error) {
	err = retry.Run(ctx, s.Log.With("channel", channelID), "notification", nil, func() (err error) {
		backlog, err = s.sendNext(ctx, channelID)
		return err
	})
	if !retry.IsPermanent(err) {
		return backlog, err
	}
	return Backlog{}, retry.Classify(ctx, db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		companyID, err := db.QueryValue[ids.UUID](ctx, tx, `
			WITH abandoned AS (
				UPDATE notifications SET status = 'failed', last_error = $2, attempted_at = now()
				WHERE channel_id = $1 AND id = (SELECT id FROM notifications WHERE channel_id = $1 AND status = 'pending' ORDER BY id LIMIT 1)
			) SELECT company_id FROM notification_channels WHERE id = $1`, channelID, webhook.InternalErrorMessage)
		if err != nil {
			return err
		}
		_, err = audit.RecordEvent(ctx, tx, access.NewSystemActor(companyID), audit.Event{
			Action: "notification.abandoned", EntityType: "notification_channel", EntityID: string(channelID),
			Details: webhook.Attempt{TransportError: webhook.InternalErrorMessage},
		})
		return err
	}))
}
