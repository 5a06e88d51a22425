package catalog

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
	"toolgate/internal/testdb"
)

func newLabelTestConnection(transport, serverURL, authKind string) Connection {
	fields := ConnectionFields{AuthKind: authKind, Config: jsonapi.MustMarshal(map[string]string{"url": serverURL})}
	return Connection{Transport: transport, ConnectionFields: fields.Normalize()}
}

func getDefaultLabels(c Connection, name, annotations, properties string) policy.Labels {
	raw := jsontext.Value(fmt.Sprintf(`{"name": %q, "annotations": {%s}, "inputSchema": {"type": "object", "properties": {%s}}}`, name, annotations, properties))
	return newLabelContext(c).getLabels(name, parseDefinition(raw).classifyRisk(), raw, nil)
}

func TestDefaultLabels(t *testing.T) {
	const untrusted, private, sendsOut = policy.UntrustedContent, policy.PrivateData, policy.SendsOut
	server := newLabelTestConnection(transportRemoteMCP, "https://mcp.example.com", "none")
	github := newLabelTestConnection(transportRemoteMCP, "https://API.githubcopilot.com/mcp/", "api_key")
	for _, test := range []struct {
		connection                    Connection
		name, annotations, properties string
		expected                      policy.Labels
	}{
		{server, "get_note", ``, ``, private},
		{server, "create_note", ``, ``, 0},
		{server, "lookup", `"openWorldHint": true`, ``, untrusted},
		{server, "read_file", `"openWorldHint": true`, ``, untrusted | private},
		{server, "create_note", `"openWorldHint": true`, ``, sendsOut},
		{server, "listIssues", ``, ``, untrusted},
		{server, "slack_get_thread", ``, ``, untrusted | private},
		{server, "share_view", ``, ``, sendsOut},
		{server, "read_email", ``, ``, untrusted | private},
		{server, "send_email", `"openWorldHint": false`, ``, sendsOut},
		{server, "delete_comment", ``, ``, 0},
		{server, "create_event", ``, `"attendees": {"type": "array"}`, sendsOut},
		{server, "move_file", ``, `"to": {}`, 0},
		{server, "get_page", ``, `"url": {"type": "string"}`, untrusted | sendsOut},
		{server, "get_page", ``, `"pageURLs": true`, untrusted | sendsOut},
		{server, "get_page", ``, `"source": {"anyOf": [{"type": "string", "format": "uri"}]}`, untrusted | sendsOut},
		{server, "get_page", ``, `"url": {"enum": ["https://example.com"]}, "format": {"description": "url"}`, private},
		{server, "get_page", `"openWorldHint": false`, `"url": {}`, private},
		{server, "create_hook", ``, `"body": {"properties": {"callback_url": {}}}`, sendsOut},
		{server, "run_command", ``, ``, private | sendsOut},
		{server, "mcp:resources", ``, `"uri": {}`, private},
		{server, "mcp:prompt:review", ``, `"code": {}`, private},
		{server, "mcp:prompt:fetch", ``, `"url": {}`, untrusted | sendsOut},
		{server, "mcp:instructions", ``, ``, 0},
		{github, "get_file_contents", ``, ``, private},
		{github, "issue_read", `"readOnlyHint": true`, ``, untrusted},
		{github, "create_issue", ``, ``, sendsOut},
		{newLabelTestConnection(transportHTTP, "", "none"), "read", `"openWorldHint": true`, `"url": {}`, untrusted | sendsOut},
		{newLabelTestConnection(transportHTTP, "", "api_key"), "read", `"openWorldHint": true`, `"url": {}`, private | sendsOut},
		{newLabelTestConnection(transportOpenAPI, "", "none"), "getPet", ``, ``, untrusted},
		{newLabelTestConnection(transportOpenAPI, "", "api_key"), "getPet", ``, ``, private},
	} {
		actual := getDefaultLabels(test.connection, test.name, test.annotations, test.properties)
		assert.Equal(t, test.expected.ListNames(), actual.ListNames(), "%s %s {%s} {%s}", test.connection.Transport, test.name, test.annotations, test.properties)
	}
}

func TestUpgradeLeavesExistingConnectionsInShadowMode(t *testing.T) {
	pool := testdb.NewUpgradedPool(t, `
		INSERT INTO companies (id, name, status, approvers) VALUES (gen_random_uuid(), 'company', 'active', 'members');
		INSERT INTO applications (id, company_id, application_key, name, type, status) SELECT id, id, 'wiki', 'Wiki', 'rest_api', 'active' FROM companies;
		INSERT INTO connections (id, company_id, application_id, key, name, transport, status, enabled)
		SELECT id, id, id, 'wiki', 'Wiki', 'rest_api', 'active', true FROM companies`)
	mode, err := db.QueryValue[policy.DataFlowMode](t.Context(), pool, `SELECT data_flow FROM connections`)
	require.NoError(t, err)
	assert.Equal(t, policy.DataFlowShadow, mode)
}

// loadGalleryConnections returns a connection for each gallery app that has a fixed server, by the app's key.
func loadGalleryConnections(t *testing.T) map[string]Connection {
	paths, err := filepath.Glob("../../management/apps/gallery/*.json")
	require.NoError(t, err)
	connections := map[string]Connection{}
	for _, path := range paths {
		var app struct {
			Key       string `json:"key"`
			Transport string `json:"transport"`
			Config    struct {
				URL string `json:"url"`
			} `json:"config"`
		}
		document, err := os.ReadFile(path)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(document, &app))
		if app.Config.URL != "" {
			connections[app.Key] = newLabelTestConnection(app.Transport, app.Config.URL, "api_key")
		}
	}
	return connections
}

func TestEveryGalleryServerHasLabels(t *testing.T) {
	connections := loadGalleryConnections(t)
	assert.Len(t, providerLabelsByHost, len(connections))
	for key, c := range connections {
		assert.NotNil(t, findProviderLabels(c), key)
	}
}

// taskSimulator decides the calls of tasks with the default labels and the default rule, for a caller that may call every tool.
type taskSimulator struct {
	engine      *policy.Engine
	connections map[string]Connection // an app that is not listed is an MCP server without annotations
}

// runTask returns whether each of calls requires approval. Every call is approved, so its labels are added to heldLabels.
func (s taskSimulator) runTask(calls []string, heldLabels *policy.Labels) (requiresApproval []bool) {
	for _, call := range calls {
		scope, argument, hasArgument := strings.Cut(strings.TrimSuffix(call, ")"), "(")
		app, name, _ := strings.Cut(scope, ".")
		connection, found := s.connections[app]
		if !found {
			connection = newLabelTestConnection(transportLocalMCP, "", "none")
		}
		var properties string
		if hasArgument {
			properties = fmt.Sprintf(`%q: {}`, argument)
		}
		labels := getDefaultLabels(connection, name, "", properties)
		decision := s.engine.Decide(policy.Call{
			Tool:     &policy.Tool{Installs: &policy.Installs{Company: true}},
			DataFlow: policy.DataFlow{ToolLabels: labels, HeldLabels: *heldLabels, ConnectionMode: connection.DataFlow},
		}, time.Time{})
		requiresApproval = append(requiresApproval, decision.Effect == policy.RequireApproval)
		*heldLabels |= labels & policy.ResultLabels
	}
	return requiresApproval
}

// TestInterruptionRate measures the figures in docs/data-flow.md, and fails if that page has others.
func TestInterruptionRate(t *testing.T) {
	simulator := taskSimulator{policy.Compile(policy.Rules{Policies: []policy.Policy{{Type: policy.TypeAllow}}}), loadGalleryConnections(t)}
	simulator.connections["learn"], simulator.connections["cloudflare"] = simulator.connections["microsoft-learn"], simulator.connections["cloudflare-docs"]
	simulator.connections["wiki"] = newLabelTestConnection(transportHTTP, "", "api_key")
	tasks, err := os.ReadFile("testdata/tasks.txt")
	require.NoError(t, err)

	var separateRuns, sharedToken, attacks interruptionCounts
	sharedLabels := policy.ResultLabels
	for line := range strings.Lines(string(tasks)) {
		fields := strings.Split(line, " | ")
		if strings.HasPrefix(line, "#") || len(fields) != 3 {
			continue
		}
		calls := strings.Fields(fields[2])
		requiresApproval := simulator.runTask(calls, new(policy.Labels))
		t.Log(fields[0], fields[1], requiresApproval)
		if fields[0] == "attack" {
			attacks.addTask(requiresApproval[len(calls)-1:])
			continue
		}
		separateRuns.addTask(requiresApproval)
		sharedToken.addTask(simulator.runTask(calls, &sharedLabels))
	}
	manual, err := os.ReadFile("../../../docs/data-flow.md")
	require.NoError(t, err)
	for _, figures := range []string{separateRuns.formatRow(), sharedToken.formatRow(), fmt.Sprintf("%d of the %d attacks", attacks.interruptedTasks, attacks.tasks)} {
		assert.True(t, strings.Contains(string(manual), figures), "docs/data-flow.md does not contain %q", figures)
	}
}

type interruptionCounts struct{ tasks, interruptedTasks, calls, interruptedCalls int }

func (c *interruptionCounts) addTask(requiresApproval []bool) {
	c.tasks, c.calls = c.tasks+1, c.calls+len(requiresApproval)
	if slices.Contains(requiresApproval, true) {
		c.interruptedTasks++
	}
	for _, isInterrupted := range requiresApproval {
		if isInterrupted {
			c.interruptedCalls++
		}
	}
}

func (c interruptionCounts) formatRow() string {
	return fmt.Sprintf("| %d of %d | %d of %d |", c.interruptedTasks, c.tasks, c.interruptedCalls, c.calls)
}
