package mcp

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/policy"
)

// subscriptionsHandler serves resource subscriptions. The updates are written by the stream of the subscriber (streams.go).
type subscriptionsHandler struct {
	entries     *entriesHandler
	invocations *invocation.Submitter
	log         *slog.Logger
}

func (h *subscriptionsHandler) registerMethods(methods map[string]method) {
	methods[mcpproto.MethodSubscribe] = method{serve: h.serveSubscribe}
	methods[mcpproto.MethodUnsubscribe] = method{serve: h.serveUnsubscribe}
}

func (h *subscriptionsHandler) newSessionSubscriber(x *exchange) *invocation.Subscriber {
	return h.invocations.NewSubscriber(x.Actor, x.Gin.GetHeader(mcpproto.SessionHeader))
}

func (h *subscriptionsHandler) serveSubscribe(r request) (reply, error) {
	inv, err := h.addSubscription(r, h.newSessionSubscriber(r.exchange), r.params.URI)
	switch {
	case err != nil:
		return newResourceErrorReply(r, err)
	case inv.Status == invocation.Succeeded:
		return r.newResultReply([]byte("{}")), nil
	case inv.Error == nil:
		return reply{}, apierror.New(apierror.KindInBand, "subscription_timeout", "The upstream did not accept the subscription within %s", listingTimeout)
	}
	return newEntryErrorReply(r, inv, nil), nil
}

func (h *subscriptionsHandler) serveUnsubscribe(r request) (reply, error) {
	if r.params.URI == "" {
		return reply{}, newInvalidParamsError("params.uri is required")
	}
	return r.newResultReply([]byte("{}")), h.newSessionSubscriber(r.exchange).DeleteSubscription(r.Context(), r.params.URI)
}

// addSubscription stores a subscription to uri, and returns its invocation. The subscription remains only if that has succeeded.
func (h *subscriptionsHandler) addSubscription(r request, subscriber *invocation.Subscriber, uri string) (*invocation.Invocation, error) {
	if err := r.requireAction(gateway.CallAction); err != nil {
		return nil, err
	}
	entry, upstreamURI, err := resolveResource(r.exchange, uri)
	if err != nil {
		return nil, err
	}
	if err := subscriber.SaveSubscription(r.Context(), uri); err != nil {
		return nil, err
	}
	r.message.Method = mcpproto.MethodSubscribe
	inv, err := h.entries.submitListing(r, entry, subscriber.EncodeArguments(uri, upstreamURI))
	if err != nil || inv.Status != invocation.Succeeded {
		ctx, cancel := r.newDetachedContext()
		defer cancel()
		err = errors.Join(err, subscriber.DeleteSubscription(ctx, uri))
	}
	return inv, err
}

// addSubscriptions returns those of uris that were subscribed to within listingTimeout. It omits one that is unknown, denied or unsupported.
func (h *subscriptionsHandler) addSubscriptions(r request, subscriber *invocation.Subscriber, uris []string) (acceptedURIs []string, _ error) {
	if len(uris) > invocation.MaxSubscriptionsPerToken {
		return nil, invocation.ErrTooManySubscriptions
	}
	deadline := time.Now().Add(listingTimeout)
	for _, uri := range uris {
		if slices.Contains(acceptedURIs, uri) || time.Now().After(deadline) {
			continue
		}
		inv, err := h.addSubscription(r, subscriber, uri)
		switch apiErr := apierror.From(err); {
		case errors.Is(err, invocation.ErrTooManySubscriptions), err != nil && (apiErr == nil || apiErr.RetryAfter > 0):
			return nil, err
		case err == nil && inv.Status == invocation.Succeeded:
			acceptedURIs = append(acceptedURIs, uri)
		}
	}
	return acceptedURIs, nil
}

func (h *subscriptionsHandler) deleteAllSubscriptions(r request, subscriber *invocation.Subscriber) {
	ctx, cancel := r.newDetachedContext()
	defer cancel()
	if err := subscriber.DeleteAllSubscriptions(ctx); err != nil {
		h.log.Debug("resource subscriptions not deleted; they will expire", "error", err)
	}
}

// renewSubscriptions extends the subscriptions of a stream, and subscribes again where an upstream session or a relay has ended.
// It skips a resource that the caller may not read at present, and stops at the first failure. It returns false if there are no subscriptions.
func (h *subscriptionsHandler) renewSubscriptions(ctx context.Context, r request, subscriber *invocation.Subscriber) (needsRenewal bool) {
	count, unrelayedURIs, renewErr := subscriber.RenewSubscriptions(ctx)
	r.message.Method = mcpproto.MethodSubscribe
	for _, uri := range unrelayedURIs {
		entry, upstreamURI, err := resolveResource(r.exchange, uri)
		if err != nil || previewEffect(r.exchange, entry, encodeReadArguments(upstreamURI)) != policy.Allow {
			continue
		}
		if inv, err := h.entries.submitListing(r, entry, subscriber.EncodeArguments(uri, upstreamURI)); err != nil || inv.Status != invocation.Succeeded || ctx.Err() != nil {
			break
		}
	}
	return count > 0 || renewErr != nil
}

// relayUpdate writes the update of a subscription to the stream r, unless the client has unsubscribed.
func (h *subscriptionsHandler) relayUpdate(ctx context.Context, r request, subscriber *invocation.Subscriber, encoder streamEncoder, subscriptionID string) {
	if uri, err := subscriber.LoadURI(ctx, subscriptionID); err != nil && ctx.Err() == nil {
		h.log.Warn("resource update not relayed", "error", err)
	} else if uri != "" {
		writeStreamEvent(r, encoder.encodeUpdate(uri))
	}
}
