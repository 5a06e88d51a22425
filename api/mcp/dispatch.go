package mcp

import (
	"net/http"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/mcpproto"
)

var errMethodNotFound = apierror.New(apierror.KindNotFound, "method_not_found", "Method not found")

// method is an entry of the method table.
type method struct {
	serve func(request) (reply, error)
	// isLifecycle means that serve forwards the request to the SDK, so dispatch does not parse or validate it.
	isLifecycle bool
	// isExtension means that the method belongs to a protocol extension, which requires mcpproto.ModernRevision.
	isExtension bool
	// requiresName means that params.name must not be empty.
	requiresName bool
}

// initMethods builds the method table. A new capability adds its handler here, and is declared in newSDKHandler.
func (h *Handler) initMethods() {
	h.methods = map[string]method{}
	h.elicitation = &elicitationHandler{gateways: h.Gateways, invocations: h.Invocations, log: h.Log}
	h.lifecycle = &lifecycleHandler{gateways: h.Gateways, invocations: h.Invocations}
	h.lifecycle.registerMethods(h.methods)
	logging := &loggingHandler{levels: h.LogLevels}
	logging.registerMethods(h.methods)
	tools := &toolsHandler{gateways: h.Gateways, discovery: h.Discovery, invocations: h.Invocations, logging: logging, log: h.Log}
	tools.registerMethods(h.methods)
	entries := &entriesHandler{tools: tools}
	entries.registerMethods(h.methods)
	subscriptions := &subscriptionsHandler{entries: entries, invocations: h.Invocations, log: h.Log}
	subscriptions.registerMethods(h.methods)
	h.streams = &streamsHandler{snapshots: h.Snapshots, monitor: h.Monitor, digester: newListDigester(tools), subscriptions: subscriptions}
	h.streams.registerMethods(h.methods)
	(&tasksHandler{invocations: h.Invocations}).registerMethods(h.methods)
	h.lifecycle.sdk = newSDKHandler(h.Version, h.methods)
}

// handleMessage serves one JSON-RPC message, and converts an error to an error response.
func (h *Handler) handleMessage(x *exchange, data []byte) (response reply) {
	m, err := parseMessage(data)
	if err == nil {
		response, err = h.dispatch(request{exchange: x, message: m})
	} else if isElicitResponse(m) {
		response, err = h.elicitation.handleResponse(x, m.ID, data)
	}
	if err != nil {
		response = h.newErrorReply(x, m.ID, err)
	}
	// In a legacy revision, status 404 means that the client's session has expired.
	if response.status == http.StatusNotFound && !x.isModern() && x.Gin.GetHeader(mcpproto.SessionHeader) != "" {
		if response.status = http.StatusOK; len(m.ID) == 0 {
			response.status = http.StatusBadRequest // a rejected notification must have an error status
		}
	}
	return response
}

func (h *Handler) dispatch(r request) (_ reply, err error) {
	method, found := h.methods[r.message.Method]
	switch isNotification := len(r.message.ID) == 0; {
	case isNotification && strings.HasPrefix(r.message.Method, "notifications/"):
		return reply{status: http.StatusAccepted}, h.lifecycle.handleNotification(r)
	case !found, method.isExtension && !r.isModern(), method.isLifecycle && isNotification:
		return reply{}, errMethodNotFound
	case isNotification:
		return reply{}, newInvalidRequestError("Invalid request: %s needs an id", r.message.Method)
	case method.isLifecycle:
		return method.serve(r)
	}
	if r.params, err = parseParams(r.message); err != nil {
		return reply{}, err
	}
	if method.requiresName && r.params.Name == "" {
		return reply{}, newInvalidParamsError("params.name is required")
	}
	if response := h.lifecycle.validateWithSDK(r); !response.isValid {
		return response.toReply(r)
	}
	return method.serve(r)
}
