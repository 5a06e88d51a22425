package approval

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// findCompanyRequest returns a request of any identity owner.
func (s *Service) findCompanyRequest(ctx context.Context, companyID, id ids.UUID, argumentBytes int) (requestRow, error) {
	return s.findRequest(ctx, access.Actor{CompanyID: companyID, Role: access.AdminRole}, id, argumentBytes)
}

// GetRequestView implements notify.Approvals.
func (s *Service) GetRequestView(ctx context.Context, companyID, requestID ids.UUID) (notify.RequestView, error) {
	r, err := s.findCompanyRequest(ctx, companyID, requestID, maxListedArgumentBytes)
	if err != nil {
		return notify.RequestView{}, err
	}
	return s.buildRequestView(r), nil
}

func (s *Service) buildRequestView(r requestRow) (view notify.RequestView) {
	view.Request = notify.Request{ID: r.ID, Status: r.Status, ExpiresAt: r.ExpiresAt, OutcomeUnknown: r.GetDisplayStatus() == "outcome_unknown"}
	if r.IdentityOwnerUserID != "" {
		view.LinkOnlyReason = "The call uses a personal identity."
		return view
	}
	state := r.ApprovalState
	view.Call = &notify.Call{
		InvocationID: r.InvocationID, Tool: r.Scope, RiskLevel: r.RiskLevel, AgentID: r.Request.RequestedByAgentID, UserID: r.RequestedByUserID,
		TokenOwnerUserID: r.TokenOwnerUserID, Edited: state.LastEdit != nil, ErrorCode: r.ErrorCode,
	}
	for _, vote := range state.Votes {
		view.Call.ApprovedByUserIDs = append(view.Call.ApprovedByUserIDs, vote.UserID)
	}
	if r.Status == "rejected" {
		view.Call.DeclinedByUserID = r.DecidedByUserID
	}
	if r.Status == "pending" {
		view.Call.ApprovalsNeeded = state.CountApprovalsNeeded(r.RequestedByUserID)
		view.Call.AwaitedUserIDs, view.Call.AwaitedGroupIDs = state.ListAwaitedApprovers(r.RequestedByUserID), state.ListAwaitedGroups(r.RequestedByUserID)
		view.LinkOnlyReason = s.setDecisionContent(&view, r)
	}
	return view
}

// setDecisionContent sets the arguments and notes of view, or returns the reason that only the console can show them.
func (s *Service) setDecisionContent(view *notify.RequestView, r requestRow) (linkOnlyReason string) {
	switch {
	case r.PayerUserID != "":
		return "The call charges a user's wallet."
	case r.ApprovalState.LastEdit != nil: // replacing the arguments in a message could change them between reading and clicking
		return "An approver has edited the arguments."
	case r.PossiblyRun:
		return "Toolgate was restored from a backup, and this call may have run already."
	case r.IsToolUnreviewed():
		return "The tool is new or has changed since it was reviewed."
	case r.SealedArguments == nil:
		return "The arguments are too long for Slack."
	}
	arguments, err := s.Invocations.Store.UnsealArguments(r.InvocationID, r.SealedArguments)
	if err != nil {
		return "The arguments cannot be read."
	}
	if _, maskedFields := redact.Mask(arguments); len(maskedFields) > 0 {
		return "The arguments contain a possible secret."
	}
	view.Arguments, view.ArgumentsHash = arguments, r.CanonicalArgumentsHash
	view.Notes = []string{fmt.Sprintf("App: %s. %s", r.ConnectionName, r.Explanation)}
	if r.TokenName != "" {
		view.Notes = append(view.Notes, "Client: "+r.TokenName)
	}
	for _, budget := range r.ApprovalState.ExceededBudgets {
		if excess := budget.DescribeExcess(); !strings.Contains(r.Explanation, excess) {
			view.Notes = append(view.Notes, "Warning: "+excess)
		}
	}
	if evidence := r.ApprovalState.DataFlow; evidence != nil {
		flow := s.Invocations.Store.GetLabelLedger().Explain(evidence, access.NewSystemActor(r.CompanyID), arguments)
		for _, mark := range flow.Marks {
			view.Notes = append(view.Notes, fmt.Sprintf("Warning: %s first appeared in untrusted content, from %s.", mark.Address, cmp.Or(mark.Tool, "a personal call")))
		}
		for _, source := range flow.Sources {
			labels := strings.ReplaceAll(strings.Join(source.Labels, " and "), "_", " ")
			view.Notes = append(view.Notes, fmt.Sprintf("Warning: this tool can send data out, and the caller had received %s from %s.", labels, cmp.Or(source.Tool, "a personal call")))
		}
	}
	return ""
}

// ListAwaitedDeciders implements notify.Approvals. If no policy names an approver, a personal identity's owner is awaited.
func (s *Service) ListAwaitedDeciders(ctx context.Context, companyID, requestID ids.UUID, limit int) (userIDs []ids.UUID, _ error) {
	r, err := s.findCompanyRequest(ctx, companyID, requestID, 0)
	if err != nil || r.Status != "pending" {
		return nil, err
	}
	namedUserIDs, groupIDs := r.ApprovalState.ListAwaitedApprovers(r.RequestedByUserID), r.ApprovalState.ListAwaitedGroups(r.RequestedByUserID)
	if len(namedUserIDs)+len(groupIDs) == 0 && r.IdentityOwnerUserID != "" {
		namedUserIDs = []ids.UUID{r.IdentityOwnerUserID}
	}
	members, err := db.QueryAll[struct {
		ID            ids.UUID
		InstanceAdmin bool
		Role          access.Role
		GroupIDs      []ids.UUID
	}](ctx, s.Pool, `
		SELECT u.id, u.instance_admin, coalesce(m.membership_role, '') AS role, ARRAY(SELECT group_id FROM group_members WHERE company_id = $1 AND user_id = u.id) AS group_ids
		FROM memberships m JOIN users u ON u.id = m.principal_id
		WHERE m.company_id = $1 AND m.status = 'active' AND (u.id = ANY($2) OR u.id IN (SELECT user_id FROM group_members WHERE company_id = $1 AND group_id = ANY($3)))
		ORDER BY u.id = ANY($2) DESC, u.id`, companyID, namedUserIDs, groupIDs)
	for _, m := range members {
		actor := access.Actor{Kind: access.Browser, CompanyID: companyID, UserID: m.ID, InstanceAdmin: m.InstanceAdmin, Role: m.Role, GroupIDs: m.GroupIDs}
		if len(userIDs) < limit && actor.CanSee(r.IdentityOwnerUserID) && r.checkDecider(actor) == nil && !r.ApprovalState.HasVoted(m.ID) {
			userIDs = append(userIDs, m.ID)
		}
	}
	return userIDs, err
}

// DecideInSlack implements notify.Approvals. Unlike Approve and Decline, it reports a duplicate decision as a conflict.
func (s *Service) DecideInSlack(ctx context.Context, actor access.Actor, requestID ids.UUID, argumentsHash string, isApproval bool) error {
	r, err := s.findRequest(ctx, actor, requestID, maxListedArgumentBytes)
	if err != nil {
		return err
	}
	_, linkOnlyReason := s.buildRequestView(r).FormatArguments()
	switch {
	case r.Status != "pending":
		return newNotPendingError(r)
	case argumentsHash != r.CanonicalArgumentsHash:
		return apierror.Conflict("arguments_changed", "The arguments have been edited since this message was posted. Open the request in Toolgate")
	case linkOnlyReason != "":
		return apierror.Conflict("console_required", "%s Decide this request in Toolgate", linkOnlyReason)
	case isApproval && r.ApprovalState.HasVoted(actor.UserID):
		return apierror.Conflict("already_approved", "You have already approved this request, and it needs another approver")
	}
	if isApproval {
		r, err = s.applyDecision(ctx, actor, requestID, "approved", requestRow.checkDecider, func(r requestRow) error {
			return s.Invocations.Approvals.Approve(ctx, actor, r.InvocationID, argumentsHash, nil, nil)
		})
		if err == nil && !r.ApprovalState.HasVoted(actor.UserID) {
			return newNotPendingError(r)
		}
		return err
	}
	declined, err := s.Decline(ctx, actor, DeclineInput{ByID: jsonapi.ByID{ID: requestID}, ArgumentsPrecondition: ArgumentsPrecondition{argumentsHash}})
	if err == nil && declined.DecidedByUserID != actor.UserID {
		return apierror.Conflict("action_not_pending", "The request was already declined")
	}
	return err
}

func newNotPendingError(r requestRow) error {
	descriptions := map[string]string{"approved": "was already approved", "rejected": "was already declined", "cancelled": "was cancelled"}
	return apierror.Conflict("action_not_pending", "The request %s", cmp.Or(descriptions[r.StoredStatus], "has expired"))
}
