// Package callcontent seals and unseals the text that is derived from a call's arguments and result.
// access.Actor.CanReadContent determines who may read it.
package callcontent

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
)

// Placeholders for the text of a summary.
const (
	HiddenText     = "[PRIVATE]"    // the reader may not read it
	ErasedText     = "[ERASED]"     // retention has deleted the result
	UnreadableText = "[UNREADABLE]" // its ciphertext is corrupt
)

// Content is the private text of a call or of one of its audit events. Secrets in it are already redacted.
type Content struct {
	ArgumentsSummary *redact.Summary `json:"argumentsSummary,omitzero"`
	ResultSummary    *redact.Summary `json:"resultSummary,omitzero"`
	Changes          []redact.Change `json:"changes,omitzero"`
	ErrorMessage     string          `json:"errorMessage,omitzero"`
	Note             string          `json:"note,omitzero"`

	// Only a dry run stores these.
	Arguments     jsontext.Value `json:"arguments,omitzero"`
	RedactionPlan *redact.Plan   `json:"redactionPlan,omitzero"`
	Explanation   string         `json:"explanation,omitzero"`
}

// Location is where a sealed Content is stored. It is part of the AEAD associated data, so its values must not change.
type Location string

// The four columns of invocations, and the details of an audit event.
const (
	ArgumentsColumn Location = "/arguments-summary"
	EditedColumn    Location = "/edited-summary"
	ResultColumn    Location = "/result-summary"
	LateColumn      Location = "/late-summary"
	eventDetails    Location = "/event-content"
)

// Seal encrypts the content for one location of the invocation or other entity with the ID entityID.
func (c Content) Seal(keys *vault.Keys, entityID string, location Location) []byte {
	return keys.Seal(entityID+string(location), jsonapi.MustMarshal(c))
}

// unseal decrypts sealed and merges its fields into c. If sealed is nil, it does nothing.
func (c *Content) unseal(keys *vault.Keys, entityID string, location Location, sealed []byte) error {
	if sealed == nil {
		return nil
	}
	plaintext, err := keys.Unseal(entityID+string(location), sealed)
	if err != nil {
		return err
	}
	return json.Unmarshal(plaintext, c)
}

// EventFields is a Content in the form that the details of an audit event store. The hash chain covers the ciphertext.
type EventFields struct {
	ArgumentsDigest *redact.Summary `json:"argumentsSummary,omitzero"`
	ResultDigest    *redact.Summary `json:"resultSummary,omitzero"`
	SealedContent   []byte          `json:"sealedContent,omitzero"`
}

// SealForEvent encrypts the content for an audit event about entityID.
// Events are immutable and are retained longer than results, so an event gets only the hash and size of ResultSummary.
func (c Content) SealForEvent(keys *vault.Keys, entityID string) EventFields {
	fields := EventFields{ArgumentsDigest: getDigest(c.ArgumentsSummary), ResultDigest: getDigest(c.ResultSummary)}
	c.ResultSummary = nil
	if c.ArgumentsSummary != nil || c.Arguments != nil || c.ErrorMessage != "" || c.Note != "" {
		fields.SealedContent = c.Seal(keys, entityID, eventDetails)
	}
	return fields
}

func getDigest(summary *redact.Summary) *redact.Summary {
	if summary == nil {
		return nil
	}
	return &redact.Summary{SHA256: summary.SHA256, SizeBytes: summary.SizeBytes}
}

// EventContent decodes the content in an event's details: EventFields, or the plaintext fields that version 1 wrote.
type EventContent struct {
	Content
	SealedContent []byte `json:"sealedContent,omitzero"`
}

// Open replaces SealedContent with the fields that it holds. A ciphertext that fails authentication
// stays in SealedContent, so that one altered event, which chain verification reports, does not fail a whole page.
func (e *EventContent) Open(keys *vault.Keys, entityID string) {
	if e.unseal(keys, entityID, eventDetails, e.SealedContent) == nil {
		e.SealedContent = nil
	}
}
