package approval

import (
	"strings"

	"toolgate/internal/policy"
)

// Warning is a reason why an approver must read a request by itself. DecideMany does not approve a request that has one.
type Warning string

// The warnings of a request.
const (
	WarningDataFlow            Warning = "data_flow"
	WarningBudgetExceeded      Warning = "budget_exceeded"
	WarningPossiblyRun         Warning = "possibly_run"
	WarningUnreviewedTool      Warning = "unreviewed_tool"
	WarningQuorumUnsatisfiable Warning = "quorum_unsatisfiable"
	WarningEditedArguments     Warning = "edited_arguments"
	WarningMaskedArguments     Warning = "masked_arguments"
	WarningLongArguments       Warning = "long_arguments" // a list has only their summary
	WarningUnreadableArguments Warning = "unreadable_arguments"
)

// IsToolUnreviewed reports whether the call requires approval because its tool is new or changed.
func (r Request) IsToolUnreviewed() bool {
	return r.ReasonCode == policy.ReasonChangedTool || r.ReasonCode == policy.ReasonNewTool
}

// FormatWarnings returns Warnings as text, such as "data flow, masked arguments".
func (item Item) FormatWarnings() string {
	names := make([]string, len(item.Warnings))
	for i, warning := range item.Warnings {
		names[i] = strings.ReplaceAll(string(warning), "_", " ")
	}
	return strings.Join(names, ", ")
}

// listWarnings returns the warnings of a pending request. sealedArguments is nil if they exceeded the size that the query read.
func (item Item) listWarnings(sealedArguments []byte) (warnings []Warning) {
	add := func(applies bool, warning Warning) {
		if applies {
			warnings = append(warnings, warning)
		}
	}
	add(item.DataFlow != nil, WarningDataFlow)
	add(len(item.ExceededBudgets) > 0, WarningBudgetExceeded)
	add(item.PossiblyRun, WarningPossiblyRun)
	add(item.IsToolUnreviewed(), WarningUnreviewedTool)
	add(item.QuorumUnsatisfiable, WarningQuorumUnsatisfiable)
	add(item.Edit != nil, WarningEditedArguments)
	add(len(item.MaskedFields) > 0, WarningMaskedArguments)
	add(item.CanDecide && (sealedArguments == nil || len(sealedArguments) > maxListedArgumentBytes), WarningLongArguments)
	add(item.ArgumentsUnreadable, WarningUnreadableArguments)
	return warnings
}
