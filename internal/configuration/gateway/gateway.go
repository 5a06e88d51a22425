// Package gateway stores named MCP gateways and their tokens, and builds the headers that a gateway adds to its calls.
package gateway

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"regexp"
	"strings"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// UpstreamNaming is the ToolNaming value that omits the application's key from tool names.
const UpstreamNaming = "upstream"

// defaultMaxToolNameLength leaves 15 of the 64 characters of model APIs for Claude Code's prefix, mcp__toolgate__.
const defaultMaxToolNameLength = 49

// Fields are the writable fields of a gateway.
type Fields struct {
	Name        string  `json:"name" validate:"name"`
	Slug        *string `json:"slug" validate:"omitnil,min=1,max=120"` // Save sets Slug and DisplaySlug if they are nil
	DisplaySlug *string `json:"displaySlug" validate:"omitnil,min=1,max=120"`
	Description *string `json:"description" validate:"omitnil,max=4000"`
	Status      string  `json:"status" validate:"oneof=draft active disabled archived"`

	ProfileID          ids.UUID `json:"profileId" validate:"required"`
	DefaultProfileMode string   `json:"defaultProfileMode" validate:"oneof=gateway_only inherit_context_then_gateway gateway_then_context"`
	ContextScopeType   string   `json:"contextScopeType" validate:"oneof=none company project routine issue agent"`
	ContextScopeID     *string  `json:"contextScopeId" validate:"omitnil,min=1,max=200"`
	AgentID            ids.UUID `json:"agentId"`
	ProjectID          ids.UUID `json:"projectId"`
	IssueID            ids.UUID `json:"issueId"`
	ApprovalIssueID    ids.UUID `json:"approvalIssueId"`

	ToolNaming          string `json:"toolNaming" validate:"oneof=prefixed upstream"`
	ApprovalWaitSeconds int    `json:"approvalWaitSeconds" validate:"min=0,max=3600"`
	// MaxToolNameLength limits listed tool names, because clients add a prefix and model APIs allow 64 characters.
	MaxToolNameLength int `json:"maxToolNameLength" validate:"min=24,max=64"`

	AuthConfig          AuthConfig     `json:"authConfig"`
	HeaderPolicy        HeaderPolicy   `json:"headerPolicy"`
	MetadataPolicy      MetadataPolicy `json:"metadataPolicy"`
	OnDemandToolsConfig OnDemandTools  `json:"onDemandToolsConfig"`
	Metadata            jsontext.Value `json:"metadata" validate:"object"`
}

// SetDefaults implements jsonapi.Defaulter.
func (f *Fields) SetDefaults() {
	*f = Fields{
		Status: "active", DefaultProfileMode: policy.GatewayOnly, ContextScopeType: "none", ToolNaming: "prefixed", ApprovalWaitSeconds: 45, MaxToolNameLength: defaultMaxToolNameLength,
		AuthConfig: AuthConfig{
			Version: 1, SignIn: SignInConfig{Enabled: true}, OAuth: OAuthConfig{EmailClaim: standardEmailClaim, ReservedFor: "v1_5"},
			Bearer: BearerConfig{
				Enabled: true, TokenPrefix: "pcgw", DefaultTTLSeconds: 90 * 24 * 60 * 60, RequireFiniteExpiry: true, LongLivedTokenRequiresOverride: true,
			},
		},
		HeaderPolicy:        HeaderPolicy{Version: 1, ResponseHeaders: ResponseHeaders{ForwardMCPRequiredHeaders: true, ForwardSafeCacheHeaders: true}},
		MetadataPolicy:      MetadataPolicy{Version: 1, ForwardCorrelationID: true},
		OnDemandToolsConfig: OnDemandTools{SearchToolName: "search_tools", RunToolName: "run_tool"},
	}
}

type Gateway struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	PublicID  string   `json:"gatewayPublicId"`
	Fields
	CreatedByAgentID ids.UUID   `json:"createdByAgentId" db:"-"`
	CreatedByUserID  ids.UUID   `json:"createdByUserId"`
	ArchivedAt       *time.Time `json:"archivedAt"`
	CreatedAt        time.Time  `json:"createdAt"`
	UpdatedAt        time.Time  `json:"updatedAt"`
}

var gatewayColumns = db.ListColumns[Gateway]("gateways")

// ApplyContext returns the actor with the gateway's agent, project, routine and issue IDs.
func (f *Fields) ApplyContext(a access.Actor) access.Actor {
	a.AgentID, a.ProjectID = cmp.Or(f.AgentID, f.getScopeID("agent")), cmp.Or(f.ProjectID, f.getScopeID("project"))
	a.IssueID, a.RoutineID = cmp.Or(f.IssueID, f.getScopeID("issue")), f.getScopeID("routine")
	return a
}

// getScopeID returns ContextScopeID if ContextScopeType is scopeType, or "". A value that is not a UUID is only a label, and also yields "".
func (f *Fields) getScopeID(scopeType string) ids.UUID {
	if f.ContextScopeType != scopeType || f.ContextScopeID == nil {
		return ""
	}
	id, _ := ids.Parse(*f.ContextScopeID)
	return id
}

// validate applies the checks that validate tags cannot express. old is the zero value for a new gateway.
func (f *Fields) validate(ctx context.Context, q db.Querier, actor access.Actor, old *Fields) error {
	if err := cmp.Or(f.AuthConfig.validate(), f.HeaderPolicy.validate(), f.OnDemandToolsConfig.validate()); err != nil {
		return err
	}
	for scopeType, id := range map[string]ids.UUID{"agent": f.AgentID, "project": f.ProjectID, "issue": f.IssueID} {
		if scoped := f.getScopeID(scopeType); id != "" && scoped != "" && scoped != id {
			return apierror.InvalidField("contextScopeId", "differs from "+scopeType+"Id")
		}
	}
	if agentID := f.ApplyContext(access.Actor{}).AgentID; agentID != "" {
		if err := (rules.References{"agentId": {agentID}}).Validate(ctx, q, actor.CompanyID); err != nil {
			return err
		}
	}
	if err := f.AuthConfig.SignIn.listReferences().Subtract(old.AuthConfig.SignIn.listReferences()).Validate(ctx, q, actor.CompanyID); err != nil {
		return err
	}
	profileExists, err := db.QueryValue[bool](ctx, q, `SELECT EXISTS (SELECT FROM profiles WHERE company_id = $1 AND id = $2)`, actor.CompanyID, f.ProfileID)
	if err != nil {
		return err
	} else if !profileExists {
		return apierror.Unprocessable("profileId %s does not belong to this company", f.ProfileID)
	}
	// The profile determines the upstreams, and therefore the destinations of header secrets.
	if f.Status != "archived" && (f.ProfileID != old.ProfileID || !f.HeaderPolicy.hasSameSecretHeaders(old.HeaderPolicy)) {
		return secrets.RequireOwnership(ctx, q, actor, f.HeaderPolicy.listSecretRefs())
	}
	return nil
}

var invalidSlugChars = regexp.MustCompile(`[^a-z0-9]+`)

// DeriveSlug returns the default slug for a gateway name.
func DeriveSlug(name string) string {
	slug := invalidSlugChars.ReplaceAllString(strings.ToLower(name), "-")
	return cmp.Or(strings.Trim(slug[:min(len(slug), 120)], "-"), "toolgate")
}

// WaitToolName is the name of the built-in tool that returns the result of a pending call.
const WaitToolName = "toolgate_wait"

var (
	tokenPrefixPattern = regexp.MustCompile(`^[a-z][a-z0-9]{1,15}$`)
	toolNamePattern    = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)
)

// AuthConfig configures how a gateway's clients authenticate.
type AuthConfig struct {
	Version int          `json:"version" validate:"oneof=1"`
	Bearer  BearerConfig `json:"bearer"`
	OAuth   OAuthConfig  `json:"oauth"`
	SignIn  SignInConfig `json:"signIn"`
}

// BearerConfig configures a gateway's bearer tokens.
type BearerConfig struct {
	Enabled           bool   `json:"enabled"`
	TokenPrefix       string `json:"tokenPrefix"`
	DefaultTTLSeconds int    `json:"defaultTtlSeconds" validate:"min=1,max=315360000"`
	// RequireFiniteExpiry applies DefaultTTLSeconds to a token created without expiresAt. If false, such a token never expires.
	RequireFiniteExpiry bool `json:"requireFiniteExpiry"`
	// LongLivedTokenRequiresOverride requires a reason for a non-expiring token, even if RequireFiniteExpiry is false.
	LongLivedTokenRequiresOverride bool `json:"longLivedTokenRequiresOverride"`
	// PersonalTokens allows members to create personal tokens.
	PersonalTokens bool `json:"personalTokens"`
}

func (c BearerConfig) getDefaultTTL() time.Duration {
	return time.Duration(c.DefaultTTLSeconds) * time.Second
}

func (c AuthConfig) allowsPersonalTokens() bool { return c.Bearer.Enabled && c.Bearer.PersonalTokens }
func (c AuthConfig) allowsMembers() bool        { return c.allowsPersonalTokens() || c.OAuth.Enabled }

func (c AuthConfig) validate() error {
	if !tokenPrefixPattern.MatchString(c.Bearer.TokenPrefix) {
		return apierror.InvalidField("authConfig.bearer.tokenPrefix", "must be 2 to 16 lower-case letters and digits, and start with a letter")
	}
	return c.OAuth.validate()
}

// OnDemandTools replaces a gateway's tool list with a search tool and a run tool.
type OnDemandTools struct {
	Enabled        bool   `json:"enabled"`
	SearchToolName string `json:"searchToolName"`
	RunToolName    string `json:"runToolName"`
}

func (c OnDemandTools) validate() error {
	const problem = "must be 1 to 64 letters, digits, _ and -, and differ from the gateway's other tools"
	if !toolNamePattern.MatchString(c.SearchToolName) || c.SearchToolName == WaitToolName {
		return apierror.InvalidField("onDemandToolsConfig.searchToolName", problem)
	}
	if !toolNamePattern.MatchString(c.RunToolName) || c.RunToolName == WaitToolName || c.RunToolName == c.SearchToolName {
		return apierror.InvalidField("onDemandToolsConfig.runToolName", problem)
	}
	return nil
}

// IsReservedToolName reports whether name belongs to one of the gateway's built-in tools.
func (f *Fields) IsReservedToolName(name string) bool {
	c := f.OnDemandToolsConfig
	return name == WaitToolName || c.Enabled && (name == c.SearchToolName || name == c.RunToolName)
}
