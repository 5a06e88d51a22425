package sessions

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/session"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// Completed is the response for a call that has a tool result.
type Completed struct {
	InvocationID string              `json:"invocationId"`
	Status       string              `json:"status" validate:"oneof=completed replayed"`
	Tool         string              `json:"tool"`
	Result       *session.Result     `json:"result"`
	Edited       *invocation.Edit    `json:"edited,omitzero"`
	Replay       *invocation.Replay  `json:"replay,omitzero"`
	Masked       *invocation.Masking `json:"masked,omitzero"`

	Repaired *toolschema.ArgumentRepair `json:"repaired,omitzero"`
}

func newCompletedResponse(handle *invocation.Handle, tool string, result *session.Result) Completed {
	response := Completed{InvocationID: handle.ID, Status: "completed", Tool: tool, Result: result, Edited: handle.GetAppliedEdit(), Replay: handle.GetReplay(), Masked: handle.GetMasking(), Repaired: handle.Repair}
	if handle.Replayed {
		response.Status = "replayed"
	}
	return response
}

// callErrorResponse is the response for an admitted call that has no tool result.
type callErrorResponse struct {
	route.ErrorBody
	InvocationID        string                 `json:"invocationId"`
	Tool                string                 `json:"tool"`
	Retryable           bool                   `json:"retryable"`
	Decision            policy.Effect          `json:"decision"`
	Explanation         string                 `json:"explanation"` // of the decision
	EffectiveProfileIDs []ids.UUID             `json:"effectiveProfileIds"`
	MatchedPolicyIDs    []ids.UUID             `json:"matchedPolicyIds"`
	RateLimitState      *policy.RateLimitState `json:"rateLimitState"`
	Edited              *invocation.Edit       `json:"edited,omitzero"`
	Replay              *invocation.Replay     `json:"replay,omitzero"`
	Masked              *invocation.Masking    `json:"masked,omitzero"`

	ActionRequestID ids.UUID   `json:"actionRequestId,omitzero"`
	IssueID         ids.UUID   `json:"issueId"`
	ArgumentsHash   string     `json:"argumentsHash,omitzero"`
	ExpiresAt       *time.Time `json:"expiresAt,omitzero"`
	Instructions    string     `json:"instructions,omitzero"`

	Repaired *toolschema.ArgumentRepair `json:"repaired,omitzero"`
}

func newCallErrorResponse(call *invocation.Handle, tool string) (status int, retryAfter time.Duration, body callErrorResponse) {
	decision := cmp.Or(call.Decision, &policy.Decision{})
	body = callErrorResponse{
		InvocationID: call.ID, Tool: tool, Decision: decision.Effect, Explanation: decision.Explanation,
		EffectiveProfileIDs: decision.EffectiveProfileIDs, MatchedPolicyIDs: decision.MatchedPolicyIDs,
		RateLimitState: decision.RateLimitState, ActionRequestID: call.ActionRequestID, IssueID: call.IssueID, Edited: call.GetAppliedEdit(), Replay: call.GetReplay(),
		Repaired: call.Repair, Masked: call.GetMasking(),
	}
	switch failure := call.GetError(); {
	case call.Status == invocation.AwaitingApproval:
		status, body.Code, body.Error = http.StatusConflict, "approval_required", decision.Explanation
		body.ArgumentsHash, body.ExpiresAt = call.ArgumentsHash, call.ExpiresAt
		body.Instructions = "The call requires approval, and runs when an approver approves it. Repeat this request unchanged to get its outcome."
	case failure == nil:
		status, retryAfter, body.Code, body.Error = http.StatusConflict, time.Second, "action_execution_in_progress", "The call has not completed yet."
		body.Retryable, body.Instructions = true, "Repeat this request unchanged to get its outcome."
		if call.Status == invocation.Deferred {
			body.Decision = policy.DeferRuntime
		}
	case call.Superseded:
		status, body.Code, body.Error = http.StatusConflict, failure.Code, failure.Message
	default:
		status, body.Code, body.Error, body.Retryable = getHTTPStatus(call.Invocation), failure.Code, failure.Message, failure.Retryable
		if failure.Code == invocation.CodeDeclined {
			body.Instructions = "An approver declined this call. Do not repeat it, or try to do the same thing another way."
		}
		if failure.Details != nil {
			body.Details = failure.Details
		}
		if limit := decision.RateLimitState; limit != nil {
			window := int64(limit.WindowSeconds)
			retryAfter = time.Duration(window-time.Now().Unix()%window) * time.Second
		}
	}
	body.ReasonCode = body.Code
	return status, retryAfter, body
}

// statusByCode maps error codes to HTTP statuses. Any other denial is 403, and any other failure is 502.
var statusByCode = map[string]int{
	policy.ReasonRateLimited:              http.StatusTooManyRequests,
	invocation.CodeDeclined:               http.StatusConflict,
	invocation.CodeExpired:                http.StatusConflict,
	invocation.CodeCancelled:              http.StatusConflict,
	invocation.CodeCallerRevoked:          http.StatusForbidden,
	invocation.CodeResultWithheld:         http.StatusForbidden,
	invocation.CodeInternalError:          http.StatusInternalServerError,
	invocation.CodeResultUnreadable:       http.StatusInternalServerError,
	"approved_tool_target_changed":        http.StatusConflict,
	"user_authorization_required":         http.StatusConflict,
	"organization_authorization_required": http.StatusConflict,
	"ambiguous_personal_grant":            http.StatusConflict,
	"oauth_refreshed_retry_required":      http.StatusConflict,
	"oauth_insufficient_scope":            http.StatusForbidden,
	catalog.CodeMissingSecret:             http.StatusUnprocessableEntity,
	catalog.CodeInvalidSecret:             http.StatusUnprocessableEntity,
	connectors.CodeRuntimeUnavailable:     http.StatusServiceUnavailable,
	invocation.CodeUnavailable:            http.StatusServiceUnavailable,
	connectors.CodeTimeout:                http.StatusGatewayTimeout,
}

func getHTTPStatus(call *invocation.Invocation) int {
	var unknown invocation.UnknownOutcomeDetails
	if call.ErrorCode == invocation.CodeOutcomeUnknown && json.Unmarshal(call.Error.Details, &unknown) == nil && unknown.Cause == connectors.CodeTimeout {
		return http.StatusGatewayTimeout
	}
	if call.Status == invocation.Denied {
		return cmp.Or(statusByCode[call.ErrorCode], http.StatusForbidden)
	}
	return cmp.Or(statusByCode[call.ErrorCode], http.StatusBadGateway)
}

// writeCallError writes the error for a call that was not admitted. The fields of apiErr.Details go at the top level, as in callErrorResponse.
func writeCallError(c *gin.Context, apiErr *apierror.Error) {
	if apiErr.Details == nil {
		route.WriteRESTError(c, apiErr)
		return
	}
	route.WriteError(c, apiErr, flattenedErrorBody{route.NewErrorBody(apiErr), jsonapi.MustMarshal(apiErr.Details)})
}

type flattenedErrorBody struct {
	route.ErrorBody
	DetailFields jsontext.Value `json:",embed"`
}
