package e2e

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/stretchr/testify/require"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/management/fixture"
)

// oauthFixture serves a fixture.Lab (an OAuth provider and a notes MCP server) on an upstream that records each request.
type oauthFixture struct {
	*fixture.Lab
	*fakeUpstream
	company  *company
	override atomic.Pointer[func(http.ResponseWriter, *http.Request) (handled bool)]
}

// newOAuthFixture starts the fixture, with an HTTP API at /api/ that accepts the same tokens.
func (c *company) newOAuthFixture() *oauthFixture {
	f := &oauthFixture{company: c}
	f.fakeUpstream = newFakeUpstream(c.t, func(w http.ResponseWriter, r *http.Request) {
		if override := f.override.Load(); override == nil || !(*override)(w, r) {
			f.ServeHTTP(w, r)
		}
	})
	f.Lab = fixture.NewLab(f.URL, c.server.URL)
	f.Handle("/api/", f.Provider.Protect(f.URL, respondWithJSON(http.StatusOK, `{}`)))
	return f
}

// intercept routes requests for path to handler, and replaces any previous interception.
func (f *oauthFixture) intercept(path string, handler http.HandlerFunc) {
	f.override.Store(new(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path == path {
			handler(w, r)
		}
		return r.URL.Path == path
	}))
}

func (f *oauthFixture) stopIntercepting() { f.override.Store(nil) }

// createConnection creates the connection "notes". It uses OAuth discovery for every setting that extraConfig omits.
func (f *oauthFixture) createConnection(credentialPolicy, extraConfig string, args ...any) (id string) {
	f.company.t.Helper()
	return f.company.admin.createResource(f.company.toolsPath+"/connections", `{"name": "notes", "transport": "remote_http", "status": "active", "enabled": true,
		"authKind": "oauth", "credentialPolicy": %q, "config": {"url": %q %s}}`, credentialPolicy, f.ProtectedURL, fmt.Sprintf(extraConfig, args...))
}

// setUpSharedNotes creates the connection "notes" with the shared identity team@example.com, and an agent that may call it.
func (c *company) setUpSharedNotes() (_ agent, _ *oauthFixture, connectionID string) {
	c.t.Helper()
	f := c.newOAuthFixture()
	id := f.createConnection("shared", "")
	c.admin.authorizeConnection(id, "team@example.com")
	c.allowAllTools()
	return c.createAgent(), f, id
}

// listPostedForms returns the form bodies that were posted to path.
func (f *oauthFixture) listPostedForms(path string) (forms []url.Values) {
	for _, r := range f.listRequests() {
		if form, _ := url.ParseQuery(r.Body); r.Target == path {
			forms = append(forms, form)
		}
	}
	return forms
}

func (c client) startOAuth(connectionID, body string, args ...any) apiResponse {
	c.t.Helper()
	return c.post("/api/tools/oauth/"+connectionID+"/start", body, args...)
}

// postForm posts form to the absolute URL address, with no credential.
func (c client) postForm(address, form string) apiResponse {
	c.t.Helper()
	return client{apiclient.Client{URL: address}, c.t}.withHeader("Content-Type", "application/x-www-form-urlencoded").post("", form)
}

// grantConsent submits the provider's consent page as account, and returns the callback path from the redirect.
func (c client) grantConsent(authorizationURL, account string) (callback string) {
	c.t.Helper()
	location := c.postForm(authorizationURL, "email="+url.QueryEscape(account)).requireStatus(http.StatusFound).Header.Get("Location")
	require.True(c.t, strings.HasPrefix(location, c.URL+"/api/tools/oauth/callback?"), location)
	return strings.TrimPrefix(location, c.URL)
}

// authorizeConnection completes the authorization code flow for connectionID as account.
func (c client) authorizeConnection(connectionID, account string) apiResponse {
	c.t.Helper()
	return c.get(c.grantConsent(c.startOAuth(connectionID, `{}`).requireOK().requireString("authorizationUrl"), account)).requireOK()
}

// startRun returns the agent with the token of a new run. userID is the responsible user, or empty for none.
func (c *company) startRun(a agent, userID string) agent {
	c.t.Helper()
	body := `{}`
	if userID != "" {
		body = fmt.Sprintf(`{"responsibleUserId": %q}`, userID)
	}
	a.client = a.withKey(c.admin.post("/api/agents/"+a.id+"/runs", body).requireStatus(http.StatusCreated).requireString("token"))
	return a
}

// invokeAndWait sends a hook call and waits for its tool.result.
func (a agent) invokeAndWait(scope, arguments string) apiResponse {
	a.t.Helper()
	return a.waitForResult(a.invoke(scope, arguments).requireStatus(http.StatusAccepted).requireString("invocation_id"))
}

// callWhoami calls notes.whoami, and returns the authenticated account or the error code.
func (a agent) callWhoami() string {
	a.t.Helper()
	return a.invokeAndWait("notes.whoami", `{}`).requireString("[result.structuredContent.account,error.code].0")
}

func parseURLQuery(r apiResponse, path string) url.Values {
	r.t.Helper()
	parsed, err := url.Parse(r.requireString(path))
	require.NoError(r.t, err)
	return parsed.Query()
}
