package e2e

import (
	"fmt"
	"html"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"
)

const editorRedirectURI = "https://editor.example.com/callback"

// oauthClient is a registered client with one authorization request for a gateway.
type oauthClient struct {
	gateway  mcpClient // without a token
	verifier string
	request  url.Values
}

// registerOAuthClient registers a client whose request uses the first of redirectURIs.
func (g mcpClient) registerOAuthClient(name string, redirectURIs ...string) oauthClient {
	g.t.Helper()
	g.client = g.withKey("")
	registration := g.post("/oauth/register", `{"client_name": %q, "redirect_uris": ["%s"], "token_endpoint_auth_method": "client_secret_post"}`,
		name, strings.Join(redirectURIs, `", "`)).requireStatus(http.StatusCreated).requireField("token_endpoint_auth_method", "none")
	verifier := oauth2.GenerateVerifier()
	return oauthClient{g, verifier, url.Values{
		"client_id": {registration.requireString("client_id")}, "redirect_uri": {redirectURIs[0]}, "response_type": {"code"}, "state": {"a b&c"},
		"code_challenge": {oauth2.S256ChallengeFromVerifier(verifier)}, "code_challenge_method": {"S256"}, "resource": {g.URL + g.path},
	}}
}

func (o oauthClient) withParameter(name, value string) oauthClient {
	o.request = o.request.Clone()
	o.request.Set(name, value)
	return o
}

func (o oauthClient) getRequestPath() string { return "/oauth/authorize?" + o.request.Encode() }

// submitConsent submits decision as member, and returns the parameters of the authorization response.
func (o oauthClient) submitConsent(member user, decision string) url.Values {
	member.t.Helper()
	return o.parseResponse(member.submitForm(o.getRequestPath(), "decision", decision).requireSubmitted())
}

func (o oauthClient) parseResponse(redirect apiResponse) url.Values {
	redirect.t.Helper()
	uri, query, _ := strings.Cut(redirect.Header.Get("Location"), "?")
	response, err := url.ParseQuery(query)
	require.NoError(redirect.t, err)
	assert.Equal(redirect.t, []string{o.request.Get("redirect_uri"), o.gateway.URL, "a b&c"}, []string{uri, response.Get("iss"), response.Get("state")})
	return response
}

// postForm posts the name and value pairs in fields, and the client's ID, to path.
func (o oauthClient) postForm(path string, fields ...string) apiResponse {
	o.gateway.t.Helper()
	return o.gateway.submitForm(path, append(fields, "client_id", o.request.Get("client_id"))...)
}

func (o oauthClient) redeemCode(code string) apiResponse {
	o.gateway.t.Helper()
	return o.postForm("/oauth/token", "grant_type", "authorization_code", "code", code, "code_verifier", o.verifier,
		"redirect_uri", o.request.Get("redirect_uri"), "resource", o.request.Get("resource"))
}

func (o oauthClient) signIn(member user) (tokens apiResponse) {
	member.t.Helper()
	return o.redeemCode(o.submitConsent(member, "allow").Get("code")).requireOK()
}

func (o oauthClient) refreshTokens(tokens apiResponse) apiResponse {
	o.gateway.t.Helper()
	return o.postForm("/oauth/token", "grant_type", "refresh_token", "refresh_token", tokens.requireString("refresh_token"))
}

// withTokens returns a gateway client that sends the access token in tokens.
func (o oauthClient) withTokens(tokens apiResponse) mcpClient {
	g := o.gateway
	g.client = g.withKey(tokens.requireString("access_token"))
	return g
}

func (r apiResponse) requireOAuthError(code string) {
	r.t.Helper()
	r.requireStatus(http.StatusBadRequest).requireField("error", code)
}

func TestAuthorizationServerValidatesRequests(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	owner, anonymous := c.createUser("owner"), g.withKey("")
	metadataPath := "/.well-known/oauth-protected-resource" + g.path
	challenge := anonymous.withHeader("Origin", "https://editor.example.com").post(g.path, `{}`).requireStatus(http.StatusUnauthorized)
	assert.Equal(t, fmt.Sprintf(`Bearer resource_metadata=%q`, g.URL+metadataPath), challenge.Header.Get("WWW-Authenticate"))
	assert.Contains(t, challenge.Header.Get("Access-Control-Expose-Headers"), "WWW-Authenticate")
	anonymous.get(metadataPath).requireOK().requireField("[resource,authorization_servers]", fmt.Sprintf(`[%q,[%q]]`, g.URL+g.path, g.URL))
	anonymous.get("/.well-known/oauth-authorization-server").requireOK().requireField(
		"[issuer,token_endpoint_auth_methods_supported,client_id_metadata_document_supported,authorization_response_iss_parameter_supported]",
		fmt.Sprintf(`[%q,["none"],true,true]`, g.URL))
	for path, expectedOrigin := range map[string]string{g.path: "*", metadataPath: "*", "/oauth/token": "*", "/oauth/authorize": "", "/api/me": ""} {
		preflight := anonymous.withHeader("Origin", "https://editor.example.com").send(http.MethodOptions, path, "")
		assert.Equal(t, expectedOrigin, preflight.Header.Get("Access-Control-Allow-Origin"), path)
		assert.Equal(t, expectedOrigin != "", preflight.Status == http.StatusNoContent, path)
	}
	anonymous.post("/oauth/register", `{"redirect_uris": ["http://editor.example.com/callback"]}`).requireOAuthError("invalid_redirect_uri")
	anonymous.post("/oauth/register", `{"client_name": %q}`, strings.Repeat("n", 100_000)).requireField("error", "invalid_request")

	editor := g.registerOAuthClient(htmlPayload, editorRedirectURI, "http://127.0.0.1:1/callback")
	page := owner.get(editor.getRequestPath()).requireOK()
	assert.Contains(t, page.String(), ">editor.example.com<")
	assert.NotContains(t, page.String(), htmlPayload)
	assert.Contains(t, page.Header.Get("Content-Security-Policy"), "frame-ancestors 'none'")
	assert.Equal(t, "access_denied", editor.submitConsent(owner, "deny").Get("error"))
	for _, invalid := range []oauthClient{
		editor.withParameter("redirect_uri", editorRedirectURI+"/other"), editor.withParameter("client_id", "unknown"), editor.withParameter("code_challenge", ""),
	} {
		assert.Empty(t, owner.get(invalid.getRequestPath()).requireStatus(http.StatusBadRequest).Header.Get("Location"))
		owner.submitForm(invalid.getRequestPath(), "decision", "allow").requireStatus(http.StatusBadRequest)
	}
	loopback := editor.withParameter("redirect_uri", "http://127.0.0.1:2/callback")
	for name, expectedError := range map[string]string{"code_challenge_method": "invalid_request", "response_type": "unsupported_response_type", "resource": "invalid_target"} {
		assert.Equal(t, expectedError, loopback.parseResponse(owner.get(loopback.withParameter(name, "plain").getRequestPath())).Get("error"))
	}

	withoutResource := editor.withParameter("resource", "")
	withoutResource.withTokens(withoutResource.signIn(owner)).listTools()
	otherGateway := c.createGateway(c.admin.get("/api/tool-gateway/gateways/"+g.id).requireString("profileId"), "")
	choices := regexp.MustCompile(`href="(/oauth/authorize[^"]+)"`).FindAllStringSubmatch(owner.get(withoutResource.getRequestPath()).requireOK().String(), -1)
	require.Len(t, choices, 2)
	assert.Contains(t, owner.get(html.UnescapeString(choices[0][1])).requireOK().String(), "Redirects to")

	code, wrongVerifier := editor.submitConsent(owner, "allow").Get("code"), editor
	wrongVerifier.verifier = oauth2.GenerateVerifier()
	wrongVerifier.redeemCode(code).requireOAuthError("invalid_grant")
	loopback.redeemCode(code).requireOAuthError("invalid_grant")
	editor.withParameter("client_id", "other").redeemCode(code).requireOAuthError("invalid_grant")
	editor.withParameter("resource", g.URL+otherGateway.path).redeemCode(code).requireOAuthError("invalid_target")
	tokens := editor.redeemCode(code).requireOK()
	signedIn := editor.withTokens(tokens)
	signedIn.withRequestHeader("Origin", "https://editor.example.com").listTools()
	mcpClient{client: signedIn.client, path: otherGateway.path}.requireRejected(http.StatusUnauthorized, "gateway_token_invalid")
	for _, token := range []string{tokens.requireString("refresh_token"), strings.Replace(signedIn.Key, "_1_", "_2_", 1)} {
		mcpClient{client: g.withKey(token), path: g.path}.requireRejected(http.StatusUnauthorized, "gateway_token_invalid")
	}
	_, requestID := signedIn.callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
	for _, response := range []apiResponse{
		c.postDecision(signedIn.client, "approve", requestID), signedIn.get("/api/me"), signedIn.submitForm(editor.getRequestPath(), "decision", "allow"),
	} {
		response.requireStatus(http.StatusUnauthorized)
	}
	editor.redeemCode(code).requireOAuthError("invalid_grant")
	signedIn.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")

	code, signedIn = editor.submitConsent(owner, "allow").Get("code"), editor.withTokens(editor.signIn(owner))
	c.admin.post(c.path+"/members/"+owner.memberID+"/sign-in-reset", `{}`).requireStatus(http.StatusCreated)
	editor.redeemCode(code).requireOAuthError("invalid_grant")
	signedIn.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
}

func TestRefreshRetainsClientIdentityAndDetectsReuse(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(0)
	owner, editor := c.createUser("owner"), g.registerOAuthClient("Editor", editorRedirectURI)
	first := editor.signIn(owner)
	clientID := owner.get(c.toolsPath + "/signed-in-clients").requireString("clients.0.id")
	setRotationAge := func(age string) {
		c.server.execSQL(t, `UPDATE signed_in_clients SET rotated_at = now() - $2::text::interval WHERE id = $1`, clientID, age)
	}
	invocationID, requestID := editor.withTokens(first).callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()

	parallel := runConcurrently(8, func(int) apiResponse { return editor.refreshTokens(first) })
	for _, tokens := range parallel {
		tokens.requireOK().requireField("refresh_token", parallel[0].requireString("refresh_token"))
	}
	setRotationAge("1 hour") // the responses were lost, because none of their access tokens has been used
	second := editor.refreshTokens(first).requireOK().requireField("refresh_token", parallel[0].requireString("refresh_token"))
	assert.NotEqual(t, first.requireString("refresh_token"), second.requireString("refresh_token"))
	editor.withParameter("client_id", "other").refreshTokens(second).requireOAuthError("invalid_grant")

	retriedID, _ := editor.withTokens(second).callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
	assert.Equal(t, invocationID, retriedID)
	c.postDecision(c.admin, "approve", requestID).requireOK()
	editor.withTokens(second).waitForResult(invocationID).requireToolText(`{"text":"hi"}`)
	assert.Len(t, u.listToolCalls(), 1)
	c.queryAudit(c.admin, "invocationId="+invocationID).requireField("events.@reverse.0.[actorId,tokenId]", fmt.Sprintf("[%q,%q]", owner.id, clientID))
	assert.Contains(t, owner.get("/audit?tokenId="+clientID).requireOK().String(), "Editor")

	setRotationAge("1 hour")
	editor.refreshTokens(first).requireOAuthError("invalid_grant")
	editor.refreshTokens(second).requireOAuthError("invalid_grant")
	editor.withTokens(second).requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
	audit := c.queryAudit(c.admin, "tokenId="+clientID).String()
	assert.Contains(t, audit, "refresh_token_reused")
	assert.NotRegexp(t, `pcp_(access|refresh|code)_`, audit+c.server.ReadLog()+fmt.Sprint(u.listRequests()))

	first = editor.signIn(owner)
	startedAt := time.Now()
	third := editor.refreshTokens(editor.refreshTokens(first).requireOK()).requireOK()
	assert.Greater(t, time.Since(startedAt), time.Second, "a second rotation must wait for parallel requests with the first token")
	editor.refreshTokens(first).requireOAuthError("invalid_grant")
	editor.withTokens(third).requireRejected(http.StatusUnauthorized, "gateway_token_revoked")

	for _, field := range []string{"access_token", "refresh_token"} {
		tokens := editor.signIn(owner)
		editor.postForm("/oauth/revoke", "token", tokens.requireString(field)).requireOK()
		editor.withTokens(tokens).requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
		editor.refreshTokens(tokens).requireOAuthError("invalid_grant")
	}
	editor.postForm("/oauth/revoke", "token", "unknown").requireOK()

	oldest := editor.signIn(owner)
	for range 20 {
		editor.signIn(owner)
	}
	owner.get(c.toolsPath+"/signed-in-clients").requireField("clients.#", "20")
	editor.withTokens(oldest).requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
}

func TestGatewayAllowsOnlyListedUsersAndGroups(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(0)
	c.patchGateway(g, `"name": "Team"`).requireOK()
	member, otherMember, viewer := c.createUser("operator"), c.createUser("operator"), c.createUser("viewer")
	editor, cli, clientsPath := g.registerOAuthClient("Editor", editorRedirectURI), c.newCLI(), c.toolsPath+"/signed-in-clients"
	requireDenied := func(denied user) {
		assert.NotContains(t, denied.get(editor.getRequestPath()).requireStatus(http.StatusForbidden).String(), "notes.echo")
		denied.submitForm(editor.getRequestPath(), "decision", "allow").requireStatus(http.StatusBadRequest)
	}
	outsider := c.server.createCompany(t).createUser("owner")
	requireDenied(member)
	requireDenied(outsider)
	c.patchGateway(g, `"authConfig": {"signIn": {"allowedUserIds": [%q]}}`, outsider.id).requireStatus(http.StatusUnprocessableEntity)

	email := member.get("/api/me").requireString("email")
	cli.run(0, "gateways", "update", "Team", "--allow-user", email, "--allow-user", viewer.id).requireOutput("admins, 2 users")
	requireDenied(viewer)
	tokens := editor.signIn(member)
	signedIn := editor.withTokens(tokens)
	invocationID, requestID := signedIn.callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
	cli.run(0, "gateways", "update", "Team", "--remove-user", email)
	signedIn.requireRejected(http.StatusForbidden, "gateway_user_not_allowed")
	editor.refreshTokens(tokens).requireOAuthError("invalid_grant")
	c.postDecision(c.admin, "approve", requestID)
	waitUntil(t, "the call was denied", func() bool {
		return strings.Contains(c.queryAudit(c.admin, "invocationId="+invocationID).String(), "deny_caller_revoked")
	})
	assert.Empty(t, u.listToolCalls())

	groupID := c.admin.createResource(c.path+"/groups", `{"name": "Engineering", "memberUserIds": [%q, %q]}`, member.id, otherMember.id)
	c.admin.submitForm("/gateways/"+g.id+"/sign-in", "authConfig.signIn.allowedGroupIds:list", groupID, "authConfig.signIn.allowedUserIds:list", "").requireSubmitted()
	assert.Contains(t, c.admin.get("/gateways/"+g.id).requireOK().String(), "<dt>Groups</dt><dd><bdi>Engineering")
	signedIn.listTools()
	memberCLI := cli.withEnv("TOOLGATE_URL="+c.server.URL, "TOOLGATE_KEY="+member.Key)
	memberCLI.run(0, "gateways", "snippet", "Team", "--client", "cursor").requireOutput(g.path).requireNoOutput("Authorization")
	c.admin.delete(c.path + "/groups/" + groupID + "/members/" + member.id).requireOK()
	signedIn.requireRejected(http.StatusForbidden, "gateway_user_not_allowed")

	otherEditor := g.registerOAuthClient("Other editor", editorRedirectURI)
	otherSignedIn := otherEditor.withTokens(otherEditor.signIn(otherMember))
	otherClientID := otherMember.get(clientsPath).requireField("clients.#.redirectHost", `["editor.example.com"]`).requireString("clients.0.id")
	member.get(clientsPath+"?userId="+otherMember.id).requireField("clients", "[]")
	member.post(clientsPath+"/"+otherClientID+"/revoke", `{}`).requireStatus(http.StatusNotFound)
	cli.run(0, "clients", "list", "--gateway", "Team", "--user", email, "--json").parseJSON().requireField("#.name", `["Editor"]`)
	memberCLI.run(0, "clients", "revoke", "Editor")
	signedIn.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")

	// A gateway from before client sign-in has no authConfig.signIn. A file that omits it does not enable sign-in.
	c.server.execSQL(t, `UPDATE gateways SET auth_config = auth_config::jsonb - 'signIn' WHERE id = $1`, g.id)
	applyGateway := func(fields string) {
		cli.run(0, "apply", "-f", writeTempFile(t, "toolgate.yaml", "version: 1\ngateways:\n  - {name: Team, profile: all"+fields+"}\n"))
	}
	applyGateway("")
	otherSignedIn.requireRejected(http.StatusUnauthorized, "gateway_disabled")
	g.withKey("").get("/.well-known/oauth-protected-resource" + g.path).requireStatus(http.StatusNotFound)
	applyGateway(", authConfig: {signIn: {enabled: true, allowedGroups: [Engineering], allowedUsers: [" + email + "]}}")
	cli.run(0, "export").requireOutput("allowedGroups:", "allowedUsers:").requireNoOutput(groupID)
	otherSignedIn.listTools()
	c.admin.post(clientsPath+"/"+otherClientID+"/revoke", `{}`).requireOK()
	otherSignedIn.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
}

func TestCallbackOnServerPortIsForwardedToCursor(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	const appURI = "cursor://anysphere.cursor-mcp/oauth/callback"
	owner, callbackURI := c.createUser("owner"), strings.Replace(g.URL, "127.0.0.1", "localhost", 1)+"/callback"
	cursor := g.registerOAuthClient("Cursor", callbackURI, "https://www.cursor.com/agents/mcp/oauth/callback", appURI)
	for _, redirectURI := range []string{callbackURI, appURI} {
		forwarded := cursor.gateway.get("/callback?" + cursor.submitConsent(owner, "allow").Encode()).requireStatus(http.StatusSeeOther)
		code := cursor.withParameter("redirect_uri", appURI).parseResponse(forwarded).Get("code")
		cursor.withTokens(cursor.withParameter("redirect_uri", redirectURI).redeemCode(code).requireOK()).listTools()
	}

	other := g.registerOAuthClient("Other", callbackURI, "other://callback")
	page := other.gateway.get("/callback?" + other.submitConsent(owner, "allow").Encode()).requireOK().String()
	assert.Contains(t, page, `href="`+appURI+"?code=")
	assert.NotContains(t, page, "other://")
}
