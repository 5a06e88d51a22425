package policy

import (
	"encoding/json/jsontext"
	"time"

	"toolgate/internal/platform/ids"
)

// Rules is a company's stored configuration, the input of Compile.
type Rules struct {
	CompanyID ids.UUID
	Profiles  []Profile
	Policies  []Policy
	Grants    []Grant
}

const (
	TypeAllow           = "allow"
	TypeBlock           = "block"
	TypeRequireApproval = "require_approval"
	TypeBudget          = "budget"
	TypeRateLimit       = "rate_limit"
	TypeTrustRule       = "trust_rule"
)

type Policy struct {
	ID                            ids.UUID
	Name, Description, Type       string
	Priority, Position            int // the sort keys, followed by CreatedAt
	Disabled                      bool
	Shadow                        bool // the policy is not enforced; Decision.Shadows reports its effect
	Selectors, Conditions, Config jsontext.Value
	CreatedAt                     time.Time
	UpdatedAt                     time.Time // of the last edit to a field other than Name and Description
}

// Profile is a named set of tools, with its bindings.
type Profile struct {
	ID              ids.UUID
	Name            string
	Active          bool
	DefaultAllow    bool
	AppConnectionID ids.UUID // the connection ID of an app profile; see bindingIndex.findMostSpecific
	CreatedAt       time.Time
	Entries         []Entry
	Bindings        []Binding
}

// The selector types of a profile entry.
const (
	ByApplication  = "application"
	ByConnection   = "connection"
	ByCatalogEntry = "catalog_entry"
	ByToolName     = "tool_name"
	ByRiskLevel    = "risk_level"
)

// Entry includes tools in a profile, or excludes them.
type Entry struct {
	SelectorType, Value string
	Exclude             bool
	Conditions          jsontext.Value
}

// The binding target types, most specific first.
const (
	TargetGateway = "gateway"
	TargetUser    = "user"
	TargetGroup   = "group"
	TargetIssue   = "issue"
	TargetRoutine = "routine"
	TargetAgent   = "agent"
	TargetProject = "project"
	TargetCompany = "company"
)

// Target is an object that a profile can be bound to.
type Target struct {
	Type string
	ID   ids.UUID
}

// Binding applies a profile to a target.
type Binding struct {
	Target
	Priority  int
	CreatedAt time.Time
}

// Grant is a stored tools:use permission of an agent or a user.
type Grant struct {
	PrincipalType string // ActorAgent or ActorUser
	PrincipalID   ids.UUID
	Scope         jsontext.Value
}
