package mcp

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"

	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

const (
	// firstErrorResultRevision is the oldest revision in which a rejected or failed tools/call is an isError result.
	// Many clients do not show a JSON-RPC error to the model.
	firstErrorResultRevision = "2025-06-18"

	errorMetaKey = "toolgate/error"
)

// encodeErrorResult returns an isError result. It has no structuredContent, which a client would validate against the tool's outputSchema.
func (e resultEncoder) encodeErrorResult(message, retryAdvice string, data errorData) jsontext.Value {
	result := e.newTextResult(formatErrorText(message, retryAdvice, data.ReasonCode), true)
	result.Meta.Error = &data
	return jsonapi.MustMarshal(result)
}

func formatErrorText(message, retryAdvice, reasonCode string) string {
	if message = strings.TrimSpace(message); strings.TrimRight(message, ".!?") == message {
		message += "."
	}
	return fmt.Sprintf("%s %s (Reason code: %s)", message, retryAdvice, reasonCode)
}

// encodeCallErrorResult returns the isError result of a call that did not succeed.
// providerResult is the error response of a provider that is not an MCP server, or nil.
func (e resultEncoder) encodeCallErrorResult(inv *invocation.Invocation, providerResult [][]byte) [][]byte {
	data, retryAdvice := newCallErrorData(inv), getRetryAdvice(inv)
	if inv.HasIdempotencyKey && !inv.NoEffect {
		retryAdvice += " A request with the same idempotency key returns this outcome again."
	}
	if providerResult == nil {
		return [][]byte{e.encodeErrorResult(inv.Error.Message, retryAdvice, data)}
	}
	data.Details = nil // providerResult contains them
	return appendNotice(providerResult, formatErrorText(inv.Error.Message, retryAdvice, data.ReasonCode), errorMetaKey, data)
}

// getRetryAdvice returns the text that reports to a model whether the unsuccessful call inv ran, and whether a retry can succeed.
func getRetryAdvice(inv *invocation.Invocation) string {
	switch failure := inv.Error; {
	case failure.Code == invocation.CodeOutcomeUnknown, failure.Code == invocation.CodeResultUnreadable, failure.Code == invocation.CodeResultWithheld:
		return "Do not retry automatically: a retry could repeat the effect."
	case failure.Code == invocation.CodeDeclined:
		return "The call did not run. Do not retry it or attempt the same action another way, unless the user asks you to."
	case inv.Status == invocation.Expired:
		return "The call did not run. A retry creates a new approval request."
	case inv.Status == invocation.Cancelled:
		return "A retry is a new call."
	case inv.Status == invocation.RateLimited:
		return "The call did not run. A retry can succeed after the limit's current window ends."
	case inv.Status == invocation.Denied:
		return "The call was denied and did not run. An unchanged retry will be denied too, until the cause is resolved."
	case failure.Retryable:
		return "The failure may be temporary, so a retry can succeed."
	case inv.NoEffect:
		return "The call had no effect. An unchanged retry will fail too, until the cause is resolved."
	default:
		return "The upstream received the call and reported this failure. An unchanged retry is unlikely to succeed."
	}
}

// convertRejection returns an isError result for the error of a tools/call that was not admitted, if the revision uses error results.
// A malformed request, an unknown tool and an overload remain protocol errors, and are returned unchanged.
func (r request) convertRejection(err error) (reply, error) {
	apiErr := apierror.From(err)
	if !r.encoder.usesErrorResults || apiErr == nil || apiErr.Kind != apierror.KindInBand || apiErr.Code == "tool_not_found" {
		return reply{}, err
	}
	if apiErr.Code == invocation.CodeInvalidInputState || apiErr.Code == invocation.CodeInvalidInputResponse { // the client's error, not the model's
		return reply{}, err
	}
	retryAdvice := "Nothing ran. An unchanged retry will be rejected too."
	if apiErr.Code == "invalid_parameters" {
		retryAdvice = "Nothing ran. Correct the arguments and retry."
	}
	return r.newResultReply(r.encoder.encodeErrorResult(apiErr.Error(), retryAdvice, newErrorData(apiErr))), nil
}
