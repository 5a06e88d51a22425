package catalog

import (
	"encoding/json/jsontext"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
	"toolgate/internal/testdb"
)

func TestHTTPConnectionIsCallableAfterCreate(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.member, wikiFields+`,`+formatKeyRef(f.createSecret(f.member, "canary-key\n"))))

	read := f.loadCatalog().FindByScope("wiki.read")
	require.NotNil(t, read)
	assert.Equal(t, []any{"wiki__read", "read", policy.RiskRead, false, true}, []any{read.GatewayName, read.BareName, read.Risk, read.Disabled, read.PendingReviewSince.IsZero()})
	assert.True(t, read.Installs.IncludesAgent(ids.New()))
	assert.Equal(t, policy.RiskWrite, f.loadCatalog().FindByGatewayName("wiki__write").Risk)

	credential := must(f.Credentials.UnsealCredential(t.Context(), must(read.Connection.SelectAccount(ids.New(), ""))))
	assert.Equal(t, "canary-key", credential.Headers.Get("X-Api-Key"))
	assert.Equal(t, []string{"canary-key"}, credential.Secrets)

	assert.JSONEq(t, `{"method":"GET","url":"https://wiki.example.com/api/a"}`, string(must(read.PrepareArguments(jsontext.Value(`{"method":"GET","url":"HTTPS://WIKI.example.com:443/api/a"}`)))))
	assert.NotEqual(t, "ok", formatOutcome(read.PrepareArguments(jsontext.Value(`{"method":"GET","url":"https://wiki.example.com/api","headers":{"x-api-key":"mine"}}`))))

	must(f.patchConnection(f.member, c, `{"transportConfig":{"allow":["https://wiki.example.com"],"timeoutMs":1500}}`))
	assert.Equal(t, 1500*time.Millisecond, f.loadCatalog().FindConnection(c.ID).Timeout)
	assert.Equal(t, read.EntryID, f.loadCatalog().FindByScope("wiki.read").EntryID)
}

func TestKeysAreUniqueAndNeverReused(t *testing.T) {
	f := newFixture(t)
	first := must(f.createConnection(f.admin, wikiFields))
	second := must(f.createConnection(f.admin, wikiFields+`,"applicationId":%q`, first.ApplicationID))
	assert.Equal(t, []string{"wiki", "wiki-2"}, []string{first.Key, second.Key})
	assert.Equal(t, "wiki", f.loadCatalog().FindByScope("wiki-2.read").ApplicationKey, "a rule on the application covers both")

	for body, expected := range map[string]string{
		`{"name":"Wiki","type":"mcp_http"}`:                            "conflict tool_access_name_conflict",
		`{"name":"Other","type":"mcp_http","applicationKey":"wiki-2"}`: "conflict tool_access_name_conflict",
		`{"name":"Other","type":"mcp_http","applicationKey":"a.b"}`:    "invalid validation_error",
		`{"name":"Other","type":"bank"}`:                               "invalid validation_error",
	} {
		assert.Equal(t, expected, formatOutcome(callWithJSON(f, f.Applications.Create, f.member, ApplicationFields{}, "%s", body)), body)
	}
	unusedApp := must(callWithJSON(f, f.Applications.Create, f.member, ApplicationFields{}, `{"name":"日本","type":"mcp_http"}`))
	assert.Equal(t, "app", unusedApp.ApplicationKey)
	assert.Equal(t, "unprocessable unprocessable", formatOutcome(f.createConnection(f.member, wikiFields+`,"applicationId":%q`, unusedApp.ID)))
	assert.Equal(t, "forbidden forbidden", formatOutcome(f.Applications.Delete(t.Context(), f.otherMember, newByID(unusedApp.ID))))
	assert.Equal(t, "ok", formatOutcome(f.Applications.Delete(t.Context(), f.member, newByID(unusedApp.ID))))

	app := jsonapi.Patch[ApplicationFields]{ByID: newByID(first.ApplicationID)}
	assert.Equal(t, "conflict application_has_connections", formatOutcome(callWithJSON(f, f.Applications.Update, f.admin, app, `{"applicationKey":"docs"}`)))
	assert.Equal(t, "conflict application_has_connections", formatOutcome(f.Applications.Delete(t.Context(), f.admin, app.ByID)))

	assert.False(t, must(f.Connections.Archive(t.Context(), f.admin, newByID(first.ID))).Removal.ApplicationArchived)
	assert.True(t, f.loadCatalog().FindByScope("wiki.read").Disabled)
	assert.False(t, f.loadCatalog().FindByScope("wiki-2.read").Disabled)
	assert.Equal(t, Removal{RevokedGrantCount: 1, ApplicationArchived: true, Dependents: []Dependent{}}, must(f.Connections.Archive(t.Context(), f.admin, newByID(second.ID))).Removal)
	assert.Equal(t, "wiki-3", must(f.createConnection(f.admin, wikiFields)).Key)

	page := must(f.Connections.List(t.Context(), f.member, jsonapi.Paging{Limit: 2}))
	assert.Equal(t, second.ID, page.NextCursor)
	assert.Len(t, must(f.Connections.List(t.Context(), f.member, jsonapi.Paging{Cursor: page.NextCursor})).Connections, 1)
}

func TestConnectionAndApplicationStateDisableTools(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, wikiFields))
	for _, change := range []string{
		`UPDATE connections SET enabled = false`, `UPDATE connections SET status = 'draft'`, `UPDATE applications SET status = 'disabled'`,
		`UPDATE connections SET transport = 'unknown'`, `UPDATE connections SET config = '{"allow":5}'`,
	} {
		f.execSQL(`UPDATE applications SET status = 'active'`)
		f.execSQL(`UPDATE connections SET enabled = true, status = 'active', transport = 'rest_api', config = $1`, c.Config)
		require.False(t, f.loadCatalog().FindByScope("wiki.read").Disabled)
		f.execSQL(change)
		assert.True(t, f.loadCatalog().FindByScope("wiki.read").Disabled, change)
	}
	assert.Equal(t, "ok", formatOutcome(f.patchConnection(f.admin, c, `{"enabled":false}`)), "a connection with an invalid config can still be disabled")
}

func TestCreateConnectionRejectsInvalidFields(t *testing.T) {
	f := newFixture(t)
	ref := `"transport":"scripted","credentialRefs":[{"name":"key","secretId":"` + string(f.createSecret(f.admin, "value")) + `",`
	for fields, expected := range map[string]string{
		`"transport":"bank"`: "transport must be one of local_stdio, remote_http, rest_api, scripted",
		`"transport":"scripted","config":{"nested":{"accessToken":"x"}}`:                                            "config.nested.accessToken looks like a secret",
		`"transport":"mcp_remote","config":{"url":"https://example.com/sk-abcdef123456789/mcp"}`:                    "config.url looks like a secret",
		ref + `"placement":"header","key":"X Key"}]`:                                                                "credentialRefs.0 must have a key that is a header's name",
		ref + `"placement":"header","key":"HOST"}]`:                                                                 "cannot carry a credential",
		ref + `"placement":"header","key":"X-Key","prefix":"a\r\nb: "}]`:                                            "control characters",
		ref + `"placement":"env","key":"KEY"}]`:                                                                     "cannot send",
		ref + `"placement":"url","key":"k","version":2}]`:                                                           "has no version 2",
		ref + `"placement":"url","key":"k"},{"name":"b","placement":"url","key":"k"}]`:                              "same key",
		ref + `"placement":"url","key":"k"},{"name":"b","placement":"url","key":"b"}]`:                              "credentialRefs.1.secretId is required",
		`"transport":"scripted",` + formatKeyRef(f.createSecret(testdb.CreateCompany(t, f.Config.Pool), "foreign")): "does not exist in this company",
	} {
		_, err := f.createConnection(f.admin, `"name":"Bad",%s`, fields)
		assert.ErrorContains(t, err, expected, fields)
	}
	assert.Empty(t, must(f.Applications.List(t.Context(), f.admin, jsonapi.Paging{})).Applications)
}

func TestOnlySecretOwnerCanChangeItsDestination(t *testing.T) {
	const expectedError, otherHostPatch = "forbidden secret_owner_required", `{"config":{"allow":["https://elsewhere.example.com"]}}`
	f := newFixture(t)
	adminSecret, memberSecret := f.createSecret(f.admin, "theirs"), f.createSecret(f.member, "own")
	assert.Equal(t, expectedError, formatOutcome(f.createConnection(f.member, wikiFields+`,`+formatKeyRef(adminSecret))))

	c := must(f.createConnection(f.member, wikiFields))
	assert.Equal(t, "forbidden forbidden", formatOutcome(f.patchConnection(f.otherMember, c, `{"name":"Mine"}`)))
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.member, c, `{%s}`, formatKeyRef(adminSecret))))
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.member, c, `{"credentialSecretRefs":[{"secretId":%q,"configPath":"oauth.access_token"}]}`, adminSecret)))
	assert.Equal(t, expectedError, formatOutcome(f.addGrant(f.member, c, `{"credentialSecretRefs":[{"secretId":%q,"configPath":"oauth.access_token"}]}`, adminSecret)))

	must(f.patchConnection(f.admin, c, `{%s}`, formatKeyRef(adminSecret)))
	assert.Equal(t, "ok", formatOutcome(f.patchConnection(f.member, c, `{"name":"Renamed","config":{"allow":["https://wiki.example.com/api"],"timeoutMs":5}}`)))
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.member, c, otherHostPatch)))
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.member, c, `{"credentialRefs":[{"name":"key","secretId":%q,"placement":"url","key":"title"}]}`, adminSecret)))
	assert.Equal(t, expectedError, formatOutcome(callWithJSON(f, f.Syncer.Reconnect, f.member, ReconnectRequest{ByID: newByID(c.ID)}, `{"credentialValues":{"key":"new"}}`)))

	// After the secret's owner revokes the default grant, no other member can restore it.
	must(f.Grants.Revoke(t.Context(), f.admin, GrantRef{c.ID, f.loadCatalog().FindConnection(c.ID).defaultAccount.ID}))
	assert.Equal(t, expectedError, formatOutcome(f.Syncer.Reconnect(t.Context(), f.member, ReconnectRequest{ByID: newByID(c.ID)})))
	assert.Equal(t, expectedError, formatOutcome(f.addGrant(f.member, c, `{"isDefault":true}`)))

	// Another member's personal grant also prevents a change of destination.
	must(f.patchConnection(f.member, c, `{"credentialPolicy":"per_user",%s}`, formatKeyRef(memberSecret)))
	g := must(f.addGrant(f.otherMember, c, `{"kind":"user","credentialSecretRefs":[{"secretId":%q,"configPath":"key"}]}`, f.createSecret(f.otherMember, "personal")))
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.member, c, otherHostPatch)))
	f.execSQL(`UPDATE connection_grants SET credential_secret_refs = '[]', sealed_tokens = 'tokens' WHERE id = $1`, g.ID)
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.member, c, otherHostPatch)))
	must(f.Grants.Revoke(t.Context(), f.otherMember, GrantRef{c.ID, g.ID}))
	assert.Equal(t, "ok", formatOutcome(f.patchConnection(f.member, c, otherHostPatch)))
}

func TestSetInstallsValidatesAndReplacesTargets(t *testing.T) {
	f := newFixture(t)
	c, agent := must(f.createConnection(f.admin, wikiFields)), testdb.CreateAgent(t, f.Config.Pool, f.admin.CompanyID)
	setInstall := func(targetType string, id ids.UUID) string {
		return formatOutcome(callWithJSON(f, f.Connections.SetInstalls, f.admin, NewInstalls{ByID: newByID(c.ID)}, `{"installs":[{"targetType":%q,"targetId":%q}]}`, targetType, id))
	}
	otherCompany := testdb.CreateCompany(t, f.Config.Pool)
	assert.Equal(t, "unprocessable unprocessable", setInstall("company", otherCompany.CompanyID))
	assert.Equal(t, "unprocessable unprocessable", setInstall("agent", testdb.CreateAgent(t, f.Config.Pool, otherCompany.CompanyID).AgentID))
	assert.Equal(t, "ok", setInstall("agent", agent.AgentID))
	assert.Equal(t, &policy.Installs{Agents: []ids.UUID{agent.AgentID}}, f.loadCatalog().FindByScope("wiki.read").Installs)
	assert.Empty(t, must(callWithJSON(f, f.Connections.SetInstalls, f.admin, NewInstalls{ByID: newByID(c.ID)}, `{"installs":[]}`)).Installs)
	assert.Equal(t, "not_found connection_not_found", formatOutcome(f.Connections.ListInstalls(t.Context(), otherCompany, newByID(c.ID))))
}

func TestBuiltInConnectionAllowsOnlyEnableAndDisable(t *testing.T) {
	const expectedError = "conflict built_in"
	f := newFixture(t)
	f.upstream.tools = []string{`{"name":"charge"}`}
	require.NoError(t, pgx.BeginFunc(t.Context(), f.Config.Pool, func(tx pgx.Tx) error {
		return f.Connections.SeedBuiltInApplications(t.Context(), tx, f.admin.CompanyID)
	}))
	charge := f.loadCatalog().FindByScope("bank.charge")
	require.NotNil(t, charge)
	assert.True(t, charge.AlwaysRequiresApproval && !charge.Disabled && charge.Installs.Company && charge.PendingReviewSince.IsZero())
	assert.Equal(t, "ok", formatOutcome(charge.Connection.SelectAccount(ids.New(), "")))

	c, app := Connection{ID: charge.ConnectionID}, jsonapi.Patch[ApplicationFields]{ByID: newByID(charge.ApplicationID)}
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.admin, c, `{"name":"Mine"}`)))
	assert.Equal(t, expectedError, formatOutcome(f.patchConnection(f.admin, c, `{"status":"archived"}`)))
	assert.Equal(t, expectedError, formatOutcome(f.Connections.Archive(t.Context(), f.admin, newByID(c.ID))))
	assert.Equal(t, expectedError, formatOutcome(f.addGrant(f.admin, c, `{}`)))
	assert.Equal(t, expectedError, formatOutcome(f.reviewEntry(f.admin, charge.EntryID, `{"riskLevel":"read"}`)))
	assert.Equal(t, expectedError, formatOutcome(f.createConnection(f.admin, wikiFields+`,"applicationId":%q`, app.ID)))
	assert.Equal(t, expectedError, formatOutcome(callWithJSON(f, f.Applications.Update, f.admin, app, `{"name":"Mine"}`)))
	assert.Equal(t, "forbidden forbidden", formatOutcome(f.patchConnection(f.member, c, `{"enabled":false}`)))
	assert.Equal(t, "ok", formatOutcome(callWithJSON(f, f.Applications.Update, f.admin, app, `{"status":"disabled"}`)))
	assert.Equal(t, "ok", formatOutcome(f.patchConnection(f.admin, c, `{"enabled":false}`)))
	assert.True(t, f.loadCatalog().FindByScope("bank.charge").Disabled)
}

func TestRenameUpdatesOnlyGeneratedNames(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, `"name":"Notes","transport":"remote_http","config":{"url":"https://example.com/mcp?key=canary"}`))
	listNames := func() []string {
		return must(db.QueryValues[string](t.Context(), f.Config.Pool, `SELECT name FROM applications UNION ALL SELECT left(name, -7) FROM secrets ORDER BY 1`))
	}
	must(f.patchConnection(f.admin, c, `{"name":"Docs"}`))
	assert.Equal(t, []string{"Docs", "Docs key"}, listNames())

	f.execSQL(`UPDATE applications SET name = 'Custom'; UPDATE secrets SET name = 'Docs key custom'`)
	must(f.patchConnection(f.admin, c, `{"name":"Wiki"}`))
	assert.Equal(t, []string{"Custom", "Docs key"}, listNames())
}
