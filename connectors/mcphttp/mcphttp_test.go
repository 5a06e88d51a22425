package mcphttp

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

const (
	eventStreamType = "text/event-stream"
	extendedResult  = `{"content":[{"type":"hologram","x":1.50}],"structuredContent":{"n":4611686018427387907},"_meta":{"a":"\u00e9<"},"task":1}`
)

var (
	testCall    = connectors.Call{Tool: "t"}
	smallLimits = limits.Limits{ResultBytes: 50_000, JSONDepth: 10, ToolsPerCompany: 5, UpstreamSessions: 10, UpstreamSessionIdle: time.Hour}
)

// newStaticServer returns a server that flushes each of parts separately, with $ID replaced by the request ID.
func newStaticServer(status int, contentType string, parts ...string) http.Handler {
	return newLegacyServer(func(w http.ResponseWriter, _ *http.Request, m mcpwire.Message) {
		w.Header().Set("Content-Type", contentType)
		w.WriteHeader(status)
		for _, part := range parts {
			_, _ = io.WriteString(w, strings.ReplaceAll(part, "$ID", string(m.ID)))
			w.(http.Flusher).Flush()
		}
	})
}

func TestOpenValidatesConfig(t *testing.T) {
	kind := newTestKind(smallLimits)
	for _, key := range []string{"url", "endpoint", "remoteUrl"} {
		openedUpstream, err := kind.Open(connectors.Connection{Config: fmt.Appendf(nil, `{%q:"https://a.test/mcp","timeoutMs":9,"safeDefault":true,
			"quarantineNewEntries":true,"mcpSessionRequired":true,"onDemandTools":{"enabled":true},
			"headerPolicy":{"passthrough":{"allowedHeaders":[]},"metadata":{"forward":[]}}}`, key)})
		require.NoError(t, err)
		assert.Equal(t, "https://a.test/mcp", openedUpstream.GetDestination())
		assert.False(t, openedUpstream.(connectors.Deduplicator).SupportsIdempotencyKeys())
	}
	staticHeaders := `{"url":"https://a.test","headerPolicy":{"staticHeaders":[{"name":%q,"value":%q}]}}`
	for config, expectedMessage := range map[string]string{
		`{}`:                           "url is required",
		`{"url":"file:///mcp"}`:        "http or https",
		`{"url":"https://u:p@a.test"}`: "user name or password",
		`{"url":"https://a.test","endpoint":"https://b.test"}`: "must not differ",
		`{"url":"https://a.test","headers":{}}`:                "headers is not a known field",
		fmt.Sprintf(staticHeaders, "Authorization", "x"):       "use credentialRefs",
		fmt.Sprintf(staticHeaders, "mcp-session-id", "x"):      "sets itself",
		fmt.Sprintf(staticHeaders, "Host", "x"):                "must name a header",
		fmt.Sprintf(staticHeaders, "X-Team", "a\nb"):           "does not allow",
	} {
		_, err := kind.Open(connectors.Connection{Config: []byte(config)})
		require.NotNil(t, apierror.From(err), config)
		assert.ErrorContains(t, err, expectedMessage)
	}
}

func TestHeaderPrecedence(t *testing.T) {
	f := newFixture(t, newTestKind(smallLimits), newLegacyServer(func(w http.ResponseWriter, r *http.Request, m mcpwire.Message) {
		r.Header.Del("Content-Length")
		assert.Equal(t, http.Header{
			"Accept": {"application/json, text/event-stream"}, "Accept-Encoding": {"gzip"}, "Content-Type": {"application/json"},
			"User-Agent": {"Toolgate"}, mcpproto.VersionHeader: {"2025-06-18"}, mcpproto.SessionHeader: {"session"},
			"X-Team": {"static"}, "X-Key": {"credential"}, "X-Trace": {"policy"}, "Idempotency-Key": {"key-1"},
		}, r.Header)
		w.Header().Set("Set-Cookie", "a=b")
		w.Header().Set("Cache-Control", "no-store")
		writeResult(w, m, "{}")
	}), `,"idempotencyHeader":"Idempotency-Key","headerPolicy":{"staticHeaders":{"x-team":"static","x-key":"static"}}`)
	assert.True(t, f.Upstream.(connectors.Deduplicator).SupportsIdempotencyKeys())
	policy := http.Header{}
	for _, name := range []string{"X-Team", "X-Key", "X-Trace", "Idempotency-Key", mcpproto.SessionHeader, "Mcp-Param-Region", "Accept"} {
		policy.Set(name, "policy")
	}
	var responseHeaders http.Header
	f.requireSuccess(connectors.Call{Tool: "t", ProviderKey: "key-1", Headers: policy, OnResponseHeaders: func(h http.Header) { responseHeaders = h },
		Credential: connectors.Credential{Headers: http.Header{"X-Key": {"credential"}}}})
	assert.Equal(t, "no-store", responseHeaders.Get("Cache-Control"))
	assert.Empty(t, responseHeaders.Get("Set-Cookie"))
}

func TestCallReturnsResultUnchanged(t *testing.T) {
	response := `{"jsonrpc":"2.0","id":$ID,"result":` + extendedResult + `}`
	for _, server := range []http.Handler{
		newStaticServer(200, "application/json", response),
		newStaticServer(200, "application/json", "["+response+"]"),
		newStaticServer(200, eventStreamType, "data: "+response+"\r\n\r", "\n"),
		newStaticServer(200, eventStreamType+"; charset=utf-8", "data: ping\r\r", `data: {"id":0,"result":{}}`+"\r\r", "data: "+response+"\r\r"),
	} {
		assert.Equal(t, extendedResult, newFixture(t, newTestKind(smallLimits), server, "").requireSuccess(testCall))
	}
	loneSurrogate := newStaticServer(200, "application/json", `{"id":$ID,"result":{"text":"a\ud83d"}}`)
	assert.Equal(t, `{"text":"a�"}`, newFixture(t, newTestKind(smallLimits), loneSurrogate, "").requireSuccess(testCall))
}

func TestFailuresAreClassifiedAndNeverResent(t *testing.T) {
	newResultServer := func(r string) http.Handler {
		return newStaticServer(200, "application/json", `{"id":$ID,"result":`+r+`}`)
	}
	newErrorServer := func(status, code int) http.Handler {
		return newStaticServer(status, "application/json", fmt.Sprintf(`{"id":$ID,"error":{"code":%d,"message":"no"}}`, code))
	}
	oversizedResult := `{"text":"` + strings.Repeat("x", 50_000) + `"}`
	for name, c := range map[string]struct {
		server http.Handler
		code   string
		effect connectors.Effect
	}{
		"redirect":                  {newStaticServer(307, ""), codeStatus, connectors.EffectErrorResponse},
		"400":                       {newStaticServer(400, "", "bad"), codeStatus, connectors.EffectErrorResponse},
		"401":                       {newErrorServer(401, 1), codeStatus, connectors.EffectNone},
		"429":                       {newStaticServer(429, ""), codeStatus, connectors.EffectErrorResponse},
		"500":                       {newStaticServer(500, ""), codeStatus, connectors.EffectUnknown},
		"502":                       {newErrorServer(502, 1), codeStatus, connectors.EffectUnknown},
		"504":                       {newStaticServer(504, ""), codeStatus, connectors.EffectUnknown},
		"error":                     {newErrorServer(200, -32603), mcpwire.CodeRPCError, connectors.EffectErrorResponse},
		"error in a 404":            {newErrorServer(404, -32603), mcpwire.CodeRPCError, connectors.EffectErrorResponse},
		"error in a 500":            {newErrorServer(500, -32603), mcpwire.CodeRPCError, connectors.EffectErrorResponse},
		"header mismatch":           {newErrorServer(400, mcpproto.CodeHeaderMismatch), mcpwire.CodeRPCError, connectors.EffectNone},
		"session error from a tool": {newStaticServer(400, "", `{"id":$ID,"error":{"code":-32603,"message":"session not found"}}`), mcpwire.CodeRPCError, connectors.EffectErrorResponse},
		"accepted only":             {newStaticServer(202, ""), mcpwire.CodeInvalidJSON, connectors.EffectUnknown},
		"another ID":                {newStaticServer(200, "application/json", `{"id":0,"result":{}}`), mcpwire.CodeInvalidJSON, connectors.EffectUnknown},
		"duplicate keys":            {newResultServer(`{"isError":true,"isError":false}`), mcpwire.CodeInvalidJSON, connectors.EffectUnknown},
		"null":                      {newResultServer(`null`), mcpwire.CodeInvalidJSON, connectors.EffectUnknown},
		"input required":            {newResultServer(`{"resultType":"input_required","requestState":"x"}`), "upstream_input_required", connectors.EffectErrorResponse},
		"task without an ID":        {newResultServer(`{"resultType":"task"}`), mcpwire.CodeInvalidJSON, connectors.EffectUnknown},
		"legacy task without an ID": {newResultServer(`{"task":{}}`), mcpwire.CodeInvalidJSON, connectors.EffectUnknown},
		"new result type":           {newResultServer(`{"resultType":"later"}`), mcpwire.CodeInvalidJSON, connectors.EffectUnknown},
		"too deep":                  {newResultServer(`{"a":[[[[[[[[[[]]]]]]]]]]}`), "json_too_deep", connectors.EffectErrorResponse},
		"large":                     {newResultServer(oversizedResult), connectors.CodeTooLarge, connectors.EffectErrorResponse},
		"large event":               {newStaticServer(200, eventStreamType, "data: "+oversizedResult), connectors.CodeTooLarge, connectors.EffectErrorResponse},
		"broken stream":             {newStaticServer(200, eventStreamType, `data: {"id":$ID,"res`), connectors.CodeDropped, connectors.EffectUnknown},
		"dropped": {newLegacyServer(func(http.ResponseWriter, *http.Request, mcpwire.Message) { panic(http.ErrAbortHandler) }),
			connectors.CodeDropped, connectors.EffectUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, newTestKind(smallLimits), c.server, `,"idempotencyHeader":"Idempotency-Key"`)
			failure := f.requireFailure(connectors.Call{Tool: "t", ProviderKey: "key-1"})
			assert.Equal(t, c.code, failure.Code)
			assert.Equal(t, c.effect, failure.Effect)
			assert.Equal(t, name == "401", failure.CredentialRejected)
			assert.Equal(t, []string{"server/discover", "initialize", "notifications/initialized", "tools/call"}, f.drainMethods())
			f.setHandler(newResultServer("{}"))
			f.requireSuccess(testCall)
		})
	}
}

func TestUnknownSessionCausesOneResend(t *testing.T) {
	for _, server := range []http.Handler{
		newStaticServer(404, ""),
		newStaticServer(400, "application/json", `{"id":$ID,"error":{"code":-32000,"message":"Bad Request: No valid session ID provided"}}`),
	} {
		f := newFixture(t, newTestKind(smallLimits), server, "")
		assert.Equal(t, connectors.EffectNone, f.requireFailure(testCall).Effect)
		assert.Equal(t, 2, strings.Count(strings.Join(f.drainMethods(), " "), "tools/call"))
	}
}

func TestFailedHandshakeHasNoEffectAndIsNotCached(t *testing.T) {
	f := newFixture(t, newTestKind(smallLimits), nil, "")
	for _, status := range []int{401, 500, 502, 200} {
		f.setHandler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
		failure := f.requireFailure(testCall)
		assert.Equal(t, connectors.EffectNone, failure.Effect)
		assert.Equal(t, status == 401, failure.CredentialRejected)
		assert.NotContains(t, f.drainMethods(), "tools/call")
	}
	f.setHandler(newStaticServer(200, "application/json", `{"id":$ID,"result":{}}`))
	f.requireSuccess(testCall)
}

func TestBlockedHandshakeDoesNotBlockOtherUpstreams(t *testing.T) {
	kind := newTestKind(smallLimits)
	requestReceived, release := make(chan struct{}, 2), make(chan struct{})
	defer close(release)
	blocked := newFixture(t, kind, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requestReceived <- struct{}{}; <-release }), "")
	ctx, cancel := context.WithCancel(t.Context())
	callErr := make(chan error)
	go func() { _, err := blocked.Call(ctx, testCall); callErr <- err }()
	<-requestReceived
	newFixture(t, kind, newStaticServer(200, "application/json", `{"id":$ID,"result":{}}`), "").requireSuccess(testCall)
	cancel()
	assert.Equal(t, connectors.EffectNone, mcpwire.AsFailure(<-callErr).Effect)
}

func TestServerRequestIsRejectedAndOpenStreamIsClosed(t *testing.T) {
	replies := make(chan mcpwire.Message, 1)
	f := newFixture(t, newTestKind(smallLimits), newLegacyServer(func(w http.ResponseWriter, r *http.Request, m mcpwire.Message) {
		if m.Method == "" {
			replies <- m
			return
		}
		w.Header().Set("Content-Type", eventStreamType)
		_, _ = fmt.Fprintf(w, "data: {\"id\":%s,\"method\":\"elicitation/create\"}\n\n", m.ID)
		w.(http.Flusher).Flush()
		_, _ = fmt.Fprintf(w, "data: {\"id\":%s,\"result\":{\"code\":%d}}\r\r", m.ID, (<-replies).Error.Code)
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}), "")
	assert.Equal(t, `{"code":-32601}`, f.requireSuccess(testCall))
}

func TestInterruptedStreamResumesWithoutResend(t *testing.T) {
	for _, status := range []int{200, 401, 404} {
		var id atomic.Value
		f := newFixture(t, newTestKind(smallLimits), newLegacyServer(func(w http.ResponseWriter, r *http.Request, m mcpwire.Message) {
			w.Header().Set("Content-Type", eventStreamType)
			if r.Method == http.MethodPost {
				id.Store(string(m.ID))
				_, _ = io.WriteString(w, "id: 7\nretry: 1\ndata:\n\nid: 8\ndata: {")
				return
			}
			assert.Equal(t, "7", r.Header.Get("Last-Event-ID"))
			w.WriteHeader(status)
			_, _ = fmt.Fprintf(w, "data: {\"id\":%s,\"result\":{}}\n\n", id.Load())
		}), "")
		if status == 200 {
			f.requireSuccess(testCall)
		} else {
			assert.Equal(t, connectors.EffectUnknown, f.requireFailure(testCall).Effect)
		}
		assert.Equal(t, []string{"tools/call", ""}, f.drainMethods()[3:])
	}
}

func TestListToolsValidatesPages(t *testing.T) {
	listTools := func(page string) ([]jsontext.Value, error) {
		server := newStaticServer(200, "application/json", `{"id":$ID,"result":`+page+`}`)
		return newFixture(t, newTestKind(smallLimits), server, "").ListTools(t.Context(), connectors.Credential{})
	}
	tool := `{"name":"a","description":"a|b; <id>","inputSchema":{"$defs":{"Money":{"maximum":4611686018427387907}},"additionalProperties":false},"new":1}`
	tools, err := listTools(`{"tools":[` + tool + `],"nextCursor":null}`)
	require.NoError(t, err)
	assert.Equal(t, []jsontext.Value{jsontext.Value(tool)}, tools)

	for page, expectedMessage := range map[string]string{
		`{}`:                                 "no list of tools",
		`{"tools":[{}],"nextCursor":"same"}`: "unbounded pagination",
		`{"tools":[],"nextCursor":"$ID"}`:    "unbounded pagination",
		`{"tools":[{}],"nextCursor":"$ID"}`:  "--max-tools",
		`{"tools":["` + strings.Repeat("x", 20_000) + `"],"nextCursor":"$ID"}`: "--max-result-bytes",
	} {
		_, err := listTools(page)
		assert.ErrorContains(t, err, expectedMessage)
	}
}

func TestListToolsSkipsInvalidHeaderAnnotations(t *testing.T) {
	const validTool = `{"name":"valid","inputSchema":{"properties":{"a":{"type":"string","x-mcp-header":"A"}}}}`
	const invalidTool = `{"name":"invalid","inputSchema":{"properties":{"a":{"type":"number","x-mcp-header":"A"}}}}`
	f := newFixture(t, newTestKind(smallLimits), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		writeResult(w, peekMessage(r), `{"supportedVersions":["`+mcpproto.ModernRevision+`"],"tools":[`+invalidTool+`,`+validTool+`]}`)
	}), "")
	tools, err := f.ListTools(t.Context(), connectors.Credential{})
	require.NoError(t, err)
	assert.Equal(t, []jsontext.Value{jsontext.Value(validTool)}, tools)
}
