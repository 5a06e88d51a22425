package audit

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// Entry describes a change to one object. The callback of ChangeConfig or ChangeState fills it in.
type Entry struct {
	ID ids.UUID // the changed object's ID
	// Before and After are structs; Before is nil for a creation and After for a deletion. The differing fields are recorded, redacted.
	Before, After any

	AgentID       ids.UUID
	ApplicationID ids.UUID
	ConnectionID  ids.UUID
	OwnerID       ids.UUID // set for a personal identity, whose changes are visible only to that user and to admins
}

// ChangeConfig runs change in a transaction, and records an event with action, such as tool_policy.updated. It increments the company's
// config version, which invalidates every process's snapshot and serializes the company's changes. If store is a transaction, it must belong
// to an outer ChangeConfig, whose version increment and commit this call shares.
func ChangeConfig[T any](ctx context.Context, store db.Store, actor access.Actor, action string, change func(pgx.Tx, *Entry) (T, error)) (T, error) {
	if db.IsTx(store) {
		return ChangeState(ctx, store, actor, action, change)
	}
	return ChangeState(ctx, store, actor, action, func(tx pgx.Tx, entry *Entry) (result T, err error) {
		if _, err := tx.Exec(ctx, `UPDATE companies SET config_version = config_version + 1, configured_at = clock_timestamp() WHERE id = $1`, actor.CompanyID); err != nil {
			return result, err
		}
		return change(tx, entry)
	})
}

// ChangeState is ChangeConfig without the version increment, for objects that snapshots do not include, such as keys and runs.
func ChangeState[T any](ctx context.Context, store db.Store, actor access.Actor, action string, change func(pgx.Tx, *Entry) (T, error)) (T, error) {
	var result T
	err := db.RunInTx(ctx, store, func(tx pgx.Tx) (err error) {
		var entry Entry
		if result, err = change(tx, &entry); err != nil {
			return err
		}
		changes, err := diffFields(entry.Before, entry.After)
		if err != nil {
			return err
		}
		entityType, _, _ := strings.Cut(action, ".")
		_, err = RecordEvent(ctx, tx, actor, Event{
			Action: action, EntityType: entityType, EntityID: string(entry.ID), Details: changes,
			AgentID: entry.AgentID, ApplicationID: entry.ApplicationID, ConnectionID: entry.ConnectionID, OwnerID: entry.OwnerID,
		})
		return err
	})
	return result, err
}

// ErrUnchanged is returned, together with the stored object, by a ChangeConfigIfModified callback that wrote nothing.
var ErrUnchanged = errors.New("the request changes nothing")

// ChangeConfigIfModified is ChangeConfig, except that ErrUnchanged is a success that records no event and leaves the config version unchanged.
func ChangeConfigIfModified[T any](ctx context.Context, store db.Store, actor access.Actor, action string, change func(pgx.Tx, *Entry) (T, error)) (T, error) {
	result, err := ChangeConfig(ctx, store, actor, action, change)
	if errors.Is(err, ErrUnchanged) {
		return result, nil
	}
	return result, err
}

type changedFields struct {
	Before jsontext.Value `json:"before,omitempty"`
	After  jsontext.Value `json:"after,omitempty"`
}

func diffFields(before, after any) (changedFields, error) {
	var oldFields, newFields map[string]jsontext.Value
	if err := json.Unmarshal(jsonapi.MustMarshal(before), &oldFields); err != nil {
		return changedFields{}, err
	}
	if err := json.Unmarshal(jsonapi.MustMarshal(after), &newFields); err != nil {
		return changedFields{}, err
	}
	for name := range oldFields {
		if bytes.Equal(oldFields[name], newFields[name]) || name == "updatedAt" {
			delete(oldFields, name)
			delete(newFields, name)
		}
	}
	return changedFields{Before: redact.RedactJSON(jsonapi.MustMarshal(oldFields)), After: redact.RedactJSON(jsonapi.MustMarshal(newFields))}, nil
}

// InvalidateConfigVersions gives every company a config_version that was never issued before. After a database rollback, running processes
// may have cached a configuration under a version that the rollback undid. The current time in microseconds exceeds every earlier version.
func InvalidateConfigVersions(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, `UPDATE companies SET config_version = greatest(config_version + 1, extract(epoch FROM clock_timestamp()) * 1e6)`)
	return err
}
