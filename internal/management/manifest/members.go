package manifest

import (
	"context"
	"slices"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type memberSpec struct {
	Email          string      `json:"email" validate:"required"`
	Name           string      `json:"name"`
	MembershipRole access.Role `json:"membershipRole" validate:"oneof=owner admin operator viewer caller"`
	Status         string      `json:"status" validate:"oneof=pending active suspended archived"`
}

// SetDefaults implements jsonapi.Defaulter.
func (m *memberSpec) SetDefaults() { m.MembershipRole, m.Status = access.Operator, statusActive }

func newMemberSpec(m identity.Member) memberSpec {
	return memberSpec{*m.Email, m.Name, m.MembershipRole, m.Status}
}

func (m memberSpec) toFields() identity.MemberFields {
	return identity.MemberFields{Name: m.Name, Email: &m.Email, MembershipRole: m.MembershipRole, Status: m.Status}
}

// loadMembers sets s.members to the members that a file can identify: those whose email address no other member has.
func (s *session) loadMembers(ctx context.Context) error {
	list, err := s.services.Members.ListMembers(ctx, s.actor, jsonapi.Paging{})
	s.members = map[string]identity.Member{}
	for _, m := range list.Members {
		if m.UserID != "" && m.Email != nil {
			if s.names.add("user", *m.Email, m.UserID); s.names.byName[objectKey{"user", *m.Email}] != "" {
				s.members[*m.Email] = m
			}
		}
	}
	return err
}

// listMembers reloads s.members, and returns a storedObject for each, sorted by email address. Its ID is the user's, as in references.
func listMembers[T any](ctx context.Context, s *session, getValue func(identity.Member) T) (objects []storedObject[T], err error) {
	err = s.loadMembers(ctx)
	for email, m := range s.members {
		objects = append(objects, storedObject[T]{id: m.UserID, name: email, value: getValue(m), isArchived: m.Status == statusArchived})
	}
	slices.SortFunc(objects, func(a, b storedObject[T]) int { return strings.Compare(a.name, b.name) })
	return objects, err
}

// memberSection invites and updates members. It prunes none, because users also join by signing in, and a removal cannot be undone:
// it revokes tokens. A file removes a member with the status archived.
type memberSection struct {
	baseSection[memberSpec]
	invitedCount int
}

func (*memberSection) getLayout() layout {
	return layout{listKey: "members", kind: "member", nameKey: "email", apiKeyField: "email"}
}

func (s *memberSection) list(ctx context.Context) ([]storedObject[memberSpec], error) {
	return listMembers(ctx, s.session, newMemberSpec)
}

// expandShorthand defaults the fields of an existing member to their stored values, so that an omission never widens access.
func (s *memberSection) expandShorthand(n *node) {
	email := n.getString("email")
	if member, exists := s.members[email]; exists {
		if n.getString("name") == email { // the reconciler's default
			n.delete("name")
		}
		for _, field := range toTree(newMemberSpec(member)).children {
			n.addIfAbsent(field)
		}
	}
}

// applyShorthand restores the default role, because an omitted role would retain the stored one.
func (*memberSection) applyShorthand(n *node) {
	n.addIfAbsent(newString("membershipRole", string(access.Operator)))
}

// getUpdateOrder puts the members who become or remain admins first, so that a file can replace the only admin.
func (*memberSection) getUpdateOrder(desired memberSpec) int {
	if desired.toFields().IsActiveAdmin() {
		return 0
	}
	return 1
}

func (s *memberSection) create(ctx context.Context, desired memberSpec) (ids.UUID, error) {
	request := identity.NewMember{Name: desired.Name, Email: desired.Email, MembershipRole: desired.MembershipRole}
	if err := jsonapi.Validate(&request); err != nil {
		return "", err
	}
	invited, err := s.services.Members.AddMember(ctx, s.actor, request)
	if err != nil {
		return "", err
	}
	if desired.Status != invited.Status {
		_, err = s.services.Members.UpdateMember(ctx, s.actor, buildPatch(invited.ID, invited.MemberFields, desired.toFields()))
	} else {
		s.invitedCount++
	}
	return invited.UserID, err
}

func (s *memberSection) update(ctx context.Context, current storedObject[memberSpec], desired memberSpec) error {
	_, err := s.services.Members.UpdateMember(ctx, s.actor, buildPatch(s.members[current.name].ID, current.value.toFields(), desired.toFields()))
	return err
}

func (s *memberSection) finishApply(ctx context.Context) error {
	if s.invitedCount > 0 {
		s.addWarning(s.root.get("members").line, "new members (%d) get no invitation link from a file; they use single sign-on, or a link from 'toolgate members reinvite EMAIL'", s.invitedCount)
	}
	return s.loadMembers(ctx) // later sections refer to the new users
}

type grantList struct {
	Grants []identity.Grant `json:"grants" validate:"max=200,dive"`
}

// grantSection is separate from memberSection, because the scope of a grant can refer to objects of later sections.
type grantSection struct{ baseSection[grantList] }

func (*grantSection) getLayout() layout {
	return layout{listKey: "members", kind: "member", nameKey: "email", subfield: "grants", itemDefaults: map[string]any{"grants": identity.Grant{}}}
}

func (s *grantSection) list(ctx context.Context) ([]storedObject[grantList], error) {
	objects, err := listMembers(ctx, s.session, func(m identity.Member) grantList { return grantList{m.Grants} })
	for i := range objects {
		objects[i].isArchived = false // this section is rendered before any reference to an archived member is known
	}
	return objects, err
}

func (s *grantSection) update(ctx context.Context, current storedObject[grantList], desired grantList) error {
	return s.setGrants(ctx, s.members[current.name].ID, desired)
}

func (s *session) setGrants(ctx context.Context, memberID ids.UUID, desired grantList) error {
	request := identity.NewGrants{ByID: jsonapi.ByID{ID: memberID}, Grants: append([]identity.Grant{}, desired.Grants...)}
	_, err := s.services.Members.SetPermissions(ctx, s.actor, request)
	return err
}
