package invocation

import (
	"encoding/json/jsontext"

	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/redact"
)

// maxBufferedLogs bounds the log messages that a slow client has not read. The oldest is discarded.
const maxBufferedLogs = 64

func getLogKey(id string) string { return id + "/logs" }

// newLogPublisher returns the connectors.Call.OnLog of the call id. It is nil unless a request in this process is waiting for log messages.
func (e *Executor) newLogPublisher(id string, scrubber *redact.Scrubber, filters *resultFilters) func(jsontext.Value) {
	if !e.hub.IsWatched(getLogKey(id)) {
		return nil
	}
	return func(params jsontext.Value) {
		if params.Kind() != '{' || len(params) > limits.SmallPayloadBytes {
			return
		}
		if params = filters.filterMessage(scrubber.ScrubJSON(params), logLayout); params != nil {
			e.hub.PublishLocal(getLogKey(id), params)
		}
	}
}

// logRelay passes a call's log messages to Request.OnLog. The zero value receives none.
type logRelay struct {
	onLog    func(jsontext.Value)
	watcher  *pubsub.Watcher
	messages chan any
}

func (h *Handle) watchLogs(onLog func(jsontext.Value)) {
	if onLog != nil {
		watcher := h.submitter.hub.WatchBuffered(maxBufferedLogs, getLogKey(h.ID))
		h.logs = logRelay{onLog: onLog, watcher: watcher, messages: watcher.C}
	}
}

func (l logRelay) relayMessage(message any) {
	if params, ok := message.(jsontext.Value); ok {
		l.onLog(params)
	}
}

// flush relays the buffered messages.
func (l logRelay) flush() {
	for range len(l.messages) {
		l.relayMessage(<-l.messages)
	}
}

func (l logRelay) close() {
	if l.watcher != nil {
		l.watcher.Close()
	}
}
