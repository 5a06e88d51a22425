package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/tidwall/gjson"
	temporal "go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
)

// benchmarkCalls compares an allowed call on each entry point with the baseline workflow.
func benchmarkCalls(b *bench) {
	s := b.startServer()
	mcpTarget, caller := s.newReferenceTarget("MCP call"), s.createAgent()
	session := s.openSession(caller)
	targets := []loadTarget{
		s.newBaselineTarget(),
		mcpTarget,
		s.newTarget("session call", func(n int64) {
			requireField(session.post("/api/tool-gateway/tools/call", `{"tool": "echo__echo", "parameters": %s}`, formatArguments(n, 100)), "status", "completed")
		}),
		s.newTarget("hook call, and a poll for its result", func(n int64) { caller.callEcho("echo.echo", n) }),
	}
	warmUp(mcpTarget, 32, *warmUpDuration)
	for _, clientCount := range []int{32, 1} {
		b.addComparison("the baseline workflow's rate", compareTargets(clientCount, targets...))
	}
}

// openSession returns a client with a new session token for a.
func (s *server) openSession(a agent) client {
	run := a.withKey(a.post("/api/agents/"+a.id+"/runs", `{}`).Get("token").String())
	return a.withKey("").withHeader("X-Paperclip-Tool-Gateway-Token", run.post("/api/tool-gateway/sessions", `{}`).Get("token").String())
}

const baselineTaskQueue = "bench"

// newBaselineTarget returns the lower bound for a call: a one-task workflow on the server's Temporal, with no HTTP and no ledger.
// Like a call, it starts eagerly and runs one local activity, and its caller waits for that activity to complete.
func (s *server) newBaselineTarget() loadTarget {
	ctx := context.Background()
	connection := mustGet(s.readEndpoints().Temporal.Dial(ctx, slog.New(slog.DiscardHandler)))
	s.bench.addCleanup(connection.Close)

	var doneChannels sync.Map // workflow ID to a channel
	activity := func(_ context.Context, id string) error {
		if done, ok := doneChannels.LoadAndDelete(id); ok {
			close(done.(chan struct{}))
		}
		return nil
	}
	w := worker.New(connection, baselineTaskQueue, worker.Options{DeadlockDetectionTimeout: time.Minute})
	w.RegisterWorkflowWithOptions(func(ctx workflow.Context) error {
		ctx = workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{StartToCloseTimeout: time.Minute})
		return workflow.ExecuteLocalActivity(ctx, activity, workflow.GetInfo(ctx).WorkflowExecution.ID).Get(ctx, nil)
	}, workflow.RegisterOptions{Name: "Baseline"})
	panicOnError(w.Start())
	s.bench.addCleanup(w.Stop)

	return s.newTarget("baseline one-task workflow", func(n int64) {
		id, done := fmt.Sprint("baseline-", n), make(chan struct{})
		doneChannels.Store(id, done)
		mustGet(connection.ExecuteWorkflow(ctx, temporal.StartWorkflowOptions{
			ID: id, TaskQueue: baselineTaskQueue, EnableEagerStart: true, WorkflowTaskTimeout: 30 * time.Second,
		}, "Baseline"))
		<-done
	})
}

// benchmarkApprovals measures the overhead of a quorum policy and a notification channel on an allowed call.
func benchmarkApprovals(b *bench) {
	plain, withQuorum := b.startServer(), b.startServer()
	withQuorum.admin.createResource(withQuorum.toolsPath+"/policies", `{"name": "Two approvers", "policyType": "require_approval",
		"conditions": {"arguments": {"fieldGreaterThan": {"amount": 100}}}, "config": {"requiredApprovals": 2, "remindEverySeconds": 600}}`)
	withQuorum.admin.createResource(withQuorum.companyPath+"/notification-channels", `{"name": "Approvers", "kind": "webhook", "url": %q}`, b.echoURL)

	b.addComparison("the rate without them", compareTargets(32, plain.newReferenceTarget("allowed call"), withQuorum.newReferenceTarget("allowed call, with a quorum policy and a channel")))
}

// benchmarkConnectors and benchmarkOutcomes each vary one parameter of the reference call: MCP client, MCP upstream, allowed, 100 B, empty ledger.

// addLoadRows measures targets with clientCount clients, and then with one client.
func (b *bench) addLoadRows(clientCount int, targets ...loadTarget) {
	warmUp(targets[0], clientCount, *warmUpDuration)
	for _, clientCount := range []int{clientCount, 1} {
		b.addRows(compareTargets(clientCount, targets...)...)
	}
}

func benchmarkConnectors(b *bench) {
	const (
		document = `{"openapi": "3.1.0", "info": {"title": "Echo", "version": "1"}, "paths": {"/echo": {"post": {"operationId": "send",
			"requestBody": {"content": {"application/json": {"schema": {"type": "object", "properties": {"message": {"type": "string"}}}}}}}}}}`
		spreadsheet = "1BenchmarkBenchmarkBenchmarkBenchmarkBenchma"
	)
	s, api := b.startServer(), b.echoURL+"/api"
	secret := s.admin.createResource(s.companyPath+"/secrets", `{"name": "key", "value": "a key for the benchmark's upstream"}`)
	credential := fmt.Sprintf(`"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-API-Key"}]`, secret)
	s.createConnection("echo", `"transport": "remote_http", "config": {"url": "%s/mcp"}, %s`, b.echoURL, credential)
	s.createConnection("http", `"transport": "rest_api", "config": {"allow": ["%s/"]}, %s`, api, credential)
	s.createConnection("open", `"transport": "openapi", "config": {"baseUrl": %q, "document": %s}, %s`, api, document, credential)
	s.createConnection("sheets", `"transport": "google_sheets", "config": {"baseUrl": %q, "spreadsheets": [%q]}, %s`, api, spreadsheet, credential)
	gateway := s.createGateway(s.allowAllTools())
	newWriteTarget := func(name, tool, arguments string) loadTarget {
		return s.newTarget(name, func(n int64) {
			requireField(gateway.callTool(tool, fmt.Sprintf(arguments, formatArguments(n, 100))), "result.isError", "false")
		})
	}
	b.addLoadRows(32,
		s.newEchoTarget("remote MCP read, with a credential", gateway, "echo__echo"),
		newWriteTarget("HTTP write, with a credential", "http__write", `{"method": "POST", "url": "`+api+`/echo", "body": %s}`),
		newWriteTarget("OpenAPI write, with a credential", "open__send", `{"body": %s}`),
		newWriteTarget("Sheets write, with a credential", "sheets__append", `{"range": "A1", "values": [[%q]]}`),
	)
}

func benchmarkOutcomes(b *bench) {
	s := b.startServer()
	s.connectEcho("echo", "?tools=5")
	s.admin.createResource(s.toolsPath+"/policies", `{"name": "Block", "policyType": "block", "selectors": {"toolName": "echo.echo_1"}}`)
	s.admin.createResource(s.toolsPath+"/policies", `{"name": "Require approval", "policyType": "require_approval", "selectors": {"toolName": "echo.echo_2"}}`)
	s.admin.createResource(s.toolsPath+"/policies", `{"name": "Limit", "policyType": "rate_limit", "selectors": {"toolName": "echo.echo_4"},
		"config": {"limit": 1000000, "windowSeconds": 60}}`)
	s.admin.createResource(s.toolsPath+"/policies", `{"name": "Budget", "policyType": "budget", "selectors": {"toolName": "echo.echo_3"},
		"config": {"amount": "size(args)", "limit": 1000000000, "windowSeconds": 86400}}`)
	gateway, caller := s.createGateway(s.allowAllTools()), s.createAgent()
	replayClient := mcpClient{gateway.withHeader("Idempotency-Key", "once")}
	b.addLoadRows(32,
		s.newEchoTarget("allowed", gateway, "echo__echo"),
		s.newEchoTarget("allowed, within a budget", gateway, "echo__echo_3"),
		s.newEchoTarget("allowed, within a rate limit", gateway, "echo__echo_4"),
		s.newTarget("denied", func(n int64) {
			requireField(gateway.callTool("echo__echo_1", formatArguments(n, 100)), "error.data.reasonCode", "deny_policy_block")
		}),
		s.newTarget("replayed", func(int64) { replayClient.callEcho("echo__echo", 0, 100) }),
		s.newTarget("approval requested, approved and run", func(n int64) { s.approveRequest(caller.invoke("echo.echo_2", formatArguments(n, 100))) }),
		s.newWebhookTarget(),
	)
	latencies := make([]time.Duration, 50)
	for i := range latencies {
		pendingCall := caller.invoke("echo.echo_2", formatArguments(sequence.Add(1), 100))
		latencies[i] = measureDuration(func() { s.approveRequest(pendingCall) })
	}
	b.addRows(newLatencyRow("from approval to result", latencies))
}

func (s *server) approveRequest(accepted gjson.Result) {
	request := "/api/tool-gateway/action-requests/" + accepted.Get("action_request_id").String()
	requireField(s.admin.post(request+"/approve", `{"companyId": %q}`, s.companyID), "status", "executed")
}

// newWebhookTarget returns a target that sends a hook call and waits for its result at the agent's webhook.
func (s *server) newWebhookTarget() loadTarget {
	var doneChannels sync.Map // a call's message to a channel
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if done, ok := doneChannels.LoadAndDelete(gjson.GetBytes(body, "data.result.content.0.text").String()); ok {
			close(done.(chan struct{}))
		}
	}))
	s.bench.addCleanup(receiver.Close)
	caller := s.createAgent()
	s.admin.send(http.MethodPut, "/api/agents/"+caller.id+"/webhook", `{"url": %q}`, receiver.URL)
	return s.newTarget("hook call, to its webhook", func(n int64) {
		arguments, done := formatArguments(n, 100), make(chan struct{})
		doneChannels.Store(gjson.Get(arguments, "message").String(), done)
		caller.invoke("echo.echo", arguments)
		<-done
	})
}
