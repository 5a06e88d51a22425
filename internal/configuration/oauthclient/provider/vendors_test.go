package provider

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json/v2"
	"encoding/pem"
	"fmt"
	"io"
	"math/big"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
)

const (
	mockOrigin = "https://provider.invalid"
	mockMCPURL = mockOrigin + "/mcp"

	resourceMetadataPath = "/.well-known/oauth-protected-resource/mcp"
	serverMetadataPath   = "/.well-known/oauth-authorization-server"
)

// mockProvider is an MCP server and an authorization server at mockOrigin, served in process.
type mockProvider struct {
	*Requester
	t        *testing.T
	handlers map[string]http.HandlerFunc // by path
}

// newMockProvider serves a standard provider. extraMetadata contains additional members of its metadata.
func newMockProvider(t *testing.T, extraMetadata string) *mockProvider {
	p := &mockProvider{t: t, handlers: map[string]http.HandlerFunc{}, Requester: &Requester{Egress: egress.NewClient(egress.Rules{}), RedirectURI: "https://toolgate.invalid/callback"}}
	p.Egress.RegisterInProcessHandler("provider.invalid", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if handler := p.handlers[r.URL.Path]; handler != nil {
			handler(w, r)
		} else {
			http.NotFound(w, r)
		}
	}))
	p.respond("/mcp", http.StatusUnauthorized, ``)
	p.respond(resourceMetadataPath, http.StatusOK, `{"resource": "@/mcp", "authorization_servers": ["@"], "scopes_supported": ["read"]}`)
	p.respond(serverMetadataPath, http.StatusOK, `{"issuer": "@", "authorization_endpoint": "@/authorize", "token_endpoint": "@/token",
		"code_challenge_methods_supported": ["S256"] `+extraMetadata+`}`)
	p.respond("/token", http.StatusOK, `{"access_token": "access"}`)
	return p
}

// respond serves body at path, with each @ replaced by mockOrigin.
func (p *mockProvider) respond(path string, status int, body string) {
	p.handlers[path] = func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, strings.ReplaceAll(body, "@", mockOrigin))
	}
}

func (p *mockProvider) redirect(path string, status int, location string) {
	p.handlers[path] = http.RedirectHandler(location, status).ServeHTTP
}

func (p *mockProvider) discover(s Settings) (Target, error) {
	s.MCPURL = mockMCPURL
	return p.Discover(p.t.Context(), s)
}

func (p *mockProvider) requireTarget(s Settings) Target {
	p.t.Helper()
	target, err := p.discover(s)
	require.NoError(p.t, err)
	return target
}

// startAuthorization returns the query of the authorization request.
func (p *mockProvider) startAuthorization(target Target, client Client, parameters map[string]string) (url.Values, Consent) {
	rawURL, _, consent := p.BuildAuthorizationURL(ClientConfig{target, client}, parameters)
	parsed, err := url.Parse(rawURL)
	require.NoError(p.t, err)
	return parsed.Query(), consent
}

// serveEntra serves Entra ID's metadata for tenant, which has no PKCE methods, and a token endpoint that rejects resource.
func (p *mockProvider) serveEntra(tenant, reportedTenant string) {
	p.respond(resourceMetadataPath, http.StatusOK, `{"resource": "@/mcp", "authorization_servers": ["@/`+tenant+`/v2.0"], "scopes_supported": ["api://app/.default"]}`)
	p.respond("/"+tenant+"/v2.0/.well-known/openid-configuration", http.StatusOK, fmt.Sprintf(`{"issuer": "@/%s/v2.0",
		"authorization_endpoint": "@/%s/oauth2/v2.0/authorize", "token_endpoint": "@/%[2]s/oauth2/v2.0/token",
		"scopes_supported": ["openid", "profile", "email", "offline_access"]}`, reportedTenant, tenant))
	p.handlers["/"+tenant+"/oauth2/v2.0/token"] = func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("resource") != "" {
			http.Error(w, `{"error": "invalid_target", "error_description": "AADSTS9010010"}`, http.StatusBadRequest)
			return
		}
		_, _ = io.WriteString(w, `{"access_token": "access", "refresh_token": "refresh", "scope": "api://app/Read api://app/Write"}`)
	}
}

func TestEntraMultiTenantAuthorization(t *testing.T) {
	const tenantID = "72f988bf-86f1-41af-91ab-2d7cd011db47"
	p := newMockProvider(t, "")
	p.serveEntra("organizations", "{tenantid}")
	target, err := p.discover(Settings{})
	assert.ErrorContains(t, err, "PKCE")
	assert.ErrorContains(t, err, "config.oauth.clientId")
	assert.True(t, target.IsDeclared)

	target = p.requireTarget(Settings{ClientID: "client"})
	query, consent := p.startAuthorization(target, Client{ID: "client"}, nil)
	assert.Equal(t, []string{"api://app/.default offline_access", "S256"}, []string{query.Get("scope"), query.Get("code_challenge_method")})
	assert.NotContains(t, query, "resource")
	assert.NotContains(t, query, "prompt")
	for _, iss := range []string{"https://other.invalid/" + tenantID + "/v2.0", mockOrigin + "/a/b/v2.0", mockOrigin + "//v2.0", mockOrigin + "/../v2.0", mockOrigin + "/" + tenantID} {
		_, err = p.ExchangeCode(t.Context(), consent, CallbackParams{Code: "code", Issuer: iss})
		assert.ErrorContains(t, err, "the expected issuer", iss)
	}
	token, err := p.ExchangeCode(t.Context(), consent, CallbackParams{Code: "code", Issuer: mockOrigin + "/" + tenantID + "/v2.0"})
	require.NoError(t, err)
	_, err = p.RefreshToken(t.Context(), consent.ClientConfig, token)
	assert.NoError(t, err)

	target.ExtendScopes(nil, consent.Scopes, token.Scopes)
	assert.Equal(t, []string{"api://app/.default", "offline_access"}, target.Scopes)
	target.ExtendScopes([]string{"api://app/Send"}, consent.Scopes, token.Scopes)
	assert.Equal(t, []string{"api://app/Read", "api://app/Send", "api://app/Write", "offline_access"}, target.Scopes)
	assert.Equal(t, "api://app", p.requireTarget(Settings{ClientID: "client", Resource: new("api://app")}).Resource)

	_, err = p.FetchKeys(t.Context(), mockOrigin+"/organizations/v2.0")
	assert.ErrorContains(t, err, "names another issuer", "a gateway must not accept the tokens of every tenant")
	p.serveEntra(tenantID, "{tenantid}")
	_, err = p.discover(Settings{ClientID: "client"})
	assert.ErrorContains(t, err, "names another issuer", "only a multi-tenant endpoint may report the template")
}

func TestReportedIssuerRequiresPin(t *testing.T) {
	p := newMockProvider(t, "")
	p.serveEntra("contoso.example", "tenant-id")
	issuer, reportedIssuer := mockOrigin+"/contoso.example/v2.0", mockOrigin+"/tenant-id/v2.0"
	_, err := p.discover(Settings{ClientID: "client"})
	for _, expected := range []string{issuer, reportedIssuer, "config.oauth.reportedIssuer"} {
		assert.ErrorContains(t, err, expected)
	}
	_, err = p.discover(Settings{ClientID: "client", Issuer: issuer, ReportedIssuer: mockOrigin + "/other"})
	assert.ErrorContains(t, err, "names another issuer")
	assert.ErrorContains(t, Settings{MCPURL: mockMCPURL, ReportedIssuer: reportedIssuer}.Validate(), "requires issuer")

	server := p.requireTarget(Settings{ClientID: "client", Issuer: issuer, ReportedIssuer: reportedIssuer}).Server
	assert.True(t, server.acceptsResponseIssuer(reportedIssuer))
	assert.False(t, server.acceptsResponseIssuer(mockOrigin+"/other-tenant/v2.0"))
}

func TestListedPKCEMethodsMustIncludeS256(t *testing.T) {
	p := newMockProvider(t, "")
	for _, methods := range []string{`[]`, `["plain"]`} {
		p.respond(serverMetadataPath, http.StatusOK, `{"issuer": "@", "authorization_endpoint": "@/a", "token_endpoint": "@/t", "code_challenge_methods_supported": `+methods+`}`)
		_, err := p.discover(Settings{ClientID: "client"})
		assert.ErrorContains(t, err, "does not offer PKCE", methods)
	}
}

func TestAuthorizationRequestParameters(t *testing.T) {
	p := newMockProvider(t, `, "scopes_supported": ["offline_access"]`)
	const google = "https://accounts.google.com/o/oauth2/v2/auth"
	for expected, s := range map[string]Settings{
		"offline_access write|consent||" + mockMCPURL: {Scopes: []string{"write"}},
		"read|||" + mockMCPURL:                        {OfflineAccess: new(false)},
		"offline_access read|||":                      {Resource: new(""), AuthorizeParameters: map[string]string{"prompt": ""}},
		"drive|consent|offline|":                      {Scopes: []string{"drive"}, AuthorizationURL: google, TokenURL: mockOrigin},
		"|select_account|offline|":                    {AuthorizationURL: google + "?prompt=select_account", TokenURL: mockOrigin},
		"User.Read offline_access|||":                 {Scopes: []string{"User.Read"}, AuthorizationURL: mockOrigin, TokenURL: mockOrigin + "/common/oauth2/v2.0/token"},
		"write|||" + mockMCPURL:                       {Scopes: []string{"write"}, GrantType: ClientCredentials},
	} {
		query, _ := p.startAuthorization(p.requireTarget(s), Client{ID: "client"}, s.AuthorizeParameters)
		assert.Equal(t, expected, strings.Join([]string{query.Get("scope"), strings.Join(query["prompt"], ","), query.Get("access_type"), query.Get("resource")}, "|"))
	}
	assert.Equal(t, "offline", Target{Server: Server{Issuer: "https://accounts.google.com"}}.getDefaultParameters()["access_type"])
	assert.Empty(t, Target{Server: Server{Issuer: "https://accounts.google.com.example.org"}}.getDefaultParameters())
}

func TestRegisterClientSelectsMethod(t *testing.T) {
	p := newMockProvider(t, `, "registration_endpoint": "@/register", "client_id_metadata_document_supported": true`)
	p.MetadataURL = "https://toolgate.invalid/client"
	p.respond("/register", http.StatusCreated, `{"client_id": "registered"}`)
	target := p.requireTarget(Settings{})
	register := func(registration string) string {
		client, err := p.RegisterClient(t.Context(), target, Settings{Registration: registration})
		if err != nil {
			return apierror.From(err).Code
		}
		return client.ID
	}
	assert.Equal(t, []string{"registered", p.MetadataURL}, []string{register(""), register(registrationMetadataDocument)})
	p.IsInternetReachable = true
	assert.Equal(t, []string{p.MetadataURL, "registered"}, []string{register(""), register(registrationDynamic)})
	p.IsInternetReachable = false
	p.respond("/register", http.StatusForbidden, ``)
	assert.Equal(t, []string{p.MetadataURL, CodeRejected}, []string{register(""), register(registrationDynamic)})
	target.Server.RegistrationURL = ""
	assert.Equal(t, []string{p.MetadataURL, "oauth_client_required"}, []string{register(""), register(registrationDynamic)})
}

func TestDynamicClientRegistersScopesAndSendsClientID(t *testing.T) {
	p := newMockProvider(t, `, "registration_endpoint": "@/register", "token_endpoint_auth_methods_supported": ["client_secret_post", "client_secret_basic"]`)
	var registration ClientMetadata
	var assignedMethod, usedMethod string
	p.handlers["/register"] = func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, json.UnmarshalRead(r.Body, &registration))
		assert.NoError(t, json.MarshalWrite(w, Client{ID: "registered", Secret: "secret", AuthMethod: assignedMethod}))
	}
	p.handlers["/token"] = func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "registered", r.PostFormValue("client_id"))
		usedMethod = map[bool]string{true: authMethodPost, false: authMethodBasic}[r.PostFormValue("client_secret") != ""]
		_, _ = io.WriteString(w, `{"access_token": "access"}`)
	}
	target := p.requireTarget(Settings{})
	for _, tc := range [][3]string{{"", "", authMethodPost}, {"", authMethodBasic, authMethodBasic}, {authMethodPost, authMethodBasic, authMethodPost}} {
		assignedMethod = tc[1]
		client, err := p.RegisterClient(t.Context(), target, Settings{AuthMethod: tc[0]})
		require.NoError(t, err)
		_, consent := p.startAuthorization(target, client, nil)
		_, err = p.ExchangeCode(t.Context(), consent, CallbackParams{Code: "code"})
		assert.NoError(t, err)
		assert.Equal(t, []string{"read", tc[2]}, []string{registration.Scope, usedMethod}, tc)
	}

	earlier := ClientConfig{target, Client{ID: "registered"}}
	assert.True(t, p.CanReuseClient(earlier, target, Settings{}))
	target.ExtendScopes([]string{"write"}, nil, nil)
	assert.False(t, p.CanReuseClient(earlier, target, Settings{}))
}

func TestNonstandardTokenResponses(t *testing.T) {
	p := newMockProvider(t, "")
	config := ClientConfig{Target: p.requireTarget(Settings{})}
	for body, expected := range map[string]string{
		`{"ok": true, "authed_user": {"id": "U1", "access_token": "user", "refresh_token": "new", "token_type": "user", "scope": "a,b"}}`: "user new [a b]",
		`{"ok": true, "access_token": "bot", "authed_user": {"access_token": "user", "refresh_token": "new"}}`:                            "bot old []",
		`{"code": 0, "message": "OK", "data": {"access_token": "nested"}}`:                                                                "nested old []",
		`access_token=form&scope=a%2Cb`: "form old [a b]",
	} {
		p.handlers["/token"] = func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", formMediaType)
			_, _ = io.WriteString(w, body)
		}
		token, err := p.RefreshToken(t.Context(), config, Token{Refresh: "old"})
		assert.NoError(t, err)
		assert.Equal(t, expected, fmt.Sprint(token.Access, " ", token.Refresh, " ", token.Scopes))
	}
}

func TestRefreshErrorsAreClassified(t *testing.T) {
	p := newMockProvider(t, "")
	config := ClientConfig{p.requireTarget(Settings{}), Client{ID: "client", Secret: "hunter2hunter2"}}
	for _, tc := range []struct {
		status                int
		body, expectedMessage string
		expectedInvalid       bool
	}{
		{400, `{"code": 400, "error_code": "refresh_token_not_found", "msg": "Not Found"}`, "refresh_token_not_found", true},
		{400, `{"error_code": "refresh_token_already_used"}`, "already_used", true},
		{404, `{"message": "No such refresh token found"}`, "No such refresh", true},
		{400, `No such refresh token found`, "HTTP 400", true},
		{403, `{"error": "unauthorized_client", "error_description": "refresh_token is invalid"}`, "unauthorized_client", true},
		{401, `{"error": {"code": "unauthorized", "message": "The refresh token has expired"}}`, "has expired", true},
		{200, `{"ok": false, "error": "invalid_refresh_token"}`, "invalid_refresh_token", true},
		{400, `{"error": "unauthorized_client", "error_description": "Invalid grant type refresh_token"}`, "Invalid grant type", false},
		{403, `{"message": "The app with hunter2hunter2 is suspended"}`, "is suspended", false},
		{403, `<html>Invalid refresh token</html>`, "HTTP 403", false},
		{503, `{"error": "invalid_grant"}`, "HTTP 503", false},
	} {
		p.respond("/token", tc.status, tc.body)
		_, err := p.RefreshToken(t.Context(), config, Token{Refresh: "old-value"})
		require.ErrorContains(t, err, tc.expectedMessage)
		assert.Equal(t, tc.expectedInvalid, IsInvalidGrant(err), tc.body)
		assert.Equal(t, tc.status < 500, IsRejection(err), tc.body)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestDiscoveryFollowsRedirectsButTokenRequestsDoNot(t *testing.T) {
	p := newMockProvider(t, "")
	p.handlers["/moved"] = p.handlers[serverMetadataPath]
	p.redirect(serverMetadataPath, http.StatusFound, "/moved")
	p.redirect("/mcp", http.StatusTemporaryRedirect, "/mcp/")
	p.handlers["/mcp/"] = func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("WWW-Authenticate", `Bearer scope="challenged"`)
		w.WriteHeader(http.StatusUnauthorized)
	}
	target := p.requireTarget(Settings{})
	assert.Equal(t, []string{"challenged"}, target.Scopes)

	p.redirect("/token", http.StatusTemporaryRedirect, "/other-token")
	p.respond("/other-token", http.StatusOK, `{"access_token": "access"}`)
	_, err := p.RefreshToken(t.Context(), ClientConfig{Target: target}, Token{Refresh: "old-value"})
	assert.ErrorContains(t, err, "HTTP 307")

	delete(p.handlers, resourceMetadataPath)
	p.redirect(serverMetadataPath, http.StatusFound, serverMetadataPath)
	_, err = p.discover(Settings{})
	assert.ErrorContains(t, err, "is not followed", "the endpoints must not be guessed")
}

func TestClientAssertionIdentifiesKey(t *testing.T) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	keyPEM := string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}))
	certificatePEM := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))
	signAndParse := func(client Client, server Server) (jose.Header, assertionClaims) {
		signed, err := client.signAssertion(server, server.TokenURL)
		require.NoError(t, err)
		assertion, err := jwt.ParseSigned(signed, []jose.SignatureAlgorithm{jose.RS256, jose.PS256})
		require.NoError(t, err)
		var claims assertionClaims
		require.NoError(t, assertion.Claims(key.Public(), &claims))
		return assertion.Headers[0], claims
	}

	entra := Server{Issuer: mockOrigin + "/tenant/v2.0", TokenURL: mockOrigin + "/tenant/oauth2/v2.0/token"}
	header, claims := signAndParse(Client{ID: "client", Key: certificatePEM + keyPEM}, entra)
	thumbprint := sha256.Sum256(certificate)
	assert.Equal(t, []string{"PS256", entra.TokenURL}, []string{header.Algorithm, claims.Audience})
	assert.Equal(t, base64.RawURLEncoding.EncodeToString(thumbprint[:]), header.ExtraHeaders["x5t#S256"])
	assert.Positive(t, claims.NotBefore)

	standard := Server{Issuer: mockOrigin, TokenURL: mockOrigin + "/token"}
	header, claims = signAndParse(Client{ID: "client", Key: keyPEM}, standard)
	assert.Equal(t, []string{"RS256", "", mockOrigin}, []string{header.Algorithm, header.KeyID, claims.Audience})
	header, claims = signAndParse(Client{ID: "client", Key: keyPEM, KeyID: "k1", AssertionAudience: "audience"}, standard)
	assert.Equal(t, []string{"k1", "audience"}, []string{header.KeyID, claims.Audience})
	_, err = Client{Key: certificatePEM}.signAssertion(standard, standard.TokenURL)
	assert.ErrorIs(t, err, errInvalidKey)
}
