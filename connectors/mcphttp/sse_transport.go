package mcphttp

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"toolgate/connectors"
	"toolgate/connectors/httpcall"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

const (
	// endpointTimeout bounds the wait for the endpoint event, which a stream of another protocol never sends.
	endpointTimeout = 10 * time.Second
	// maxServerRequests bounds the server's requests that one stream handles concurrently. Further ones get no response.
	maxServerRequests = 64
)

var errNotSSEServer = errors.New("the upstream does not use the HTTP+SSE transport")

// sseStream is a session of the HTTP+SSE transport of revision 2024-11-05. One GET response carries all of the server's messages,
// and the client posts its own to the URL in the stream's endpoint event. The session ends with the stream.
type sseStream struct {
	close     context.CancelFunc
	closed    chan struct{}
	readError error // set before closed is closed

	mu      sync.Mutex
	pending map[int64]*pendingRequest // by request ID
}

type pendingRequest struct {
	ctx      context.Context
	exchange *exchange
	response chan mcpwire.Message // has a capacity of 1
}

// openSSEStream opens the stream of x.session, and sets the session's URL to its endpoint. The stream outlives ctx.
func (x *exchange) openSSEStream(ctx context.Context) error {
	streamCtx, closeStream := context.WithCancel(context.Background())
	defer context.AfterFunc(ctx, closeStream)()
	events, body, err := x.readEndpoint(streamCtx, closeStream)
	if err != nil {
		closeStream()
		return err
	}
	stream := &sseStream{close: closeStream, closed: make(chan struct{}), pending: map[int64]*pendingRequest{}}
	if x.session.stream = stream; x.session.cookies == nil {
		x.session.cookies = &cookieJar{}
	}
	idleExchange := x.newExchange(x.session, x.credential)
	go func() {
		defer idleExchange.session.inputs.subscriptions.EndAll()
		defer close(stream.closed)
		defer func() { _ = body.Close() }()
		defer closeStream()
		stream.readError = stream.readMessages(streamCtx, events, idleExchange)
	}()
	return nil
}

// readEndpoint sends the GET request, and reads its response up to the endpoint event.
func (x *exchange) readEndpoint(ctx context.Context, cancel func()) (_ *eventReader, _ io.Closer, err error) {
	resp, err := x.sendHTTP(ctx, http.MethodGet, nil, acceptEventStream)
	if err != nil {
		return nil, nil, errNotSSEServer
	}
	defer func() {
		if err != nil {
			_ = resp.Body.Close()
		}
	}()
	if resp.StatusCode == http.StatusUnauthorized {
		return nil, nil, x.readErrorResponse(resp, 0)
	} else if resp.StatusCode != http.StatusOK || !egress.IsEventStream(resp) {
		return nil, nil, errNotSSEServer
	}
	defer time.AfterFunc(endpointTimeout, cancel).Stop()
	events := &eventReader{maxEventBytes: x.limits.ResultBytes, stopsAtEndpoint: true}
	events.reset(resp.Body)
	var data []byte
	for err == nil {
		data, err = events.readEvent()
	}
	if events.stopsAtEndpoint = false; !errors.Is(err, errEndpointEvent) {
		return nil, nil, errNotSSEServer
	}
	endpoint, err := resp.Request.URL.Parse(strings.TrimSpace(string(data)))
	if err != nil {
		return nil, nil, mcpwire.NewInvalidResponseFailure("has an endpoint event that is not a URL")
	}
	if !x.adoptURL(resp.Request.URL, endpoint) {
		return nil, nil, &connectors.Failure{Effect: connectors.EffectNone, Code: "mcp_endpoint_rejected",
			Message: "The upstream's endpoint event names " + egress.FormatLocation(endpoint) + ", which is not a plain URL on the connection's origin"}
	}
	return events, resp.Body, nil
}

// readMessages dispatches the stream's messages until it ends. idleExchange handles those that belong to no pending request.
func (s *sseStream) readMessages(ctx context.Context, events *eventReader, idleExchange *exchange) error {
	var serverRequests errgroup.Group
	serverRequests.SetLimit(maxServerRequests)
	for {
		data, err := events.readEvent()
		if err != nil {
			return err
		}
		messages, err := mcpwire.ParseMessages(data)
		if err != nil && data[0] == '{' { // it may be the response to any pending request
			return err
		}
		for _, m := range messages {
			id, pending := s.findPending(m)
			if pending == nil {
				pending = &pendingRequest{ctx: ctx, exchange: idleExchange}
			}
			switch {
			case m.Method == "":
				select {
				case pending.response <- m:
				default: // a late or duplicate response
				}
			case jsonapi.IsNull(m.ID):
				pending.exchange.handleServerMessage(pending.ctx, m, id)
			default: // asynchronous, because the reply may depend on the caller
				serverRequests.TryGo(func() error { pending.exchange.handleServerMessage(pending.ctx, m, id); return nil })
			}
		}
	}
}

// findPending returns the request that m belongs to, or nil. A message that names no request belongs to the only pending one.
func (s *sseStream) findPending(m mcpwire.Message) (id int64, _ *pendingRequest) {
	if _, id = m.ParseProgress(); m.Method == "" {
		id = mcpwire.ParseID(m.ID)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if id == 0 && m.Method != "" && (len(s.pending) == 1 || m.IsListChanged()) {
		for id, pending := range s.pending {
			return id, pending
		}
	}
	return id, s.pending[id]
}

// addPending routes the messages for request id to x, until remove is called.
func (s *sseStream) addPending(ctx context.Context, x *exchange, id int64) (response <-chan mcpwire.Message, remove func()) {
	pending := &pendingRequest{ctx: ctx, exchange: new(*x), response: make(chan mcpwire.Message, 1)} // a copy, because the stream's goroutine reads it
	pending.exchange.isHandshake = false                                                             // a redirect would modify the copy
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pending[id] = pending
	return pending.response, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.pending, id)
	}
}

// postToEndpoint posts r once, and waits for its response on the session's stream.
func (x *exchange) postToEndpoint(ctx context.Context, r mcpwire.Request) (mcpwire.Message, error) {
	stream := x.session.stream
	responses, remove := stream.addPending(ctx, x, r.ID)
	defer remove()
	select {
	case <-stream.closed:
		x.sessionStatus = sessionUnknown
		return mcpwire.Message{}, &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeDropped, Retryable: true,
			Message: "The upstream closed its event stream before the request was sent"}
	default:
	}
	resp, err := x.sendHTTP(ctx, http.MethodPost, r.Encode(), x.requestHeaders)
	if err != nil {
		return mcpwire.Message{}, err
	}
	defer func() { _ = resp.Body.Close() }()
	if x.onResponseHeaders != nil {
		x.onResponseHeaders(httpcall.FilterSafeHeaders(resp.Header))
	}
	if resp.StatusCode/100 != 2 {
		return mcpwire.Message{}, x.readErrorResponse(resp, r.ID)
	}
	_, _ = httpcall.ReadBody(resp, maxErrorBodyBytes) // a fully read body lets the connection be reused

	select {
	case response := <-responses:
		_ = limits.ReserveResponseBytes(ctx, len(response.Result)) // a received response is returned even if ctx is done
		return response, nil
	case <-ctx.Done():
	case <-stream.closed:
		if len(responses) > 0 {
			return <-responses, nil
		}
		if errors.Is(stream.readError, errEventTooLarge) {
			failure := httpcall.ToFailure(egress.NewTooLargeError(x.limits.ResultBytes))
			failure.Effect = connectors.EffectUnknown // the event may have been the response to another request
			return mcpwire.Message{}, failure
		}
	}
	return mcpwire.Message{}, httpcall.ToFailure(egress.NewInterruptedError(resp.Request))
}
