// Package runtimes supervises a worker's stdio processes, and lets any replica list and control the processes of any worker.
package runtimes

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Service supervises this worker's processes, and lists and controls the slots of all workers.
type Service struct {
	*Client
	Worker    *Worker
	Processes connectors.ProcessPool
	Syncer    *catalog.Syncer
	// CountDeferredCalls returns the number of a company's invocations that are waiting for a runtime.
	CountDeferredCalls func(ctx context.Context, q db.Querier, companyID ids.UUID) (int, error)

	reportMu      sync.Mutex
	reportedSlots map[ids.UUID]string // the JSON last written to runtime_slots, by slot ID
}

// Worker identifies this process among the workers, and provides the callbacks of its process pool.
type Worker struct {
	pool         db.Querier
	id           ids.UUID
	host         string
	pinnedQueues []string
	slotsChanged chan struct{}
}

// NewWorker returns a worker that also serves the connections pinned to pinnedQueues.
func NewWorker(pool db.Querier, pinnedQueues []string) *Worker {
	host, _ := os.Hostname() // used only for display
	return &Worker{pool: pool, id: ids.New(), host: host, pinnedQueues: pinnedQueues, slotsChanged: make(chan struct{}, 1)}
}

// NotifySlotsChanged signals Supervise to report the slots. It does not block.
func (w *Worker) NotifySlotsChanged() {
	select {
	case w.slotsChanged <- struct{}{}:
	default:
	}
}

// IsQueueName reports whether name is a valid name for a pinned queue.
func IsQueueName(name string) bool { return jsonapi.KeyPattern.MatchString(name) && len(name) <= 100 }

// GetPinnedQueue returns the Temporal task queue for the pinned queue name.
func GetPinnedQueue(name string) string { return "toolgate-pinned-" + name }

func getWorkerQueue(workerID ids.UUID) string { return "toolgate-worker-" + string(workerID) }

// GetQueue returns the Temporal task queue that only this worker serves.
func (w *Worker) GetQueue() string { return getWorkerQueue(w.id) }

// ListTaskQueues returns the Temporal task queues that this worker must poll for its runtimes.
func (s *Service) ListTaskQueues() []string {
	queues := []string{s.Worker.GetQueue()}
	for _, name := range s.Worker.pinnedQueues {
		queues = append(queues, GetPinnedQueue(name))
	}
	return queues
}

const (
	superviseInterval = 2 * time.Second
	// workerLease is how long a worker's slots and queues remain valid after its last report.
	workerLease = 20 * time.Second
)

// Supervise reports this worker's slots and stops idle and outdated processes until ctx ends. It then stops all processes.
// Calls never wait for it, and it sends no query while the worker has no slots and no pinned queues.
func (s *Service) Supervise(ctx context.Context) {
	var backgroundTasks sync.WaitGroup
	defer backgroundTasks.Wait()
	defer s.deregisterWorker()
	backgroundTasks.Go(func() { s.runDirCleanup(ctx) })
	checked := map[ids.UUID]checkedVersion{}
	for tick := time.Tick(superviseInterval); ; {
		var err error
		select {
		case <-ctx.Done():
			return
		case <-s.Worker.slotsChanged:
			err = s.reportSlots(ctx, false)
		case <-tick:
			checked, err = s.stopOutdatedProcesses(ctx, checked)
			s.Processes.StopIdleProcesses(func(processCtx context.Context, slot connectors.Slot) {
				backgroundTasks.Go(func() { s.refreshCatalog(processCtx, slot) })
			})
			err = errors.Join(err, s.SendHeartbeat(ctx))
		}
		if err != nil && ctx.Err() == nil {
			s.Log.Warn("failed to supervise runtime slots", "error", err)
		}
	}
}

// refreshCatalog refreshes the slot's connection after its server has restarted or sent tools/list_changed.
func (s *Service) refreshCatalog(ctx context.Context, slot connectors.Slot) {
	if err := s.Syncer.RefreshInBackground(ctx, catalog.ConnectionRef{CompanyID: slot.CompanyID, ConnectionID: slot.ConnectionID}); err != nil && ctx.Err() == nil {
		s.Log.Warn("failed to refresh the catalog", "connection", slot.ConnectionID, "error", err)
	}
}

// checkedVersion identifies the process and the config version with which a slot was last checked.
type checkedVersion struct {
	startCount    int
	configVersion int64
}

// stopOutdatedProcesses drains each process whose connection, template, grant or secrets have changed or been removed.
func (s *Service) stopOutdatedProcesses(ctx context.Context, previous map[ids.UUID]checkedVersion) (map[ids.UUID]checkedVersion, error) {
	slots := slices.DeleteFunc(s.Processes.ListSlots(), func(slot connectors.Slot) bool { return slot.Status == connectors.SlotStopped })
	versions, err := s.loadConfigVersions(ctx, slots)
	if err != nil {
		return previous, err
	}
	checked := map[ids.UUID]checkedVersion{}
	for _, slot := range slots {
		current := checkedVersion{slot.Starts, versions[slot.CompanyID]}
		if previous[slot.ID] != current {
			runtime, credential, err := s.Syncer.ResolveRuntime(ctx, getAccountRef(slot))
			if err != nil && apierror.From(err) == nil {
				return previous, err
			}
			s.Processes.DrainIfStale(slot, runtime, credential)
		}
		checked[slot.ID] = current
	}
	return checked, nil
}

func (s *Service) loadConfigVersions(ctx context.Context, slots []connectors.Slot) (map[ids.UUID]int64, error) {
	if len(slots) == 0 {
		return nil, nil
	}
	companyIDs := make([]ids.UUID, len(slots))
	for i, slot := range slots {
		companyIDs[i] = slot.CompanyID
	}
	return db.QueryValue[map[ids.UUID]int64](ctx, s.Pool, `SELECT json_object_agg(id, config_version) FROM companies WHERE id = ANY ($1)`, companyIDs)
}

// SendHeartbeat renews this worker's lease, and reports its pinned queues and slots.
func (s *Service) SendHeartbeat(ctx context.Context) error { return s.reportSlots(ctx, true) }

// reportSlots writes the slots that have changed since the last report. With renew, it extends the worker's lease even if none has.
func (s *Service) reportSlots(ctx context.Context, renew bool) error {
	s.reportMu.Lock()
	defer s.reportMu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, workerLease)
	defer cancel()
	slots, queues := s.Processes.ListSlots(), s.Worker.pinnedQueues
	current := make(map[ids.UUID]string, len(slots))
	for _, slot := range slots {
		current[slot.ID] = string(jsonapi.MustMarshal(slot))
	}
	if maps.Equal(current, s.reportedSlots) && (!renew || len(slots)+len(queues) == 0) {
		return nil
	}

	batch := &pgx.Batch{}
	var hasSlotRows bool
	batch.Queue(`
		INSERT INTO runtime_workers (id, host, queues, lease_expires_at) VALUES ($1, $2, coalesce($3::text[], '{}'), now() + $4)
		ON CONFLICT (id) DO UPDATE SET lease_expires_at = excluded.lease_expires_at
		RETURNING EXISTS (SELECT FROM runtime_slots WHERE worker_id = $1)`, s.Worker.id, s.Worker.host, queues, workerLease,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&hasSlotRows) })
	batch.Queue(`DELETE FROM runtime_workers WHERE lease_expires_at < now() - interval '1 hour'`)
	batch.Queue(`DELETE FROM runtime_slots WHERE worker_id = $1 AND id <> ALL (coalesce($2::uuid[], '{}'))`, s.Worker.id, slices.Collect(maps.Keys(current)))
	for _, slot := range slots {
		if current[slot.ID] != s.reportedSlots[slot.ID] {
			batch.Queue(`
				INSERT INTO runtime_slots (id, company_id, connection_id, worker_id, report) VALUES ($1, $2, $3, $4, $5)
				ON CONFLICT (id) DO UPDATE SET report = excluded.report`, slot.ID, slot.CompanyID, slot.ConnectionID, s.Worker.id, current[slot.ID])
		}
	}
	if err := db.SendBatch(ctx, s.Pool, batch); err != nil {
		return err
	}
	if !hasSlotRows && len(s.reportedSlots) > 0 { // another worker deleted these rows after the lease expired, so the next report rewrites all slots
		current = nil
	}
	s.reportedSlots = current
	return nil
}

// deregisterWorker stops this worker's processes and deletes its row from runtime_workers.
func (s *Service) deregisterWorker() {
	s.Processes.Close()
	ctx, cancel := context.WithTimeout(context.Background(), superviseInterval)
	defer cancel()
	_, _ = s.Pool.Exec(ctx, `DELETE FROM runtime_workers WHERE id = $1`, s.Worker.id) // on failure, the lease expires
}

const dirCleanupInterval = 10 * time.Second

// runDirCleanup deletes this worker's unused sandbox directories until ctx ends. It queries the database only if home directories exist.
func (s *Service) runDirCleanup(ctx context.Context) {
	for tick := time.Tick(dirCleanupInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		if err := s.Processes.RemoveUnusedDirs(func(ownerIDs []ids.UUID) ([]ids.UUID, error) { return findRemovedOwners(ctx, s.Pool, ownerIDs) }); err != nil && ctx.Err() == nil {
			s.Log.Warn("failed to remove unused sandbox directories", "error", err)
		}
	}
}

// findRemovedOwners returns those of ownerIDs (connections, grants, agents and gateway tokens) that can make no more calls.
// An expired token is retained for 7 days, since one of its calls may still be waiting for approval.
func findRemovedOwners(ctx context.Context, q db.Querier, ownerIDs []ids.UUID) ([]ids.UUID, error) {
	return db.QueryValues[ids.UUID](ctx, q, `
		SELECT unnest($1::uuid[])
		EXCEPT SELECT id FROM connections WHERE id = ANY ($1) AND status <> 'archived'
		EXCEPT SELECT coalesce(authorization_id, id) FROM connection_grants WHERE connection_id = ANY ($1) AND status <> 'revoked'
		EXCEPT SELECT id FROM agents WHERE id = ANY ($1) AND status <> 'terminated'
		EXCEPT SELECT id FROM tokens WHERE id = ANY ($1) AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now() - interval '7 days')`, ownerIDs)
}
