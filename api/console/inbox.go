package console

import (
	"cmp"
	"slices"

	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/jsonapi"
)

// approvalList is the data of the inbox in any of its views, and of a poll's response.
type approvalList struct {
	View   string // decided, similar, table, or empty for the cards of pending requests
	Query  approval.GroupQuery
	Cards  []requestCard
	Groups approval.GroupList
	jsonapi.Page
	IsLive       bool
	PendingCount int
	StateHash    string
}

// IsFiltered reports whether any filter or search is set.
func (l approvalList) IsFiltered() bool { return l.Query.Criteria != approval.Criteria{} }

// HasFieldFilter reports whether a filter other than the search is set.
func (l approvalList) HasFieldFilter() bool {
	return l.Query.Criteria != approval.Criteria{Search: l.Query.Search}
}

// BuildGroupURL returns the URL of the table of group's requests that match the current filters.
func (l approvalList) BuildGroupURL(group approval.Group) string {
	criteria := l.Query.Criteria
	criteria.Tool = group.Tool
	if group.ClientName != nil {
		criteria.Client = string(group.ClientID)
	}
	criteria.AgentID, criteria.UserID = cmp.Or(group.AgentID, criteria.AgentID), cmp.Or(group.UserID, criteria.UserID)
	query := jsonapi.EncodeQuery(criteria)
	query.Set("view", "table")
	return "/approvals?" + query.Encode()
}

// loadApprovalList returns the requests that match filter and the criteria in the URL.
func (h approvalHandler) loadApprovalList(rc *requestContext, filter approval.QueueFilter) (list approvalList, err error) {
	if err := rc.checkPermission(h.approvals.List); err != nil {
		return list, err
	}
	if list.Query, err = bindRequest[approval.GroupQuery](rc); err != nil {
		return list, err
	}
	filter.Criteria = list.Query.Criteria
	requests, page, err := h.approvals.ListQueue(rc.Context(), rc.Actor, filter)
	if list.Page = page; err == nil {
		list.Cards, err = h.buildCards(rc, requests, false)
	}
	return list, err
}

func (h approvalHandler) showApprovals(rc *requestContext) error {
	view, filter := rc.GetQueryParam("view"), approval.QueueFilter{Before: rc.getPaging().Cursor, Limit: requestsPerPage}
	switch view {
	case "similar":
		return h.showGroups(rc)
	case "decided":
		filter.Decided = true
	case "table":
		filter.Limit = requestsPerTable
	default:
		view = ""
	}
	list, err := h.loadApprovalList(rc, filter)
	if err != nil {
		return err
	}
	if len(list.Cards) == 0 && filter.Before != "" && !filter.Decided { // every request after the cursor has been decided
		return rc.redirect(rc.BuildURL("cursor", ""), "")
	}
	list.View, list.IsLive = view, view == "" && filter.Before == ""
	return rc.renderPage("approvals", "Approvals", list)
}

func (h approvalHandler) showGroups(rc *requestContext) (err error) {
	list := approvalList{View: "similar"}
	if list.Query, err = bindRequest[approval.GroupQuery](rc); err != nil {
		return err
	}
	if list.Groups, err = callService(rc, h.approvals.ListGroups, list.Query); err != nil {
		return err
	}
	return rc.renderPage("approvals", "Approvals", list)
}

// ListClientNames returns the clients on this page, as suggestions for the filter.
func (l approvalList) ListClientNames() []string {
	return listDistinctNames(l.Cards, func(c requestCard) string { return c.TokenName })
}

// listDistinctNames returns the non-empty names of items, sorted.
func listDistinctNames[T any](items []T, getName func(T) string) (names []string) {
	for _, item := range items {
		if name := getName(item); name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
