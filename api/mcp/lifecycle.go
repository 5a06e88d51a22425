package mcp

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"io"
	"net/http"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"toolgate/internal/access"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

const serverName = "Toolgate"

// lifecycleHandler serves the handshake, ping and notifications, and validates the requests of the other capabilities.
type lifecycleHandler struct {
	sdk         http.Handler
	gateways    *gateway.Service
	invocations *invocation.Submitter
}

func (h *lifecycleHandler) registerMethods(methods map[string]method) {
	for _, name := range []string{"initialize", "ping", "server/discover"} {
		methods[name] = method{serve: h.serveWithSDK, isLifecycle: true}
	}
}

func (h *lifecycleHandler) serveWithSDK(r request) (reply, error) {
	return h.validateWithSDK(r).toReply(r)
}

// handleNotification ignores all notifications except notifications/cancelled. That marks the response to the identified request
// as not delivered, and cancels its call if the request was waiting for an approval or a runtime.
func (h *lifecycleHandler) handleNotification(r request) error {
	if r.message.Method != "notifications/cancelled" {
		return nil
	}
	p, err := parseParams(r.message)
	if err != nil {
		return err
	}
	ctx := context.WithoutCancel(r.Context())
	pendingRequest := r.newPendingRequest(p.RequestID)
	if err := h.invocations.CancelRequest(ctx, pendingRequest.GetKey()); err != nil {
		return err
	}
	invocationID, err := h.gateways.DeletePendingRequest(ctx, pendingRequest)
	if err != nil || invocationID == "" {
		return err
	}
	handle, err := h.invocations.OpenHandle(ctx, r.Actor, invocationID)
	if err != nil {
		return err
	}
	defer handle.Close()
	return cancelCall(ctx, handle, r.Actor)
}

// cancelCall cancels a call. It returns nil if the call can no longer be cancelled, which is not an error in MCP.
func cancelCall(ctx context.Context, handle *invocation.Handle, actor access.Actor) error {
	handle.CancelInput(ctx, actor)
	if err := handle.Cancel(ctx, actor); apierror.From(err) == nil {
		return err
	}
	return handle.CancelFutureTask(ctx)
}

// newSDKHandler returns the SDK server that all gateways share. It is stateless and has no tools.
func newSDKHandler(version string, methods map[string]method) http.Handler {
	// A capability cannot be added during a session, so each is declared even while no upstream has it.
	capabilities := &mcp.ServerCapabilities{
		Tools: &mcp.ToolCapabilities{ListChanged: true}, Prompts: &mcp.PromptCapabilities{ListChanged: true},
		Resources: &mcp.ResourceCapabilities{ListChanged: true, Subscribe: true}, Completions: &mcp.CompletionCapabilities{}, Logging: &mcp.LoggingCapabilities{},
	}
	capabilities.AddExtension(mcpproto.AppsExtension, nil)
	capabilities.AddExtension(tasksExtension, nil)
	server := mcp.NewServer(&mcp.Implementation{Name: serverName, Version: version},
		&mcp.ServerOptions{Capabilities: capabilities, SupportedProtocolVersions: mcpproto.ServedRevisions})
	for name, method := range methods {
		if method.isExtension {
			// The handler is nil because the middleware intercepts the request. Registration fails only for a standard method.
			_ = mcp.AddReceivingCustomMethod[*mcp.ParamsBase, *mcp.ResultBase](server, name, nil)
		}
	}
	server.AddReceivingMiddleware(newPassThroughMiddleware(methods))
	return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{
		Stateless: true, JSONResponse: true,
		DisableLocalhostProtection: true, // replaced by checkHostAndOrigin, which also accepts the public URL
		MaxRequestBodyBytes:        -1,   // the route has already limited the body size
	})
}

// newPassThroughMiddleware forwards lifecycle methods to the SDK's handlers. It marks any other request as valid and does not serve it.
func newPassThroughMiddleware(methods map[string]method) mcp.Middleware {
	return func(next mcp.MethodHandler) mcp.MethodHandler {
		return func(ctx context.Context, name string, sdkRequest mcp.Request) (mcp.Result, error) {
			response := ctx.Value(sdkResponseKey{}).(*sdkResponse)
			if !methods[name].isLifecycle {
				response.isValid = true
				return &mcp.ResultBase{}, nil
			}
			initParams, isInitialize := sdkRequest.GetParams().(*mcp.InitializeParams)
			if isInitialize && initParams != nil && initParams.ProtocolVersion < mcpproto.OldestServedRevision {
				initParams.ProtocolVersion = mcpproto.OldestServedRevision // otherwise the SDK would return its newest revision
			}
			result, err := next(ctx, name, sdkRequest)
			if initResult, ok := result.(*mcp.InitializeResult); ok && err == nil {
				initResult.Capabilities.Extensions = nil // legacy revisions have no extensions
				initResult.Instructions = buildInstructions(response.exchange)
			} else if discoverResult, ok := result.(*mcp.DiscoverResult); ok && err == nil {
				discoverResult.Instructions, discoverResult.CacheScope = buildInstructions(response.exchange), "private"
			}
			return result, err
		}
	}
}

type sdkResponseKey struct{}

// sdkResponse is an http.ResponseWriter that buffers the SDK's response. If isValid is set, the request passed validation and the body is unused.
type sdkResponse struct {
	exchange *exchange
	isValid  bool
	status   int
	header   http.Header
	bytes.Buffer
}

func (s *sdkResponse) Header() http.Header    { return s.header }
func (s *sdkResponse) WriteHeader(status int) { s.status = status }

// toReply converts the SDK's response to r.
func (s *sdkResponse) toReply(r request) (reply, error) {
	var decoded struct {
		Result jsontext.Value `json:"result"`
		Error  jsontext.Value `json:"error"`
	}
	switch {
	case json.Unmarshal(s.Bytes(), &decoded) != nil:
		return reply{}, newInvalidRequestError("%s", strings.TrimSpace(s.String())) // the SDK rejects some requests with a plain-text body
	case decoded.Result == nil:
		return newReply(s.status, r.message.ID, "error", decoded.Error), nil
	}
	response := r.newResultReply(decoded.Result)
	if r.message.Method == "initialize" {
		response.header = http.Header{mcpproto.SessionHeader: {newSessionID(r.message.Params)}}
	}
	return response, nil
}

// validateWithSDK passes r to the SDK without params.arguments, which the SDK would decode several times and not use.
func (h *lifecycleHandler) validateWithSDK(r request) *sdkResponse {
	m := r.message
	var fields struct {
		Arguments      valueKind      `json:"arguments"`
		UnknownMembers jsontext.Value `json:",embed"`
	}
	_ = json.Unmarshal(m.Params, &fields) // a client may send initialize without params
	m.Params = jsonapi.CoalesceObject(fields.UnknownMembers)
	response := &sdkResponse{exchange: r.exchange, status: http.StatusOK, header: http.Header{}}
	sdkRequest := r.Gin.Request.Clone(context.WithValue(context.WithoutCancel(r.Context()), sdkResponseKey{}, response))
	sdkRequest.Body = io.NopCloser(bytes.NewReader(jsonapi.MustMarshal(m)))
	// The SDK requires these headers, which a minimal client omits. responseWriter selects the actual content type.
	sdkRequest.Header.Set("Content-Type", "application/json")
	sdkRequest.Header.Set("Accept", "application/json, text/event-stream")
	h.sdk.ServeHTTP(response, sdkRequest)
	return response
}
