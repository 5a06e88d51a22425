package mcp

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"toolgate/api/route"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/retry"
)

const (
	// streamWriteTimeout closes the stream of a client that has stopped reading.
	streamWriteTimeout = 5 * time.Second
	// Clients list again after a notification. A random delay of up to jitterPerStream for each open stream,
	// and at most maxJitter, spreads those requests so that they do not exceed --max-listings.
	jitterPerStream = time.Millisecond
	maxJitter       = 5 * time.Second
	// reloadDelay is the delay before a stream retries after its snapshot failed to load.
	reloadDelay = time.Second

	// eventIDFormat has the digests that the client has been notified of, and a value that makes the ID unique.
	eventIDFormat = "%08x-%08x-%08x-%x"
	// firstPrimingRevision is the oldest revision whose clients accept an event that has an ID and no message.
	firstPrimingRevision = "2025-11-25"
)

var listChangedMethods = [listCount]string{
	toolList:     "notifications/tools/list_changed",
	promptList:   "notifications/prompts/list_changed",
	resourceList: "notifications/resources/list_changed",
}

// streamsHandler serves the streams on which a client is notified that one of its lists or subscribed resources has changed:
// a GET request in the legacy revisions, and subscriptions/listen in the modern one.
type streamsHandler struct {
	snapshots     *snapshot.Cache
	monitor       *discovery.Monitor
	digester      *listDigester
	subscriptions *subscriptionsHandler
}

// streamEncoder returns the server-sent events of one kind of stream.
type streamEncoder interface {
	// encodeOpening returns the first event, and the digests of the lists that the client has. current are the digests now.
	encodeOpening(current listDigests) (event string, known listDigests)
	// encodeChange returns the event that reports a change of list, or "" if the client has not subscribed to it. known includes that change.
	encodeChange(list int, known listDigests) string
	// encodeUpdate returns the event that reports an update of the resource uri.
	encodeUpdate(uri string) string
}

func (h *streamsHandler) registerMethods(methods map[string]method) {
	methods["subscriptions/listen"] = method{serve: h.serveSubscription}
}

// runStream writes events until the client disconnects, its token is no longer accepted, or the process shuts down. It returns that cause.
// r must have been converted to a stream.
func (h *streamsHandler) runStream(r request, encoder streamEncoder, subscriber *invocation.Subscriber) error {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	if expiresAt := getAccessTokenExpiry(r.GetBearerToken()); !expiresAt.IsZero() {
		var stopTimer context.CancelFunc
		ctx, stopTimer = context.WithDeadlineCause(ctx, expiresAt, issuer.ErrExpired)
		defer stopTimer()
	}
	ctx, subscription := h.monitor.Subscribe(ctx, r.Actor)
	current, expiresAt, err := h.digester.getDigests(ctx, r)
	if err != nil {
		return context.Cause(ctx)
	}
	completions, stopCompletions := r.elicitation.watchCompletions(r)
	defer stopCompletions()
	subscriberEvents := subscriber.WatchEvents()
	defer subscriberEvents.Close()
	opening, known := encoder.encodeOpening(current)
	writeStreamEvent(r, opening)

	keepAlive, refresh, renewal := time.NewTicker(keepAliveInterval), time.NewTimer(0), time.NewTimer(0)
	defer renewal.Stop()
	defer keepAlive.Stop()
	defer refresh.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-keepAlive.C:
			writeStreamEvent(r, keepAliveEvent)
			continue
		case event := <-completions:
			r.elicitation.relayCompletion(r, event)
			continue
		case event := <-subscriberEvents.C:
			if subscriptionID, isUpdate := event.(string); isUpdate {
				h.subscriptions.relayUpdate(ctx, r, subscriber, encoder, subscriptionID)
			} else {
				renewal.Reset(0)
			}
			continue
		case <-renewal.C:
			if h.subscriptions.renewSubscriptions(ctx, r, subscriber) {
				renewal.Reset(invocation.SubscriptionRenewalInterval)
			}
			continue
		case r.Actor.ConfigVersion = <-subscription.Versions:
		case <-refresh.C:
		}
		if err = r.loadGateway(ctx, h.snapshots); err == nil {
			current, expiresAt, err = h.digester.getDigests(ctx, r)
		}
		switch {
		case apierror.From(err) != nil:
			return err
		case err != nil:
			refresh.Reset(reloadDelay)
		default:
			refresh.Reset(time.Until(expiresAt))
			known = h.notifyChanges(ctx, r, encoder, known, current)
		}
	}
}

// notifyChanges writes an event for each list whose digest differs between known and current, and returns the digests that have been reported to the client.
func (h *streamsHandler) notifyChanges(ctx context.Context, r request, encoder streamEncoder, known, current listDigests) listDigests {
	if known == current || !retry.Sleep(ctx, rand.N(min(jitterPerStream*time.Duration(h.monitor.CountSubscriptions()+1), maxJitter))) {
		return known
	}
	for list, digest := range current {
		if known[list] != digest {
			known[list] = digest
			writeStreamEvent(r, encoder.encodeChange(list, known))
		}
	}
	return known
}

// writeStreamEvent writes event within streamWriteTimeout. A failed write cancels the request's context.
func writeStreamEvent(r request, event string) {
	connection := http.NewResponseController(r.Gin.Writer)
	_ = connection.SetWriteDeadline(time.Now().Add(streamWriteTimeout)) // fails only on a closed connection
	r.writer.writeEvent(event)
	_ = connection.SetWriteDeadline(time.Time{})
}

// serveStream serves the GET stream of the legacy revisions. A client that has neither a revision nor a session gets 405:
// it has not negotiated streamable HTTP, and would wait for the endpoint event of the older HTTP+SSE transport.
func (h *Handler) serveStream(r *route.Request) error {
	x := h.newExchange(r)
	isNegotiated := r.Gin.GetHeader(mcpproto.VersionHeader) != "" || r.Gin.GetHeader(mcpproto.SessionHeader) != ""
	if !isNegotiated || !x.writer.acceptsEventStream() || x.isModern() || !slices.Contains(mcpproto.ServedRevisions, x.getRevision()) {
		r.Gin.Header("Allow", http.MethodPost)
		return route.ErrMethodNotAllowed
	}
	if err := checkHostAndOrigin(r, h.Gateways.PublicURL); err != nil {
		return err
	}
	if err := h.authenticate(x, r.GetBearerToken()); err != nil {
		return err
	}
	if err := x.ConvertToStream(); err != nil {
		return err
	}
	encoder := legacyStreamEncoder{lastEventID: r.Gin.GetHeader("Last-Event-ID"), sendsPrimingEvent: x.getRevision() >= firstPrimingRevision}
	if err := h.streams.runStream(request{exchange: x}, encoder, h.streams.subscriptions.newSessionSubscriber(x)); !x.writer.isEventStream {
		return err
	}
	return nil
}

// legacyStreamEncoder puts the digests in each event's ID, so that any process can report the changes that a reconnecting client missed.
type legacyStreamEncoder struct {
	lastEventID       string
	sendsPrimingEvent bool
}

func (e legacyStreamEncoder) encodeOpening(current listDigests) (event string, known listDigests) {
	if _, err := fmt.Sscanf(e.lastEventID, eventIDFormat, &known[toolList], &known[promptList], &known[resourceList], new(int64)); err != nil {
		known = current
	}
	if !e.sendsPrimingEvent {
		return keepAliveEvent, known
	}
	return formatEventIDField(known) + "data: \n\n", known
}

func (legacyStreamEncoder) encodeChange(list int, known listDigests) string {
	return formatEventIDField(known) + formatMessageEvent(jsonapi.MustMarshal(mcpproto.Request{JSONRPC: "2.0", Method: listChangedMethods[list]}))
}

func (legacyStreamEncoder) encodeUpdate(uri string) string {
	params := jsonapi.MustMarshal(mcpproto.ResourceParams{URI: uri})
	return formatMessageEvent(jsonapi.MustMarshal(mcpproto.Request{JSONRPC: "2.0", Method: mcpproto.ResourceUpdatedMethod, Params: params}))
}

func formatEventIDField(known listDigests) string {
	return fmt.Sprintf("id: "+eventIDFormat+"\n", known[toolList], known[promptList], known[resourceList], rand.Int64())
}

// serveSubscription serves subscriptions/listen. The response is a result at shutdown, and an error if the token is no longer accepted.
func (h *streamsHandler) serveSubscription(r request) (reply, error) {
	var requested struct {
		Notifications *mcpproto.NotificationFilter `json:"notifications"`
	}
	switch {
	case !r.isModern():
		return reply{}, errMethodNotFound
	case json.Unmarshal(r.message.Params, &requested) != nil || requested.Notifications == nil:
		return reply{}, newInvalidParamsError("params.notifications must be an object that selects notification types")
	case !r.writer.acceptsEventStream():
		return reply{}, newInvalidRequestError("Invalid request: subscriptions/listen requires the header Accept: text/event-stream")
	}
	err := r.ConvertToStream()
	if err != nil {
		return reply{}, err
	}
	encoder := subscriptionEncoder{filter: *requested.Notifications, meta: mcpproto.SubscriptionMeta{SubscriptionID: r.message.ID}}
	subscriber := h.subscriptions.invocations.NewSubscriber(r.Actor, string(ids.New()))
	if len(encoder.filter.ResourceURIs) > 0 {
		defer h.subscriptions.deleteAllSubscriptions(r, subscriber)
		if encoder.filter.ResourceURIs, err = h.subscriptions.addSubscriptions(r, subscriber, encoder.filter.ResourceURIs); err != nil {
			return reply{}, err
		}
	}
	if encoder.filter.ListChangedFilter == (mcpproto.ListChangedFilter{}) && len(encoder.filter.ResourceURIs) == 0 { // no notification can follow
		acknowledgment, _ := encoder.encodeOpening(listDigests{})
		writeStreamEvent(r, acknowledgment)
	} else if err := h.runStream(r, encoder, subscriber); !r.writer.isEventStream || r.Context().Err() == nil && !errors.Is(err, discovery.ErrShutdown) {
		return reply{}, err
	}
	return r.newResultReply(jsonapi.MustMarshal(mcpproto.SubscriptionMessage{ResultType: "complete", Meta: encoder.meta})), nil
}

type subscriptionEncoder struct {
	filter mcpproto.NotificationFilter
	meta   mcpproto.SubscriptionMeta
}

func (e subscriptionEncoder) encodeOpening(current listDigests) (event string, known listDigests) {
	return e.encodeNotification(mcpproto.AcknowledgedMethod, mcpproto.SubscriptionMessage{Notifications: &e.filter}), current
}

func (e subscriptionEncoder) encodeChange(list int, _ listDigests) string {
	if isSubscribed := [listCount]bool{toolList: e.filter.Tools, promptList: e.filter.Prompts, resourceList: e.filter.Resources}; !isSubscribed[list] {
		return ""
	}
	return e.encodeNotification(listChangedMethods[list], mcpproto.SubscriptionMessage{})
}

func (e subscriptionEncoder) encodeUpdate(uri string) string {
	return e.encodeNotification(mcpproto.ResourceUpdatedMethod, mcpproto.SubscriptionMessage{URI: uri})
}

func (e subscriptionEncoder) encodeNotification(method string, params mcpproto.SubscriptionMessage) string {
	params.Meta = e.meta
	return formatMessageEvent(jsonapi.MustMarshal(mcpproto.Request{JSONRPC: "2.0", Method: method, Params: jsonapi.MustMarshal(params)}))
}
