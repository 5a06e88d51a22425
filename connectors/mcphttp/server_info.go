package mcphttp

import (
	"context"
	"encoding/json/jsontext"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
)

// handshakeResult is a server's response to initialize or server/discover.
type handshakeResult struct {
	mcpwire.ServerInfo
	receivedAt time.Time
}

// retainHandshakeResult stores result in the session, unless that belongs to a caller and therefore serves no discovery.
func (x *exchange) retainHandshakeResult(result jsontext.Value) {
	if x.GetSessionOwner(x.credential) == (connectors.Caller{}) {
		x.session.handshake = &handshakeResult{mcpwire.ParseServerInfo(result), time.Now()}
	}
}

// fetchServerInfo returns the server's current instructions and capabilities, for the discovery session key.
// The handshake of a stateless server is cached indefinitely, so it is repeated unless it ran during this call.
func (u *upstream) fetchServerInfo(ctx context.Context, key sessionKey, credential connectors.Credential) (mcpwire.ServerInfo, error) {
	startedAt := time.Now()
	pooled, err := u.acquireSession(ctx, key, credential)
	if err != nil {
		return mcpwire.ServerInfo{}, err
	}
	defer u.sessions.release(pooled)
	if cached := pooled.session.handshake; cached != nil && (pooled.session.hasServerState() || !cached.receivedAt.Before(startedAt)) {
		return cached.ServerInfo, nil
	}
	temporary, err := u.negotiateSession(ctx, credential)
	if temporary.hasServerState() {
		u.newTerminateFunc(temporary, credential)(ctx)
	}
	if err != nil || temporary.revision != pooled.session.revision { // the next request performs a new handshake
		u.sessions.recordResponse(pooled, sessionStale, u.newTerminateFunc(pooled.session, credential))
	}
	if err != nil {
		return mcpwire.ServerInfo{}, err
	}
	return temporary.handshake.ServerInfo, nil
}
