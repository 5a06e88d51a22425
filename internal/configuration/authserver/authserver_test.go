package authserver

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

func TestParseRedirectURI(t *testing.T) {
	for _, uri := range strings.Fields(`https://claude.ai/api/mcp/auth_callback http://localhost/callback http://127.0.0.1:33418/ http://[::1]:1/
		cursor://anysphere.cursor-mcp/oauth/callback com.example.app:/callback https://a.example.com/?b=c`) {
		assert.NotNil(t, parseRedirectURI(uri), uri)
	}
	for _, uri := range strings.Fields(`/callback //example.com http://example.com/ http://localhost.example.com/ https:///path https://a@example.com/
		https://example.com/#a https://example.com\.localhost/ https://exämple.com/ https://ex%C3%A4mple.com/ javascript:alert(1) JavaScript://a/%0Aalert(1)
		data:text/html,a file:///a app:https://example.com/ https://example.com/` + strings.Repeat("a", maxRedirectURILength)) {
		assert.Nil(t, parseRedirectURI(uri), uri)
	}
}

func TestRedirectURIMatchIgnoresOnlyLoopbackPort(t *testing.T) {
	for pair, expected := range map[[2]string]bool{
		{"http://localhost/callback", "http://localhost:5000/callback"}:    true,
		{"http://127.0.0.1:33418/", "http://127.0.0.1:1"}:                  true,
		{"http://localhost/callback", "http://127.0.0.1/callback"}:         false,
		{"http://localhost/callback", "http://localhost/callback?a"}:       false,
		{"https://example.com/callback", "https://example.com:1/callback"}: false,
		{"javascript://a", "javascript://a"}:                               false,
	} {
		assert.Equal(t, expected, matchesRedirectURI(pair[0], pair[1]), pair)
	}
}

func TestRegistrationIsEncodedInBoundedClientID(t *testing.T) {
	registration, err := RegisterClient([]byte(`{"client_name": " An\u0000\neditor ", "redirect_uris": ["app://callback"], "grant_types": ["device_code"]}`))
	require.NoError(t, err)
	client, err := new(Service).findClient(t.Context(), registration.ClientID)
	require.NoError(t, err)
	assert.Equal(t, ClientMetadata{Name: "An editor", RedirectURIs: []string{"app://callback"}}, client.ClientMetadata)

	longURI := `"app://` + strings.Repeat("a", 400) + `"`
	for body, expectedCode := range map[string]string{
		`[]`: "invalid_client_metadata",
		`{}`: "invalid_redirect_uri",
		`{"redirect_uris": [` + strings.Repeat(`"app://a",`, maxRedirectURICount) + `"app://a"]}`: "invalid_redirect_uri",
		fmt.Sprintf(`{"redirect_uris": [%s, %[1]s, %[1]s]}`, longURI):                             "invalid_client_metadata",
	} {
		_, err := RegisterClient([]byte(body))
		assert.Equal(t, expectedCode, apierror.From(err).Code, body)
	}
}

func TestMetadataDocumentsAreValidated(t *testing.T) {
	const origin = "https://client.example.com"
	membersByPath := map[string]string{
		"/public":   `"client_name": "Editor"`,
		"/optional": `"token_endpoint_auth_method": "private_key_jwt", "token_endpoint_auth_methods_supported": ["private_key_jwt", "none"]`,
		"/secret":   `"token_endpoint_auth_method": "client_secret_post"`,
		"/large":    `"client_name": "` + strings.Repeat("a", maxDocumentBytes) + `"`,
	}
	client := egress.NewClient(egress.Rules{})
	client.RegisterInProcessHandler("client.example.com", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if members, exists := membersByPath[r.URL.Path]; exists {
			_, _ = fmt.Fprintf(w, `{"client_id": %q, "redirect_uris": ["app://callback"], %s}`, origin+r.URL.Path, members)
		} else {
			http.Redirect(w, r, "/public", http.StatusFound)
		}
	}))
	documents := newDocumentCache(client)
	for _, path := range []string{"/public", "/optional"} {
		found, err := documents.findClient(t.Context(), origin+path)
		assert.NoError(t, err, path)
		assert.Equal(t, "client.example.com", found.DocumentHost)
	}
	for path, expectedMessage := range map[string]string{
		"/secret": "token_endpoint_auth_method", "/large": "cannot be used", "/moved": "status 302", "/public?a": "differs from its URL",
		"/": "neither", "/a/../public": "neither", "/public#a": "neither",
	} {
		_, err := documents.findClient(t.Context(), origin+path)
		assert.ErrorContains(t, err, expectedMessage, path)
	}
	for cacheControl, expected := range map[string]time.Duration{"no-store": time.Minute, "public, max-age=600": 10 * time.Minute, "max-age=99999999999": time.Hour} {
		assert.Equal(t, expected, parseDocumentTTL(cacheControl), cacheControl)
	}
}

func TestRefreshTokenRotation(t *testing.T) {
	for _, testCase := range []struct {
		name                                          string
		presented, usedGeneration, expectedGeneration int64
		isInGracePeriod                               bool
	}{
		{"the current token", 5, 5, 6, false},
		{"a parallel request", 4, 5, 5, true},
		{"a retry after a lost response", 4, 4, 5, false},
		{"the previous token, after the response was used", 4, 5, 0, false},
		{"an older token", 3, 4, 0, true},
		{"a token that is newer than a restored backup", 8, 5, 9, false},
	} {
		state := rotationState{RefreshGeneration: 5, UsedGeneration: testCase.usedGeneration, IsInGracePeriod: testCase.isInGracePeriod}
		assert.Equal(t, testCase.expectedGeneration, state.getNextGeneration(testCase.presented), testCase.name)
	}
}

func TestAccessTokenExpiryIsAuthenticated(t *testing.T) {
	s := NewService(Config{Keys: &vault.Keys{}})
	expired := s.encodeCredential(accessTokenPrefix, credential{tokenID: ids.New(), generation: 1, expiresAt: 1000})
	_, err := s.Authenticate(t.Context(), expired)
	assert.ErrorIs(t, err, ErrExpired)
	for _, token := range []string{strings.Replace(expired, "_1000_", "_99999999999_", 1), accessTokenPrefix, s.buildTokens(ids.New(), 1).RefreshToken} {
		_, err := s.Authenticate(t.Context(), token)
		assert.ErrorIs(t, err, gateway.ErrWrongGateway, token)
	}
}
