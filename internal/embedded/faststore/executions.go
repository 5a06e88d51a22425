package faststore

import (
	"context"
	"errors"

	"go.temporal.io/api/serviceerror"
	"go.temporal.io/server/chasm"
	"go.temporal.io/server/common/persistence"
	"go.temporal.io/server/common/persistence/client"
	"golang.org/x/sync/semaphore"
)

// NewFactoryProvider returns a provider for temporal.WithPersistenceFactoryProvider. url is the main store's database.
func NewFactoryProvider(url string) client.FactoryProviderFn {
	return func(params client.NewFactoryParams) client.Factory {
		params.DataStoreFactory = storeFactory{params.DataStoreFactory, url}
		return client.FactoryProvider(params)
	}
}

type storeFactory struct {
	persistence.DataStoreFactory
	url string
}

func (f storeFactory) NewExecutionStore() (persistence.ExecutionStore, error) {
	delegate, err := f.DataStoreFactory.NewExecutionStore()
	if err != nil {
		return nil, err
	}
	committer, err := newGroupCommitter(f.url)
	return newExecutionStore(delegate, committer), err
}

// executionStore handles workflow creation, and updates that change only timers, activities and signal IDs. It delegates everything else.
type executionStore struct {
	persistence.ExecutionStore
	committer         *groupCommitter
	newRuns           newRunCache
	fallbackSemaphore *semaphore.Weighted // bounds the concurrent writes to the default store
}

func newExecutionStore(delegate persistence.ExecutionStore, committer *groupCommitter) *executionStore {
	return &executionStore{ExecutionStore: delegate, committer: committer, fallbackSemaphore: semaphore.NewWeighted(maxFallbackWriters)}
}

func (e *executionStore) Close() {
	e.committer.pool.Close()
	e.ExecutionStore.Close()
}

func (e *executionStore) CreateWorkflowExecution(ctx context.Context, r *persistence.InternalCreateWorkflowExecutionRequest) (*persistence.InternalCreateWorkflowExecutionResponse, error) {
	w := &r.NewWorkflowSnapshot
	unsupportedCount := len(w.ActivityInfos) + len(w.TimerInfos) + len(w.ChildExecutionInfos) + len(w.RequestCancelInfos) +
		len(w.SignalInfos) + len(w.ChasmNodes) + len(w.SignalRequestedIDs)
	if unsupportedCount > 0 || r.Mode != persistence.CreateWorkflowModeBrandNew || r.ArchetypeID != chasm.WorkflowArchetypeID || !areTasksSupported(w.Tasks) {
		unsupportedCreates.Inc()
		return e.delegateCreate(ctx, r)
	}
	markCommitted := e.newRuns.add(w)
	err := e.commit(ctx, executionWrite{
		r.ShardID, r.RangeID, w.NamespaceID, w.WorkflowID, w.ExecutionState, w.ExecutionInfoBlob, w.ExecutionStateBlob,
		w.NextEventID, w.LastWriteVersion, w.DBRecordVersion, r.NewWorkflowNewEvents, w.Tasks,
	}.buildRows(insertCurrent, insertExecution))
	if err == nil {
		markCommitted()
	} else if errors.Is(err, errRolledBack) {
		rolledBackCreates.Inc()
		return e.delegateCreate(ctx, r)
	}
	return &persistence.InternalCreateWorkflowExecutionResponse{}, err
}

func (e *executionStore) UpdateWorkflowExecution(ctx context.Context, r *persistence.InternalUpdateWorkflowExecutionRequest) error {
	w := &r.UpdateWorkflowMutation
	cached := e.newRuns.evict(w.RunID)
	unsupportedCount := len(w.UpsertChildExecutionInfos) + len(w.DeleteChildExecutionInfos) + len(w.UpsertRequestCancelInfos) + len(w.DeleteRequestCancelInfos) +
		len(w.UpsertSignalInfos) + len(w.DeleteSignalInfos) + len(w.UpsertChasmNodes) + len(w.DeleteChasmNodes) + len(w.DeleteSignalRequestedIDs)
	if unsupportedCount > 0 || w.NewBufferedEvents != nil || w.ClearBufferedEvents || r.NewWorkflowSnapshot != nil ||
		r.Mode != persistence.UpdateWorkflowModeUpdateCurrent || r.ArchetypeID != chasm.WorkflowArchetypeID || !areTasksSupported(w.Tasks) {
		unsupportedUpdates.Inc()
		return e.delegateUpdate(ctx, r)
	}
	rows := executionWrite{
		r.ShardID, r.RangeID, w.NamespaceID, w.WorkflowID, w.ExecutionState, w.ExecutionInfoBlob, w.ExecutionStateBlob,
		w.NextEventID, w.LastWriteVersion, w.DBRecordVersion, r.UpdateWorkflowNewEvents, w.Tasks,
	}.buildRows(updateCurrent, updateExecution)
	rows = append(rows, buildMapRows(r.ShardID, w)...)
	if cached != nil {
		rows = append(rows, cached.buildTimeoutDeletions(r.ShardID, w)...)
	}
	err := e.commit(ctx, rows)
	if errors.Is(err, errRolledBack) {
		rolledBackUpdates.Inc()
		return e.delegateUpdate(ctx, r)
	}
	return err
}

func (e *executionStore) commit(ctx context.Context, rows []row) error {
	err := e.committer.commit(ctx, rows...)
	if err != nil && !errors.Is(err, errRolledBack) {
		return serviceerror.NewUnavailablef("commit outcome unknown: %v", err) // Temporal treats Unavailable as an unknown outcome
	}
	return err
}

func (e *executionStore) GetWorkflowExecution(ctx context.Context, r *persistence.GetWorkflowExecutionRequest) (*persistence.InternalGetWorkflowExecutionResponse, error) {
	if state := e.newRuns.getState(r); state != nil {
		return &persistence.InternalGetWorkflowExecutionResponse{State: state, DBRecordVersion: state.DBRecordVersion}, nil
	}
	return e.ExecutionStore.GetWorkflowExecution(ctx, r)
}

// The remaining methods are the only other ones that modify a run's rows, so each evicts the run.

func (e *executionStore) ConflictResolveWorkflowExecution(ctx context.Context, r *persistence.InternalConflictResolveWorkflowExecutionRequest) error {
	e.newRuns.evict(r.ResetWorkflowSnapshot.RunID)
	if r.CurrentWorkflowMutation != nil {
		e.newRuns.evict(r.CurrentWorkflowMutation.RunID)
	}
	return e.ExecutionStore.ConflictResolveWorkflowExecution(ctx, r)
}

func (e *executionStore) SetWorkflowExecution(ctx context.Context, r *persistence.InternalSetWorkflowExecutionRequest) error {
	e.newRuns.evict(r.SetWorkflowSnapshot.RunID)
	return e.ExecutionStore.SetWorkflowExecution(ctx, r)
}

func (e *executionStore) DeleteWorkflowExecution(ctx context.Context, r *persistence.DeleteWorkflowExecutionRequest) error {
	e.newRuns.evict(r.RunID)
	return e.ExecutionStore.DeleteWorkflowExecution(ctx, r)
}
