package mcpwire

import (
	"context"
	"encoding/json/jsontext"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"toolgate/connectors"
	"toolgate/internal/platform/mcpproto"
)

// channelElicitor responds to each request with the next result that it receives.
type channelElicitor chan string

func (e channelElicitor) Elicit(context.Context, map[string]mcpproto.Elicitation) (map[string]connectors.InputResponse, error) {
	return map[string]connectors.InputResponse{legacyInputKey: {Result: jsontext.Value(<-e)}}, nil
}

func (channelElicitor) NewCompletionFunc(string) func() { return func() {} }

func sendElicitRequest(router *InputRouter, id string) <-chan string {
	response := make(chan string, 1)
	router.HandleMessage(Message{ID: jsontext.Value(id), Method: mcpproto.ElicitMethod, Params: jsontext.Value(`{}`)}, func(data []byte, _ http.Header) { response <- string(data) })
	return response
}

func TestSharedRouterRelaysOnlyForASingleCall(t *testing.T) {
	router, elicitor := &InputRouter{IsShared: true}, make(channelElicitor, 1)
	assert.Contains(t, <-sendElicitRequest(router, "1"), `"error"`)
	router.AddCall(t.Context(), elicitor)
	other := router.AddCall(t.Context(), nil)
	assert.Contains(t, <-sendElicitRequest(router, "2"), "its caller is unknown")

	other.Remove(nil)
	elicitor <- `{"action":"decline"}`
	assert.JSONEq(t, `{"jsonrpc":"2.0","id":3,"result":{"action":"decline"}}`, <-sendElicitRequest(router, "3"))

	router.AddCall(t.Context(), nil).Remove(&connectors.Failure{Code: connectors.CodeTimeout})
	assert.Contains(t, <-sendElicitRequest(router, "4"), "its caller is unknown", "the call that timed out may still be running")
}

func TestConcurrentCallsOfOneCallerEachRelayARequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		router, older, newer := &InputRouter{}, make(channelElicitor), make(channelElicitor)
		router.AddCall(t.Context(), older)
		newerCall := router.AddCall(t.Context(), newer)
		first, second := sendElicitRequest(router, "1"), sendElicitRequest(router, "2")
		removed := make(chan bool, 1)
		go func() { newerCall.Remove(nil); removed <- true }()
		older <- `"second"`
		assert.Contains(t, <-second, "second")
		synctest.Wait()
		assert.Empty(t, removed, "the first request may belong to the older call")
		newer <- `"first"`
		assert.Contains(t, <-first, "first")
		<-removed
	})
}

func TestRouterBoundsPendingRejections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		router, unblock := &InputRouter{}, make(chan struct{})
		var sendCount atomic.Int64
		for range 10 * maxPendingRejections {
			router.HandleMessage(Message{ID: jsontext.Value("1"), Method: mcpproto.ElicitMethod}, func([]byte, http.Header) { sendCount.Add(1); <-unblock })
		}
		synctest.Wait()
		assert.EqualValues(t, maxPendingRejections, sendCount.Load())

		elicitor := make(channelElicitor, 1)
		elicitor <- `{"action":"decline"}`
		router.AddCall(t.Context(), elicitor)
		assert.Contains(t, <-sendElicitRequest(router, "2"), "decline", "a caller's result is never discarded")
		close(unblock)
	})
}
