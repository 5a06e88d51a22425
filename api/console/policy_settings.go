package console

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strings"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// policySettings is the union of the config keys of all policy types.
type policySettings struct {
	policy.Quorum
	OnlyIfAllowed    bool `json:"onlyIfAllowed"`
	ExpiresInSeconds int  `json:"expiresInSeconds"`

	Limit         jsontext.Value `json:"limit"` // an exact decimal in a budget
	WindowSeconds int            `json:"windowSeconds"`
	KeyBy         jsontext.Value `json:"keyBy"`
	Amount        string         `json:"amount"`
	OnExceeded    string         `json:"onExceeded"`

	Action    string   `json:"action"`
	Detectors []string `json:"detectors"`
	Paths     []string `json:"paths"`
	Patterns  []string `json:"patterns"`
}

func parsePolicySettings(f rules.PolicyFields) (settings policySettings) {
	settings.OnlyIfAllowed = f.PolicyType != policy.TypeRequireApproval // the default if the user changes the type to require_approval
	for _, config := range []jsontext.Value{f.Config, parseObjectMembers(f.Config)["rateLimit"]} {
		_ = json.Unmarshal(jsonapi.CoalesceObject(config), &settings) // the config is validated when it is saved
	}
	return settings
}

// FormatLimit returns the limit as it was written, or "" if there is none.
func (s policySettings) FormatLimit() string { return string(s.Limit) }

// HasCounterKey reports whether keyBy, or its default for policyType, contains key.
func (s policySettings) HasCounterKey(policyType, key string) bool {
	if s.KeyBy == nil {
		return policyType == policy.TypeRateLimit && (key == "agent" || key == "connection" || key == "tool")
	}
	return slices.Contains(parseValueList[string](s.KeyBy), key)
}

// listCounterKeys returns the keyBy values that the form shows as checked.
func (s policySettings) listCounterKeys(policyType string) []string {
	return slices.DeleteFunc([]string{"agent", "application", "connection", "tool", "tokenId", "userId"}, func(key string) bool { return !s.HasCounterKey(policyType, key) })
}

// hashControls returns the same hash for settings that the form's controls submit alike.
func (s policySettings) hashControls(policyType string) string {
	s.ApproverUserIDs, s.EscalationUserIDs = toSortedSet(s.ApproverUserIDs), toSortedSet(s.EscalationUserIDs)
	s.ApproverGroupIDs, s.EscalationGroupIDs = toSortedSet(s.ApproverGroupIDs), toSortedSet(s.EscalationGroupIDs)
	s.KeyBy = jsonapi.MustMarshal(s.listCounterKeys(policyType))
	s.Amount, s.OnExceeded = normalizeInput(s.Amount), cmp.Or(s.OnExceeded, "deny")
	s.Detectors, s.Paths, s.Patterns = toSortedSet(s.Detectors), normalizeLines(s.Paths), normalizeLines(s.Patterns)
	if s.Action != "block" { // the other value is the default of each type
		s.Action = ""
	}
	return jsonapi.HashContent([]any{s, s.FormatLimit()})
}

// restoreUnchangedKeys sets each config key of form whose control is unchanged, but which the control does not preserve, to its stored value.
func (s policySettings) restoreUnchangedKeys(form formFields, policyType string, submitted policySettings) {
	config, _ := form["config"].(formFields)
	// keyBy is part of a counter's key, so an equivalent but different encoding would reset the count.
	if config["keyBy"] != nil && slices.Equal(submitted.listCounterKeys(policyType), s.listCounterKeys(policyType)) {
		if config["keyBy"] = s.KeyBy; s.KeyBy == nil {
			delete(config, "keyBy")
		}
	}
	if config["patterns"] != nil && slices.Equal(submitted.Patterns, normalizeLines(s.Patterns)) {
		config["patterns"] = s.Patterns
	}
}

// normalizeLines returns items as a control with the suffix :lines submits them.
func normalizeLines(items []string) (lines []string) {
	for line := range strings.Lines(normalizeTextarea(strings.Join(items, "\n"))) {
		if line = strings.TrimSpace(line); line != "" {
			lines = append(lines, line)
		}
	}
	return lines
}
