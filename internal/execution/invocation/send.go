package invocation

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/retry"
	"toolgate/internal/platform/telemetry"
)

const (
	// maxSends bounds the sends to a provider that deduplicates by idempotency key. Any other provider gets one send.
	maxSends             = 3
	outcomeRetryInterval = time.Second
)

// sendCall claims c, sends it once, and commits the outcome. It is the only path to a connector's Call method.
func (e *Executor) sendCall(ctx context.Context, c *call, auth authorizationResult) error {
	if auth.tool.Connection.Kind.RunsInClient {
		return e.claimForClient(ctx, c, auth)
	}
	c.filters = newResultFilters(auth.ResultFilters, auth.tool)
	if auth.tool.Connection.Kind.ChargesCoins {
		return e.executeCharge(ctx, c, auth)
	}
	credential, err := e.catalog.Credentials.UnsealCredential(ctx, auth.account)
	if err == nil && auth.gateway != nil {
		err = e.addGatewayHeaders(c, auth.gateway, &credential)
	}
	if failure, ok := errors.AsType[*connectors.Failure](err); ok {
		return e.store.completeCall(ctx, c, newUnclaimedFailureResult(c, failure).withDecision(auth))
	} else if err != nil {
		return err
	}
	credential.Caller, credential.ElicitationModes, credential.OmitsApps = c.getUpstreamCaller(), c.ElicitationModes, auth.tool.Connection.OmitsApps
	upstream, releaseUpstream, delay := reserveUpstream(ctx, auth, credential)
	if delay != nil {
		return e.deferCall(ctx, c, auth, delay)
	}
	defer releaseUpstream()
	if err := e.store.claimCall(ctx, c, auth); err != nil {
		return err
	}

	// The claim has committed. The response must be read and committed even if the activity is canceled.
	ctx, releaseResponseBytes := e.inFlight.responseBytes.WithMeter(context.WithoutCancel(ctx), e.limits)
	defer releaseResponseBytes()
	release := e.leases.addClaim(c)
	defer release()
	sentAt := time.Now()
	outcome, isResponseLost := e.callUpstream(ctx, c, auth, upstream, credential)
	if c.task != nil {
		return e.commitNewTask(ctx, c)
	}
	outcome.latency = time.Since(sentAt)
	if isResponseLost && canResend(c, auth.tool) {
		release()
		return e.store.abandonClaim(ctx, c)
	}
	return e.commitOutcome(ctx, c, c.filters.filterOutcome(outcome))
}

// addGatewayHeaders runs immediately before the claim, so that a secret in a header is never stored with the call.
func (e *Executor) addGatewayHeaders(c *call, g *gateway.Compiled, credential *connectors.Credential) error {
	headers, secrets, err := g.BuildHeaders(e.keys, gateway.Call{ID: c.ID, ToolName: c.ToolName, Caller: c.GetCaller(), PassthroughHeaders: c.headers})
	c.headers, credential.Secrets = headers, slices.Concat(credential.Secrets, secrets)
	return err
}

func (e *Executor) callUpstream(ctx context.Context, c *call, auth authorizationResult, upstream connectors.Upstream, credential connectors.Credential) (outcome terminalResult, isResponseLost bool) {
	tool := auth.tool
	scrubber := redact.NewScrubber(slices.Concat(credential.Secrets, c.listEditorSecrets()))
	ctx, elicitor, finish := e.newCallContext(ctx, c, scrubber)
	defer finish()
	request := c.newConnectorCall(tool)
	request.Credential, request.Elicitor = credential, elicitor
	request.OnResponseHeaders = func(headers http.Header) {
		c.ResponseHeaders = c.filters.filterHeaders(scrubHeaders(scrubber, headers))
	}
	if c.EntryPoint == EntryPointMCP {
		request.OnProgress = func(report connectors.Progress) {
			report.Message = c.filters.filterProgress(scrubber.ScrubText(report.Message))
			e.hub.PublishLocal(getProgressKey(c.ID), report)
		}
		request.OnLog = e.newLogPublisher(c.ID, scrubber, c.filters)
	}

	var result jsontext.Value
	var err error
	if request.Method == mcpproto.MethodSubscribe {
		result, err = e.startRelay(ctx, c, auth, upstream, request)
	} else {
		result, err = upstream.Call(ctx, request)
	}
	if err == nil {
		return terminalResult{status: Succeeded, result: scrubber.ScrubJSON(result)}, false
	}
	if task, isTask := errors.AsType[*connectors.Task](err); isTask {
		c.task = e.newUpstreamTask(task, auth, credential)
		return terminalResult{}, false
	}
	failure := e.toScrubbedFailure(ctx, err, auth.account, credential, scrubber)
	return newSendFailureResult(c, failure), failure.Effect == connectors.EffectUnknown && ctx.Err() == nil
}

// toScrubbedFailure converts a connector's error, and renews an OAuth token that the upstream rejected.
func (e *Executor) toScrubbedFailure(ctx context.Context, err error, account *catalog.ProviderAccount, credential connectors.Credential, scrubber *redact.Scrubber) *connectors.Failure {
	failure := connectors.Failure{Code: "tool_execution_failed", Message: err.Error()}
	if reported, ok := errors.AsType[*connectors.Failure](err); ok {
		failure = *e.catalog.Credentials.HandleRejection(context.WithoutCancel(ctx), account, credential, reported)
	}
	failure.Message = scrubber.ScrubText(failure.Message)
	if failure.Details != nil {
		failure.Details = scrubber.ScrubJSON(failure.Details)
	}
	return &failure
}

func (c *call) newConnectorCall(tool *catalog.Tool) connectors.Call {
	return connectors.Call{
		Method: getUpstreamMethod(tool, c.ToolName), Tool: tool.GetUpstreamName(), Definition: tool.Definition,
		Arguments: c.arguments, ProviderKey: c.ProviderKey, Headers: c.headers,
	}
}

func scrubHeaders(scrubber *redact.Scrubber, headers http.Header) http.Header {
	scrubbed := headers.Clone()
	for _, values := range scrubbed {
		for i, value := range values {
			values[i] = scrubber.ScrubText(value)
		}
	}
	return scrubbed
}

// canResend is false once the upstream has requested input, because a resend would request it again.
func canResend(c *call, tool *catalog.Tool) bool {
	provider, ok := tool.Connection.Upstream.(connectors.Deduplicator)
	return ok && provider.SupportsIdempotencyKeys() && c.SendCount < maxSends && c.InputRound == 0
}

// commitOutcome retries a transient error until the process exits, because only this goroutine has the upstream's response.
// After a permanent error, the call completes as outcome_unknown.
func (e *Executor) commitOutcome(ctx context.Context, c *call, outcome terminalResult) error {
	err := e.store.completeCall(ctx, c, outcome)
	if err != nil && !db.IsCASConflict(err) {
		telemetry.UncommittedResults.Inc()
		defer telemetry.UncommittedResults.Dec()
		if err = e.retryCommit(ctx, c, func() error { return e.store.completeCall(ctx, c, outcome) }); retry.IsPermanent(err) {
			unknown := newUnknownResult(CodeInternalError, "The upstream's response could not be stored.", nil)
			err = e.retryCommit(ctx, c, func() error { return e.store.completeCall(ctx, c, unknown) })
		}
	}
	if db.IsCASConflict(err) {
		return errors.Join(err, e.store.recordLateResponse(ctx, c, outcome))
	}
	return err
}

// retryCommit calls commit until it returns nil, a compare-and-set conflict or a permanent error.
func (e *Executor) retryCommit(ctx context.Context, c *call, commit func() error) error {
	for ; ; time.Sleep(outcomeRetryInterval) {
		err := retry.Run(ctx, e.log.With("invocation", c.ID), "result", db.IsCASConflict, commit)
		if err == nil || db.IsCASConflict(err) || retry.IsPermanent(err) {
			return err
		}
	}
}

// executeCharge needs no claim, because the coins are transferred in the transaction that completes the call.
func (e *Executor) executeCharge(ctx context.Context, c *call, auth authorizationResult) error {
	return e.store.completeCallInTx(ctx, c, auth.Limits, func(tx pgx.Tx) (terminalResult, error) {
		request := c.newConnectorCall(auth.tool)
		request.Charge = &connectors.Charge{Tx: tx, CompanyID: c.CompanyID, PayerID: c.UserID, AgentID: c.AgentID}
		result, err := auth.tool.Connection.Upstream.Call(ctx, request)
		if failure, ok := errors.AsType[*connectors.Failure](err); ok {
			return c.filters.filterOutcome(newSendFailureResult(c, failure)), nil
		}
		return c.filters.filterOutcome(terminalResult{status: Succeeded, result: result}), err
	})
}

// getUpstreamCaller returns the owner of the upstream session that the call runs in.
// All keys, runs and sessions of an agent are one caller for each UserID.
func (inv *Invocation) getUpstreamCaller() connectors.Caller {
	switch {
	case inv.EntryPoint == EntryPointTest: // a test call must not share upstream state with the agent that it runs as
		return connectors.Caller{Type: connectors.TestCaller, AgentID: inv.AgentID, UserID: inv.UserID}
	case inv.TokenKind == access.GatewayToken: // all tokens of a gateway may have the same AgentID
		return connectors.Caller{Type: connectors.GatewayTokenCaller, TokenID: inv.TokenID, UserID: inv.UserID}
	default:
		return connectors.Caller{Type: connectors.AgentCaller, AgentID: inv.AgentID, UserID: inv.UserID}
	}
}
