package apps

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

const testProject = "/home/dev/project"

// newRuleEvaluator returns a function that returns "allow", or the name of the default rule that decides a call.
func newRuleEvaluator(t *testing.T) func(tool string, arguments connectors.ClientArguments) string {
	agentID, names := ids.New(), map[ids.UUID]string{}
	stored := policy.Rules{Grants: []policy.Grant{{PrincipalType: policy.ActorAgent, PrincipalID: agentID}}}
	for index, rule := range listCodingAgentRules() {
		p := policy.Policy{ID: ids.New(), Name: rule.Name, Type: rule.PolicyType, Position: index, Selectors: rule.Selectors, Conditions: rule.Conditions, Config: rule.Config}
		require.NoError(t, p.Validate(), rule.Name)
		stored.Policies, names[p.ID] = append(stored.Policies, p), strings.TrimPrefix(rule.Name, "Coding agents: ")
	}
	engine := policy.Compile(stored)
	return func(tool string, arguments connectors.ClientArguments) string {
		arguments.Project, arguments.Directory = testProject, testProject
		decision := engine.Decide(policy.Call{
			Tool:   &policy.Tool{Name: tool, Scope: connectors.ClientConnectionKey + "." + tool, Installs: &policy.Installs{Company: true}},
			Caller: policy.Caller{ActorType: policy.ActorAgent, AgentID: agentID}, Arguments: jsonapi.MustMarshal(arguments),
		}, time.Now())
		switch {
		case decision.Effect == policy.Allow:
			return "allow"
		case strings.HasPrefix(decision.Explanation, "The expression"):
			return decision.Explanation
		}
		return names[decision.MatchedPolicyIDs[0]]
	}
}

// In testdata/shell_commands.txt, "## RULE" names the expected result of the commands that follow it, and ⏎ is a newline within a command.
func TestDefaultRulesDecideShellCommands(t *testing.T) {
	evaluate := newRuleEvaluator(t)
	table, err := os.ReadFile("testdata/shell_commands.txt")
	require.NoError(t, err)
	var expected string
	for line := range strings.Lines(string(table)) {
		line = strings.TrimSpace(line)
		if name, isHeading := strings.CutPrefix(line, "## "); isHeading {
			expected = name
		} else if command := strings.ReplaceAll(line, "⏎", "\n"); command != "" {
			assert.Equal(t, expected, evaluate(connectors.ClientShell, connectors.ClientArguments{Command: &command}), line)
		}
	}
}

func TestDefaultRulesDecideFileAndMCPTools(t *testing.T) {
	evaluate := newRuleEvaluator(t)
	for _, c := range []struct{ tool, path, expected string }{
		{"read_file", "/usr/include/stdio.h", "allow"},
		{"read_file", testProject + "/admin.key.go", "allow"},
		{"read_file", "/home/dev/.ssh/id_ed25519", "credentials"},
		{"read_file", "/home/dev/.aws", "credentials"},
		{"read_file", "/srv/data/admin.key", "admin key"},
		{"write_file", testProject + "/src/main.go", "allow"},
		{"write_file", testProject + "/.gitignore", "allow"},
		{"write_file", testProject + "/.github/workflows/ci.yml", "allow"},
		{"write_file", "/home/dev/.claude/plans/plan.md", "allow"},
		{"write_file", testProject + "-old/main.go", "edit outside the project"},
		{"write_file", "/home/dev/.bashrc", "edit outside the project"},
		{"write_file", testProject + `/a\b`, "edit outside the project"},
		{"write_file", testProject + "/.git/hooks/pre-commit", "edit outside the project"},
		{"write_file", testProject + "/.claude/settings.local.json", "edit outside the project"},
		{"write_file", testProject + "/.mcp.json", "edit outside the project"},
	} {
		assert.Equal(t, c.expected, evaluate(c.tool, connectors.ClientArguments{Paths: []string{testProject + "/README.md", c.path}}), "%s %s", c.tool, c.path)
	}
	for name, expected := range map[string]string{"get_issue": "allow", "listTables": "allow", "send_email": "other MCP server", "get_and_delete": "other MCP server", "listen": "other MCP server"} {
		assert.Equal(t, expected, evaluate(connectors.ClientMCP, connectors.ClientArguments{Tool: name}), name)
	}
	assert.Equal(t, "unknown tool", evaluate(connectors.ClientOther, connectors.ClientArguments{}))
	assert.Equal(t, "allow", evaluate(connectors.ClientWebFetch, connectors.ClientArguments{}))
}
