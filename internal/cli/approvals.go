package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/ids"
)

// shortIDLength is the length of the ID suffix that tables display. A UUIDv7 prefix is a timestamp, so it is not distinctive.
const shortIDLength = 8

var requestStatuses = []string{"pending", "executing", "approved", "executed", "failed", "rejected", "expired", "cancelled"}

func shortenID(id ids.UUID) string { return string(id[len(id)-shortIDLength:]) }

func newApprovalsCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "approvals", Aliases: []string{"approval"}, Short: "List, approve and decline approval requests"}
	cmd.AddCommand(newListApprovalsCommand(loader), newGroupApprovalsCommand(loader), newShowApprovalCommand(loader), newApproveCommand(loader),
		newEditCommand(loader), newDeclineCommand(loader), newWatchCommand(loader))
	return cmd
}

// resolveRequestID accepts a complete action request ID or its last shortIDLength characters.
func resolveRequestID(ctx context.Context, env *Env, input string) (ids.UUID, error) {
	if id, err := ids.Parse(input); err == nil {
		return id, nil
	}
	if len(input) != shortIDLength {
		return "", newExitError(exitUsage, "%q is neither a request ID nor its last %d characters", input, shortIDLength)
	}
	for _, status := range requestStatuses {
		requests, _, err := env.Company.ListRequests(ctx, status, "", 0)
		if err != nil {
			return "", err
		}
		if matches := slices.DeleteFunc(requests, func(r approval.Item) bool { return shortenID(r.ID) != input }); len(matches) > 0 {
			request, err := apiclient.FindUnique("request", input, matches, func(r approval.Item) (ids.UUID, string) { return r.ID, input })
			return request.ID, err
		}
	}
	return "", newExitError(exitError, "there is no request %s", input)
}

func completePendingRequests(loader *envLoader) cobra.CompletionFunc {
	listPending := func(ctx context.Context, company apiclient.Company) ([]approval.Item, error) {
		pending, _, err := company.ListRequests(ctx, "pending", "", 100)
		return pending, err
	}
	return newCompletion(loader, listPending, func(r approval.Item) (string, string) { return shortenID(r.ID), r.Scope + " for " + getCallerName(r) })
}

func getCallerName(r approval.Item) string {
	return cmp.Or(r.TokenName, derefString(r.AgentName), "an MCP client")
}

func newListApprovalsCommand(loader *envLoader) *cobra.Command {
	var status string
	var limit uint
	var flags callFilterFlags
	cmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List approval requests, oldest first", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			criteria, err := flags.resolveCriteria(ctx, env)
			if err != nil {
				return err
			}
			requests, hasMore, err := env.Company.FindRequests(ctx, approval.Filter{Status: status, Criteria: criteria}, int(limit))
			if hasMore {
				defer env.Term.Err.Printf("Showing the oldest %d requests; --limit 0 lists all of them.\n", len(requests))
			}
			header := term.NewHeader("ID", "TOOL", "RISK", "REQUESTED BY", "AGE", "LEFT", "ARGUMENTS")
			return env.Term.PrintList(requests, err, "No request is "+status+".", header, func(r approval.Item) term.Row {
				return term.Row{
					shortenID(r.ID), term.Bold.Apply(r.Scope), colorStatus(r.RiskLevel), getCallerName(r),
					term.FormatAge(r.CreatedAt), formatTimeLeft(r), r.CanonicalArgumentsSummary.Summary,
				}
			})
		}),
	}
	flags.registerFlagsWithSearch(cmd, loader)
	addEnumFlag(cmd, &status, "status", "s", "pending", "list only requests with this status", requestStatuses...)
	cmd.Flags().UintVarP(&limit, "limit", "L", 100, "maximum number of requests to list; 0 lists all")
	return cmd
}

func formatTimeLeft(r approval.Item) string {
	if r.Status != "pending" {
		return "-"
	}
	return term.FormatDuration(time.Until(r.ExpiresAt))
}

func newShowApprovalCommand(loader *envLoader) *cobra.Command {
	var reveal bool
	cmd := &cobra.Command{
		Use: "show ID", Aliases: []string{"view"}, Short: "Show an approval request with its complete arguments", Args: cobra.ExactArgs(1),
		ValidArgsFunction: completeFirstArg(completePendingRequests(loader)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			id, err := resolveRequestID(ctx, env, args[0])
			if err != nil {
				return err
			}
			request, err := env.Company.GetRequest(ctx, id, reveal)
			return env.Term.PrintResult(request, err, func() { printRequest(ctx, env, request) })
		}),
	}
	cmd.Flags().BoolVar(&reveal, "reveal", false, "also show the masked values; this is audited")
	return cmd
}

func printRequest(ctx context.Context, env *Env, r approval.Item) {
	out := env.Term.Out
	out.Printf("%s  %s  %s\n", term.Bold.Apply(r.Scope), colorStatus(r.RiskLevel), term.Faint.Apply(shortenID(r.ID)))
	account := "the company's shared identity"
	if r.IdentityOwnerUserID != "" {
		account = "the personal identity of " + getUserName(ctx, env, r.IdentityOwnerUserID)
	}
	caller := getCallerName(r)
	if r.RequestedByUserID != "" {
		caller += ", for " + getUserName(ctx, env, r.RequestedByUserID)
	} else if r.TokenOwnerName != "" {
		caller += ", a token of " + r.TokenOwnerName
	}
	rows := []term.Row{
		term.NewField("Requested by", caller), term.NewField("Connection", r.ConnectionName+", as "+account),
		term.NewField("Reason", formatApprovalReason(ctx, env, r)), term.NewField("Created", term.FormatAge(r.CreatedAt)+" ago"),
		term.NewField("Status", colorStatus(r.GetDisplayStatus())),
	}
	if r.Status == "pending" {
		rows = append(rows, term.NewField("Expires in", formatTimeLeft(r)))
	}
	if r.QuorumUnsatisfiable {
		rows = append(rows, term.Row{term.Bold.Apply("Warning"), "The quorum cannot be met, because too few members may approve. An admin can decline the request"})
	}
	for _, budget := range r.ExceededBudgets {
		if excess := budget.DescribeExcess(); !strings.Contains(r.Explanation, excess) { // after an edit, r.Explanation describes the original amount
			rows = append(rows, term.NewField("Budget", excess))
		}
	}
	rows = append(rows, buildDataFlowRows(r.DataFlow)...)
	if r.PossiblyRun {
		rows = append(rows, term.Row{term.Bold.Apply("Warning"), "Toolgate was restored from a backup, and this call may have run already"})
	}
	if r.ResultSummary != nil {
		rows = append(rows, term.NewField("Result", *r.ResultSummary))
	}
	if len(r.MaskedFields) > 0 {
		rows = append(rows, term.NewField("Masked", strings.Join(r.MaskedFields, ", ")))
	}
	out.PrintFields(append(rows, buildApprovalStateRows(ctx, env, r)...))
	if r.Arguments == nil {
		out.Printf("%s\n  %s\n", term.Faint.Apply("Arguments (summary)"), r.CanonicalArgumentsSummary.Summary)
		return
	}
	out.PrintSection("Arguments", term.FormatIndentedJSON(r.Arguments))
}

// formatApprovalReason returns r.Explanation, followed by the name of the first matched policy that still exists.
func formatApprovalReason(ctx context.Context, env *Env, r approval.Item) string {
	policies, _ := apiclient.Policies.List(ctx, env.Company) // the policy name is optional
	if index := slices.IndexFunc(policies, func(p rules.Policy) bool { return slices.Contains(r.MatchedPolicyIDs, p.ID) }); index >= 0 {
		return r.Explanation + " (" + policies[index].Name + ")"
	}
	return r.Explanation
}

// getUserName returns id if the lookup fails, so that the request can still be displayed.
func getUserName(ctx context.Context, env *Env, id ids.UUID) string {
	member, _ := apiclient.Members.Find(ctx, env.Company, string(id))
	return cmp.Or(member.Name, string(id))
}

// buildApprovalStateRows lists the approvals given, the approvals still required, and any edit of the arguments.
func buildApprovalStateRows(ctx context.Context, env *Env, r approval.Item) (rows []term.Row) {
	var approvers, pendingApprovers []string
	for _, vote := range r.Approvals {
		approvers = append(approvers, getUserName(ctx, env, vote.UserID))
	}
	for _, id := range r.AwaitedUserIDs {
		pendingApprovers = append(pendingApprovers, getUserName(ctx, env, id))
	}
	for _, id := range r.AwaitedGroupIDs {
		pendingApprovers = append(pendingApprovers, "the group "+getGroupName(ctx, env, id))
	}
	if len(approvers) > 0 {
		rows = append(rows, term.NewField("Approved by", strings.Join(approvers, ", ")))
	}
	if r.Status == "pending" && len(r.Quorums) > 0 {
		required := term.FormatCount(r.ApprovalsNeeded, "more approval") + ", from " + strings.Join(pendingApprovers, ", ")
		rows = append(rows, term.NewField("Requires", strings.TrimSuffix(required, ", from ")))
	}
	if r.Status == "pending" && !r.CanDecide {
		rows = append(rows, term.NewField("Not permitted", r.CannotDecideReason))
	}
	if r.Edit == nil {
		return rows
	}
	rows = append(rows, term.NewField("Edited by", term.Yellow.Apply(getUserName(ctx, env, r.Edit.UserID))))
	for _, change := range r.Edit.Changes {
		rows = append(rows, term.Row{"", fmt.Sprintf("%s: %s → %s", change.Path, cmp.Or(string(change.From), "(absent)"), cmp.Or(string(change.To), "(absent)"))})
	}
	return append(rows, term.NewField("Hash", r.CanonicalArgumentsHash))
}
