package httpcall

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/egress"
)

const testSecret = "secret-0123456789"

var (
	localClient    = egress.NewClient(egress.Rules{Local: true})
	testCredential = connectors.Credential{Headers: http.Header{"x-key": {testSecret}}, Query: url.Values{"api_key": {testSecret + " 2"}}}
)

func startServer(t *testing.T, handler http.HandlerFunc) (serverURL string, requestCount *atomic.Int32) {
	requestCount = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requestCount.Add(1)
		handler(w, r)
	}))
	t.Cleanup(server.Close)
	return server.URL, requestCount
}

// requireFailure sends a GET request, reads at most 10 response bytes, and returns the resulting failure.
func requireFailure(ctx context.Context, t *testing.T, client *egress.Client, target string, credential connectors.Credential) (failure *connectors.Failure) {
	t.Helper()
	resp, err := Send(ctx, client, http.MethodGet, target, nil, credential)
	if err == nil {
		_, err = ReadBody(resp, 10)
		_ = resp.Body.Close()
	}
	require.ErrorAs(t, err, &failure, target)
	assert.NotContains(t, failure.Message, testSecret)
	return failure
}

func TestSendGivesCredentialPrecedenceAndDropsReservedHeaders(t *testing.T) {
	serverURL, _ := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "api_key="+testSecret+"+2&api_keys=1", r.URL.RawQuery)
		assert.Equal(t, http.Header{"X-Key": {testSecret}, "X-Team": {"second"}, "User-Agent": {"Toolgate"}, "Accept-Encoding": {"gzip"}}, r.Header)
		_, _ = io.WriteString(w, "ok")
	})
	resp, err := Send(t.Context(), localClient, http.MethodGet, serverURL+"/?api_keys=1", nil, testCredential,
		http.Header{"X-Team": {"first"}, "Upgrade": {"h2c"}}, http.Header{"x-team": {"second"}, "X-Key": {"override"}})
	require.NoError(t, err)
	defer func() { _ = resp.Body.Close() }()
	body, err := ReadBody(resp, 2)
	require.NoError(t, err)
	assert.Equal(t, "ok", string(body))
}

func TestInvalidOrDeniedRequestIsNotSent(t *testing.T) {
	serverURL, requestCount := startServer(t, func(http.ResponseWriter, *http.Request) {})
	for query := range strings.FieldsSeq(`api_key=x API_KEY=x api%5Fkey a=1;api_key=x api.key=x api+key=x api_key[]=x +api_key=x api_key%00z=x`) {
		failure := requireFailure(t.Context(), t, localClient, serverURL+"/?"+query, testCredential)
		assert.Contains(t, failure.Message, "the connection's credential", query)
		assert.Equal(t, connectors.EffectNone, failure.Effect, query)
	}

	failure := requireFailure(t.Context(), t, localClient, serverURL, connectors.Credential{Headers: http.Header{"X-Key": {testSecret + "\n"}}})
	assert.Equal(t, &connectors.Failure{Effect: connectors.EffectNone, Code: "invalid_parameters",
		Message: `The header "X-Key" has a character that HTTP does not allow, such as a line break`}, failure)

	failure = requireFailure(t.Context(), t, egress.NewClient(egress.Rules{}), serverURL, testCredential)
	assert.Equal(t, &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeEgressDenied, Message: failure.Message}, failure)
	assert.Zero(t, requestCount.Load())
}

func TestErrorAfterSendIsClassifiedAndNotResent(t *testing.T) {
	serverURL, requestCount := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/aborted":
			panic(http.ErrAbortHandler)
		case "/truncated":
			w.Header().Set("Content-Length", "5")
		case "/oversized":
			_, _ = w.Write(make([]byte, 11))
		case "/brotli":
			w.Header().Set("Content-Encoding", "br")
			_, _ = io.WriteString(w, "x")
		}
	})
	for path, expected := range map[string]connectors.Failure{
		"/aborted":   {Effect: connectors.EffectUnknown, Code: connectors.CodeDropped},
		"/truncated": {Effect: connectors.EffectUnknown, Code: connectors.CodeDropped},
		"/oversized": {Effect: connectors.EffectErrorResponse, Code: connectors.CodeTooLarge},
		"/brotli":    {Effect: connectors.EffectErrorResponse, Code: "unsupported_encoding"},
	} {
		failure := requireFailure(t.Context(), t, localClient, serverURL+path, testCredential)
		expected.Message = failure.Message
		assert.Equal(t, expected, *failure, path)
		assert.EqualValues(t, 1, requestCount.Swap(0), path)
	}
}

func TestTimeoutBeforeSendIsRetryable(t *testing.T) {
	serverURL, requestCount := startServer(t, func(http.ResponseWriter, *http.Request) {})
	ctx, cancel := context.WithDeadline(t.Context(), time.Unix(0, 0))
	defer cancel()
	failure := requireFailure(ctx, t, localClient, serverURL, testCredential)
	assert.Equal(t, &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeTimeout, Retryable: true, Message: failure.Message}, failure)
	assert.Zero(t, requestCount.Load())
}

func TestSentRequestNeverMapsToEffectNone(t *testing.T) {
	for _, code := range []string{egress.CodeInvalidRequest, egress.CodeDenied, egress.CodeUnreachable, egress.CodeTimeout, egress.CodeDropped} {
		assert.Equal(t, &connectors.Failure{Effect: connectors.EffectUnknown, Code: code}, ToFailure(&egress.Error{Code: code, RequestSent: true}))
	}
}

func TestUnmappedErrorHasUnknownEffect(t *testing.T) {
	for _, err := range []error{errors.New("unexpected"), context.Canceled, io.ErrUnexpectedEOF, &egress.Error{}, &egress.Error{Code: "unlisted_code"}} {
		failure := ToFailure(err)
		assert.Equal(t, connectors.EffectUnknown, failure.Effect, "%#v", err)
		assert.False(t, failure.Retryable, "%#v", err)
	}
}

func TestWrappedErrorIsMapped(t *testing.T) {
	failure := ToFailure(fmt.Errorf("context: %w", &egress.Error{Code: egress.CodeUnreachable}))
	assert.Equal(t, &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeUnreachable, Retryable: true}, failure)
}

func TestStatusDeterminesEffectAndChallenge(t *testing.T) {
	for effect, statuses := range map[connectors.Effect][]int{
		connectors.EffectNone:          {401},
		connectors.EffectErrorResponse: {307, 400, 403, 404, 408, 429, 500, 503},
		connectors.EffectUnknown:       {502, 504, 520, 524},
	} {
		for _, status := range statuses {
			failure := NewStatusFailure("upstream_status", status)
			assert.Equal(t, effect, failure.Effect, status)
			assert.Equal(t, status == 401, failure.CredentialRejected, status)
			assert.Equal(t, status == 408 || status == 429 || status == 503, failure.Retryable, status)
			challenge := GetChallenge(&http.Response{StatusCode: status, Header: http.Header{"Www-Authenticate": {"Bearer"}}})
			assert.Equal(t, status == 401 || status == 403, challenge != nil, status)
		}
	}
}

func TestFilterSafeHeadersDropsUnlistedHeaders(t *testing.T) {
	expected := http.Header{"Etag": {"1"}, "Ratelimit-Policy": {"2"}, "X-Ratelimit-Remaining": {"3"}}
	header := expected.Clone()
	for _, name := range []string{"Set-Cookie", "Www-Authenticate", "Mcp-Session-Id", "X-Api-Key"} {
		header.Set(name, testSecret)
	}
	assert.Equal(t, expected, FilterSafeHeaders(header))
}
