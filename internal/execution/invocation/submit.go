package invocation

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"net/http"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

// Submitter is the API of the entry points. It admits calls, returns a Handle for each, and records which results were returned.
type Submitter struct {
	*resources
	store     *Store
	approvals *Approvals
	disk      *diskspace.Monitor
	inFlight  *inFlightTracker
}

const (
	defaultTimeout = time.Minute
	// decisionTimeout bounds admission and the wait for the first decision. After it, cancelUndecidedCall cancels the call.
	decisionTimeout = 10 * time.Second
	// duplicateStartDelay is how long a duplicate waits for the first request to start the workflow, before starting it itself.
	duplicateStartDelay = time.Second
	maxKeyBytes         = 512
)

var (
	errUnavailable = apierror.New(apierror.KindUnavailable, CodeUnavailable,
		"The call could not be started, and will not run. Retry shortly.").WithRetryAfter(time.Second)
	errAcceptanceUnknown = apierror.New(apierror.KindTimeout, "acceptance_unknown",
		"The database stopped responding, so the call may have been accepted. Repeat the request unchanged to find out.").WithRetryAfter(time.Second)
)

// Request is a tool call as parsed by an entry point.
type Request struct {
	EntryPoint EntryPoint
	Caller     access.Actor // for a test call, the user, with AgentID set
	Tool       *catalog.Tool
	ToolName   string // as given in the request; for an entry that is not a tool, its GatewayName or the method of a listing
	Arguments  jsontext.Value

	IdempotencyKey string
	InReplyTo      string        // a delivery ID; without IdempotencyKey, the key of a write derives from it
	ConversationID ids.UUID      // a direct conversation with Caller.UserID
	ClientCall     ClientCallRef // set only for EntryPointClient

	Timeout time.Duration // 0 selects the connection's timeout
	Headers http.Header   // for the upstream, from a gateway's policies
	// OnLog, if set, is called with the params of each upstream log message, while Submit or the Handle waits.
	OnLog func(jsontext.Value)

	ElicitationModes mcpproto.ElicitationModes // the modes in which the caller can respond to an upstream
	// InputState, if set, means that the request repeats a call in order to supply InputResponses. See ResumeCall.
	InputState     string
	InputResponses map[string]connectors.InputResponse
}

// Submit admits a call, or joins an existing call that r duplicates, and returns after the first decision.
// After any error but errAcceptanceUnknown, the call will not run.
func (s *Submitter) Submit(ctx context.Context, r Request) (*Handle, error) {
	c, err := s.newCall(r)
	if err != nil {
		return nil, err
	}
	handle, err := s.submitCall(ctx, r, c)
	if err == nil {
		handle.Repair = c.ArgumentRepair
	}
	return handle, err
}

func (s *Submitter) submitCall(ctx context.Context, r Request, c *call) (*Handle, error) {
	if r.InputState != "" {
		return s.ResumeCall(ctx, r.Caller, r.InputState, r.InputResponses, func(inv *Invocation) bool { return inv.hasSameRequest(c) })
	}
	release, err := s.inFlight.acquireAdmission(ctx, c, s.limits)
	if err != nil {
		return nil, err
	}
	defer release()

	// From here on, a client disconnect must not leave a committed row without a workflow.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), decisionTimeout)
	defer cancel()
	existing, err := s.admitOrFindDuplicate(ctx, c)
	switch {
	case err != nil && (apierror.From(err) != nil || db.IsNotCommitted(err)):
		return nil, err
	case err != nil:
		s.log.Warn("ambiguous commit of an admission", "invocation", c.ID, "error", err)
		return nil, errAcceptanceUnknown
	case existing != nil:
		return s.joinDuplicate(ctx, r, existing)
	}
	handle := s.newHandle(new(c.Invocation))
	handle.watchLogs(r.OnLog)
	if c.ActionRequestID == "" { // with an inherited approval, the step must load the approval state
		defer s.store.cacheAdmitted(c)()
	}
	return handle.awaitDecision(ctx)
}

func (s *Submitter) newCall(r Request) (*call, error) {
	if len(r.IdempotencyKey) > maxKeyBytes {
		return nil, apierror.New(apierror.KindInvalid, "invalid_idempotency_key", "An idempotency key has at most %d bytes", maxKeyBytes)
	}
	arguments, repair, err := r.prepareArguments()
	if err != nil {
		return nil, err
	}
	actor := r.Caller
	hash, err := s.keys.HashArguments(actor.CompanyID, arguments)
	if err != nil {
		return nil, err
	}
	id := ids.NewInvocation()
	c := &call{
		Invocation: Invocation{
			ID: id, CompanyID: actor.CompanyID, EntryPoint: r.EntryPoint, Status: Pending, ProviderKey: id, CreatedAt: time.Now(),
			TokenKind: actor.Kind, TokenID: actor.TokenID, RootID: actor.RootID, AgentID: actor.AgentID, UserID: actor.UserID, RunID: actor.RunID,
			GatewayID: actor.GatewayID, IssueID: actor.IssueID, ProjectID: actor.ProjectID, RoutineID: actor.RoutineID, ConversationID: r.ConversationID,
			TokenOwnerID: actor.GetSharedTokenOwnerID(), EntryID: r.Tool.EntryID, ConnectionID: r.Tool.ConnectionID, ApplicationID: r.Tool.ApplicationID,
			ToolName: r.ToolName, Scope: r.Tool.Scope, UpstreamToolName: r.Tool.Name, RiskLevel: r.Tool.Risk, ArgumentsHash: hash,
			TimeoutMs: int(cmp.Or(r.Timeout, r.Tool.Connection.Timeout, defaultTimeout).Milliseconds()), ElicitationModes: r.ElicitationModes,
			ArgumentRepair: repair,
		},
		arguments: arguments, summary: new(redact.Summarize(arguments, hash)), headers: r.Headers, configVersion: actor.ConfigVersion,
	}
	c.IdentityOwnerID = r.Tool.Connection.GetAccountOwner(actor.AgentID, actor.UserID) // set at admission, so that even a denied call is private
	c.setLabels(r.Tool)
	s.setDedupKey(c, r)
	return c, nil
}

// joinDuplicate returns a Handle on existing for the duplicate request r.
func (s *Submitter) joinDuplicate(ctx context.Context, r Request, existing *Invocation) (*Handle, error) {
	handle, err := s.loadHandle(ctx, existing)
	if err != nil {
		return nil, err
	}
	handle.watchLogs(r.OnLog)
	if err = s.store.commitReceipts(ctx, labelReceiver{dataflow.GetHolderID(r.Caller), handle.Invocation}); err == nil {
		err = handle.recordDuplicate(ctx, r)
	}
	if err != nil {
		handle.Close()
		return nil, err
	}
	waitCtx, cancel := context.WithTimeout(ctx, duplicateStartDelay)
	defer cancel()
	handle.waitUntil(waitCtx, isDecided)
	return handle.awaitDecision(ctx)
}

func isDecided(inv *Invocation) bool { return inv.Status != Pending }

// setDedupKey sets the key that identifies duplicates of c. It always includes the caller and the user.
func (s *Submitter) setDedupKey(c *call, r Request) {
	owner := string(c.CompanyID + getCallerID(&c.Invocation) + "/" + c.AgentID + "/" + c.UserID)
	isWrite := !c.RiskLevel.IsRead()
	switch {
	case r.EntryPoint == EntryPointClient: // the client runs every call that it requests, so none is a duplicate
		c.DedupKey, isWrite = s.getClientCallKey(r.Caller, r.ClientCall), false
	case isListing(r.Tool, r.ToolName):
		c.DedupKey, c.RiskLevel, isWrite = s.keys.HashStrings(owner, "listing", c.ID), policy.RiskRead, false
	case r.IdempotencyKey != "":
		c.DedupKey, c.HasIdempotencyKey = s.keys.HashStrings(owner, "key", r.IdempotencyKey), true
	case r.InReplyTo != "" && isWrite:
		c.DedupKey, c.HasIdempotencyKey = s.keys.HashStrings(owner, "reply", r.InReplyTo, string(c.EntryID), c.ArgumentsHash), true
	default:
		c.DedupKey = s.keys.HashStrings(owner, "same", string(c.EntryID), c.ArgumentsHash)
	}
	c.DedupActive = c.HasIdempotencyKey || isWrite // for a read, MarkDetached sets it
}

// admitOrFindDuplicate calls admitCall unless the disk is full. A full disk or a usage limit rejects only a new call:
// rejecting a duplicate would imply to its caller that the existing call did not run.
func (s *Submitter) admitOrFindDuplicate(ctx context.Context, c *call) (existing *Invocation, err error) {
	if s.disk.GetLevel() == diskspace.Full {
		err = diskspace.ErrFull
	} else if existing, err = s.store.admitCall(ctx, c); apierror.From(err) == nil {
		return existing, err
	}
	existing, lookupErr := s.store.findByDedupKey(ctx, c)
	if lookupErr != nil || existing.isDedupExpired() || !existing.hasSameRequest(c) || existing.ResultReturnedAt != nil {
		return nil, err
	}
	return existing, nil
}

// IsShuttingDown reports whether the process has begun to shut down.
func (r *resources) IsShuttingDown() bool {
	select {
	case <-r.hub.Done():
		return true
	default:
		return false
	}
}

// HasArguments reports whether inv was submitted with arguments, which must be a result of catalog.Tool.PrepareArguments.
func (s *Submitter) HasArguments(inv *Invocation, arguments jsontext.Value) (bool, error) {
	hash, err := s.keys.HashArguments(inv.CompanyID, arguments)
	return hash == inv.ArgumentsHash, err
}
