package invocation

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// recentCompletionWindow is how long after a call's completion its own holder can read the result without RecordReceipts writing.
const recentCompletionWindow = time.Minute

// heldLabelsSQL is the value of invocations.held_labels in queueInsert. A call is always decided with the labels that its caller held
// at admission, because a result that arrives later cannot have influenced its arguments.
var heldLabelsSQL = dataflow.BuildHeldLabelsSQL("$2", "$40::uuid")

// GetLabelLedger returns the ledger with which the store records labels.
func (r *resources) GetLabelLedger() dataflow.Ledger {
	return dataflow.Ledger{Keys: r.keys, TTL: r.limits.LabelTTL}
}

// getResultLabels returns the labels that a call of entry with toolName gives to its caller. A listing gives none, because clients list automatically.
func getResultLabels(entry *catalog.Tool, toolName string) policy.Labels {
	if isListing(entry, toolName) {
		return 0
	}
	return entry.GetLabels() & policy.ResultLabels
}

// setLabels prepares the admission of c, a call to entry.
func (c *call) setLabels(entry *catalog.Tool) {
	labels := entry.GetCallLabels(c.arguments)
	if !isListing(entry, c.ToolName) {
		c.ResultLabels = labels & policy.ResultLabels
	}
	if labels.Contains(policy.SendsOut) {
		c.checkedHolderID = c.GetHolderID()
	}
}

// GetHolderID returns the ID under which the labels of the caller are stored.
func (inv *Invocation) GetHolderID() ids.UUID { return dataflow.GetHolderID(inv.GetCaller()) }

func (inv *Invocation) newReceipt(holderID ids.UUID) dataflow.Receipt {
	return dataflow.Receipt{
		CompanyID: inv.CompanyID, HolderID: holderID, EntryID: inv.EntryID, IdentityOwnerID: inv.IdentityOwnerID,
		InvocationID: inv.ID, Scope: inv.Scope, Labels: inv.ResultLabels,
	}
}

// queueClaimLabels gives the labels with the claim, because progress, logs, elicitations and task states reach the caller before the result.
func (s *Store) queueClaimLabels(batch *pgx.Batch, claimed *Invocation, entry *catalog.Tool) {
	claimed.ResultLabels |= getResultLabels(entry, claimed.ToolName) // an admin may have changed them since admission
	s.GetLabelLedger().QueueLabels(batch, claimed.newReceipt(claimed.GetHolderID()))
}

// hasResultLabels reports whether inv can return anything from its upstream that has labels.
func (inv *Invocation) hasResultLabels() bool {
	return inv.ResultLabels != 0 && (inv.SendCount > 0 || !inv.Status.IsTerminal())
}

// queueResultLabels records that the caller of completed receives outcome, its result or error. The labels of the claim may have expired or been cleared.
func (s *Store) queueResultLabels(batch *pgx.Batch, completed *Invocation, outcome, arguments jsontext.Value) {
	if completed.hasResultLabels() {
		ledger, receipt := s.GetLabelLedger(), completed.newReceipt(completed.GetHolderID())
		ledger.QueueLabels(batch, receipt)
		ledger.QueueAddresses(batch, receipt, outcome, arguments)
	}
}

// labelReceiver is a holder that receives the outcome of a call which an earlier request submitted.
type labelReceiver struct {
	holderID ids.UUID
	inv      *Invocation
}

// RecordReceipts must precede a response or a push that gives holderIDs the outcomes of calls that an earlier request submitted.
// It writes only for a call of another holder, or one that completed more than recentCompletionWindow ago.
func (s *Store) RecordReceipts(ctx context.Context, holderIDs []ids.UUID, calls ...*Invocation) error {
	var receivers []labelReceiver
	for _, inv := range calls {
		isRecent := inv.EndedAt == nil || time.Since(*inv.EndedAt) < recentCompletionWindow
		for _, holderID := range holderIDs {
			if !isRecent || holderID != inv.GetHolderID() {
				receivers = append(receivers, labelReceiver{holderID, inv})
			}
		}
	}
	return s.commitReceipts(ctx, receivers...)
}

// commitReceipts gives each of receivers the labels of its call. To prevent deadlocks, it locks the rows
// of held_labels in the order of their primary key, and before any row of received_addresses.
func (s *Store) commitReceipts(ctx context.Context, receivers ...labelReceiver) error {
	receivers = slices.DeleteFunc(receivers, func(r labelReceiver) bool { return !r.inv.hasResultLabels() })
	if len(receivers) == 0 {
		return nil
	}
	batch, ledger := &pgx.Batch{}, s.GetLabelLedger()
	for _, r := range slices.SortedStableFunc(slices.Values(receivers), compareLockOrder) {
		ledger.QueueLabels(batch, r.inv.newReceipt(r.holderID))
	}
	for _, r := range receivers {
		outcome := r.inv.Result
		if r.inv.Error != nil {
			outcome = jsonapi.MustMarshal(r.inv.Error)
		}
		ledger.QueueAddresses(batch, r.inv.newReceipt(r.holderID), outcome, nil)
	}
	return s.commits.SendBatch(ctx, batch)
}

func compareLockOrder(a, b labelReceiver) int {
	return cmp.Or(cmp.Compare(a.holderID, b.holderID), cmp.Compare(a.inv.EntryID, b.inv.EntryID))
}

// loadEvidence adds to the approval state what the caller has received, if that includes untrusted content and the tool sends data out.
func (a *Approvals) loadEvidence(ctx context.Context, c *call) (err error) {
	if c.HeldLabels.Contains(policy.UntrustedContent) {
		c.approvalState.DataFlow, err = a.GetLabelLedger().LoadEvidence(ctx, a.pool, c.CompanyID, c.GetHolderID(), c.arguments)
	}
	return err
}
