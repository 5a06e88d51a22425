package connectors

import (
	"context"
	"time"

	"toolgate/internal/platform/ids"
)

// ProcessPool supervises the stdio processes of one worker.
type ProcessPool interface {
	// ListSlots returns a copy of every slot.
	ListSlots() []Slot
	// StopIdleProcesses stops the processes whose idle timeout has passed. It calls onToolsChanged,
	// which must not block, for each process in use whose tools may have changed.
	StopIdleProcesses(onToolsChanged func(context.Context, Slot))
	// DrainIfStale drains the slot's process unless runtime and credential would start an identical one. runtime may be nil.
	DrainIfStale(slot Slot, runtime Runtime, credential Credential)
	// Stop terminates a slot's processes without waiting for their calls, and returns after they have exited.
	Stop(slotID ids.UUID)
	// RemoveUnusedDirs deletes stale temporary directories, and the home directories of the owners that findRemoved selects.
	RemoveUnusedDirs(findRemoved func(ownerIDs []ids.UUID) ([]ids.UUID, error)) error
	// Close stops every process, and prevents new ones from starting.
	Close()
}

// Values of Slot.Status.
const (
	SlotStarting = "starting"
	SlotRunning  = "running" // calls are in flight
	SlotIdle     = "idle"
	SlotStopped  = "stopped"
	SlotFailed   = "failed"
)

// Slot tracks the process of one connection, identity and caller on one worker. It persists across process restarts.
type Slot struct {
	ID           ids.UUID `json:"id"`
	CompanyID    ids.UUID `json:"companyId"`
	ConnectionID ids.UUID `json:"connectionId"`
	GrantID      ids.UUID `json:"grantId"`
	TemplateID   string   `json:"templateId"`

	SessionScope string  `json:"sessionScope"`
	Caller       *Caller `json:"caller"` // null for tool discovery, and for sessionScope shared

	Status       string  `json:"status"`
	HealthStatus string  `json:"healthStatus"` // "error" from a failure until the next successful start
	LastError    *string `json:"lastError"`
	ProcessID    *int    `json:"processId"`
	InFlight     int     `json:"inFlight"`
	Starts       int     `json:"starts"`
	Failures     int     `json:"failures"` // consecutive

	StartedAt      *time.Time `json:"startedAt"`
	LastUsedAt     *time.Time `json:"lastUsedAt"`
	IdleDeadlineAt *time.Time `json:"idleDeadlineAt"`
	StoppedAt      *time.Time `json:"stoppedAt"`
	RetryAt        *time.Time `json:"retryAt"` // the end of the back-off
}

// GetOwner returns the slot's caller, or the zero Caller if it has none.
func (s Slot) GetOwner() Caller {
	if s.Caller == nil {
		return Caller{}
	}
	return *s.Caller
}

// IsDiscovery reports whether the slot's process only lists tools.
func (s Slot) IsDiscovery() bool {
	return s.Caller == nil && s.SessionScope == SessionScopeCaller
}
