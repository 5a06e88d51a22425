package mcphttp

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

func newTestKind(instanceLimits limits.Limits) connectors.Kind {
	return NewKind(egress.NewClient(egress.Rules{Local: true}), instanceLimits)
}

// fixture is a connection to a server that records the JSON-RPC method of each request.
type fixture struct {
	connectors.Upstream
	t          *testing.T
	connection connectors.Connection

	mu            sync.Mutex
	handler       http.Handler
	methods       []string
	deleteHeaders []http.Header // one entry per DELETE request
	remoteAddrs   map[string]bool
}

func newFixture(t *testing.T, kind connectors.Kind, handler http.Handler, extraConfig string) *fixture {
	f := &fixture{t: t, handler: handler, remoteAddrs: map[string]bool{}}
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)
	f.connection = connectors.Connection{ID: ids.New(), Config: fmt.Appendf(nil, `{"url":%q%s}`, server.URL, extraConfig)}
	var err error
	f.Upstream, err = kind.Open(f.connection)
	require.NoError(t, err)
	return f
}

func (f *fixture) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	method := peekMessage(r).Method
	f.mu.Lock()
	if f.remoteAddrs[r.RemoteAddr] = true; r.Method == http.MethodDelete {
		f.deleteHeaders = append(f.deleteHeaders, r.Header)
	} else {
		f.methods = append(f.methods, method)
	}
	handler := f.handler
	f.mu.Unlock()
	handler.ServeHTTP(w, r)
}

func peekMessage(r *http.Request) (m mcpwire.Message) {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	_ = json.Unmarshal(body, &m)
	return m
}

func (f *fixture) setHandler(handler http.Handler) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.handler = handler
}

// drainMethods returns and clears the recorded methods.
func (f *fixture) drainMethods() (methods []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	methods, f.methods = f.methods, nil
	return methods
}

func (f *fixture) requireSuccess(call connectors.Call) string {
	f.t.Helper()
	result, err := f.Call(f.t.Context(), call)
	require.NoError(f.t, err)
	return string(result)
}

func (f *fixture) requireFailure(call connectors.Call) (failure *connectors.Failure) {
	f.t.Helper()
	_, err := f.Call(f.t.Context(), call)
	require.ErrorAs(f.t, err, &failure)
	return failure
}

// newLegacyServer returns a legacy server with one session. It serves the handshake, and passes all other requests to handler.
func newLegacyServer(handler func(w http.ResponseWriter, r *http.Request, m mcpwire.Message)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch m := peekMessage(r); m.Method {
		case "server/discover":
			http.Error(w, "Bad Request", http.StatusBadRequest)
		case "initialize":
			w.Header().Set(mcpproto.SessionHeader, "session")
			writeResult(w, m, `{"protocolVersion":"2025-06-18"}`)
		case "notifications/initialized":
			w.WriteHeader(http.StatusAccepted)
		default:
			handler(w, r, m)
		}
	}
}

func writeResult(w http.ResponseWriter, m mcpwire.Message, result string) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.MarshalWrite(w, mcpwire.Message{JSONRPC: "2.0", ID: m.ID, Result: jsontext.Value(result)})
}
