package policy

import "slices"

// Labels is a set of data-flow labels. The ledger stores its value, so the bits must not change.
type Labels int16

const (
	UntrustedContent Labels = 1 << iota // the tool returns text that an outsider may have written
	PrivateData                         // the tool returns data that outsiders must not get
	SendsOut                            // the tool's arguments may reach an outsider

	// ResultLabels are the labels that a caller holds after it has received a tool's result.
	ResultLabels = UntrustedContent | PrivateData
)

// labelNames is indexed by bit position.
var labelNames = []string{"untrusted_content", "private_data", "sends_out"}

// ParseLabels ignores unknown names, which request validation rejects.
func ParseLabels(names []string) (labels Labels) {
	for position, name := range labelNames {
		if slices.Contains(names, name) {
			labels |= 1 << position
		}
	}
	return labels
}

// ListNames returns the public name of each label in the set. The result is never nil.
func (l Labels) ListNames() []string {
	names := []string{}
	for position, name := range labelNames {
		if l.Contains(1 << position) {
			names = append(names, name)
		}
	}
	return names
}

// Contains reports whether l has every label in subset.
func (l Labels) Contains(subset Labels) bool { return l&subset == subset }
