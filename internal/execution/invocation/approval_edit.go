package invocation

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

const editNotice = "An approver changed this call's arguments before approving it. The outcome is that of the changed arguments, not of those that you sent."

// ErrArgumentsChanged rejects an approval decision whose argumentsHash is outdated.
var ErrArgumentsChanged = apierror.Conflict("arguments_changed",
	"The arguments have been edited since you read them. Read the request again, and send its canonicalArgumentsHash as argumentsHash")

// Edit reports to the agent the arguments that replaced those it submitted. Values that look like secrets are masked.
type Edit struct {
	Notice    string          `json:"notice"`
	Arguments jsontext.Value  `json:"arguments"`
	Changes   []redact.Change `json:"changes"`
}

// GetAppliedEdit returns the edit of a call whose status is Succeeded or Failed. Otherwise it returns nil.
func (inv *Invocation) GetAppliedEdit() *Edit {
	if inv.Status != Succeeded && inv.Status != Failed {
		return nil
	}
	return inv.Edit
}

// getCurrentHash returns the hash of the arguments that would be sent.
func (inv *Invocation) getCurrentHash() string { return cmp.Or(inv.EditedHash, inv.ArgumentsHash) }

// matchesCurrentHash reports whether hash identifies the current arguments. An empty hash identifies the original arguments.
func (inv *Invocation) matchesCurrentHash(hash string) bool {
	return cmp.Or(hash, inv.ArgumentsHash) == inv.getCurrentHash()
}

// listEditorSecrets returns the secrets that an approver added to the arguments. They must not be returned to the agent.
func (c *call) listEditorSecrets() []string {
	if c.originalArguments == nil {
		return nil
	}
	return redact.ExtractNewSecrets(c.originalArguments, c.arguments)
}

// validatedEdit is the result of validateEdit.
type validatedEdit struct {
	originalArguments, arguments jsontext.Value
	summary                      redact.Summary
	agentView                    Edit
	approvalState                ApprovalState // no votes; the existing quorums and those of the edited call
}

// validateEdit validates and authorizes submitted like the arguments of a new call. It returns nil if they equal the current arguments.
func (a *Approvals) validateEdit(ctx context.Context, c *call, actor access.Actor, submitted jsontext.Value, key string) (*validatedEdit, error) {
	auth, err := a.authorizer.authorizeCall(ctx, c)
	switch {
	case err != nil:
		return nil, err
	case auth.tool == nil:
		return nil, newEditDeniedError(auth.Decision)
	case auth.tool.Connection.Kind.RunsInClient: // a client that ignored the edit would run the arguments that the approver rejected
		return nil, apierror.New(apierror.KindUnprocessable, "client_call_not_editable", "A coding agent's own call cannot be edited: approve it as it is, or decline it with a reason, which the model reads")
	case auth.tool.Connection.Kind.ChargesCoins:
		return nil, apierror.New(apierror.KindUnprocessable, "charge_not_editable", "A charge cannot be edited: approve it as it is, or decline it with a reason")
	}
	edited := *c
	if edited.originalArguments == nil {
		edited.originalArguments = c.arguments
	}
	if submitted, err = redact.Unmask(submitted, c.arguments); err != nil {
		return nil, apierror.New(apierror.KindUnprocessable, "masked_value", "%v. Reveal the arguments and edit those, or supply the unmasked value", err)
	}
	if edited.arguments, err = auth.tool.PrepareArguments(submitted); err != nil {
		return nil, err
	}
	if edited.EditedHash, err = a.keys.HashArguments(c.CompanyID, edited.arguments); err != nil || edited.EditedHash == c.getCurrentHash() {
		return nil, err
	}
	if auth, err = a.authorizer.authorizeCall(ctx, &edited); err == nil {
		auth, err = a.store.applyBudgets(ctx, &edited, auth)
	}
	if err != nil {
		return nil, err
	} else if auth.Effect == policy.Deny {
		return nil, newEditDeniedError(auth.Decision)
	}

	visible := redact.NewScrubber(edited.listEditorSecrets()).ScrubJSON(edited.arguments) // also removes copies in other fields
	edit := &validatedEdit{originalArguments: edited.originalArguments, arguments: edited.arguments, summary: redact.Summarize(visible, edited.EditedHash), approvalState: c.approvalState.addQuorums(auth.Quorums)}
	edit.summary.SizeBytes = len(edit.arguments)
	edit.agentView = Edit{Notice: editNotice, Changes: redact.Diff(edit.originalArguments, visible)}
	edit.agentView.Arguments, _ = redact.Mask(visible)
	edit.approvalState.Votes, edit.approvalState.EditKey = nil, key
	edit.approvalState.ExceededBudgets, c.budgetReservation = auth.ExceededBudgets, edited.budgetReservation
	edit.approvalState.LastEdit = &EditRecord{UserID: actor.UserID, At: time.Now()}
	return edit, nil
}

func newEditDeniedError(decision policy.Decision) error {
	return apierror.New(apierror.KindUnprocessable, decision.ReasonCode, "The edited call would be denied, so nothing was changed. %s", decision.Explanation)
}

// queueEdit replaces the stored arguments. arguments_hash is unchanged, because duplicate requests are matched by it.
func (a *Approvals) queueEdit(batch *pgx.Batch, c *call, actor access.Actor, edit *validatedEdit) {
	content := callcontent.Content{ArgumentsSummary: &edit.summary, Changes: edit.agentView.Changes}
	batch.Queue(`UPDATE invocations SET sealed_arguments = $2, sealed_original_arguments = $3, sealed_edit = $4, edited_hash = $5, sealed_edited_summary = $6 WHERE id = $1`,
		c.ID, a.keys.Seal(getArgumentsAAD(c.ID), edit.arguments), a.keys.Seal(getOriginalArgumentsAAD(c.ID), edit.originalArguments),
		a.keys.Seal(getEditAAD(c.ID), jsonapi.MustMarshal(edit.agentView)), edit.summary.SHA256, content.Seal(a.keys, c.ID, callcontent.EditedColumn))
	audit.QueueEvent(batch, actor, c.newAuditEvent("arguments_edited", audit.Unknown, "arguments_edited", eventDetails{
		OriginalArgumentsHash: c.ArgumentsHash, ArgumentsHash: edit.summary.SHA256, EventFields: content.SealForEvent(a.keys, c.ID),
	}))
}
