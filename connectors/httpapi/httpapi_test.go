package httpapi

import (
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/limits"
)

const testSecret = "canary-0123456789"

var testKind = NewKind(egress.NewClient(egress.Rules{Local: true}), limits.NewDefault())

type fixture struct {
	*upstream
	t            *testing.T
	url          string
	requestCount atomic.Int32
}

func newFixture(t *testing.T, handler http.HandlerFunc) *fixture {
	f := &fixture{t: t}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.requestCount.Add(1)
		w.Header()["Date"] = nil
		handler(w, r)
	}))
	t.Cleanup(server.Close)
	openedUpstream, err := testKind.Open(connectors.Connection{
		Config:            fmt.Appendf(nil, `{"allow":["%s/api/"],"idempotencyHeader":"Request-Key"}`, server.URL),
		CredentialHeaders: []string{"X-Wiki"},
	})
	require.NoError(t, err)
	f.upstream, f.url = openedUpstream.(*upstream), server.URL
	return f
}

// rawResult is a result whose body is not decoded.
type rawResult struct {
	result
	Body jsontext.Value `json:"body"`
}

func (f *fixture) callTool(tool, arguments string) (r rawResult, failure *connectors.Failure) {
	resultJSON, err := f.Call(f.t.Context(), connectors.Call{
		Tool: tool, Arguments: jsontext.Value(strings.ReplaceAll(arguments, "$URL", f.url)), ProviderKey: "key-1",
		Headers:    http.Header{"X-Wiki": {"from a policy"}, "X-Paperclip-Run-Id": {"run"}},
		Credential: connectors.Credential{Headers: http.Header{"X-Wiki": {testSecret}}, Query: url.Values{"sig": {testSecret}}, Secrets: []string{testSecret}},
	})
	if err != nil {
		require.ErrorAs(f.t, err, &failure)
		resultJSON = failure.Details
	}
	if resultJSON != nil {
		require.NoError(f.t, json.Unmarshal(resultJSON, &r))
	}
	return r, failure
}

func TestOpenValidatesConfig(t *testing.T) {
	openedUpstream, err := testKind.Open(connectors.Connection{Config: []byte(`{"allow":["https://B.test:443/v1/","https://a.test","https://b.test/v1"],"timeoutMs":5}`)})
	require.NoError(t, err)
	assert.Equal(t, "https://a.test https://b.test/v1", openedUpstream.GetDestination())
	assert.False(t, openedUpstream.(connectors.Deduplicator).SupportsIdempotencyKeys())
	assert.Implements(t, (*connectors.DestinationValidator)(nil), openedUpstream)

	for config, expectedMessage := range map[string]string{
		`null`:                                                    "allow is required",
		`{"allow":["https://a.test/*"]}`:                          "allow.0 must be a URL prefix",
		`{"allow":["https://u@a.test"]}`:                          "user name",
		`{"allow":["https://a.test"],"baseUrl":""}`:               "baseUrl is not a known field",
		`{"allow":["https://a.test"],"timeoutMs":-1}`:             "timeoutMs must be at least 0",
		`{"allow":["https://a.test"],"idempotencyHeader":"Host"}`: "idempotencyHeader must name a header",
	} {
		_, err := testKind.Open(connectors.Connection{Config: []byte(config)})
		require.NotNil(t, apierror.From(err), config)
		assert.ErrorContains(t, err, expectedMessage)
	}
}

func TestToolSchemasListAcceptedMethods(t *testing.T) {
	tools, err := newFixture(t, nil).ListTools(t.Context(), connectors.Credential{})
	require.NoError(t, err)
	require.Len(t, tools, len(methodsByTool))
	for _, raw := range tools {
		var tool struct {
			Name        string
			InputSchema struct {
				Properties struct{ Method struct{ Enum []string } }
			}
		}
		require.NoError(t, json.Unmarshal(raw, &tool, json.MatchCaseInsensitiveNames(true)))
		require.NotEmpty(t, methodsByTool[tool.Name])
		assert.Equal(t, methodsByTool[tool.Name], tool.InputSchema.Properties.Method.Enum)
	}
}

func TestNormalizeArgumentsIsCanonicalAndIdempotent(t *testing.T) {
	f := newFixture(t, nil)
	for input, expected := range map[string]string{
		`{"body":{"n":4611686018427387907, "a":1.0},"url":"HTTPS://A.test/%61","method":"post","headers":{"X-B":" 1","Accept":"*/*"}}`: `{"method":"POST","url":"https://a.test/a","headers":{"accept":"*/*","x-b":"1"},"body":{"n":4611686018427387907,"a":1.0}}`,
		`{"method":"PUT","url":"https://a.test","headers":{},"body":null}`:                                                             `{"method":"PUT","url":"https://a.test/"}`,
		`{"method":"PUT","url":"https://a.test/","body":{}}`:                                                                           `{"method":"PUT","url":"https://a.test/","body":{}}`,
	} {
		for _, arguments := range []string{input, expected} {
			actual, err := f.NormalizeArguments("write", jsontext.Value(arguments))
			require.NoError(t, err)
			assert.Equal(t, expected, string(actual))
		}
	}
}

func TestRejectedCallSendsNoRequest(t *testing.T) {
	f := newFixture(t, func(http.ResponseWriter, *http.Request) {})
	assertRejected := func(code, tool, arguments string) {
		_, err := f.NormalizeArguments(tool, jsontext.Value(strings.ReplaceAll(arguments, "$URL", f.url)))
		require.NotNil(t, apierror.From(err), arguments)
		assert.Equal(t, apierror.KindInvalid, apierror.From(err).Kind)
		assert.Equal(t, code, apierror.From(err).Code, arguments)
		_, failure := f.callTool(tool, arguments)
		require.NotNil(t, failure)
		assert.Equal(t, connectors.EffectNone, failure.Effect)
	}
	for code, names := range map[string]string{
		"credential_header": "Authorization aUtHoRiZaTiOn COOKIE Set-Cookie Proxy-Authorization X-API-Key x_api_key X-Auth-ToKen x-wiki X_WIKI",
		"invalid_parameters": `hOst Connection TE Transfer-Encoding Upgrade Content-Length Accept-Encoding X-HTTP-Method-Override x_http_method
			X-Original-URL X-Forwarded-Host Idempotency-Key x-idempotency-key REQUEST-KEY X-Paperclip-Agent-Id a:b`,
	} {
		for _, name := range strings.Fields(names) {
			assertRejected(code, "read", `{"method":"GET","url":"$URL/api","headers":{"`+name+`":"x"}}`)
		}
	}
	for _, remainder := range []string{
		`"method":"POST"`, `"method":"GET","extra":1`, `"method":"GET","URL":"x"`, `"method":"GET","url":"x"`, `"method":"GET","body":"x"`,
		`"method":"GET","headers":{"a":"1","A":"2"}`, `"method":"GET","headers":{"a":"1\r\nb: 2"}`, `"method":"GET","headers":{"a":1}`,
	} {
		assertRejected("invalid_parameters", "read", `{"url":"$URL/api",`+remainder+`}`)
	}
	for _, remainder := range []string{`"method":"GET"`, `"method":"TRACE"`, `"method":"POST","headers":{"content-type":"` + FormType + `"},"body":{"a":{}}`} {
		assertRejected("invalid_parameters", "write", `{"url":"$URL/api",`+remainder+`}`)
	}
	assertRejected("invalid_parameters", "read", `{"method":"GET","url":"$URL/api/../admin"}`)

	for path, code := range map[string]string{"/apix": connectors.CodeEgressDenied, "/api?SIG=mine": "invalid_parameters"} {
		_, failure := f.callTool("read", `{"method":"GET","url":"$URL`+path+`"}`)
		require.NotNil(t, failure)
		assert.Equal(t, code, failure.Code)
		assert.Equal(t, connectors.EffectNone, failure.Effect)
	}
	assert.ErrorContains(t, f.CheckDestination(fmt.Appendf(nil, `{"method":"GET","url":"%s/apix"}`, f.url)), "allow list")
	assert.NoError(t, f.CheckDestination(fmt.Appendf(nil, `{"method":"GET","url":"%s/api"}`, f.url)))
	for _, arguments := range []string{`{"method":"url","body":{"url":"$URL/api"},"url":"$URL/apix"}`, `{"body":{"url":"$URL/api"}}`, `["url","$URL/api"]`, `{"url":`, ``} {
		assert.Error(t, f.CheckDestination([]byte(strings.ReplaceAll(arguments, "$URL", f.url))), arguments)
	}
	assert.Zero(t, f.requestCount.Load())
}

func TestCallSendsCredentialHeadersAndEncodedBody(t *testing.T) {
	f := newFixture(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "/api/a%20b?sig="+testSecret+"&x=1", r.RequestURI)
		assert.Equal(t, []string{testSecret}, r.Header["X-Wiki"])
		assert.Equal(t, "key-1", r.Header.Get("Request-Key"))
		assert.Equal(t, "run", r.Header.Get("X-Paperclip-Run-Id"))
		body, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprintf(w, "%s|%s", r.Header.Get("Content-Type"), body)
	})
	for remainder, expected := range map[string]string{
		`"body":[4611686018427387907]`: "application/json|[4611686018427387907]",
		`"body":"é\n"`:                 `text/plain; charset=utf-8|é\n`,
		`"headers":{}`:                 "|",
		`"headers":{"Content-Type":"` + FormType + `"},"body":{"a":["x y",true],"n":4611686018427387907}`: FormType + "|a=x+y&a=true&n=4611686018427387907",
	} {
		r, failure := f.callTool("write", `{"method":"POST","url":"$URL/api/a b?x=1",`+remainder+`}`)
		require.Nil(t, failure)
		assert.Equal(t, `"`+expected+`"`, string(r.Body))
	}
}

func TestResponseBodyEncoding(t *testing.T) {
	nestedJSON := strings.Repeat("[", 201) + strings.Repeat("]", 201)
	for _, c := range []struct{ contentType, body, expected, encoding string }{
		{"application/json", ` {"n": 4611686018427387907}` + "\n", `{"n":4611686018427387907}`, ""},
		{"application/problem+json; charset=UTF-8", `[1]`, `[1]`, ""},
		{"application/json", `{"a":1,"a":2}`, `"{\"a\":1,\"a\":2}"`, ""},
		{"application/json", nestedJSON, `"` + nestedJSON + `"`, ""},
		{"application/json", ``, `""`, ""},
		{"text/plain", `42`, `"42"`, ""},
		{"text/plain; charset=iso-8859-1", "caf\xe9", `"café"`, ""},
		{"text/plain; charset=utf-8", "caf\xe9", `"Y2Fm6Q=="`, "base64"},
		{"image/png", "\x89" + testSecret, `"` + base64.StdEncoding.EncodeToString([]byte("\x89[REDACTED]")) + `"`, "base64"},
	} {
		r, failure := newFixture(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", c.contentType)
			_, _ = io.WriteString(w, c.body)
		}).callTool("read", `{"method":"GET","url":"$URL/api"}`)
		require.Nil(t, failure)
		assert.Equal(t, c.expected, string(r.Body))
		assert.Equal(t, c.encoding, r.BodyEncoding)
	}
}

func TestNon2xxStatusMapsToFailure(t *testing.T) {
	for status, effect := range map[int]connectors.Effect{
		307: connectors.EffectErrorResponse, 401: connectors.EffectNone, 404: connectors.EffectErrorResponse, 429: connectors.EffectErrorResponse,
		500: connectors.EffectErrorResponse, 502: connectors.EffectUnknown, 504: connectors.EffectUnknown,
	} {
		f := newFixture(t, func(w http.ResponseWriter, _ *http.Request) {
			for _, name := range []string{"Location", "Set-Cookie", "Www-Authenticate", "X-Api-Key", "X-Ratelimit-Remaining"} {
				w.Header().Set(name, "/api/x")
			}
			w.WriteHeader(status)
		})
		r, failure := f.callTool("write", `{"method":"POST","url":"$URL/api"}`)
		require.NotNil(t, failure)
		assert.Equal(t, effect, failure.Effect, status)
		assert.Equal(t, status == 401, failure.CredentialRejected)
		assert.Equal(t, status == 429, failure.Retryable)
		assert.Equal(t, status, r.Status)
		assert.Equal(t, map[string]string{"location": "/api/x", "x-ratelimit-remaining": "/api/x", "content-length": "0"}, r.Headers)
		assert.EqualValues(t, 1, f.requestCount.Load())
	}
}

func TestOversizedBodyPreservesStatusFailure(t *testing.T) {
	for status, code := range map[int]string{200: connectors.CodeTooLarge, 502: CodeStatus} {
		_, failure := newFixture(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", fmt.Sprint(limits.NewDefault().ResultBytes+1))
			w.WriteHeader(status)
		}).callTool("write", `{"method":"POST","url":"$URL/api"}`)
		require.NotNil(t, failure)
		assert.Equal(t, code, failure.Code)
		assert.Equal(t, status == 502, failure.Effect == connectors.EffectUnknown)
		assert.Contains(t, failure.Message, "--max-result-bytes")
	}
}
