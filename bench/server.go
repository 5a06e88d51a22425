package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/tidwall/gjson"

	"toolgate/e2e/instance"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/temporalconn"
)

// server is a `toolgate serve` process with default settings, and its first company.
type server struct {
	*instance.Process
	bench       *bench
	admin       client
	companyID   string
	companyPath string // /api/companies/{id}
	toolsPath   string // /api/companies/{id}/tools
}

// startServer starts a server on an empty data directory, and stops it when the scenario ends.
func (b *bench) startServer(args ...string) *server {
	parent := mustGet(os.MkdirTemp(b.tempDir, ""))
	s := &server{Process: instance.NewServer(b.binaryPath, parent, args...), bench: b}
	panicOnError(s.Start())
	b.addCleanup(func() {
		s.printWarningLogs()
		_ = s.Stop()
		_ = os.RemoveAll(parent)
	})
	s.admin = client{apiclient.Client{URL: s.URL, Key: mustGet(s.ReadDataFile("admin.key"))}}
	s.companyID = s.admin.get("/api/companies").Get("0.id").String()
	s.companyPath = "/api/companies/" + s.companyID
	s.toolsPath = s.companyPath + "/tools"
	return s
}

// printWarningLogs prints the first 10 warnings and errors of the server's log. A valid run has none.
func (s *server) printWarningLogs() {
	for _, line := range regexp.MustCompile(`.* level=(WARN|ERROR) .*`).FindAllString(s.ReadLog(), 10) {
		log.Printf("  %.400s", line)
	}
}

// newTarget returns a loadTarget that measures this server's processes.
func (s *server) newTarget(name string, call func(n int64)) loadTarget {
	return loadTarget{name: name, pids: []int{s.GetPID()}, call: call}
}

func (s *server) readEndpoints() temporalconn.Endpoints {
	return mustGet(temporalconn.ReadEndpoints(s.DataDir))
}

// openLedger connects to the server's database until the scenario ends.
func (s *server) openLedger() *pgxpool.Pool {
	pool := mustGet(db.Open(context.Background(), s.readEndpoints().DatabaseURL))
	s.bench.addCleanup(pool.Close)
	return pool
}

// createConnection creates an active connection from the JSON fields, refreshes its catalog, and returns its ID.
func (s *server) createConnection(name, fields string, args ...any) string {
	id := s.admin.createResource(s.toolsPath+"/connections", `{"name": %q, "status": "active", "enabled": true, %s}`, name, fmt.Sprintf(fields, args...))
	s.admin.post("/api/tool-connections/"+id+"/catalog/refresh", `{}`)
	return id
}

// connectEcho connects the echo upstream over MCP, which adds the tool <name>.echo. newEchoHandler documents the parameters of query.
func (s *server) connectEcho(name, query string) string {
	return s.createConnection(name, `"transport": "remote_http", "config": {"url": %q}`, s.bench.echoURL+"/mcp"+query)
}

// allowAllTools binds a profile that permits every tool to the company, and returns its ID.
func (s *server) allowAllTools() string {
	id := s.admin.createResource(s.toolsPath+"/profiles", `{"profileKey": "all", "name": "Everything", "defaultAction": "allow"}`)
	s.admin.post(s.toolsPath+"/profiles/"+id+"/bind", `{"targetType": "company", "targetId": %q}`, s.companyID)
	return id
}

type agent struct {
	client
	id string
}

func (s *server) createAgent() agent {
	id := s.admin.createResource(s.companyPath+"/agents", `{"name": "Benchmark"}`)
	return agent{s.admin.withKey(s.admin.post("/api/agents/"+id+"/keys", `{}`).Get("token").String()), id}
}

// invoke sends a hook call, and returns the 202 response.
func (a agent) invoke(scope, arguments string) gjson.Result {
	return a.post("/hooks/v1/tools/invoke", `{"version": "1", "requested_scope": %q, "arguments": %s}`, scope, arguments)
}

// callEcho calls the echo tool scope, and waits for its tool.result, which must have the status succeeded.
func (a agent) callEcho(scope string, n int64) {
	accepted := a.invoke(scope, formatArguments(n, 100))
	requireField(a.get("/hooks/v1/tools/invocations/"+accepted.Get("invocation_id").String()+"?wait=60"), "status", "succeeded")
}

// client sends API requests with one credential, and panics unless they return 2xx. Each body parameter is a fmt format string for JSON.
type client struct{ apiclient.Client }

func (c client) withKey(key string) client            { return client{c.WithKey(key)} }
func (c client) withHeader(name, value string) client { return client{c.WithHeader(name, value)} }

func (c client) send(method, path, body string, args ...any) gjson.Result {
	if len(args) > 0 {
		body = fmt.Sprintf(body, args...)
	}
	response := mustGet(c.Send(context.Background(), method, path, body))
	if response.Status/100 != 2 {
		panic(fmt.Errorf("%s %s: %d %.500s", method, path, response.Status, response.Body))
	}
	return gjson.ParseBytes(response.Body)
}

func (c client) get(path string) gjson.Result { return c.send(http.MethodGet, path, "") }

func (c client) post(path, body string, args ...any) gjson.Result {
	return c.send(http.MethodPost, path, body, args...)
}

// createResource posts body, and returns the id field of the response.
func (c client) createResource(path, body string, args ...any) string {
	return c.post(path, body, args...).Get("id").String()
}

func requireField(response gjson.Result, path, expected string) {
	if response.Get(path).String() != expected {
		panic(fmt.Errorf("%s is not %.100q in %.500s", path, expected, response.Raw))
	}
}

// mcpClient sends raw JSON-RPC requests, which are identical for Toolgate and for a peer.
type mcpClient struct{ client }

// createGateway creates a gateway for profileID, and returns a client with a new token.
func (s *server) createGateway(profileID string) mcpClient {
	created := s.admin.post(s.toolsPath+"/gateways", `{"name": "Benchmark %d", "profileId": %q}`, sequence.Add(1), profileID)
	issued := s.admin.post("/api/tool-gateway/gateways/"+created.Get("id").String()+"/tokens",
		`{"companyId": %q, "name": "bench", "clientLabel": "bench", "ownerNote": "bench"}`, s.companyID)
	return newMCPClient(s.URL+created.Get("endpointPath").String(), issued.Get("token").String())
}

func newMCPClient(url, token string) mcpClient {
	return mcpClient{client{apiclient.Client{URL: url, Key: token}}.withHeader("Accept", "application/json, text/event-stream")}
}

// callTool calls tool with arguments, and returns the JSON-RPC response.
func (c mcpClient) callTool(tool, arguments string) gjson.Result {
	return c.post("", `{"jsonrpc": "2.0", "id": %d, "method": "tools/call", "params": {"name": %q, "arguments": %s}}`, sequence.Add(1), tool, arguments)
}

// callEcho calls an echo tool, and requires that the result is the message that it sent.
func (c mcpClient) callEcho(tool string, n int64, size int) {
	response := c.callTool(tool, formatArguments(n, size))
	if !strings.HasPrefix(response.Get("result.content.0.text").String(), fmt.Sprint(n, " ")) {
		panic(fmt.Errorf("no echo of call %d in %.500s", n, response.Raw))
	}
}

// newReferenceTarget connects the echo upstream, and returns the reference call: MCP client, MCP upstream, allowed, 100 B.
func (s *server) newReferenceTarget(name string) loadTarget {
	s.connectEcho("echo", "")
	return s.newEchoTarget(name, s.createGateway(s.allowAllTools()), "echo__echo")
}

func (s *server) newEchoTarget(name string, gateway mcpClient, tool string) loadTarget {
	return s.newTarget(name, func(n int64) { gateway.callEcho(tool, n, 100) })
}
