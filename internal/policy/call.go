// Package policy decides whether a tool call may run. A decision is a pure function of a company's compiled rules, the call and the time, so live
// calls, discovery and dry runs get the same result. Engine.Decide is the entry point, and evalContext.evaluate defines the order of evaluation.
package policy

import (
	"encoding/json/jsontext"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
)

type Risk string

// The risk levels. Low, medium and high have the same ranks as read, write and destructive.
const (
	RiskRead        Risk = "read"
	RiskWrite       Risk = "write"
	RiskDestructive Risk = "destructive"
	RiskLow         Risk = "low"
	RiskMedium      Risk = "medium"
	RiskHigh        Risk = "high"
	RiskCritical    Risk = "critical"
)

var riskLevels = []Risk{RiskRead, RiskWrite, RiskDestructive, RiskLow, RiskMedium, RiskHigh, RiskCritical}

// getRank orders the levels from 1 to 4. An unknown level has the highest rank.
func (r Risk) getRank() int {
	switch r {
	case RiskRead, RiskLow:
		return 1
	case RiskWrite, RiskMedium:
		return 2
	case RiskDestructive, RiskHigh:
		return 3
	default:
		return 4
	}
}

func (r Risk) IsRead() bool { return r.getRank() == 1 }

// IsWrite reports whether the level modifies data, which includes the destructive levels.
func (r Risk) IsWrite() bool { return r.getRank() >= 2 }

// IsDestructive reports whether the level's modifications may be irreversible.
func (r Risk) IsDestructive() bool { return r.getRank() >= 3 }

// Tool has the attributes of a catalog entry that rules evaluate.
type Tool struct {
	EntryID, ConnectionID, ApplicationID ids.UUID
	ApplicationKey, ProviderType         string
	Name, GatewayName, Scope             string // "tool", "key__tool" and "key.tool"; a rule may use any
	Risk                                 Risk
	VersionHash, SchemaHash              string

	Disabled               bool      // its connection or application is not active
	Removed                bool      // the upstream no longer lists it
	Changed                bool      // quarantined: an otherwise allowed call requires approval
	PendingReviewSince     time.Time // when a refresh after the first discovered it; zero for a baseline or accepted tool
	Reviewed               bool      // it is pending review, and one profile's review has allowed it
	AlwaysRequiresApproval bool      // an otherwise allowed call requires approval, which no rule waives
	IsNonTool              bool      // instructions, a prompt or resources: until a review, no rule allows it, and no approver can
	Installs               *Installs // nil if the connection is not installed
}

func (t *Tool) isUnreviewed() bool { return !t.PendingReviewSince.IsZero() && !t.Reviewed }

// Installs lists the agents for which a connection is installed.
type Installs struct {
	Company bool
	Agents  []ids.UUID
}

// IncludesAgent reports whether the connection is installed for agentID. An empty agentID requires a company-wide install.
func (i *Installs) IncludesAgent(agentID ids.UUID) bool {
	return i != nil && (i.Company || agentID != "" && slices.Contains(i.Agents, agentID))
}

const (
	ActorAgent  = "agent"
	ActorUser   = "user"
	ActorSystem = "system"
)

// Caller identifies the actor of a call and its context.
type Caller struct {
	ActorType                     string
	AgentID, TokenID              ids.UUID
	UserID                        ids.UUID // the calling user, or the user for whom the agent acts
	Groups                        *Groups  // those of UserID
	ProjectID, RoutineID, IssueID ids.UUID
	Gateway                       *Gateway // nil outside a named gateway
}

// Gateway is the named gateway that received a call. No rule allows a call that the gateway's profile does not allow.
type Gateway struct {
	ID, ProfileID ids.UUID
	Mode          string
	// AppliesUserBindings limits a user who has a binding of their own, or of one of their groups, to the bound profiles' tools:
	// ContextThenGateway replaces GatewayOnly, and every require_approval policy is treated as onlyIfAllowed.
	AppliesUserBindings bool
}

// The gateway modes define how a gateway's profile combines with the profiles bound to the caller's context.
const (
	GatewayOnly        = "gateway_only"                 // the context's profiles are ignored
	ContextThenGateway = "inherit_context_then_gateway" // both must allow the tool
	GatewayThenContext = "gateway_then_context"         // the context must also allow a tool that only the default action allows
)

// Call is one request to run a tool.
type Call struct {
	Tool                *Tool
	Caller              Caller
	Arguments           jsontext.Value // an object without duplicate keys; parsed only if a predicate references it
	ArgumentsHash       string         // keyed hash of the whole canonical arguments, for trust rules
	ApprovalRequestedAt time.Time      // set when reauthorizing an approved call: a block policy edited after it denies at any priority
	DataFlow            DataFlow
}
