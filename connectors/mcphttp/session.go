package mcphttp

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/mcpproto"
)

const (
	maxSessionIDBytes   = 4096
	maxSessionURLBytes  = 8192
	minHandshakeTimeout = 30 * time.Second
)

type serverKey struct {
	connectionID ids.UUID
	url          string
}

// session is the result of a handshake.
type session struct {
	revision    string
	id          string     // empty for a modern server, a stateless legacy server and HTTP+SSE
	url         string     // the connection's URL, a redirect target, or the endpoint of stream
	stream      *sseStream // set only for HTTP+SSE
	cookies     *cookieJar // nil if the session has no state at all, so that callers can share it
	listChanged mcpproto.ListChangedFilter
	inputs      *sessionInputs // nil for a session that another process created
	handshake   *handshakeResult
}

func (s session) hasServerState() bool { return s.id != "" || s.stream != nil }

func (s session) isModern() bool { return s.revision == mcpproto.ModernRevision }

func (u *upstream) newSessionKey(credential connectors.Credential) sessionKey {
	return sessionKey{identityKey{u.server, credential.IdentityID}, u.GetSessionOwner(credential).GetSessionKey(), u.GetDeclaredModes(credential)}
}

// runInSession calls run in the session for key. It retries once, and only if the server rejected the session as unknown.
func (u *upstream) runInSession(ctx context.Context, key sessionKey, credential connectors.Credential, run func(*exchange) (mcpwire.Message, error)) (mcpwire.Message, error) {
	for isRetry := false; ; isRetry = true {
		s, err := u.acquireSession(ctx, key, credential)
		if err != nil {
			return mcpwire.Message{}, err
		}
		x := u.newExchange(s.session, credential)
		x.pooled = s
		var response mcpwire.Message
		if !isRetry && s.needsVerification.Load() && !x.verifySession(ctx) {
			x.sessionStatus = sessionUnknown
		} else {
			s.needsVerification.Store(false)
			response, err = run(x)
		}
		if x.session.cookies != s.session.cookies && x.sessionStatus == sessionValid {
			u.sessions.addSession(key, x.session)
		}
		u.sessions.recordResponse(s, x.sessionStatus, u.newTerminateFunc(s.session, credential))
		u.sessions.release(s)
		if x.sessionStatus != sessionUnknown || isRetry {
			return response, err
		}
	}
}

// acquireSession returns the session for key once its handshake has succeeded. The caller must release it.
func (u *upstream) acquireSession(ctx context.Context, key sessionKey, credential connectors.Credential) (*pooledSession, error) {
	for {
		s, isNew := u.sessions.acquire(key)
		if isNew {
			go u.runHandshake(context.WithoutCancel(ctx), s, credential) // not cancelled with ctx, because other callers may wait for the result
		}
		select {
		case <-s.done:
		case <-ctx.Done():
			u.sessions.release(s)
			return nil, &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeTimeout, Retryable: true,
				Message: "The upstream did not complete the MCP handshake before the timeout"}
		}
		if s.failure == nil && (s.key == key || !s.isStateful()) {
			return s, nil
		}
		if u.sessions.release(s); s.failure != nil {
			return nil, new(*s.failure) // a copy, because each caller scrubs the failure in place
		}
	}
}

func (u *upstream) runHandshake(ctx context.Context, s *pooledSession, credential connectors.Credential) {
	ctx, cancel := context.WithTimeout(ctx, u.handshakeTimeout)
	defer cancel()
	var err error
	if s.session, err = u.negotiateSession(ctx, credential); err != nil {
		failure := mcpwire.AsFailure(err)
		failure.Retryable = failure.Retryable || failure.Effect == connectors.EffectUnknown && failure.Code != mcpwire.CodeInvalidJSON
		failure.Effect = connectors.EffectNone // the call itself was never sent, regardless of the handshake's outcome
		failure.Message = "MCP handshake: " + failure.Message
		s.failure = failure
	}
	u.sessions.finishHandshake(s, u.newTerminateFunc(s.session, credential))
	if err == nil && u.startListener != nil && u.DeclaresListChanged() && !strings.HasPrefix(s.key.owner, listenerOwnerPrefix) {
		u.startListener()
	}
}

// newTerminateFunc returns a function that closes the stream of s, or sends DELETE. It ignores errors: a server may reject DELETE, and then expires s itself.
func (u *upstream) newTerminateFunc(s session, credential connectors.Credential) func(context.Context) {
	return func(ctx context.Context) {
		s.inputs.closeStream()
		if s.stream != nil {
			s.stream.close()
		} else if resp, err := u.newExchange(s, credential).sendHTTP(ctx, http.MethodDelete, nil, nil); err == nil {
			_ = resp.Body.Close()
		}
	}
}

// verifySession pings the server, and returns false if it rejects the session. Servers report an expired session with many different errors.
func (x *exchange) verifySession(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, controlRequestTimeout)
	defer cancel()
	pingExchange := x.newExchange(x.session, x.credential)
	pingExchange.policyHeaders = x.policyHeaders
	_, _ = pingExchange.sendRequest(ctx, mcpwire.NewPingRequest()) // sessionStatus classifies the error
	return pingExchange.sessionStatus == sessionValid
}

// negotiateSession performs the handshake. After an error, the returned session may still need to be terminated.
func (u *upstream) negotiateSession(ctx context.Context, credential connectors.Credential) (session, error) {
	x := u.newExchange(session{url: u.server.url, inputs: &sessionInputs{router: mcpwire.InputRouter{IsShared: u.IsShared()}}}, credential)
	x.isHandshake = true
	protocol, isCached := u.sessions.getProtocol(u.server)
	if !isCached || protocol.isModern {
		if isModern, err := x.probeModernRevision(ctx); isModern || err != nil {
			return x.session, err
		}
	}
	err := x.initializeSession(ctx, protocol.isSSE)
	if x.session.hasServerState() && x.session.cookies == nil {
		x.session.cookies = &cookieJar{}
	}
	return x.session, err
}

// probeModernRevision reports whether the server supports the modern revision. Legacy servers reject server/discover inconsistently,
// so any failure means false, unless initialize would fail for the same reason.
func (x *exchange) probeModernRevision(ctx context.Context) (isModern bool, _ error) {
	x.session.revision = mcpproto.ModernRevision
	response, err := x.sendRequest(ctx, mcpwire.NewDiscoverRequest())
	switch rpcErr := mcpwire.AsRPCError(err); {
	case err == nil:
		isModern, x.session.listChanged = mcpwire.SupportsModernRevision(response.Result), mcpwire.ParseListChanged(response.Result)
	case rpcErr != nil && rpcErr.Code == mcpproto.CodeUnsupportedVersion:
		isModern = mcpwire.SupportsModernRevision(rpcErr.Data)
	case isProtocolIndependent(ctx, err):
		return false, err
	}
	if x.retainHandshakeResult(response.Result); !isModern {
		x.session.revision, x.requestHeaders, x.sessionStatus = "", http.Header{}, sessionValid
	}
	return isModern, nil
}

// isProtocolIndependent reports whether a handshake with another revision or transport would fail with err too.
func isProtocolIndependent(ctx context.Context, err error) bool {
	failure := mcpwire.AsFailure(err)
	return failure.Code == connectors.CodeEgressDenied || failure.CredentialRejected || len(failure.Challenge) > 0 || failure.Retryable || ctx.Err() != nil
}

func (x *exchange) initializeSession(ctx context.Context, isSSE bool) error {
	response, err := x.sendInitialize(ctx, isSSE)
	if err != nil {
		return err
	}
	if len(x.session.id) > maxSessionIDBytes {
		x.session.id = ""
		return mcpwire.NewInvalidResponseFailure("has a session ID that is too long")
	}
	if x.session.revision, err = mcpwire.ParseNegotiatedRevision(response.Result); err != nil {
		return err
	}
	x.session.listChanged = mcpwire.ParseListChanged(response.Result)
	x.retainHandshakeResult(response.Result)
	return x.sendOneWay(ctx, mcpwire.NewInitializedNotification().Encode())
}

// sendInitialize sends initialize over streamable HTTP, and over HTTP+SSE if that fails. If isSSE, it tries HTTP+SSE first.
func (x *exchange) sendInitialize(ctx context.Context, isSSE bool) (response mcpwire.Message, err error) {
	request := mcpwire.NewInitializeRequest(x.GetDeclaredModes(x.credential), x.credential.OmitsApps)
	if !isSSE {
		if response, err = x.sendRequest(ctx, request); err == nil || isProtocolIndependent(ctx, err) {
			return response, err
		}
	}
	x.session.id = ""
	switch streamErr := x.openSSEStream(ctx); {
	case errors.Is(streamErr, errNotSSEServer) && !isSSE:
		return response, err
	case streamErr != nil && !errors.Is(streamErr, errNotSSEServer):
		return response, streamErr
	}
	return x.sendRequest(ctx, request)
}
