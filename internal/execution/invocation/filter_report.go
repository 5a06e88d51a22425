package invocation

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
)

// CodeResultWithheld is the Error.Code of a call that ran, and whose response a result filter withheld.
const CodeResultWithheld = "result_withheld"

// FilterReport is what result filters matched in a call's outcome. It contains counts, and never a value.
type FilterReport struct {
	Matches    []FilterMatches `json:"matches"`
	IsWithheld bool            `json:"withheld,omitzero"`
	// ViolatesSchema means that masking made structuredContent invalid under the tool's outputSchema.
	ViolatesSchema bool `json:"violatesOutputSchema,omitzero"`
}

// FilterMatches are the matches of one policy.
type FilterMatches struct {
	PolicyID ids.UUID       `json:"policyId"`
	Action   string         `json:"action"` // mask or block
	Shadow   bool           `json:"shadow,omitzero"`
	Counts   map[string]int `json:"counts"` // by kind: path, pattern, or a detector's name
}

// FormatCounts returns text such as "card_number: 2, secret: 1".
func (m FilterMatches) FormatCounts() string {
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(m.Counts)) {
		parts = append(parts, fmt.Sprintf("%s: %d", kind, m.Counts[kind]))
	}
	return strings.Join(parts, ", ")
}

// Masking reports to a caller that its result or error contains masked values.
type Masking struct {
	Notice    string         `json:"notice"` // for the model
	Counts    map[string]int `json:"counts"`
	PolicyIDs []ids.UUID     `json:"policyIds"`
}

// GetMasking returns nil unless a filter masked part of the call's outcome. It omits the policies in shadow mode.
func (inv *Invocation) GetMasking() *Masking {
	if inv.FilterReport == nil || inv.FilterReport.IsWithheld {
		return nil
	}
	masking := &Masking{Counts: map[string]int{}}
	for _, m := range inv.FilterReport.Matches {
		if m.Shadow {
			continue
		}
		masking.PolicyIDs = append(masking.PolicyIDs, m.PolicyID)
		for kind, count := range m.Counts {
			masking.Counts[kind] += count
		}
	}
	if masking.PolicyIDs == nil {
		return nil
	}
	masking.Notice = fmt.Sprintf("A policy masked values in this response (%s). Each was replaced by %s, or by a placeholder where the output schema requires one. "+
		"These are not the real values: do not write them back, and do not try to get the real ones another way.", FilterMatches{Counts: masking.Counts}.FormatCounts(), redact.Marker)
	return masking
}
