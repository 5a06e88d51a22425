package runtimes

import (
	"context"
	"slices"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

// Health summarizes the state of a company's runtimes.
type Health struct {
	Status        string         `json:"status"` // degraded if a slot is failing or a queue has no worker, and otherwise ok
	SlotCounts    map[string]int `json:"slotCounts"`
	FailingSlots  []Slot         `json:"failingSlots"`
	DeferredCalls int            `json:"deferredCalls"`
	TaskQueues    []Queue        `json:"taskQueues"`
}

// Queue is a task queue that active connections are pinned to.
type Queue struct {
	Name        string `json:"name"`
	Connections int    `json:"connections"`
	Workers     int    `json:"workers"`
}

func (s *Service) GetHealth(ctx context.Context, actor access.Actor, in jsonapi.None) (Health, error) {
	h := Health{Status: "ok", SlotCounts: map[string]int{
		connectors.SlotStarting: 0, connectors.SlotRunning: 0, connectors.SlotIdle: 0, connectors.SlotStopped: 0, connectors.SlotFailed: 0,
	}}
	slots, err := s.ListSlots(ctx, actor, in)
	if err != nil {
		return h, err
	}
	for _, slot := range slots {
		if h.SlotCounts[slot.Status]++; slot.isFailing() {
			h.FailingSlots = append(h.FailingSlots, slot)
		}
	}
	if h.DeferredCalls, err = s.CountDeferredCalls(ctx, s.Pool, actor.CompanyID); err != nil {
		return h, err
	}
	h.TaskQueues, err = db.QueryAll[Queue](ctx, s.Pool, `
		SELECT name, connections, (SELECT count(*) FROM runtime_workers WHERE name = ANY (queues) AND lease_expires_at > now()) AS workers
		FROM (SELECT config->>'taskQueue' AS name, count(*) AS connections FROM connections
			WHERE company_id = $1 AND transport = 'local_stdio' AND status = 'active' AND enabled GROUP BY 1) pinned
		WHERE name <> '' ORDER BY name`, actor.CompanyID)
	if len(h.FailingSlots) > 0 || slices.ContainsFunc(h.TaskQueues, func(q Queue) bool { return q.Workers == 0 }) {
		h.Status = "degraded"
	}
	return h, err
}

// HasWorker reports whether a live worker serves the connections that are pinned to a queue.
func HasWorker(ctx context.Context, q db.Querier, queue string) (bool, error) {
	return db.QueryValue[bool](ctx, q, `SELECT EXISTS (SELECT FROM runtime_workers WHERE $1 = ANY (queues) AND lease_expires_at > now())`, queue)
}

// HealthCheckResult is the result of a successful health check, with the connection's newest running slot, if any.
type HealthCheckResult struct {
	catalog.HealthCheckResult
	RuntimeSlot *Slot `json:"runtimeSlot"`
}

// CheckHealth runs Syncer.CheckHealth for a connection of any transport. It includes the slot only if actor may list slots.
func (s *Service) CheckHealth(ctx context.Context, actor access.Actor, in jsonapi.ByID) (out HealthCheckResult, err error) {
	if out.HealthCheckResult, err = s.Syncer.CheckHealth(ctx, actor, in); err != nil || !actor.HasPermission(access.ManageRuntime) {
		return out, err
	}
	slots, err := s.ListSlots(ctx, actor, jsonapi.None{})
	for _, slot := range slots {
		if slot.ConnectionID == in.ID && slot.ProcessID != nil {
			out.RuntimeSlot = &slot
		}
	}
	return out, err
}
