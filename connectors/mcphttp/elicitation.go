package mcphttp

import (
	"context"
	"net/http"
	"sync"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
)

const (
	// standaloneOpenTimeout bounds the delay of a call while its session's standalone stream is opened.
	standaloneOpenTimeout = time.Second
	// standaloneIdleTimeout is how long a standalone stream stays open after the deadline of its session's last call, unless it carries a subscription.
	standaloneIdleTimeout = 10 * time.Minute
	// After maxStandaloneFailures consecutive streams have ended within standaloneOpenTimeout, calls open none for standaloneRetryDelay.
	maxStandaloneFailures = 3
	standaloneRetryDelay  = time.Minute
)

// sessionInputs receives the elicitation requests and resource updates that a legacy server sends outside the response to a call:
// on the stream of HTTP+SSE, or on the standalone GET stream, which is the default of the TypeScript SDK's elicitInput.
type sessionInputs struct {
	router        mcpwire.InputRouter
	subscriptions mcpwire.SubscriptionSet

	mu            sync.Mutex
	stream        *standaloneStream // nil unless one is open
	isUnsupported bool              // the server offers no standalone stream
	failureCount  int               // see maxStandaloneFailures
	endedAt       time.Time         // of the latest stream
}

type standaloneStream struct {
	opened    chan struct{} // closed once the server has responded, or standaloneOpenTimeout has elapsed
	close     context.CancelFunc
	idleTimer *time.Timer
}

// routeInputs makes the server's elicitation requests reach the Elicitor of call. done must be called with the request's error.
func (x *exchange) routeInputs(ctx context.Context, call connectors.Call) (done func(error)) {
	if x.session.isModern() || call.Elicitor == nil && !x.IsShared() {
		return func(error) {}
	}
	if x.session.stream == nil { // a request on the call's own stream is unambiguous
		x.inputs = &mcpwire.InputRouter{}
		x.inputs.AddCall(ctx, call.Elicitor)
	}
	if x.session.inputs == nil || !x.session.hasServerState() {
		return func(error) {}
	}
	if x.session.stream == nil {
		x.inputs.Parent = &x.session.inputs.router
		x.session.inputs.ensureStream(ctx, x)
	}
	return x.session.inputs.router.AddCall(ctx, call.Elicitor).Remove
}

// ensureStream opens the standalone stream of the session of x, unless it is open, unsupported or failing.
// A subscription always opens one, because only the stream's end tells it that no updates will arrive.
func (in *sessionInputs) ensureStream(ctx context.Context, x *exchange) {
	in.mu.Lock()
	isFailing := in.failureCount >= maxStandaloneFailures && time.Since(in.endedAt) < standaloneRetryDelay && in.subscriptions.IsEmpty()
	if in.stream == nil && !in.isUnsupported && !isFailing {
		in.stream = in.openStream(x)
	}
	stream := in.stream
	in.mu.Unlock()
	if stream == nil {
		return
	}
	deadline, _ := ctx.Deadline()
	stream.idleTimer.Reset(max(time.Until(deadline), 0) + standaloneIdleTimeout)
	select {
	case <-stream.opened:
	case <-ctx.Done():
	}
}

func (in *sessionInputs) openStream(x *exchange) *standaloneStream {
	ctx, cancel := context.WithCancel(context.Background())
	stream := &standaloneStream{opened: make(chan struct{}), close: cancel}
	stream.idleTimer = time.AfterFunc(standaloneIdleTimeout, func() {
		if in.subscriptions.IsEmpty() {
			cancel()
		} else if ctx.Err() == nil {
			stream.idleTimer.Reset(standaloneIdleTimeout)
		}
	})
	markOpened := sync.OnceFunc(func() { close(stream.opened) })
	time.AfterFunc(standaloneOpenTimeout, markOpened)
	reader := x.newExchange(x.session, x.credential)
	reader.inputs, reader.policyHeaders = &in.router, x.policyHeaders
	go func() {
		startedAt := time.Now()
		isUnsupported := reader.readInputStream(ctx, markOpened)
		cancel()
		stream.idleTimer.Stop()
		in.mu.Lock()
		in.failureCount, in.endedAt = in.failureCount+1, time.Now()
		if in.endedAt.Sub(startedAt) > standaloneOpenTimeout {
			in.failureCount = 0
		}
		if in.stream, in.isUnsupported = nil, isUnsupported; !isUnsupported { // otherwise updates can still arrive with responses
			in.subscriptions.EndAll()
		}
		in.mu.Unlock()
		markOpened()
	}()
	return stream
}

// readInputStream reads the standalone stream until it ends. After a transient error, the next call opens another one.
func (x *exchange) readInputStream(ctx context.Context, onOpen func()) (isUnsupported bool) {
	resp, err := x.sendHTTP(ctx, http.MethodGet, nil, acceptEventStream)
	if err != nil {
		return false
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK || !egress.IsEventStream(resp) {
		return resp.StatusCode < http.StatusInternalServerError && resp.StatusCode != http.StatusConflict && resp.StatusCode != http.StatusUnauthorized
	}
	onOpen()
	_, _ = x.readStream(ctx, func() {}, &eventReader{maxEventBytes: x.limits.ResultBytes}, resp.Body, noRequestID)
	return false
}

// closeStream closes the standalone stream, if there is one. in may be nil.
func (in *sessionInputs) closeStream() {
	if in == nil {
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.stream != nil {
		in.stream.close()
	}
}

// sendElicitResponse posts response, even after the call has ended, so that the server stops waiting for it.
func (x *exchange) sendElicitResponse(response []byte, credentialHeaders http.Header) {
	if credentialHeaders != nil {
		x.credential.Headers = credentialHeaders
	}
	ctx, cancel := context.WithTimeout(context.Background(), minHandshakeTimeout)
	defer cancel()
	_ = x.sendOneWay(ctx, response) // after an error, the end of the stream or the deadline still completes the call
}
