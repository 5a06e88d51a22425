package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/management/dryrun"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/spelling"
	"toolgate/internal/policy"
)

var exitCodeByEffect = map[policy.Effect]int{policy.Deny: exitDenied, policy.RateLimited: exitDenied, policy.RequireApproval: exitPending}

func newPolicyCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "policy", Short: "Test policies, and inspect budgets and trust rules"}
	cmd.AddCommand(newPolicyTestCommand(loader), newShadowCommand(loader), newBudgetsCommand(loader), newTrustCommand(loader))
	return cmd
}

func newPolicyTestCommand(loader *envLoader) *cobra.Command {
	var argsFlag, agent, gateway, user string
	var fullTrace bool
	var heldLabels []string
	cmd := &cobra.Command{
		Use: "test TOOL [name=text | name:=JSON ...]", Short: "Show the policy decision for a call, without running it",
		Long:    "Evaluates a call without running it. It exits with 0 if the call is allowed, 3 if it is denied, and 5 if it requires approval.\n" + argumentsHelp,
		Example: "  toolgate policy test notes.delete_note id:=1 --gateway toolgate",
		Args:    cobra.MinimumNArgs(1), ValidArgsFunction: completeTool(loader),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			caller := dryrun.Caller{HeldLabels: heldLabels}
			var errs [4]error
			caller.AgentID, errs[0] = apiclient.Agents.ResolveID(ctx, env.Company, agent)
			caller.GatewayID, errs[1] = apiclient.Gateways.ResolveID(ctx, env.Company, gateway)
			caller.UserID, errs[2] = apiclient.Members.ResolveID(ctx, env.Company, user)
			body := caller.BuildRequest(args[0], nil)
			body.Request.Arguments, errs[3] = readArguments(ctx, env, argsFlag, args[1:])
			if err := cmp.Or(errs[:]...); err != nil {
				return err
			}
			result, err := env.Client.Post[dryrun.Result](ctx, env.Company.BuildPath("/tools/policy/test"), body)
			if result.Decision.ReasonCode == policy.ReasonMissingTool { // a misspelled tool name must not exit with exitDenied
				return fmt.Errorf("%w%s", apiclient.NewUnknownToolError(args[0]), spelling.FormatSuggestion(result.NearestToolName))
			}
			err = env.Term.PrintResult(result, err, func() { printDecision(env.Term.Out, result, fullTrace) })
			return cmp.Or(err, newSilentExitError(exitCodeByEffect[result.Decision.Effect]))
		}),
	}
	cmd.Flags().StringVar(&argsFlag, "args", "", argumentsFlagHelp)
	addResourceFlag(cmd, loader, apiclient.Agents, &agent, "agent", "a", "`name` of the calling agent")
	addResourceFlag(cmd, loader, apiclient.Gateways, &gateway, "gateway", "g", "`name` of the gateway that receives the call")
	addResourceFlag(cmd, loader, apiclient.Members, &user, "user", "", "`email` of the user on whose behalf the call is made")
	cmd.Flags().StringSliceVar(&heldLabels, "held-labels", nil, "data-flow `labels` that the caller holds: untrusted_content, private_data")
	cmd.Flags().BoolVar(&fullTrace, "trace", false, "also show the policies that do not match, with the reason")
	return cmd
}

func printDecision(out *term.Writer, result dryrun.Result, fullTrace bool) {
	decision := result.Decision
	out.Printf("%s  %s\n%s\n", colorStatus(decision.Effect.String()), term.Faint.Apply(decision.ReasonCode), decision.Explanation)
	var rows []term.Row
	for _, step := range result.Trace {
		switch {
		case step.Decided:
			rows = append(rows, term.Row{term.Bold.Apply("decides"), step.Kind, step.Name, step.Reason})
		case step.Matched:
			rows = append(rows, term.Row{"matches", step.Kind, step.Name, step.Reason})
		case fullTrace || step.Kind != "policy":
			rows = append(rows, term.Row{term.Faint.Apply("no match"), step.Kind, step.Name, step.Reason})
		}
	}
	if rows != nil {
		out.Printf("\n")
		out.PrintFields(rows)
	}
}

func newShadowCommand(loader *envLoader) *cobra.Command {
	var start, enforce bool
	cmd := newResourceCommand(loader, apiclient.Policies, "shadow POLICY", "Show the decisions that a policy in shadow mode would have changed",
		func(ctx context.Context, env *Env, p rules.Policy) error {
			path := env.Company.BuildPath("/tools/policies/" + string(p.ID))
			if start || enforce {
				return setShadowMode(ctx, env, path, start)
			}
			report, err := env.Client.Get[reporting.ShadowReport](ctx, path+"/shadow")
			if err == nil && !env.Term.JSON && (!p.Shadow || !p.Enabled) {
				return newExitError(exitError, "%q is not running in shadow mode; enable shadow mode with --start", p.Name)
			}
			return env.Term.PrintResult(report, err, func() { printShadowReport(env.Term.Out, report) })
		})
	cmd.Flags().BoolVar(&start, "start", false, "enable the policy in shadow mode, in which it does not affect decisions")
	cmd.Flags().BoolVar(&enforce, "enforce", false, "enforce the policy")
	cmd.MarkFlagsMutuallyExclusive("start", "enforce")
	return cmd
}

func setShadowMode(ctx context.Context, env *Env, policyPath string, shadow bool) error {
	saved, err := env.Client.FetchJSON[rules.SavedPolicy](ctx, http.MethodPatch, policyPath, map[string]bool{"shadow": shadow, "enabled": true})
	return env.Term.PrintResult(saved, err, func() {
		if shadow {
			env.Term.Out.Printf("%s is in shadow mode, and does not affect decisions.\n", term.Bold.Apply(saved.Name))
		} else {
			env.Term.Out.Printf("%s is enforced.\n", term.Bold.Apply(saved.Name))
		}
		for _, warning := range saved.Warnings {
			env.Term.Err.PrintWarning("%s", warning.Message)
		}
	})
}

func printShadowReport(out *term.Writer, report reporting.ShadowReport) {
	out.Printf("The policy has matched %s since %s, and would have changed %d.\n",
		term.FormatCount(int(report.Matched), "call"), report.Since.Local().Format(time.DateTime), report.Changed)
	if report.Matched == 0 {
		return
	}
	outcomes := []term.Row{term.NewHeader("CALLS", "WAS", "WOULD BE")}
	for _, o := range report.Outcomes {
		outcomes = append(outcomes, term.Row{o.Count, colorStatus(o.Decision), colorStatus(o.WouldDecide)})
	}
	examples := []term.Row{term.NewHeader("AGE", "WAS", "WOULD BE", "CALLER", "TOOL", "ARGUMENTS")}
	for _, e := range report.Examples {
		examples = append(examples, term.Row{term.FormatAge(e.CreatedAt), colorStatus(e.Decision), colorStatus(e.WouldDecide), e.CallerName, e.ToolName, e.ArgumentsSummary.Summary})
	}
	for _, table := range [][]term.Row{outcomes, examples} {
		out.Printf("\n")
		out.PrintTable(table)
	}
}
