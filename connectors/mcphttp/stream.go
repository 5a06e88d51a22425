package mcphttp

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"toolgate/connectors/httpcall"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/retry"
)

const (
	// defaultDrainTimeout bounds the wait for a stream's end after the response. A fully read stream lets the connection be reused.
	defaultDrainTimeout = 10 * time.Millisecond
	// maxIdleResumes is the maximum number of consecutive resumed streams without a new event.
	maxIdleResumes    = 3
	defaultRetryDelay = time.Second
	minRetryDelay     = 10 * time.Millisecond
)

var errStreamEnded = errors.New("the stream ended before the response")

// readStreamWithResume reads an event stream until the response. A legacy server may close a stream early and expect a GET
// for the remainder. That GET only retrieves the response, and never runs the request again.
func (x *exchange) readStreamWithResume(ctx context.Context, cancel func(), resp *http.Response, id int64) (mcpwire.Message, error) {
	// Some HTTP+SSE servers open a new stream for a POST, on which the response never arrives.
	events := &eventReader{maxEventBytes: x.limits.ResultBytes, retryDelay: defaultRetryDelay, stopsAtEndpoint: x.isHandshake}
	response, err := x.readStream(ctx, cancel, events, resp.Body, id)
	for idleResumeCount := 0; errors.Is(err, errStreamEnded); {
		resumeID := events.lastID
		if resumeID == "" || x.session.isModern() || idleResumeCount == maxIdleResumes || !retry.Sleep(ctx, max(events.retryDelay, minRetryDelay)) {
			return mcpwire.Message{}, httpcall.ToFailure(egress.NewInterruptedError(resp.Request))
		}
		response, err = x.resumeStream(ctx, cancel, events, id)
		if idleResumeCount++; events.lastID != resumeID {
			idleResumeCount = 0
		}
	}
	return response, err
}

// resumeStream reports a failed GET as errStreamEnded, because that failure does not indicate whether the call ran.
func (x *exchange) resumeStream(ctx context.Context, cancel func(), events *eventReader, id int64) (mcpwire.Message, error) {
	resp, err := x.sendHTTP(ctx, http.MethodGet, nil, http.Header{"Last-Event-Id": {events.lastID}})
	if err != nil {
		return mcpwire.Message{}, errStreamEnded
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK || !egress.IsEventStream(resp) {
		events.lastID = ""
		return mcpwire.Message{}, errStreamEnded
	}
	return x.readStream(ctx, cancel, events, resp.Body, id)
}

func (x *exchange) readStream(ctx context.Context, cancel func(), events *eventReader, stream io.Reader, id int64) (mcpwire.Message, error) {
	events.reset(stream)
	for {
		data, err := events.readEvent()
		if errors.Is(err, errEventTooLarge) {
			return mcpwire.Message{}, httpcall.ToFailure(egress.NewTooLargeError(events.maxEventBytes))
		} else if err != nil {
			return mcpwire.Message{}, errStreamEnded
		}
		messages, err := mcpwire.ParseMessages(data)
		if err != nil && data[0] != '{' {
			continue // a keep-alive such as "ping"
		} else if err != nil {
			return mcpwire.Message{}, mcpwire.NewInvalidResponseFailure("is not JSON-RPC, or has a duplicate key")
		}
		for _, m := range messages {
			if m.IsResponseTo(id) {
				x.drainStream(stream, cancel)
				return m, nil
			}
			x.handleServerMessage(ctx, m, id)
		}
	}
}

// handleServerMessage handles a notification or server request that precedes the response.
func (x *exchange) handleServerMessage(ctx context.Context, m mcpwire.Message, id int64) {
	if progress, requestID := m.ParseProgress(); requestID == id && x.onProgress != nil {
		x.onProgress(progress)
	}
	if m.Method == mcpproto.LogMethod && x.onLog != nil {
		x.onLog(m.Params)
	}
	if m.IsListChanged() && x.onListChanged != nil {
		x.onListChanged()
	}
	if x.session.inputs != nil {
		x.session.inputs.subscriptions.HandleNotification(m)
	}
	if x.inputs != nil && x.inputs.HandleMessage(m, new(*x).sendElicitResponse) { // a copy, because the response is sent concurrently
		return
	}
	if reply, ok := m.BuildReply(); ok {
		_ = x.sendOneWay(ctx, reply) // after an error, the end of the stream or the deadline still completes the call
	}
}

func (x *exchange) drainStream(stream io.Reader, cancel func()) {
	timer := time.AfterFunc(x.drainTimeout, cancel)
	defer timer.Stop()
	_, _ = io.Copy(io.Discard, stream)
}
