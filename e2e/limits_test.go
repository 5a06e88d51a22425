package e2e

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// entryPoint is a client of one entry point. bodyFormat formats a request body from a scope and arguments.
type entryPoint struct {
	client
	path, bodyFormat string
	separator        string // between the connection key and the tool name
}

// createEntryPoints returns the hook, session and MCP entry points, each with a separate caller.
func (c *company) createEntryPoints(profileID string) map[string]entryPoint {
	g := c.createGateway(profileID, "")
	return map[string]entryPoint{
		"hook":    {c.createAgent().client, "/hooks/v1/tools/invoke", `{"version": "1", "requested_scope": %q, "arguments": %s}`, "."},
		"session": {c.openSession(c.createAgent(), `{}`).client, "/api/tool-gateway/tools/call", `{"tool": %q, "parameters": %s, "timeoutMs": 60000}`, "."},
		"MCP":     {g.client, g.path, `{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": %q, "arguments": %s}}`, "__"},
	}
}

func (entry entryPoint) formatBody(scope, arguments string) string {
	return fmt.Sprintf(entry.bodyFormat, strings.Replace(scope, ".", entry.separator, 1), arguments)
}

func (entry entryPoint) callTool(scope, arguments string) apiResponse {
	entry.t.Helper()
	return entry.post(entry.path, "%s", entry.formatBody(scope, arguments))
}

// callAndWait is callTool that also waits for the result of a hook call.
func (entry entryPoint) callAndWait(scope, arguments string) apiResponse {
	entry.t.Helper()
	result := entry.callTool(scope, arguments)
	if result.Status == http.StatusAccepted {
		return agent{client: entry.client}.waitForResult(result.requireString("invocation_id"))
	}
	return result
}

var uploadTransport = &http.Transport{ExpectContinueTimeout: testTimeout}

// postStream posts body without buffering it. length is the Content-Length, or -1 for chunked encoding.
func (entry entryPoint) postStream(ctx context.Context, body io.Reader, length int) (result apiResponse, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, entry.URL+entry.path, body)
	if err != nil {
		return result, err
	}
	if entry.Header != nil {
		request.Header = entry.Header.Clone()
	}
	request.ContentLength = int64(length)
	request.Header.Set("Authorization", "Bearer "+entry.Key)
	if length > 8<<20 {
		request.Header.Set("Expect", "100-continue") // otherwise the rejection races with sending the body
	}
	response, err := uploadTransport.RoundTrip(request)
	if err != nil {
		return result, err
	}
	defer func() { _ = response.Body.Close() }()
	result.t, result.Status, result.Header = entry.t, response.StatusCode, response.Header
	result.Body, err = io.ReadAll(response.Body)
	return result, err
}

// requireLimitFlag requires that the response body names flag.
func (r apiResponse) requireLimitFlag(flag string) apiResponse {
	r.t.Helper()
	require.Contains(r.t, fmt.Sprintf("%.2000s", r.Body), "("+flag+")")
	return r
}

// requireLoadShed requires a rejection with status that names flag and has Retry-After: 1.
func (r apiResponse) requireLoadShed(status int, flag string) {
	r.t.Helper()
	require.Equal(r.t, "1", r.requireStatus(status).requireLimitFlag(flag).Header.Get("Retry-After"))
}

// spaceReader is an infinite stream of spaces.
type spaceReader struct{}

var spaceBlock = strings.Repeat(" ", 32<<10)

func (spaceReader) Read(p []byte) (int, error) { return copy(p, spaceBlock), nil }

// newGzipBombHandler returns a handler whose 4 MiB response decompresses to 4 GiB.
func newGzipBombHandler(contentType string) http.HandlerFunc {
	var compressedMiB bytes.Buffer
	gzipWriter := gzip.NewWriter(&compressedMiB)
	_, _ = gzipWriter.Write(bytes.Repeat([]byte("0"), 1<<20))
	_ = gzipWriter.Close()
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		w.Header().Set("Content-Encoding", "gzip")
		_, _ = w.Write(bytes.Repeat(compressedMiB.Bytes(), 4<<10))
	}
}

// startMemoryLimitedServer starts a server with the default limits and an RLIMIT_DATA of 2 GiB.
func startMemoryLimitedServer(t *testing.T) *server {
	s := newServer(createDatabaseDir(t))
	s.Binary, s.Args = "/bin/sh", append([]string{"-c", `ulimit -d 2097152 && exec "$@"`, "sh", binaryPath}, s.Args...)
	return s.start(t)
}

func TestOversizedPayloadsAreRejectedUnderMemoryLimit(t *testing.T) {
	t.Parallel()
	c := startMemoryLimitedServer(t).createCompany(t)
	profileID, bombUpstream := c.allowAllTools(), newFakeUpstream(t, newGzipBombHandler("application/json"))
	c.connectHTTP("bomb", bombUpstream, "")
	for name, contentType := range map[string]string{"json": "application/json", "events": "text/event-stream"} {
		mcpUpstream, _ := newMCPUpstream(t, "get")
		c.connectMCP(name, newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if r.Body = io.NopCloser(bytes.NewReader(body)); bytes.Contains(body, []byte(`"tools/call"`)) {
				newGzipBombHandler(contentType)(w, r)
			} else {
				mcpUpstream.Config.Handler.ServeHTTP(w, r)
			}
		}))
	}

	entryPoints := c.createEntryPoints(profileID)
	for _, entry := range entryPoints {
		entry.callAndWait("bomb.read", bombUpstream.formatRead()).requireLimitFlag("--max-result-bytes")
		entry.callAndWait("json.get", `{}`).requireLimitFlag("--max-result-bytes")
		entry.callAndWait("events.get", `{}`).requireLimitFlag("--max-result-bytes")
	}
	entryPoints["management"] = entryPoint{c.admin, c.path + "/agents", `{"name": %q, "role": %s}`, "."}
	for name, entry := range entryPoints {
		entry.callTool("bomb.write", bombUpstream.formatWrite(strings.Repeat("[", 1<<20))).requireStatus(http.StatusBadRequest).requireLimitFlag("--max-json-depth")
		withLength, err := entry.postStream(t.Context(), spaceReader{}, 1<<40)
		require.NoError(t, err, name)
		withLength.requireStatus(http.StatusRequestEntityTooLarge).requireLimitFlag("--max-request-bytes")
		withoutLength, err := entry.postStream(t.Context(), io.LimitReader(spaceReader{}, 8<<20+1), -1)
		require.NoError(t, err, name)
		withoutLength.requireStatus(http.StatusRequestEntityTooLarge).requireLimitFlag("--max-request-bytes")
	}
	assert.Len(t, bombUpstream.listRequests(), 3)

	// Each request is valid, but their total size exceeds RLIMIT_DATA. Admitted requests stay in memory, because the upstream blocks.
	const requestCount, bodyBytes = 300, 8 << 20
	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
	slowUpstream, fastUpstream := newFakeUpstream(t, blockingHandler), newFakeUpstream(t, nil)
	c.connectHTTP("slow", slowUpstream, `, "timeoutMs": 600000`)
	c.connectHTTP("quick", fastUpstream, "")
	overloadedEntryPoint, responses := c.createEntryPoints(profileID)["MCP"], make(chan apiResponse, requestCount) // a new caller, with no buffered bytes
	for i := range requestCount {
		go func() {
			paddedBody := io.MultiReader(strings.NewReader(overloadedEntryPoint.formatBody("slow.write", slowUpstream.formatWrite(fmt.Sprint(i)))), spaceReader{})
			result, err := overloadedEntryPoint.postStream(t.Context(), io.LimitReader(paddedBody, bodyBytes), bodyBytes)
			if err != nil {
				result.t, result.Body = t, []byte(err.Error())
			}
			responses <- result
		}()
	}
	const admittedCount = 8 // the per-caller quota is 64 MiB
	for range requestCount - admittedCount {
		(<-responses).requireLoadShed(http.StatusTooManyRequests, "--max-held-bytes")
	}
	slowUpstream.waitForRequests(t, admittedCount)
	overloadedEntryPoint.callAndWait("quick.read", fastUpstream.formatRead()).requireOK().requireNoField("error")
	entryPoints["session"].callAndWait("quick.write", fastUpstream.formatWrite(`"`+strings.Repeat(" ", 1<<20)+`"`)).requireOK()
	release()
	for range admittedCount {
		(<-responses).requireOK().requireNoField("error")
	}
}
