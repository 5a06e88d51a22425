package invocation

import (
	"context"
	"hash/maphash"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/policy"
)

// Every transition that authorizes a call also sets its budget reservations: the first decision, an edit, and the claim of a call that has
// waited. So a call counts in the window in which it is sent, under the budgets that apply then.

// budgetPrecheckDuration is how long a process reads a bucket's total before each reservation, after one has been rejected.
const budgetPrecheckDuration = time.Minute

// budgetRejectionTimes has the Unix time of the last rejection for each hash of a policy and a bucket. A collision only causes an extra read.
type budgetRejectionTimes [1024]atomic.Int64

var bucketHashSeed = maphash.MakeSeed()

func (t *budgetRejectionTimes) getSlot(charge policy.BudgetCharge) *atomic.Int64 {
	return &t[maphash.Comparable(bucketHashSeed, [2]string{string(charge.PolicyID), charge.BucketKey})%uint64(len(t))]
}

// applyBudgets returns auth after applying the current totals of its budgets, and sets the reservation that the next transition of c commits.
func (s *Store) applyBudgets(ctx context.Context, c *call, auth authorizationResult) (authorizationResult, error) {
	if c.Status == Executing || c.Status == Pending && len(auth.Budgets) == 0 {
		return auth, nil
	}
	c.budgetReservation = &rules.BudgetReservation{Charges: auth.Budgets}
	if c.Status == Pending && auth.Effect == policy.Allow && !s.needsBudgetPrecheck(auth.Budgets) {
		return auth, nil // the claim checks the limits, which saves a read
	}
	states, err := rules.ReadBudgets(ctx, s.pool, c.ID, auth.Budgets)
	if err != nil {
		return auth, err
	}
	decision := auth.ApplyBudgets(states)
	c.budgetReservation.Exceeded = decision.ExceededBudgets
	for _, exceeded := range decision.ExceededBudgets {
		s.budgetRejections.getSlot(exceeded.BudgetCharge).Store(time.Now().Unix())
	}
	if auth.approved && decision.Effect != policy.Deny && c.isApprovedToExceed(decision.ExceededBudgets) {
		auth.ExceededBudgets = decision.ExceededBudgets
	} else {
		auth.Decision, auth.approved = decision, false
	}
	return auth, nil
}

// isApprovedToExceed reports whether the approval of c covers budgets. An inherited approval covers only those that its request showed.
func (c *call) isApprovedToExceed(budgets []policy.BudgetState) bool {
	return c.Status != Pending || !slices.ContainsFunc(budgets, func(budget policy.BudgetState) bool {
		return !slices.ContainsFunc(c.approvalState.ExceededBudgets, func(shown policy.BudgetState) bool { return shown.PolicyID == budget.PolicyID })
	})
}

// needsBudgetPrecheck prevents a caller that is over a budget from aborting the group commit repeatedly.
func (s *Store) needsBudgetPrecheck(charges []policy.BudgetCharge) bool {
	return slices.ContainsFunc(charges, func(charge policy.BudgetCharge) bool {
		return time.Since(time.Unix(s.budgetRejections.getSlot(charge).Load(), 0)) < budgetPrecheckDuration
	})
}

// recordBudgetConflict makes the next attempt of c read the totals, if err is from its reservation.
func (s *Store) recordBudgetConflict(c *call, err error) {
	if rules.IsBudgetConflict(err) {
		for _, charge := range c.budgetReservation.Charges {
			s.budgetRejections.getSlot(charge).Store(time.Now().Unix())
		}
	}
}

func (c *call) queueBudgetReservation(batch *pgx.Batch) {
	if c.budgetReservation != nil && c.Status != Executing {
		c.budgetReservation.Queue(batch, c.ID, c.Status != Pending)
	}
}

// queueBudgetCompletion releases the reservations of a call that certainly had no effect.
func (c *call) queueBudgetCompletion(batch *pgx.Batch, terminal terminalResult) {
	switch {
	case terminal.status == Succeeded:
		c.queueBudgetReservation(batch) // a charge has no claim
	case c.Status == Pending, c.possiblyRun:
	case c.Status != Executing, terminal.noEffect, terminal.isDeniedUnsent:
		rules.QueueBudgetRelease(batch, c.ID)
	}
}
