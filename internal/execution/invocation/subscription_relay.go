package invocation

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/retry"
	"toolgate/internal/policy"
)

const (
	// maxRelays bounds the upstream subscriptions of one process.
	maxRelays  = 10_000
	relayLease = SubscriptionRenewalInterval * 3 / 2
	// minUpdateInterval merges a burst of updates of one resource.
	minUpdateInterval = 100 * time.Millisecond
	// minStableRelayDuration is the duration after which a relay that ends is replaced immediately, instead of at the next renewal.
	minStableRelayDuration = 30 * time.Second
	relayQueryTimeout      = 5 * time.Second
)

func parseSubscribeArguments(arguments jsontext.Value) (parsed subscribeArguments) {
	_ = json.Unmarshal(arguments, &parsed) // encoded by Subscriber.EncodeArguments
	return parsed
}

// decideSubscription allows a subscription if a read of its URI would be allowed without an approval. It consumes no limit.
func decideSubscription(engine *policy.Engine, call policy.Call) policy.Decision {
	call.Arguments = jsonapi.MustMarshal(subscribeArguments{URI: parseSubscribeArguments(call.Arguments).URI})
	switch read := engine.Decide(call, time.Now()); read.Effect {
	case policy.Allow:
		return engine.DecideListing(call.Tool, call.Caller, time.Now())
	case policy.Deny:
		return read
	default:
		return snapshot.NewDenial(read, "deny_subscription_requires_approval", "Each read of this resource requires approval, so it cannot be subscribed to.")
	}
}

// subscriptionRelay publishes the updates of one upstream subscription to its subscriber, while the invocation that created it is still authorized.
type subscriptionRelay struct {
	*Executor
	connectors.Subscription
	call             *call // a copy for authorizeCall
	id, subscriberID string
	updates          chan struct{}
	rowChanges       *pubsub.Watcher
}

// startRelay sends the resources/subscribe invocation c, and starts its relay if the upstream accepts it.
func (e *Executor) startRelay(ctx context.Context, c *call, auth authorizationResult, upstream connectors.Upstream, request connectors.Call) (jsontext.Value, error) {
	arguments := parseSubscribeArguments(c.arguments)
	r := &subscriptionRelay{Executor: e, id: arguments.SubscriptionID, call: &call{Invocation: c.Invocation, arguments: c.arguments}, updates: make(chan struct{}, 1)}
	r.call.TargetFingerprint = auth.targetFingerprint
	relayCtx, cancel := context.WithCancel(context.Background())
	r.Subscription = connectors.Subscription{URI: arguments.URI, Context: relayCtx, End: cancel, OnUpdate: r.signalUpdate}
	r.rowChanges = e.hub.Watch(getRelayKey(r.id))
	stopRelay := func() {
		cancel()
		r.rowChanges.Close()
		e.relayCount.Add(-1)
	}
	if e.relayCount.Add(1) > maxRelays {
		stopRelay()
		return nil, &connectors.Failure{Effect: connectors.EffectNone, Code: ErrTooManySubscriptions.Code, Retryable: true,
			Message: fmt.Sprintf("This worker already relays %d resource subscriptions", maxRelays)}
	}
	request.Subscription = &r.Subscription
	result, err := upstream.Call(ctx, request)
	if err == nil {
		err = r.acquireLease(ctx)
	}
	if err != nil {
		stopRelay()
		return nil, err
	}
	go func() {
		defer stopRelay()
		r.relayUpdates()
	}()
	return result, nil
}

func (r *subscriptionRelay) signalUpdate() {
	select {
	case r.updates <- struct{}{}:
	default:
	}
}

// acquireLease assigns the subscription to r, which ends its previous relay.
func (r *subscriptionRelay) acquireLease(ctx context.Context) error {
	err := r.pool.QueryRow(ctx, `
		UPDATE resource_subscriptions SET invocation_id = $3, relayed_until = now() + $4::interval WHERE id = $1 AND token_id = $2 RETURNING subscriber_id`,
		r.id, r.call.TokenID, r.call.ID, relayLease).Scan(&r.subscriberID)
	if err != nil {
		r.log.Debug("resource subscription not assigned to its relay", "invocation", r.call.ID, "error", err)
		return &connectors.Failure{Effect: connectors.EffectNone, Code: "subscription_not_stored", Retryable: true,
			Message: "The subscription was deleted in the meantime, or could not be updated"}
	}
	r.hub.Publish(getRelayKey(r.id), nil)
	return nil
}

// relayUpdates runs until the subscription or the upstream's session ends, the caller loses access, or the process shuts down.
func (r *subscriptionRelay) relayUpdates() {
	defer r.releaseLease(time.Now())
	defer r.End()
	renewal := time.NewTicker(SubscriptionRenewalInterval)
	defer renewal.Stop()
	for {
		isUpdated := false
		select {
		case <-r.Context.Done():
			return
		case <-r.hub.Done():
			return
		case <-r.rowChanges.C:
		case <-renewal.C:
			r.extendLease(relayLease)
		case <-r.updates:
			isUpdated = true
		}
		switch isAuthorized, err := r.checkAuthorization(); {
		case err != nil && isUpdated:
			r.signalUpdate()
			retry.Sleep(r.Context, time.Second)
		case err != nil:
		case !isAuthorized:
			return
		case isUpdated:
			r.hub.PublishLocal(getSubscriberKey(r.subscriberID), r.id)
			r.hub.PublishRemote(getSubscriberKey(r.subscriberID), r.id)
			retry.Sleep(r.Context, minUpdateInterval)
		}
	}
}

// checkAuthorization reports whether the subscription is still assigned to r, and the current configuration would allow its invocation.
func (r *subscriptionRelay) checkAuthorization() (bool, error) {
	ctx, cancel := context.WithTimeout(context.Background(), relayQueryTimeout)
	defer cancel()
	c := r.call
	versions, err := db.QueryValues[int64](ctx, r.pool, `
		SELECT config_version FROM companies, resource_subscriptions s
		WHERE companies.id = $3 AND s.id = $1 AND s.invocation_id = $2 AND s.expires_at > now() AND NOT is_caller_revoked($3, s.token_id, $4, $5, $6, $7)`,
		r.id, c.ID, c.CompanyID, c.RootID, c.AgentID, c.UserID, c.GatewayID)
	if err != nil || len(versions) == 0 {
		return false, err
	}
	c.configVersion = versions[0]
	auth, err := r.authorizer.authorizeCall(ctx, c)
	return auth.Effect == policy.Allow && auth.targetFingerprint == c.TargetFingerprint, err
}

// extendLease sets the end of r's lease. After an error the lease expires, and the subscriber's stream then replaces r.
func (r *subscriptionRelay) extendLease(duration time.Duration) (isAssigned bool) {
	ctx, cancel := context.WithTimeout(context.Background(), relayQueryTimeout)
	defer cancel()
	tag, err := r.pool.Exec(ctx, `UPDATE resource_subscriptions SET relayed_until = now() + $3::interval WHERE id = $1 AND invocation_id = $2`, r.id, r.call.ID, duration)
	return err == nil && tag.RowsAffected() > 0
}

func (r *subscriptionRelay) releaseLease(startedAt time.Time) {
	if r.extendLease(0) && (r.IsShuttingDown() || time.Since(startedAt) >= minStableRelayDuration) {
		r.hub.Publish(getSubscriberKey(r.subscriberID), nil)
	}
}
