package apiclient

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/ids"
)

// Resource is a type of API object that can be listed, and looked up by name or ID.
type Resource[T any] struct {
	Kind     string // singular noun for error messages
	List     func(context.Context, Company) ([]T, error)
	Identify func(T) (id ids.UUID, name string)
}

// newResource returns a Resource that fetches a Body from path, relative to the company, and passes it to getItems.
func newResource[Body, T any](kind, path string, getItems func(Body) []T, identify func(T) (ids.UUID, string)) Resource[T] {
	return Resource[T]{Kind: kind, Identify: identify, List: func(ctx context.Context, c Company) ([]T, error) {
		body, err := c.Client.Get[Body](ctx, c.BuildPath(path))
		return getItems(body), err
	}}
}

// The resources that commands refer to by name. Terminated agents, archived connections and members without a user are omitted.
var (
	Agents = newResource("agent", "/agents",
		func(agents []identity.Agent) []identity.Agent {
			return slices.DeleteFunc(agents, func(a identity.Agent) bool { return a.Status == "terminated" })
		},
		func(a identity.Agent) (ids.UUID, string) { return a.ID, a.Name })
	Members = newResource("user", "/members",
		func(list identity.MemberList) []identity.Member {
			return slices.DeleteFunc(list.Members, func(m identity.Member) bool { return m.UserID == "" })
		},
		func(m identity.Member) (ids.UUID, string) { return m.UserID, *cmp.Or(m.Email, &m.Name) })
	Groups = newResource("group", "/groups",
		func(list identity.GroupList) []identity.Group { return list.Groups },
		func(g identity.Group) (ids.UUID, string) { return g.ID, g.Name })
	Connections = newResource("connection", "/tools/connections",
		func(list catalog.ConnectionList) []catalog.Connection {
			return slices.DeleteFunc(list.Connections, func(c catalog.Connection) bool { return c.Status == "archived" })
		},
		func(c catalog.Connection) (ids.UUID, string) { return c.ID, c.Key })
	Gateways = newResource("gateway", "/tools/gateways",
		func(list gateway.List) []gateway.Detail { return list.Gateways },
		func(g gateway.Detail) (ids.UUID, string) { return g.ID, g.Name })
	PersonalGateways = newResource("gateway", "/tools/my-gateways",
		func(list gateway.MemberGatewayList) []gateway.MemberGateway { return list.Gateways },
		func(g gateway.MemberGateway) (ids.UUID, string) { return g.ID, g.Name })
	PersonalTokens = newResource("token", "/tools/my-gateways",
		func(list gateway.MemberGatewayList) (tokens []gateway.Token) {
			for _, g := range list.Gateways {
				tokens = append(tokens, FilterActiveTokens(g.Tokens)...)
			}
			return tokens
		},
		func(t gateway.Token) (ids.UUID, string) { return t.ID, t.Name })
	Profiles = newResource("profile", "/tools/profiles",
		func(list profiles.List) []profiles.Detail { return list.Profiles },
		func(p profiles.Detail) (ids.UUID, string) { return p.ID, p.ProfileKey })
	Policies = newResource("policy", "/tools/policies",
		func(list rules.PolicyList) []rules.Policy { return list.Policies },
		func(p rules.Policy) (ids.UUID, string) { return p.ID, p.Name })
	Secrets = newResource("secret", "/secrets", slices.Clone[[]secrets.Secret],
		func(s secrets.Secret) (ids.UUID, string) { return s.ID, s.Name })
	Channels = newResource("channel", "/notification-channels", slices.Clone[[]notify.Channel],
		func(c notify.Channel) (ids.UUID, string) { return c.ID, c.Name })
)

// FilterActiveTokens returns the tokens that are neither revoked nor expired.
func FilterActiveTokens(tokens []gateway.Token) []gateway.Token {
	return slices.DeleteFunc(slices.Clone(tokens), func(t gateway.Token) bool { return !t.IsActive() })
}

// Find returns the company's only object with the given name or ID.
func (r Resource[T]) Find(ctx context.Context, c Company, nameOrID string) (zero T, err error) {
	items, err := r.List(ctx, c)
	if err != nil {
		return zero, err
	}
	return FindUnique(r.Kind, nameOrID, items, r.Identify)
}

// ResolveID returns the ID of the object that nameOrID refers to. If nameOrID is a UUID or empty, it is returned without a request.
func (r Resource[T]) ResolveID(ctx context.Context, c Company, nameOrID string) (ids.UUID, error) {
	if id, err := ids.Parse(nameOrID); err == nil || nameOrID == "" {
		return id, nil
	}
	item, err := r.Find(ctx, c, nameOrID)
	id, _ := r.Identify(item)
	return id, err
}

// FindUnique returns the only item with the given name or ID. It returns an error if there is no match or more than one.
func FindUnique[T any](kind, nameOrID string, items []T, identify func(T) (ids.UUID, string)) (T, error) {
	var match, zero T
	var matchIDs []string
	for _, item := range items {
		if id, name := identify(item); strings.EqualFold(string(id), nameOrID) || name == nameOrID {
			match, matchIDs = item, append(matchIDs, string(id))
		}
	}
	switch len(matchIDs) {
	case 0:
		return zero, fmt.Errorf("there is no %s %q%s", kind, nameOrID, FormatChoices(items, identify))
	case 1:
		return match, nil
	}
	return zero, fmt.Errorf("more than one %s is named %q; specify one of the IDs %s", kind, nameOrID, strings.Join(matchIDs, ", "))
}

const maxChoices = 10

// FormatChoices returns an error message suffix that lists the names of the first maxChoices items, or "" if items is empty.
func FormatChoices[T any](items []T, identify func(T) (ids.UUID, string)) string {
	var names []string
	for _, item := range items[:min(len(items), maxChoices)] {
		_, name := identify(item)
		names = append(names, strconv.Quote(name))
	}
	switch {
	case len(items) == 0:
		return ""
	case len(items) > maxChoices:
		names = append(names, "and more")
	}
	return "; the choices are " + strings.Join(names, ", ")
}
