package mcp

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/telemetry"
)

// exchange is the state of one HTTP request. The messages of a batch share it, and modify only writer.
type exchange struct {
	*route.Request
	snapshot   *snapshot.Snapshot
	gateway    *gateway.Compiled
	encoder    resultEncoder
	writer     responseWriter
	receivedAt time.Time

	elicitation *elicitationHandler
}

func (h *Handler) newExchange(r *route.Request) *exchange {
	return &exchange{Request: r, writer: responseWriter{gin: r.Gin}, receivedAt: time.Now(), elicitation: h.elicitation}
}

// request is one JSON-RPC request of an exchange. It is passed by value, so that it is not heap-allocated.
type request struct {
	*exchange
	message mcpproto.Request
	params  params
	span    telemetry.ToolCallSpan     // set for tools/call
	repair  *toolschema.ArgumentRepair // set if the arguments of a tools/call were repaired
}

func (x *exchange) getRevision() string {
	return cmp.Or(x.Gin.GetHeader(mcpproto.VersionHeader), mcpproto.OldestServedRevision)
}

func (x *exchange) isModern() bool { return x.getRevision() >= mcpproto.ModernRevision }

func (x *exchange) requireAction(action string) error {
	if !x.gateway.AllowsAction(x.Actor.TokenID, action) {
		return apierror.New(apierror.KindInBand, "gateway_token_action_denied", "This token is not allowed to use %s", action)
	}
	return nil
}

func (x *exchange) newPendingRequest(id jsontext.Value) gateway.PendingRequest {
	return gateway.PendingRequest{TokenID: x.Actor.TokenID, SessionID: x.Gin.GetHeader(mcpproto.SessionHeader), RequestID: string(id)}
}

// newOutcome returns the outcome of inv. In a legacy revision it includes the key by which notifications/cancelled identifies r.
func (r request) newOutcome(inv *invocation.Invocation) *invocation.Outcome {
	outcome := &invocation.Outcome{Invocation: inv}
	if !r.isModern() {
		outcome.RequestKey, outcome.ReceivedAt = r.newPendingRequest(r.message.ID).GetKey(), r.receivedAt
	}
	return outcome
}

// newResultReply returns a successful response to r whose result is the concatenation of resultParts.
func (r request) newResultReply(resultParts ...[]byte) reply {
	return newReply(http.StatusOK, r.message.ID, "result", resultParts...)
}

func (x *exchange) writeReply(response reply) (delivered bool) {
	header := x.Gin.Writer.Header()
	maps.Copy(header, response.header)
	if x.gateway == nil || !x.gateway.HeaderPolicy.ResponseHeaders.ForwardMCPRequiredHeaders {
		header.Del(mcpproto.SessionHeader)
	} else if requestedRevision := x.Gin.GetHeader(mcpproto.VersionHeader); slices.Contains(mcpproto.ServedRevisions, requestedRevision) {
		header.Set(mcpproto.VersionHeader, requestedRevision)
	}
	return x.writer.writeReply(response)
}

// responseWriter writes the response as JSON, or as server-sent events once a notification or keep-alive has preceded the reply.
type responseWriter struct {
	gin *gin.Context

	mu            sync.Mutex
	isEventStream bool
}

// writeNotification sends a notification before the reply, if the client accepts text/event-stream.
func (w *responseWriter) writeNotification(notification []byte) {
	w.writeEvent(formatMessageEvent(notification))
}

func formatMessageEvent(message []byte) string {
	return "event: message\ndata: " + string(message) + "\n\n"
}

const keepAliveEvent = ": waiting\n\n"

// writeKeepAlive sends an SSE comment, so that the client and proxies do not time out.
func (w *responseWriter) writeKeepAlive() { w.writeEvent(keepAliveEvent) }

func (w *responseWriter) acceptsEventStream() bool {
	return strings.Contains(strings.Join(w.gin.Request.Header.Values("Accept"), ","), "text/event-stream")
}

func (w *responseWriter) writeEvent(event string) {
	if !w.acceptsEventStream() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.isEventStream {
		w.isEventStream = true
		w.gin.Header("Content-Type", "text/event-stream")
		w.gin.Header("X-Accel-Buffering", "no") // for nginx
	}
	_, _ = w.gin.Writer.WriteString(event) // a disconnect cancels the request context
	w.gin.Writer.Flush()
}

// writeReply writes response, and reports whether it was flushed to the connection.
func (w *responseWriter) writeReply(response reply) (delivered bool) {
	parts := response.parts
	if w.isEventStream {
		// A line break would terminate the data field. In JSON it can only be white space, so it is safe to replace.
		data := bytes.Join(parts, nil)
		for i, b := range data {
			if b == '\n' || b == '\r' {
				data[i] = ' '
			}
		}
		parts = [][]byte{[]byte("event: message\ndata: "), data, []byte("\n\n")}
	} else {
		w.writeHeaders(response)
	}
	for _, part := range parts {
		if _, err := w.gin.Writer.Write(part); err != nil {
			return false
		}
	}
	return route.Flush(w.gin) == nil
}

func (w *responseWriter) writeHeaders(response reply) {
	length := response.countBytes()
	w.gin.Header("Content-Length", strconv.Itoa(length))
	if length > 0 {
		w.gin.Header("Content-Type", "application/json")
	}
	route.SetChallenge(w.gin, response.status)
	route.SetRetryAfter(w.gin, response.retryAfter)
	w.gin.Status(response.status)
}
