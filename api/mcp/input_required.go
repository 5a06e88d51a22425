package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// urlKeyPrefix starts the keys of the input requests that represent an upstream's mcpproto.CodeURLElicitationRequired.
const urlKeyPrefix = "toolgate/url/"

// nextRoundTimeout bounds the wait of tasks/update for a round to open.
const nextRoundTimeout = 2 * time.Second

var errURLDeclined = apierror.New(apierror.KindInBand, "input_declined", "The user did not open the URL that the upstream requires, so the call was not repeated")

type inputRequests map[string]mcpproto.InputRequest[mcpproto.Elicitation]

// inputRequiredResult requires a modern client to retry its request with inputResponses.
type inputRequiredResult struct {
	ResultType    string        `json:"resultType"`
	InputRequests inputRequests `json:"inputRequests"`
	RequestState  string        `json:"requestState,omitzero"`
	Meta          resultMeta    `json:"_meta"`
}

// newInputRequests converts elicitations to the modern revision, and prepends keyPrefix to each key.
func newInputRequests(elicitations map[string]mcpproto.Elicitation, keyPrefix string) inputRequests {
	requests := inputRequests{}
	for key, elicitation := range elicitations {
		elicitation.ID = ""
		requests[keyPrefix+key] = mcpproto.InputRequest[mcpproto.Elicitation]{Method: mcpproto.ElicitMethod, Params: elicitation}
	}
	return requests
}

func (r request) newInputRequiredReply(requests inputRequests, state string) reply {
	return r.newResultReply(jsonapi.MustMarshal(inputRequiredResult{ResultType: "input_required", InputRequests: requests, RequestState: state, Meta: r.encoder.newResultMeta()}))
}

// listInputResponses returns the inputResponses of r whose keys start with keyPrefix, without that prefix.
func (r request) listInputResponses(keyPrefix string) (responses map[string]connectors.InputResponse) {
	for prefixedKey, result := range r.params.InputResponses {
		if key, found := strings.CutPrefix(prefixedKey, keyPrefix); found {
			if responses == nil {
				responses = map[string]connectors.InputResponse{}
			}
			responses[key] = connectors.InputResponse{Result: result}
		}
	}
	return responses
}

// submitEarlyResponses responds to the first round of a call from a request that has all the responses and no requestState,
// as an upstream without state allows. It reports whether it did.
func submitEarlyResponses(r request, handle *invocation.Handle, input *invocation.Input) bool {
	responses := r.listInputResponses("")
	for key := range input.Requests {
		if _, found := responses[key]; !found || input.Round != 1 {
			return false
		}
	}
	isAccepted, _ := handle.SubmitInputResponses(r.Context(), r.Actor, input.Round, responses) // after an error, the client gets an input_required result
	return isAccepted
}

// getTaskKeyPrefix makes the key of a request unique and constant for the lifetime of its task, as the tasks extension requires.
func getTaskKeyPrefix(firstRound int) string { return strconv.Itoa(firstRound) + "/" }

// addTaskInput sets the status of t to input_required if its call has an open round that the client can receive.
func addTaskInput(r request, handle *invocation.Handle, t *task) error {
	if !handle.IsInputOpen() {
		return nil
	}
	input, err := handle.ReadInput(r.Context(), r.getElicitationModes())
	if input != nil {
		t.Status, t.InputRequests = "input_required", newInputRequests(input.Requests, getTaskKeyPrefix(input.FirstRound))
	}
	return err
}

// updateTask submits the responses of tasks/update, and ignores those whose request is no longer open.
// A partial response ends its round, so updateTask then waits for the round that repeats the other requests.
func updateTask(r request, handle *invocation.Handle) error {
	for handle.WatchesInput = true; handle.InputRound > 0; {
		if handle.WaitFor(r.Context(), nextRoundTimeout); !handle.HasUnreadInput() {
			break
		}
		input, err := handle.ReadInput(r.Context(), mcpproto.AllElicitationModes)
		if err != nil {
			return err
		} else if input == nil { // a concurrent update ended the round
			continue
		}
		responses := r.listInputResponses(getTaskKeyPrefix(input.FirstRound))
		maps.DeleteFunc(responses, func(key string, _ connectors.InputResponse) bool {
			_, isOpen := input.Requests[key]
			return !isOpen
		})
		if len(responses) == 0 {
			break
		}
		if isAccepted, err := handle.SubmitInputResponses(r.Context(), r.Actor, input.Round, responses); err != nil || isAccepted && len(responses) == len(input.Requests) {
			return err
		}
	}
	return nil
}

// newURLRequiredReply relays an upstream's mcpproto.CodeURLElicitationRequired to a client that declared URL mode.
// That error has completed the call, so the client's retry is a new call.
func (r request) newURLRequiredReply(handle *invocation.Handle) (_ reply, found bool) {
	if handle.ErrorCode != connectors.CodeRPCError || !r.getElicitationModes().Contains(mcpproto.URLMode) {
		return reply{}, false
	}
	var upstreamErr mcpproto.Error[struct {
		Elicitations   []mcpproto.Elicitation `json:"elicitations"`
		UnknownMembers jsontext.Value         `json:",embed"`
	}]
	if json.Unmarshal(handle.Error.Details, &upstreamErr) != nil || upstreamErr.Code != mcpproto.CodeURLElicitationRequired {
		return reply{}, false
	}
	if !r.isModern() {
		return newReply(http.StatusOK, r.message.ID, "error", jsonapi.MustMarshal(upstreamErr)), true
	}
	elicitations := map[string]mcpproto.Elicitation{}
	for i, elicitation := range upstreamErr.Data.Elicitations {
		if elicitation.GetMode() == mcpproto.URLMode {
			elicitations[strconv.Itoa(i)] = elicitation
		}
	}
	// The wait tool and an idempotency key return the same stored error for every retry.
	isStoredError := (handle.Replayed || r.params.Name == gateway.WaitToolName) && r.listInputResponses(urlKeyPrefix) != nil
	return r.newInputRequiredReply(newInputRequests(elicitations, urlKeyPrefix), ""), len(elicitations) > 0 && !isStoredError
}

// checkURLResponses rejects the retry after newURLRequiredReply unless the user agreed to open every URL.
func (r request) checkURLResponses() error {
	for _, response := range r.listInputResponses(urlKeyPrefix) {
		if mcpproto.ParseElicitationAction(response.Result) != "accept" {
			return errURLDeclined
		}
	}
	return nil
}
