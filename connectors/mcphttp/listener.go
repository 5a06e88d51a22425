package mcphttp

import (
	"context"
	"errors"
	"net/http"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/httpcall"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/retry"
)

const (
	// listenerOwnerPrefix begins the sessionKey.owner of a listener, which has a session of its own.
	listenerOwnerPrefix = "listener:"
	// minListenInterval is the minimum time between the starts of two streams of one listener.
	minListenInterval = 5 * time.Second
)

var acceptEventStream = http.Header{"Accept": {"text/event-stream"}}

// DeclaresListChanged implements connectors.ListChangeSource. It is cached by URL, because a connection is tested before it has an ID.
func (u *upstream) DeclaresListChanged() bool {
	u.sessions.mu.Lock()
	defer u.sessions.mu.Unlock()
	isDeclared, _ := u.sessions.listChangedByURL.Get(u.server.url)
	return isDeclared
}

// ListenForChanges implements connectors.ListChangeSource.
func (u *upstream) ListenForChanges(ctx context.Context, credential connectors.Credential, onChange func()) error {
	key := u.newSessionKey(credential)
	key.owner = listenerOwnerPrefix + string(ids.New())
	defer u.sessions.discardSession(key)
	for {
		startedAt := time.Now()
		_, err := u.runInSession(ctx, key, credential, func(x *exchange) (mcpwire.Message, error) {
			x.onListChanged = onChange
			return mcpwire.Message{}, x.readNotifications(ctx)
		})
		if !errors.Is(err, errStreamEnded) {
			return err
		}
		if !retry.Sleep(ctx, minListenInterval-time.Since(startedAt)) {
			return ctx.Err()
		}
	}
}

// readNotifications reads one stream of notifications. It returns errStreamEnded if another one can be opened, and nil if the server offers none.
func (x *exchange) readNotifications(ctx context.Context) error {
	switch {
	case x.session.listChanged == mcpproto.ListChangedFilter{}:
		return nil
	case x.session.isModern():
		_, err := x.sendRequest(ctx, mcpwire.NewListenRequest(mcpproto.NotificationFilter{ListChangedFilter: x.session.listChanged}))
		if err == nil || mcpwire.AsFailure(err).Code == connectors.CodeDropped {
			return errStreamEnded
		}
		return err
	case x.session.stream != nil:
		_, remove := x.session.stream.addPending(ctx, x, noRequestID)
		defer remove()
		select {
		case <-x.session.stream.closed:
			x.sessionStatus = sessionStale
			return errStreamEnded
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return x.readStandaloneStream(ctx)
}

// noRequestID matches no response and no progress token.
const noRequestID = -1

func (x *exchange) readStandaloneStream(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	resp, err := x.sendHTTP(ctx, http.MethodGet, nil, acceptEventStream)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	switch {
	case resp.StatusCode == http.StatusMethodNotAllowed, resp.StatusCode/100 == 2 && !egress.IsEventStream(resp):
		return nil
	case resp.StatusCode/100 != 2:
		return httpcall.NewStatusFailure(codeStatus, resp.StatusCode)
	}
	_, _ = x.readStream(ctx, cancel, &eventReader{maxEventBytes: x.limits.ResultBytes}, resp.Body, noRequestID)
	return errStreamEnded
}
