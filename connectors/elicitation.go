package connectors

import (
	"context"
	"encoding/json/jsontext"
	"net/http"

	"toolgate/internal/platform/mcpproto"
)

// Values of Failure.Code for input that an upstream requested and did not get.
const (
	CodeInputRequired  = "upstream_input_required" // the request cannot be relayed to the caller
	CodeInputCancelled = "input_cancelled"         // the caller disconnected, cancelled or did not respond before the timeout, or the call is no longer allowed
)

// MaxElicitationIDBytes bounds the ID of a URL elicitation whose completion is relayed.
const MaxElicitationIDBytes = 256

// Elicitor relays an upstream's elicitation requests to the caller of one call. It is safe for concurrent use.
type Elicitor interface {
	// Elicit blocks until the caller has responded to each of requests, and returns the responses under the same keys.
	// The timeout of the call is suspended meanwhile. An error is a *Failure with CodeInputRequired or CodeInputCancelled.
	Elicit(ctx context.Context, requests map[string]mcpproto.Elicitation) (map[string]InputResponse, error)
	// NewCompletionFunc returns a function that notifies the caller that a URL elicitation has completed. It may be called after the call.
	NewCompletionFunc(elicitationID string) func()
}

// InputResponse is a caller's response to an elicitation request. Exactly one of Result and Error is set.
type InputResponse struct {
	Result jsontext.Value `json:"result,omitzero"`
	Error  jsontext.Value `json:"error,omitzero"` // a JSON-RPC error
	// CredentialHeaders, if not nil, replace Credential.Headers in the request that sends the response, because a token may expire during the wait.
	CredentialHeaders http.Header `json:"-"`
}

// Continuation is the state that a call repeats after an upstream returned input_required.
type Continuation struct {
	RequestState   *string                   `json:"requestState,omitzero"`
	InputResponses map[string]jsontext.Value `json:"inputResponses,omitzero"`
}

// GetDeclaredModes returns the elicitation modes that a session for credential declares: those of its caller, so that the upstream
// uses its fallback for a caller who cannot respond. Discovery and a shared session declare all modes, so that every tool is listed.
func (s SessionSettings) GetDeclaredModes(credential Credential) mcpproto.ElicitationModes {
	if s.GetSessionOwner(credential) == (Caller{}) {
		return mcpproto.AllElicitationModes
	}
	return credential.ElicitationModes
}
