package console

import (
	"cmp"
	"slices"
	"strings"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type groupHandler struct {
	groups  *identity.Groups
	members *identity.Members
}

func (h groupHandler) listEndpoints() []endpoint {
	const itemPath = "/groups/{groupId}"
	return []endpoint{
		newPage("/groups", h.showGroups),
		newActionFunc("/groups", h.groups.CreateGroup, func(rc *requestContext, out identity.Group) error {
			return rc.redirect("/groups/"+string(out.ID), "Group created")
		}),
		newPage(itemPath, h.showGroup),
		newAction(itemPath, h.groups.UpdateGroup, "Group saved"),
		newRedirectAction(itemPath+"/delete", h.groups.DeleteGroup, "/groups", "Group deleted"),
		newAction(itemPath+"/members", h.groups.AddGroupMembers, "Members added", h.resolveEmails),
		newAction(itemPath+"/members/{userId}/delete", h.groups.RemoveGroupMember, "Manual membership removed"),
	}
}

func (h groupHandler) showGroups(rc *requestContext) error {
	list, err := callService(rc, h.groups.ListGroups, identity.GroupQuery{OmitMembers: true})
	if err != nil {
		return err
	}
	groups := slices.DeleteFunc(list.Groups, func(g identity.Group) bool { return !rc.matchesSearch(g.Name, toText(g.ClaimValue)) })
	slices.SortFunc(groups, func(a, b identity.Group) int { return cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name)) })
	return rc.renderPage("groups", "Groups", paginate(rc, groups, func(g identity.Group) ids.UUID { return g.ID }))
}

type groupPage struct {
	identity.GroupDetail
	Members rowPage[groupMemberView]
}

type groupMemberView struct {
	identity.Member
	IsManual, IsByClaim bool
}

func (h groupHandler) showGroup(rc *requestContext) error {
	group, err := callService(rc, h.groups.GetGroup, rc.getPathID("groupId"))
	if err != nil {
		return err
	}
	list, err := callService(rc, h.members.ListMembers, jsonapi.Paging{})
	if err != nil {
		return err
	}
	var views []groupMemberView
	for _, member := range list.Members {
		view := groupMemberView{Member: member}
		_, view.IsManual = slices.BinarySearch(group.MemberUserIDs, member.UserID)
		_, view.IsByClaim = slices.BinarySearch(group.ClaimUserIDs, member.UserID)
		if (view.IsManual || view.IsByClaim) && rc.matchesSearch(member.Name, toText(member.Email)) {
			views = append(views, view)
		}
	}
	slices.SortStableFunc(views, func(a, b groupMemberView) int { return cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name)) })
	return rc.renderPage("group", group.Name, groupPage{group, paginate(rc, views, func(m groupMemberView) ids.UUID { return m.ID })})
}

// resolveEmails sets userIds to the members whose email addresses are in the control _emails. A member without an address is matched by name.
func (h groupHandler) resolveEmails(rc *requestContext, form formFields) error {
	list, err := callService(rc, h.members.ListMembers, jsonapi.Paging{})
	if err != nil {
		return err
	}
	userIDsByEmail := map[string][]ids.UUID{}
	for _, member := range list.Members {
		if email := strings.ToLower(*cmp.Or(member.Email, &member.Name)); member.UserID != "" {
			userIDsByEmail[email] = append(userIDsByEmail[email], member.UserID)
		}
	}
	var userIDs []ids.UUID
	for email := range strings.FieldsFuncSeq(rc.getFormValue("_emails"), func(r rune) bool { return strings.ContainsRune(",;\r\n", r) }) {
		email = strings.TrimSpace(email)
		matches := userIDsByEmail[strings.ToLower(email)]
		if email != "" && len(matches) != 1 {
			return apierror.Unprocessable("%d members have the email address %.254q", len(matches), email)
		}
		userIDs = append(userIDs, matches...)
	}
	form["userIds"] = userIDs
	return nil
}
