package access_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

var userID, otherUserID, agentID, tokenID = ids.New(), ids.New(), ids.New(), ids.New()

func newUser(role access.Role, permissions ...access.Permission) access.Actor {
	return access.Actor{Kind: access.BoardKey, UserID: userID, Role: role, Permissions: permissions}
}

var actors = map[string]access.Actor{
	"system":                access.NewSystemActor(ids.New()),
	"non-member":            newUser(""),
	"viewer":                newUser(access.Viewer),
	"viewer auditor":        newUser(access.Viewer, access.ViewAudit),
	"operator":              newUser(access.Operator),
	"tools admin":           newUser(access.Operator, access.ToolsAdmin),
	"admin":                 newUser(access.AdminRole),
	"owner":                 newUser(access.Owner),
	"instance admin viewer": {Kind: access.Browser, UserID: userID, Role: access.Viewer, InstanceAdmin: true},
	"agent":                 {Kind: access.AgentKey, AgentID: agentID, UserID: userID},
	"run":                   {Kind: access.RunToken, AgentID: agentID},
	"session":               {Kind: access.SessionToken, AgentID: agentID},
	"personal gateway":      {Kind: access.GatewayToken, TokenID: tokenID, UserID: userID},
	"gateway":               {Kind: access.GatewayToken, TokenID: tokenID},
	"sign-in link":          {Kind: access.SignInLink, TokenID: tokenID, UserID: userID},
}

func TestRulesAcceptOnlyExpectedActors(t *testing.T) {
	admins, agents := []string{"admin", "owner", "instance admin viewer"}, []string{"agent", "run"}
	members := append([]string{"viewer", "viewer auditor", "operator", "tools admin"}, admins...)
	for _, c := range []struct {
		rule     access.Rule
		expected []string
	}{
		{access.Rule{}, nil},
		{access.User, append([]string{"non-member"}, members...)},
		{access.Member, members},
		{access.Member.AllowAgents(), slices.Concat(members, agents)},
		{access.Admin, append([]string{"tools admin"}, admins...)},
		{access.NewPermissionRule(access.ManageRuntime, access.ViewAudit), append([]string{"viewer auditor"}, admins...)},
		{access.InstanceAdmin, []string{"instance admin viewer"}},
		{access.Agent, agents},
	} {
		var accepted []string
		for name, actor := range actors {
			if err := c.rule.Check(actor); err == nil {
				accepted = append(accepted, name)
			} else {
				assert.Equal(t, apierror.KindForbidden, apierror.From(err).Kind)
			}
		}
		assert.ElementsMatch(t, c.expected, accepted, c.rule.Name)
	}
}

func TestCheckWriteRejectsViewerOnCompanyRoutes(t *testing.T) {
	auditRule := access.NewPermissionRule(access.ViewAudit)
	assert.ErrorIs(t, access.Member.CheckWrite(actors["viewer"]), access.ErrViewerReadOnly)
	assert.ErrorIs(t, access.Admin.CheckWrite(actors["viewer"]), access.ErrViewerReadOnly)
	assert.ErrorIs(t, auditRule.CheckWrite(actors["viewer auditor"]), access.ErrViewerReadOnly)
	assert.ErrorContains(t, auditRule.CheckWrite(actors["viewer"]), "Missing permission: tools:view_audit")
	assert.ErrorIs(t, access.Member.CheckWrite(actors["non-member"]), access.ErrNotMember)

	assert.NoError(t, access.User.CheckWrite(actors["viewer"]), "the route is not scoped to a company")
	assert.NoError(t, access.Member.CheckWrite(actors["operator"]))
	assert.NoError(t, access.Admin.CheckWrite(actors["instance admin viewer"]))
}

func TestGetPrincipal(t *testing.T) {
	for name, expected := range map[string][2]string{
		"owner": {"user", string(userID)}, "personal gateway": {"user", string(userID)},
		"agent": {"agent", string(agentID)}, "session": {"agent", string(agentID)},
		"gateway": {"system", string(tokenID)}, "system": {"system", ""},
	} {
		kind, id := actors[name].GetPrincipal()
		assert.Equal(t, expected, [2]string{kind, string(id)}, name)
	}
}

func TestCallVisibility(t *testing.T) {
	for name, c := range map[string]struct {
		actor           string
		call            access.Call
		canSee, canRead bool
	}{
		"another user's call":              {"operator", access.Call{UserID: otherUserID}, true, false},
		"call without a user":              {"operator", access.Call{}, true, false},
		"own call":                         {"operator", access.Call{UserID: userID}, true, true},
		"approver":                         {"operator", access.Call{ActorMayDecide: true}, true, true},
		"auditor":                          {"viewer auditor", access.Call{}, true, true},
		"own identity":                     {"viewer", access.Call{UserID: otherUserID, IdentityOwnerID: userID}, true, true},
		"own call, another identity":       {"operator", access.Call{UserID: userID, IdentityOwnerID: otherUserID}, false, false},
		"approver, another identity":       {"operator", access.Call{IdentityOwnerID: otherUserID, ActorMayDecide: true}, false, false},
		"auditor, another identity":        {"viewer auditor", access.Call{IdentityOwnerID: otherUserID}, false, false},
		"admin, another identity":          {"admin", access.Call{IdentityOwnerID: otherUserID}, true, true},
		"agent that acts for the user":     {"agent", access.Call{UserID: userID}, true, false},
		"actor and call both have no user": {"run", access.Call{}, true, false},
	} {
		assert.Equal(t, c.canSee, actors[c.actor].CanSee(c.call.IdentityOwnerID), name)
		assert.Equal(t, c.canRead, actors[c.actor].CanReadContent(c.call), name)
	}
}
