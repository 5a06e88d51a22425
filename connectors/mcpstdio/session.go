package mcpstdio

import (
	"context"
	"encoding/json/jsontext"
	"io"
	"log/slog"
	"net/http"
	"os"
	"sync"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/httpcall"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

const (
	codeExited = "local_stdio_process_exited"
	// oneWayWriteTimeout bounds the write of a notification or a response.
	oneWayWriteTimeout = 10 * time.Second
)

var (
	errExitedBeforeResponse = &connectors.Failure{Code: codeExited, Message: "The stdio server exited before it responded"}
	errNotReading           = &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeRuntimeUnavailable, Retryable: true,
		Message: "The stdio server is not reading its input"}
)

// session implements JSON-RPC over a process's pipes. It supports any number of concurrent requests.
type session struct {
	stdin          *os.File
	writeLock      chan struct{} // a mutex whose acquisition can be cancelled
	output         *outputLog
	stopping       <-chan struct{} // closed when the process begins to exit
	exited         <-chan struct{} // closed once all of the server's output has been read
	onToolsChanged func()
	abort          func(error)
	server         mcpwire.ServerInfo // set by negotiateRevision

	inputs          mcpwire.InputRouter
	subscriptions   mcpwire.SubscriptionSet
	pendingRequests sync.Map // request ID to *pendingRequest
	logReceivers    sync.Map // see addLogReceiver
}

type pendingRequest struct {
	onProgress func(connectors.Progress)
	completed  chan struct{} // closed once requestResult is set
	consumed   chan struct{} // closed once sendRequest has returned
	requestResult
}

type requestResult struct {
	response  mcpwire.Message
	err       error
	byteCount int // the length of the response line
}

// sendRequest sends r once. A JSON-RPC error response is returned as an error.
func (s *session) sendRequest(ctx context.Context, r mcpwire.Request, onProgress func(connectors.Progress)) (_ mcpwire.Message, err error) {
	pending := &pendingRequest{onProgress: onProgress, completed: make(chan struct{}), consumed: make(chan struct{})}
	s.pendingRequests.Store(r.ID, pending)
	defer close(pending.consumed)
	defer s.pendingRequests.Delete(r.ID)
	if err := s.writeLine(ctx, r.Encode()); err != nil {
		return mcpwire.Message{}, err
	}
	select {
	case <-pending.completed:
	case <-s.exited:
		err = errExitedBeforeResponse
	case <-ctx.Done():
		err = &connectors.Failure{Code: connectors.CodeTimeout, Message: "The stdio server did not respond before the timeout"}
		if r.Method != "initialize" { // MCP forbids cancelling initialize
			go s.sendOneWay(mcpwire.NewCancelledNotification(r.ID).Encode())
		}
	}
	if !isClosed(pending.completed) {
		return mcpwire.Message{}, err
	}
	_ = limits.ReserveResponseBytes(ctx, pending.byteCount) // a received response is returned even if ctx is done
	return pending.response, pending.err
}

func (s *session) sendOneWay(message []byte) {
	ctx, cancel := context.WithTimeout(context.Background(), oneWayWriteTimeout)
	defer cancel()
	_ = s.writeLine(ctx, message) // if the server is not reading, its calls fail with their own errors
}

// writeLine sends one message as one line.
func (s *session) writeLine(ctx context.Context, line []byte) error {
	select {
	case s.writeLock <- struct{}{}:
		defer func() { <-s.writeLock }()
	case <-ctx.Done():
		return errNotReading
	}
	deadline, _ := ctx.Deadline()
	_ = s.stdin.SetWriteDeadline(deadline) // on a closed pipe, the write fails too
	writtenBytes, err := s.stdin.Write(append(line, '\n'))
	if err == nil {
		return nil
	}
	if writtenBytes > 0 {
		s.abort(errStoppedReading) // a partial message corrupts the stream
	}
	if writtenBytes == len(line) { // only the newline is missing, and the server may process the line at EOF
		return &connectors.Failure{Code: connectors.CodeDropped, Message: errNotReading.Message}
	}
	return errNotReading
}

// readMessages handles the messages on stdout until EOF.
func (s *session) readMessages(stdout io.Reader, maxBytes int64) {
	for line, isComplete := range iterateLines(stdout, maxBytes) {
		if !isComplete {
			s.rejectLine(line, false, httpcall.ToFailure(egress.NewTooLargeError(maxBytes)))
			continue
		}
		messages, err := mcpwire.ParseMessages(line)
		if err != nil || len(messages) == 0 || messages[0].Method == "" && messages[0].ID == nil {
			s.rejectLine(line, true, mcpwire.NewInvalidResponseFailure("is not JSON-RPC, or has a duplicate key"))
			continue
		}
		for _, m := range messages {
			s.handleMessage(m, len(line))
		}
	}
}

// rejectLine fails the pending request whose ID is in line. If there is none, it logs line.
func (s *session) rejectLine(line []byte, isComplete bool, cause error) {
	if !s.completeRequest(extractResponseID(line), requestResult{err: cause}) {
		s.output.recordLine(slog.LevelInfo, "stdout", line, isComplete)
	}
}

// completeRequest delivers result to request id, and reports whether that was pending.
// For a large result, it blocks the reader until the request has reserved memory for it.
func (s *session) completeRequest(id int64, result requestResult) bool {
	value, ok := s.pendingRequests.LoadAndDelete(id)
	if !ok {
		return false
	}
	pending := value.(*pendingRequest)
	pending.requestResult = result
	close(pending.completed)
	if result.byteCount > limits.SmallPayloadBytes {
		select {
		case <-pending.consumed:
		case <-s.stopping:
		}
	}
	return true
}

func (s *session) handleMessage(m mcpwire.Message, byteCount int) {
	if m.Method != "" && s.inputs.HandleMessage(m, func(response []byte, _ http.Header) { s.sendOneWay(response) }) {
		return
	}
	s.subscriptions.HandleNotification(m)
	progress, progressRequestID := m.ParseProgress()
	switch reply, isRequest := m.BuildReply(); {
	case isRequest:
		go s.sendOneWay(reply) // asynchronous, because the server may be blocked writing to stdout
	case m.IsListChanged():
		s.onToolsChanged()
	case m.Method == mcpproto.LogMethod:
		s.relayLog(m.Params)
	case progressRequestID != 0:
		if value, ok := s.pendingRequests.Load(progressRequestID); ok && value.(*pendingRequest).onProgress != nil {
			value.(*pendingRequest).onProgress(progress)
		}
	case m.Error != nil:
		s.completeRequest(mcpwire.ParseID(m.ID), requestResult{err: m.Error.ToFailure(), byteCount: byteCount})
	case m.Result != nil:
		s.completeRequest(mcpwire.ParseID(m.ID), requestResult{response: m, byteCount: byteCount})
	}
}

// negotiateRevision performs the handshake. It sends initialize first, because a legacy server may exit or hang
// on any other first message, whereas a server that supports only 2026-07-28 returns an error and continues.
func (s *session) negotiateRevision(ctx context.Context, initialize mcpwire.Request) (revision string, err error) {
	response, err := s.sendRequest(ctx, initialize, nil)
	if err == nil {
		s.server = mcpwire.ParseServerInfo(response.Result)
		if revision, err = mcpwire.ParseNegotiatedRevision(response.Result); err == nil {
			err = s.writeLine(ctx, mcpwire.NewInitializedNotification().Encode())
		}
		return revision, err
	}
	if mcpwire.AsFailure(err).Code == mcpwire.CodeRPCError {
		discoverResponse, discoverErr := s.sendRequest(ctx, mcpwire.NewDiscoverRequest(), nil)
		if discoverErr == nil && mcpwire.SupportsModernRevision(discoverResponse.Result) {
			s.server = mcpwire.ParseServerInfo(discoverResponse.Result)
			return mcpproto.ModernRevision, nil
		}
	}
	return "", err
}

// addLogReceiver registers the connectors.Call.OnLog of a running call, until remove is called.
func (s *session) addLogReceiver(onLog func(jsontext.Value)) (remove func()) {
	s.logReceivers.Store(&onLog, onLog)
	return func() { s.logReceivers.Delete(&onLog) }
}

// relayLog passes a log message to one running call. Over stdio, a message does not identify its request.
func (s *session) relayLog(params jsontext.Value) {
	s.logReceivers.Range(func(_, onLog any) bool {
		onLog.(func(jsontext.Value))(params)
		return false
	})
}
