package invocation

import (
	"context"
	"encoding/json/jsontext"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/pubsub"
)

// A resource subscription is a row of resource_subscriptions. The client's stream renews it through a Subscriber.
// A resources/subscribe invocation subscribes at the upstream, and its process then relays the updates (subscription_relay.go).

const (
	// MaxSubscriptionsPerToken bounds the resource subscriptions of one gateway token, across replicas.
	MaxSubscriptionsPerToken = 256
	// SubscriptionRenewalInterval is the interval at which a stream renews its subscriptions, and a relay its lease.
	SubscriptionRenewalInterval = time.Minute
	// subscriptionLifetime is how long a subscription lasts without a stream.
	subscriptionLifetime = 5 * time.Minute
	// subscriptionIDLength is short, because each update is a NOTIFY with a subscriber's and a subscription's ID.
	subscriptionIDLength = 24
)

// ErrTooManySubscriptions is returned for a token that has MaxSubscriptionsPerToken subscriptions.
var ErrTooManySubscriptions = apierror.New(apierror.KindInBand, "subscription_limit_reached",
	"A token can have at most %d resource subscriptions. Unsubscribe from a resource first", MaxSubscriptionsPerToken)

// getSubscriberKey returns the pubsub key that receives the ID of an updated subscription, or nil if the subscriptions must be renewed.
func getSubscriberKey(subscriberID string) string { return "subscriber/" + subscriberID }

// getRelayKey returns the pubsub key that notifies a subscription's relay after its row was deleted or assigned to another relay.
func getRelayKey(subscriptionID string) string { return "relay/" + subscriptionID }

func getSubscriptionAAD(subscriptionID string) string { return subscriptionID + "/subscription-uri" }

// Subscriber manages the resource subscriptions of one MCP session, or of one subscriptions/listen request.
type Subscriber struct {
	*resources
	tokenID ids.UUID
	id      string
}

// NewSubscriber returns the Subscriber of actor's session. It does no I/O.
func (s *Submitter) NewSubscriber(actor access.Actor, sessionID string) *Subscriber {
	id := s.keys.HashStrings("subscriber", string(actor.TokenID), sessionID)[:subscriptionIDLength]
	return &Subscriber{resources: s.resources, tokenID: actor.TokenID, id: id}
}

func (s *Subscriber) getSubscriptionID(uri string) string {
	return s.keys.HashStrings("subscription", s.id, uri)[:subscriptionIDLength]
}

// subscribeArguments are the arguments of a resources/subscribe invocation.
type subscribeArguments struct {
	URI            string `json:"uri"`
	SubscriptionID string `json:"subscriptionId,omitzero"`
}

// EncodeArguments returns the arguments of the resources/subscribe invocation for the stored subscription to uri.
func (s *Subscriber) EncodeArguments(uri, upstreamURI string) jsontext.Value {
	return jsonapi.MustMarshal(subscribeArguments{URI: upstreamURI, SubscriptionID: s.getSubscriptionID(uri)})
}

// SaveSubscription stores or renews the subscription to the client's uri.
func (s *Subscriber) SaveSubscription(ctx context.Context, uri string) error {
	id, isSaved, batch := s.getSubscriptionID(uri), false, &pgx.Batch{}
	batch.Queue(`SELECT pg_advisory_xact_lock(hashtextextended($1, 0))`, "subscriptions/"+string(s.tokenID))
	batch.Queue(`DELETE FROM resource_subscriptions WHERE token_id = $1 AND expires_at <= now()`, s.tokenID)
	batch.Queue(`
		WITH saved AS (
			INSERT INTO resource_subscriptions (id, token_id, subscriber_id, sealed_uri, expires_at, relayed_until)
			SELECT $1::text, $2::uuid, $3::text, $4::bytea, now() + $5::interval, now() + $6::interval
			WHERE (SELECT count(*) FROM resource_subscriptions WHERE token_id = $2 AND id <> $1) < $7
			ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at RETURNING id
		) SELECT EXISTS (SELECT FROM saved)`,
		id, s.tokenID, s.id, s.keys.Seal(getSubscriptionAAD(id), []byte(uri)), subscriptionLifetime, relayLease, MaxSubscriptionsPerToken,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&isSaved) })
	if err := db.SendBatch(ctx, s.pool, batch); err != nil {
		return err
	} else if !isSaved {
		return ErrTooManySubscriptions
	}
	s.hub.Publish(getSubscriberKey(s.id), nil)
	return nil
}

// DeleteSubscription ends the subscription to the client's uri, if there is one.
func (s *Subscriber) DeleteSubscription(ctx context.Context, uri string) error {
	return s.deleteRows(ctx, `DELETE FROM resource_subscriptions WHERE id = $1 RETURNING id`, s.getSubscriptionID(uri))
}

// DeleteAllSubscriptions ends every subscription of s.
func (s *Subscriber) DeleteAllSubscriptions(ctx context.Context) error {
	return s.deleteRows(ctx, `DELETE FROM resource_subscriptions WHERE token_id = $1 AND subscriber_id = $2 RETURNING id`, s.tokenID, s.id)
}

func (s *Subscriber) deleteRows(ctx context.Context, sql string, args ...any) error {
	deletedIDs, err := db.QueryValues[string](ctx, s.pool, sql, args...)
	for _, id := range deletedIDs {
		s.hub.Publish(getRelayKey(id), nil)
	}
	return err
}

// RenewSubscriptions extends the subscriptions of s. It returns their count, and the URIs of those that have no relay, in random order.
func (s *Subscriber) RenewSubscriptions(ctx context.Context) (count int, unrelayedURIs []string, _ error) {
	rows, err := db.QueryAll[struct {
		ID        string
		SealedURI []byte // nil if the subscription has a relay
	}](ctx, s.pool, `
		WITH renewed AS (
			UPDATE resource_subscriptions SET expires_at = now() + $3::interval WHERE token_id = $1 AND subscriber_id = $2 AND expires_at > now()
			RETURNING id, CASE WHEN relayed_until <= now() THEN sealed_uri END AS sealed_uri
		) SELECT id, sealed_uri FROM renewed ORDER BY random()`, s.tokenID, s.id, subscriptionLifetime)
	for _, row := range rows {
		if row.SealedURI == nil {
			continue
		}
		uri, err := s.keys.Unseal(getSubscriptionAAD(row.ID), row.SealedURI)
		if err != nil {
			return 0, nil, err
		}
		unrelayedURIs = append(unrelayedURIs, string(uri))
	}
	return len(rows), unrelayedURIs, err
}

// WatchEvents returns a watcher that receives the ID of each updated subscription, and nil when RenewSubscriptions must be called.
func (s *Subscriber) WatchEvents() *pubsub.Watcher {
	return s.hub.WatchBuffered(MaxSubscriptionsPerToken, getSubscriberKey(s.id))
}

// LoadURI returns the client's URI of a subscription, or "" if it has ended.
func (s *Subscriber) LoadURI(ctx context.Context, subscriptionID string) (string, error) {
	sealed, err := db.QueryValue[[]byte](ctx, s.pool, `SELECT (SELECT sealed_uri FROM resource_subscriptions WHERE id = $1 AND subscriber_id = $2)`, subscriptionID, s.id)
	if err != nil || sealed == nil {
		return "", err
	}
	uri, err := s.keys.Unseal(getSubscriptionAAD(subscriptionID), sealed)
	return string(uri), err
}
