package e2e

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/base64"
	"encoding/json/v2"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/coreos/go-oidc/v3/oidc/oidctest"
	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/management/fixture"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

const clientOrigin = "http://localhost" // the origin of the client's redirect URI

// signingProvider is a fixture.Provider that issues JWT access tokens.
type signingProvider struct {
	*fixture.Provider
	*fakeUpstream
	key ed25519.PrivateKey
}

func newSigningProvider(t *testing.T) *signingProvider {
	publicKey, privateKey, err := ed25519.GenerateKey(rand.Reader)
	require.NoError(t, err)
	p := &signingProvider{key: privateKey}
	p.fakeUpstream = newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) { p.ServeHTTP(w, r) })
	p.Provider = fixture.NewProvider(p.URL, clientOrigin)
	p.Handle("/keys", &oidctest.Server{PublicKeys: []oidctest.PublicKey{{PublicKey: publicKey, KeyID: "k", Algorithm: oidc.EdDSA}}})
	p.KeysURL = p.URL + "/keys"
	p.Sign = func(account, resource string, scopes []string, expiresAt time.Time) string {
		return p.signToken(account, resource, fmt.Sprintf(`"scope": %q, "exp": %d`, strings.Join(scopes, " "), expiresAt.Unix()))
	}
	return p
}

// signToken signs valid claims for email and audience. claimOverrides holds JSON members that replace the defaults.
func (p *signingProvider) signToken(email, audience, claimOverrides string) string {
	claims := map[string]any{
		"iss": p.URL, "aud": audience, "sub": "subject of " + email, "email": email, "email_verified": true, "scope": "notes:read notes:write",
		"jti": rand.Text(), "iat": time.Now().Unix(), "exp": time.Now().Add(time.Hour).Unix(),
	}
	var overrides map[string]any
	if err := json.Unmarshal([]byte("{"+claimOverrides+"}"), &overrides); err != nil {
		panic(err)
	}
	maps.Copy(claims, overrides)
	return oidctest.SignIDToken(p.key, "k", oidc.EdDSA, string(jsonapi.MustMarshal(claims)))
}

// newSignedInClient returns a client of g's gateway with an access token for member.
func (p *signingProvider) newSignedInClient(g mcpClient, member user, claimOverrides string) mcpClient {
	g.t.Helper()
	g.client = g.withKey(p.signToken(member.get("/api/me").requireString("email"), g.URL+g.path, claimOverrides))
	return g
}

func (c *company) trustIssuer(g mcpClient, p *signingProvider) {
	c.t.Helper()
	c.patchGateway(g, `"authConfig": {"oauth": {"enabled": true, "issuer": %q, "scopes": ["notes:read", "notes:write"]}}`, p.URL).requireOK()
}

func TestSDKOAuthClientAuthenticatesToGateway(t *testing.T) {
	c := newCompany(t)
	provider, owner := newSigningProvider(t), c.createUser("operator")
	g, u := c.setUpNotesGateway(0)
	c.trustIssuer(g, provider)
	c.patchGateway(g, `"authConfig": {"bearer": {"enabled": false}}`).requireOK()
	oauthServer := c.newOAuthFixture()
	connectionID := c.admin.createResource(c.toolsPath+"/connections", `{"name": "own", "transport": "remote_http", "status": "active", "enabled": true,
		"authKind": "oauth", "credentialPolicy": "per_user", "config": {"url": %q}}`, oauthServer.ProtectedURL)
	owner.authorizeConnection(connectionID, "owner@example.com")
	provider.SetLifetime(9 * time.Second) // the SDK treats a lifetime under 10 s as expired, and refreshes before each request

	consentCount := 0
	handler, err := auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
		DynamicClientRegistrationConfig: &auth.DynamicClientRegistrationConfig{Metadata: &oauthex.ClientRegistrationMetadata{RedirectURIs: []string{clientOrigin + "/back"}}},
		AuthorizationCodeFetcher: func(_ context.Context, authorization *auth.AuthorizationArgs) (*auth.AuthorizationResult, error) {
			consentCount++
			callbackURL, err := url.Parse(owner.postForm(authorization.URL, "email="+owner.get("/api/me").requireString("email")).requireStatus(http.StatusFound).Header.Get("Location"))
			return &auth.AuthorizationResult{Code: callbackURL.Query().Get("code"), State: callbackURL.Query().Get("state"), Iss: callbackURL.Query().Get("iss")}, err
		},
	})
	require.NoError(t, err)
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, nil).
		Connect(t.Context(), &mcp.StreamableClientTransport{Endpoint: g.URL + g.path, OAuthHandler: handler}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = session.Close() })
	callTool := func(name string, meta mcp.Meta) *mcp.CallToolResult {
		before := provider.GetCounts().Refreshes
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: name, Arguments: map[string]string{}, Meta: meta})
		require.NoError(t, err)
		require.Greater(t, provider.GetCounts().Refreshes, before)
		return result
	}

	assert.Equal(t, "owner@example.com", callTool("own__whoami", nil).StructuredContent.(map[string]any)["account"])
	for range 2 {
		callTool("notes__echo", mcp.Meta{"toolgate/idempotencyKey": "once"})
	}
	assert.Len(t, u.listToolCalls(), 1)
	pending := callTool("notes__send_note", nil).Meta["toolgate/pending"].(map[string]any)
	assert.Equal(t, pending, callTool("notes__send_note", nil).Meta["toolgate/pending"])
	c.postDecision(c.admin, "approve", pending["actionRequestId"].(string)).requireOK()
	provider.newSignedInClient(g, owner, "").waitForResult(pending["invocationId"].(string)).requireToolText(`{}`)
	assert.Len(t, u.listToolCalls(), 2)
	assert.Equal(t, 1, consentCount)

	audit := c.queryAudit(c.admin, "userId="+owner.id).requireField("events.0.actorId", owner.id).String()
	for _, token := range provider.ListIssuedTokens() {
		assert.NotContains(t, fmt.Sprint(u.listRequests(), oauthServer.listRequests(), audit, c.server.ReadLog()), token)
	}
}

// This test uses a dedicated server, because the shared server does not throttle authentication failures.
func TestGatewayValidatesIssuerTokens(t *testing.T) {
	t.Parallel()
	c := startServer(t, "--max-auth-failures", "20").createCompany(t)
	provider, owner := newSigningProvider(t), c.createUser("operator")
	g, _ := c.setUpNotesGateway(0)
	metadataPath := "/.well-known/oauth-protected-resource" + g.path
	g.withKey("").get(metadataPath).requireField("authorization_servers.0", g.URL)
	provider.newSignedInClient(g, owner, "").requireRejected(http.StatusUnauthorized, "gateway_token_invalid")
	for _, config := range []string{`"issuer": "http://issuer.example.com"`, `"issuer": "https://a.example.com?b"`, `"scopes": ["a\" b"]`, `"emailClaim": ""`} {
		c.patchGateway(g, `"authConfig": {"oauth": {%s}}`, config).requireStatus(http.StatusUnprocessableEntity)
	}
	c.trustIssuer(g, provider)

	g.withKey("").get(metadataPath).requireOK().requireField("[resource,authorization_servers,scopes_supported]",
		fmt.Sprintf(`[%q,[%q],["notes:read","notes:write"]]`, g.URL+g.path, provider.URL))
	challenge := fmt.Sprintf(`Bearer resource_metadata=%q, scope="notes:read notes:write"`, g.URL+metadataPath)
	assertChallenge := func(r apiResponse, suffix string) {
		assert.Equal(t, challenge+suffix, r.Header.Get("WWW-Authenticate"))
	}
	assertChallenge(g.withKey("").post(g.path, `{}`).requireStatus(http.StatusUnauthorized), "")
	assertChallenge(provider.newSignedInClient(g, owner, `"scope": "notes:read"`).requireRejected(http.StatusForbidden, "insufficient_scope"),
		`, error="insufficient_scope"`)
	for _, claimOverrides := range []string{
		`"iss": "https://issuer.example.com"`, `"aud": "` + g.URL + `"`, `"aud": null`, `"exp": null`, `"sub": ""`, `"nbf": 99999999999`, `"exp": "soon"`,
	} {
		assertChallenge(provider.newSignedInClient(g, owner, claimOverrides).requireRejected(http.StatusUnauthorized, "gateway_token_invalid"),
			`, error="invalid_token"`)
	}
	validClient, otherProvider := provider.newSignedInClient(g, owner, ""), newSigningProvider(t)
	unsigned := base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + strings.Split(validClient.Key, ".")[1] + "."
	for _, token := range []string{unsigned, otherProvider.newSignedInClient(g, owner, `"iss": "`+provider.URL+`"`).Key, otherProvider.newSignedInClient(g, owner, "").Key, "opaque"} {
		mcpClient{client: g.withKey(token), path: g.path}.requireRejected(http.StatusUnauthorized, "gateway_token_invalid")
	}
	assert.Empty(t, otherProvider.listRequests())
	for range 25 {
		assertChallenge(provider.newSignedInClient(g, owner, `"exp": 1`).requireRejected(http.StatusUnauthorized, "gateway_token_expired"), `, error="invalid_token"`)
	}

	validClient.listTools()
	getWriteCounters := func() string {
		counters, err := db.QueryValue[string](t.Context(), c.server.openLedger(t),
			`SELECT config_version || ' ' || (SELECT count(*) FROM tokens) FROM companies WHERE id = $1`, c.id)
		require.NoError(t, err)
		return counters
	}
	before, fetchCount := getWriteCounters(), len(provider.listRequests())
	for _, claimOverrides := range []string{`"scope": null, "scp": ["notes:read", "notes:write"]`, `"scp": "notes:read notes:write", "scope": ""`, `"email": null`,
		`"aud": ["other", "` + g.URL + g.path + `"]`} {
		provider.newSignedInClient(g, owner, claimOverrides).listTools()
	}
	assert.Equal(t, before, getWriteCounters())
	assert.Len(t, provider.listRequests(), fetchCount)

	c.patchGateway(g, `"authConfig": {"oauth": {"audience": "api://toolgate", "emailClaim": "upn"}}`).requireOK()
	secondUser := c.createUser("operator")
	provider.newSignedInClient(g, secondUser, fmt.Sprintf(`"aud": "api://toolgate", "email": null, "email_verified": null, "upn": %q`, secondUser.get("/api/me").requireString("email"))).listTools()

	c.trustIssuer(g, otherProvider)
	otherProvider.Close()
	otherProvider.newSignedInClient(g, owner, "").requireRejected(http.StatusServiceUnavailable, "issuer_unavailable")
	g.listTools()
}

func TestIssuerSubjectMapsToOneCompanyMember(t *testing.T) {
	c := newCompany(t)
	otherCompany := c.server.createCompany(t)
	provider, owner, otherCompanyOwner := newSigningProvider(t), c.createUser("owner"), otherCompany.createUser("owner")
	g, u := c.setUpNotesGateway(0)
	c.trustIssuer(g, provider)
	for _, unknownClient := range []mcpClient{
		provider.newSignedInClient(g, otherCompanyOwner, ""), provider.newSignedInClient(g, c.createUser("viewer"), ""), provider.newSignedInClient(g, owner,
			`"email_verified": false`),
	} {
		assert.Empty(t, unknownClient.requireRejected(http.StatusForbidden, "gateway_subject_unknown").Header.Get("WWW-Authenticate"))
	}

	ownerClient := provider.newSignedInClient(g, owner, fmt.Sprintf(`"iat": %d`, time.Now().Add(-time.Minute).Unix()))
	runConcurrently(8, func(int) apiResponse { return ownerClient.listTools() })
	subjectTokenID := owner.get(c.toolsPath+"/my-gateways").requireField("gateways.0.tokens.#.subjectType", `["oauth_subject"]`).requireString("gateways.0.tokens.0.id")
	provider.newSignedInClient(g, owner, `"sub": "another"`).requireRejected(http.StatusForbidden, "gateway_subject_conflict")

	otherGateway, _ := otherCompany.setUpNotesGateway(0)
	provider.newSignedInClient(otherGateway, otherCompanyOwner, "").requireRejected(http.StatusUnauthorized, "gateway_token_invalid")
	otherCompany.trustIssuer(otherGateway, provider)
	mcpClient{client: ownerClient.client, path: otherGateway.path}.requireRejected(http.StatusUnauthorized, "gateway_token_invalid")
	provider.newSignedInClient(otherGateway, owner, "").requireRejected(http.StatusForbidden, "gateway_subject_unknown")
	ownerClient.get("/api/me").requireStatus(http.StatusUnauthorized)
	ownerClient.withKey("").withHeader("Cookie", "toolgate_session="+ownerClient.Key).get("/").requireStatus(http.StatusUnauthorized)

	c.patchMember(owner, `"status": "suspended"`)
	ownerClient.requireRejected(http.StatusForbidden, "gateway_member_inactive")
	c.patchMember(owner, `"status": "active"`)
	_, requestID := ownerClient.callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
	c.postDecision(ownerClient.client, "approve", requestID).requireStatus(http.StatusUnauthorized)
	c.patchGateway(g, `"authConfig": {"oauth": {"issuer": "https://issuer.example.com"}}`).requireOK()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	waitUntil(t, "the call was denied", func() bool {
		return strings.Contains(c.queryAudit(c.admin, "tokenId="+subjectTokenID).String(), "deny_gateway_disabled")
	})
	assert.Empty(t, u.listToolCalls())

	c.trustIssuer(g, provider)
	ownerClient.callTool("notes__echo", fmt.Sprintf(`{"text":%q}`, strings.Repeat("long ", 200_000))).requireNoField("error")
	owner.post(c.toolsPath+"/my-gateway-tokens/"+subjectTokenID+"/revoke", `{}`).requireOK()
	provider.newSignedInClient(g, owner, fmt.Sprintf(`"iat": %d`, time.Now().Add(2*time.Second).Unix())).listTools()
	ownerClient.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")

	// A user whose console SSO account is at the same issuer needs no email claim.
	ssoUser := c.createUser("operator")
	c.server.execSQL(t, `INSERT INTO sso_accounts VALUES ($1, 'known', $2)`, provider.URL, ssoUser.id)
	provider.newSignedInClient(g, ssoUser, `"sub": "known", "email": null`).listTools()
	ssoUser.get(c.toolsPath+"/my-gateways").requireField("gateways.0.tokens.0.subjectId", "known")
}
