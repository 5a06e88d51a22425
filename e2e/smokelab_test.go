package e2e

import (
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

const experimentalSettingsPath = "/api/instance/settings/experimental"

// requireSmokeLabRejected requires status and message from every smoke lab route in the OpenAPI document.
func (c *company) requireSmokeLabRejected(status int, message string) {
	c.t.Helper()
	routeCount := 0
	c.admin.get("/openapi.json").getField("paths").ForEach(func(path, operations gjson.Result) bool {
		for method := range operations.Map() {
			if strings.Contains(path.Str, "/smoke-lab/") {
				rejection := c.admin.send(strings.ToUpper(method), regexp.MustCompile(`\{\w+\}`).ReplaceAllString(path.Str, c.id), `{"nonsense": 1}`).
					requireStatus(status)
				require.Contains(c.t, rejection.requireString("error"), message)
				routeCount++
			}
		}
		return true
	})
	require.Equal(c.t, 20, routeCount)
}

func TestSmokeLabRequiresFlagAndLocalInstance(t *testing.T) {
	t.Parallel()
	c := startServer(t, "--public-url", "https://tools.example.com").createCompany(t)
	c.requireSmokeLabRejected(http.StatusNotFound, "Smoke lab is disabled")
	c.admin.patch(experimentalSettingsPath, `{"enableSmokeLab": true}`).requireOK()
	c.requireSmokeLabRejected(http.StatusForbidden, "only on a local instance")

	c.admin.withKey("").get("/api/tools/oauth/client-metadata").requireOK().
		requireField("client_id", "https://tools.example.com/api/tools/oauth/client-metadata").
		requireField("redirect_uris", `["https://tools.example.com/api/tools/oauth/callback"]`)
}

func newSmokeLab(t *testing.T) (c *company, labPath string) {
	c = newCompany(t)
	c.admin.patch(experimentalSettingsPath, `{"enableSmokeLab": true}`).requireOK()
	return c, c.path + "/smoke-lab"
}

func TestSmokeLabSupportsConnectAuthorizeCallAndAudit(t *testing.T) {
	c, labPath := newSmokeLab(t)
	agent, member := c.createAgent(), c.createUser("operator")
	agent.get(labPath+"/services").requireOK().requireField("services.#.status", `["stopped","stopped","stopped"]`)
	agent.post(labPath+"/services/start", "").requireStatus(http.StatusForbidden)
	member.post(labPath+"/install-fixtures", "").requireStatus(http.StatusForbidden)

	for range 2 { // the second iteration runs after a reset
		installed := c.admin.post(labPath+"/install-fixtures", "").requireStatus(http.StatusCreated).
			requireField("connections.#.key", `["smoke-lab","smoke-lab-oauth"]`).requireField("profile.profileKey", "smoke-lab")
		assert.Contains(t, installed.getStrings("catalog.#.riskLevel"), "destructive")
		protectedID := installed.requireString("connections.1.id")
		agent.invokeAndWait("smoke-lab.list_notes", `{}`).requireField("result.structuredContent.notes.#", "2")

		authorizationURL := c.admin.startOAuth(protectedID, `{}`).requireOK().requireString("authorizationUrl")
		assert.Contains(t, c.admin.withKey("").get(strings.TrimPrefix(authorizationURL, c.server.URL)).requireOK().String(), "This is a test provider")
		c.admin.get(c.admin.grantConsent(authorizationURL, "tester@example.com")).requireOK().requireField("catalog.#", "6")
		c.admin.post(labPath+"/install-fixtures", "").requireOK().requireField("created", "false").requireField("profile.id", installed.requireString("profile.id"))
		created := agent.invokeAndWait("smoke-lab-oauth.create_note", `{"title": "Rehearsal"}`).requireField("result.structuredContent.author", "tester@example.com")
		assert.Contains(t, c.listAuditActions(created.requireString("invocation_id")), "tool_gateway.call_completed")

		member.post(labPath+"/services/stop", "").requireOK().requireField("services.0.status", "stopped")
		agent.invokeAndWait("smoke-lab-oauth.whoami", `{}`).requireField("status", "failed").requireField("error.retryable", "true")
		member.post(labPath+"/services/start", "").requireOK().requireField("services.0.health.authorizations", "1").requireField("services.1.health.notes", "3")
		agent.invokeAndWait("smoke-lab-oauth.whoami", `{}`).requireField("status", "succeeded")

		agent.post(labPath+"/runs", `{}`).requireStatus(http.StatusCreated)
		c.admin.post(labPath+"/reset", "").requireOK().requireField("reset", "true")
		agent.invoke("smoke-lab.list_notes", `{}`).requireField("reason_code", "deny_disabled_connection")
		c.admin.get(c.toolsPath+"/profiles").requireField("profiles", "[]")
		c.admin.get(labPath+"/runs").requireField("runs", "[]")
		c.admin.get(labPath+"/services").requireField("services.0.status", "stopped")
	}
}

func TestSmokeLabRuns(t *testing.T) {
	c, labPath := newSmokeLab(t)
	agent := c.createAgent()
	firstRunID := c.admin.post(labPath+"/runs", `{}`).requireStatus(http.StatusCreated).requireField("run.trigger", "manual").requireString("run.id")
	id := agent.post(labPath+"/runs", `{"trigger": "ci", "summary": {"build": 9007199254740993}}`).requireStatus(http.StatusCreated).
		requireField("run.status", "running").requireString("run.id")
	runPath := labPath + "/runs/" + id
	c.createUser("viewer").post(labPath+"/runs", `{}`).requireStatus(http.StatusForbidden)
	c.createAgent().post(runPath+"/steps", `{"path": "P1", "status": "pass"}`).requireStatus(http.StatusForbidden)
	agent.post(runPath+"/steps", `{"path": "P1", "status": "fine"}`).requireStatus(http.StatusBadRequest)
	agent.post(runPath+"/steps", `{"path": "P1", "scenarioStep": "connect", "status": "pass", "durationMs": 12}`).requireStatus(http.StatusCreated)
	failed := c.admin.post(runPath+"/steps", `{"path": "P2", "status": "fail", "detail": "sent Bearer abcdefghijklmnopqrstuvwxyz012345"}`).
		requireStatus(http.StatusCreated).requireField("summary", `{"pass":1,"fail":1,"skipped":0}`)
	assert.NotContains(t, failed.requireString("step.detail"), "abcdefgh")

	agent.patch(runPath, `{"status": "passed"}`).requireError(http.StatusConflict, "smoke_run_has_failures")
	agent.patch(runPath, `{"status": "failed"}`).requireOK().requireField("run.summary.build", "9007199254740993").requireString("run.finishedAt")
	agent.post(runPath+"/steps", `{"path": "P3", "status": "pass"}`).requireError(http.StatusConflict, "smoke_run_finished")
	c.createUser("viewer").get(runPath).requireOK().requireField("steps.#.path", `["P1","P2"]`).requireField("run.agentId", agent.id)
	nextCursor := c.admin.get(labPath+"/runs?limit=1").requireField("runs.#.id", `["`+id+`"]`).requireString("nextCursor")
	c.admin.get(labPath+"/runs?cursor="+nextCursor).requireField("runs.#.id", `["`+firstRunID+`"]`)

	otherCompany := c.server.createCompany(t)
	otherCompany.admin.get(otherCompany.path + "/smoke-lab/runs/" + id).requireStatus(http.StatusNotFound)
	otherCompany.createAgent().get(runPath).requireStatus(http.StatusForbidden)
}

func TestSmokeLabProviderRejectsInvalidOAuthRequests(t *testing.T) {
	c, labPath := newSmokeLab(t)
	c.admin.post(labPath+"/services/start", "").requireOK()
	const ( // from RFC 7636, appendix B
		verifier  = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk"
		challenge = "&code_challenge=E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM&code_challenge_method=S256"
	)
	providerURL, clientParameters := c.server.URL+labPath+"/oauth", "client_id=any&redirect_uri="+c.server.URL+"/back"
	authorize := func(request string) apiResponse {
		return c.admin.postForm(providerURL+"/authorize?response_type=code&"+request, "")
	}
	requestToken := func(form string) apiResponse { return c.admin.postForm(providerURL+"/token", form) }
	newCode := func() string {
		location := authorize(clientParameters + challenge).requireStatus(http.StatusFound).Header.Get("Location")
		return "grant_type=authorization_code&" + regexp.MustCompile(`code=\w+`).FindString(location) + "&code_verifier="
	}
	getUserInfo := func(tokens apiResponse) apiResponse {
		return c.admin.withKey(tokens.requireString("access_token")).get(labPath + "/oauth/userinfo")
	}
	refreshTokens := func(tokens apiResponse) apiResponse {
		return requestToken("grant_type=refresh_token&client_id=any&refresh_token=" + tokens.requireString("refresh_token"))
	}

	registeredClientID := c.admin.post(labPath+"/oauth/register", `{"redirect_uris": [%q]}`, c.server.URL+"/only").requireStatus(http.StatusCreated).
		requireString("client_id")
	c.admin.post(labPath+"/oauth/register", `{"redirect_uris": ["https://example.com/"]}`).requireStatus(http.StatusBadRequest)
	for _, request := range []string{
		clientParameters, clientParameters + strings.Replace(challenge, "S256", "plain",
			1), clientParameters + challenge + "&scope=admin", strings.Replace(clientParameters, "any", registeredClientID, 1) + challenge,
		"client_id=any&redirect_uri=https://example.com/" + challenge, "client_id=any&redirect_uri=" + c.server.URL + "@example.com/" + challenge,
	} {
		assert.Empty(t, authorize(request).requireStatus(http.StatusBadRequest).Header.Get("Location"), request)
	}
	requestToken(newCode()+"wrong&"+clientParameters).requireField("error", "invalid_grant")
	requestToken(newCode()+verifier+"&"+clientParameters+"/other").requireField("error", "invalid_grant")
	requestToken("grant_type=client_credentials&client_id="+registeredClientID).requireField("error", "invalid_client")

	codeRequest := newCode() + verifier + "&" + clientParameters
	tokens := requestToken(codeRequest).requireOK()
	getUserInfo(tokens).requireOK().requireField("email", "tester@example.com")
	requestToken(codeRequest).requireField("error", "invalid_grant")
	getUserInfo(tokens).requireStatus(http.StatusUnauthorized)

	tokens = requestToken(newCode() + verifier + "&" + clientParameters).requireOK()
	rotated := refreshTokens(tokens).requireOK()
	refreshTokens(tokens).requireField("error", "invalid_grant")
	refreshTokens(rotated).requireField("error", "invalid_grant")

	tokens = requestToken(newCode() + verifier + "&" + clientParameters).requireOK()
	c.admin.postForm(providerURL+"/revoke", "token="+tokens.requireString("access_token")).requireOK()
	getUserInfo(tokens).requireStatus(http.StatusUnauthorized)
	getUserInfo(refreshTokens(tokens).requireOK()).requireOK()
}
