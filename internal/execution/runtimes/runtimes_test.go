package runtimes

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"log/slog"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

const toolDefinition = `{"name":"read"}`

// fakeRuntime is a local runtime that lists toolDefinition.
type fakeRuntime struct{ connectors.Runtime }

func (fakeRuntime) GetSchedulingOptions() (options connectors.SchedulingOptions) { return options }
func (fakeRuntime) ListSecretKeys() []string                                     { return nil }
func (fakeRuntime) ListTools(context.Context, connectors.Credential) ([]jsontext.Value, error) {
	return []jsontext.Value{jsontext.Value(toolDefinition)}, nil
}

// fakeProcessPool has fixed slots, and records the calls of Stop and DrainIfStale.
type fakeProcessPool struct {
	connectors.ProcessPool
	slots           []connectors.Slot
	stoppedIDs      []ids.UUID
	checkedRuntimes []connectors.Runtime
}

func (p *fakeProcessPool) ListSlots() []connectors.Slot { return slices.Clone(p.slots) }
func (p *fakeProcessPool) Stop(slotID ids.UUID)         { p.stoppedIDs = append(p.stoppedIDs, slotID) }
func (p *fakeProcessPool) DrainIfStale(_ connectors.Slot, runtime connectors.Runtime, _ connectors.Credential) {
	p.checkedRuntimes = append(p.checkedRuntimes, runtime)
}

// fixture has two workers. remote serves the pinned queue "gpu" and has one slot, and local has none.
type fixture struct {
	t             *testing.T
	admin         access.Actor
	local, remote *Service
	processes     *fakeProcessPool // of remote
	slot          connectors.Slot
	deliveryErr   error // if set, no command is delivered
}

func newFixture(t *testing.T) *fixture {
	pool := testdb.NewPool(t)
	keys := testdb.OpenKeys(t, pool)
	f := &fixture{t: t, admin: testdb.CreateCompany(t, pool)}
	services := catalog.New(catalog.Config{Pool: pool, Keys: keys, Limits: limits.NewDefault(), Kinds: connectors.NewRegistry(connectors.Kind{
		Transport: "local_stdio", ApplicationType: "mcp_stdio",
		Open: func(connectors.Connection) (connectors.Upstream, error) { return fakeRuntime{}, nil },
	})})
	connection, err := services.Connections.Create(t.Context(), f.admin, catalog.NewConnection{Transport: "local_stdio", ConnectionFields: catalog.ConnectionFields{
		Name: "Files", Status: "active", Enabled: true, AuthKind: "none", Config: jsontext.Value(`{"taskQueue":"gpu"}`),
	}})
	require.NoError(t, err)
	grantID, err := db.QueryValue[ids.UUID](t.Context(), pool, `SELECT id FROM connection_grants`)
	require.NoError(t, err)
	f.slot = connectors.Slot{ID: ids.New(), CompanyID: f.admin.CompanyID, ConnectionID: connection.ID, GrantID: grantID, Status: connectors.SlotIdle}
	f.processes = &fakeProcessPool{slots: []connectors.Slot{f.slot}}

	client := &Client{Pool: pool, Keys: keys, Workflows: f, Log: slog.New(slog.DiscardHandler)}
	f.remote = &Service{Client: client, Worker: NewWorker(pool, []string{"gpu"}), Processes: f.processes, Syncer: services.Syncer}
	f.local = &Service{
		Client: client, Worker: NewWorker(pool, nil), Processes: &fakeProcessPool{},
		CountDeferredCalls: func(context.Context, db.Querier, ids.UUID) (int, error) { return 3, nil },
	}
	require.NoError(t, f.remote.SendHeartbeat(t.Context()))
	return f
}

// ExecuteRuntimeCommand implements WorkflowClient. It runs the command twice, as Temporal may.
func (f *fixture) ExecuteRuntimeCommand(ctx context.Context, id ids.UUID, taskQueue string) error {
	assert.Contains(f.t, f.remote.ListTaskQueues(), taskQueue)
	if f.deliveryErr != nil {
		return f.deliveryErr
	}
	return errors.Join(f.remote.RunCommand(ctx, id), f.remote.RunCommand(ctx, id))
}

func (f *fixture) execSQL(sql string, args ...any) {
	_, err := f.local.Pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

func TestStopSlotRunsOnceOnOwningWorker(t *testing.T) {
	f := newFixture(t)
	slotID := jsonapi.ByID{ID: f.slot.ID}
	_, err := f.local.StopSlot(t.Context(), testdb.CreateCompany(t, f.local.Pool), slotID)
	assert.True(t, apierror.IsNotFound(err), "the slot belongs to another company")

	_, err = f.local.StopSlot(t.Context(), f.admin, slotID)
	require.NoError(t, err)
	assert.Equal(t, []ids.UUID{f.slot.ID}, f.processes.stoppedIDs)

	f.deliveryErr = assert.AnError
	_, err = f.local.StopSlot(t.Context(), f.admin, slotID)
	require.ErrorIs(t, err, errNoResponse)
	commandCount, err := db.QueryValue[int](t.Context(), f.local.Pool, `SELECT count(*) FROM runtime_commands`)
	require.NoError(t, err)
	assert.Zero(t, commandCount, "an undelivered command must be deleted, so that it cannot run later")
}

func TestListRemoteToolsReturnsToolsOrRemoteError(t *testing.T) {
	f := newFixture(t)
	ref := getAccountRef(f.slot)
	tools, err := f.local.ListRemoteTools(t.Context(), "gpu", ref)
	require.NoError(t, err)
	assert.Equal(t, []jsontext.Value{jsontext.Value(toolDefinition)}, tools)

	_, err = f.local.ListRemoteTools(t.Context(), "other", ref)
	require.ErrorContains(t, err, "No worker is serving the task queue other")

	ref.GrantID = ids.New()
	_, err = f.local.ListRemoteTools(t.Context(), "gpu", ref)
	require.Error(t, err)
	assert.Equal(t, "grant_revoked", apierror.From(err).Code)
	assert.Equal(t, apierror.KindConflict, apierror.From(err).Kind)
}

func TestHealthIgnoresWorkerWithExpiredLease(t *testing.T) {
	f := newFixture(t)
	getHealth := func() Health {
		health, err := f.local.GetHealth(t.Context(), f.admin, jsonapi.None{})
		require.NoError(t, err)
		return health
	}
	healthy := getHealth()
	assert.Equal(t, []any{"ok", 1, 3}, []any{healthy.Status, healthy.SlotCounts[connectors.SlotIdle], healthy.DeferredCalls})

	f.execSQL(`UPDATE runtime_workers SET lease_expires_at = now() - interval '1 second'`)
	degraded := getHealth()
	assert.Equal(t, []any{"degraded", 0}, []any{degraded.Status, degraded.SlotCounts[connectors.SlotIdle]})
	assert.Equal(t, []Queue{{Name: "gpu", Connections: 1}}, degraded.TaskQueues)

	// The first heartbeat detects the deleted rows, and the second rewrites the slots.
	f.execSQL(`DELETE FROM runtime_workers`)
	require.NoError(t, f.remote.SendHeartbeat(t.Context()))
	require.NoError(t, f.remote.SendHeartbeat(t.Context()))
	assert.Equal(t, healthy, getHealth())
}

func TestListSlotsHidesErrorOfAnotherMembersProcess(t *testing.T) {
	f := newFixture(t)
	owner := testdb.CreateMember(t, f.local.Pool, f.admin.CompanyID, access.Operator)
	otherMember := testdb.CreateMember(t, f.local.Pool, f.admin.CompanyID, access.Operator)
	f.execSQL(`UPDATE connection_grants SET kind = 'user', is_default = false, subject_user_id = $1`, owner.UserID)
	f.processes.slots[0].LastError = new("private output")
	for i, actor := range []access.Actor{otherMember, owner, f.admin} {
		slots, err := f.remote.ListSlots(t.Context(), actor, jsonapi.None{})
		require.NoError(t, err)
		assert.Equal(t, i == 0, slots[0].LastError == nil, "actor %d", i)
	}
}

func TestOutdatedProcessesAreCheckedOncePerConfigVersion(t *testing.T) {
	f := newFixture(t)
	var checked map[ids.UUID]checkedVersion
	checkTwice := func() {
		for range 2 {
			var err error
			checked, err = f.remote.stopOutdatedProcesses(t.Context(), checked)
			require.NoError(t, err)
		}
	}
	checkTwice()
	f.execSQL(`UPDATE connections SET enabled = false; UPDATE companies SET config_version = config_version + 1`)
	checkTwice()
	assert.Equal(t, []connectors.Runtime{fakeRuntime{}, nil}, f.processes.checkedRuntimes)
}

func TestFindRemovedOwnersSkipsActiveOwners(t *testing.T) {
	f := newFixture(t)
	agentID := testdb.CreateAgent(t, f.local.Pool, f.admin.CompanyID).AgentID
	ownerIDs := []ids.UUID{f.slot.ConnectionID, f.slot.GrantID, agentID}
	removedIDs, err := findRemovedOwners(t.Context(), f.local.Pool, ownerIDs)
	require.NoError(t, err)
	assert.Empty(t, removedIDs)

	f.execSQL(`UPDATE agents SET status = 'terminated'; UPDATE connection_grants SET status = 'revoked', is_default = false`)
	removedIDs, err = findRemovedOwners(t.Context(), f.local.Pool, ownerIDs)
	require.NoError(t, err)
	assert.ElementsMatch(t, []ids.UUID{f.slot.GrantID, agentID}, removedIDs)
}
