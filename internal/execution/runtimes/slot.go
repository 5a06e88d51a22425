package runtimes

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Slot is a connectors.Slot with the details of its connection, caller and worker.
type Slot struct {
	connectors.Slot
	ConnectionName  string   `json:"connectionName"`
	CallerTokenName string   `json:"callerTokenName"` // set if the caller is a gateway token
	Sandbox         string   `json:"sandbox"`         // on or off, from the template
	ApplicationID   ids.UUID `json:"applicationId"`
	OwnerUserID     ids.UUID `json:"ownerUserId"` // set for a personal grant
	WorkerID        ids.UUID `json:"workerId"`
	Host            string   `json:"host"`
}

// loadSlots returns the slots of a company's connections on all live workers, oldest first.
func loadSlots(ctx context.Context, q db.Querier, companyID ids.UUID) ([]Slot, error) {
	rows, _ := q.Query(ctx, `
		SELECT s.report, c.name, c.application_id, g.subject_user_id, w.id, w.host, coalesce(t.name, ''),
			CASE template.sandbox WHEN '"off"' THEN 'off' ELSE 'on' END
		FROM runtime_slots s JOIN runtime_workers w ON w.id = s.worker_id JOIN connections c ON c.id = s.connection_id
			LEFT JOIN connection_grants g ON g.id = (s.report->>'grantId')::uuid
			LEFT JOIN stdio_templates template ON template.company_id = s.company_id AND template.template_id = s.report->>'templateId'
			LEFT JOIN tokens t ON t.id = (s.report->'caller'->>'tokenId')::uuid
		WHERE s.company_id = $1 AND w.lease_expires_at > now() ORDER BY s.id`, companyID)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (s Slot, err error) {
		err = row.Scan(&s.Slot, &s.ConnectionName, &s.ApplicationID, &s.OwnerUserID, &s.WorkerID, &s.Host, &s.CallerTokenName, &s.Sandbox)
		return s, err
	})
}

// ListFailingSlots returns the slots whose process has failed and has not started successfully since.
func ListFailingSlots(ctx context.Context, q db.Querier, companyID ids.UUID) ([]Slot, error) {
	slots, err := loadSlots(ctx, q, companyID)
	return slices.DeleteFunc(slots, func(s Slot) bool { return !s.isFailing() }), err
}

func (s Slot) isFailing() bool { return s.HealthStatus == "error" }

// ListSlots lists the company's slots. This worker's are current, and other workers' are from their last report.
func (s *Service) ListSlots(ctx context.Context, actor access.Actor, _ jsonapi.None) ([]Slot, error) {
	if err := s.reportSlots(ctx, false); err != nil {
		return nil, err
	}
	slots, err := loadSlots(ctx, s.Pool, actor.CompanyID)
	for i, slot := range slots {
		if !actor.CanSee(slot.OwnerUserID) {
			slots[i].LastError = nil // it contains output of a process that runs with another user's credentials
		}
	}
	return slots, err
}

type SlotList struct {
	RuntimeSlots []Slot `json:"runtimeSlots"`
}

// GetSlotList returns the result of ListSlots as a JSON object.
func (s *Service) GetSlotList(ctx context.Context, actor access.Actor, in jsonapi.None) (list SlotList, err error) {
	list.RuntimeSlots, err = s.ListSlots(ctx, actor, in)
	return list, err
}

func (s *Service) findSlot(ctx context.Context, actor access.Actor, id ids.UUID) (Slot, error) {
	slots, err := s.ListSlots(ctx, actor, jsonapi.None{})
	if err != nil {
		return Slot{}, err
	}
	if index := slices.IndexFunc(slots, func(slot Slot) bool { return slot.ID == id }); index >= 0 {
		return slots[index], nil
	}
	return Slot{}, apierror.NotFound("Runtime slot")
}

// StopSlot terminates a slot's process without waiting for its calls. The next call starts a new process.
func (s *Service) StopSlot(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Slot, error) {
	return s.controlSlot(ctx, actor, in.ID, actionStop)
}

// RestartSlot terminates a slot's process and starts a new one immediately, ignoring any backoff.
func (s *Service) RestartSlot(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Slot, error) {
	return s.controlSlot(ctx, actor, in.ID, actionRestart)
}

func (s *Service) controlSlot(ctx context.Context, actor access.Actor, id ids.UUID, action string) (Slot, error) {
	slot, err := s.findSlot(ctx, actor, id)
	if err != nil {
		return slot, err
	}
	if _, err := audit.RecordEvent(ctx, s.Pool, actor, slot.newAuditEvent(action+"_requested", nil)); err != nil {
		return slot, err
	}
	cmd := command{Action: action, SlotID: id, Caller: slot.GetOwner(), AccountRef: getAccountRef(slot.Slot)}
	if slot.WorkerID == s.Worker.id {
		_, err = s.executeCommand(ctx, cmd)
	} else {
		_, err = s.sendCommand(ctx, getWorkerQueue(slot.WorkerID), cmd)
	}
	if err != nil {
		return slot, err
	}
	return s.findSlot(ctx, actor, id)
}

func getAccountRef(slot connectors.Slot) catalog.AccountRef {
	return catalog.AccountRef{CompanyID: slot.CompanyID, ConnectionID: slot.ConnectionID, GrantID: slot.GrantID}
}

// slotDetails is the detail of an audit event about a slot. It contains the names of secret variables, never their values.
type slotDetails struct {
	TemplateID string             `json:"templateId"`
	GrantID    ids.UUID           `json:"grantId"`
	Caller     *connectors.Caller `json:"caller,omitzero"`
	WorkerID   ids.UUID           `json:"workerId"`
	Host       string             `json:"host"`
	EnvKeys    []string           `json:"envKeys,omitempty"`
}

func (s Slot) newAuditEvent(action string, secretKeys []string) audit.Event {
	return audit.Event{
		Action: "tool_runtime_slot." + action, EntityType: "tool_runtime_slot", EntityID: string(s.ID),
		ApplicationID: s.ApplicationID, ConnectionID: s.ConnectionID, OwnerID: s.OwnerUserID,
		Details: slotDetails{TemplateID: s.TemplateID, GrantID: s.GrantID, Caller: s.Caller, WorkerID: s.WorkerID, Host: s.Host, EnvKeys: secretKeys},
	}
}

// AuditProcessStart writes the audit event before a process starts. The action is env_leased if secretKeys is not empty.
func (w *Worker) AuditProcessStart(ctx context.Context, processSlot connectors.Slot, secretKeys []string) error {
	slot := Slot{Slot: processSlot, WorkerID: w.id, Host: w.host}
	if err := w.pool.QueryRow(ctx, `
		SELECT c.application_id, g.subject_user_id FROM connection_grants g JOIN connections c ON c.id = g.connection_id WHERE g.id = $1`,
		slot.GrantID).Scan(&slot.ApplicationID, &slot.OwnerUserID); err != nil {
		return err
	}
	action := "started"
	if len(secretKeys) > 0 {
		action = "env_leased"
	}
	_, err := audit.RecordEvent(ctx, w.pool, access.NewSystemActor(slot.CompanyID), slot.newAuditEvent(action, secretKeys))
	return err
}
