package policy

import (
	"fmt"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
)

// Effect is the result of a Decision.
type Effect uint8

// The effects. Deny is the zero value, so an uninitialized Decision denies the call.
const (
	Deny Effect = iota
	Allow
	RequireApproval
	RateLimited
	DeferRuntime
)

var effectNames = []string{"deny", "allow", "require_approval", "rate_limited", "defer_runtime"}

// String returns the effect's name in JSON.
func (e Effect) String() string { return effectNames[e] }

// MarshalText implements encoding.TextMarshaler.
func (e Effect) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (e *Effect) UnmarshalText(text []byte) error {
	index := slices.Index(effectNames, string(text))
	if index < 0 {
		return fmt.Errorf("unknown decision %q", text)
	}
	*e = Effect(index)
	return nil
}

// The reason codes that the engine returns.
const (
	ReasonMissingTool          = "deny_missing_tool"
	ReasonDisabled             = "deny_disabled_connection"
	ReasonNotInstalled         = "deny_not_installed"
	ReasonPendingReview        = "deny_pending_review"
	ReasonBlocked              = "deny_policy_block"
	ReasonDefault              = "deny_default"
	ReasonRateLimited          = "rate_limited"
	ReasonApprovalPolicy       = "requires_approval_policy"
	ReasonToolRequiresApproval = "requires_approval_tool"
	ReasonChangedTool          = "requires_review_changed_tool"
	ReasonNewTool              = "requires_review_new_tool"
	ReasonTrustRule            = "allow_trust_rule"
	ReasonAllowPolicy          = "allow_policy"
	ReasonExplicitGrant        = "allow_explicit_grant"
	ReasonProfile              = "allow_profile"
	ReasonVisible              = "allow_visible"
)

// DefaultApprovalTTL is the lifetime of an approval request whose policy does not set expiresInSeconds.
const DefaultApprovalTTL = 24 * time.Hour

// Decision is the engine's result for one call.
type Decision struct {
	Effect              Effect          `json:"decision"`
	Allowed             bool            `json:"allowed"`
	ReasonCode          string          `json:"reasonCode"`
	Explanation         string          `json:"explanation"`
	EffectiveProfileIDs []ids.UUID      `json:"effectiveProfileIds"`
	MatchedPolicyIDs    []ids.UUID      `json:"matchedPolicyIds"`
	PolicyExplanation   *Match          `json:"policyExplanation,omitzero"`
	RateLimitState      *RateLimitState `json:"rateLimitState,omitzero"`

	ResultFilterIDs []ids.UUID     `json:"resultFilterIds,omitempty"` // the enforced policies of ResultFilters
	ResultFilters   []ResultFilter `json:"-"`                         // every matching result filter; empty for Deny

	Budgets         []BudgetCharge `json:"-"`                         // every matching budget, ordered by policy ID; empty for Deny
	ExceededBudgets []BudgetState  `json:"exceededBudgets,omitempty"` // set by ApplyBudgets

	ApprovalTTL time.Duration  `json:"-"`                 // set with RequireApproval
	Quorums     []Quorum       `json:"quorums,omitempty"` // set with RequireApproval, for each policy with a quorum
	TrustRuleID ids.UUID       `json:"-"`                 // set when a trust rule allowed the call
	Limits      []Limit        `json:"-"`                 // every matching rate limit, ordered by policy ID; empty for Deny
	Shadows     []ShadowResult `json:"-"`                 // every matching policy in shadow mode
}

// Match describes the policy that decided a call.
type Match struct {
	PolicyID          ids.UUID `json:"policyId"`
	PolicyType        string   `json:"policyType"`
	SelectorMatched   bool     `json:"selectorMatched"`
	ConditionsMatched []string `json:"conditionsMatched"`
}

// Limit identifies a rate counter that the caller must increment. The engine stores no counts.
type Limit struct {
	PolicyID             ids.UUID
	Bucket               string
	Limit, WindowSeconds int
}

// RateLimitState describes an exhausted limit.
type RateLimitState struct {
	Limited       bool          `json:"limited"`
	Count         int           `json:"count"`
	Limit         int           `json:"limit"`
	WindowSeconds int           `json:"windowSeconds"`
	BucketKey     string        `json:"bucketKey"`
	PolicyID      ids.UUID      `json:"-"`
	RetryAfter    time.Duration `json:"-"` // until the window ends
}

// ApplyRateLimit returns the RateLimited decision for an exhausted limit, or d if state is nil.
func (d Decision) ApplyRateLimit(state *RateLimitState) Decision {
	if state == nil {
		return d
	}
	return Decision{
		Effect:              RateLimited,
		ReasonCode:          ReasonRateLimited,
		Explanation:         fmt.Sprintf("The rate limit of %d per %d s is used up.", state.Limit, state.WindowSeconds),
		EffectiveProfileIDs: d.EffectiveProfileIDs,
		MatchedPolicyIDs:    []ids.UUID{state.PolicyID},
		PolicyExplanation:   &Match{PolicyID: state.PolicyID, PolicyType: TypeRateLimit, SelectorMatched: true},
		RateLimitState:      state,
	}
}
