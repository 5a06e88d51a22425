package invocation

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

const (
	// InputTimeout bounds the total time that one call waits for its caller's input.
	// Together with the maximum timeout of a connection, it must be less than the timeout of an activity.
	InputTimeout = 10 * time.Minute
	// inputDeliveryTimeout is how long a round waits for a request of its caller that can receive it.
	inputDeliveryTimeout = 20 * time.Second

	maxInputRounds      = 32
	maxRequestsPerRound = 16
	maxInputBytes       = 1 << 20 // for the requests of a round, and for its responses
)

// inputCancellations maps the reason code of each cancellation of a round to its explanation.
var inputCancellations = map[string]string{
	"input_timeout":     fmt.Sprintf("the caller did not respond within %d minutes", InputTimeout/time.Minute),
	"caller_absent":     "the caller was no longer waiting for the call",
	"caller_cancelled":  "the caller cancelled the request or disconnected",
	"request_withdrawn": "the request was withdrawn",
	"server_shutdown":   "Toolgate was shutting down",
	CodeInternalError:   "Toolgate could not store the request or read the response",
}

func getInputRequestAAD(id string, round int) string {
	return fmt.Sprintf("%s/input-request/%d", id, round)
}
func getInputResponseAAD(id string, round int) string {
	return fmt.Sprintf("%s/input-response/%d", id, round)
}

// elicitor is the connectors.Elicitor of one claim. It stores each round of requests in the call's row, and waits until a Handle,
// in any process, has stored the responses (input.go).
type elicitor struct {
	*Executor
	timeout  *suspendableTimeout
	scrubber *redact.Scrubber
	filters  *resultFilters

	lock         chan struct{} // a mutex whose acquisition can be cancelled; it guards the fields below
	inv          Invocation
	waitDuration time.Duration // the total of all rounds
}

// newCallContext returns the context for sending c, and its Elicitor if the caller declared a mode. finish cancels the context,
// waits for a pending round to be withdrawn, and updates c. ctx must not be cancellable.
func (e *Executor) newCallContext(ctx context.Context, c *call, scrubber *redact.Scrubber) (_ context.Context, _ connectors.Elicitor, finish func()) {
	timeout := time.Duration(c.TimeoutMs) * time.Millisecond
	if c.ElicitationModes == 0 {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		return ctx, nil, cancel
	}
	el := &elicitor{Executor: e, timeout: newSuspendableTimeout(ctx, timeout), scrubber: scrubber, filters: c.filters, lock: make(chan struct{}, 1), inv: c.Invocation}
	return el.timeout, el, func() {
		el.timeout.cancel(context.Canceled)
		el.lock <- struct{}{}
		c.InputRound, c.InputStatus = el.inv.InputRound, el.inv.InputStatus
	}
}

// Elicit resends each request that has no response in the next round.
func (el *elicitor) Elicit(ctx context.Context, requests map[string]mcpproto.Elicitation) (map[string]connectors.InputResponse, error) {
	select {
	case el.lock <- struct{}{}:
		defer func() { <-el.lock }()
	case <-ctx.Done():
		return nil, newInputCancelledFailure("request_withdrawn")
	}
	defer el.timeout.suspend(InputTimeout - el.waitDuration)()

	responses, firstRound := map[string]connectors.InputResponse{}, el.inv.InputRound+1
	for unanswered := maps.Clone(requests); len(unanswered) > 0; {
		roundResponses, err := el.runRound(ctx, firstRound, unanswered)
		if err != nil {
			return nil, err
		}
		for key := range unanswered {
			if response, found := roundResponses[el.scrubber.ScrubText(key)]; found {
				responses[key] = response
				delete(unanswered, key)
			}
		}
	}
	credential, err := el.reauthorizeCall(ctx)
	if err != nil {
		return nil, err
	}
	el.scrubber.AddSecrets(credential.Secrets)
	for key, response := range responses {
		response.CredentialHeaders = credential.Headers
		responses[key] = response
	}
	return responses, nil
}

// reauthorizeCall evaluates the call against the current configuration, and returns its current credential. Only a denial fails it:
// the call has been sent, so it can no longer wait for an approval, and it may itself have used up the trust rule that allowed it.
func (el *elicitor) reauthorizeCall(ctx context.Context) (credential connectors.Credential, _ error) {
	ctx = context.WithoutCancel(ctx) // a cancelled refresh could lose a rotated refresh token
	var auth authorizationResult
	c, err := el.store.loadCall(ctx, el.inv.ID, true)
	if err == nil {
		auth, err = el.authorizer.authorizeCall(ctx, c)
	}
	if err == nil && auth.Effect == policy.Deny {
		return credential, newResponseWithheldFailure(fmt.Sprintf("the call is no longer allowed (%s). %s", auth.ReasonCode, auth.Explanation))
	} else if err == nil {
		credential, err = el.catalog.Credentials.UnsealCredential(ctx, auth.account)
	}
	if failure, ok := errors.AsType[*connectors.Failure](err); ok {
		return credential, newResponseWithheldFailure(fmt.Sprintf("the connection's credential is unavailable (%s). %s", failure.Code, failure.Message))
	} else if err != nil {
		el.log.Warn("call not authorized again after an elicitation", "invocation", el.inv.ID, "error", err)
		return credential, newInputCancelledFailure(CodeInternalError)
	}
	return credential, nil
}

func newResponseWithheldFailure(reason string) error {
	return &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeInputCancelled,
		Message: "The upstream requested input, and the response was not sent because " + reason}
}

func (el *elicitor) runRound(ctx context.Context, firstRound int, requests map[string]mcpproto.Elicitation) (map[string]connectors.InputResponse, error) {
	encoded, err := el.filters.filterElicitations(el.scrubber.ScrubJSON(jsonapi.MustMarshal(requests)))
	if err != nil {
		return nil, err
	}
	if err := el.checkRound(requests, encoded); err != nil {
		return nil, err
	}
	changes := el.hub.Watch(el.inv.ID)
	defer changes.Close()
	el.inv.InputRound, el.inv.InputStatus = el.inv.InputRound+1, InputCancelled // until the responses are read
	if err := el.openRound(ctx, jsonapi.MustMarshal(roundRequests[jsontext.Value]{firstRound, encoded}), len(requests)); err != nil {
		el.log.Warn("elicitation request not stored", "invocation", el.inv.ID, "error", err)
		return nil, newInputCancelledFailure(CodeInternalError)
	}
	startedAt := time.Now()
	defer func() { el.waitDuration += time.Since(startedAt) }()
	return el.awaitResponses(ctx, changes)
}

func (el *elicitor) checkRound(requests map[string]mcpproto.Elicitation, encoded []byte) error {
	var problem string
	switch {
	case len(requests) > maxRequestsPerRound:
		problem = fmt.Sprintf("it sent more than %d elicitation requests at once", maxRequestsPerRound)
	case len(encoded) > maxInputBytes || jsonapi.CheckDepth(encoded, el.limits.JSONDepth) != nil:
		problem = fmt.Sprintf("its elicitation requests exceed %d bytes or %d levels of nesting", maxInputBytes, el.limits.JSONDepth)
	case el.inv.InputRound >= maxInputRounds:
		problem = fmt.Sprintf("the call has had %d rounds of elicitation, which is the limit", maxInputRounds)
	case !supportsRequests(el.inv.ElicitationModes, requests):
		problem = "the caller has not declared the elicitation mode of the request"
	default:
		return nil
	}
	return &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeInputRequired, Message: "The upstream requested input, but " + problem}
}

func supportsRequests(modes mcpproto.ElicitationModes, requests map[string]mcpproto.Elicitation) bool {
	for _, request := range requests {
		if modes&request.GetMode() == 0 {
			return false
		}
	}
	return true
}

func (el *elicitor) openRound(ctx context.Context, requests []byte, requestCount int) error {
	inv := &el.inv
	batch := &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET input_round = $4, input_status = 'pending', sealed_input_request = $5, sealed_input_response = NULL
			WHERE `+casPredicate+` AND input_round < $4 RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`,
		inv.ID, string(Executing), inv.ClaimToken, inv.InputRound, el.keys.Seal(getInputRequestAAD(inv.ID, inv.InputRound), requests))
	return el.commitInputEvent(ctx, batch, inv, inv.GetCaller(), "input_requested", "input_requested", inputDetails{Round: inv.InputRound, RequestCount: requestCount})
}

// awaitResponses waits until the current round has a response or is cancelled.
func (el *elicitor) awaitResponses(ctx context.Context, changes *pubsub.Watcher) (map[string]connectors.InputResponse, error) {
	deliveryTimer, inputTimer := time.After(inputDeliveryTimeout), time.After(InputTimeout-el.waitDuration)
	for {
		var cancelReason string
		isDeliveryDue := false
		select {
		case <-changes.C:
		case <-time.After(pubsub.FallbackPollInterval):
		case <-deliveryTimer:
			isDeliveryDue = true
		case <-inputTimer:
			cancelReason = "input_timeout"
		case <-ctx.Done():
			cancelReason = "request_withdrawn"
		case <-el.hub.Done():
			cancelReason = "server_shutdown"
		}
		status, responses := el.readRound(ctx)
		if isDeliveryDue && status == InputPending {
			cancelReason = "caller_absent"
		}
		if cancelReason != "" && status != InputAnswered && status != InputCancelled {
			if !el.cancelRound(ctx, &el.inv, el.inv.GetCaller(), cancelReason) { // a response may have committed first
				status, responses = el.readRound(ctx)
			}
			if status != InputAnswered {
				return nil, newInputCancelledFailure(cancelReason)
			}
		}
		switch {
		case status == InputCancelled:
			return nil, newInputCancelledFailure("caller_cancelled")
		case status == InputAnswered && responses == nil:
			return nil, newInputCancelledFailure(CodeInternalError)
		case status == InputAnswered:
			el.inv.InputStatus = InputAnswered
			return responses, nil
		}
	}
}

// readRound returns an empty status if the row cannot be read, and nil responses if they cannot be unsealed.
func (el *elicitor) readRound(ctx context.Context) (status InputStatus, responses map[string]connectors.InputResponse) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detachedWriteTimeout)
	defer cancel()
	var sealed, plaintext []byte
	err := el.pool.QueryRow(ctx, `
		SELECT CASE WHEN ended_at IS NULL AND input_round = $2 THEN input_status ELSE 'cancelled' END, sealed_input_response FROM invocations WHERE id = $1`,
		el.inv.ID, el.inv.InputRound).Scan(&status, &sealed)
	if err == nil && status == InputAnswered {
		if plaintext, err = el.keys.Unseal(getInputResponseAAD(el.inv.ID, el.inv.InputRound), sealed); err == nil {
			err = json.Unmarshal(plaintext, &responses)
		}
	}
	if err != nil {
		el.log.Warn("elicitation response not read", "invocation", el.inv.ID, "error", err)
	}
	return status, responses
}

func newInputCancelledFailure(reasonCode string) error {
	return &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeInputCancelled, Retryable: true,
		Message: "The upstream requested input and got none, because " + inputCancellations[reasonCode]}
}

// inputDetails describes a round in an audit event, without the content of its requests and responses.
type inputDetails struct {
	Round        int      `json:"round"`
	RequestCount int      `json:"requestCount,omitzero"`
	Actions      []string `json:"actions,omitempty"` // accept, decline or cancel
}

// queueRoundCompletion ends the round of inv with status, and aborts batch unless that round is still open.
func queueRoundCompletion(batch *pgx.Batch, inv *Invocation, status InputStatus, sealedResponses []byte) {
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET input_status = $3, sealed_input_request = NULL, sealed_input_response = $4
			WHERE id = $1 AND input_round = $2 AND input_status IN ('pending', 'delivered') AND ended_at IS NULL RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`, inv.ID, inv.InputRound, string(status), sealedResponses)
}

// cancelRound reports whether it cancelled the round of inv.
func (r *resources) cancelRound(ctx context.Context, inv *Invocation, actor access.Actor, reasonCode string) bool {
	batch := &pgx.Batch{}
	queueRoundCompletion(batch, inv, InputCancelled, nil)
	err := r.commitInputEvent(ctx, batch, inv, actor, "input_cancelled", reasonCode, inputDetails{Round: inv.InputRound})
	if err != nil && !db.IsCASConflict(err) {
		r.log.Warn("elicitation request not cancelled", "invocation", inv.ID, "error", err)
	}
	return err == nil
}

// commitInputEvent commits batch with an audit event, even if ctx is cancelled, and notifies the watchers of inv.
func (r *resources) commitInputEvent(ctx context.Context, batch *pgx.Batch, inv *Invocation, actor access.Actor, action, reasonCode string, details inputDetails) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detachedWriteTimeout)
	defer cancel()
	audit.QueueEvent(batch, actor, inv.newAuditEvent(action, "", reasonCode, eventDetails{Input: details}))
	err := db.SendBatch(ctx, r.pool, batch)
	if err == nil {
		r.hub.Publish(inv.ID, nil)
	}
	return err
}
