package access

import (
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
)

// Rule authorizes actors for a route. The zero Rule rejects every actor.
type Rule struct {
	Name                     string // shown in the OpenAPI document
	Anonymous                bool   // the route requires no API key; its handler verifies any other token
	Instance                 bool   // the route is not scoped to a company
	reportsMissingPermission bool   // a viewer without the permission gets that error instead of ErrViewerReadOnly
	check                    func(Actor) error
}

// Errors that several rules return.
var (
	ErrNotUser        = apierror.Forbidden("Board access required")
	ErrNotMember      = apierror.Forbidden("User does not have active company access")
	ErrViewerReadOnly = apierror.Forbidden("Viewer access is read-only")
	ErrCallerRole     = apierror.Forbidden("The role caller has access only to its own gateways, calls, clients and accounts")
)

var (
	Public = NewSelfAuthenticatedRule("public")
	// Session requires an agent session token.
	Session       = NewSelfAuthenticatedRule("session token")
	User          = Rule{Name: "person", Instance: true, check: requireUser}
	InstanceAdmin = Rule{Name: "instance admin", Instance: true, check: requireInstanceAdmin}
	// InstanceAdminInCompany is InstanceAdmin for a company-scoped route.
	InstanceAdminInCompany = Rule{Name: "instance admin", check: requireInstanceAdmin}
	// Member requires an active member of the company whose role is not CallerRole.
	Member = Rule{Name: "member", check: requireMember}
	// MemberOrCaller requires an active member with any role. The service must restrict CallerRole to the user's own objects.
	MemberOrCaller = Rule{Name: "member or caller", check: requireAnyRole}
	// Admin requires an admin, or a member with tools:admin.
	Admin = Rule{Name: string(ToolsAdmin), check: NewPermissionRule(ToolsAdmin).check}
	// Agent requires an agent key or a run token.
	Agent = Rule{Name: "agent", Instance: true, check: requireAgent}
)

// NewSelfAuthenticatedRule returns the rule for a route whose handler authenticates the request. name is the token type.
func NewSelfAuthenticatedRule(name string) Rule {
	return Rule{Name: name, Anonymous: true, Instance: true, check: func(Actor) error { return nil }}
}

// NewPermissionRule returns a rule that requires a member with at least one of keys.
func NewPermissionRule(keys ...Permission) Rule {
	names := make([]string, len(keys))
	for i, key := range keys {
		names[i] = string(key)
	}
	name := strings.Join(names, " or ")
	return Rule{Name: name, reportsMissingPermission: true, check: func(a Actor) error {
		if err := requireMember(a); err != nil {
			return err
		}
		if !slices.ContainsFunc(keys, a.HasPermission) {
			return apierror.Forbidden("Missing permission: %s", name)
		}
		return nil
	}}
}

// AllowAgents returns a rule that also accepts the company's agents. The service must restrict each agent to its own objects.
func (r Rule) AllowAgents() Rule {
	return Rule{Name: r.Name + " or agent", check: func(a Actor) error {
		if a.IsAgent() {
			return nil
		}
		return r.check(a)
	}}
}

// Check returns a forbidden error if a does not satisfy the rule.
func (r Rule) Check(a Actor) error {
	if r.check == nil {
		return apierror.Forbidden("This route declares no access rule")
	}
	return r.check(a)
}

// CheckWrite is Check for a request that changes data. It also rejects a read-only actor on a company-scoped route.
func (r Rule) CheckWrite(a Actor) error {
	err := r.Check(a)
	if a.IsReadOnly() && !r.Instance && (err == nil || !r.reportsMissingPermission) {
		return ErrViewerReadOnly
	}
	return err
}

func requireUser(a Actor) error {
	if !a.IsUser() {
		return ErrNotUser
	}
	return nil
}

func requireMember(a Actor) error {
	if a.HasCallerRole() {
		return ErrCallerRole
	}
	return requireAnyRole(a)
}

func requireAnyRole(a Actor) error {
	if a.IsUser() && a.Role == "" && !a.InstanceAdmin {
		return ErrNotMember
	}
	return requireUser(a)
}

func requireInstanceAdmin(a Actor) error {
	if !a.InstanceAdmin {
		return apierror.Forbidden("Instance admin access required")
	}
	return nil
}

func requireAgent(a Actor) error {
	if !a.IsAgent() {
		return apierror.Forbidden("An agent key or run token is required")
	}
	return nil
}
