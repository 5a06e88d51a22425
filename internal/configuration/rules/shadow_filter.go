package rules

import (
	"github.com/jackc/pgx/v5"

	"toolgate/internal/policy"
)

// ShadowFilterResult is what a result filter in shadow mode would have done to one outcome.
type ShadowFilterResult struct {
	Filter                   policy.ResultFilter
	WouldMask, WouldWithhold bool
}

// QueueShadowFilterCount counts a call that was sent as allow, mask or withhold, in the batch that commits its outcome.
func QueueShadowFilterCount(batch *pgx.Batch, invocationID string, result ShadowFilterResult) {
	actual := policy.Allow.String()
	shadowDecision := actual
	if result.WouldWithhold {
		shadowDecision = "withhold"
	} else if result.WouldMask {
		shadowDecision = "mask"
	}
	batch.Queue(incrementShadowCountSQL, result.Filter.PolicyID, "", 0, 0, result.Filter.SavedAt, actual, shadowDecision, invocationID, MaxShadowExamples)
}
