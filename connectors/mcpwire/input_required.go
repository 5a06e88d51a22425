package mcpwire

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/retry"
)

const (
	// maxContinuations bounds the requests of a call after the first.
	maxContinuations = 10
	// continuationDelay precedes a continuation that has only a requestState, with which a server requests polling.
	continuationDelay = 250 * time.Millisecond

	samplingRejection = "Toolgate does not relay sampling or roots requests, so a tool that needs them cannot be used through it"
)

// inputRequiredError passes an input_required result to sendWithContinuations.
type inputRequiredError struct{ result jsontext.Value }

func (*inputRequiredError) Error() string { return "The upstream requested input" }

func newInputFailure(format string, args ...any) error {
	return newRejectedResponseFailure(connectors.CodeInputRequired, "The upstream requested input, but "+format, args...)
}

// sendWithContinuations calls send, and again once for each input_required result, with the caller's responses and the server's state.
func sendWithContinuations(ctx context.Context, call connectors.Call, send func(context.Context, connectors.Call) (jsontext.Value, error)) (jsontext.Value, error) {
	providerKey := call.ProviderKey
	result, err := send(ctx, call)
	for round := 1; err != nil; round++ {
		inputRequired, ok := errors.AsType[*inputRequiredError](err)
		if !ok {
			return nil, explainInputError(err, round > 1)
		}
		if round > maxContinuations {
			return nil, newInputFailure("the call has been continued %d times, which is the limit", maxContinuations)
		}
		if call, err = buildContinuation(ctx, call, inputRequired.result); err != nil {
			break
		}
		if providerKey != "" { // with the first key, a provider that deduplicates would repeat its first response
			call.ProviderKey = fmt.Sprintf("%s.%d", providerKey, round)
		}
		result, err = send(ctx, call)
	}
	return result, err
}

// explainInputError adjusts the error of a call's request for the input that the upstream may have requested before it.
func explainInputError(err error, isContinuation bool) error {
	failure, rpcErr := *AsFailure(err), AsRPCError(err)
	switch {
	case isContinuation && failure.Effect == connectors.EffectNone: // an earlier request may have had an effect
		failure.Effect, failure.Retryable = connectors.EffectErrorResponse, false
		failure.Message = "The call could not be continued after the upstream requested input: " + failure.Message
	case rpcErr != nil && rpcErr.Code == mcpproto.CodeMethodNotFound && strings.HasPrefix(rpcErr.Message, `method not found: "`):
		// When a handler returns the rejection of its own request, the Go SDK replaces the message with this one.
		failure.Message += ". This error can follow a rejected request of the server: " + samplingRejection
	default:
		return err
	}
	return &failure
}

// buildContinuation returns next with the Continuation that responds to result, and with the current headers of its credential.
func buildContinuation(ctx context.Context, next connectors.Call, result jsontext.Value) (connectors.Call, error) {
	var required struct {
		Requests map[string]mcpproto.InputRequest[mcpproto.Elicitation] `json:"inputRequests"`
		State    *string                                                `json:"requestState"`
	}
	if json.Unmarshal(result, &required) != nil || len(required.Requests) == 0 && (required.State == nil || *required.State == "") {
		return next, newInputFailure("its result has no valid inputRequests or requestState. The call was not sent again")
	}
	next.Continuation = connectors.Continuation{RequestState: required.State}
	if len(required.Requests) == 0 {
		if !retry.Sleep(ctx, continuationDelay) {
			return next, newInputFailure("the call's timeout expired")
		}
		return next, nil
	}
	elicitations := map[string]mcpproto.Elicitation{}
	for key, request := range required.Requests {
		if request.Method != mcpproto.ElicitMethod {
			return next, newInputFailure(samplingRejection)
		}
		elicitations[key] = request.Params
	}
	if next.Elicitor == nil {
		return next, newInputFailure("the caller does not support elicitation. The call was not sent again")
	}
	responses, err := next.Elicitor.Elicit(ctx, elicitations)
	next.Continuation.InputResponses = map[string]jsontext.Value{}
	for key, response := range responses {
		if response.Error != nil { // inputResponses cannot contain an error
			return next, &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeInputRequired, Details: jsonapi.MustMarshal(response),
				Message: "The upstream requested input, but the caller responded with an error"}
		}
		if next.Continuation.InputResponses[key] = response.Result; response.CredentialHeaders != nil {
			next.Credential.Headers = response.CredentialHeaders
		}
	}
	return next, err
}
