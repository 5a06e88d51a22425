package mcp

import (
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"runtime/debug"
	"sync"
	"time"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

const maxBatchSize = 50

// serveBatch serves the messages concurrently, so that their approval waits overlap.
func (h *Handler) serveBatch(x *exchange, body []byte) {
	var messages []jsontext.Value
	err := jsonapi.Unmarshal(body, &messages)
	if err == nil && (x.getRevision() != mcpproto.OldestServedRevision || len(messages) == 0 || len(messages) > maxBatchSize) {
		err = newInvalidRequestError("Invalid request: a batch has 1 to %d messages, and only revision %s has batches", maxBatchSize, mcpproto.OldestServedRevision)
	} else if err == nil && len(messages) > 1 {
		err = x.ReserveRequests(len(messages) - 1) // the HTTP request has already reserved one
	}
	if err == nil {
		err = checkBatchKey(x, messages)
	}
	if err != nil {
		x.writeReply(h.newErrorReply(x, nil, err))
		return
	}
	replies := make([]reply, len(messages))
	var waitGroup sync.WaitGroup
	var replyMu sync.Mutex
	for i, data := range messages {
		waitGroup.Go(func() {
			response := h.handleMessageWithRecovery(x, data)
			replyMu.Lock()
			defer replyMu.Unlock()
			replies[i] = h.bufferReply(x, data, response)
		})
	}
	waitGroup.Wait()

	var parts [][]byte
	var outcomes []invocation.Outcome
	separator := "["
	for _, response := range replies {
		if response.parts != nil {
			parts, separator = append(append(parts, []byte(separator)), response.parts...), ","
		}
		if response.outcome != nil {
			outcomes = append(outcomes, *response.outcome)
		}
	}
	if parts == nil {
		x.writeReply(reply{status: http.StatusAccepted})
		return
	}
	h.Invocations.WriteResults(x.Context(), outcomes, func() bool { return x.writeReply(reply{status: http.StatusOK, parts: append(parts, []byte("]"))}) })
}

// checkBatchKey rejects an Idempotency-Key header that would apply to more than one call.
// Keys derived from it would not match when one message is retried alone.
func checkBatchKey(x *exchange, messages []jsontext.Value) error {
	if len(x.Gin.Request.Header.Values("Idempotency-Key")) == 0 {
		return nil
	}
	callCount := 0
	for _, data := range messages {
		if m, _ := parseMessage(data); m.Method == gateway.CallAction || isEntryMethod(m.Method) { // an invalid message gets its own error later
			callCount++
		}
	}
	if callCount > 1 {
		return apierror.New(apierror.KindInvalid, "invalid_idempotency_key",
			`The Idempotency-Key header identifies one call, and this batch has %d, so none ran. Give each call its own key in params._meta["toolgate/idempotencyKey"]`, callCount)
	}
	return nil
}

// bufferReply reserves memory for a response that is buffered until the batch completes. If the limit is reached, it substitutes
// an error. The outcome is then not marked as returned, so a retry does not run a write again.
func (h *Handler) bufferReply(x *exchange, data []byte, response reply) reply {
	if err := x.ReserveResponseBytes(response.countBytes()); err != nil {
		m, _ := parseMessage(data) // only the ID is used
		return newWithheldError(response.call, err).toReply(m.ID, http.StatusOK)
	}
	return response
}

// newWithheldError returns the error that replaces a response because of limitErr. call is nil unless the response is a call's result.
// For a call it advises the wait tool: a retry fails with invocation.CodeSuperseded if another write of the batch was admitted later.
func newWithheldError(call *invocation.Handle, limitErr error) rpcError {
	const cause = "The request was served, but its response exceeds the memory limit of the batch."
	withheldErr := rpcError{Code: mcpproto.CodeServerError, Data: errorData{ReasonCode: "reply_withheld"}}
	if call == nil {
		withheldErr.Message = fmt.Sprintf("%s Retry it unchanged, outside a batch, to get the response. %s", cause, limitErr)
		withheldErr.Data.Retryable, withheldErr.Data.RetryAfterMs = true, time.Second.Milliseconds()
		return withheldErr
	}
	withheldErr.Message = fmt.Sprintf(`%s To get the result, call %s with {"invocationId": %q}, outside a batch. %s`, cause, gateway.WaitToolName, call.ID, limitErr)
	withheldErr.Data.InvocationID = call.ID
	return addReplayToError(withheldErr, call.GetReplay()) // the wait tool's result has no replay notice
}

// handleMessageWithRecovery is handleMessage for a separate goroutine, where the HTTP server does not recover panics.
func (h *Handler) handleMessageWithRecovery(x *exchange, data []byte) (response reply) {
	defer func() {
		if cause := recover(); cause != nil {
			response = h.newErrorReply(x, nil, fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
		}
	}()
	return h.handleMessage(x, data)
}
