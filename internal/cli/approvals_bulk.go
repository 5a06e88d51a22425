package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/jsonapi"
)

// callFilterFlags are the filters that approval requests and audited calls share.
type callFilterFlags struct {
	approval.Criteria
	user, agent, connection string
}

func (f *callFilterFlags) registerFlags(cmd *cobra.Command, loader *envLoader) {
	addResourceFlag(cmd, loader, apiclient.Members, &f.user, "user", "", "only calls for the member with this `email` address, or with a gateway token that they own")
	addResourceFlag(cmd, loader, apiclient.Agents, &f.agent, "agent", "", "only calls of the agent with this `name`")
	addResourceFlag(cmd, loader, apiclient.Connections, &f.connection, "connection", "", "only calls to the connection with this `key`")
	cmd.Flags().StringVar(&f.Client, "client", "", "only calls of the gateway tokens and signed-in clients with this `name` or ID")
	cmd.Flags().StringVar(&f.Tool, "tool", "", "only calls of the tool with this `name`")
	addEnumFlag(cmd, &f.Risk, "risk", "", "", "only calls of this risk; write includes destructive", "read", "write", "destructive")
}

func (f *callFilterFlags) registerFlagsWithSearch(cmd *cobra.Command, loader *envLoader) {
	f.registerFlags(cmd, loader)
	cmd.Flags().StringVarP(&f.Search, "search", "S", "", "only requests with this `text` in a name or in the arguments")
}

func (f *callFilterFlags) resolveCriteria(ctx context.Context, env *Env) (approval.Criteria, error) {
	criteria := f.Criteria
	var userErr, agentErr, connectionErr error
	criteria.UserID, userErr = apiclient.Members.ResolveID(ctx, env.Company, f.user)
	criteria.AgentID, agentErr = apiclient.Agents.ResolveID(ctx, env.Company, f.agent)
	criteria.ConnectionID, connectionErr = apiclient.Connections.ResolveID(ctx, env.Company, f.connection)
	return criteria, cmp.Or(userErr, agentErr, connectionErr)
}

func newGroupApprovalsCommand(loader *envLoader) *cobra.Command {
	var flags callFilterFlags
	var query approval.GroupQuery
	cmd := &cobra.Command{
		Use: "groups", Short: "Count the pending requests by tool and caller", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) (err error) {
			if query.Criteria, err = flags.resolveCriteria(ctx, env); err != nil {
				return err
			}
			list, err := env.Client.Get[approval.GroupList](ctx, env.Company.BuildPath("/tools/action-requests/groups?"+jsonapi.EncodeQuery(query).Encode()))
			if list.GroupCount > len(list.Groups) {
				defer env.Term.Err.Printf("Showing the largest %d of %d groups.\n", len(list.Groups), list.GroupCount)
			}
			header := term.NewHeader("REQUESTS", "TOOL", "RISK", "CALLER", "USER", "OLDEST")
			return env.Term.PrintList(list.Groups, err, "No request is pending.", header, func(g approval.Group) term.Row {
				return term.Row{
					g.RequestCount, term.Bold.Apply(g.Tool), colorStatus(g.RiskLevel), derefString(cmp.Or(g.ClientName, g.AgentName)), derefString(g.UserName), term.FormatAge(g.OldestCreatedAt),
				}
			})
		}),
	}
	flags.registerFlagsWithSearch(cmd, loader)
	addEnumFlag(cmd, &query.GroupBy, "by", "", "caller", "group by tool and caller, or by tool alone", "caller", "tool")
	return cmd
}

// bulkFlags select the pending requests of approve --all and decline --all.
type bulkFlags struct {
	callFilterFlags
	selectsAll, isConfirmed bool
}

func addBulkFlags(cmd *cobra.Command, loader *envLoader, incompatibleFlags ...string) *bulkFlags {
	f := &bulkFlags{}
	f.registerFlagsWithSearch(cmd, loader)
	cmd.Flags().BoolVar(&f.selectsAll, "all", false, "list every pending request that matches the filters, and decide those at once")
	cmd.Flags().BoolVarP(&f.isConfirmed, "yes", "y", false, "with --all, do not prompt for confirmation")
	for _, name := range incompatibleFlags {
		cmd.MarkFlagsMutuallyExclusive("all", name)
	}
	return f
}

// isSet reports whether any of the flags was passed.
func (f *bulkFlags) isSet() bool { return *f != bulkFlags{} }

// decideMatching prints the matching requests, and sends in with the hash of each as it was printed.
func (f *bulkFlags) decideMatching(ctx context.Context, env *Env, args []string, in approval.BulkInput) error {
	if !f.selectsAll || len(args) > 0 {
		return newExitError(exitUsage, "filters and --yes require --all, which cannot be combined with request IDs")
	}
	if !f.isConfirmed && !env.Term.IsInteractive() {
		return newExitError(exitUsage, "--all requires --yes unless it runs in a terminal")
	}
	criteria, err := f.resolveCriteria(ctx, env)
	if err != nil {
		return err
	}
	requests, _, err := env.Company.FindRequests(ctx, approval.Filter{Status: "pending", Criteria: criteria}, 0)
	if err != nil {
		return err
	}
	requests = slices.DeleteFunc(requests, func(r approval.Item) bool { return !r.CanDecide })
	if err := f.confirmRequests(ctx, env, in.Decision, requests); err != nil {
		return err
	}
	var total approval.BulkResult
	for chunk := range slices.Chunk(requests, approval.MaxBulkRequests) {
		in.Requests = nil
		for _, r := range chunk {
			in.Requests = append(in.Requests, approval.BulkItem{ID: r.ID, ArgumentsHash: r.CanonicalArgumentsHash})
		}
		var result approval.BulkResult
		if result, err = env.Client.Post[approval.BulkResult](ctx, env.Company.BuildPath("/tools/action-requests/decisions"), in); err != nil {
			break // the earlier results are still printed
		}
		total.Results = append(total.Results, result.Results...)
		total.SucceededCount, total.FailedCount = total.SucceededCount+result.SucceededCount, total.FailedCount+result.FailedCount
	}
	if err := cmp.Or(err, env.Term.PrintResult(total, nil, func() { printBulkResult(env.Term.Out, total) })); err != nil || total.FailedCount == 0 {
		return err
	}
	return newSilentExitError(exitError)
}

// confirmRequests prints each request's untruncated arguments and warnings, and returns an error if the user does not confirm.
func (f *bulkFlags) confirmRequests(ctx context.Context, env *Env, decision string, requests []approval.Item) error {
	if env.Term.JSON || len(requests) == 0 {
		return nil
	}
	var skippedCount int
	for _, r := range requests {
		env.Term.Out.Printf("%s  %s  %s  %s  %s\n", term.Faint.Apply(shortenID(r.ID)), term.Bold.Apply(r.Scope), colorStatus(r.RiskLevel), getCallerName(r),
			cmp.Or(string(r.Arguments), r.CanonicalArgumentsSummary.Summary))
		if len(r.Warnings) > 0 && decision == "approve" {
			env.Term.Out.PrintWarning("%s will not be approved, because it has warnings: %s", shortenID(r.ID), r.FormatWarnings())
			skippedCount++
		}
	}
	if f.isConfirmed {
		return nil
	}
	env.Term.DiscardInput()
	input, err := env.Term.PromptLine(ctx, "Type yes to "+decision+" "+term.FormatCount(len(requests)-skippedCount, "call")+":")
	if err == nil && !strings.EqualFold(input, "yes") {
		return newExitError(exitError, "no request was decided")
	}
	return err
}

func printBulkResult(out *term.Writer, result approval.BulkResult) {
	for _, item := range result.Results {
		if item.Error != "" {
			out.Printf("%s %s: %s\n", term.Red.Apply("!"), shortenID(item.ID), item.Error)
		} else {
			printApprovalResult(out, approval.Request{ID: item.ID, Status: item.Status, ApprovalsNeeded: item.ApprovalsNeeded})
		}
	}
	out.Printf("%s recorded, %d not applied.\n", term.FormatCount(result.SucceededCount, "decision"), result.FailedCount)
}
