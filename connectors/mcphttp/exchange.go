package mcphttp

import (
	"context"
	"encoding/json/jsontext"
	"net/http"
	"regexp"
	"slices"

	"toolgate/connectors"
	"toolgate/connectors/httpcall"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// exchange is one JSON-RPC request over HTTP, including the messages that the server sends before the response.
type exchange struct {
	*upstream
	session           session
	pooled            *pooledSession // nil for a session that is not in the pool
	isHandshake       bool           // the requests have no effect, so they may follow a redirect
	credential        connectors.Credential
	policyHeaders     http.Header // from the gateway's header policy
	requestHeaders    http.Header // the MCP and idempotency headers of this request
	onLog             func(params jsontext.Value)
	onProgress        func(connectors.Progress)
	onResponseHeaders func(http.Header)
	inputs            *mcpwire.InputRouter // handles the elicitation requests that this exchange reads; nil rejects them
	onListChanged     func()

	sessionStatus sessionStatus // derived from the response
}

func (u *upstream) newExchange(s session, credential connectors.Credential) *exchange {
	x := &exchange{upstream: u, session: s, credential: credential, requestHeaders: http.Header{}}
	if s.stream != nil && s.inputs != nil {
		x.inputs = &s.inputs.router
	}
	return x
}

// sendRequest posts r once. A JSON-RPC error response is returned as an error.
func (x *exchange) sendRequest(ctx context.Context, r mcpwire.Request) (response mcpwire.Message, err error) {
	if x.session.stream != nil {
		response, err = x.postToEndpoint(ctx, r)
	} else {
		response, err = x.postRequest(ctx, r)
	}
	if response.Error != nil {
		x.updateSessionStatus(response.Error)
		return response, response.Error.ToFailure()
	}
	// Closing the connection cancels a request only in the modern revision.
	if err != nil && ctx.Err() != nil && !x.session.isModern() && !x.isHandshake && mcpwire.AsFailure(err).Effect == connectors.EffectUnknown {
		go new(*x).sendCancellation(context.WithoutCancel(ctx), r.ID)
	}
	return response, err
}

// sendCancellation ignores errors, because the request's outcome is unknown either way.
func (x *exchange) sendCancellation(ctx context.Context, id int64) {
	ctx, cancel := context.WithTimeout(ctx, controlRequestTimeout)
	defer cancel()
	_ = x.sendOneWay(ctx, mcpwire.NewCancelledNotification(id).Encode())
}

// postRequest is sendRequest for streamable HTTP.
func (x *exchange) postRequest(ctx context.Context, r mcpwire.Request) (response mcpwire.Message, err error) {
	if x.session.isModern() {
		x.requestHeaders.Set(mcpproto.MethodHeader, r.Method)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	resp, err := x.sendHTTP(ctx, http.MethodPost, r.Encode(), x.requestHeaders)
	if err != nil {
		return response, err
	}
	defer func() { _ = resp.Body.Close() }()
	if x.onResponseHeaders != nil {
		x.onResponseHeaders(httpcall.FilterSafeHeaders(resp.Header))
	}
	if resp.StatusCode/100 != 2 {
		return response, x.readErrorResponse(resp, r.ID)
	}
	if r.Method == "initialize" {
		x.session.id = resp.Header.Get(mcpproto.SessionHeader)
	}
	if egress.IsEventStream(resp) {
		return x.readStreamWithResume(ctx, cancel, resp, r.ID)
	}
	return x.readJSON(resp, r.ID)
}

func (x *exchange) readJSON(resp *http.Response, id int64) (mcpwire.Message, error) {
	body, err := httpcall.ReadBody(resp, x.limits.ResultBytes)
	if err != nil {
		return mcpwire.Message{}, err
	}
	messages, err := mcpwire.ParseMessages(body)
	if err != nil {
		return mcpwire.Message{}, mcpwire.NewInvalidResponseFailure("is not JSON-RPC, or has a duplicate key")
	}
	for _, m := range messages {
		if m.IsResponseTo(id) {
			return m, nil
		}
	}
	return mcpwire.Message{}, mcpwire.NewInvalidResponseFailure("is not a response to the request")
}

// sendOneWay posts a notification or a response, neither of which has a JSON-RPC response.
func (x *exchange) sendOneWay(ctx context.Context, message []byte) error {
	resp, err := x.sendHTTP(ctx, http.MethodPost, message, nil)
	if err != nil {
		return err
	}
	_ = resp.Body.Close()
	if resp.StatusCode/100 != 2 {
		return httpcall.NewStatusFailure(codeStatus, resp.StatusCode)
	}
	return nil
}

func (x *exchange) sendHTTP(ctx context.Context, method string, body []byte, extraHeaders http.Header) (*http.Response, error) {
	protocolHeaders := http.Header{"Accept": {"application/json, text/event-stream"}}
	if body != nil {
		protocolHeaders.Set("Content-Type", "application/json")
	}
	if x.session.revision != "" {
		protocolHeaders.Set(mcpproto.VersionHeader, x.session.revision)
	}
	if x.session.id != "" {
		protocolHeaders.Set(mcpproto.SessionHeader, x.session.id)
	}
	for redirectCount := 0; ; redirectCount++ {
		resp, err := httpcall.Send(ctx, x.client, method, x.session.url, body, x.addCookies(), x.policyHeaders, x.staticHeaders, protocolHeaders, extraHeaders)
		if err != nil {
			return nil, err
		}
		if x.storeCookies(resp); !x.isHandshake || redirectCount == egress.MaxRedirects || !x.adoptRedirect(resp) {
			return resp, nil
		}
		_ = resp.Body.Close()
	}
}

const (
	codeStatus = "mcp_remote_status"
	// maxErrorBodyBytes bounds the body of an HTTP error. A longer body is omitted, because a truncated secret could not be scrubbed.
	maxErrorBodyBytes = 64 << 10
)

// sessionStatus is the state of a session, as inferred from a response.
type sessionStatus uint8

const (
	sessionValid           sessionStatus = iota
	sessionPossiblyExpired               // an error may mean that the session has expired, so the next call verifies it first
	sessionStale                         // the next call creates a new session
	sessionUnknown                       // the server rejected the request because of its session ID, so the request may be resent
)

// Many servers report an unknown session with HTTP 400 instead of the specified 404, with these messages and JSON-RPC codes.
var (
	unknownSessionPattern = regexp.MustCompile(`(?i)(no valid|invalid|missing|unknown) session[ -]?id|session not found|server not initialized`)
	sessionMentionPattern = regexp.MustCompile(`(?i)session`)
	unknownSessionCodes   = []int64{-32000, -32001, -32600}
)

type statusDetails struct {
	Status int    `json:"status"`
	Body   string `json:"body"`
}

// readErrorResponse classifies a response with a status other than 2xx, whose body may be a JSON-RPC error.
func (x *exchange) readErrorResponse(resp *http.Response, id int64) *connectors.Failure {
	status := resp.StatusCode
	body, _ := httpcall.ReadBody(resp, maxErrorBodyBytes) // the status is sufficient if the body cannot be read
	var cause *mcpwire.RPCError
	isHandled := false // the error has this request's ID, so the request passed the server's session check
	if messages, err := mcpwire.ParseMessages(jsontext.Value(body).Clone()); err == nil && len(messages) == 1 && messages[0].Error != nil {
		cause, isHandled = messages[0].Error, mcpwire.ParseID(messages[0].ID) == id
		x.updateSessionStatus(cause)
	}

	failure := httpcall.NewStatusFailure(codeStatus, status)
	failure.Message += describeRedirect(resp)
	failure.Challenge = httpcall.GetChallenge(resp)
	failure.Details = jsonapi.MustMarshal(statusDetails{status, string(body)})
	notFound, badRequest := status == http.StatusNotFound, status == http.StatusBadRequest
	reportsUnknownSession := unknownSessionPattern.Match(body) && (!isHandled || slices.Contains(unknownSessionCodes, cause.Code))
	hasSession := x.session.hasServerState()
	mentionsSession := sessionMentionPattern.Match(body)
	if hasSession && !failure.Retryable && len(failure.Challenge) == 0 && (status/100 == 4 || mentionsSession) {
		x.sessionStatus = max(x.sessionStatus, sessionPossiblyExpired)
	}
	switch {
	case hasSession && (notFound && !isHandled || (notFound || badRequest) && reportsUnknownSession):
		x.sessionStatus = sessionUnknown
		failure.Effect, failure.Retryable = connectors.EffectNone, true
		return failure
	case !isHandled && (notFound || badRequest || status/100 == 3 || status == http.StatusForbidden && hasSession):
		x.sessionStatus = sessionStale // the server may have changed its revision or path, or bound the session to a rotated credential
	case hasSession && status/100 == 4 && !failure.Retryable && len(failure.Challenge) == 0 && mentionsSession:
		x.sessionStatus = sessionStale // the request is not resent, because the tool itself may have returned the error
	case !isHandled && status >= 500 && status != http.StatusNotImplemented && status != http.StatusServiceUnavailable:
		failure.Effect = connectors.EffectUnknown // the server failed at an unknown point, possibly after the tool ran
	}
	if cause != nil && failure.Effect == connectors.EffectErrorResponse && (isHandled || badRequest) {
		rpcFailure := cause.ToFailure()
		rpcFailure.Challenge = failure.Challenge
		rpcFailure.Retryable = failure.Retryable || x.sessionStatus == sessionStale && rpcFailure.Effect == connectors.EffectNone
		return rpcFailure
	}
	return failure
}

func (x *exchange) updateSessionStatus(e *mcpwire.RPCError) {
	if e.Code == mcpproto.CodeUnsupportedVersion {
		x.sessionStatus = sessionStale
	} else if x.session.hasServerState() && e.Code != mcpproto.CodeInvalidParams && e.Code != mcpproto.CodeMethodNotFound {
		x.sessionStatus = max(x.sessionStatus, sessionPossiblyExpired)
	}
}
