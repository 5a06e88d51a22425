package notify

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/slack"
	"toolgate/internal/platform/webhook"
)

const (
	// maxDirectMessages is the limit for one request and channel.
	maxDirectMessages = 50
	// maxFanOutDuration is the time after which an attempt starts no further message, so that it ends before its activity's timeout.
	maxFanOutDuration = 4 * time.Second
)

// errMessagesRemain reports that a notification was applied to only some of its messages. The next attempt continues with the others.
var errMessagesRemain = errors.New("the notification has further Slack messages")

// postToSlackApp makes one attempt to send notification, and stores whether Slack accepted the bot token.
func (s *Service) postToSlackApp(ctx context.Context, notification queuedNotification) (webhook.Attempt, error) {
	attempt := webhook.Attempt{Status: http.StatusOK, Attempts: notification.Attempts + 1}
	var tokenError string
	err := s.sendSlackMessages(ctx, notification)
	if failure, ok := errors.AsType[*slack.Error](err); ok {
		attempt.Status, attempt.TransportError, attempt.RetryAfter = 0, failure.Message, failure.RetryAfter
		switch {
		case failure.IsTransient():
			return attempt, nil
		case failure.IsTokenError(): // retried, so that the notification is sent once the token is replaced
			tokenError = failure.Message
		default:
			attempt.Status = http.StatusBadRequest
		}
	} else if err != nil {
		return attempt, err
	}
	_, err = s.Pool.Exec(ctx, `UPDATE notification_channels SET bot_token_error = $2 WHERE id = $1 AND bot_token_error <> $2`, notification.ChannelID, tokenError)
	return attempt, err
}

func (s *Service) sendSlackMessages(ctx context.Context, notification queuedNotification) error {
	client, err := s.newSlackClient(ctx, notification.CompanyID, notification.BotTokenSecretID, botTokenPrefix)
	if err != nil {
		return err
	}
	if notification.SlackTeamID == "" {
		if notification.SlackTeamID, err = client.FetchTeamID(ctx); err != nil {
			return err
		}
		if _, err := s.Pool.Exec(ctx, `UPDATE notification_channels SET slack_team_id = $2 WHERE id = $1`, notification.ChannelID, notification.SlackTeamID); err != nil {
			return err
		}
	}
	if notification.Event.Request != nil {
		return s.syncRequestMessages(ctx, client, notification)
	}
	message, err := s.buildMessage(ctx, notification)
	if err == nil {
		_, err = client.PostMessage(ctx, notification.SlackChannel, message.toSlackMessage())
	}
	return err
}

// requestMessage is a row of slack_messages, with its recipient's email address.
type requestMessage struct {
	slack.MessageID
	UserID ids.UUID // empty for the message in the Slack channel
	Email  string
}

// syncRequestMessages posts or updates each message of a request that notification has not been applied to.
// The message in the Slack channel is last, because a permanent error for it fails the notification.
func (s *Service) syncRequestMessages(ctx context.Context, client slack.Client, notification queuedNotification) error {
	requestID, startTime := notification.Event.Request.ID, time.Now()
	view, err := s.Approvals.GetRequestView(ctx, notification.CompanyID, requestID)
	if apierror.IsNotFound(err) {
		return nil // the request's retention period has ended
	} else if err != nil {
		return err
	}
	content, err := s.buildRequestMessage(ctx, notification, view)
	if err != nil {
		return err
	}
	awaitedUserIDs, err := s.Approvals.ListAwaitedDeciders(ctx, notification.CompanyID, requestID, maxDirectMessages)
	if err != nil {
		return err
	}
	if _, err := s.Pool.Exec(ctx, `
		INSERT INTO slack_messages (request_id, channel_id, user_id) SELECT $1::uuid, $2::uuid, unnest(array_append($3::uuid[], NULL)) ON CONFLICT DO NOTHING`,
		requestID, notification.ChannelID, awaitedUserIDs); err != nil {
		return err
	}
	messages, err := db.QueryAll[requestMessage](ctx, s.Pool, `
		SELECT m.conversation_id, m.message_ts AS timestamp, m.user_id, coalesce(u.email, '') AS email FROM slack_messages m LEFT JOIN users u ON u.id = m.user_id
		WHERE request_id = $1 AND channel_id = $2 AND notification_id IS DISTINCT FROM $3 ORDER BY m.user_id NULLS LAST`, requestID, notification.ChannelID, notification.ID)
	if err != nil {
		return err
	}
	for i, message := range messages {
		if i > 0 && time.Since(startTime) > maxFanOutDuration {
			return errMessagesRemain
		}
		isAwaited := message.UserID == "" && view.Status == "pending" || slices.Contains(awaitedUserIDs, message.UserID)
		err := message.send(ctx, client, notification, content, isAwaited)
		if failure, ok := errors.AsType[*slack.Error](err); ok && !failure.IsTransient() && !failure.IsTokenError() && (message.UserID != "" || failure.Code == "message_not_found") {
			err = nil // an approver without a Slack account, or a deleted message, must not block the other messages
		}
		if err == nil {
			_, err = s.Pool.Exec(context.WithoutCancel(ctx), `
				UPDATE slack_messages SET conversation_id = $4, message_ts = $5, notification_id = $6 WHERE request_id = $1 AND channel_id = $2 AND user_id IS NOT DISTINCT FROM $3`,
				requestID, notification.ChannelID, message.UserID, message.ConversationID, message.Timestamp, notification.ID)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// send updates m, or posts it and sets m.MessageID. isAwaited reports whether the recipient can still decide the request.
func (m *requestMessage) send(ctx context.Context, client slack.Client, notification queuedNotification, content slack.Message, isAwaited bool) (err error) {
	switch eventType := notification.Event.Type; {
	case m.Timestamp != "":
		err = client.UpdateMessage(ctx, m.MessageID, content)
		if err == nil && isAwaited && slices.Contains([]string{EventReminder, EventEscalated, EventEdited}, eventType) {
			err = client.PostReply(ctx, m.MessageID, newSlackNotice(titlesByEvent[eventType])) // Slack notifies nobody of an update
		}
	case m.UserID == "":
		m.MessageID, err = client.PostMessage(ctx, notification.SlackChannel, content)
	case isAwaited && m.Email != "":
		var user slack.User
		if user, err = client.FetchUserByEmail(ctx, m.Email); err == nil && user.IsFullMember(notification.SlackTeamID) && user.GetConfirmedEmail() != "" {
			m.MessageID, err = client.PostMessage(ctx, user.ID, content)
		}
	}
	return err
}

// newSlackNotice returns a message of one sentence.
func newSlackNotice(text string) slack.Message {
	block := newSectionBlock(text)
	return slack.Message{Text: block.Text.Text, Blocks: []slack.Block{block}}
}
