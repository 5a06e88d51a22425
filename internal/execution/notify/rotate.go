package notify

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/webhook"
)

// RotateSecret replaces a webhook channel's signing secret, and returns the new one.
// Requests are also signed with the previous secret for webhook.RotationOverlap.
func (s *Service) RotateSecret(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Channel, error) {
	key, secret := webhook.NewSecret()
	channel, err := audit.ChangeState(ctx, s.Pool, actor, "notification_channel.secret_rotated", func(tx pgx.Tx, entry *audit.Entry) (Channel, error) {
		channel, err := findChannel(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return channel, err
		}
		if channel.Kind != webhookKind {
			return channel, apierror.Unprocessable("A Slack channel has no signing secret")
		}
		entry.ID = in.ID
		_, err = tx.Exec(ctx, `
			UPDATE notification_channels SET sealed_secret = $2, sealed_previous_secret = sealed_secret, previous_secret_expires_at = now() + $3
			WHERE id = $1`, in.ID, s.Keys.Seal(getSecretAAD(channel.ID), key), webhook.RotationOverlap)
		return channel, err
	})
	channel.Secret = secret
	return channel, err
}
