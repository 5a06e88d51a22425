package invocation

import (
	"context"
	"crypto/subtle"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// Reason codes for rejected input.
const (
	CodeInvalidInputState    = "invalid_request_state"
	CodeInvalidInputResponse = "invalid_input_response"
)

// ErrInvalidInputState rejects a state that was altered, or that belongs to another caller or request.
var ErrInvalidInputState = apierror.New(apierror.KindInvalid, CodeInvalidInputState, "The requestState was not issued to this caller for this request and these arguments")

// Input is an open round of elicitation requests.
type Input struct {
	Round int
	State string // identifies the round to OpenInputHandle
	roundRequests[map[string]mcpproto.Elicitation]
}

// roundRequests is the sealed content of a round.
type roundRequests[Requests any] struct {
	FirstRound int      `json:"firstRound"` // less than the round's number if it resends requests that had no response
	Requests   Requests `json:"requests"`
}

// IsInputOpen reports whether the call is waiting for its caller's input.
func (inv *Invocation) IsInputOpen() bool {
	return inv.Status == Executing && (inv.InputStatus == InputPending || inv.InputStatus == InputDelivered)
}

// HasUnreadInput reports whether a round is open that this handle has neither read nor responded to.
func (h *Handle) HasUnreadInput() bool { return h.IsInputOpen() && h.InputRound > h.readRound }

// formatInputState returns the state of a round. Its MAC binds it to the token that submitted the call.
func (s *Submitter) formatInputState(id string, round int, tokenID ids.UUID) string {
	return fmt.Sprintf("%s.%d.%s", id, round, s.keys.HashStrings("input-state", id, strconv.Itoa(round), string(tokenID)))
}

// OpenInputHandle returns a Handle for the call of state, which is an Input.State, and the number of its round.
func (s *Submitter) OpenInputHandle(ctx context.Context, actor access.Actor, state string) (_ *Handle, round int, _ error) {
	id, rest, _ := strings.Cut(state, ".")
	roundText, _, _ := strings.Cut(rest, ".")
	round, _ = strconv.Atoi(roundText)
	if subtle.ConstantTimeCompare([]byte(state), []byte(s.formatInputState(id, round, actor.TokenID))) != 1 {
		return nil, 0, ErrInvalidInputState
	}
	handle, err := s.OpenHandle(ctx, actor, id)
	if apierror.IsNotFound(err) {
		err = ErrInvalidInputState
	}
	return handle, round, err
}

// ResumeCall submits responses for the round of state, if isSameRequest accepts its call. If that round was cancelled, responses is
// discarded, and the caller gets the call's outcome as usual. It returns an error if the round already has responses.
func (s *Submitter) ResumeCall(ctx context.Context, actor access.Actor, state string, responses map[string]connectors.InputResponse, isSameRequest func(*Invocation) bool) (*Handle, error) {
	handle, round, err := s.OpenInputHandle(ctx, actor, state)
	if err != nil {
		return nil, err
	}
	isAccepted := false
	if !isSameRequest(handle.Invocation) {
		err = ErrInvalidInputState
	} else if isAccepted, err = handle.SubmitInputResponses(ctx, actor, round, responses); err == nil && !isAccepted {
		err = handle.reloadInvocation(ctx)
	}
	if err == nil && !isAccepted && (round != handle.InputRound || handle.InputStatus == InputAnswered) {
		err = apierror.New(apierror.KindInvalid, CodeInvalidInputState, "The requestState has already been used, so this request had no effect on the call %s", handle.ID)
	}
	if err != nil {
		handle.Close()
		return nil, err
	}
	return handle, nil
}

// ReadInput returns the open round and marks it as delivered. It returns nil if that round has ended, or needs a mode that is not in modes.
func (h *Handle) ReadInput(ctx context.Context, modes mcpproto.ElicitationModes) (*Input, error) {
	s, input := h.submitter, &Input{Round: h.InputRound}
	sealed, err := db.QueryValue[[]byte](ctx, s.pool, `SELECT (SELECT sealed_input_request FROM invocations WHERE id = $1 AND input_round = $2)`, h.ID, input.Round)
	if err != nil {
		return nil, err
	} else if sealed == nil {
		h.readRound = input.Round
		return nil, nil
	}
	plaintext, err := s.keys.Unseal(getInputRequestAAD(h.ID, input.Round), sealed)
	if err == nil {
		err = json.Unmarshal(plaintext, &input.roundRequests)
	}
	if err != nil || !supportsRequests(modes, input.Requests) {
		return nil, err
	}
	if h.InputStatus == InputPending {
		_, err = s.pool.Exec(ctx, `UPDATE invocations SET input_status = 'delivered' WHERE id = $1 AND input_round = $2 AND input_status = 'pending'`, h.ID, input.Round)
	}
	h.readRound, input.State = input.Round, s.formatInputState(h.ID, input.Round, h.TokenID)
	h.UnkeyedDuplicate, h.Superseded = false, false // the outcome will follow from the response to this request
	return input, err
}

// SubmitInputResponses ends round with responses, and reports whether it was still open. The next round repeats the requests that have no response.
func (h *Handle) SubmitInputResponses(ctx context.Context, actor access.Actor, round int, responses map[string]connectors.InputResponse) (isAccepted bool, _ error) {
	if round != h.InputRound || !h.IsInputOpen() {
		return false, nil
	}
	encoded := jsonapi.MustMarshal(responses)
	if len(encoded) > maxInputBytes {
		return false, apierror.New(apierror.KindInvalid, CodeInvalidInputResponse, "The responses to a round of elicitation exceed %d bytes", maxInputBytes)
	}
	actions, err := listInputActions(responses)
	if err != nil {
		return false, err
	}
	batch := &pgx.Batch{}
	queueRoundCompletion(batch, h.Invocation, InputAnswered, h.submitter.keys.Seal(getInputResponseAAD(h.ID, round), encoded))
	err = h.submitter.commitInputEvent(ctx, batch, h.Invocation, actor, "input_answered", "input_answered", inputDetails{Round: round, Actions: actions})
	if db.IsCASConflict(err) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	h.readRound = round
	return true, nil
}

// listInputActions returns the distinct actions of responses, or an error if a result has no valid action.
func listInputActions(responses map[string]connectors.InputResponse) (actions []string, _ error) {
	for _, response := range responses {
		if response.Error != nil {
			continue
		}
		action := mcpproto.ParseElicitationAction(response.Result)
		if action == "" {
			return nil, apierror.New(apierror.KindInvalid, CodeInvalidInputResponse, "A response to an elicitation request must be an object whose action is accept, decline or cancel")
		}
		actions = append(actions, action)
	}
	slices.Sort(actions)
	return slices.Compact(actions), nil
}

// CancelInput cancels the open round, if there is one, so that the upstream does not wait for a caller who will not respond.
func (h *Handle) CancelInput(ctx context.Context, actor access.Actor) {
	if h.IsInputOpen() {
		h.submitter.cancelRound(ctx, h.Invocation, actor, "caller_cancelled")
	}
}
