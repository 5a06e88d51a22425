package approval

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/policy"
)

// The maximum values of ApproveInput.RememberForSeconds.
const (
	maxMemberRememberSeconds = 60 * 60
	maxAdminRememberSeconds  = 7 * 24 * 60 * 60
)

// getMaxRememberSeconds returns the longest time for which actor, who may decide the request, can allow its tool. If that is 0, the error says why.
func (r requestRow) getMaxRememberSeconds(actor access.Actor) (int, error) {
	switch {
	case r.PayerUserID != "":
		return 0, errCharge
	case r.ApprovalState.LastEdit != nil:
		return 0, errEdited
	case r.ApprovalState.RequiresQuorum():
		return 0, errQuorum
	case r.ReasonCode != policy.ReasonApprovalPolicy:
		return 0, apierror.Unprocessable("Only an approval that a require_approval policy requires can be given for a time, and the reason for this request is %s", r.ReasonCode)
	case access.Admin.Check(actor) == nil:
		return maxAdminRememberSeconds, nil
	case policy.Risk(r.RiskLevel).IsDestructive():
		return 0, apierror.Forbidden("Only an admin can allow a tool with the risk level %s for a time", r.RiskLevel)
	}
	return maxMemberRememberSeconds, nil
}

func (in ApproveInput) validateRememberFor(actor access.Actor, r requestRow) error {
	switch maxSeconds, err := r.getMaxRememberSeconds(actor); {
	case in.RememberForSeconds == 0:
		return nil
	case in.RememberAction:
		return apierror.InvalidField("rememberForSeconds", "cannot be combined with rememberAction")
	case in.Arguments != nil:
		return errEdited
	case err != nil:
		return err
	case in.RememberForSeconds > maxAdminRememberSeconds:
		return apierror.InvalidField("rememberForSeconds", fmt.Sprintf("must be at most %d (7 days)", maxAdminRememberSeconds))
	case in.RememberForSeconds > maxSeconds:
		return apierror.Forbidden("Only an admin can allow a tool for more than %d seconds (1 hour)", maxSeconds)
	}
	return nil
}

// trustForDuration creates a trust rule with a policy.Waiver for the caller and tool version of a request that actor has approved, and returns
// its expiry, which is duration after the approval. A request yields at most one such rule, so a repeated approval cannot undo a revocation.
func (s *Service) trustForDuration(ctx context.Context, actor access.Actor, approved requestRow, duration time.Duration) (*time.Time, error) {
	if approved.DecidedByUserID != actor.UserID {
		return nil, apierror.Conflict("action_not_pending", "Another approver decided the request first, so no trust rule was created")
	}
	tools, err := s.Rules.LoadTools(ctx, actor)
	if err != nil {
		return nil, err
	}
	in := PromoteInput{ApprovalThreshold: 1, ArgumentMode: anyArguments, ExpiresAt: new(approved.DecidedAt.Add(duration).Truncate(time.Millisecond))} // the stored precision
	_, err = audit.ChangeConfigIfModified(ctx, s.Pool, actor, "tool_trust_rule.remembered", func(tx pgx.Tx, entry *audit.Entry) (rules.Policy, error) {
		source, err := findApprovedCall(ctx, tx, actor, approved.ID)
		if err != nil {
			return rules.Policy{}, err
		}
		switch existing, err := rules.FindWaiver(ctx, tx, actor.CompanyID, source.ID); {
		case apierror.IsNotFound(err):
			source.waiver = &policy.Waiver{PolicyID: source.PolicyID, UserID: approved.RequestedByUserID}
			return in.saveRule(ctx, tx, actor, entry, source, 1, tools)
		case err != nil:
			return rules.Policy{}, err
		case existing.RevokedAt != nil || !existing.ExpiresAt.Equal(*in.ExpiresAt):
			return rules.Policy{}, apierror.Unprocessable("This request already has a time-limited trust rule, which was revoked or has another expiry")
		}
		return rules.Policy{}, audit.ErrUnchanged
	})
	return in.ExpiresAt, explainMissingRule(err)
}

// explainMissingRule adds to a validation error that it did not prevent the approval.
func explainMissingRule(err error) error {
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Kind == apierror.KindUnprocessable {
		return apierror.Unprocessable("The call is approved, but no trust rule was created. %s", apiErr.Message)
	}
	return err
}
