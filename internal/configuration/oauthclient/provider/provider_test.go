package provider

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

func newLocalRequester() *Requester {
	return &Requester{Egress: egress.NewClient(egress.Rules{Local: true}), RedirectURI: "http://127.0.0.1/callback"}
}

// serveDocuments serves documents by path, with each @ replaced by the server's URL, and HTML at any other path. It returns that URL.
func serveDocuments(t *testing.T, documents map[string]string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		document, ok := documents[r.URL.Path]
		if !ok {
			document = "<!doctype html>"
		}
		_, _ = io.WriteString(w, strings.ReplaceAll(document, "@", "http://"+r.Host))
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestDiscoverRejectsMismatchedMetadata(t *testing.T) {
	const (
		resource = `{"resource": "@/mcp", "authorization_servers": ["@/"], "scopes_supported": ["read"]}`
		server   = `{"issuer": "@", "authorization_endpoint": "@/a", "token_endpoint": "@/t",
			"code_challenge_methods_supported": ["S256"], "scopes_supported": ["offline_access"]}`
	)
	discover := func(old, changed string) (Target, error) {
		return newLocalRequester().Discover(t.Context(), Settings{MCPURL: serveDocuments(t, map[string]string{
			"/.well-known/oauth-protected-resource": strings.Replace(resource, old, changed, 1),
			"/.well-known/openid-configuration":     strings.Replace(server, old, changed, 1),
		}) + "/mcp?tenant=1"})
	}
	target, err := discover(`"@/mcp"`, `"@"`)
	require.NoError(t, err)
	assert.Equal(t, []string{"offline_access", "read"}, target.Scopes)

	for expected, change := range map[string][2]string{
		"describes another resource":    {`"@/mcp"`, `"@/mc"`},
		"names no authorization server": {`["@/"]`, `[]`},
		"publishes no OAuth metadata":   {`["@/"]`, `["@/tenant"]`},
		"names another issuer":          {`"issuer": "@"`, `"issuer": "@/other"`},
		"does not offer PKCE":           {`S256`, `plain`},
		"as http or https URLs":         {`"@/a"`, `"javascript:void(0)"`},
	} {
		_, err := discover(change[0], change[1])
		assert.ErrorContains(t, err, expected)
	}
}

func TestSendDoesNotReadEventStream(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}))
	defer server.Close()
	response, err := newLocalRequester().sendRequest(t.Context(), http.MethodPost, server.URL, nil, nil)
	require.NoError(t, err)
	assert.Equal(t, http.StatusOK, response.status)
}

func TestPublicInstanceRejectsLoopbackIssuer(t *testing.T) {
	requester := &Requester{Egress: egress.NewClient(egress.Rules{})}
	_, err := requester.Discover(t.Context(), Settings{Issuer: serveDocuments(t, nil)})
	assert.ErrorContains(t, err, "--allow-private")
}

func TestRefreshTokenParsesNonstandardResponses(t *testing.T) {
	refresh := func(body string) (Token, error) {
		clientConfig := ClientConfig{Target: Target{Server: Server{TokenURL: serveDocuments(t, map[string]string{"/": body})}}}
		return newLocalRequester().RefreshToken(t.Context(), clientConfig, Token{Refresh: "old-refresh-value", Scopes: []string{"original"}})
	}
	token, err := refresh(`{"access_token": "a", "token_type": "bearer", "expires_in": "60", "scope": "repo,gist"}`)
	require.NoError(t, err)
	assert.Equal(t, Token{"a", "old-refresh-value", []string{"repo", "gist"}, token.ObtainedAt, token.ObtainedAt.Add(time.Minute)}, token)

	token, err = refresh(`{"access_token": "a", "refresh_token": "new", "expires_in": null, "scope": ["x"]}`)
	require.NoError(t, err)
	assert.Equal(t, Token{Access: "a", Refresh: "new", Scopes: []string{"original"}, ObtainedAt: token.ObtainedAt}, token)

	_, err = refresh(`{"error": "bad_refresh_token", "error_description": "old-refresh-value is unknown"}`)
	assert.Equal(t, "bad_refresh_token", GetErrorCode(err))
	assert.NotContains(t, err.Error(), "old-refresh-value")
	for _, invalidBody := range []string{`access_token=a`, `{}`, `{"access_token": "a\r\nX: 1"}`, `{"access_token": "a", "token_type": "DPoP"}`} {
		_, err = refresh(invalidBody)
		assert.ErrorContains(t, err, "no usable access_token", invalidBody)
	}
}

func TestServiceAccountSignsJWTBearerAssertion(t *testing.T) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	keyFile := jsonapi.MustMarshal(map[string]string{
		"type": "service_account", "client_email": "robot@example.com", "private_key_id": "k1",
		"private_key": string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})),
	})
	requests := make(chan *http.Request, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = r.ParseForm()
		requests <- r
		_, _ = io.WriteString(w, `{"access_token": "a", "expires_in": 3599}`)
	}))
	defer server.Close()
	clientConfig := ClientConfig{Target{Server: Server{TokenURL: server.URL}, Scopes: []string{"one", "two"}}, Client{Key: "\ufeff" + string(keyFile)}}
	_, err = newLocalRequester().RequestServiceToken(t.Context(), clientConfig, JWTBearer)
	require.NoError(t, err)

	form := (<-requests).PostForm
	assert.Len(t, form, 2)
	assert.Equal(t, "urn:ietf:params:oauth:grant-type:jwt-bearer", form.Get("grant_type"))
	assertion, err := jwt.ParseSigned(form.Get("assertion"), []jose.SignatureAlgorithm{jose.RS256})
	require.NoError(t, err)
	var signed assertionClaims
	require.NoError(t, assertion.Claims(&key.PublicKey, &signed))
	assert.Equal(t, []string{"k1", "robot@example.com", server.URL, "one two"}, []string{assertion.Headers[0].KeyID, signed.Issuer, signed.Audience, signed.Scope})
	assert.Greater(t, signed.Expires, signed.IssuedAt)

	clientConfig.Client.Key = `{"client_email": "robot@example.com", "private_key": "truncated"}`
	_, err = newLocalRequester().RequestServiceToken(t.Context(), clientConfig, JWTBearer)
	assert.Equal(t, "invalid_secret", apierror.From(err).Code)
}
