package signin

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json/v2"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/testdb"
)

type jsonObject = map[string]any

// startProvider starts a fake OpenID Connect provider, whose ID token has the authorization code as its JSON payload.
func (f *fixture) startProvider() {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(f.t, err)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil)
	require.NoError(f.t, err)
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		issuer := "http://" + r.Host
		var response any = jsonObject{
			"issuer": issuer, "authorization_endpoint": issuer + "/authorize", "token_endpoint": issuer + "/token", "jwks_uri": issuer + "/keys",
			"id_token_signing_alg_values_supported": []string{"ES256"},
		}
		switch r.URL.Path {
		case "/keys":
			response = jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key.Public()}}}
		case "/token":
			signed, err := signer.Sign([]byte(r.FormValue("code")))
			assert.NoError(f.t, err)
			idToken, err := signed.CompactSerialize()
			assert.NoError(f.t, err)
			response = jsonObject{"access_token": "unused", "id_token": idToken}
		}
		w.Header().Set("Content-Type", "application/json")
		assert.NoError(f.t, json.MarshalWrite(w, response))
	}))
	f.t.Cleanup(provider.Close)
	f.Groups = &identity.Groups{Pool: f.Pool}
	f.Egress, f.Provider = egress.NewClient(egress.Rules{Local: true}), Provider{Issuer: provider.URL, ClientID: "client"}
}

// signInWithSSO runs the authorization code flow. The ID token has valid claims for testEmail, except for overrides, in which nil omits a claim.
func (f *fixture) signInWithSSO(actor access.Actor, overrides jsonObject) (identity.MintedKey, error) {
	authorizationURL, sealedState, err := f.StartSSO(f.t.Context(), actor, "/next")
	require.NoError(f.t, err)
	parsed, err := url.Parse(authorizationURL)
	require.NoError(f.t, err)
	claims := jsonObject{
		"iss": f.Provider.Issuer, "aud": "client", "exp": time.Now().Add(time.Hour).Unix(), "nonce": parsed.Query().Get("nonce"),
		"sub": "subject", "email": testEmail, "email_verified": true,
	}
	maps.Copy(claims, overrides)
	maps.DeleteFunc(claims, func(_ string, value any) bool { return value == nil })
	cookie, _, err := f.CompleteSSO(f.t.Context(), sealedState, parsed.Query().Get("state"), string(jsonapi.MustMarshal(claims)))
	return cookie, err
}

func TestSSORejectsInvalidStateAndClaims(t *testing.T) {
	f := newFixture(t)
	_, _, err := f.StartSSO(t.Context(), access.Actor{}, "")
	require.ErrorIs(t, err, errNoProvider)
	f.startProvider()

	_, sealedState, err := f.StartSSO(t.Context(), access.Actor{}, "")
	require.NoError(t, err)
	_, _, err = f.CompleteSSO(t.Context(), sealedState, "another state", "code")
	assert.ErrorIs(t, err, errInvalidSSOState)

	for expected, overrides := range map[error]jsonObject{
		errSSORejected:     {"nonce": "another nonce"},
		ErrProvider:        {"aud": "another client"},
		errEmailUnverified: {"email_verified": false},
		errNotInvited:      {"email": "\u212aim@example.com"}, // the Kelvin sign, which Unicode folds to k
	} {
		_, err := f.signInWithSSO(access.Actor{}, overrides)
		assert.ErrorIs(t, err, expected)
	}

	f.inviteMember(testdb.CreateCompany(t, f.Pool))
	_, err = f.signInWithSSO(access.Actor{}, nil)
	assert.ErrorIs(t, err, errAmbiguousEmail)
}

func TestFirstSSOSignInLinksAccountAndInvalidatesCookiesAndLinks(t *testing.T) {
	f := newFixture(t)
	f.startProvider()
	inviterCookie, actor := f.redeemLink(f.invited.InviteURL)
	link, err := f.authenticator.CreateSignInLink(t.Context(), actor, jsonapi.None{})
	require.NoError(t, err)

	for _, email := range []string{testEmail, "changed@example.com"} {
		cookie, err := f.signInWithSSO(access.Actor{}, jsonObject{"email": email})
		require.NoError(t, err)
		actor, err := f.authenticateCookie(cookie)
		require.NoError(t, err)
		assert.Equal(t, f.invited.UserID, actor.UserID)
	}
	_, err = f.authenticateCookie(inviterCookie)
	assert.ErrorContains(t, err, "revoked")
	_, err = f.authenticator.RedeemSignInLink(t.Context(), path.Base(link.URL))
	assert.Error(t, err)
	_, err = f.signInWithSSO(access.Actor{}, jsonObject{"sub": "another subject"})
	assert.ErrorIs(t, err, errNotInvited)
}

func TestSSOLinksAccountWithPasswordOnlyWhenSignedIn(t *testing.T) {
	f := newFixture(t)
	f.startProvider()
	cookie, actor := f.setInitialPassword()

	_, err := f.signInWithSSO(access.Actor{}, nil)
	require.ErrorIs(t, err, errAccountInUse)
	account, err := f.GetAccount(t.Context(), actor)
	require.NoError(t, err)
	assert.False(t, account.UsesSSO)

	_, err = f.signInWithSSO(actor, nil)
	require.NoError(t, err)
	account, err = f.GetAccount(t.Context(), actor)
	require.NoError(t, err)
	assert.True(t, account.UsesSSO)
	_, err = f.authenticateCookie(cookie)
	assert.NoError(t, err, "neither attempt may revoke the cookie")
}
