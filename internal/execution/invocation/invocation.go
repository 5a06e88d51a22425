package invocation

import (
	"encoding/json/jsontext"
	"net/http"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

// Status is the state of an invocation. doc.go lists the transitions.
type Status string

// The first five statuses are open, and the others are terminal.
const (
	Pending          Status = "pending" // admitted, and not yet decided
	AwaitingApproval Status = "awaiting_approval"
	Authorized       Status = "authorized" // allowed or approved, and not yet claimed
	Deferred         Status = "deferred"   // like Authorized, but its runtime is not ready
	Executing        Status = "executing"  // claimed: a request may have been sent

	Succeeded   Status = "succeeded"
	Failed      Status = "failed"
	Denied      Status = "denied"
	RateLimited Status = "rate_limited"
	Cancelled   Status = "cancelled"
	Expired     Status = "expired"
)

// IsTerminal reports whether the status is terminal.
func (s Status) IsTerminal() bool {
	switch s {
	case Pending, AwaitingApproval, Authorized, Deferred, Executing:
		return false
	default:
		return true
	}
}

// InputStatus is the state of a round of elicitation requests.
type InputStatus string

// Values of InputStatus.
const (
	InputPending   InputStatus = "pending"
	InputDelivered InputStatus = "delivered" // sent to the caller
	InputAnswered  InputStatus = "answered"
	InputCancelled InputStatus = "cancelled"
)

// IsUnsent reports whether the call is open and has not been claimed, so that it can be cancelled.
func (inv *Invocation) IsUnsent() bool { return !inv.Status.IsTerminal() && inv.Status != Executing }

// EntryPoint is the API through which a call was submitted.
type EntryPoint string

// The entry points.
const (
	EntryPointHook    EntryPoint = "hook"
	EntryPointMCP     EntryPoint = "mcp"
	EntryPointSession EntryPoint = "session"
	EntryPointTest    EntryPoint = "test"
	EntryPointClient  EntryPoint = "client" // a coding agent's own tool; see client_call.go
)

// Values of Error.Code that this package sets.
const (
	CodeOutcomeUnknown   = "outcome_unknown"
	CodeUnavailable      = "service_unavailable"
	CodeDeclined         = "action_declined"
	CodeExpired          = "action_expired"
	CodeCancelled        = "cancelled"
	CodeCallerRevoked    = "deny_caller_revoked"
	CodeInternalError    = "internal_error"
	CodeResultUnreadable = "result_unreadable"
)

// Invocation is a row of invocations. migrations/004_invocations.sql describes the columns; migration 023 renames some.
type Invocation struct {
	ID         string
	CompanyID  ids.UUID
	EntryPoint EntryPoint

	TokenKind                                          access.TokenKind
	TokenID, RootID, AgentID, UserID, RunID, GatewayID ids.UUID
	TokenOwnerID                                       ids.UUID // access.Actor.GetSharedTokenOwnerID of the caller; read from tokens
	IssueID, ProjectID, RoutineID, ConversationID      ids.UUID
	EntryID, ConnectionID, ApplicationID               ids.UUID
	ToolName, Scope, UpstreamToolName                  string
	RiskLevel                                          policy.Risk
	ArgumentsHash                                      string // of the original arguments
	EditedHash                                         string // of the edited arguments; empty if there was no edit
	TimeoutMs                                          int

	ResultLabels policy.Labels // those that its result gives to the caller
	HeldLabels   policy.Labels // those that the caller held at admission; read only for a tool that sends data out

	DedupKey                       string
	HasIdempotencyKey, DedupActive bool
	ProviderKey                    string
	RetryOf                        *string
	ResultReturnedAt               *time.Time
	ResultReplayed                 bool

	Status                         Status
	Decision                       *policy.Decision // the first decision, which Submit returns; nil while pending
	DecidedAt                      *time.Time
	TargetFingerprint              string
	IdentityOwnerID                ids.UUID
	ActionRequestID                ids.UUID
	ApprovalRequestedAt, ExpiresAt *time.Time
	ClaimToken                     ids.UUID
	SendCount                      int
	HasTask                        bool // the call continues as a task at its upstream

	ElicitationModes mcpproto.ElicitationModes // the modes that the caller declared
	InputRound       int                       // the number of the latest round of elicitation requests; 0 if there was none
	InputStatus      InputStatus               // of that round

	ErrorCode string
	NoEffect  bool
	CreatedAt time.Time
	EndedAt   *time.Time

	FilterReport *FilterReport // nil unless a result filter matched the outcome

	// If Status is terminal, exactly one of Result and Error is set.
	Result jsontext.Value `db:"-"`
	Error  *Error         `db:"-"`
	Edit   *Edit          `db:"-"`
	// ArgumentRepair is set if the arguments of the request that admitted the call were repaired.
	ArgumentRepair *toolschema.ArgumentRepair `db:"-"`
	// ResponseHeaders are the upstream's. They are not stored, so only a Handle in the process that sent the call has them.
	ResponseHeaders http.Header `db:"-"`
}

// Error describes why a call did not succeed, or why a request was not admitted.
type Error struct {
	Code      string         `json:"code"`
	Message   string         `json:"message"`
	Retryable bool           `json:"retryable"`
	Details   jsontext.Value `json:"details,omitzero"`
}

// ToolResult is the tool.result event. While a call is open, its status is pending_approval or running.
type ToolResult struct {
	InvocationID   string         `json:"invocation_id"`
	RequestedScope string         `json:"requested_scope"`
	Status         string         `json:"status"`
	Result         jsontext.Value `json:"result,omitzero"`
	Error          *Error         `json:"error,omitzero"`
	Edited         *Edit          `json:"edited,omitzero"`
	Replay         *Replay        `json:"replay,omitzero"`
	Masked         *Masking       `json:"masked,omitzero"`

	Repaired *toolschema.ArgumentRepair `json:"repaired,omitzero"`
}

// GetToolResult returns the representation of the call that its agent receives.
func (inv *Invocation) GetToolResult() ToolResult {
	status := string(inv.Status)
	switch {
	case inv.Status == AwaitingApproval:
		status = "pending_approval"
	case !inv.Status.IsTerminal():
		status = "running"
	case inv.Status == RateLimited, inv.Status == Cancelled:
		status = string(Denied)
	}
	return ToolResult{
		InvocationID: inv.ID, RequestedScope: inv.Scope, Status: status, Result: inv.Result, Error: inv.Error,
		Edited: inv.GetAppliedEdit(), Replay: inv.GetRecordedReplay(), Masked: inv.GetMasking(), Repaired: inv.ArgumentRepair,
	}
}

// GetCaller returns the actor that submitted the call.
func (inv *Invocation) GetCaller() access.Actor {
	return access.Actor{
		Kind: inv.TokenKind, TokenID: inv.TokenID, RootID: inv.RootID, CreatorID: inv.TokenOwnerID, CompanyID: inv.CompanyID, UserID: inv.UserID, AgentID: inv.AgentID,
		RunID: inv.RunID, GatewayID: inv.GatewayID, IssueID: inv.IssueID, ProjectID: inv.ProjectID, RoutineID: inv.RoutineID,
	}
}

// call is an Invocation with the additional state that its transitions need.
type call struct {
	Invocation
	arguments           jsontext.Value
	summary             *redact.Summary // of the arguments
	originalArguments   jsontext.Value  // the arguments before an approver edited them
	approvalState       ApprovalState
	approvalVersion     int                    // action_requests.version, as it was read
	queuedNotifications *notify.QueuedChannels // the channels to signal after the current transition commits
	txHook              TxHook                 // commits atomically with the current transition
	headers             http.Header
	task                *upstreamTask // set if HasTask
	taskCancelReason    string
	filters             *resultFilters // set before a send or a poll
	checkedHolderID     ids.UUID       // the holder whose labels admission reads; empty unless the tool sends data out
	configVersion       int64
	authorizedVersion   int64 // the snapshot version that advanceCall used; the next transition checks that it is current
	tokenRevoked        bool
	callerRevoked       bool          // see CallerRevokedSQL; read only while it awaits approval
	unsealErr           error         // set if a sealed column is corrupt; the call can then be completed, but not authorized or sent
	leaseExtended       bool          // this activity has already extended an expired lease by leaseGracePeriod
	dueIn               time.Duration // until due_at, by the database's clock
	retryIn             time.Duration // until the next attempt of a deferred call
	queue               string        // the task queue that must send it, if its connection is pinned
	pushID              string        // the ID of a delivery to push to the agent's webhook, after completion

	budgetReservation *rules.BudgetReservation // committed by the next transition; nil leaves the reservations unchanged
	possiblyRun       bool                     // it awaited approval in a backup that was restored
}
