package slack

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"

	"github.com/coder/websocket"

	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

const (
	pingInterval      = 20 * time.Second
	maxReconnectDelay = time.Minute
	// minStableDuration is how long a socket must stay open to reset the reconnection delay.
	minStableDuration = 30 * time.Second
	// maxUnreportedFailures is the number of consecutive transient failures that Listen does not report.
	maxUnreportedFailures = 3
)

// Click is the payload of a block_actions interaction.
type Click struct {
	Type string `json:"type"`
	User struct {
		ID string `json:"id"`
	} `json:"user"`
	Container struct {
		ConversationID string `json:"channel_id"`
		Timestamp      string `json:"message_ts"`
	} `json:"container"`
	Actions     []Action `json:"actions"`
	ResponseURL string   `json:"response_url"`
}

// Handler receives the events of Listen.
type Handler struct {
	// OnClick is called after the click has been acknowledged. The socket is not read until it returns.
	OnClick func(Click)
	// OnStatus is called with nil after each successful connection, and with the error of a failure that persists.
	OnStatus func(error)
}

type envelope struct {
	Type    string         `json:"type"`
	ID      string         `json:"envelope_id"`
	Payload jsontext.Value `json:"payload"`
}

// Listen maintains a Socket Mode connection until ctx is canceled. c.Token must be an app-level token.
// When Slack announces a disconnection, the old socket stays open until its replacement is ready, so at most two are open.
func (c Client) Listen(ctx context.Context, handler Handler) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	closePrevious := func() {}
	for failureCount := 0; ctx.Err() == nil; failureCount++ {
		var retryAfter time.Duration
		conn, err := c.openSocket(ctx)
		if err == nil {
			closePrevious()
			closePrevious = func() { tasks.Go(func() { _ = conn.Close(websocket.StatusNormalClosure, "") }) }
			openedAt := time.Now()
			socketCtx, requestReplacement := context.WithCancel(ctx)
			tasks.Go(func() { readEnvelopes(ctx, conn, handler.OnClick, requestReplacement) })
			handler.OnStatus(nil)
			sendPings(socketCtx, conn)
			requestReplacement()
			if time.Since(openedAt) > minStableDuration {
				failureCount = 0
			}
		} else if failure, ok := errors.AsType[*Error](err); ok && ctx.Err() == nil {
			if retryAfter = failure.RetryAfter; !failure.IsTransient() || failureCount >= maxUnreportedFailures {
				handler.OnStatus(failure)
			}
		}
		delay := max(retryAfter, min(time.Second<<min(failureCount, 6)-time.Second, maxReconnectDelay))
		select {
		case <-ctx.Done():
		case <-time.After(delay + rand.N(delay/5+1)):
		}
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

// openSocket returns a socket on which Slack has sent hello. An error is an *Error.
func (c Client) openSocket(ctx context.Context) (*websocket.Conn, error) {
	opened, err := callMethod[struct {
		URL string `json:"url"`
	}](ctx, c, "apps.connections.open", nil)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	httpClient := &http.Client{
		Transport:     roundTripFunc(c.Egress.Do),
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	conn, _, err := websocket.Dial(ctx, opened.URL, &websocket.DialOptions{HTTPClient: httpClient}) //nolint:bodyclose // Dial owns the body
	if egressErr, ok := errors.AsType[*egress.Error](err); ok {
		return nil, &Error{Message: egressErr.Message}
	} else if err != nil {
		return nil, &Error{Message: "The WebSocket handshake with Slack failed"} // err may quote the URL, which contains a ticket
	}
	conn.SetReadLimit(maxResponseBytes)
	if first, err := readEnvelope(ctx, conn); err != nil || first.Type != "hello" {
		_ = conn.CloseNow()
		return nil, &Error{Message: "Slack sent no hello message. Check that Socket Mode is enabled, and that the app has fewer than 10 connections"}
	}
	return conn, nil
}

func readEnvelope(ctx context.Context, conn *websocket.Conn) (e envelope, _ error) {
	_, data, err := conn.Read(ctx)
	if err != nil {
		return e, err
	}
	err = json.Unmarshal(data, &e)
	return e, err
}

// readEnvelopes acknowledges each envelope, until conn fails or ctx is canceled. It then closes conn.
func readEnvelopes(ctx context.Context, conn *websocket.Conn, onClick func(Click), requestReplacement func()) {
	defer requestReplacement()
	defer func() { _ = conn.CloseNow() }()
	for {
		e, err := readEnvelope(ctx, conn)
		if err == nil && e.ID != "" {
			err = conn.Write(ctx, websocket.MessageText, jsonapi.MustMarshal(map[string]string{"envelope_id": e.ID}))
		}
		var click Click
		switch {
		case err != nil:
			return
		case e.Type == "disconnect":
			requestReplacement()
		case e.Type == "interactive" && json.Unmarshal(e.Payload, &click) == nil && click.Type == "block_actions" && len(click.Actions) == 1:
			onClick(click)
		}
	}
}

// sendPings returns when ctx is canceled or a ping times out.
func sendPings(ctx context.Context, conn *websocket.Conn) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pingInterval):
		}
		pingCtx, cancel := context.WithTimeout(ctx, requestTimeout)
		err := conn.Ping(pingCtx)
		cancel()
		if err != nil {
			return
		}
	}
}
