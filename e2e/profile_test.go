package e2e

import (
	"fmt"
	"net/http"
	"testing"
	"uuid"

	"github.com/stretchr/testify/assert"
)

// createProfile creates a profile with key that includes tools by name, and returns its ID.
func (c *company) createProfile(key string, tools ...string) string {
	c.t.Helper()
	id := c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": %q, "name": %[1]q}`, key)
	for _, tool := range tools {
		c.admin.createResource("/api/tool-profiles/"+id+"/entries", `{"selectorType": "tool_name", "toolName": %q}`, tool)
	}
	return id
}

func (c *company) bindProfile(profileID, targetType, targetID string) {
	c.t.Helper()
	c.admin.createResource(c.toolsPath+"/profiles/"+profileID+"/bind", `{"targetType": %q, "targetId": %q}`, targetType, targetID)
}

func TestMostSpecificBindingTakesPrecedence(t *testing.T) {
	c := newCompany(t)
	targetTypes := []string{"company", "project", "agent", "routine", "issue"}
	c.connectFakeMCPServer("box", append(targetTypes, "extra")...)
	agent := c.createAgent()
	targets := map[string]string{"company": c.id, "project": uuid.New().String(), "agent": agent.id, "routine": uuid.New().String(), "issue": uuid.New().String()}
	session := c.openSession(agent, `{"projectId": %q, "routineId": %q, "issueId": %q}`, targets["project"], targets["routine"], targets["issue"])
	assert.Empty(t, session.listToolNames())

	var mostSpecificID string
	for _, kind := range targetTypes {
		mostSpecificID = c.createProfile(kind, kind)
		session.callTool("box__"+kind, `{}`).requireError(http.StatusForbidden, "deny_default") // an unbound profile has no effect
		c.bindProfile(mostSpecificID, kind, targets[kind])
		assert.Equal(t, []string{"box__" + kind}, session.listToolNames())
		session.callTool("box__"+kind, `{}`).requireOK()
	}
	session.callTool("box__company", `{}`).requireError(http.StatusForbidden, "deny_default")
	assert.Equal(t, []string{"box__company"}, c.openSession(c.createAgent(), `{}`).listToolNames())

	effective := c.admin.get(c.toolsPath+"/profiles/effective/agents/"+agent.id).requireOK().requireField("agentId", agent.id)
	for path, expected := range map[string]string{
		"profiles.#.profileKey": "agent", "entries.#.toolName": "agent", "bindings.#.targetType": "agent", "allowedTools.#.name": "agent", "allowedToolNames": "agent",
	} {
		assert.Equal(t, []string{expected}, effective.getStrings(path), path)
	}
	assert.Contains(t, effective.getStrings("installedConnections.#.name"), "box")

	siblingProfileID := c.createProfile("beside", "extra")
	c.bindProfile(siblingProfileID, "issue", targets["issue"])
	assert.Equal(t, []string{"box__extra", "box__issue"}, session.listToolNames())
	unbindBody := fmt.Sprintf(`{"targetType": "issue", "targetId": %q}`, targets["issue"])
	for _, count := range []string{"1", "0"} {
		c.admin.post(c.toolsPath+"/profiles/"+siblingProfileID+"/unbind", unbindBody).requireOK().requireField("unbound", count)
	}
	c.admin.patch("/api/tool-profiles/"+mostSpecificID, `{"status": "disabled"}`).requireOK()
	assert.Empty(t, session.listToolNames(), "a disabled profile must not fall back to a less specific binding")
	c.admin.delete("/api/tool-profiles/" + mostSpecificID).requireOK()
	assert.Equal(t, []string{"box__routine"}, session.listToolNames())
}

func TestProfileLifecycle(t *testing.T) {
	c := newCompany(t)
	_, connectionID, path := c.connectFakeMCPServer("box", "get_a", "send_b", "delete_c")
	c.connectFakeMCPServer("far", "get_d")
	agent := c.createAgent()
	session := c.openSession(agent, `{}`)
	created := c.admin.post(c.toolsPath+"/profiles", `{"profileKey": "team", "name": "Team", "entries": [{"selectorType": "connection", "connectionId": %q}]}`,
		connectionID).requireStatus(http.StatusCreated).requireField("defaultAction", "deny").requireField("entries.0.effect", "include").
		requireField("summary.allowedToolCount", "3")
	id, entryPath := created.requireString("id"), "/api/tool-profile-entries/"+created.requireString("entries.0.id")
	profilePath := "/api/tool-profiles/" + id
	c.bindProfile(id, "company", c.id)

	tool := c.getCatalogEntry(path, "send_b")
	for selector, expected := range map[string][]string{
		`"application", "applicationId": "` + tool.requireString("applicationId") + `"`: {"box__delete_c", "box__get_a", "box__send_b"},
		`"catalog_entry", "catalogEntryId": "` + tool.requireString("id") + `"`:         {"box__send_b"},
		`"tool_name", "toolName": "far.get_d"`:                                          {"far__get_d"},
		`"risk_level", "riskLevel": "read"`:                                             {"box__get_a", "far__get_d"},
	} {
		c.admin.patch(entryPath, `{"selectorType": %s}`, selector).requireOK()
		assert.Equal(t, expected, session.listToolNames(), selector)
	}
	c.admin.delete(entryPath).requireOK()
	c.admin.patch(profilePath, `{"defaultAction": "allow", "entries": [
		{"selectorType": "risk_level", "riskLevel": "destructive", "effect": "exclude"}, {"selectorType": "tool_name", "toolName": "delete_c"},
		{"selectorType": "tool_name", "toolName": "send_b", "effect": "exclude", "conditions": {"arguments": {"fieldGreaterThan": {"n": 5}}}}]}`).
		requireOK().requireField("summary.accessMode", "all_except").requireField("summary.appliesToAgentCount", "1").requireField("summary.isCompanyDefault", "true")
	assert.Equal(t, []string{"box__get_a", "box__send_b", "far__get_d"}, session.listToolNames())
	session.callTool("box__send_b", `{"n": 5}`).requireOK()
	session.callTool("box__send_b", `{"n": 6}`).requireError(http.StatusForbidden, "deny_default")

	otherCompany := c.server.createCompany(t)
	_, otherConnectionID, _ := otherCompany.connectFakeMCPServer("box", "get_a")
	for body, status := range map[string]int{
		`{"selectorType": "connection"}`:                                                                            http.StatusBadRequest,
		`{"selectorType": "tool_name", "toolName": "delete_*", "effect": "exclude"}`:                                http.StatusBadRequest,
		`{"selectorType": "tool_name", "toolName": "a", "connectionId": "` + connectionID + `"}`:                    http.StatusBadRequest,
		`{"selectorType": "connection", "connectionId": "` + otherConnectionID + `"}`:                               http.StatusUnprocessableEntity,
		`{"selectorType": "tool_name", "toolName": "a", "conditions": {"args": {"fieldMatches": {"x": "(a+)+$"}}}}`: http.StatusUnprocessableEntity,
	} {
		c.admin.post(profilePath+"/entries", body).requireStatus(status)
	}
	c.admin.post(c.toolsPath+"/profiles", `{"profileKey": "team", "name": "Again"}`).requireStatus(http.StatusConflict)
	for kind, target := range map[string]string{"agent": otherCompany.createAgent().id, "company": otherCompany.id, "gateway": uuid.New().String()} {
		c.admin.post(c.toolsPath+"/profiles/"+id+"/bind", `{"targetType": %q, "targetId": %q}`, kind, target).requireStatus(http.StatusUnprocessableEntity)
	}

	copyID := c.admin.post(profilePath+"/duplicate", `{"name": "Spare"}`).requireStatus(http.StatusCreated).
		requireField("profileKey", "team-copy").requireField("entries.#", "3").requireField("bindings.#", "0").requireString("id")
	boundCopyID := c.admin.post(profilePath+"/duplicate", `{"name": "Twin", "includeAssignments": true}`).requireStatus(http.StatusCreated).
		requireField("bindings.#", "1").requireString("id")
	c.admin.delete("/api/tool-profiles/" + boundCopyID).requireStatus(http.StatusUnprocessableEntity)
	c.admin.delete("/api/tool-profiles/" + boundCopyID + "?force=true").requireOK()
	c.admin.send(http.MethodDelete, profilePath, `{"reassignToProfileId": %q}`, copyID).requireOK().requireField("reassignedBindingCount", "1")
	c.admin.get(profilePath).requireStatus(http.StatusNotFound)
	assert.Len(t, session.listToolNames(), 3)
}

func TestNewToolsRequireReview(t *testing.T) {
	c := newCompany(t)
	mcpServer, connectionID, path := c.connectFakeMCPServer("box", "get_old", "get_gone")
	entryProfileID := c.admin.createResource(c.toolsPath+"/profiles",
		`{"profileKey": "p", "name": "P", "entries": [{"selectorType": "connection", "connectionId": %q}]}`, connectionID)
	defaultProfileID, agent := c.allowAllTools(), c.createAgent()
	c.bindProfile(entryProfileID, "agent", agent.id)
	session, otherSession := c.openSession(agent, `{}`), c.openSession(c.createAgent(), `{}`)

	mcpServer.sdk.RemoveTools("get_gone")
	mcpServer.setEchoTool("get_new", "")
	mcpServer.setEchoTool("send_new", "")
	c.admin.get(path+"/catalog").requireOK().requireField("catalog.#", "2") // a GET does not refresh the catalog
	c.refreshCatalog(path).requireField("discoveredCount", "3").requireField("heldCount", "2")
	c.getCatalogEntry(path, "get_gone").requireField("status", "removed")
	c.admin.get(c.toolsPath+"/profiles").requireOK().requireField("profiles.#", "2").requireField("profiles.0.newToolsPendingCount", "2").
		requireField("profiles.0.entries.#", "1")
	for _, s := range []agentSession{session, otherSession} {
		assert.Equal(t, []string{"box__get_old"}, s.listToolNames())
		s.callTool("box__get_new", `{}`).requireError(http.StatusForbidden, "deny_default")
	}
	session.callTool("box__get_gone", `{}`).requireError(http.StatusForbidden, "deny_missing_tool")

	allowPolicyID := c.createPolicy("allow", `"selectors": {"connectionId": %q}`, connectionID)
	agent.invoke("box.send_new", `{}`).requireField("reason_code", "requires_review_new_tool").requirePendingApproval()
	c.admin.delete(c.toolsPath + "/policies/" + allowPolicyID).requireOK()

	newToolsPath := "/api/tool-profiles/" + entryProfileID + "/new-tools"
	pending := c.admin.get(newToolsPath).requireOK().requireField("pendingCount", "2")
	allowDecision := fmt.Sprintf(`{"catalogEntryId": %q, "decision": "allow"}`, pending.requireString(`tools.#(name=="get_new").catalogEntryId`))
	blockDecision := fmt.Sprintf(`{"catalogEntryId": %q, "decision": "keep_blocked"}`, pending.requireString(`tools.#(name=="send_new").catalogEntryId`))
	c.admin.post(newToolsPath+"/review", `{"decisions": [%s]}`, allowDecision).requireStatus(http.StatusBadRequest)
	c.admin.post(newToolsPath+"/review", `{"decisions": [%s, %s]}`, allowDecision, blockDecision).requireOK().requireField("allowedCount", "1").
		requireField("keptBlockedCount", "1")
	c.admin.get(newToolsPath).requireOK().requireField("pendingCount", "0").requireString("reviewedAt")
	assert.Equal(t, []string{"box__get_new", "box__get_old"}, session.listToolNames())
	session.callTool("box__get_new", `{}`).requireOK()

	assert.Equal(t, []string{"box__get_old"}, otherSession.listToolNames(), "each profile must be reviewed separately")
	c.admin.get("/api/tool-profiles/"+defaultProfileID+"/new-tools").requireOK().requireField("pendingCount", "2")
	assert.Equal(t, []string{"get_new {}"}, mcpServer.listCalls())
}
