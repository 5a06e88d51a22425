// Package mcphttp is the connector for MCP servers over streamable HTTP, or over the older HTTP+SSE transport.
// It implements its own client, because the SDK's client would round numbers, drop unknown fields and resend requests.
package mcphttp

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

// NewKind returns the remote_http connector. Its sessions persist across configuration changes.
func NewKind(client *egress.Client, instanceLimits limits.Limits) connectors.Kind {
	sessions := newSessionPool(instanceLimits)
	var observer connectors.ListChangeObserver
	return connectors.Kind{
		Transport:             "remote_http",
		ApplicationType:       "mcp_http",
		ProviderType:          "mcp_remote_http",
		IsMCP:                 true,
		Close:                 sessions.close,
		SetListChangeObserver: func(o connectors.ListChangeObserver) { observer = o },
		Open: func(connection connectors.Connection) (connectors.Upstream, error) {
			c, err := parseConfig(connection.Config)
			if err != nil {
				return nil, err
			}
			staticHeaders, err := c.HeaderPolicy.buildStaticHeaders()
			if err != nil {
				return nil, err
			}
			u := &upstream{
				SessionSettings: c.SessionSettings,
				client:          client, limits: instanceLimits, sessions: sessions, server: serverKey{connection.ID, c.URL},
				staticHeaders: staticHeaders, idempotencyHeader: c.IdempotencyHeader, drainTimeout: defaultDrainTimeout,
				handshakeTimeout: max(minHandshakeTimeout, time.Duration(c.TimeoutMs)*time.Millisecond),
			}
			if observer != nil {
				u.startListener = func() { observer.StartListener(connection.CompanyID, connection.ID) }
				u.requestRefresh = func() { observer.RequestRefresh(connection.CompanyID, connection.ID) }
			}
			return u, nil
		},
	}
}

type upstream struct {
	connectors.SessionSettings
	client            *egress.Client
	limits            limits.Limits
	sessions          *sessionPool
	server            serverKey
	staticHeaders     http.Header
	idempotencyHeader string
	handshakeTimeout  time.Duration
	drainTimeout      time.Duration

	startListener, requestRefresh func() // nil without a connectors.ListChangeObserver
}

func (u *upstream) GetDestination() string { return u.server.url }

func (u *upstream) SupportsIdempotencyKeys() bool { return u.idempotencyHeader != "" }

func (u *upstream) ListTools(ctx context.Context, credential connectors.Credential) ([]jsontext.Value, error) {
	key := u.newSessionKey(credential)
	if !u.IsShared() { // each listing uses a temporary session
		key.owner = string(ids.New())
		defer u.sessions.discardSession(key)
	}
	server, err := u.fetchServerInfo(ctx, key, credential)
	if err != nil {
		return nil, err
	}
	isModern := false
	tools, err := mcpwire.ListEntries(ctx, u.limits, server, func(ctx context.Context, method, cursor string) (mcpwire.Message, error) {
		return u.runInSession(ctx, key, credential, func(x *exchange) (mcpwire.Message, error) {
			isModern = x.session.isModern()
			return x.sendRequest(ctx, mcpwire.NewListRequest(x.session.revision, method, cursor, credential))
		})
	})
	if isModern {
		tools = slices.DeleteFunc(tools, u.shouldSkipTool)
	}
	return tools, err
}

// shouldSkipTool reports whether revision 2026-07-28 requires a client to omit the tool, and logs the reason.
func (u *upstream) shouldSkipTool(definition jsontext.Value) bool {
	_, err := mcpproto.ParseParamHeaders(definition)
	if err != nil {
		var tool struct {
			Name string `json:"name"`
		}
		_ = json.Unmarshal(definition, &tool) // the warning is logged even if the name is missing
		slog.Warn("skipping an upstream tool with invalid header annotations", "connection", u.server.connectionID, "tool", tool.Name, "reason", err)
	}
	return err != nil
}

func (u *upstream) Call(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	return mcpwire.TraceCall(ctx, "tcp", call, u.sendCall)
}

// bindCall applies the callbacks and headers of call to the requests of x.
func (x *exchange) bindCall(call connectors.Call) {
	x.onProgress, x.onLog, x.onResponseHeaders, x.onListChanged = call.OnProgress, call.OnLog, call.OnResponseHeaders, x.requestRefresh
	if x.session.stream != nil && x.IsShared() { // a log message on a shared stream may concern another caller's call
		x.onLog = nil
	}
	x.policyHeaders = call.Headers.Clone()
	maps.DeleteFunc(x.policyHeaders, func(name string, _ []string) bool { return isProtocolHeader(name) })
}

func (u *upstream) sendCall(ctx context.Context, call connectors.Call) (result jsontext.Value, err error) {
	_, err = u.runInSession(ctx, u.newSessionKey(call.Credential), call.Credential, func(x *exchange) (mcpwire.Message, error) {
		if x.bindCall(call); call.Subscription != nil {
			result, err = x.subscribeToResource(ctx, call)
			return mcpwire.Message{}, err
		}
		if u.SupportsIdempotencyKeys() && call.ProviderKey != "" {
			x.requestHeaders.Set(u.idempotencyHeader, call.ProviderKey)
		}
		if x.session.isModern() {
			paramHeaders, err := mcpproto.ParseParamHeaders(call.Definition)
			if err != nil {
				return mcpwire.Message{}, &connectors.Failure{Effect: connectors.EffectNone, Code: "invalid_tool", Message: "The tool cannot be called: " + err.Error()}
			}
			if name := mcpwire.GetTargetName(call); name != "" {
				x.requestHeaders.Set(mcpproto.NameHeader, mcpproto.EncodeHeaderValue(name))
			}
			paramHeaders.SetHeaders(x.requestHeaders, call.Arguments)
		}
		finishInputs := x.routeInputs(ctx, call)
		response, err := x.sendRequest(ctx, mcpwire.NewCallToolRequest(ctx, x.session.revision, call))
		if finishInputs(err); err == nil {
			response.Revision = x.session.revision
			result, err = mcpwire.ParseToolResult(u.limits, response)
		}
		if task, isTask := errors.AsType[*connectors.Task](err); isTask {
			x.bindTask(task)
		}
		return response, err
	})
	return result, err
}
