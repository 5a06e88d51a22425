package e2e

import (
	"crypto/rand"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// acceptInvitation submits the inviteUrl of invitation, and returns a client with the session cookie.
func (c *company) acceptInvitation(invitation apiResponse) client {
	c.t.Helper()
	anonymous := c.admin.withKey("")
	return anonymous.withCookiesFrom(anonymous.withoutBaseURL().submitForm(invitation.requireString("inviteUrl")).requireSubmitted())
}

func TestLastAdminCheckIgnoresPendingInvitations(t *testing.T) {
	c := newCompany(t)
	owner := c.createUser("owner")
	c.admin.patch(c.path+"/members/"+c.admin.get(c.path+"/members").requireString("members.0.id"), `{"status": "archived"}`).requireOK()
	invitation := owner.post(c.path+"/members", `{"name": "Successor", "email": "%s@example.com", "membershipRole": "admin"}`, rand.Text()).
		requireStatus(http.StatusCreated)
	ownPath := c.path + "/members/" + owner.memberID

	owner.patch(ownPath, `{"membershipRole": "viewer"}`).requireStatus(http.StatusConflict).requireField("code", "last_admin")
	owner.patch(ownPath, `{"status": "suspended"}`).requireStatus(http.StatusConflict).requireField("code", "last_admin")
	c.acceptInvitation(invitation).submitForm("/sign-out").requireSubmitted()
	owner.patch(ownPath, `{"membershipRole": "viewer"}`).requireStatus(http.StatusConflict).requireField("code", "last_admin")
	c.acceptInvitation(owner.post(c.path+"/members/"+invitation.requireString("id")+"/sign-in-reset", "").requireStatus(http.StatusCreated))
	owner.patch(ownPath, `{"membershipRole": "viewer"}`).requireOK()
}

func TestSignInResetRevokesCredentials(t *testing.T) {
	c := newCompany(t)
	connectionID := c.newOAuthFixture().createConnection("per_user", "")
	g := c.createGateway(c.allowAllTools(), ", "+personalTokensEnabled)
	admin, target, anonymous := c.createUser("admin"), c.createUser("operator"), c.admin.withKey("")
	email := target.get("/api/me").requireString("email")
	cookieClient := anonymous.withCookiesFrom(anonymous.withoutBaseURL().get(target.post("/api/sign-in-links", "").requireString("url")))
	cookieClient.submitForm("/account/password", "password:secret", testPassword).requireSubmitted()
	unusedLink, personalToken := target.post("/api/sign-in-links", "").requireString("url"), target.createPersonalToken(g)
	target.authorizeConnection(connectionID, "target@example.com")

	reset := admin.post(c.path+"/members/"+target.memberID+"/sign-in-reset", "").requireStatus(http.StatusCreated)
	for _, response := range []apiResponse{target.get("/api/me"), cookieClient.get("/api/me"), anonymous.signIn(email, testPassword), anonymous.withoutBaseURL().get(unusedLink)} {
		response.requireStatus(http.StatusUnauthorized)
	}
	personalToken.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
	c.admin.get("/api/tool-connections/"+connectionID+"/grants").requireField(`grants.#(kind=="user").status`, "revoked")
	admin.post(c.path+"/members/"+target.memberID+"/invitation", "").requireStatus(http.StatusConflict)
	c.queryAudit(c.admin, "search=member.sign_in_reset").requireField("events.#.actorId", `["`+admin.id+`"]`)

	anonymous.withoutBaseURL().get(reset.requireString("inviteUrl")).requireOK() // a GET, as from a link preview, does not consume the link
	c.acceptInvitation(reset).submitForm("/account/password", "password:secret", testPassword+"2").requireSubmitted()
	anonymous.withCookiesFrom(anonymous.signIn(email, testPassword+"2").requireSubmitted()).get("/api/me").requireField("id", target.id)
}

func TestSignInResetCannotEscalatePrivileges(t *testing.T) {
	c := newCompany(t)
	owner, admin, toolsAdmin, twoCompanyMember := c.createUser("owner"), c.createUser("admin"), c.createUser("operator"), c.createUser("viewer")
	c.setPermissions(toolsAdmin.memberID, `{"permissionKey": "tools:admin"}`)
	otherCompany := getSharedServer(t).createCompany(t)
	otherMemberID := otherCompany.admin.createResource(otherCompany.path+"/members", `{"userId": %q}`, twoCompanyMember.id)
	otherCompany.admin.patch(otherCompany.path+"/members/"+otherMemberID, `{"status": "suspended"}`).requireOK()
	c.createAgent()
	members := c.admin.get(c.path + "/members")
	reset := func(actor client, memberID string) apiResponse {
		return actor.post(c.path+"/members/"+memberID+"/sign-in-reset", "")
	}

	reset(owner.client, twoCompanyMember.memberID).requireStatus(http.StatusConflict).requireField("code", "account_has_other_access")
	reset(owner.client, members.requireString("members.0.id")).requireStatus(http.StatusConflict).requireField("code", "account_has_other_access") // the instance admin
	reset(owner.client, owner.memberID).requireStatus(http.StatusConflict).requireField("code", "own_account")
	reset(owner.client, otherMemberID).requireStatus(http.StatusNotFound)
	reset(owner.client, members.requireString(`members.#(principalType=="agent").id`)).requireStatus(http.StatusUnprocessableEntity)
	reset(admin.client, owner.memberID).requireStatus(http.StatusForbidden)
	reset(toolsAdmin.client, c.createUser("viewer").memberID).requireStatus(http.StatusForbidden)
	for _, unaffected := range []client{owner.client, twoCompanyMember.client, c.admin} {
		unaffected.get("/api/me").requireOK()
	}

	reset(owner.client, admin.memberID).requireStatus(http.StatusCreated)
	reset(c.admin, twoCompanyMember.memberID).requireStatus(http.StatusCreated)
}

// getNotice returns the notice cookie that a console form's response set.
func (r apiResponse) getNotice() string {
	r.t.Helper()
	cookieClient, err := http.ParseSetCookie(r.requireSubmitted().Header.Get("Set-Cookie"))
	require.NoError(r.t, err)
	notice, err := url.QueryUnescape(cookieClient.Value)
	require.NoError(r.t, err)
	return notice
}

func TestViewerPermissionsAreReportedAsReadOnly(t *testing.T) {
	c := newCompany(t)
	viewer := c.createUser("viewer")
	response := c.admin.submitForm("/members/"+viewer.memberID+"/permissions?company="+c.id,
		"grants:rows", `{"permissionKey": "tools:admin"}`, "grants:rows", `{"permissionKey": "tools:view_audit"}`, "grants:rows", `{"permissionKey": "tools:use"}`)
	assert.Regexp(t, `permit only reads: tools:admin, tools:use$`, response.getNotice())
	assert.Contains(t, c.getPage("/members"), "Changes are rejected")

	path := c.path + "/members/" + viewer.memberID
	c.admin.patch(path, `{"membershipRole": "operator"}`).requireOK().requireField("readOnlyPermissions", "[]")
	c.admin.patch(path, `{"membershipRole": "viewer"}`).requireOK().requireField("readOnlyPermissions", `["tools:admin","tools:use"]`)
}
