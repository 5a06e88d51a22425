// Package notify sends approval events and alerts to a company's channels: signed webhooks, Slack incoming webhooks and Slack apps.
//
// Enqueue inserts an event in the transaction that causes it (outbox.go). One workflow per channel sends the
// events in order (send.go). A Slack app also updates its messages (slack_send.go) and receives clicks (slack_listen.go).
package notify

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/vault"
	"toolgate/internal/platform/webhook"
)

// maxChannels is the limit per company. It bounds the rows that one event adds to a call's transaction.
const maxChannels = 20

const (
	webhookKind = "webhook"
	slackKind   = "slack"
)

// Service manages channels and sends their notifications.
type Service struct {
	Pool      db.Store
	Keys      *vault.Keys
	Egress    *egress.Client
	Signaler  Signaler
	PublicURL string
	Log       *slog.Logger

	// Only Slack apps use these.
	SlackAPIURL   string
	Approvals     Approvals
	Authenticator *identity.Authenticator
}

// WithTx returns a copy of s whose queries run in tx.
func (s *Service) WithTx(tx db.Store) *Service {
	copied := *s
	copied.Pool = tx
	return &copied
}

func getURLAAD(id ids.UUID) string    { return string(id) + "/channel-url" }
func getSecretAAD(id ids.UUID) string { return string(id) + "/channel-secret" }

// ChannelFields are the readable and writable fields of a channel.
type ChannelFields struct {
	Name    string   `json:"name" validate:"name"`
	Topics  []string `json:"topics" validate:"min=1,unique,dive,oneof=approval attention"`
	Enabled bool     `json:"enabled"`
	// URLSecretID replaces the write-only URL with the latest version of a secret.
	URLSecretID ids.UUID `json:"urlSecretId,omitzero"`
	SlackSettings
}

// isEqual ignores the order of topics.
func (f ChannelFields) isEqual(other ChannelFields) bool {
	return f.Name == other.Name && f.Enabled == other.Enabled && f.URLSecretID == other.URLSecretID && f.SlackSettings == other.SlackSettings &&
		slices.Equal(slices.Sorted(slices.Values(f.Topics)), slices.Sorted(slices.Values(other.Topics)))
}

// Channel is a destination for notifications. Only the host of its URL is exposed, because the path may contain a credential.
type Channel struct {
	ID ids.UUID `json:"id"`
	ChannelFields
	Kind      string    `json:"kind"`
	Host      string    `json:"host"`
	CreatedAt time.Time `json:"createdAt"`

	PendingCount int    `json:"pendingCount"`
	FailedCount  int    `json:"failedCount"`
	LastError    string `json:"problem"`             // of the most recently attempted notification that is pending or failed
	AppError     string `json:"appProblem,omitzero"` // set while a Slack app's bot token or socket does not work

	Secret string `json:"secret,omitzero" db:"-"` // a webhook's signing secret; only CreateChannel and RotateSecret return it
}

// DescribeProblem returns the text of the channel's alert, or "" if it works.
func (c Channel) DescribeProblem() string {
	switch {
	case c.AppError != "":
		return "The Slack app does not work: " + c.AppError
	case c.LastError != "":
		return "Notifications were not sent: " + c.LastError
	}
	return ""
}

const selectChannelsSQL = `
	SELECT id, name, topics, enabled, kind, host, created_at, url_secret_id, slack_channel, bot_token_secret_id, app_token_secret_id, ` + appErrorSQL + ` AS app_error, unsent.*, coalesce((
		SELECT last_error FROM notifications WHERE channel_id = c.id AND status IN ('pending', 'failed') AND last_error <> '' ORDER BY attempted_at DESC NULLS LAST LIMIT 1), '') AS last_error
	FROM notification_channels c, LATERAL (
		SELECT count(*) FILTER (WHERE status = 'pending') AS pending_count, count(*) FILTER (WHERE status = 'failed') AS failed_count
		FROM notifications WHERE channel_id = c.id AND status <> 'sent') unsent
	WHERE company_id = $1`

func findChannel(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Channel, error) {
	return db.QueryOne[Channel](ctx, q, "Channel", selectChannelsSQL+` AND id = $2`, companyID, id)
}

func (s *Service) ListChannels(ctx context.Context, actor access.Actor, _ jsonapi.None) ([]Channel, error) {
	return db.QueryAll[Channel](ctx, s.Pool, selectChannelsSQL+` ORDER BY name`, actor.CompanyID)
}

type NewChannel struct {
	ChannelFields
	Kind string `json:"kind" validate:"oneof=webhook slack slack_app"`
	URL  string `json:"url,omitzero" validate:"omitempty,http_url,max=2000"` // required without URLSecretID, unless Kind is slack_app
	SlackTokens
}

// SetDefaults implements jsonapi.Defaulter.
func (c *NewChannel) SetDefaults() { c.Topics, c.Enabled = []string{"approval", "attention"}, true }

// CreateChannel stores a channel with its URL sealed. For a webhook, the result contains the signing secret.
func (s *Service) CreateChannel(ctx context.Context, actor access.Actor, in NewChannel) (Channel, error) {
	created := Channel{ID: ids.New(), ChannelFields: in.ChannelFields, Kind: in.Kind}
	var key, sealedKey []byte
	var secret string
	if in.Kind == webhookKind {
		key, secret = webhook.NewSecret()
		sealedKey = s.Keys.Seal(getSecretAAD(created.ID), key)
	}
	created, err := audit.ChangeConfig(ctx, s.Pool, actor, "notification_channel.created", func(tx pgx.Tx, entry *audit.Entry) (_ Channel, err error) {
		if err := s.applyKindSettings(ctx, tx, actor, &created, in.URL, in.SlackTokens); err != nil {
			return created, err
		}
		if in.Kind == SlackAppKind {
			created.Host, err = webhook.ParseHost(s.SlackAPIURL)
		} else {
			created.Host, err = s.resolveHost(ctx, tx, actor, in.URL, in.URLSecretID)
		}
		if err != nil {
			return created, err
		}
		err = tx.QueryRow(ctx, `
			INSERT INTO notification_channels (id, company_id, name, kind, topics, enabled, host, sealed_url, sealed_secret, slack_channel, bot_token_secret_id, app_token_secret_id, url_secret_id)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $11, $12, $13, $14) RETURNING created_at, assert_rows_affected((SELECT count(*) FROM notification_channels WHERE company_id = $2) < $10)`,
			created.ID, actor.CompanyID, in.Name, in.Kind, in.Topics, in.Enabled, created.Host, s.Keys.Seal(getURLAAD(created.ID), []byte(in.URL)), sealedKey, maxChannels,
			created.SlackChannel, created.BotTokenSecretID, created.AppTokenSecretID, in.URLSecretID,
		).Scan(&created.CreatedAt, nil)
		if db.IsCASConflict(err) {
			err = apierror.Unprocessable("A company has at most %d notification channels", maxChannels)
		}
		*entry = audit.Entry{ID: created.ID, After: created}
		return created, mapNameConflict(err, in.Name)
	})
	created.Secret = secret
	return created, err
}

func mapNameConflict(err error, name string) error {
	if db.IsConstraintViolation(err, "channel_name_taken") {
		return apierror.Conflict("channel_name_conflict", "A channel named %q already exists", name)
	}
	return err
}

// ChannelChange is the patchable fields of a channel. Changing URL does not rotate a webhook's secret.
type ChannelChange struct {
	ChannelFields
	URL string `json:"url,omitzero" validate:"omitempty,http_url,max=2000"`
	SlackTokens
}

// UpdateChannel applies a patch to a channel. A patch that changes nothing is not audited.
func (s *Service) UpdateChannel(ctx context.Context, actor access.Actor, in jsonapi.Patch[ChannelChange]) (Channel, error) {
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, "notification_channel.updated", func(tx pgx.Tx, entry *audit.Entry) (Channel, error) {
		current, err := findChannel(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return current, err
		}
		change, err := in.Apply(ChannelChange{ChannelFields: current.ChannelFields})
		if err != nil {
			return current, err
		}
		next := current
		next.ChannelFields = change.ChannelFields
		if change.URL == "" && change.SlackTokens == (SlackTokens{}) && next.isEqual(current.ChannelFields) {
			return current, audit.ErrUnchanged
		}
		if err := s.applyKindSettings(ctx, tx, actor, &next, change.URL, change.SlackTokens); err != nil {
			return current, err
		}
		batch := &pgx.Batch{}
		if change.BotToken != "" || next.BotTokenSecretID != current.BotTokenSecretID { // the new token may belong to another workspace
			batch.Queue(`UPDATE notification_channels SET slack_team_id = '', bot_token_error = '' WHERE id = $1`, in.ID)
			batch.Queue(`UPDATE notifications SET due_at = now() WHERE channel_id = $1 AND status = 'pending'`, in.ID) // the reconciler signals the workflow
		}
		var sealedURL []byte
		if change.URL != "" && next.URLSecretID == current.URLSecretID {
			next.URLSecretID = ""
		}
		if change.URL != "" || next.URLSecretID != current.URLSecretID {
			if next.Host, err = s.resolveHost(ctx, tx, actor, change.URL, next.URLSecretID); err != nil {
				return current, err
			}
			sealedURL = s.Keys.Seal(getURLAAD(in.ID), []byte(change.URL))
		}
		*entry = audit.Entry{ID: in.ID, Before: current, After: next}
		batch.Queue(`
			UPDATE notification_channels SET name = $2, topics = $3, enabled = $4, host = $5, sealed_url = coalesce($6, sealed_url),
				slack_channel = $7, bot_token_secret_id = $8, app_token_secret_id = $9, url_secret_id = $10 WHERE id = $1`,
			in.ID, next.Name, next.Topics, next.Enabled, next.Host, sealedURL, next.SlackChannel, next.BotTokenSecretID, next.AppTokenSecretID, next.URLSecretID)
		return next, mapNameConflict(db.SendBatch(ctx, tx, batch), next.Name)
	})
}

// DeleteChannel deletes a channel and all of its notifications, including unsent ones.
func (s *Service) DeleteChannel(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Channel, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "notification_channel.deleted", func(tx pgx.Tx, entry *audit.Entry) (Channel, error) {
		deleted, err := findChannel(ctx, tx, actor.CompanyID, in.ID)
		if err == nil {
			_, err = tx.Exec(ctx, `DELETE FROM notification_channels WHERE id = $1`, in.ID)
		}
		*entry = audit.Entry{ID: in.ID, Before: deleted}
		return deleted, err
	})
}
