package invocation

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/redact"
)

var formRequests = map[string]mcpproto.Elicitation{"name": {UnknownMembers: jsontext.Value(`{"message":"Name?"}`)}}

// claimWithElicitor returns a claimed call whose caller has declared form mode.
func (f *fixture) claimWithElicitor() (*call, *elicitor) {
	c := f.claimWrite("on")
	c.ElicitationModes = mcpproto.FormMode
	_, el, finish := f.Executor.newCallContext(context.Background(), c, redact.NewScrubber(nil))
	f.t.Cleanup(finish)
	return c, el.(*elicitor)
}

func TestSuspendedTimeDoesNotCountTowardTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		startedAt, timeout := time.Now(), newSuspendableTimeout(context.Background(), time.Minute)
		derived, cancel := context.WithCancel(timeout)
		defer cancel()
		time.Sleep(20 * time.Second)
		resume := timeout.suspend(time.Hour)
		time.Sleep(5 * time.Minute)
		resume()
		<-derived.Done()
		assert.Equal(t, 6*time.Minute, time.Since(startedAt))
		assert.Equal(t, context.DeadlineExceeded, derived.Err())
	})
}

func TestElicitationIsBounded(t *testing.T) {
	f := newFixture(t)
	c, el := f.claimWithElicitor()
	excessRequests := map[string]mcpproto.Elicitation{}
	for i := range maxRequestsPerRound + 1 {
		excessRequests[fmt.Sprint(i)] = mcpproto.Elicitation{}
	}
	for expected, requests := range map[string]map[string]mcpproto.Elicitation{
		"more than 16":     excessRequests,
		"exceed":           {strings.Repeat("k", maxInputBytes): {}},
		"has not declared": {"url": {Mode: "url"}},
	} {
		_, err := el.Elicit(t.Context(), requests)
		assert.ErrorContains(t, err, expected)
	}

	el.waitDuration = InputTimeout
	_, err := el.Elicit(t.Context(), formRequests)
	assert.ErrorContains(t, err, "did not respond within 10 minutes")
	inv := f.requireState(c.ID, Executing, "", "call_allowed", "input_requested", "input_cancelled")
	assert.False(t, inv.IsInputOpen())

	// The caller's late response is discarded, and its retry still gets a handle.
	responses := map[string]connectors.InputResponse{"name": {Result: jsontext.Value(`{"action":"accept"}`)}}
	handle, err := f.Submitter.ResumeCall(t.Context(), f.agent, f.Submitter.formatInputState(c.ID, 1, c.TokenID), responses, func(*Invocation) bool { return true })
	require.NoError(t, err)
	handle.Close()
	assert.Equal(t, InputCancelled, handle.InputStatus)

	el.inv.InputRound = maxInputRounds
	_, err = el.Elicit(t.Context(), formRequests)
	assert.ErrorContains(t, err, "32 rounds")
}

func TestCrashDuringElicitationIsNotResent(t *testing.T) {
	f := newFixture(t)
	f.upstream.deduplicates = true
	c, el := f.claimWithElicitor()
	el.inv.InputRound = 1
	require.NoError(t, el.openRound(t.Context(), []byte(`{}`), 1))

	f.advanceClock(c.ID, time.Minute)
	_, err := f.Store.runTransition(t.Context(), c.ID, true, func(c *call) error {
		c.leaseExtended = true
		return f.Executor.advanceCall(t.Context(), c)
	})
	require.NoError(t, err)
	f.requireState(c.ID, Failed, CodeOutcomeUnknown, "call_allowed", "input_requested", "call_failed")
	assert.Empty(t, f.upstream.getCalls())
	f.waitUntilSQL(`SELECT sealed_input_request IS NULL FROM invocations WHERE id = $1`, c.ID)
}
