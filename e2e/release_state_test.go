package e2e

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// releaseState identifies what seedRelease stored through a released binary.
type releaseState struct {
	ProviderURL                    string
	MasterKey                      string
	CompanyID, AgentID, AgentKey   string
	GatewayPath, GatewayToken      string
	HeaderSecret, QuerySecret      string
	CompletedID                    string // a write with the idempotency key "completed"
	WaitingID, WaitingRequestID    string // on the connection with HeaderSecret
	QueryWaitingID, QueryRequestID string // on the connection with QuerySecret in its URL
	AuditHead, Configuration       string
	Decisions                      map[string]string
}

// releaseTools are the tools whose decisions must be the same after an upgrade.
var releaseTools = []string{"wiki.read", "wiki.write", "calendar.read", "notes.get_note", "notes.create_note", "notes.delete_note", "notes.whoami"}

// newReleaseProvider returns the handler of an HTTP API, an MCP server and an OAuth provider.
// It is stateless, so it accepts the tokens in a backup of any age. Access tokens expire after 1 s, which forces use of the refresh token.
func newReleaseProvider(t *testing.T) http.HandlerFunc {
	mcpUpstream, _ := newMCPUpstream(t, "send")
	mux := http.NewServeMux()
	mux.Handle("/api/", respondWithJSON(http.StatusOK, `{"title": "Page 42"}`))
	mux.HandleFunc("/api/hang", blockUntilDisconnect)
	mux.Handle("/mcp", mcpUpstream.Config.Handler)
	mux.HandleFunc("/authorize", func(w http.ResponseWriter, r *http.Request) {
		query := url.Values{"code": {"code"}, "state": {r.FormValue("state")}}
		http.Redirect(w, r, r.FormValue("redirect_uri")+"?"+query.Encode(), http.StatusFound)
	})
	mux.HandleFunc("/token", func(w http.ResponseWriter, r *http.Request) {
		respondWithJSON(http.StatusOK, fmt.Sprintf(`{"token_type": "Bearer", "expires_in": 1, "refresh_token": "stored-refresh-token", "access_token": %q}`,
			"issued-for-"+r.FormValue("refresh_token")))(w, r)
	})
	return mux.ServeHTTP
}

// seedRelease stores one object of each kind through the public API of the release that s runs.
func seedRelease(t *testing.T, s *server, provider *fakeUpstream) releaseState {
	t.Helper()
	c := s.createCompany(t)
	caller := c.createAgent()
	state := releaseState{
		ProviderURL: provider.URL, MasterKey: s.readDataFile(t, "master.key"), CompanyID: c.id, AgentID: caller.id, AgentKey: caller.Key,
		HeaderSecret: provider.key, QuerySecret: rand.Text(),
	}
	c.connectHTTP("wiki", provider, "")
	c.createConnection("mail", `"transport": "remote_http", "config": {"url": "%s/mcp?key=%s"}`, provider.URL, state.QuerySecret)
	c.admin.authorizeConnection(c.admin.createResource(c.toolsPath+"/connections", `{"name": "calendar", "transport": "rest_api", "status": "active", "enabled": true,
		"authKind": "oauth", "credentialPolicy": "shared", "config": {"allow": ["%s/api/"],
		"oauth": {"clientId": "toolgate", "authorizationUrl": "%[1]s/authorize", "tokenUrl": "%[1]s/token"}}}`, provider.URL), "team@example.com")
	connectionID := c.admin.post(c.toolsPath+"/apps/connect", `{"name": "notes", "link": "http://examples.toolgate.invalid/notes/release/mcp"}`).requireString("connectionId")
	c.admin.post(c.toolsPath+"/apps/"+connectionID+"/finish", `{}`).requireOK()
	gateway := c.createGateway(c.allowAllTools(), "")
	state.GatewayPath, state.GatewayToken = gateway.path, gateway.Key

	state.CompletedID = caller.withIdempotencyKey("completed").invoke("wiki.write", provider.formatWrite(`"completed"`)).requireAccepted("allow")
	caller.waitForResult(state.CompletedID).requireField("status", "succeeded")
	c.createPolicy("block", `"selectors": {"toolName": "notes.whoami"}`) // has the same priority as the next policy, so creation order determines the decision
	c.createPolicy("allow", `"selectors": {"toolName": "notes.whoami"}`)
	c.createApprovalPolicy("wiki.write")
	c.createApprovalPolicy("mail.send")
	state.WaitingID, state.WaitingRequestID = caller.invoke("wiki.write", provider.formatWrite(`"waiting"`)).requirePendingApproval()
	state.QueryWaitingID, state.QueryRequestID = caller.invoke("mail.send", `{"subject": "waiting"}`).requirePendingApproval()
	waitForTimers(t, s.dialTemporal(t), state.WaitingID, 1)
	state.captureConfiguration(c)
	return state
}

func (state *releaseState) captureConfiguration(c *company) {
	state.Configuration, state.Decisions = c.exportManifest(), state.getDecisions(c)
	state.AuditHead = c.admin.get(c.path + "/audit/head").requireOK().requireString("head") // this request seals the audit chain
}

func (state releaseState) getDecisions(c *company) map[string]string {
	decisions := map[string]string{}
	for _, tool := range releaseTools {
		decisions[tool] = c.newCLI().start("policy", "test", tool, "--agent", state.AgentID, "--json").wait().parseJSON().requireString("decision.decision")
	}
	return decisions
}

// newClients returns the stored company and agent as clients of s.
func (state releaseState) newClients(t *testing.T, s *server) (*company, agent) {
	admin := s.newAdminClient(t)
	return s.getCompany(admin, state.CompanyID), agent{client: admin.withKey(state.AgentKey), id: state.AgentID}
}

// requireIntact verifies that everything that seedRelease stored is usable with the current binary, which s runs.
func (state releaseState) requireIntact(t *testing.T, s *server, provider *fakeUpstream) {
	t.Helper()
	c, caller := state.newClients(t, s)
	verifyAuditChain(c, state.AuditHead).requireField("intact", "true")
	c.newCLI().run(0, "plan", "--exit-code", "-f", writeTempFile(t, "toolgate.yaml", state.Configuration))
	assert.Equal(t, state.Decisions, state.getDecisions(c))

	previousRequestCount := len(provider.listRequests())
	caller.waitForSingleResult(state.CompletedID).requireField("result.body.title", "Page 42")
	assert.Equal(t, state.CompletedID, caller.withIdempotencyKey("completed").invoke("wiki.write", provider.formatWrite(`"completed"`)).requireAccepted("allow"))
	assert.Empty(t, provider.listRequestsContaining(previousRequestCount, "completed"))

	c.postDecision(c.admin, "approve", state.WaitingRequestID).requireOK()
	caller.waitForSingleResult(state.WaitingID).requireField("status", "succeeded")
	c.postDecision(c.admin, "approve", state.QueryRequestID).requireOK()
	caller.waitForSingleResult(state.QueryWaitingID).requireField("status", "succeeded")
	approvedRequests := provider.listRequestsContaining(previousRequestCount, "waiting")
	require.Len(t, approvedRequests, 2)
	assert.Equal(t, state.HeaderSecret, approvedRequests[0].Header.Get("X-API-Key"))
	assert.Equal(t, "/mcp?key="+state.QuerySecret, approvedRequests[1].Target)

	waitUntil(t, "the stored refresh token was used", func() bool {
		caller.invokeAndWait("calendar.read", provider.formatRead()).requireField("status", "succeeded")
		return provider.getLastRequest().Header.Get("Authorization") == "Bearer issued-for-stored-refresh-token"
	})
	mcpClient{client: c.admin.withKey(state.GatewayToken), path: state.GatewayPath}.callTool("notes__get_note", `{"id": 1}`).requireNoField("error").
		requireString("result.content.0.text")

	c.newCLI().run(0, "audit", "verify", "--head", state.AuditHead).requireOutput("intact")
}

// listRequestsContaining returns the requests from index start on whose body contains text.
func (u *fakeUpstream) listRequestsContaining(start int, text string) (matches []recordedRequest) {
	for _, request := range u.listRequests()[start:] {
		if strings.Contains(request.Body, text) {
			matches = append(matches, request)
		}
	}
	return matches
}

// wait returns when the command has exited, with any code.
func (p *cliProcess) wait() *cliProcess {
	_ = p.cmd.Wait()
	return p
}
