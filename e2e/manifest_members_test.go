package e2e

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/jsonapi"
)

func newEmail() string { return strings.ToLower(rand.Text()) + "@example.com" }

func (c *company) getMemberField(email, field string) string {
	c.t.Helper()
	return c.admin.get(c.path + "/members").requireOK().getField(`members.#(email=="` + email + `").` + field).String()
}

func (c *company) applyManifestAs(actor client, file string) apiResponse {
	c.t.Helper()
	return actor.post(c.toolsPath+"/configuration/apply", `{"yaml": %s}`, jsonapi.MustMarshal(file))
}

func TestManifestManagesMembers(t *testing.T) {
	c := newCompany(t)
	auditor, developer := newEmail(), newEmail()
	file := fmt.Sprintf(`company: {approvers: admins}
members:
  - {email: %s, name: Auditor, membershipRole: viewer, grants: [{permissionKey: "tools:view_audit"}]}
  - email: %s
    grants: [{permissionKey: "tools:use", scope: {connection: wiki}}]
groups:
  - {name: Developers, memberUsers: [%[2]s]}
connections:
  - {key: wiki, transport: rest_api, config: {allow: [%q]}}
`, auditor, developer, newFakeUpstream(t, nil).URL)
	c.requireValidManifest(file)
	applied := c.postManifest("apply", file, "")
	assert.Subset(t, listChanges(applied), []string{"create member " + auditor, "create member " + developer, "create group Developers", "update company Test company"})
	assert.Contains(t, applied.String(), "members reinvite")
	c.admin.get(c.path).requireField("approvers", "admins")
	assert.Equal(t, c.admin.get(c.toolsPath+"/connections").requireString(`connections.#(key=="wiki").id`), c.getMemberField(developer, "grants.0.scope.connectionId"))

	exported := c.exportManifest()
	c.requireValidManifest(exported)
	c.requireNoChanges(func() {
		for _, variant := range []string{file, exported} {
			assert.Empty(t, listChanges(c.postManifest("apply", variant, `, "prune": true`)))
		}
		// Omitted fields retain the stored name and role.
		assert.Empty(t, listChanges(c.postManifest("apply", strings.Replace(file, "name: Auditor, membershipRole: viewer, ", "", 1), "")))
		assert.NotContains(t, strings.Join(listChanges(c.postManifest("plan", "version: 1", `, "prune": true`)), "\n"), "member")
		c.postManifest("apply", "members: [{email: not-an-address}]", "").requireStatus(http.StatusUnprocessableEntity)
		c.postManifest("apply", "company: {approvers: nobody}", "").requireStatus(http.StatusUnprocessableEntity)
	})
	target := c.server.createCompany(t)
	target.postManifest("apply", exported, "").requireOK()
	assert.Equal(t, exported, target.exportManifest())

	assert.Equal(t, []string{"delete member " + auditor}, listChanges(c.postManifest("apply", "members: [{email: "+auditor+", status: archived}]", "")))
	c.postManifest("apply", exported, "").requireOK()
	assert.Equal(t, "archived", c.getMemberField(auditor, "status"), "a file without a status must not restore a removed member")
}

func TestManifestRetainsLastAdmin(t *testing.T) {
	c := newCompany(t)
	founderID := c.admin.get(c.path + "/members").requireString("members.0.id")
	owner, successor := c.createUser("owner"), c.createUser("operator")
	c.admin.delete(c.path + "/members/" + founderID).requireOK()
	getEmail := func(u user) string { return u.get("/api/me").requireString("email") }
	demotion := "members:\n  - {email: " + getEmail(owner) + ", membershipRole: viewer}\n"
	promotion := "  - {email: " + getEmail(successor) + ", membershipRole: owner}\n"
	assert.Contains(t, c.applyManifestAs(owner.client, demotion).requireStatus(http.StatusUnprocessableEntity).requireString("error"), "line 2: A company needs at least one")
	c.setPermissions(successor.memberID, `{"permissionKey": "tools:admin"}`)
	c.applyManifestAs(successor.client, "members:\n"+promotion).requireStatus(http.StatusForbidden)
	assert.Len(t, listChanges(c.applyManifestAs(owner.client, demotion+promotion)), 2)
}

func TestManifestManagesStdioTemplates(t *testing.T) {
	c := newCompany(t)
	file := fmt.Sprintf(`stdioTemplates:
  - {templateId: local, name: Local server, command: %q, args: [%q, %q], sandbox: {network: false}}
  - {templateId: unconfined, command: docker, sandbox: off}
connections:
  - {key: local, transport: local_stdio, config: {templateId: local}}
`, testBinaryPath, stdioServerArg, t.TempDir())
	c.requireValidManifest(file)
	admin, cli := c.createUser("admin"), c.newCLI()
	c.requireNoChanges(func() {
		cli.withStdin(file).run(0, "plan", "-f", "-").requireOutput("create stdio template local", "# Network: off", "# Sandbox off")
		assert.Contains(t, c.applyManifestAs(admin.client, file).requireStatus(http.StatusForbidden).requireString("error"), "line 2: Instance admin")
	})
	assert.Contains(t, listChanges(c.postManifest("apply", file, "")), "discover connection local")
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "keyed", "name": "Keyed", "command": "server", "args": ["--api-key", "hunter2hunter2"]}`)
	exported := cli.run(0, "export").requireOutput("templateId: unconfined", "name: Local server", `omits the stdio template "keyed"`).requireNoOutput("hunter2").stdout.String()
	c.requireValidManifest(exported)
	c.requireNoChanges(func() {
		assert.Empty(t, listChanges(c.applyManifestAs(admin.client, exported)))
		assert.Empty(t, listChanges(c.postManifest("apply", file, `, "prune": true`)))
		assert.NotContains(t, strings.Join(listChanges(c.postManifest("plan", "version: 1", `, "prune": true`)), "\n"), "template")
	})

	cli.run(0, "templates", "show", "local").requireOutput("Network", stdioServerArg)
	cli.run(0, "templates", "withdraw", "unconfined")
	require.Empty(t, listChanges(c.postManifest("apply", file, "")), "a file without a status must not approve a withdrawn command")
	cli.run(1, "templates", "delete", "local").requireOutput("is used by")
	assert.Subset(t, listChanges(c.postManifest("apply", "stdioTemplates: []", `, "prune": true`)), []string{"delete stdio template local", "delete stdio template unconfined"})
	cli.run(0, "templates", "list").requireOutput("keyed").requireNoOutput("local")
}
