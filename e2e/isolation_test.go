package e2e

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// newStatefulUpstream serves the tool get_session, which returns the ID of the MCP session that it was called in.
func newStatefulUpstream(t *testing.T) (u *fakeUpstream, countSessions func() int) {
	server := mcp.NewServer(&mcp.Implementation{Name: "stateful", Version: "1"}, &mcp.ServerOptions{Capabilities: newStaticCapabilities()})
	addTool(server, "get_session", "Returns the session ID", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return newTextResult(call.Session.ID()), nil
	})
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)
	return newFakeUpstream(t, handler.ServeHTTP), func() int { return len(slices.Collect(server.Sessions())) }
}

func TestUpstreamSessionsAndProcessesAreIsolatedPerCaller(t *testing.T) {
	c := newCompany(t)
	u, countSessions := newStatefulUpstream(t)
	remoteID, stdio := c.connectMCP("remote", u), c.approveFaultyStdioServer("local").connect("", "")
	waitUntil(t, "the discovery session was deleted", func() bool { return countSessions() == 0 })
	waitUntil(t, "the discovery slot was removed", func() bool { return c.admin.get(c.toolsPath+"/runtime-slots").getField("runtimeSlots").Raw == "[]" })

	first, second, member, provider := c.createAgent(), c.createAgent(), c.createUser("operator"), newSigningProvider(t)
	otherKeyAgent, memberRunAgent := first, first
	otherKeyAgent.client = c.admin.withKey(c.admin.post("/api/agents/"+first.id+"/keys", `{}`).requireString("token"))
	memberRunAgent.client = c.openSession(first, `{"responsibleUserId": %q}`, member.id).runClient
	gatewayClient := c.createGateway(c.allowAllTools(), `, "agentId": %q`, first.id)
	otherGatewayClient := c.createGatewayToken(gatewayClient, "")
	c.trustIssuer(gatewayClient, provider)

	for _, connection := range []struct{ id, key, tool string }{{remoteID, "remote", "get_session"}, {stdio.connectionID, "local", "get_pid"}} {
		scope, path := connection.key+"."+connection.tool, "/api/tool-connections/"+connection.id
		callGateway := func(g mcpClient) string {
			return g.callTool(connection.key+"__"+connection.tool, `{}`).requireString("result.content.0.text")
		}
		callAsEveryCaller := func() map[string]string {
			return map[string]string{
				"agent": first.invokeForText(scope), "other agent": second.invokeForText(scope), "agent with responsible user": memberRunAgent.invokeForText(scope),
				"token": callGateway(gatewayClient), "other token": callGateway(otherGatewayClient), "sign-in": callGateway(provider.newSignedInClient(gatewayClient, member, "")),
				"test call": c.admin.post(path+"/test-calls", `{"agentId": %q, "toolName": %q, "parameters": {}}`, first.id, connection.tool).
					requireOK().requireString("result.data.content.0.text"),
			}
		}
		countDistinct := func(sessions map[string]string) int { return len(slices.Compact(slices.Sorted(maps.Values(sessions)))) }

		sessions := callAsEveryCaller()
		require.Equal(t, len(sessions), countDistinct(sessions), "%v", sessions)
		c.refreshCatalog(path)
		assert.Equal(t, sessions, callAsEveryCaller(), "a caller must retain its session, even with a new access token")
		assert.Equal(t, sessions["agent"], otherKeyAgent.invokeForText(scope))
		c.openSession(first, `{}`).callTool(scope, `{}`).requireOK().requireField("result.data.content.0.text", sessions["agent"])

		if connection.key == "local" {
			slots := c.listCallSlots().requireField("#", "7")
			findSlot := func(caller string) apiResponse {
				return slots.selectField("#(processId==" + sessions[caller] + ")")
			}
			findSlot("agent with responsible user").requireField("caller.type", "agent").requireField("caller.agentId", first.id).
				requireField("caller.userId", member.id)
			findSlot("token").requireField("caller.type", "gateway_token").requireField("caller.tokenId", gatewayClient.tokenID).requireField("callerTokenName", "test")
			findSlot("test call").requireField("caller.type", "test").requireField("sessionScope", "caller")
			restarted := c.admin.post(c.toolsPath+"/runtime-slots/"+findSlot("other agent").requireString("id")+"/restart", `{}`).requireOK().
				requireField("starts", "2")
			assert.Equal(t, restarted.requireString("processId"), second.invokeForText(scope))
			page := c.getPage("/runtimes")
			for _, label := range []string{"Test agent", "For <bdi>operator", "Gateway token", "Test call by"} {
				assert.Contains(t, page, label)
			}
		}

		config := strings.TrimSuffix(c.admin.get(path).getField("config").Raw, "}")
		assert.Contains(t, c.admin.patch(path, `{"config": %s, "sessionScope": "global"}}`, config).requireStatus(http.StatusBadRequest).String(), "sessionScope")
		c.admin.patch(path, `{"config": %s, "sessionScope": "shared"}}`, config).requireOK()
		sharedSessions := callAsEveryCaller()
		assert.Equal(t, 1, countDistinct(sharedSessions), "%v", sharedSessions)
		assert.NotContains(t, slices.Collect(maps.Values(sessions)), sharedSessions["agent"])
		if connection.key == "local" {
			waitForProcessExit(t, slices.Collect(maps.Values(sessions))...)
			c.admin.patch(path, `{"config": %s}}`, config).requireOK()
			waitForProcessExit(t, sharedSessions["agent"])
		}
	}
}

func TestSessionScopeInCLIConsoleAndManifest(t *testing.T) {
	c := newCompany(t)
	u, _ := newStatefulUpstream(t)
	id := c.newCLI().run(0, "connect", u.URL, "--name", "remote", "--set", "sessionScope=shared", "--json").parseJSON().requireString("connections.0.id")
	first, second := c.createAgent(), c.createAgent()
	isShared := func() bool {
		return first.invokeForText("remote.get_session") == second.invokeForText("remote.get_session")
	}
	assert.True(t, isShared())

	manifest := c.exportManifest()
	require.Contains(t, manifest, "sessionScope: shared")
	c.postManifest("apply", strings.Replace(manifest, "sessionScope: shared", "sessionScope: caller", 1), "").requireOK()
	assert.False(t, isShared())

	b := c.signInBrowser(c.createUser("owner"))
	b.navigate("/apps/" + id + "/settings")
	b.fillField("Sessions", "One that all callers share")
	b.clickButton("Save")
	b.waitForNotice("App saved")
	assert.True(t, isShared())
}

func TestStdioStartBackoffIsSharedAcrossCallers(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s").connect("", "")
	c.allowAllTools()
	const callerCount = 12
	agents := runConcurrently(callerCount, func(int) agent { return c.createAgent() })
	s.setFlag("fail_start")
	startsBefore := s.countEvents("start")
	invocationIDs := make([]string, callerCount)
	for i, agent := range agents {
		invocationIDs[i] = agent.invoke("s.get_pid", `{}`).requireAccepted("defer_runtime")
	}
	assert.Less(t, s.countEvents("start")-startsBefore, callerCount/2)

	s.clearFlag("fail_start")
	s.controlSlot("restart")
	pids := map[string]bool{}
	for i, agent := range agents {
		pids[agent.waitForResult(invocationIDs[i]).requireField("status", "succeeded").requireString("result.content.0.text")] = true
	}
	assert.Len(t, pids, callerCount)
	c.admin.get(c.toolsPath+"/runtime-health").requireField("status", "ok")
}

func TestUpstreamSessionsAndProcessesAreBounded(t *testing.T) {
	t.Parallel()
	server := startServerOnDisk(t, "--max-runtimes", "1", "--max-upstream-sessions", "2")
	c := server.createCompany(t)
	u, countSessions := newStatefulUpstream(t)
	c.connectMCP("remote", u)
	s := c.approveFaultyStdioServer("s").connect("", "")
	c.allowAllTools()
	busyAgent, waitingAgent := c.createAgent(), c.createAgent()
	for _, agent := range []agent{busyAgent, waitingAgent, c.createAgent()} {
		agent.invokeForText("remote.get_session")
	}
	waitUntil(t, "the oldest session was deleted", func() bool { return countSessions() == 2 })

	// A caller whose process is never idle must not starve another caller.
	busyPID := busyAgent.invokeForText("s.get_pid")
	ctx, stopLoad := context.WithCancel(t.Context())
	defer stopLoad()
	var load sync.WaitGroup
	load.Go(func() {
		for ctx.Err() == nil {
			busyAgent.invokeForText("s.get_pid")
		}
	})
	assert.NotEqual(t, busyPID, waitingAgent.invokeForText("s.get_pid"))
	assert.Empty(t, getProcessField("stat", busyPID))
	stopLoad()
	load.Wait()
	assert.LessOrEqual(t, s.countEvents("start"), 4, "expected starts: discovery, busyAgent, waitingAgent, and busyAgent again")

	require.NoError(t, server.Stop())
	waitUntil(t, "shutdown deleted the sessions", func() bool { return countSessions() == 0 })
}
