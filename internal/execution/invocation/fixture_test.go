package invocation

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

const testTimeout = time.Minute

// fakeUpstream is a runtime that records its calls. Tests set its fields before the step that reads them.
type fakeUpstream struct {
	onCall       func() error
	onReserve    func() *connectors.Delay // runs between the decision and the claim
	scheduling   connectors.SchedulingOptions
	deduplicates bool

	mutex sync.Mutex
	calls []connectors.Call
}

func (*fakeUpstream) GetDestination() string                               { return "fake" }
func (*fakeUpstream) ListDeclaredTools() []jsontext.Value                  { return nil }
func (*fakeUpstream) ListSecretKeys() []string                             { return nil }
func (u *fakeUpstream) GetSchedulingOptions() connectors.SchedulingOptions { return u.scheduling }
func (u *fakeUpstream) SupportsIdempotencyKeys() bool                      { return u.deduplicates }

func (*fakeUpstream) ListTools(context.Context, connectors.Credential) ([]jsontext.Value, error) {
	return []jsontext.Value{
		jsontext.Value(`{"name":"get_flag","inputSchema":{"type":"object"},"annotations":{"readOnlyHint":true}}`),
		jsontext.Value(`{"name":"update_flag","inputSchema":{"type":"object"}}`),
	}, nil
}

func (u *fakeUpstream) Reserve(context.Context, connectors.Credential) (connectors.Upstream, func(), *connectors.Delay) {
	if u.onReserve != nil {
		return u, func() {}, u.onReserve()
	}
	return u, func() {}, nil
}

func (u *fakeUpstream) Call(_ context.Context, call connectors.Call) (jsontext.Value, error) {
	u.mutex.Lock()
	u.calls = append(u.calls, call)
	u.mutex.Unlock()
	if u.onCall != nil {
		return call.Arguments, u.onCall()
	}
	return call.Arguments, nil
}

func (u *fakeUpstream) getCalls() []connectors.Call {
	u.mutex.Lock()
	defer u.mutex.Unlock()
	return slices.Clone(u.calls)
}

// fakeWorkflowClient runs a call's first step synchronously in place of a workflow, and records signals.
type fakeWorkflowClient struct {
	executor *Executor
	startErr error

	mutex   sync.Mutex
	signals []Signal
}

func (*fakeWorkflowClient) SignalChannel(context.Context, ids.UUID) error { return nil }

func (c *fakeWorkflowClient) StartInvocation(ctx context.Context, call Ref) error {
	if c.startErr != nil {
		return c.startErr
	}
	_, err := c.executor.RunStep(ctx, call.ID, c.executor.Decide)
	return err
}

func (c *fakeWorkflowClient) SignalInvocation(_ context.Context, _ Ref, signal Signal) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.signals = append(c.signals, signal)
	return nil
}

// fixture is a Components on its own database, with a company whose agent may call the tools of a fakeUpstream.
type fixture struct {
	Config
	Components
	t            *testing.T
	upstream     *fakeUpstream
	workflows    *fakeWorkflowClient
	owner, agent access.Actor
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	pool := testdb.NewPool(t)
	f := &fixture{t: t, upstream: &fakeUpstream{}, workflows: &fakeWorkflowClient{}, owner: testdb.CreateCompany(t, pool)}
	keys := testdb.OpenKeys(t, pool)
	tools := catalog.New(catalog.Config{Pool: pool, Keys: keys, Limits: limits.NewDefault(), Kinds: connectors.NewRegistry(connectors.Kind{
		Transport: "rest_api", ApplicationType: "rest_api", ProviderType: "rest_api", HasStaticTools: true,
		Open: func(connectors.Connection) (connectors.Upstream, error) { return f.upstream, nil },
	})})
	f.Config = Config{
		Pool: pool, Keys: keys, Snapshots: &snapshot.Cache{Pool: pool, Loader: tools.Loader}, Catalog: tools,
		Workflows: f.workflows, Hub: pubsub.NewHub(), Limits: limits.NewDefault(), Log: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	f.Components = New(f.Config)
	f.workflows.executor = f.Executor
	f.agent = f.createToken(testdb.CreateAgent(t, pool, f.owner.CompanyID))
	f.createConnection("flags")
	f.createPolicy("allow", `{}`)
	return f
}

func (f *fixture) createToken(tokenOwner access.Actor) access.Actor {
	key, err := identity.MintToken(f.t.Context(), f.Pool, tokenOwner, "test", nil)
	require.NoError(f.t, err)
	tokenOwner.TokenID = key.ID
	return tokenOwner
}

func (f *fixture) createConnection(name string) {
	_, err := f.Catalog.Connections.Create(f.t.Context(), f.owner, catalog.NewConnection{
		Transport: "rest_api", ConnectionFields: catalog.ConnectionFields{Name: name, Status: "active", Enabled: true, AuthKind: "none"},
	})
	require.NoError(f.t, err)
}

// createPolicy adds a policy for both tools. Any type but allow takes precedence over the fixture's own policy.
func (f *fixture) createPolicy(policyType, config string) {
	fields := rules.PolicyFields{
		Name: string(ids.New()), PolicyType: policyType, Enabled: true, Config: jsontext.Value(config),
		Selectors: jsontext.Value(`{"toolNames":["get_flag","update_flag"]}`),
	}
	if policyType == "allow" {
		fields.Priority = 100
	}
	_, err := (&rules.Service{Pool: f.Pool, LoadTools: f.Snapshots.LoadTools}).CreatePolicy(f.t.Context(), f.owner, rules.CreateRequest{PolicyFields: fields, Priority: &fields.Priority})
	require.NoError(f.t, err)
}

func (f *fixture) execSQL(sql string, args ...any) {
	f.t.Helper()
	_, err := f.Pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

// newRequest returns the agent's request, as authenticated now.
func (f *fixture) newRequest(scope, value string) Request {
	caller := testdb.RefreshActor(f.t, f.Pool, f.agent)
	snap, err := f.Snapshots.Get(f.t.Context(), caller)
	require.NoError(f.t, err)
	tool := snap.Catalog.FindByScope(scope)
	require.NotNil(f.t, tool, scope)
	return Request{EntryPoint: EntryPointHook, Caller: caller, Tool: tool, ToolName: scope, Arguments: fmt.Appendf(nil, `{"value":%s}`, jsonapi.MustMarshal(value))}
}

func (f *fixture) newWrite(value string) Request { return f.newRequest("flags.update_flag", value) }

func (f *fixture) submitRequest(request Request) *Handle {
	f.t.Helper()
	handle, err := f.Submitter.Submit(f.t.Context(), request)
	require.NoError(f.t, err)
	f.t.Cleanup(handle.Close)
	require.NoError(f.t, handle.reloadInvocation(f.t.Context()))
	return handle
}

func (f *fixture) submitWrite(value string) *Handle { return f.submitRequest(f.newWrite(value)) }

// admitWrite commits a pending call and runs no step.
func (f *fixture) admitWrite(value string) (id string) {
	c, err := f.Submitter.newCall(f.newWrite(value))
	require.NoError(f.t, err)
	_, err = f.Store.admitCall(f.t.Context(), c)
	require.NoError(f.t, err)
	return c.ID
}

func (f *fixture) mustLoadCall(id string) *call {
	c, err := f.Store.loadCall(f.t.Context(), id, true)
	require.NoError(f.t, err)
	return c
}

// loadAndAuthorize loads and authorizes a call, as a step does before its transition.
func (f *fixture) loadAndAuthorize(id string) (*call, authorizationResult) {
	c := f.mustLoadCall(id)
	auth, err := f.Authorizer.authorizeCall(f.t.Context(), c)
	require.NoError(f.t, err)
	c.authorizedVersion = auth.configVersion
	return c, auth
}

// claimWrite returns a call that is claimed and not sent, as after a crash.
func (f *fixture) claimWrite(value string) *call {
	c, auth := f.loadAndAuthorize(f.admitWrite(value))
	require.NoError(f.t, f.Store.claimCall(f.t.Context(), c, auth))
	return c
}

func (f *fixture) runStep(id string, step func(context.Context, string) (ActivityResult, error)) ActivityResult {
	f.t.Helper()
	result, err := f.Executor.RunStep(f.t.Context(), id, step)
	require.NoError(f.t, err)
	return result
}

func (f *fixture) approveCall(actor access.Actor, id string) {
	f.t.Helper()
	require.NoError(f.t, f.Approvals.Approve(f.t.Context(), actor, id, "", nil, nil))
}

// advanceClock moves a call's deadlines into the past by elapsed.
func (f *fixture) advanceClock(id string, elapsed time.Duration) {
	f.execSQL(`UPDATE invocations SET due_at = due_at - $2::interval WHERE id = $1`, id, elapsed)
}

func (f *fixture) revokeToken() {
	f.execSQL(`UPDATE tokens SET revoked_at = now() WHERE id = $1`, f.agent.TokenID)
}

// requireState checks a call's stored status and error code, and its audit actions in order. A completed call must have one delivery.
func (f *fixture) requireState(id string, status Status, errorCode string, actions ...string) *Invocation {
	f.t.Helper()
	ctx := f.t.Context()
	inv, err := f.Store.Find(ctx, f.owner.CompanyID, id)
	require.NoError(f.t, err)
	require.Equal(f.t, status, inv.Status, "error code %q", inv.ErrorCode)
	require.Equal(f.t, errorCode, inv.ErrorCode)
	audited, err := db.QueryValue[[]string](ctx, f.Pool, `SELECT array_agg(replace(action, 'tool_gateway.', '') ORDER BY seq) FROM audit_events WHERE entity_id = $1`, id)
	require.NoError(f.t, err)
	require.Equal(f.t, actions, audited)
	deliveryCount, err := db.QueryValue[int](ctx, f.Pool, `SELECT count(*) FROM deliveries WHERE invocation_id = $1`, id)
	require.NoError(f.t, err)
	require.Equal(f.t, status.IsTerminal() && errorCode != CodeUnavailable, deliveryCount == 1, "%d deliveries", deliveryCount)
	return inv
}

func (f *fixture) getActionRequestStatus(id string) string {
	status, err := db.QueryValue[string](f.t.Context(), f.Pool, `SELECT status FROM action_requests WHERE invocation_id = $1`, id)
	require.NoError(f.t, err)
	return status
}

// waitUntilSQL polls a boolean query.
func (f *fixture) waitUntilSQL(sql string, args ...any) {
	f.t.Helper()
	require.Eventually(f.t, func() bool {
		isTrue, _ := db.QueryValue[bool](f.t.Context(), f.Pool, sql, args...)
		return isTrue
	}, testTimeout, 10*time.Millisecond, sql)
}
