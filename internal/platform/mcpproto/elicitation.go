package mcpproto

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
)

// Methods and error codes of elicitation.
const (
	ElicitMethod              = "elicitation/create"
	ElicitationCompleteMethod = "notifications/elicitation/complete"
	// CodeURLElicitationRequired rejects a request until the user has visited the URLs in its data. Only revision 2025-11-25 has it.
	CodeURLElicitationRequired = -32042
)

// ElicitationModes is a set of elicitation modes. Its values are stored in the ledger and in session IDs.
type ElicitationModes uint8

// The elicitation modes.
const (
	FormMode ElicitationModes = 1 << iota
	URLMode
	AllElicitationModes = FormMode | URLMode
)

// Contains reports whether m has every mode of other.
func (m ElicitationModes) Contains(other ElicitationModes) bool { return m&other == other }

// ElicitationCapability is the elicitation member of a client's capabilities.
type ElicitationCapability struct {
	Form *struct{} `json:"form,omitzero"`
	URL  *struct{} `json:"url,omitzero"`
}

// ToCapability returns the capability that declares m, or nil if m is empty.
func (m ElicitationModes) ToCapability() *ElicitationCapability {
	if m == 0 {
		return nil
	}
	capability := &ElicitationCapability{}
	if m.Contains(FormMode) {
		capability.Form = &struct{}{}
	}
	if m.Contains(URLMode) {
		capability.URL = &struct{}{}
	}
	return capability
}

// ParseElicitationModes returns the modes that capability declares. An empty object declares FormMode, and an invalid value none.
func ParseElicitationModes(capability jsontext.Value) ElicitationModes {
	if capability.Kind() != '{' {
		return 0
	}
	var declared ElicitationCapability
	switch {
	case json.Unmarshal(capability, &declared) != nil:
		return 0
	case declared.URL == nil:
		return FormMode
	case declared.Form == nil:
		return URLMode
	default:
		return AllElicitationModes
	}
}

// Elicitation is the params object of ElicitMethod.
type Elicitation struct {
	Mode           string         `json:"mode,omitzero"`
	ID             string         `json:"elicitationId,omitzero"` // only for URLMode, and only in revision 2025-11-25
	UnknownMembers jsontext.Value `json:",embed"`
}

// GetMode returns the mode of e, or 0 if it is unknown.
func (e Elicitation) GetMode() ElicitationModes {
	switch e.Mode {
	case "", "form":
		return FormMode
	case "url":
		return URLMode
	default:
		return 0
	}
}

// InputRequest is a value of inputRequests, in a result whose resultType is input_required.
type InputRequest[Params any] struct {
	Method string `json:"method"`
	Params Params `json:"params"`
}

// ParseElicitationAction returns the action of an elicitation result: accept, decline or cancel. It is empty if result is invalid.
func ParseElicitationAction(result jsontext.Value) string {
	var decoded struct {
		Action string `json:"action"`
	}
	if json.Unmarshal(result, &decoded) != nil || !slices.Contains([]string{"accept", "decline", "cancel"}, decoded.Action) {
		return ""
	}
	return decoded.Action
}
