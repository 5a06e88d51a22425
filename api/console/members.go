package console

import (
	"cmp"
	"fmt"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type memberHandler struct{ members *identity.Members }

func (h memberHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/members", h.showMembers),
		newActionFunc("/members", h.members.AddMember, renderInvitation),
		newActionFunc("/members/{memberId}/invitation", h.members.ReinviteMember, renderInvitation),
		newActionFunc("/members/{memberId}/sign-in-reset", h.members.ResetSignIn, func(rc *requestContext, out identity.InvitedMember) error {
			return renderSignInLink(rc, "Sign-in reset", out)
		}),
		newActionFunc("/members/{memberId}", h.members.UpdateMember, reportSavedMember("Member saved")),
		newActionFunc("/members/{memberId}/remove", h.members.RemoveMember, reportSavedMember("Member removed")),
		newActionFunc("/members/{memberId}/permissions", h.members.SetPermissions, reportSavedMember("Permissions saved")),
	}
}

func renderInvitation(rc *requestContext, out identity.InvitedMember) error {
	if out.InviteURL == "" {
		return rc.redirect("", "Member added")
	}
	return renderSignInLink(rc, "Invitation ready", out)
}

func renderSignInLink(rc *requestContext, title string, out identity.InvitedMember) error {
	return rc.renderSecret(title, "Send this link to "+out.Name+". It can be used once, expires in seven days, and is not shown again.", out.InviteURL)
}

// reportSavedMember shows notice, followed by the permissions that the member's role limits to reads.
// For a member who was archived, it shows what that ended instead.
func reportSavedMember(notice string) func(*requestContext, identity.Member) error {
	return func(rc *requestContext, saved identity.Member) error {
		if saved.Ended != nil {
			return rc.renderPage("member-removed", "Member removed", saved)
		}
		if len(saved.ReadOnlyPermissions) == 0 {
			return rc.redirect("", notice)
		}
		keys := strings.Trim(fmt.Sprint(saved.ReadOnlyPermissions), "[]")
		return rc.redirect("", notice+". A viewer cannot make changes or calls, so these permit only reads: "+strings.ReplaceAll(keys, " ", ", "))
	}
}

type memberView struct{ identity.Member }

// permissionCheckbox is one row of the permissions form. It embeds the grant, so that saving the form retains the grant's scope.
type permissionCheckbox struct {
	identity.Grant
	Description string
	IsGranted   bool
}

var permissionDescriptions = []struct {
	key         access.Permission
	description string
}{
	{access.ToolsAdmin, "Manage gateways, rules, agents and members"},
	{access.ManageConnections, "Manage every app and identity"},
	{access.ManageRuntime, "Stop and restart runtimes"},
	{access.ViewAudit, "Read the audit trail"},
	{access.UseTools, "Call tools, and make test calls"},
	{access.RunAgents, "Start coding agents with toolgate run"},
}

// ListPermissionCheckboxes returns a checkbox for each grant that the member has, and for each key that they lack.
func (m memberView) ListPermissionCheckboxes() (checkboxes []permissionCheckbox) {
	for _, p := range permissionDescriptions {
		initialCount, description := len(checkboxes), cmp.Or(m.GetRestriction(p.key), p.description)
		for _, grant := range m.Grants {
			if grant.PermissionKey == p.key {
				checkboxes = append(checkboxes, permissionCheckbox{grant, description, true})
			}
		}
		if len(checkboxes) == initialCount {
			checkboxes = append(checkboxes, permissionCheckbox{identity.Grant{PermissionKey: p.key}, description, false})
		}
	}
	return checkboxes
}

func (h memberHandler) showMembers(rc *requestContext) error {
	list, err := callService(rc, h.members.ListMembers, jsonapi.Paging{})
	if err != nil {
		return err
	}
	var members []memberView
	for _, member := range list.Members {
		if member.UserID != "" && rc.matchesSearch(member.Name, toText(member.Email)) {
			members = append(members, memberView{member})
		}
	}
	return rc.renderPage("members", "Members", paginate(rc, members, func(m memberView) ids.UUID { return m.ID }))
}
