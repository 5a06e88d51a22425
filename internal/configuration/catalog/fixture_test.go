package catalog

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/connectors/httpapi"
	"toolgate/connectors/mcphttp"
	"toolgate/internal/access"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// fakeUpstream lists the raw definitions in tools, which may be ones that no SDK would send.
type fakeUpstream struct {
	tools  []string
	err    error
	onList func()
}

func (*fakeUpstream) GetDestination() string { return "" }

func (p *fakeUpstream) ListTools(context.Context, connectors.Credential) (definitions []jsontext.Value, _ error) {
	if p.onList != nil {
		p.onList()
	}
	for _, tool := range p.tools {
		definitions = append(definitions, jsontext.Value(tool))
	}
	return definitions, p.err
}

func (*fakeUpstream) Call(context.Context, connectors.Call) (jsontext.Value, error) {
	panic("unexpected call of fakeUpstream.Call")
}

type fixture struct {
	Services
	t                          testing.TB
	secrets                    *secrets.Service
	upstream                   *fakeUpstream
	admin, member, otherMember access.Actor
}

func newFixture(t testing.TB) *fixture {
	pool := testdb.NewPool(t)
	f := &fixture{t: t, upstream: &fakeUpstream{}, admin: testdb.CreateCompany(t, pool)}
	f.member, f.otherMember = testdb.CreateMember(t, pool, f.admin.CompanyID, access.Operator), testdb.CreateMember(t, pool, f.admin.CompanyID, access.Operator)
	client, defaultLimits := egress.NewClient(egress.Rules{Local: true}), limits.NewDefault()
	open := func(connectors.Connection) (connectors.Upstream, error) { return f.upstream, nil }
	f.Services = New(Config{Pool: pool, Keys: testdb.OpenKeys(t, pool), Limits: defaultLimits, RenameProfile: renameNoProfile, Kinds: connectors.NewRegistry(
		httpapi.NewKind(client, defaultLimits), mcphttp.NewKind(client, defaultLimits),
		connectors.Kind{Transport: "scripted", ApplicationType: "mcp_http", Open: open},
		connectors.Kind{Transport: transportLocalMCP, ApplicationType: "mcp_stdio", Open: open},
		connectors.Kind{Transport: "bank", ApplicationType: "bank", BuiltInKey: "bank", ChargesCoins: true, Open: open},
	)})
	f.secrets = &secrets.Service{Pool: pool, Keys: f.Config.Keys}
	return f
}

// callWithJSON decodes the formatted body into in and calls method, as a route does.
func callWithJSON[In, Out any](f *fixture, method func(context.Context, access.Actor, In) (Out, error), actor access.Actor, in In, body string, args ...any) (out Out, err error) {
	if defaulter, ok := any(&in).(jsonapi.Defaulter); ok {
		defaulter.SetDefaults()
	}
	if err := jsonapi.Decode(fmt.Appendf(nil, body, args...), &in); err != nil {
		return out, err
	}
	return method(f.t.Context(), actor, in)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// formatOutcome returns "ok" for a nil err, the kind and code of an API error, or the text of another error.
func formatOutcome[T any](_ T, err error) string {
	if apiErr := apierror.From(err); apiErr != nil {
		return fmt.Sprint(apiErr.Kind, " ", apiErr.Code)
	} else if err != nil {
		return err.Error()
	}
	return "ok"
}

func newByID(id ids.UUID) jsonapi.ByID { return jsonapi.ByID{ID: id} }

func (f *fixture) createSecret(actor access.Actor, value string) ids.UUID {
	return must(callWithJSON(f, f.secrets.Create, actor, secrets.NewSecret{}, `{"name":%q,"value":%s}`, ids.New(), jsonapi.MustMarshal(value))).ID
}

func (f *fixture) createConnection(actor access.Actor, fields string, args ...any) (Connection, error) {
	return callWithJSON(f, f.Connections.Create, actor, NewConnection{}, `{"status":"active","enabled":true,`+fields+`}`, args...)
}

func (f *fixture) patchConnection(actor access.Actor, c Connection, body string, args ...any) (Connection, error) {
	return callWithJSON(f, f.Connections.Update, actor, jsonapi.Patch[ConnectionFields]{ByID: newByID(c.ID)}, body, args...)
}

func (f *fixture) addGrant(actor access.Actor, c Connection, body string, args ...any) (Grant, error) {
	return callWithJSON(f, f.Grants.Add, actor, NewGrant{ByID: newByID(c.ID)}, body, args...)
}

func (f *fixture) reviewEntry(actor access.Actor, entryID ids.UUID, body string, args ...any) (Entry, error) {
	return callWithJSON(f, f.Entries.Review, actor, jsonapi.Patch[Review]{ByID: newByID(entryID)}, body, args...)
}

// refreshWithTools makes the fake upstream list tools, and refreshes c.
func (f *fixture) refreshWithTools(c Connection, tools ...string) RefreshResult {
	f.upstream.tools = tools
	return must(f.Syncer.Refresh(f.t.Context(), f.admin, newByID(c.ID)))
}

func (f *fixture) loadCatalog() (c *Catalog) {
	require.NoError(f.t, db.RunInReadTx(f.t.Context(), f.Config.Pool, func(tx pgx.Tx) (err error) {
		c, err = f.Loader.Load(f.t.Context(), tx, f.admin.CompanyID)
		return err
	}))
	return c
}

// getVersionAndEventCount returns the config version and the number of audit events.
func (f *fixture) getVersionAndEventCount() [2]int64 {
	return [2]int64{testdb.RefreshActor(f.t, f.Config.Pool, f.admin).ConfigVersion, must(db.QueryValue[int64](f.t.Context(), f.Config.Pool, `SELECT count(*) FROM audit_events`))}
}

func (f *fixture) execSQL(sql string, args ...any) {
	must(f.Config.Pool.Exec(f.t.Context(), sql, args...))
}

// startSDKServer starts an MCP server from the official SDK with a page size of 3. It requires key in X-Api-Key.
func startSDKServer(t *testing.T, key string) (*mcp.Server, *httptest.Server) {
	server := mcp.NewServer(&mcp.Implementation{Name: "upstream"}, &mcp.ServerOptions{PageSize: 3})
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if actualKey := r.Header.Get("X-Api-Key"); actualKey != key {
			http.Error(w, "unknown key "+actualKey, http.StatusUnauthorized)
			return
		}
		handler.ServeHTTP(w, r)
	}))
	t.Cleanup(listener.Close)
	return server, listener
}

func addTool(server *mcp.Server, name, description string) {
	server.AddTool(&mcp.Tool{Name: name, Description: description, InputSchema: anyObjectSchema},
		func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return &mcp.CallToolResult{}, nil
		})
}

func formatKeyRef(secretID ids.UUID) string {
	return fmt.Sprintf(`"credentialRefs":[{"name":"key","secretId":%q,"placement":"header","key":"X-Api-Key"}]`, secretID)
}

const wikiFields = `"name":"Wiki","transport":"rest_api","config":{"allow":["https://wiki.example.com/api"]}`

func renameNoProfile(context.Context, pgx.Tx, Connection, string) ([]ids.UUID, error) {
	return nil, nil
}
