package apiclient

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Company builds the paths of one company's routes, and looks up its objects with Client.
type Company struct {
	identity.Company
	Client Client
}

// BuildPath returns the path of a route under /api/companies/{id}.
func (c Company) BuildPath(suffix string) string { return "/api/companies/" + string(c.ID) + suffix }

// BuildGatewayPath returns the path of a route under /api/tool-gateway, which takes the company ID as a query parameter.
func (c Company) BuildGatewayPath(suffix string) string {
	return "/api/tool-gateway" + suffix + "?companyId=" + string(c.ID)
}

// BuildRequestPath returns the path of a route under the action request id.
func (c Company) BuildRequestPath(id ids.UUID, suffix string) string {
	return c.BuildGatewayPath("/action-requests/" + string(id) + suffix)
}

// BuildConnectionPath returns the path of a route under the connection id.
func BuildConnectionPath(id ids.UUID, suffix string) string {
	return "/api/tool-connections/" + string(id) + suffix
}

// ListRequests returns up to limit action requests that have the given status and follow cursor. A limit of 0 returns all of them.
func (c Company) ListRequests(ctx context.Context, status, cursor string, limit int) (requests []approval.Item, hasMore bool, err error) {
	return c.FindRequests(ctx, approval.Filter{Status: status, Paging: jsonapi.Paging{Cursor: ids.UUID(cursor)}}, limit)
}

// FindRequests is ListRequests for any filter.
func (c Company) FindRequests(ctx context.Context, filter approval.Filter, limit int) (requests []approval.Item, hasMore bool, err error) {
	const maxPageSize = 1000
	for {
		if filter.Limit = maxPageSize; limit > 0 {
			filter.Limit = min(limit-len(requests), maxPageSize)
		}
		page, err := c.Client.Get[approval.List](ctx, c.BuildPath("/tools/action-requests?"+jsonapi.EncodeQuery(filter).Encode()))
		requests, filter.Cursor = append(requests, page.ActionRequests...), page.NextCursor
		if err != nil || filter.Cursor == "" || len(requests) == limit {
			return requests, filter.Cursor != "", err
		}
	}
}

// GetRequest returns an action request. If reveal is true, it also fetches the unmasked arguments, which the server audits.
func (c Company) GetRequest(ctx context.Context, id ids.UUID, reveal bool) (approval.Item, error) {
	request, err := c.Client.Get[approval.Item](ctx, c.BuildRequestPath(id, ""))
	if err != nil || !reveal {
		return request, err
	}
	revealed, err := c.Client.Post[approval.RevealedArguments](ctx, c.BuildRequestPath(id, "/reveal"), nil)
	request.Arguments, request.CanonicalArgumentsHash, request.MaskedFields = revealed.Arguments, revealed.ArgumentsHash, nil
	return request, err
}

// ListTools returns those of ListEntries that are tools.
func (c Company) ListTools(ctx context.Context, connections ...catalog.Connection) ([]catalog.Entry, error) {
	entries, err := c.ListEntries(ctx, connections...)
	return catalog.FilterTools(entries), err
}

// ListEntries returns the catalog entries of connections, sorted by scope. It omits removed entries.
func (c Company) ListEntries(ctx context.Context, connections ...catalog.Connection) (tools []catalog.Entry, err error) {
	for _, connection := range connections {
		list, err := c.Client.Get[catalog.EntryList](ctx, BuildConnectionPath(connection.ID, "/catalog"))
		if err != nil {
			return nil, err
		}
		tools = append(tools, slices.DeleteFunc(list.Catalog, func(e catalog.Entry) bool { return e.Status == "removed" })...)
	}
	slices.SortFunc(tools, func(a, b catalog.Entry) int { return strings.Compare(a.Scope, b.Scope) })
	return tools, nil
}

// FindTool is FindEntry for an entry that is a tool.
func (c Company) FindTool(ctx context.Context, name string) (catalog.Entry, error) {
	entry, err := c.FindEntry(ctx, name)
	if err == nil && !entry.IsTool() {
		return catalog.Entry{}, NewUnknownToolError(name)
	}
	return entry, err
}

// FindEntry returns the only catalog entry whose scope, gateway name or upstream name equals name.
func (c Company) FindEntry(ctx context.Context, name string) (catalog.Entry, error) {
	connections, err := Connections.List(ctx, c)
	if err != nil {
		return catalog.Entry{}, err
	}
	key, _, hasKey := strings.Cut(name, ".")
	if index := slices.IndexFunc(connections, func(c catalog.Connection) bool { return hasKey && c.Key == key }); index >= 0 {
		connections = connections[index : index+1]
	}
	tools, err := c.ListEntries(ctx, connections...)
	if err != nil {
		return catalog.Entry{}, err
	}
	tools = slices.DeleteFunc(tools, func(e catalog.Entry) bool { return name != e.Scope && name != e.GatewayName && name != e.Name })
	switch len(tools) {
	case 0:
		return catalog.Entry{}, NewUnknownToolError(name)
	case 1:
		return tools[0], nil
	}
	return catalog.Entry{}, fmt.Errorf("several connections have a tool named %q%s", name,
		FormatChoices(tools, func(e catalog.Entry) (ids.UUID, string) { return e.ID, e.Scope }))
}

// NewUnknownToolError returns the error for a name that matches no tool.
func NewUnknownToolError(name string) error {
	return fmt.Errorf("there is no tool %q; 'toolgate tools' lists all tools", name)
}
