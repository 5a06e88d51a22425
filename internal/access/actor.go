// Package access defines the authenticated Actor, and the rules that authorize it to use routes and to read calls.
package access

import (
	"fmt"
	"slices"

	"toolgate/internal/platform/ids"
)

// TokenKind is the type of credential that authenticated a request.
type TokenKind string

// The token kinds. A system actor has an empty kind.
const (
	BoardKey     TokenKind = "board"   // a user's API key
	Browser      TokenKind = "browser" // a user's session cookie
	SignInLink   TokenKind = "link"    // exchanged once for a session cookie
	AgentKey     TokenKind = "agent"
	RunToken     TokenKind = "run"
	SessionToken TokenKind = "session"
	GatewayToken TokenKind = "gateway"
)

type Role string

// The roles, from the widest to the narrowest access to the company's configuration.
const (
	Owner     Role = "owner"
	AdminRole Role = "admin"
	Operator  Role = "operator"
	Viewer    Role = "viewer"
	// CallerRole can call the gateways that list the user, and can use only the routes with the rule MemberOrCaller.
	CallerRole Role = "caller"
)

// Permission is a key that authorizes a group of routes.
type Permission string

// The permission keys. An admin has all of them.
const (
	ToolsAdmin        Permission = "tools:admin"
	ManageRuntime     Permission = "tools:manage_runtime"
	ViewAudit         Permission = "tools:view_audit"
	ManageConnections Permission = "tools:manage_connections"
	UseTools          Permission = "tools:use"
	RunAgents         Permission = "tools:run_agents"
)

// Actor is an authenticated caller within one company. Every query on its behalf is scoped by CompanyID.
type Actor struct {
	Kind    TokenKind
	TokenID ids.UUID
	RootID  ids.UUID // the agent key that this token derives from, or that key itself
	// CreatorID is the user who created this agent or gateway token, or the token that it derives from. It grants no permission.
	CreatorID ids.UUID

	CompanyID     ids.UUID
	ConfigVersion int64 // the company's config version when the request was authenticated

	UserID        ids.UUID // the authenticated user, or the user for whom the agent acts
	InstanceAdmin bool
	Role          Role // empty unless the actor is a user with an active membership
	Permissions   []Permission
	GroupIDs      []ids.UUID // set together with Role

	AgentID   ids.UUID
	RunID     ids.UUID
	GatewayID ids.UUID
	IssueID   ids.UUID
	ProjectID ids.UUID
	RoutineID ids.UUID
}

// NewSystemActor returns the actor for Toolgate's own scheduled and timer-driven work in a company.
func NewSystemActor(companyID ids.UUID) Actor { return Actor{CompanyID: companyID} }

// IsUser reports whether the actor authenticated with a user's API key or session cookie.
func (a Actor) IsUser() bool { return a.Kind == BoardKey || a.Kind == Browser }

// GetCreatorID returns the CreatorID for a token that this actor creates.
func (a Actor) GetCreatorID() ids.UUID {
	if a.IsUser() {
		return a.UserID
	}
	return a.CreatorID
}

// GetSharedTokenOwnerID returns the user who created the actor's gateway token, or "" if the token is personal or of another kind.
// Its calls are attributed to that user, but get none of that user's identities, groups or profiles.
func (a Actor) GetSharedTokenOwnerID() ids.UUID {
	if a.Kind != GatewayToken || a.UserID != "" {
		return ""
	}
	return a.CreatorID
}

// IsAgent reports whether the actor authenticated with an agent key or a run token.
func (a Actor) IsAgent() bool { return a.Kind == AgentKey || a.Kind == RunToken }

// IsAdmin reports whether the actor is a company owner, a company admin or an instance admin.
func (a Actor) IsAdmin() bool { return a.InstanceAdmin || a.Role == Owner || a.Role == AdminRole }

// IsReadOnly reports whether the actor is a viewer, who may change nothing. An instance admin is never read-only.
func (a Actor) IsReadOnly() bool { return a.Role == Viewer && !a.InstanceAdmin }

// HasCallerRole reports whether CallerRole restricts the actor. It never restricts an instance admin.
func (a Actor) HasCallerRole() bool { return a.Role == CallerRole && !a.InstanceAdmin }

// HasPermission reports whether the actor is an admin or was granted key.
func (a Actor) HasPermission(key Permission) bool {
	return a.IsAdmin() || slices.Contains(a.Permissions, key)
}

// GetPrincipal returns the actor's type ("user", "agent" or "system") and ID, as policies select them. A
// personal gateway token maps to its user, although it has none of that user's permissions.
func (a Actor) GetPrincipal() (kind string, id ids.UUID) {
	switch {
	case a.IsUser(), a.Kind == GatewayToken && a.UserID != "":
		return "user", a.UserID
	case a.IsAgent(), a.Kind == SessionToken:
		return "agent", a.AgentID
	default:
		return "system", a.TokenID
	}
}

// Visibility has two levels. CanSee controls whether a call or an audit event is listed at all. CanReadContent
// controls whether the call's arguments, result and error message are included.

// CanSee reports whether a call or an audit event is visible to the actor. ownerID is the owner of the
// personal identity that it concerns, or empty for a shared identity.
func (a Actor) CanSee(ownerID ids.UUID) bool {
	return ownerID == "" || ownerID == a.UserID || a.IsAdmin()
}

// BuildCanSeeSQL returns CanSee as an SQL condition. Its parameters are SQL expressions for the owner's ID, Actor.UserID and Actor.IsAdmin.
func BuildCanSeeSQL(ownerID, userID, isAdmin string) string {
	return fmt.Sprintf("(%s OR %s IS NULL OR %[2]s = %s)", isAdmin, ownerID, userID)
}

// Call holds the attributes of an invocation that CanReadContent depends on.
type Call struct {
	UserID          ids.UUID // the user who made the call, or for whom the agent acted
	IdentityOwnerID ids.UUID // set if the call runs under a personal identity
	ActorMayDecide  bool     // the call has an action request, and the actor may decide it
}

// CanReadContent reports whether the actor may read a call's arguments and result, and any text that quotes them.
func (a Actor) CanReadContent(call Call) bool {
	if !a.IsUser() || !a.CanSee(call.IdentityOwnerID) {
		return false
	}
	return a.UserID == call.UserID || a.UserID == call.IdentityOwnerID || a.HasPermission(ViewAudit) || call.ActorMayDecide
}
