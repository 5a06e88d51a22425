package dryrun

import (
	"context"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/policy"
)

// applyBudgets applies the current total of each matching budget to r's decision and trace, without reserving anything.
// If ignoreCounters is set, every total is zero.
func (s *Service) applyBudgets(ctx context.Context, r *Result, ignoreCounters bool) error {
	states, err := rules.ReadBudgets(ctx, s.Pool, "", r.Decision.Budgets)
	if err != nil {
		return err
	}
	for i := range states {
		if ignoreCounters {
			states[i].Used = "0"
		}
		states[i].AnnotateTrace(r.Trace)
	}
	r.Budgets = states
	decision := r.Decision.ApplyBudgets(states)
	if decision.Effect != r.Decision.Effect {
		for i, step := range r.Trace {
			r.Trace[i].Decided = step.Kind == "policy" && step.ID == decision.PolicyExplanation.PolicyID
		}
	}
	r.Decision.Decision = decision

	for _, shadow := range decision.Shadows {
		if shadow.Budget == nil {
			continue
		}
		state, err := rules.ReadShadowBudget(ctx, s.Pool, *shadow.Budget)
		if err != nil {
			return err
		}
		if state.IsExceeded() {
			shadow.ShadowEffect = policy.GetStricterEffect(shadow.ShadowEffect, state.OnExceeded)
		}
		shadow.AnnotateTrace(r.Trace)
		state.AnnotateTrace(r.Trace)
	}
	return nil
}
