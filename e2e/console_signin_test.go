package e2e

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/coreos/go-oidc/v3/oidc/oidctest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// withoutBaseURL returns a client that takes absolute URLs, such as a Location header.
func (c client) withoutBaseURL() client {
	c.URL = ""
	return c
}

// withCookiesFrom returns a client that authenticates only with the cookies that r set.
func (c client) withCookiesFrom(r apiResponse) client {
	var cookies []string
	for _, line := range r.Header.Values("Set-Cookie") {
		cookies = append(cookies, strings.Split(line, ";")[0])
	}
	return c.withKey("").withHeader("Cookie", strings.Join(cookies, "; "))
}

// inviteMember adds a member with email, and returns the path of the invitation URL.
func (c *company) inviteMember(email string) string {
	c.t.Helper()
	link, err := url.Parse(c.admin.post(c.path+"/members", `{"name": "Approver", "email": %q}`, email).requireStatus(http.StatusCreated).requireString("inviteUrl"))
	require.NoError(c.t, err)
	return link.Path
}

func (c client) signIn(email, password string, extraFields ...string) apiResponse {
	c.t.Helper()
	return c.withKey("").submitForm("/sign-in", append(extraFields, "email", email, "password:secret", password)...)
}

func TestConsolePasswordAuthentication(t *testing.T) {
	c := newCompany(t)
	email, anonymous := rand.Text()+"@example.com", c.admin.withKey("")
	invitation := c.inviteMember(email)
	assert.Empty(t, anonymous.get(invitation).requireOK().Header.Values("Set-Cookie"), "a GET of the invitation must neither consume it nor create a session")
	anonymous.withHeader("Sec-Fetch-Site", "cross-site").submitForm(invitation).requireStatus(http.StatusForbidden)
	invitee := anonymous.withCookiesFrom(anonymous.submitForm(invitation).requireSubmitted())
	anonymous.submitForm(invitation).requireStatus(http.StatusUnauthorized)
	invitee.submitForm("/account/password", "email", "other@example.com", "password:secret", testPassword).requireSubmitted()
	invitee.get("/api/me").requireField("email", email)

	wrongPassword := anonymous.signIn(email, "not the password").requireStatus(http.StatusUnauthorized)
	assert.Equal(t, wrongPassword.String(), anonymous.signIn("unknown"+email, testPassword).String())
	anonymous.withHeader("Sec-Fetch-Site", "cross-site").signIn(email, testPassword).requireStatus(http.StatusForbidden)
	for next, expected := range map[string]string{"/audit?window=7d": "/audit?window=7d", "//example.com": "/", `/\example.com`: "/", "/\t/example.com": "/"} {
		assert.Equal(t, expected, anonymous.signIn(email, testPassword, "_next", next).requireSubmitted().Header.Get("Location"))
	}
	signInResponse := anonymous.signIn(email, testPassword).requireSubmitted()
	assert.Contains(t, signInResponse.Header.Get("Set-Cookie"), "HttpOnly; SameSite=Lax")
	secondSession := anonymous.withCookiesFrom(signInResponse)
	secondSession.withHeader("Sec-Fetch-Site", "cross-site").submitForm("/secrets", "name", "Forged", "value", "x").requireStatus(http.StatusForbidden)

	c.server.execSQL(t, `UPDATE tokens SET created_at = now() - interval '1 hour' WHERE user_id = $1`, secondSession.get("/api/me").requireString("id"))
	secondSession.submitForm("/account/password", "password:secret", testPassword+"2").requireStatus(http.StatusBadRequest).
		requireField("details.0.message", "currentPassword is wrong")
	linkSession := anonymous.withCookiesFrom(anonymous.withoutBaseURL().get(secondSession.post("/api/sign-in-links", "").requireString("url")))
	linkSession.submitForm("/account/password", "password:secret", testPassword+"2").requireStatus(http.StatusBadRequest).
		requireField("details.0.message", "currentPassword is wrong")
	secondSession.submitForm("/account/password", "password:secret", testPassword+"2", "currentPassword:secret", testPassword).requireSubmitted()
	invitee.get("/").requireStatus(http.StatusUnauthorized)
	anonymous.signIn(email, testPassword).requireStatus(http.StatusUnauthorized)
	secondSession.submitForm("/sign-out").requireSubmitted()
	secondSession.get("/").requireStatus(http.StatusUnauthorized)

	// An invitation to the same email address from another company does not affect this account.
	sameEmailUser := anonymous.withCookiesFrom(anonymous.submitForm(getSharedServer(t).createCompany(t).inviteMember(email)))
	sameEmailUser.submitForm("/account/password", "password:secret", testPassword+"3").requireSubmitted()
	anonymous.withCookiesFrom(anonymous.signIn(email, testPassword+"2").requireSubmitted()).get("/api/companies").requireField("#.id", `["`+c.id+`"]`)
}

func TestInvitationIsReissuedOnlyForUnusedAccount(t *testing.T) {
	c := newCompany(t)
	anonymous := c.admin.withKey("")
	inviteMember := func(role string) apiResponse {
		return c.admin.post(c.path+"/members", `{"name": "Approver", "email": "%s@example.com", "membershipRole": %q}`, rand.Text(), role).
			requireStatus(http.StatusCreated)
	}
	reinvite := func(actor client, memberID string) apiResponse {
		return actor.post(c.path+"/members/"+memberID+"/invitation", "")
	}
	acceptInvitation := func(invitee apiResponse) apiResponse {
		return anonymous.withoutBaseURL().submitForm(invitee.requireString("inviteUrl"))
	}

	firstInvitation := inviteMember("operator")
	id := firstInvitation.requireString("id")
	expiredInvitation := reinvite(c.admin, id).requireStatus(http.StatusCreated)
	acceptInvitation(firstInvitation).requireStatus(http.StatusUnauthorized)
	c.server.execSQL(t, `
		WITH deleted AS (DELETE FROM tokens WHERE user_id = $1) UPDATE users SET invited_until = now() - interval '1 year' WHERE id = $1`, expiredInvitation.requireString("userId"))
	assert.Contains(t, c.getPage("/members"), "Invitation expired")
	newInvitation := reinvite(c.admin, id).requireStatus(http.StatusCreated)
	anonymous.withCookiesFrom(acceptInvitation(newInvitation).requireSubmitted()).get("/api/me").requireField("id", firstInvitation.requireString("userId"))
	assert.NotContains(t, c.getPage("/members"), id+"/invitation")
	assert.Len(t, c.admin.get("/api/tool-gateway/audit?search=member.reinvited&companyId="+c.id).requireOK().getStrings("events.#.id"), 2)

	toolsAdmin, twoCompanyMember, otherCompany := c.createUser("operator"), inviteMember("operator"), getSharedServer(t).createCompany(t)
	otherCompany.admin.createResource(otherCompany.path+"/members", `{"userId": %q}`, twoCompanyMember.requireString("userId"))
	c.createAgent()
	for _, activeMemberID := range []string{id, toolsAdmin.memberID, twoCompanyMember.requireString("id"), c.admin.get(c.path + "/members").requireString(`members.#(principalType=="agent").id`)} {
		reinvite(c.admin, activeMemberID).requireStatus(http.StatusConflict).requireField("code", "account_in_use")
	}
	acceptInvitation(twoCompanyMember).requireSubmitted()

	c.setPermissions(toolsAdmin.memberID, `{"permissionKey": "tools:admin"}`)
	reinvite(toolsAdmin.client, inviteMember("admin").requireString("id")).requireStatus(http.StatusForbidden)
	reinvite(toolsAdmin.client, inviteMember("viewer").requireString("id")).requireStatus(http.StatusCreated)
}

func TestConsoleThrottlesFailedSignIns(t *testing.T) {
	c := newCompany(t)
	email, statuses := rand.Text()+"@example.com", map[int]int{}
	for _, status := range runConcurrently(14, func(int) int { return c.admin.signIn(email, "a guess").Status }) {
		statuses[status]++
	}
	assert.Equal(t, map[int]int{http.StatusUnauthorized: 10, http.StatusTooManyRequests: 4}, statuses)
	c.admin.signIn("other"+email, "a guess").requireStatus(http.StatusUnauthorized)
}

// fakeIssuer is an OpenID Connect provider that validates the client secret and PKCE, and signs the claims that a test supplies.
type fakeIssuer struct {
	*httptest.Server
	key   *rsa.PrivateKey
	codes sync.Map // authorization code to {PKCE challenge, ID token}
}

func newFakeIssuer(t *testing.T) *fakeIssuer {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	i, mux := &fakeIssuer{key: key}, http.NewServeMux()
	discovery := &oidctest.Server{PublicKeys: []oidctest.PublicKey{{PublicKey: key.Public(), KeyID: "k", Algorithm: oidc.RS256}}}
	mux.Handle("/", discovery)
	mux.HandleFunc("/token", func(w http.ResponseWriter, r *http.Request) {
		issued, isKnownCode := i.codes.LoadAndDelete(r.FormValue("code"))
		challenge := sha256.Sum256([]byte(r.FormValue("code_verifier")))
		if _, secret, _ := r.BasicAuth(); !isKnownCode || secret != "client-secret" || issued.([2]string)[0] != base64.RawURLEncoding.EncodeToString(challenge[:]) {
			respondWithJSON(http.StatusBadRequest, `{"error": "invalid_grant", "error_description": "client-secret"}`)(w, r)
			return
		}
		respondWithJSON(http.StatusOK, fmt.Sprintf(`{"access_token": "a", "token_type": "Bearer", "id_token": %q}`, issued.([2]string)[1]))(w, r)
	})
	i.Server = httptest.NewServer(mux)
	t.Cleanup(i.Close)
	discovery.SetIssuer(i.URL)
	return i
}

// authorize simulates a browser's authorization request from path, and returns a client with its cookies, and the callback path.
// claims holds JSON members. If a name is duplicated, the last value applies.
func (i *fakeIssuer) authorize(browserClient client, path, claims string) (client, string) {
	browserClient.t.Helper()
	redirect := browserClient.get(path).requireStatus(http.StatusSeeOther)
	consent, err := url.Parse(redirect.Header.Get("Location"))
	require.NoError(browserClient.t, err)
	authorizationQuery, code := consent.Query(), rand.Text()
	i.codes.Store(code, [2]string{authorizationQuery.Get("code_challenge"), oidctest.SignIDToken(i.key, "k", oidc.RS256, fmt.Sprintf(
		`{"iss": %q, "aud": "toolgate", "exp": %d, "nonce": %q, %s}`, i.URL, time.Now().Add(time.Hour).Unix(), authorizationQuery.Get("nonce"), claims))})
	return browserClient.withCookiesFrom(redirect), "/sso/callback?code=" + code + "&state=" + authorizationQuery.Get("state")
}

func TestConsoleSingleSignOn(t *testing.T) {
	t.Parallel()
	provider := newFakeIssuer(t)
	s := newServer(createDatabaseDir(t), "--oidc-issuer", provider.URL, "--oidc-client-id", "toolgate", "--public-url", "https://localhost")
	s.Env = []string{"TOOLGATE_OIDC_CLIENT_SECRET=client-secret"}
	s.start(t)
	c := s.createCompany(t)
	anonymous, invitation := c.admin.withKey(""), c.inviteMember("approver@example.com")
	signOn := func(claims string) apiResponse {
		browserClient, callback := provider.authorize(anonymous, "/sso?next=/agents", claims)
		return browserClient.get(callback)
	}
	const approverClaims = `"sub": "1", "email": "Approver@example.com", "email_verified": true`
	assert.Contains(t, anonymous.get("/").requireStatus(http.StatusUnauthorized).String(), "/sso?next=")

	signInResponse := signOn(approverClaims).requireStatus(http.StatusSeeOther)
	assert.Equal(t, "/agents", signInResponse.Header.Get("Location"))
	assert.Contains(t, signInResponse.Header.Values("Set-Cookie")[1], "HttpOnly; Secure")
	anonymous.withCookiesFrom(signInResponse).get("/api/me").requireField("email", "approver@example.com")
	anonymous.get(invitation).requireStatus(http.StatusUnauthorized)

	c.inviteMember("newcomer@example.com")
	for claims, status := range map[string]int{
		`"sub": "2", "email": "newcomer@example.com", "email_verified": false`:   http.StatusForbidden,
		`"sub": "2", "email": "newcomer@example.com", "email_verified": "false"`: http.StatusForbidden,
		`"sub": "1", "email": "approver@example.com", "email_verified": false`:   http.StatusForbidden,
		`"sub": "3", "email": "approver@example.com", "email_verified": true`:    http.StatusForbidden,
		`"sub": "4", "email": "stranger@example.com", "email_verified": true`:    http.StatusForbidden,
		`"sub": "2", "email": "newcomer@example.com"`:                            http.StatusForbidden,
		approverClaims + `, "nonce": "another"`:                                  http.StatusUnauthorized,
		approverClaims + `, "aud": "another"`:                                    http.StatusBadGateway,
		approverClaims + `, "exp": 1`:                                            http.StatusBadGateway,
	} {
		rejection := signOn(claims)
		assert.Equal(t, status, rejection.Status, claims)
		assert.NotContains(t, strings.Join(rejection.Header.Values("Set-Cookie"), " "), "toolgate_session", claims)
	}

	browserClient, callback := provider.authorize(anonymous, "/sso", approverClaims)
	anonymous.get(callback).requireStatus(http.StatusUnauthorized)
	browserClient.get(callback + "x").requireStatus(http.StatusUnauthorized)
	browserClient.get(callback).requireStatus(http.StatusSeeOther)
	browserClient.get(callback).requireStatus(http.StatusBadGateway)
	assert.NotContains(t, s.ReadLog(), "client-secret")

	// A user who accepted an invitation must not retain access after the owner of its email address signs in with SSO.
	firstInvitee := anonymous.withCookiesFrom(anonymous.submitForm(c.inviteMember("payer@example.com")).requireSubmitted())
	const payerClaims = `"sub": "5", "email": "payer@example.com", "email_verified": true`
	keyID := firstInvitee.createResource("/api/board-api-keys", `{"name": "kept"}`)
	signOn(payerClaims).requireStatus(http.StatusConflict)
	firstInvitee.delete("/api/board-api-keys/" + keyID).requireOK()
	signOn(payerClaims).requireStatus(http.StatusSeeOther)
	firstInvitee.get("/api/me").requireStatus(http.StatusUnauthorized)
	anonymous.withCookiesFrom(anonymous.submitForm(c.inviteMember("auditor@example.com"))).submitForm("/account/password", "password:secret", testPassword).
		requireSubmitted()
	signOn(`"sub": "6", "email": "auditor@example.com", "email_verified": true`).requireStatus(http.StatusConflict)

	// If two accounts have one email address, the user must link SSO while signed in to one of them.
	const newUserClaims = `"sub": "2", "email": "newcomer@example.com", "email_verified": "true"`
	signedInClient := anonymous.withCookiesFrom(anonymous.submitForm(s.createCompany(t).inviteMember("newcomer@example.com")))
	signOn(newUserClaims).requireStatus(http.StatusConflict)
	browserClient, callback = provider.authorize(signedInClient, "/account/sso", newUserClaims)
	browserClient.get(callback).requireStatus(http.StatusSeeOther)
	anonymous.withCookiesFrom(signOn(newUserClaims)).get("/api/me").requireField("id", signedInClient.get("/api/me").requireString("id"))

	checkGroupClaims(s.createCompany(t), signOn)
}
