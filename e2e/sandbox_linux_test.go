package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// assertInstanceIsProtected grants a probe server the parents of the data directories and of the binary, and checks what it cannot access.
// It returns the ID of a profile that allows every tool.
func assertInstanceIsProtected(t *testing.T, c *company, services *server) (profileID string) {
	t.Helper()
	c.approveProbeServer("probe", []string{filepath.Dir(c.server.DataDir), filepath.Dir(services.DataDir), filepath.Dir(binaryPath), "/proc"}, "").
		requireStatus(http.StatusCreated)
	c.connectTemplate("probe")
	profileID = c.allowAllTools()
	agent, endpoints := c.createAgent(), services.readServices(t)
	database, err := pgconn.ParseConfig(endpoints.DatabaseURL)
	require.NoError(t, err)
	assert.Regexp(t, `^\d+ bytes`, agent.runProbe("probe", "read", c.server.LogPath))
	for _, probe := range [][2]string{
		{"read", filepath.Join(c.server.DataDir, "admin.key")},
		{"read", filepath.Join(services.DataDir, "services.env")},
		{"read", endpoints.Temporal.KeyFile},
		{"read", fmt.Sprintf("/proc/%d/environ", c.server.GetPID())},
		{"write", filepath.Join(c.server.DataDir, "new")},
		{"write", filepath.Join(filepath.Dir(binaryPath), "new")},
		{"postgres", fmt.Sprintf("host=%s user=%s dbname=%s", database.Host, database.User, database.Database)},
	} {
		assert.Regexp(t, `(?s)^error: .*permission denied`, agent.runProbe("probe", probe[0], probe[1]), probe)
	}
	return profileID
}

func TestSandboxProtectsDataDirectoryFromParentGrant(t *testing.T) {
	c := newCompany(t)
	profileID := assertInstanceIsProtected(t, c, c.server)

	parent := filepath.Dir(c.server.DataDir)
	siblingDir, err := os.MkdirTemp(parent, "sibling")
	require.NoError(t, err)
	c.admin.post(c.toolsPath+"/stdio-templates", `{"templateId": "files", "name": "Files", "command": "node", "args": [%q, %q]}`,
		getNpmServerScript(t, "filesystem"), parent).requireStatus(http.StatusCreated).requireField("grants.writable.0", parent).
		requireField("grants.hidden.0", c.server.DataDir)
	c.connectTemplate("files")
	g := c.createGateway(profileID, "")
	notePath := filepath.Join(siblingDir, "note.txt")
	g.callTool("files__write_file", fmt.Sprintf(`{"path": %q, "content": "written"}`, notePath))
	g.callTool("files__read_text_file", fmt.Sprintf(`{"path": %q}`, notePath)).requireToolText("written")
	for _, name := range []string{"admin.key", "master.key"} {
		denied := g.callTool("files__read_text_file", fmt.Sprintf(`{"path": %q}`, filepath.Join(c.server.DataDir, name))).requireField("result.isError", "true")
		assert.Contains(t, denied.String(), "EACCES")
	}
}

// startNodeAtLandlockABI starts a server and gives it the admin key that the cluster's first server created.
func startNodeAtLandlockABI(t *testing.T, cluster *cluster, abi string, adminKey *string) *server {
	t.Helper()
	cluster.env = append(cluster.env, "TOOLGATE_MAX_LANDLOCK_ABI="+abi)
	s := cluster.startNode(t, "serve")
	if *adminKey == "" {
		*adminKey = s.readDataFile(t, "admin.key")
	}
	require.NoError(t, os.WriteFile(filepath.Join(s.DataDir, "admin.key"), []byte(*adminKey), 0o600))
	return s
}

func TestSandboxAtOlderLandlockVersions(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, newServices(t.TempDir()))
	var adminKey string
	for _, abi := range []string{"1", "2", "4", "0"} {
		s := startNodeAtLandlockABI(t, cluster, abi, &adminKey)
		c := s.createCompany(t)
		if abi == "0" {
			c.approveProbeServer("probe", nil, "").requireStatus(http.StatusCreated)
			failure := c.connectApp(`{"galleryKey": "stdio", "configValues": {"templateId": "probe"}}`).requireStatus(http.StatusBadGateway)
			assert.Regexp(t, `does not provide Landlock.*Linux 5\.13.*"sandbox": "off"`, failure.requireString("error"))
			c.approveProbeServer("probe", nil, `, "sandbox": "off", "replace": true`).requireStatus(http.StatusCreated)
			c.connectTemplate("probe")
			continue
		}
		profileID := assertInstanceIsProtected(t, c, cluster.services)
		c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "everything", "name": "Everything", "command": "node", "args": [%q, "stdio"]}`,
			getNpmServerScript(t, "everything"))
		c.connectTemplate("everything")
		c.createGateway(profileID, "").callTool("everything__echo", `{"message": "hello"}`).requireToolText("Echo: hello")
		require.NoError(t, s.Stop()) // so that it does not run the next version's calls
	}
}

func TestSandboxGrantsAndNetwork(t *testing.T) {
	c := newCompany(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	docsDir, outputDir, ungrantedFile := createResolvedTempDir(t), createResolvedTempDir(t), writeTempFile(t, "other", "x")
	require.NoError(t, os.WriteFile(filepath.Join(docsDir, "readme"), []byte("x"), 0o600))
	for _, invalid := range []string{`"sandbox": "on"`, `"sandbox": {"netwrok": false}`, `"sandbox": {"writable": ["data"]}`, `"cwd": "data"`} {
		assert.Regexp(t, "sandbox|cwd", c.approveProbeServer("invalid", nil, ","+invalid).requireStatus(http.StatusBadRequest).requireString("details.0.path.0"))
	}
	c.approveProbeServer("default", nil, "").requireStatus(http.StatusCreated).requireField("grants.network", "true").requireField("grants.writable", "[]")
	c.approveProbeServer("custom", []string{docsDir},
		fmt.Sprintf(`, "cwd": %q, "sandbox": {"readOnly": [%[1]q], "writable": [%q], "network": false}`, docsDir, outputDir)).requireStatus(http.StatusCreated).
		requireField("grants.writable", fmt.Sprintf("[%q]", outputDir)).requireField("grants.network", "false")
	c.connectTemplate("default")
	c.connectTemplate("custom")
	c.allowAllTools()
	agent := c.createAgent()

	assert.Equal(t, "ok", agent.runProbe("default", "tcp", listener.Addr().String()))
	assert.Contains(t, agent.runProbe("default", "read", ungrantedFile), "permission denied")
	assert.Equal(t, "1 bytes", agent.runProbe("custom", "read", "readme"))
	assert.Equal(t, "ok", agent.runProbe("custom", "write", filepath.Join(outputDir, "new")))
	assert.Contains(t, agent.runProbe("custom", "write", "readme"), "permission denied")
	assert.Contains(t, agent.runProbe("custom", "tcp", listener.Addr().String()), "permission denied")
}

func TestHomeDirectoryIsPrivateAndPersistentPerCaller(t *testing.T) {
	c := newCompany(t)
	c.approveProbeServer("probe", []string{filepath.Dir(c.server.DataDir)}, "").requireStatus(http.StatusCreated)
	connectionID := c.connectTemplate("probe")
	c.allowAllTools()
	first, second := c.createAgent(), c.createAgent()
	home, tempDir := first.runProbe("probe", "expand", "$HOME"), first.runProbe("probe", "expand", "$TMPDIR")
	assert.Equal(t, "ok", first.runProbe("probe", "write", "$HOME/state"))
	assert.Equal(t, "ok", first.runProbe("probe", "write", "$TMPDIR/state"))

	// A new caller gets a copy of the packages that discovery installed, and no other caller's files.
	packageDir := filepath.Join(filepath.Dir(home), "discovery/.npm/_npx")
	require.NoError(t, errors.Join(os.MkdirAll(packageDir, 0o700), os.WriteFile(filepath.Join(packageDir, "package"), []byte("x"), 0o600)))
	assert.Equal(t, "1 bytes", second.runProbe("probe", "read", "$HOME/.npm/_npx/package"))
	assert.Contains(t, second.runProbe("probe", "read", "$HOME/state"), "no such file")
	assert.Contains(t, second.runProbe("probe", "read", home+"/state"), "permission denied")
	assert.Contains(t, second.runProbe("probe", "read", tempDir+"/state"), "permission denied")

	for _, slotID := range c.listCallSlots().getStrings("#.id") {
		c.admin.post(c.toolsPath+"/runtime-slots/"+slotID+"/stop", `{}`).requireOK()
	}
	assert.NoDirExists(t, tempDir)
	assert.Equal(t, "1 bytes", first.runProbe("probe", "read", "$HOME/state"))

	c.admin.delete("/api/tool-connections/" + connectionID).requireOK()
	waitUntil(t, "the home directories were deleted", func() bool { _, err := os.Stat(filepath.Dir(home)); return os.IsNotExist(err) })
}
