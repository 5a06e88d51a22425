package e2e

import (
	"encoding/csv"
	"fmt"
	"html"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	linkPattern       = regexp.MustCompile(`<a [^>]*href="(/[^"?#]*)`)
	formActionPattern = regexp.MustCompile(`<form [^>]*method="post" action="([^"]*)"`)
	nonPagePattern    = regexp.MustCompile(`^/(temporal/|openapi.json|audit(/calls)?.csv|configuration.yaml|account/sso)`)
)

// crawlPages follows every link from the home page as actor, requires status 200 for each page, and returns the HTML by path.
func crawlPages(actor client, companyID string) map[string]string {
	actor.t.Helper()
	pages := map[string]string{}
	for queue := []string{"/"}; len(queue) > 0; queue = queue[1:] {
		path := queue[0]
		if pages[path] != "" {
			continue
		}
		pages[path] = actor.get(path + "?company=" + companyID).requireOK().String()
		for _, link := range linkPattern.FindAllStringSubmatch(pages[path], -1) {
			if !nonPagePattern.MatchString(link[1]) {
				queue = append(queue, link[1])
			}
		}
	}
	return pages
}

// submitForm posts a form with the headers that the console's script sets. fields alternates names and values.
func (c client) submitForm(path string, fields ...string) apiResponse {
	c.t.Helper()
	form := url.Values{}
	for i := 0; i < len(fields); i += 2 {
		form.Add(fields[i], fields[i+1])
	}
	return c.withHeader("Content-Type", "application/x-www-form-urlencoded").withHeader("Toolgate-Script", "1").post(path, "%s", form.Encode())
}

func (r apiResponse) requireSubmitted() apiResponse {
	r.t.Helper()
	return r.requireStatus(http.StatusNoContent)
}

// seedConsoleFixtures creates one object of each kind, named htmlPayload, and returns the ID of a pending action request.
func (c *company) seedConsoleFixtures() (requestID string) {
	c.t.Helper()
	mcpServer, _, path := c.connectFakeMCPServer("notes", "create_note", "list_notes")
	c.admin.patch(path, `{"name": %q}`, htmlPayload).requireOK()
	profileID := c.allowAllTools()
	c.admin.patch("/api/tool-profiles/"+profileID, `{"name": %q, "entries": [{"selectorType": "tool_name", "toolName": %[1]q}]}`, htmlPayload).requireOK()
	c.createGateway(profileID, "")
	c.admin.createResource(c.path+"/secrets", `{"name": %q, "value": "x"}`, htmlPayload)
	c.admin.createResource(c.toolsPath+"/policies", `{"name": %q, "policyType": "require_approval", "selectors": {"toolName": "create_note"}}`, htmlPayload)
	caller := c.createAgent()
	c.admin.patch("/api/agents/"+caller.id, `{"name": %q}`, htmlPayload).requireOK()
	invocationID, approvedRequestID := caller.invoke("notes.create_note", fmt.Sprintf(`{"title": %q}`, htmlPayload)).requirePendingApproval()
	c.postDecision(c.admin, "approve", approvedRequestID).requireOK()
	caller.waitForResult(invocationID)
	c.admin.createResource(c.toolsPath+"/action-requests/"+approvedRequestID+"/trust-rule", `{"approvalThreshold": 1}`)
	mcpServer.setEchoTool("list_notes", htmlPayload)
	mcpServer.setEchoTool("get"+htmlPayload, htmlPayload)
	c.refreshCatalog(path)
	_, requestID = caller.invoke("notes.create_note", `{"title": "Pending"}`).requirePendingApproval()
	return requestID
}

func TestConsoleIsReadOnlyForViewer(t *testing.T) {
	c := newCompany(t)
	c.seedConsoleFixtures()
	viewer, otherCompanyOwner := c.createUser("viewer"), getSharedServer(t).createCompany(t).createUser("owner")
	accountActionPattern := regexp.MustCompile(`^/(account|sign-out|settings/companies)`)

	actions := map[string]bool{}
	for path, page := range crawlPages(c.admin, c.id) {
		assert.NotContains(t, page, "<img src=x", path)
		assert.Contains(t, []int{http.StatusForbidden, http.StatusNotFound}, otherCompanyOwner.get(path+"?company="+c.id).Status, path)
		for _, form := range formActionPattern.FindAllStringSubmatch(page, -1) {
			if !accountActionPattern.MatchString(form[1]) {
				actions[html.UnescapeString(form[1])] = true
			}
		}
	}
	require.Greater(t, len(actions), 35)
	before := c.queryAudit(c.admin, "userId="+viewer.id).getStrings("events.#.id")
	for action := range actions {
		assert.Equal(t, http.StatusForbidden, viewer.submitForm(action).Status, action)
	}
	assert.Equal(t, before, c.queryAudit(c.admin, "userId="+viewer.id).getStrings("events.#.id"))

	for path, page := range crawlPages(viewer.client, c.id) {
		for _, form := range regexp.MustCompile(`(?s)<form [^>]*method="post" action="([^"]*)".*?</form>`).FindAllStringSubmatch(page, -1) {
			if !accountActionPattern.MatchString(form[1]) {
				assert.NotRegexp(t, `<button(>| class| name| id)`, form[0], path)
			}
		}
	}
	viewer.get("/audit").requireStatus(http.StatusForbidden)
	viewer.get("/audit.csv").requireStatus(http.StatusForbidden)
}

func TestConsoleEnforcesAPIPermissionsForOperator(t *testing.T) {
	c := newCompany(t)
	requestID := c.seedConsoleFixtures()
	operator := c.createUser("operator")
	secretID := operator.createResource(c.path+"/secrets", `{"name": "Own", "value": "x"}`)
	assert.Equal(t, []string{secretID + "/rotate"}, regexp.MustCompile(`[\w-]+/rotate`).FindAllString(crawlPages(operator.client, c.id)["/secrets"], -1))
	policy := []string{"name", "Mine", "policyType", "allow"}
	operator.submitForm("/policies", policy...).requireStatus(http.StatusForbidden).requireField("error", "Missing permission: tools:admin")
	c.admin.submitForm("/members/"+operator.memberID+"/permissions?company="+c.id, "grants:rows", `{"permissionKey": "tools:admin"}`).requireSubmitted()
	operator.submitForm("/policies", "name", " ", "policyType", "allow").requireStatus(http.StatusBadRequest).requireField("details.0.path.0", "name")
	operator.submitForm("/policies", policy...).requireSubmitted()

	c.admin.submitForm("/settings?company="+c.id, "approvers", "admins").requireSubmitted()
	assert.NotContains(t, operator.get("/approvals/"+requestID).requireOK().String(), "/approve")
	operator.submitForm("/approvals/" + requestID + "/approve").requireStatus(http.StatusForbidden)
	c.createAgent().submitForm("/approvals/" + requestID + "/approve").requireStatus(http.StatusForbidden)
}

func TestConsoleSwitchesCompanyForLinkedObject(t *testing.T) {
	firstCompany := newCompany(t)
	secondCompany := getSharedServer(t).createCompany(t)
	requestID := secondCompany.seedConsoleFixtures()
	sharedUser := firstCompany.createUser("admin")
	sharedUser.get("/approvals/" + requestID).requireStatus(http.StatusNotFound)
	secondCompany.admin.submitForm("/members?company="+secondCompany.id, "userId", sharedUser.id, "membershipRole", "viewer").requireSubmitted()

	assert.Contains(t, sharedUser.get("/").requireOK().String(), "/?company="+secondCompany.id)
	linkedPage := sharedUser.get("/approvals/" + requestID).requireOK()
	switchedClient := sharedUser.withHeader("Cookie", strings.Split(linkedPage.Header.Get("Set-Cookie"), ";")[0])
	assert.Contains(t, switchedClient.get("/").String(), requestID)
	switchedClient.submitForm("/agents", "name", "Misplaced").requireStatus(http.StatusForbidden)
	switchedClient.submitForm("/agents?company="+firstCompany.id, "name", "From the older tab").requireSubmitted()
	firstCompany.admin.get(firstCompany.path+"/agents").requireField("0.name", "From the older tab")
}

func TestConsoleApprovesLongArgumentsOnlyOnDetailPage(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("write")
	_, requestID := caller.invoke("wiki.write", wiki.formatWrite(`"`+strings.Repeat("word ", 8000)+`the end"`)).requirePendingApproval()
	queue := c.admin.get("/?company=" + c.id).requireOK()
	assert.Contains(t, queue.Header.Get("Content-Security-Policy"), "default-src 'none'; script-src 'self';")
	assert.NotContains(t, queue.String(), "/approve")
	page := c.admin.get("/approvals/" + requestID).requireOK().String()
	assert.Contains(t, page, "the end")
	assert.Contains(t, page, "/approve")
}

func TestConsoleCSVExportIsCompleteAndEscapesFormulas(t *testing.T) {
	c := newCompany(t)
	c.admin.createResource(c.path+"/agents", `{"name": "=1+1;@SUM(A1)"}`)
	for i := range 105 {
		c.admin.createResource(c.path+"/secrets", `{"name": "secret %d", "value": "x"}`, i)
	}
	exportCSV := func(search string) [][]string {
		body := c.admin.get("/audit.csv?company=" + c.id + "&search=" + search).requireOK().String()
		rows, err := csv.NewReader(strings.NewReader(strings.TrimPrefix(body, "\ufeff"))).ReadAll()
		require.NoError(t, err)
		return rows
	}
	assert.Len(t, exportCSV("secret.created"), 106)
	agents := exportCSV("agent.created")
	require.Len(t, agents, 2)
	assert.Equal(t, []string{"agent", "'=1+1;'@SUM(A1)"}, []string{agents[0][6], agents[1][6]})
}

func TestConsolePersonalIdentityIsVisibleOnlyToOwner(t *testing.T) {
	c := newCompany(t)
	wiki := newFakeUpstream(t, nil)
	appPath := "/apps/" + c.connectHTTP("wiki", wiki, "")
	c.admin.submitForm(appPath+"/settings", "credentialPolicy", "per_user").requireSubmitted()
	c.admin.submitForm(appPath+"/access", "_tools", "usual").requireSubmitted()
	owner, otherUser, caller := c.createUser("operator"), c.createUser("operator"), c.createAgent()

	owner.submitForm(appPath+"/identities", "kind", "organization", "_secret/key", "refused").requireStatus(http.StatusForbidden)
	assert.Len(t, c.admin.get(c.path+"/secrets").getStrings("#.id"), 1, "a rejected identity must not store a secret")
	owner.submitForm(appPath+"/identities", "kind", "user", "providerTenant.name", "Own account", "_secret/key", "own-key").requireSubmitted()
	delegationForm := regexp.MustCompile(`action="(\S+/delegations)"`).FindStringSubmatch(owner.get(appPath + "/identities").String())
	require.NotNil(t, delegationForm)
	owner.submitForm(delegationForm[1], "agentId", caller.id).requireSubmitted()

	id, requestID := caller.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	assert.Contains(t, owner.get("/").String(), "Own account")
	assert.NotContains(t, otherUser.get("/news?queue=1&shown="+requestID).requireOK().String(), requestID)
	otherUser.get("/approvals/" + requestID).requireStatus(http.StatusNotFound)
	otherUser.get("/invocations/" + id).requireStatus(http.StatusNotFound)
	otherUser.post(c.toolsPath+"/policies/preview", `{}`).requireField("matchedCallCount", "0")
	owner.post(c.toolsPath+"/policies/preview", `{}`).requireField("calls.0.invocationId", id)
	owner.submitForm("/approvals/" + requestID + "/approve").requireOK()
	caller.waitForResult(id)
	assert.Equal(t, "own-key", wiki.listRequests()[0].Header.Get("X-API-Key"))
}

func TestConsoleSetsAccessPerTool(t *testing.T) {
	c := newCompany(t)
	_, id, path := c.connectFakeMCPServer("notes", "list_notes", "create_note", "delete_note")
	selectedAgent, unselectedAgent := c.createAgent(), c.createAgent()
	form := []string{"access.agentIds:list", selectedAgent.id, "_tools", "each"}
	for tool, choice := range map[string]string{"list_notes": "ask_first", "create_note": "allow", "delete_note": "off"} {
		form = append(form, "_tool/"+c.getCatalogEntry(path, tool).requireString("id"), choice)
	}
	c.admin.submitForm("/apps/"+id+"/access", form...).requireSubmitted()
	selectedAgent.invoke("notes.list_notes", `{}`).requirePendingApproval()
	selectedAgent.invoke("notes.create_note", `{}`).requireAccepted("allow")
	selectedAgent.invoke("notes.delete_note", `{}`).requireAccepted("deny")
	unselectedAgent.invoke("notes.create_note", `{}`).requireAccepted("deny")
	page := c.admin.get("/apps/" + id + "/access").String()
	assert.Regexp(t, `(?s)aria-label="create_note".*?"allow" selected.*?aria-label="delete_note".*?"off" selected.*?aria-label="list_notes".*?"ask_first" selected`, page)
}

func TestConsoleConnectsAppThroughOAuth(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()

	consent := c.admin.submitForm("/apps/connect?company="+c.id, "galleryKey", "mcp", "configValues[url]", oauthServer.ProtectedURL, "connectionMethodKey",
		"oauth").requireSubmitted()
	providerRedirect := c.admin.withKey("").withoutBaseURL().submitForm(consent.Header.Get("Location"), "email", "tester@example.com", "decision", "allow")
	callbackResponse := c.admin.withoutBaseURL().withHeader("Accept", "text/html").get(providerRedirect.Header.Get("Location")).requireStatus(http.StatusSeeOther)
	page := c.admin.get(strings.TrimPrefix(callbackResponse.Header.Get("Location"), c.server.URL) + "?company=" + c.id).requireStatus(http.StatusSeeOther).
		Header.Get("Location")
	assert.Contains(t, c.admin.get(page).requireOK().String(), "create_note")
	assert.Contains(t, c.admin.get(strings.TrimSuffix(page, "access")+"identities").requireOK().String(), "Sign in for everyone")
}
