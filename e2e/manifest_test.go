package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding/unicode"

	"toolgate/internal/platform/jsonapi"
)

const notesManifest = `version: 1
x-ask: &ask
  policyType: require_approval
  config: {onlyIfAllowed: true}
agents:
  - name: support
connections:
  - key: notes
    transport: remote_http
    config: {url: %s/mcp}
    credentialRefs:
      - {name: token, secret: notes-token, placement: header, key: Authorization, prefix: "Bearer "}
    tools:
      whoami: {riskLevel: high}
profiles:
  - key: editors
    entries:
      - connection: notes
      - {catalogEntry: notes.delete_note, effect: exclude}
    bindings:
      - {targetType: agent, target: support}
gateways:
  - name: Editor
    profile: editors
policies:
  - name: Old notes stay
    policyType: block
    selectors: {catalogEntry: notes.update_note, gateways: [Editor]}
    conditions: {arguments: {fieldLessThan: {id: 9007199254740993}}}
  - <<: *ask
    name: Writes ask
    conditions: {risk: {isWrite: true}}
tests:
  - {tool: notes.get_note, agent: support, expect: allow}
  - {tool: notes.whoami, agent: support, expect: require_approval}
  - {tool: notes.delete_note, gateway: Editor, expect: deny}
  - {tool: notes.update_note, gateway: Editor, arguments: {id: 9007199254740992, body: x}, expect: deny, policy: Old notes stay}
  - {tool: notes.update_note, gateway: Editor, arguments: {id: 9007199254740993, body: x}, expect: require_approval}
`

// setUpNotesManifest stores the secret that notesManifest references, and returns the formatted manifest.
func (c *company) setUpNotesManifest() (file string, u *fakeUpstream) {
	u, _ = newNotesUpstream(c.t)
	c.newCLI().withStdin(u.key).run(0, "secrets", "set", "notes-token")
	return fmt.Sprintf(notesManifest, u.URL), u
}

func (c *company) postManifest(operation, file, extraFields string) apiResponse {
	c.t.Helper()
	return c.admin.post(c.toolsPath+"/configuration/"+operation, `{"yaml": %s %s}`, jsonapi.MustMarshal(file), extraFields)
}

func (c *company) exportManifest() string {
	c.t.Helper()
	return c.admin.get(c.toolsPath + "/configuration").requireOK().requireString("yaml")
}

// getChangeCounters returns config_version and the number of audit events by users, excluding tool previews.
// System events are excluded, because scheduled health checks can add them at any time.
func (c *company) getChangeCounters() (version, eventCount int) {
	c.t.Helper()
	require.NoError(c.t, c.server.openLedger(c.t).QueryRow(c.t.Context(), `
		SELECT config_version, (SELECT count(*) FROM audit_events WHERE company_id = $1 AND actor_type = 'user' AND action <> 'tool_connection.surveyed')
		FROM companies WHERE id = $1`, c.id).Scan(&version, &eventCount))
	return version, eventCount
}

// requireNoChanges requires that operation changes neither the counters of getChangeCounters nor the exported manifest.
func (c *company) requireNoChanges(operation func()) {
	c.t.Helper()
	version, eventCount := c.getChangeCounters()
	before := c.exportManifest()
	operation()
	versionAfter, eventsAfter := c.getChangeCounters()
	require.Equal(c.t, []int{version, eventCount}, []int{versionAfter, eventsAfter})
	require.Equal(c.t, before, c.exportManifest())
}

func listChanges(r apiResponse) (changes []string) {
	for _, change := range r.requireOK().getField("changes").Array() {
		changes = append(changes, fmt.Sprint(change.Get("action"), " ", change.Get("kind"), " ", change.Get("name")))
	}
	return changes
}

func (c *company) requireValidManifest(file string) {
	c.t.Helper()
	require.NoError(c.t, c.validateManifest(file))
}

func (c *company) validateManifest(file string) error {
	schemaDocument, err := jsonschema.UnmarshalJSON(strings.NewReader(c.admin.withKey("").get("/toolgate.schema.json").requireOK().String()))
	require.NoError(c.t, err)
	compiler := jsonschema.NewCompiler()
	require.NoError(c.t, compiler.AddResource("schema.json", schemaDocument))
	var value any
	require.NoError(c.t, yaml.Unmarshal([]byte(file), &value))
	return compiler.MustCompile("schema.json").Validate(value)
}

func TestManifestApplyIsAtomicAndIdempotent(t *testing.T) {
	c := newCompany(t)
	text, u := c.setUpNotesManifest()
	file, cli := writeTempFile(t, "toolgate.yaml", text), c.newCLI()
	c.requireNoChanges(func() {
		cli.run(8, "plan", "-f", file, "--exit-code").requireOutput("create policy Writes ask", "+ delete_note (destructive)", "5 tests passed").
			requireNoOutput(u.key)
	})
	cli.run(0, "audit").requireOutput("tool_connection.surveyed")
	version, _ := c.getChangeCounters()
	cli.run(0, "apply", "-f", file, "--if-version", fmt.Sprint(version)).requireOutput(fmt.Sprint("Applied as version ", version+1))
	applied, _ := c.getChangeCounters()
	require.Equal(t, version+1, applied)
	cli.run(0, "audit").requireOutput("tool_policy.created", "Old notes stay", "tool_mcp_gateway.created", "configuration.applied")
	cli.run(0, "call", "notes.get_note", "id:=1", "--agent", "support").requireOutput("Release checklist")

	exportedManifest := cli.run(0, "export").requireOutput("9007199254740993", "secret: notes-token").requireNoOutput(u.key).stdout.String()
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	c.requireNoChanges(func() {
		for _, variant := range []string{text, exportedManifest, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"), utf16} {
			cli.withStdin(variant).run(0, "apply", "-f", "-", "--prune").requireOutput("No changes")
		}
		cli.run(1, "apply", "-f", file, "--if-version", fmt.Sprint(version)).requireOutput("plan again")
	})
	c.requireValidManifest(text)
	c.requireValidManifest(exportedManifest)
	for _, mutation := range [][2]string{{"policyType: block", "policyType: blok"}, {"profile: editors", "profil: editors"}, {"riskLevel: high", "risk: high"}} {
		require.Error(t, c.validateManifest(strings.Replace(text, mutation[0], mutation[1], 1)), mutation[1])
	}

	edited := strings.NewReplacer("name: Writes ask", "name: Writes ask\n    priority: 200", "profile: editors", "profile: editors\n    approvalWaitSeconds: 5").
		Replace(text)
	result := c.postManifest("apply", edited, "")
	require.Equal(t, []string{"update gateway Editor", "update policy Writes ask"}, listChanges(result))
	require.Contains(t, result.getStrings("changes.1.diff"), "+ priority: 200")
	require.Equal(t, []string{"update gateway Editor", "update policy Writes ask"}, listChanges(c.postManifest("apply", text, "")))
	require.Equal(t, exportedManifest, c.exportManifest())
}

func TestInvalidManifestIsRejectedWithLineNumber(t *testing.T) {
	c := newCompany(t)
	text, _ := c.setUpNotesManifest()
	c.requireNoChanges(func() {
		for _, mutation := range []struct{ original, replacement, expectedError string }{
			{"gateways:\n", "gateway:\n", "22: gateway is not a known key"},
			{"secret: notes-token", "secret: hunter2hunter2", "12: there is no secret by this name"},
			{"placement: header", "placement: cookie", "12: credentialRefs.0.placement must be one of"},
			{"transport: remote_http", "transport: ftp", "9: transport must be one of"},
			{"/mcp}", "/mcp, password: hunter2hunter2}", "10: config.password looks like a secret"},
			{"notes.delete_note, effect", "notes.delete_nose, effect", `19: there is no tool "notes.delete_nose"`},
			{"effect: exclude", "effect: omit", "19: entries.1.effect must be one of"},
			{"target: support", "target: sales", `21: there is no agent "sales"`},
			{"    profile: editors\n", "", "23: profile is required"},
			{"fieldLessThan", "fieldBelow", "29: conditions.arguments.fieldBelow is not one of"},
			{"id: 9007199254740993}}}", "id: 0755}}}", "29: 0755 could be read in more than one way"},
			{"onlyIfAllowed: true", "onlyIfAllowed: yes", "4: config.onlyIfAllowed must be true or false"},
			{"name: Writes ask", "name: Old notes stay", `30: the policy "Old notes stay" is already defined on line 26`},
			{"    policyType: block\n", "\tpolicyType: block\n", "27: "},
			{"expect: allow", "expect: yes", "34: expect must be one of"},
		} {
			rejection := c.postManifest("apply", strings.Replace(text, mutation.original, mutation.replacement, 1), "").requireStatus(http.StatusUnprocessableEntity)
			require.Contains(t, rejection.requireString("error"), "line "+mutation.expectedError)
			require.NotContains(t, rejection.String(), "hunter2")
		}
		file := writeTempFile(t, "toolgate.yaml", strings.NewReplacer("isWrite: true", "isWrite: false", "tool: notes.delete_note", "tool: notes.delete_nose").Replace(text))
		for _, operation := range []string{"plan", "apply"} {
			c.newCLI().run(9, operation, "-f", file).requireOutput(file+":34: notes.get_note: expected allow, got require_approval",
				":36: notes.delete_nose: no connection", "nothing was applied")
		}
		c.newCLI().withStdin("policies: 3").run(9, "plan", "-f", "-").requireOutput("-:1: policies must be a list")
	})
}

func TestManifestEnforcesServicePermissions(t *testing.T) {
	c := newCompany(t)
	text, u := c.setUpNotesManifest()
	toolsAdmin := c.createUser("operator")
	c.setPermissions(toolsAdmin.memberID, `{"permissionKey": "tools:admin"}`)
	c.newCLI().withEnv("TOOLGATE_KEY="+toolsAdmin.Key).withStdin(text).run(4, "plan", "-f", "-").requireOutput("-:8: Only a secret's creator or an admin")
	require.Empty(t, u.listRequests())
}

func TestManifestDeletesOnlyWithPrune(t *testing.T) {
	c := newCompany(t)
	text, _ := c.setUpNotesManifest()
	c.postManifest("apply", text, "").requireOK()
	before := c.exportManifest()
	c.requireNoChanges(func() {
		c.newCLI().withEnv("TOOLGATE_PRUNE=true").withStdin("version: 1").run(0, "apply", "-f", "-").requireOutput("No changes")
		c.postManifest("apply", "gateways:\n  - {name: Editor, profile: editors}", `, "prune": true`).requireStatus(http.StatusUnprocessableEntity).
			requireField("error", `line 2: this needs the profile "editors", which is not in the file and so would be pruned`)
	})
	require.Subset(t, listChanges(c.postManifest("apply", "version: 1", `, "prune": true`)),
		[]string{"delete connection notes", "delete profile editors", "delete gateway Editor", "delete policy Old notes stay", "delete policy Writes ask"})
	require.NotContains(t, c.exportManifest(), "notes")
	c.postManifest("apply", text, "").requireOK()
	require.Equal(t, before, c.exportManifest())
	c.newCLI().run(0, "call", "notes.get_note", "id:=1", "--agent", "support")
}

func TestManifestPreservesInactiveAgentStatus(t *testing.T) {
	c := newCompany(t)
	caller := c.createAgent()
	file := c.exportManifest()
	for _, status := range []string{"paused", "terminated"} {
		c.admin.patch("/api/agents/"+caller.id, `{"status": %q}`, status).requireOK()
		require.Empty(t, listChanges(c.postManifest("apply", file, "")), status)
	}
	caller.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
	c.postManifest("apply", "agents: [{name: Test agent, status: active}]", "").requireOK()
	c.admin.get("/api/agents/"+caller.id).requireField("status", "active")
	caller.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
}

func TestManifestOrdersEqualPriorityPoliciesByPosition(t *testing.T) {
	c := newCompany(t)
	const allow, block = "  - {name: Allow, policyType: allow}\n", "  - {name: Block, policyType: block}\n"
	c.postManifest("apply", "policies:\n"+allow+block, "").requireOK().requireField("warnings.0.line", "3")
	require.Equal(t, []string{"reorder policy priority 100"}, listChanges(c.postManifest("apply", "policies:\n"+block+allow, "")))
	c.admin.get(c.toolsPath+"/policies").requireOK().requireField("policies.#.name", `["Block","Allow"]`)

	applied := runConcurrently(4, func(int) bool {
		return c.postManifest("apply", "policies:\n"+allow+block, "").requireOK().getField("applied").Bool()
	})
	require.ElementsMatch(t, []bool{true, false, false, false}, applied)
}

// dryRunAllCallers returns the reason code of a dry run of each tool as each agent and gateway.
func (c *company) dryRunAllCallers(tools ...string) map[string]string {
	c.t.Helper()
	callers, reasonCodes := map[string]string{}, map[string]string{}
	for _, a := range c.admin.get(c.path + "/agents").requireOK().getField("@this").Array() {
		callers[a.Get("name").String()] = fmt.Sprintf(`"actor": {"actorType": "agent", "actorId": %q}`, a.Get("id"))
	}
	for _, g := range c.admin.get(c.toolsPath + "/gateways").requireOK().getField("gateways").Array() {
		callers[g.Get("name").String()] = fmt.Sprintf(`"actor": {"actorType": "system", "actorId": "test"}, "runContext": {"gatewayId": %q}`, g.Get("id"))
	}
	for name, caller := range callers {
		for _, tool := range tools {
			reasonCodes[name+" "+tool] = c.admin.post(c.toolsPath+"/policy/test", `{%s, "request": {"toolName": %q}}`, caller, tool).requireOK().
				requireString("decision.reasonCode")
		}
	}
	return reasonCodes
}

func TestManifestExportReproducesDecisionsInEmptyCompany(t *testing.T) {
	source := newCompany(t)
	mcpUpstream, server := newMCPUpstream(t, "get_a", "get_changed", "get_gone", "get_risky", "get_blocked", "send")
	var isDown atomic.Bool
	u := newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if isDown.Load() {
			dropConnection(w, r)
		}
		mcpUpstream.Config.Handler.ServeHTTP(w, r)
	})
	connected := source.newCLI().run(0, "connect", u.URL+"/mcp", "--name", "Mail box", "--json").parseJSON()
	getEntryID := func(name string) string {
		return connected.requireString(`connections.0.tools.#(name=="` + name + `").id`)
	}
	supportAgentID, pausedAgentID := source.admin.createResource(source.path+"/agents", `{"name": "support"}`),
		source.admin.createResource(source.path+"/agents", `{"name": "paused", "status": "paused"}`)
	source.admin.createResource(source.path+"/agents", `{"name": "sales"}`)
	source.admin.patch("/api/tool-catalog-entries/"+getEntryID("get_risky"), `{"riskLevel": "critical"}`).requireOK()
	source.createPolicy("block", `"selectors": {"catalogEntryIds": [%q, %q]}, "conditions": {"actor": {"agentIds": [%q, %q]}}`, getEntryID("get_blocked"),
		getEntryID("get_gone"), supportAgentID, pausedAgentID)
	source.createPolicy("allow", `"selectors": {"toolName": "get_blocked"}`)
	addTool(server, "get_changed", "Now also mails it.", echoArguments)
	addTool(server, "get_new", "", echoArguments)
	server.RemoveTools("get_gone")
	source.admin.post("/api/tool-connections/"+connected.requireString("connections.0.id")+"/catalog/refresh", `{}`).requireOK()

	archivedID := source.createConnection("wiki", `"transport": "rest_api", "config": {"allow": [%q]}`, u.URL+"/old/")
	wikiID := source.createConnection("wiki", `"transport": "rest_api", "config": {"allow": [%q]}, "applicationId": %q`,
		u.URL+"/api/", source.admin.get("/api/tool-connections/"+archivedID).requireString("applicationId"))
	removedID := source.createConnection("retired", `"transport": "rest_api", "config": {"allow": [%q]}`, u.URL)
	source.createPolicy("allow", `"selectors": {"connectionIds": [%q, %q]}`, wikiID, removedID)
	source.admin.delete("/api/tool-connections/" + archivedID).requireOK()
	source.admin.delete("/api/tool-connections/" + removedID).requireOK()
	source.admin.put("/api/tool-connections/"+wikiID+"/installs", `{"installs": [{"targetType": "agent", "targetId": %q}]}`, supportAgentID).requireOK()

	tools := strings.Fields(`mail-box.get_a mail-box.get_changed mail-box.get_gone mail-box.get_new mail-box.get_risky mail-box.get_blocked mail-box.send wiki-2.read retired.read`)
	expected, file := source.dryRunAllCallers(tools...), source.exportManifest()
	require.Subset(t, expected, map[string]string{
		"support mail-box.get_a": "allow_profile", "support mail-box.get_changed": "requires_review_changed_tool", "toolgate mail-box.get_new": "deny_default",
		"sales mail-box.get_risky": "requires_approval_policy", "support mail-box.get_blocked": "deny_policy_block", "sales mail-box.get_blocked": "allow_policy",
		"support wiki-2.read": "allow_policy", "sales wiki-2.read": "deny_not_installed",
	})
	require.NotRegexp(t, `[0-9a-f]{8}-[0-9a-f]{4}-`, file)
	source.requireValidManifest(file)
	source.requireNoChanges(func() { require.Empty(t, listChanges(source.postManifest("apply", file, `, "prune": true`))) })

	for _, isUnreachable := range []bool{false, true} {
		target := source.server.createCompany(t)
		isDown.Store(isUnreachable)
		first := target.postManifest("apply", file, "").requireOK()
		target.requireNoChanges(func() { require.Empty(t, listChanges(target.postManifest("apply", file, ""))) })
		if isUnreachable {
			require.Contains(t, first.requireString("warnings.0.message"), "the tools of mail-box are not known yet")
			isDown.Store(false)
			target.postManifest("apply", file, "").requireOK().requireField("warnings.#", "0") // discovers the tools, unless a scheduled refresh already has
		}
		target.refreshCatalog("/api/tool-connections/" + target.admin.get(target.toolsPath+"/connections").requireString(`connections.#(key=="mail-box").id`)) // simulates a scheduled refresh, which can run at any time
		require.Equal(t, expected, target.dryRunAllCallers(tools...))
		require.Equal(t, file, target.exportManifest())
	}
}

func TestManifestDiscoversStdioToolsAfterApply(t *testing.T) {
	c := newCompany(t)
	c.approveFaultyStdioServer("local")
	const file = "connections:\n  - {key: local, transport: local_stdio, config: {templateId: local}}"
	require.Contains(t, c.postManifest("plan", file, "").requireOK().requireString("warnings.0.message"), "only once it is saved")
	applied := c.postManifest("apply", file, "")
	require.Equal(t, []string{"create connection local", "discover connection local"}, listChanges(applied))
	require.Empty(t, listChanges(c.postManifest("apply", file, `, "ifVersion": `+applied.requireString("configVersion"))))
}

func TestManifestReferencesOAuthAndHeaderSecretsByName(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	clientID, secret := oauthServer.Provider.AddClient()
	c.newCLI().withStdin(secret).run(0, "secrets", "set", "client")
	file := fmt.Sprintf(`connections:
  - {key: notes, transport: remote_http, authKind: oauth, config: {url: %q, oauth: {grantType: client_credentials, clientId: %q, clientSecret: client}}}
profiles:
  - {key: all, defaultAction: allow}
gateways:
  - {name: Editor, profile: all, headerPolicy: {staticHeaders: [{name: X-Tenant, valueSecret: client}]}}
`, oauthServer.ProtectedURL, clientID)
	require.Contains(t, listChanges(c.postManifest("apply", file, "")), "discover connection notes")
	exportedManifest := c.exportManifest()
	require.Contains(t, exportedManifest, "clientSecret: client\n")
	require.Contains(t, exportedManifest, "valueSecret: client\n")
	c.requireValidManifest(exportedManifest)
	c.requireNoChanges(func() {
		require.Empty(t, listChanges(c.postManifest("apply", file, "")))
		require.Empty(t, listChanges(c.postManifest("apply", exportedManifest, "")))
	})
}

func TestManifestAppliesProfileAboveRequestEntryLimit(t *testing.T) {
	c := newCompany(t)
	for _, size := range []int{260, 270} {
		file := "profiles:\n  - key: large\n    entries:\n"
		for i := range size {
			file += fmt.Sprintf("      - toolName: tool_%d\n", i)
		}
		c.postManifest("apply", file, "").requireOK()
		c.admin.get(c.toolsPath+"/profiles").requireOK().requireField("profiles.0.entries.#", fmt.Sprint(size))
		require.Contains(t, c.exportManifest(), file)
	}
}
