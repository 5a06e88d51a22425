package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcphttp"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/policy"
)

// benchmarkSizes, benchmarkConfiguration and benchmarkLedger scale one parameter at a time, and compare each large size with a tenth of it.
// Each size uses a new server, so that memory use and background work do not carry over.

func benchmarkSizes(b *bench) {
	for _, size := range []struct {
		name           string
		bytes, clients int
	}{{"100 B", 100, 32}, {"100 KB", 100_000, 32}, {"500 KB", 500_000, 8}, {"5 MB", 5_000_000, 8}} {
		s := b.startServer()
		s.connectEcho("echo", "")
		gateway := s.createGateway(s.allowAllTools())
		b.addLoadRows(size.clients, s.newTarget("arguments and result of "+size.name, func(n int64) { gateway.callEcho("echo__echo", n, size.bytes) }))
		panicOnError(s.Stop())
	}
}

func benchmarkConfiguration(b *bench) {
	for _, size := range []struct{ connections, toolsPerConnection, policies int }{{1, 10, 10}, {10, 100, 100}, {100, 100, 1000}} {
		s := b.startServer()
		connectionIDs, agentID := s.connectApps(size.connections, size.toolsPerConnection), s.createAgent().id
		for i := range size.policies {
			s.addMixedPolicy(i, connectionIDs, agentID)
		}
		gateway := s.createGateway(s.allowAllTools())
		b.addLoadRows(32, s.newTarget(fmt.Sprintf("%d tools and %d policies", size.connections*size.toolsPerConnection, size.policies), func(n int64) {
			gateway.callEcho(fmt.Sprintf("app%d__echo", n%int64(size.connections)), n, 100)
		}))
		panicOnError(s.Stop())
	}
}

// benchmarkLedger measures calls on a large ledger. benchmarkSizes measures an empty one.
func benchmarkLedger(b *bench) {
	const eventsPerCall = 2
	for _, calls := range []int{*auditEventCount / 10, *auditEventCount} {
		s := b.startServer()
		ledger := s.insertHistory(eventsPerCall * calls)
		s.waitUntilIdle()
		stored := mustGet(db.QueryValue[int](context.Background(), ledger, `SELECT count(*) FROM invocations`))
		b.addLoadRows(32, s.newReferenceTarget(fmt.Sprintf("a ledger of %d calls", stored)))
		panicOnError(s.Stop())
	}
}

// waitUntilIdle waits for the background work that a bulk load causes: a checkpoint, and the next per-minute aggregation of call statistics.
func (s *server) waitUntilIdle() {
	mustGet(s.openLedger().Exec(context.Background(), `CHECKPOINT`))
	time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)))
	for cpuTime := time.Second; cpuTime > 200*time.Millisecond; {
		stopMonitor := monitorUsage([]int{s.GetPID()})
		time.Sleep(2 * time.Second)
		cpuTime, _ = stopMonitor()
	}
}

// benchmarkPolicyEngine configures a large company through the API, and times its decisions and its management lists.
func benchmarkPolicyEngine(b *bench) {
	const connectionCount, toolsPerConnection, policyCount, profileCount = 100, 100, 1000, 50
	s := b.startServer()
	s.allowAllTools()
	caller := s.createAgent()
	connections := s.connectApps(connectionCount, toolsPerConnection)
	for i := range profileCount {
		s.admin.createResource(s.toolsPath+"/profiles", `{"profileKey": "p%d", "name": "Team", "entries": [{"selectorType": "connection", "connectionId": %q}]}`,
			i, connections[i])
	}
	savedCount := 0
	b.addRows(measureRepeated("save a policy, up to the 1,000th", policyCount, func() {
		s.addMixedPolicy(savedCount, connections, caller.id)
		savedCount++
	}))
	b.addRows(s.measureDecisions(caller).withNote("target 20 µs; in this process, on the stored configuration"))

	dryRunRequest := fmt.Sprintf(`{"actor": {"actorType": "agent", "actorId": %q}, "request": {"toolName": "app7.echo", "arguments": {"message": "hello"}}}`,
		caller.id)
	b.addRows(measureRepeated("dry run, with a trace of 1,000 policies", 50, func() {
		requireField(s.admin.post(s.toolsPath+"/policy/test", dryRunRequest), "decision.decision", "allow")
	}))
	session := s.openSession(caller)
	b.addRows(measureRepeated("a session's list of 10,000 tools", 10, func() { requireField(session.get("/api/tool-gateway/tools"), "#", "10000") }))
	for _, list := range []struct{ name, path, key string }{
		{"applications", s.toolsPath + "/applications", "applications"},
		{"connections", s.toolsPath + "/connections", "connections"},
		{"policies", s.toolsPath + "/policies", "policies"},
		{"profiles", s.toolsPath + "/profiles", "profiles"},
		{"catalog entries", "/api/tool-connections/" + connections[0] + "/catalog", "catalog"},
	} {
		b.addRows(measureRepeated("a page of 50 "+list.name, 50, func() { requireField(s.admin.get(list.path+"?limit=50"), list.key+".#", "50") }))
	}
}

// connectApps connects the echo upstream as app0, app1 and so on, and returns the connections' IDs.
func (s *server) connectApps(count, toolsPerConnection int) []string {
	connectionIDs := make([]string, count)
	for i := range connectionIDs {
		connectionIDs[i] = s.connectEcho(fmt.Sprint("app", i), fmt.Sprint("?tools=", toolsPerConnection))
	}
	return connectionIDs
}

func (s *server) addMixedPolicy(n int, connectionIDs []string, agentID string) {
	s.admin.createResource(s.toolsPath+"/policies", `{"name": "Rule %d", %s}`, n, formatMixedPolicy(n, connectionIDs[n/10], agentID))
}

// formatMixedPolicy returns one of ten policies for a connection. None denies the benchmark's calls, because an early denial would shorten the evaluation.
func formatMixedPolicy(n int, connectionID, agentID string) string {
	switch n % 10 {
	case 0:
		return fmt.Sprintf(`"policyType": "rate_limit", "selectors": {"connectionId": %q}, "config": {"limit": 1000000, "windowSeconds": 60}`, connectionID)
	case 1:
		return fmt.Sprintf(`"policyType": "block", "conditions": {"arguments": {"fieldEquals": {"account": "frozen-%d"}}}`, n)
	case 2, 3:
		return fmt.Sprintf(`"policyType": "block", "selectors": {"connectionId": %q}, "conditions": {"arguments":
			{"fieldGreaterThan": {"amount": %d}, "fieldMatches": {"to.address": "@example\\.org$"}}}`, connectionID, n)
	case 4:
		return fmt.Sprintf(`"policyType": "require_approval", "selectors": {"connectionId": %q, "agentId": %q},
			"conditions": {"risk": {"isWrite": true}}, "config": {"onlyIfAllowed": true}`, connectionID, agentID)
	default:
		return fmt.Sprintf(`"policyType": "allow", "selectors": {"toolName": "app%d.echo_%d"}`, n/10, n%10)
	}
}

// measureDecisions compiles the company's configuration as the server does, and measures Decide for each tool.
func (s *server) measureDecisions(caller agent) row {
	ctx, ledger, companyID := context.Background(), s.openLedger(), ids.UUID(s.companyID)
	engine := policy.Compile(mustGet(rules.LoadRules(ctx, ledger, companyID)))
	loader := catalog.New(catalog.Config{Kinds: connectors.NewRegistry(mcphttp.NewKind(egress.NewClient(egress.Rules{Local: true}), limits.NewDefault()))}).Loader
	var tools []*policy.Tool
	for _, tool := range mustGet(loader.Load(ctx, ledger, companyID)).Tools {
		if !tool.Disabled {
			tools = append(tools, &tool.Tool)
		}
	}
	call := policy.Call{
		Caller:    policy.Caller{ActorType: policy.ActorAgent, AgentID: ids.UUID(caller.id)},
		Arguments: []byte(`{"account":"active-1","amount":250.5,"to":{"address":"payer@example.com"},"memo":"Invoice 42"}`),
	}
	n, now := 0, time.Now()
	return measureRepeated("decide among 1,000 policies and 10,000 tools", 100_000, func() {
		n += 7919 // a prime stride, so that consecutive calls use different connections
		call.Tool = tools[n%len(tools)]
		if decision := engine.Decide(call, now); decision.Effect == policy.Deny {
			panic(decision.Explanation)
		}
	})
}

// benchmarkListing times tools/list and search_tools over a catalog of 1,000 tools.
func benchmarkListing(b *bench) {
	const tools = 1000
	s := b.startServer()
	s.connectEcho("echo", fmt.Sprint("?tools=", tools))
	gateway := s.createGateway(s.allowAllTools())
	list := s.newTarget("tools/list of 1,000 tools", func(int64) {
		response := gateway.post("", `{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}`)
		if listedCount := strings.Count(response.Raw, `"inputSchema"`); listedCount != tools {
			panic(fmt.Errorf("%d tools were listed in %.500s", listedCount, response.Raw))
		}
	})
	b.addRows(measureLoad(1, list).withNote("target: under 10 ms"))

	id := s.admin.get(s.toolsPath + "/gateways").Get("gateways.0.id").String()
	s.admin.send("PATCH", "/api/tool-gateway/gateways/"+id, `{"companyId": %q, "onDemandToolsConfig": {"enabled": true}}`, s.companyID)
	b.addRows(measureLoad(1, s.newTarget("search_tools among 1,000 tools", func(int64) {
		response := gateway.callTool("search_tools", `{"query": "echo message 42"}`)
		requireField(response, "result.structuredContent.tools.0.name", "echo__echo_42")
	})))
}
