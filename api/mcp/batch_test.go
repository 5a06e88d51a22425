package mcp

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/execution/invocation"
)

func TestWithheldErrorAdvisesWaitToolOnlyForCall(t *testing.T) {
	limitErr := errors.New("limit reached")
	listErr := newWithheldError(nil, limitErr)
	assert.Contains(t, listErr.Message, "Retry it unchanged")
	assert.Equal(t, errorData{ReasonCode: "reply_withheld", Retryable: true, RetryAfterMs: 1000}, listErr.Data)

	call := &invocation.Handle{Invocation: &invocation.Invocation{ID: "inv_1", Status: invocation.Succeeded, EndedAt: new(time.Now())}}
	callErr := newWithheldError(call, limitErr)
	assert.Contains(t, callErr.Message, `call toolgate_wait with {"invocationId": "inv_1"}`)
	assert.NotContains(t, callErr.Message, "Retry it")
	assert.Equal(t, errorData{ReasonCode: "reply_withheld", InvocationID: "inv_1"}, callErr.Data)

	call.UnkeyedDuplicate = true
	duplicateErr := newWithheldError(call, limitErr)
	assert.Contains(t, duplicateErr.Message, "This request did not run the tool again.")
	assert.Equal(t, call.GetReplay(), duplicateErr.Data.Replay)
}
