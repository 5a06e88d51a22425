package gateway

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"fmt"
	"log/slog"
	"net/http"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/vault"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

type fixture struct {
	*Service
	t             *testing.T
	keys          *vault.Keys
	admin, member access.Actor
	gateway       Detail
}

// newFixture creates a company with one gateway that has the default settings.
func newFixture(t *testing.T) *fixture {
	pool := testdb.NewPool(t)
	f := &fixture{Service: &Service{Pool: pool, PublicURL: "https://tools.example.com"}, t: t, keys: testdb.OpenKeys(t, pool), admin: testdb.CreateCompany(t, pool)}
	f.member = testdb.CreateMember(t, pool, f.admin.CompanyID, access.Operator)
	var fields Fields
	fields.SetDefaults()
	fields.Name, fields.ProfileID = "Support Tools", ids.New()
	f.execSQL(`INSERT INTO profiles (id, company_id, profile_key, name, status, default_action, metadata) VALUES ($1, $2, 'all', 'All', 'active', 'allow', '{}')`,
		fields.ProfileID, f.admin.CompanyID)
	var err error
	f.gateway, err = f.Create(t.Context(), f.admin, fields)
	require.NoError(t, err)
	return f
}

func (f *fixture) execSQL(sql string, args ...any) {
	_, err := f.Pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

func (f *fixture) patchGateway(actor access.Actor, body string, args ...any) (Detail, error) {
	patch := jsonapi.Patch[Fields]{ByID: jsonapi.ByID{ID: f.gateway.ID}}
	require.NoError(f.t, jsonapi.Decode(fmt.Appendf(nil, body, args...), &patch))
	return f.Update(f.t.Context(), actor, patch)
}

func (f *fixture) mustPatchGateway(body string, args ...any) Detail {
	updated, err := f.patchGateway(f.admin, body, args...)
	require.NoError(f.t, err)
	return updated
}

func (f *fixture) createClientToken(body string) (MintedToken, error) {
	in := NewToken{GatewayID: f.gateway.ID, TokenFields: TokenFields{Name: "CI", ClientLabel: "CI", OwnerNote: "Build jobs"}}
	in.SetDefaults()
	require.NoError(f.t, jsonapi.Decode([]byte(body), &in))
	return f.CreateToken(f.t.Context(), f.admin, in)
}

func (f *fixture) loadCompiled() *Compiled {
	gateways, err := Load(f.t.Context(), f.Pool, f.admin.CompanyID)
	require.NoError(f.t, err)
	return gateways[f.gateway.ID]
}

func requireErrorCode(t *testing.T, expected string, err error) {
	t.Helper()
	require.NotNil(t, apierror.From(err), "expected an API error, actual: %v", err)
	require.Equal(t, expected, apierror.From(err).Code)
}

func TestUpdateStoresEveryFieldAndRetainsOmittedOnes(t *testing.T) {
	f := newFixture(t)
	assert.Equal(t, "support-tools", *f.gateway.Slug)
	body := fmt.Sprintf(`{"name":"Docs","slug":"a","displaySlug":"b","description":"c","status":"draft","defaultProfileMode":"gateway_then_context",
		"contextScopeType":"routine","contextScopeId":"d","agentId":%q,"projectId":%q,"issueId":%q,"approvalIssueId":%q,"toolNaming":"upstream",
		"approvalWaitSeconds":7,"authConfig":{"bearer":{"personalTokens":true}},"headerPolicy":{"generatedMetadata":{"enabled":true}},
		"metadataPolicy":{"forwardRunId":true},"onDemandToolsConfig":{"enabled":true},"metadata":{"team":"e"}}`,
		testdb.CreateAgent(t, f.Pool, f.admin.CompanyID).AgentID, ids.New(), ids.New(), ids.New())
	var expected Fields
	require.NoError(t, jsonapi.Unmarshal(jsonapi.MustMarshal(f.gateway.Fields), &expected))
	require.NoError(t, jsonapi.Decode([]byte(body), &expected))
	updated := f.mustPatchGateway("%s", body)
	assert.JSONEq(t, string(jsonapi.MustMarshal(expected)), string(jsonapi.MustMarshal(updated.Fields)))
	assert.Equal(t, "pcgw", updated.AuthConfig.Bearer.TokenPrefix)
	assert.Equal(t, f.gateway.PublicID, updated.PublicID)

	version := testdb.RefreshActor(t, f.Pool, f.admin).ConfigVersion
	f.mustPatchGateway("%s", body)
	assert.Equal(t, version, testdb.RefreshActor(t, f.Pool, f.admin).ConfigVersion, "an identical patch must not change the config version")

	archivedAt := f.mustPatchGateway(`{"status":"archived"}`).ArchivedAt
	require.NotNil(t, archivedAt)
	assert.Equal(t, archivedAt, f.mustPatchGateway(`{"name":"Old"}`).ArchivedAt)
	assert.Nil(t, f.mustPatchGateway(`{"status":"active"}`).ArchivedAt)
}

func TestUpdateRejectsInvalidFields(t *testing.T) {
	f := newFixture(t)
	for body, expected := range map[string]string{
		`{"profileId":"` + string(ids.New()) + `"}`:                              "does not belong to this company",
		`{"authConfig":{"bearer":{"tokenPrefix":"A"}}}`:                          "authConfig.bearer.tokenPrefix",
		`{"authConfig":{"oauth":{"issuer":"http://login.example.com"}}}`:         "authConfig.oauth.issuer",
		`{"onDemandToolsConfig":{"runToolName":"toolgate_wait"}}`:                "onDemandToolsConfig.runToolName",
		`{"headerPolicy":{"callerPassthrough":{"allowedHeaders":["Cookie"]}}}`:   "names a credential",
		`{"headerPolicy":{"staticHeaders":[{"name":"X-Api-Key","value":"a"}]}}`:  "store it as a secret",
		`{"headerPolicy":{"staticHeaders":[{"name":"Host","value":"a"}]}}`:       "only Toolgate sets",
		`{"headerPolicy":{"staticHeaders":[{"name":"X-Team","value":"a\r\n"}]}}`: "invalid in a header",
	} {
		_, err := f.patchGateway(f.admin, "%s", body)
		assert.ErrorContains(t, err, expected, body)
	}
}

func TestBuildHeadersAppliesPrecedenceAndReportsSecrets(t *testing.T) {
	f := newFixture(t)
	secret, err := (&secrets.Service{Pool: f.Pool, Keys: f.keys}).Create(t.Context(), f.admin,
		secrets.NewSecret{Fields: secrets.Fields{Name: "key"}, Value: secrets.Value{Value: "Bearer canary\n"}})
	require.NoError(t, err)
	const body = `{"headerPolicy":{"callerPassthrough":{"enabled":true,"allowedHeaders":["x-team","x-trace"]},
		"staticHeaders":[{"name":"X-Team","value":"static"},{"name":"X-Api-Key","valueRef":%q}]}}`
	_, err = f.patchGateway(f.member, body, secret.ID)
	require.ErrorIs(t, err, secrets.ErrNotOwner)
	f.mustPatchGateway(body, secret.ID)

	g := f.loadCompiled()
	passthrough := g.HeaderPolicy.FilterRequestHeaders(http.Header{"X-Team": {"caller"}, "X-Trace": {"1"}, "Authorization": {"Bearer client"}})
	headers, secretValues, err := g.BuildHeaders(f.keys, Call{ID: "call-1", Caller: f.member, PassthroughHeaders: passthrough})
	require.NoError(t, err)
	assert.Equal(t, http.Header{"X-Team": {"static"}, "X-Trace": {"1"}, "X-Api-Key": {"Bearer canary"}, "X-Paperclip-Correlation-Id": {"call-1"}}, headers)
	assert.Equal(t, []string{"Bearer canary", "canary"}, secretValues)

	f.execSQL(`DELETE FROM secrets`)
	_, _, err = f.loadCompiled().BuildHeaders(f.keys, Call{})
	assert.ErrorContains(t, err, "X-Api-Key header was deleted")
}

func TestClientTokenExpiryActionsAndRevocation(t *testing.T) {
	f := newFixture(t)
	_, err := f.createClientToken(`{"expiresAt":null}`)
	require.ErrorIs(t, err, errReasonRequired)
	_, err = f.createClientToken(`{"expiresAt":"2001-01-01"}`)
	require.ErrorContains(t, err, "expiresAt")
	permanent, err := f.createClientToken(`{"expiresAt":null,"expiryOverrideReason":"Rotated by CI"}`)
	require.NoError(t, err)
	assert.Nil(t, permanent.ExpiresAt)
	listOnly, err := f.createClientToken(`{"allowedActions":["tools/list"]}`)
	require.NoError(t, err)
	assert.WithinDuration(t, time.Now().Add(90*24*time.Hour), *listOnly.ExpiresAt, time.Minute)

	g := f.loadCompiled()
	assert.True(t, g.AllowsAction(permanent.ID, CallAction))
	assert.True(t, g.AllowsAction(listOnly.ID, ListAction))
	assert.False(t, g.AllowsAction(listOnly.ID, CallAction))
	auditLog, err := db.QueryValue[string](t.Context(), f.Pool, `SELECT string_agg(e::text, '') FROM audit_events e`)
	require.NoError(t, err)
	assert.NotContains(t, auditLog, listOnly.Secret)

	authenticator := &identity.Authenticator{Pool: f.Pool}
	_, err = authenticator.Authenticate(t.Context(), listOnly.Secret, access.GatewayToken)
	require.NoError(t, err)
	first, err := f.RevokeToken(t.Context(), f.admin, jsonapi.ByID{ID: listOnly.ID})
	require.NoError(t, err)
	second, err := f.RevokeToken(t.Context(), f.admin, jsonapi.ByID{ID: listOnly.ID})
	require.NoError(t, err)
	assert.Equal(t, first.RevokedAt, second.RevokedAt)
	_, err = authenticator.Authenticate(t.Context(), listOnly.Secret, access.GatewayToken)
	requireErrorCode(t, "gateway_token_revoked", err)

	require.NoError(t, g.CheckToken(permanent.ID, ""))
	f.mustPatchGateway(`{"authConfig":{"bearer":{"enabled":false}}}`)
	assert.ErrorIs(t, f.loadCompiled().CheckToken(permanent.ID, ""), ErrDisabled)
}

func TestPersonalTokensAreLimitedAndRequireActiveMember(t *testing.T) {
	f := newFixture(t)
	request := NewPersonalToken{GatewayID: f.gateway.ID, Name: "Laptop"}
	_, err := f.CreatePersonalToken(t.Context(), f.member, request)
	requireErrorCode(t, "personal_tokens_disabled", err)

	f.mustPatchGateway(`{"authConfig":{"bearer":{"personalTokens":true}}}`)
	var token MintedToken
	for range maxPersonalTokens {
		token, err = f.CreatePersonalToken(t.Context(), f.member, request)
		require.NoError(t, err)
	}
	_, err = f.CreatePersonalToken(t.Context(), f.member, request)
	requireErrorCode(t, "too_many_tokens", err)
	_, err = f.RevokePersonalToken(t.Context(), f.admin, jsonapi.ByID{ID: token.ID})
	assert.True(t, apierror.IsNotFound(err), "the token belongs to another member")

	require.NoError(t, f.loadCompiled().CheckToken(token.ID, f.member.UserID))
	f.execSQL(`UPDATE memberships SET membership_role = 'viewer' WHERE principal_id = $1`, f.member.UserID)
	assert.ErrorIs(t, f.loadCompiled().CheckToken(token.ID, f.member.UserID), errNotMember)
}

func TestSignInLinksOneSubjectPerMemberUntilRevoked(t *testing.T) {
	const issuerURL = "https://login.example.com"
	f := newFixture(t)
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil)
	require.NoError(t, err)
	f.Issuers = &issuer.Keyring{Log: slog.New(slog.DiscardHandler), Fetch: func(context.Context, string) ([]jose.JSONWebKey, error) {
		return []jose.JSONWebKey{{Key: &key.PublicKey}}, nil
	}}
	signIn := func(subject string, isEmailVerified bool) (access.Actor, error) {
		token, err := jwt.Signed(signer).Claims(map[string]any{
			"iss": issuerURL, "sub": subject, "aud": f.gateway.EndpointURL, "email": "ADA@example.com", "email_verified": isEmailVerified,
			"iat": time.Now().Add(-time.Minute).Unix(), "exp": time.Now().Add(time.Minute).Unix(),
		}).Serialize()
		require.NoError(t, err)
		return f.SignIn(t.Context(), f.gateway.PublicID, token)
	}
	f.execSQL(`UPDATE users SET email = 'ada@example.com' WHERE id = $1`, f.member.UserID)
	_, err = signIn("first", true)
	require.ErrorIs(t, err, ErrWrongGateway)

	f.mustPatchGateway(`{"authConfig":{"oauth":{"enabled":true,"issuer":%q}}}`, issuerURL)
	_, err = signIn("first", false)
	require.ErrorIs(t, err, errUnknownSubject)
	actor, err := signIn("first", true)
	require.NoError(t, err)
	assert.Equal(t, f.member.UserID, actor.UserID)
	repeated, err := signIn("first", false)
	require.NoError(t, err)
	assert.Equal(t, actor.TokenID, repeated.TokenID)
	_, err = signIn("second", true)
	require.ErrorIs(t, err, errSubjectConflict)

	require.NoError(t, f.loadCompiled().CheckToken(actor.TokenID, actor.UserID))
	_, err = f.RevokeToken(t.Context(), f.admin, jsonapi.ByID{ID: actor.TokenID})
	require.NoError(t, err)
	_, err = signIn("first", true)
	require.ErrorIs(t, err, errLinkRevoked)
	f.mustPatchGateway(`{"authConfig":{"oauth":{"issuer":"https://other.example.com"}}}`)
	assert.ErrorIs(t, f.loadCompiled().CheckToken(actor.TokenID, actor.UserID), ErrDisabled)
}
