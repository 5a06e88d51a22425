package delivery

import (
	"context"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/retry"
	"toolgate/internal/platform/webhook"
)

func getURLAAD(agentID ids.UUID) string    { return string(agentID) + "/webhook-url" }
func getSecretAAD(agentID ids.UUID) string { return string(agentID) + "/webhook-secret" }

// NewWebhook is the input of SetWebhook. Its ID is the agent's.
type NewWebhook struct {
	jsonapi.ByID
	URL string `json:"url" validate:"required,http_url,max=2000"`
}

// Webhook is the result of SetWebhook. No other response contains Secret, the Standard Webhooks signing secret.
type Webhook struct {
	URL    string `json:"url"`
	Secret string `json:"secret"`
}

// webhookAuditDetails contains only the host of a webhook's URL, because any other part may be a secret.
type webhookAuditDetails struct {
	Host string `json:"host"`
}

// SetWebhook sets or replaces an agent's webhook, with a new secret. Requests are also signed with the previous secret for webhook.RotationOverlap.
func (s *Service) SetWebhook(ctx context.Context, actor access.Actor, in NewWebhook) (Webhook, error) {
	host, err := webhook.ParseHost(in.URL)
	if err != nil {
		return Webhook{}, err
	}
	key, secret := webhook.NewSecret()
	return audit.ChangeState(ctx, s.Pool, actor, "agent_webhook.set", func(tx pgx.Tx, entry *audit.Entry) (Webhook, error) {
		if _, err := identity.FindAgent(ctx, tx, actor.CompanyID, in.ID); err != nil {
			return Webhook{}, err
		}
		*entry = audit.Entry{ID: in.ID, AgentID: in.ID, After: webhookAuditDetails{host}}
		_, err := tx.Exec(ctx, `
			INSERT INTO agent_webhooks (agent_id, company_id, sealed_url, sealed_secret) VALUES ($1, $2, $3, $4)
			ON CONFLICT (agent_id) DO UPDATE SET sealed_url = $3, sealed_secret = $4,
				sealed_previous_secret = agent_webhooks.sealed_secret, previous_secret_expires_at = now() + $5`,
			in.ID, actor.CompanyID, s.Keys.Seal(getURLAAD(in.ID), []byte(in.URL)), s.Keys.Seal(getSecretAAD(in.ID), key), webhook.RotationOverlap)
		return Webhook{URL: in.URL, Secret: secret}, err
	})
}

// RemovedWebhook is the result of RemoveWebhook.
type RemovedWebhook struct {
	AgentID ids.UUID `json:"agentId"`
}

// RemoveWebhook deletes an agent's webhook. Its deliveries remain in its inbox.
func (s *Service) RemoveWebhook(ctx context.Context, actor access.Actor, in jsonapi.ByID) (RemovedWebhook, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "agent_webhook.removed", func(tx pgx.Tx, entry *audit.Entry) (RemovedWebhook, error) {
		*entry = audit.Entry{ID: in.ID, AgentID: in.ID}
		return db.QueryOne[RemovedWebhook](ctx, tx, "Webhook", `DELETE FROM agent_webhooks WHERE company_id = $1 AND agent_id = $2 RETURNING agent_id`, actor.CompanyID, in.ID)
	})
}

type pushRow struct {
	deliveryRow
	CompanyID, AgentID ids.UUID
	PushAttempts       int
	DueIn              time.Duration
	Size               int64
	SealedURL          []byte
	SealedSecrets      [][]byte   // the current secret is first
	AgentKeyIDs        []ids.UUID // the webhook's handler may make its next call with any of these keys
}

// Push sends a delivery to its agent's webhook, if an attempt is due. It returns the delay until the next attempt, or 0 if there is none.
// After a permanent error it schedules no attempt, and the delivery remains in the agent's inbox.
func (s *Service) Push(ctx context.Context, id string) (retryIn time.Duration, err error) {
	err = retry.Run(ctx, s.Log.With("delivery", id), "delivery", nil, func() (err error) {
		retryIn, err = s.pushIfDue(ctx, id)
		return err
	})
	if retry.IsPermanent(err) {
		return 0, retry.Classify(ctx, s.abandonPush(ctx, id))
	}
	return retryIn, err
}

func (s *Service) abandonPush(ctx context.Context, id string) error {
	return db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		p, err := db.QueryOne[pushRow](ctx, tx, "Delivery", `UPDATE deliveries SET push_due_at = NULL WHERE id = $1 RETURNING company_id, agent_id, push_attempts`, id)
		if err != nil {
			return err
		}
		_, err = audit.RecordEvent(ctx, tx, access.NewSystemActor(p.CompanyID), audit.Event{
			Action: "delivery.push_abandoned", EntityType: "delivery", EntityID: id, AgentID: p.AgentID,
			Details: webhook.Attempt{TransportError: webhook.InternalErrorMessage, Attempts: p.PushAttempts},
		})
		return err
	})
}

func (s *Service) pushIfDue(ctx context.Context, id string) (retryIn time.Duration, err error) {
	p, err := db.QueryOne[pushRow](ctx, s.Pool, "Delivery", `
		SELECT `+deliveryColumns+`, d.company_id, d.agent_id, push_attempts, push_due_at - now() AS due_in, sealed_url,
			`+webhook.SelectSecretsSQL+`, `+payloadSizeSQL+` AS size,
			ARRAY(SELECT t.id FROM tokens t WHERE t.kind = 'agent' AND t.agent_id = d.agent_id AND t.revoked_at IS NULL) AS agent_key_ids
		FROM deliveries d JOIN agent_webhooks USING (agent_id)
		WHERE id = $1 AND push_due_at IS NOT NULL AND (SELECT status <> 'terminated' FROM agents WHERE id = d.agent_id)`, id)
	if apierror.IsNotFound(err) { // already acknowledged, the webhook was removed, or the agent was terminated
		_, err = s.Pool.Exec(ctx, `UPDATE deliveries SET push_due_at = NULL WHERE id = $1 AND push_due_at IS NOT NULL`, id)
		return 0, err
	} else if err != nil || p.DueIn > 0 {
		return p.DueIn, err
	}
	if p.Size > limits.SmallPayloadBytes {
		release, err := s.pushBytes.Acquire(p.AgentID, p.Size, s.Limits.GetByteBound("deliveries being pushed"))
		if apiErr := apierror.From(err); apiErr != nil {
			return apiErr.RetryAfter, nil // does not count as an attempt
		}
		defer release()
	}
	post, err := s.buildPost(ctx, p)
	if err != nil {
		return 0, err
	}
	result, err := post.Send(ctx, s.Egress)
	if err != nil {
		return 0, err
	}
	if result.IsAccepted() {
		_, err := s.Ack(ctx, access.Actor{CompanyID: p.CompanyID, AgentID: p.AgentID}, Ref{ID: id})
		return 0, err
	}
	return s.recordFailure(ctx, p, result)
}

// buildPost also gives the data-flow labels of a result to the holder that made the call, and to each of p.AgentKeyIDs.
func (s *Service) buildPost(ctx context.Context, p pushRow) (webhook.Post, error) {
	inbox, err := s.buildInbox(ctx, p.CompanyID, []deliveryRow{p.deliveryRow})
	if err != nil {
		return webhook.Post{}, err
	}
	for _, outcome := range inbox.Outcomes {
		if err := s.Invocations.RecordReceipts(ctx, append(p.AgentKeyIDs, outcome.GetHolderID()), outcome.Invocation); err != nil {
			return webhook.Post{}, err
		}
	}
	url, err := s.Keys.Unseal(getURLAAD(p.AgentID), p.SealedURL)
	if err != nil {
		return webhook.Post{}, err
	}
	signingKeys, err := webhook.UnsealKeys(s.Keys, getSecretAAD(p.AgentID), p.SealedSecrets)
	return webhook.Post{ID: p.ID, URL: string(url), Keys: signingKeys, Body: jsonapi.MustMarshal(inbox.Deliveries[0]), PreviousAttempts: p.PushAttempts}, err
}

// recordFailure schedules the next attempt. It audits only the first and the last failure.
func (s *Service) recordFailure(ctx context.Context, p pushRow, result webhook.Attempt) (retryIn time.Duration, err error) {
	retryIn = result.GetRetryDelay(p.CreatedAt)
	batch := &pgx.Batch{}
	action := "delivery.push_failed"
	switch {
	case result.Status == http.StatusGone:
		action = "agent_webhook.gone"
		batch.Queue(`DELETE FROM agent_webhooks WHERE agent_id = $1 AND sealed_secret = $2`, p.AgentID, p.SealedSecrets[0])
	case retryIn == 0:
		action = "delivery.push_abandoned"
	}
	batch.Queue(`
		UPDATE deliveries SET push_attempts = $2, push_due_at = now() + nullif($3, interval '0')
		WHERE id = $1 AND push_due_at IS NOT NULL`, p.ID, result.Attempts, retryIn)
	if result.Attempts == 1 || retryIn == 0 {
		audit.QueueEvent(batch, access.NewSystemActor(p.CompanyID), audit.Event{
			Action: action, EntityType: "delivery", EntityID: p.ID, AgentID: p.AgentID, Details: result,
		})
	}
	return retryIn, db.SendBatch(ctx, s.Pool, batch)
}

// ListOverdue returns the IDs of deliveries whose next push was due more than 5 s ago.
func (s *Service) ListOverdue(ctx context.Context, limit int) ([]string, error) {
	return db.QueryValues[string](ctx, s.Pool, `
		SELECT id FROM deliveries WHERE push_due_at < now() - interval '5 seconds' ORDER BY random() LIMIT $1`, limit)
}
