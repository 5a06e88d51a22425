package faststore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	commonpb "go.temporal.io/api/common/v1"
	"go.temporal.io/api/enums/v1"
	enumsspb "go.temporal.io/server/api/enums/v1"
	persistencespb "go.temporal.io/server/api/persistence/v1"
	"go.temporal.io/server/chasm"
	"go.temporal.io/server/common/config"
	"go.temporal.io/server/common/log"
	"go.temporal.io/server/common/metrics"
	"go.temporal.io/server/common/persistence"
	"go.temporal.io/server/common/persistence/serialization"
	temporalsql "go.temporal.io/server/common/persistence/sql"
	"go.temporal.io/server/common/persistence/sql/sqlplugin"
	"go.temporal.io/server/common/persistence/sql/sqlplugin/postgresql"
	"go.temporal.io/server/common/resolver"
	"go.temporal.io/server/schema"
	"go.temporal.io/server/service/history/tasks"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

const namespaceID = "00000000-0000-4000-8000-00000000ffff"

var epoch = time.Date(2027, 1, 1, 12, 0, 0, 123456789, time.UTC)

// createTemporalDatabase creates a database with the Temporal schema name, and no rows.
func createTemporalDatabase(t *testing.T, name, plugin string) (*pgxpool.Pool, config.SQL) {
	t.Helper()
	address := testdb.CreateDatabase(t)
	pool, err := pgxpool.New(t.Context(), address)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	statements, err := fs.ReadFile(schema.Assets(), "postgresql/v12/"+name+"/schema.sql")
	require.NoError(t, err)
	_, err = pool.Exec(t.Context(), string(statements))
	require.NoError(t, err)

	parsed, err := url.Parse(address)
	require.NoError(t, err)
	query := parsed.Query()
	return pool, config.SQL{
		PluginName: plugin, DatabaseName: strings.TrimPrefix(parsed.Path, "/"), User: query.Get("user"), ConnectProtocol: "tcp", ConnectAddr: "localhost",
		ConnectAttributes: map[string]string{"host": query.Get("host"), "port": query.Get("port"), "user": query.Get("user"), "passfile": query.Get("passfile")}, MaxConns: 4,
	}
}

// dumpTables returns the rows of every table in the database. Each of nonEmptyTables must have some.
func dumpTables(t *testing.T, pool *pgxpool.Pool, nonEmptyTables ...string) map[string][]string {
	t.Helper()
	tables, err := db.QueryValues[string](t.Context(), pool, `SELECT tablename FROM pg_tables WHERE schemaname = current_schema()`)
	require.NoError(t, err)
	rows := map[string][]string{}
	for _, table := range tables {
		rows[table], err = db.QueryValues[string](t.Context(), pool, `SELECT to_json(t)::text FROM `+table+` t ORDER BY 1`)
		require.NoError(t, err)
	}
	for _, table := range nonEmptyTables {
		require.NotEmpty(t, rows[table], table)
	}
	return rows
}

var executionTables = []string{"executions", "current_executions", "history_node", "history_tree", "transfer_tasks", "visibility_tasks", "timer_tasks"}

func newDefaultStore(t *testing.T) (*pgxpool.Pool, persistence.ExecutionStore) {
	t.Helper()
	pool, cfg := createTemporalDatabase(t, "temporal", postgresql.PluginNamePGX)
	_, err := pool.Exec(t.Context(), `INSERT INTO shards VALUES (1, 7, '', 'Proto3')`)
	require.NoError(t, err)
	stores := temporalsql.NewFactory(cfg, resolver.NewNoopResolver(), "test", log.NewNoopLogger(), metrics.NoopMetricsHandler, serialization.NewSerializer())
	t.Cleanup(stores.Close)
	store, err := stores.NewExecutionStore()
	require.NoError(t, err)
	return pool, store
}

func newFastStore(t *testing.T, pool *pgxpool.Pool, fallback persistence.ExecutionStore) *executionStore {
	t.Helper()
	committer, err := newGroupCommitter(pool.Config().ConnString())
	require.NoError(t, err)
	t.Cleanup(committer.pool.Close)
	return newExecutionStore(fallback, committer)
}

// writeRejectingStore fails each write that falls back to the default store with errDelegated.
type writeRejectingStore struct{ persistence.ExecutionStore }

var errDelegated = errors.New("delegated to the default store")

func (writeRejectingStore) CreateWorkflowExecution(context.Context, *persistence.InternalCreateWorkflowExecutionRequest) (*persistence.InternalCreateWorkflowExecutionResponse, error) {
	return nil, errDelegated
}

func (writeRejectingStore) UpdateWorkflowExecution(context.Context, *persistence.InternalUpdateWorkflowExecutionRequest) error {
	return errDelegated
}

// testRun builds the requests for a numbered workflow run.
type testRun int64

func (r testRun) getID() string { return fmt.Sprintf("00000000-0000-4000-8000-%012d", r) }

func newBlob(message proto.Message) *commonpb.DataBlob {
	data, _ := proto.Marshal(message)
	return &commonpb.DataBlob{EncodingType: enums.ENCODING_TYPE_PROTO3, Data: data}
}

func (r testRun) newState(state enumsspb.WorkflowExecutionState) *persistencespb.WorkflowExecutionState {
	return &persistencespb.WorkflowExecutionState{RunId: r.getID(), CreateRequestId: "request", State: state, Status: 1, StartTime: timestamppb.New(epoch)}
}

func (r testRun) newEvents(node int64) []*persistence.InternalAppendHistoryNodesRequest {
	return []*persistence.InternalAppendHistoryNodesRequest{{
		ShardID: 1, IsNewBranch: node == 1, BranchInfo: &persistencespb.HistoryBranch{TreeId: r.getID(), BranchId: namespaceID},
		TreeInfo: newBlob(&persistencespb.HistoryTreeInfo{Info: r.getID()}),
		Node:     persistence.InternalHistoryNode{NodeID: node, TransactionID: 10 + node, PrevTransactionID: node, Events: newBlob(timestamppb.New(epoch))},
	}}
}

func (r testRun) newTasks(step int64, timer enumsspb.TaskType) map[tasks.Category][]persistence.InternalHistoryTask {
	task := func(n int64) []persistence.InternalHistoryTask {
		return []persistence.InternalHistoryTask{{Key: tasks.NewKey(epoch, int64(r)*100+step*10+n), Blob: newBlob(&persistencespb.TimerTaskInfo{TaskType: timer, EventId: 2})}}
	}
	return map[tasks.Category][]persistence.InternalHistoryTask{tasks.CategoryTransfer: task(1), tasks.CategoryVisibility: task(2), tasks.CategoryTimer: task(3)}
}

func (r testRun) newCreateRequest(timer enumsspb.TaskType) *persistence.InternalCreateWorkflowExecutionRequest {
	state := r.newState(enumsspb.WORKFLOW_EXECUTION_STATE_RUNNING)
	return &persistence.InternalCreateWorkflowExecutionRequest{
		ShardID: 1, RangeID: 7, Mode: persistence.CreateWorkflowModeBrandNew, ArchetypeID: chasm.WorkflowArchetypeID, NewWorkflowNewEvents: r.newEvents(1),
		NewWorkflowSnapshot: persistence.InternalWorkflowSnapshot{
			NamespaceID: namespaceID, WorkflowID: r.getID(), RunID: r.getID(), ExecutionState: state, ExecutionStateBlob: newBlob(state),
			ExecutionInfoBlob: newBlob(&persistencespb.WorkflowExecutionInfo{TaskQueue: "started"}),
			NextEventID:       4, LastWriteVersion: 3, DBRecordVersion: 1, Tasks: r.newTasks(1, timer),
		},
	}
}

func (r testRun) newCloseRequest() *persistence.InternalUpdateWorkflowExecutionRequest {
	state := r.newState(enumsspb.WORKFLOW_EXECUTION_STATE_COMPLETED)
	return &persistence.InternalUpdateWorkflowExecutionRequest{
		ShardID: 1, RangeID: 7, Mode: persistence.UpdateWorkflowModeUpdateCurrent, ArchetypeID: chasm.WorkflowArchetypeID, UpdateWorkflowNewEvents: r.newEvents(4),
		UpdateWorkflowMutation: persistence.InternalWorkflowMutation{
			NamespaceID: namespaceID, WorkflowID: r.getID(), RunID: r.getID(), ExecutionState: state, ExecutionStateBlob: newBlob(state),
			ExecutionInfo: &persistencespb.WorkflowExecutionInfo{}, ExecutionInfoBlob: newBlob(&persistencespb.WorkflowExecutionInfo{TaskQueue: "ended"}),
			NextEventID: 7, LastWriteVersion: 5, DBRecordVersion: 2, Tasks: r.newTasks(2, enumsspb.TASK_TYPE_DELETE_HISTORY_EVENT),
		},
	}
}

func (r testRun) readState(t *testing.T, store persistence.ExecutionStore) string {
	response, err := store.GetWorkflowExecution(t.Context(), &persistence.GetWorkflowExecutionRequest{
		ShardID: 1, NamespaceID: namespaceID, WorkflowID: r.getID(), RunID: r.getID(), ArchetypeID: chasm.WorkflowArchetypeID,
	})
	if !assert.NoError(t, err) {
		return ""
	}
	return fmt.Sprintf("%d %d %d %x %x", response.DBRecordVersion, response.State.DBRecordVersion, response.State.NextEventID, response.State.ExecutionInfo.Data, response.State.ExecutionState.Data)
}

func TestWritesAndReadsMatchDefaultStore(t *testing.T) {
	defaultPool, delegate := newDefaultStore(t)
	fastPool, fallback := newDefaultStore(t)
	fast := newFastStore(t, fastPool, writeRejectingStore{fallback})
	var runs sync.WaitGroup
	for r := range testRun(40) {
		runs.Go(func() {
			for _, store := range []persistence.ExecutionStore{delegate, fast} {
				_, err := store.CreateWorkflowExecution(t.Context(), r.newCreateRequest(enumsspb.TASK_TYPE_WORKFLOW_RUN_TIMEOUT))
				assert.NoError(t, err)
			}
			assert.Equal(t, r.readState(t, delegate), r.readState(t, fast))
			if r%2 == 0 {
				assert.NoError(t, delegate.UpdateWorkflowExecution(t.Context(), r.newCloseRequest()))
				assert.NoError(t, fast.UpdateWorkflowExecution(t.Context(), r.newCloseRequest()))
				assert.Equal(t, r.readState(t, delegate), r.readState(t, fast))
			}
		})
	}
	runs.Wait()
	assert.Equal(t, dumpTables(t, defaultPool, executionTables...), dumpTables(t, fastPool, executionTables...))
}

func TestTimerActivityAndSignalRowsMatchDefaultStore(t *testing.T) {
	defaultPool, delegate := newDefaultStore(t)
	fastPool, fallback := newDefaultStore(t)
	first, second := newBlob(timestamppb.New(epoch)), newBlob(timestamppb.New(epoch.Add(time.Hour)))
	for _, store := range []persistence.ExecutionStore{delegate, newFastStore(t, fastPool, writeRejectingStore{fallback})} {
		for r := range testRun(2) {
			_, err := store.CreateWorkflowExecution(t.Context(), r.newCreateRequest(0))
			require.NoError(t, err)
			update := r.newCloseRequest()
			w := &update.UpdateWorkflowMutation
			w.UpsertTimerInfos = map[string]*commonpb.DataBlob{"unchanged": first, "changed": first, "removed": first}
			w.UpsertActivityInfos = map[int64]*commonpb.DataBlob{5: first, 6: first}
			w.UpsertSignalRequestedIDs = map[string]struct{}{"signal": {}}
			require.NoError(t, store.UpdateWorkflowExecution(t.Context(), update))
			if r == 1 {
				update.UpdateWorkflowNewEvents, w.Tasks, w.DBRecordVersion = nil, nil, 3
				w.UpsertTimerInfos, w.DeleteTimerInfos = map[string]*commonpb.DataBlob{"changed": second, "both": first}, map[string]struct{}{"removed": {}, "both": {}}
				w.UpsertActivityInfos, w.DeleteActivityInfos = map[int64]*commonpb.DataBlob{5: second}, map[int64]struct{}{6: {}}
				require.NoError(t, store.UpdateWorkflowExecution(t.Context(), update))
			}
		}
	}
	tables := []string{"executions", "timer_info_maps", "activity_info_maps", "signals_requested_sets"}
	assert.Equal(t, dumpTables(t, defaultPool, tables...), dumpTables(t, fastPool, tables...))
}

func TestWriteNearDeadlineFailsUnambiguously(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), minRemainingTime/2)
	defer cancel()
	unsupported := testRun(1).newCloseRequest()
	unsupported.UpdateWorkflowMutation.ClearBufferedEvents = true
	err := newExecutionStore(writeRejectingStore{}, nil).UpdateWorkflowExecution(ctx, unsupported)
	require.ErrorIs(t, err, errWriteQueueTimeout)
	assert.False(t, persistence.OperationPossiblySucceeded(err))
}

func TestFailedConditionWritesNothingAndReturnsDefaultStoreError(t *testing.T) {
	pool, delegate := newDefaultStore(t)
	fast, withoutFallback := newFastStore(t, pool, delegate), newFastStore(t, pool, writeRejectingStore{delegate})
	_, err := fast.CreateWorkflowExecution(t.Context(), testRun(1).newCreateRequest(0))
	require.NoError(t, err)
	before := dumpTables(t, pool, executionTables...)

	duplicate, lostShard, stale, lostShardUpdate := testRun(2).newCreateRequest(0), testRun(3).newCreateRequest(0), testRun(1).newCloseRequest(), testRun(1).newCloseRequest()
	duplicate.NewWorkflowSnapshot.WorkflowID = testRun(1).getID()
	lostShard.RangeID, lostShardUpdate.RangeID = 6, 6
	stale.UpdateWorkflowMutation.DBRecordVersion = 3
	attemptWrites := func(store persistence.ExecutionStore) []error {
		_, duplicateErr := store.CreateWorkflowExecution(t.Context(), duplicate)
		_, lostErr := store.CreateWorkflowExecution(t.Context(), lostShard)
		return []error{duplicateErr, lostErr, store.UpdateWorkflowExecution(t.Context(), stale), store.UpdateWorkflowExecution(t.Context(), lostShardUpdate)}
	}
	assert.Equal(t, []error{errDelegated, errDelegated, errDelegated, errDelegated}, attemptWrites(withoutFallback))
	assert.Equal(t, before, dumpTables(t, pool, executionTables...))

	errs := attemptWrites(fast)
	assert.IsType(t, &persistence.CurrentWorkflowConditionFailedError{}, errs[0])
	assert.IsType(t, &persistence.ShardOwnershipLostError{}, errs[1])
	assert.IsType(t, &persistence.WorkflowConditionFailedError{}, errs[2])
	assert.IsType(t, &persistence.ShardOwnershipLostError{}, errs[3])
	_, err = fast.GetWorkflowExecution(t.Context(), &persistence.GetWorkflowExecutionRequest{ShardID: 1, NamespaceID: namespaceID, WorkflowID: testRun(3).getID(), RunID: testRun(3).getID()})
	assert.ErrorContains(t, err, "not found", "a run that was never committed must not be cached")
}

func TestTaskTimeoutIsDeletedOnlyWhenTaskCompletes(t *testing.T) {
	pool, delegate := newDefaultStore(t)
	fast := newFastStore(t, pool, writeRejectingStore{delegate})
	workflowClosed, taskPending, taskCompleted := testRun(1).newCloseRequest(), testRun(2).newCloseRequest(), testRun(3).newCloseRequest()
	taskPending.UpdateWorkflowMutation.ExecutionState.State = enumsspb.WORKFLOW_EXECUTION_STATE_RUNNING
	taskPending.UpdateWorkflowMutation.ExecutionInfo.WorkflowTaskScheduledEventId = 2
	taskCompleted.UpdateWorkflowMutation.ExecutionState.State = enumsspb.WORKFLOW_EXECUTION_STATE_RUNNING
	for i, update := range []*persistence.InternalUpdateWorkflowExecutionRequest{workflowClosed, taskPending, taskCompleted} {
		_, err := fast.CreateWorkflowExecution(t.Context(), testRun(i+1).newCreateRequest(enumsspb.TASK_TYPE_WORKFLOW_TASK_TIMEOUT))
		require.NoError(t, err)
		require.NoError(t, fast.UpdateWorkflowExecution(t.Context(), update))
	}
	remainingIDs, err := db.QueryValues[int](t.Context(), pool, `SELECT task_id FROM timer_tasks ORDER BY 1`)
	require.NoError(t, err)
	assert.Equal(t, []int{123, 213, 223, 323}, remainingIDs)
}

func TestVisibilityRowsMatchDefaultPlugin(t *testing.T) {
	var dumps []map[string][]string
	for _, plugin := range []string{postgresql.PluginNamePGX, VisibilityPlugin} {
		pool, cfg := createTemporalDatabase(t, "visibility", plugin)
		store, err := temporalsql.NewSQLDB(sqlplugin.DbKindVisibility, &cfg, resolver.NewNoopResolver(), log.NewNoopLogger(), metrics.NoopMetricsHandler)
		require.NoError(t, err)
		t.Cleanup(func() { _ = store.Close() })
		if grouped, ok := store.(*visibilityDB); ok {
			require.NoError(t, grouped.delegateDB.Close()) // makes any fallback fail
		}
		var writes sync.WaitGroup
		for r := range testRun(30) {
			started := sqlplugin.VisibilityRow{
				NamespaceID: namespaceID, RunID: r.getID(), WorkflowTypeName: "Invocation", WorkflowID: "id", StartTime: epoch, ExecutionTime: epoch.Add(time.Second),
				Status: 1, Encoding: "Proto3", TaskQueue: "queue", RootWorkflowID: "root", RootRunID: "root run", Version: 1,
			}
			closed := started
			closed.Status, closed.Version, closed.CloseTime, closed.Memo, closed.ParentWorkflowID = 2, 2, new(epoch.Add(time.Minute)), []byte{1}, new("parent")
			closed.HistoryLength, closed.HistorySizeBytes, closed.ExecutionDuration, closed.StateTransitionCount = new(int64(1)), new(int64(2)), new(int64(3)), new(int64(4))
			closed.SearchAttributes = &sqlplugin.VisibilitySearchAttributes{"Keyword01": "wiki.read", "Datetime01": epoch}
			writes.Go(func() {
				_, err := store.InsertIntoVisibility(t.Context(), &started)
				assert.NoError(t, err)
			})
			if r%3 > 0 {
				writes.Go(func() {
					_, err := store.ReplaceIntoVisibility(t.Context(), &closed)
					assert.NoError(t, err)
				})
			}
		}
		writes.Wait()
		dumps = append(dumps, dumpTables(t, pool, "executions_visibility"))
	}
	assert.Equal(t, dumps[0], dumps[1])
}
