package cli

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/ids"
)

func addHashFlag(cmd *cobra.Command, hash *string) {
	cmd.Flags().StringVar(hash, "hash", "", "the arguments `hash` that 'show' prints; required if the arguments have been edited")
}

func newApproveCommand(loader *envLoader) *cobra.Command {
	var body approval.ApproveInput
	var duration time.Duration
	var bulk *bulkFlags
	cmd := &cobra.Command{
		Use: "approve [ID...]", Short: "Approve and run calls",
		Long: "Approves each call and reports its result. In a terminal and without an ID, it prompts for each pending request.",
		Args: cobra.ArbitraryArgs, ValidArgsFunction: completePendingRequests(loader),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			if bulk.isSet() {
				return bulk.decideMatching(ctx, env, args, approval.BulkInput{Decision: "approve"})
			}
			if body.RememberForSeconds = int(duration.Seconds()); duration != 0 && duration < time.Second {
				return newExitError(exitUsage, "--for must be at least 1s, such as 15m or 1h")
			}
			if len(args) > 0 {
				return decideRequests(ctx, env, args, func(id ids.UUID) (approval.Request, error) { return approveRequest(ctx, env, id, body) })
			}
			if !env.Term.IsInteractive() || body.RememberAction || duration != 0 {
				return newExitError(exitUsage, "specify the ID of each request to approve; 'toolgate approvals list' shows the IDs")
			}
			pending, _, err := env.Company.ListRequests(ctx, "pending", "", 0)
			if err == nil && len(pending) == 0 {
				env.Term.Err.Printf("No request is pending.\n")
			}
			for _, request := range pending {
				if err == nil {
					err = reviewRequest(ctx, env, request.ID)
				}
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&body.RememberAction, "always", false, "also allow this caller's future calls to this tool, with any arguments (admins only)")
	cmd.Flags().DurationVar(&duration, "for", 0, "also allow this caller's calls to this tool for this `duration`: at most 1h, or 168h for an admin")
	cmd.MarkFlagsMutuallyExclusive("always", "for")
	addHashFlag(cmd, &body.ArgumentsHash)
	bulk = addBulkFlags(cmd, loader, "always", "for", "hash")
	return cmd
}

func newEditCommand(loader *envLoader) *cobra.Command {
	var body approval.ApproveInput
	var argsFlag string
	cmd := &cobra.Command{
		Use: "edit ID [ARGUMENT...]", Short: "Approve a call with edited arguments", Args: cobra.MinimumNArgs(1),
		Long:    argumentsHelp + "\nWithout --args, all other arguments are unchanged. A value left as [REDACTED] is also unchanged.",
		Example: "  toolgate approvals edit 5c1e09ab amount:=90", ValidArgsFunction: completeFirstArg(completePendingRequests(loader)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			if argsFlag == "" && len(args) == 1 {
				return newExitError(exitUsage, "specify the changes with name=text, name:=JSON or --args")
			}
			return decideRequests(ctx, env, args[:1], func(id ids.UUID) (approval.Request, error) {
				request, err := env.Company.GetRequest(ctx, id, false)
				if err == nil {
					body.Arguments, err = readArguments(ctx, env, cmp.Or(argsFlag, string(request.Arguments)), args[1:])
				}
				if err != nil {
					return approval.Request{}, err
				}
				return approveRequest(ctx, env, id, body)
			})
		}),
	}
	cmd.Flags().StringVar(&argsFlag, "args", "", argumentsFlagHelp)
	addHashFlag(cmd, &body.ArgumentsHash)
	return cmd
}

func newDeclineCommand(loader *envLoader) *cobra.Command {
	var body approval.DeclineInput
	var bulk *bulkFlags
	cmd := &cobra.Command{
		Use: "decline ID...", Short: "Decline calls", ValidArgsFunction: completePendingRequests(loader),
		Args: func(cmd *cobra.Command, args []string) error {
			if bulk.isSet() {
				return nil
			}
			return cobra.MinimumNArgs(1)(cmd, args)
		},
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			if bulk.isSet() {
				return bulk.decideMatching(ctx, env, args, approval.BulkInput{Decision: "decline", Reason: body.Reason})
			}
			return decideRequests(ctx, env, args, func(id ids.UUID) (approval.Request, error) { return declineRequest(ctx, env, id, body) })
		}),
	}
	cmd.Flags().StringVarP(&body.Reason, "reason", "r", "", "`text` to return to the agent")
	addHashFlag(cmd, &body.ArgumentsHash)
	bulk = addBulkFlags(cmd, loader, "hash")
	return cmd
}

func approveRequest(ctx context.Context, env *Env, id ids.UUID, body approval.ApproveInput) (approval.Request, error) {
	defer env.Term.Err.StartSpinner("Running the call")()
	return env.Client.Post[approval.Request](ctx, env.Company.BuildRequestPath(id, "/approve"), body)
}

func declineRequest(ctx context.Context, env *Env, id ids.UUID, body approval.DeclineInput) (approval.Request, error) {
	return env.Client.Post[approval.Request](ctx, env.Company.BuildRequestPath(id, "/decline"), body)
}

// decideRequests calls decide for each request ID in args. It continues after a failure, and returns the exit code of the first one.
func decideRequests(ctx context.Context, env *Env, args []string, decide func(ids.UUID) (approval.Request, error)) error {
	var decided []approval.Request
	var exitCode int
	for _, arg := range args {
		var request approval.Request
		id, err := resolveRequestID(ctx, env, arg)
		if err == nil {
			request, err = decide(id)
		}
		if err == nil && isRunning(request) && !request.RunsInClient { // a client may never report the outcome
			request, err = waitForCompletion(ctx, env, request)
		}
		if errors.Is(err, context.Canceled) {
			return err
		} else if err != nil {
			env.Term.Err.Printf("toolgate: %s: %v\n", arg, err)
			exitCode = cmp.Or(exitCode, getExitCode(err))
			continue
		}
		if decided = append(decided, request); !env.Term.JSON {
			printApprovalResult(env.Term.Out, request)
			printRememberedUntil(env.Term.Out, request)
		}
		if request.Status == "failed" || request.Status == "cancelled" {
			exitCode = cmp.Or(exitCode, exitFailed)
		}
	}
	if env.Term.JSON {
		return cmp.Or(env.Term.Out.PrintJSON(decided), newSilentExitError(exitCode))
	}
	return newSilentExitError(exitCode)
}

func isRunning(r approval.Request) bool { return r.Status == "approved" || r.Status == "executing" }

// waitForCompletion polls a call that was still running when the approve request returned, so that the exit code reflects its result.
func waitForCompletion(ctx context.Context, env *Env, request approval.Request) (approval.Request, error) {
	env.Term.Err.Printf("Approved %s, which is still running. Ctrl-C stops waiting, but does not cancel the call.\n", shortenID(request.ID))
	err := pollUntil(ctx, env, func() (bool, error) {
		latest, err := env.Company.GetRequest(ctx, request.ID, false)
		if err == nil {
			latest.RememberedUntil = request.RememberedUntil // only the approve response has it
			request = latest.Request
		}
		return !isRunning(request), err
	})
	return request, err
}

func printApprovalResult(out *term.Writer, r approval.Request) {
	switch id := shortenID(r.ID); r.GetDisplayStatus() {
	case invocation.CodeOutcomeUnknown:
		out.Printf("%s Approved %s, and its outcome is unknown: check with the provider before you retry it\n", term.Yellow.Apply("?"), id)
	case "approved":
		out.PrintSuccess("Approved %s", id)
	case "rejected":
		out.Printf("%s Declined %s\n", term.Red.Apply("✗"), id)
	case "pending":
		out.PrintSuccess("Approved %s, which requires %s", id, term.FormatCount(r.ApprovalsNeeded, "more approval"))
	case "executed":
		out.PrintSuccess("Approved %s, and it ran: %s", id, term.Truncate(derefString(r.ResultSummary), 200))
	case "failed", "cancelled":
		reason := cmp.Or(derefString(r.Error), "see 'toolgate audit --invocation "+r.InvocationID+"'") // only the approve response sets r.Error
		out.Printf("%s Approved %s, but it %s: %s\n", term.Red.Apply("!"), id, strings.Replace(r.Status, "cancelled", "was cancelled", 1), reason)
	default:
		out.PrintSuccess("Approved %s, which is %s", id, r.GetDisplayStatus())
	}
}

func newWatchCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "watch", Short: "Show each new approval request, and prompt for a decision", Args: cobra.NoArgs,
		Long: "Shows the pending requests, and then each new one. In a terminal, it prompts for a decision.\nWith --json, it prints one request per line.",
		RunE: loader.wrapCommand(watchRequests),
	}
}

func watchRequests(ctx context.Context, env *Env, _ []string) error {
	env.Term.Err.Printf("Watching for approval requests. Press Ctrl-C to stop.\n")
	var tracker rowTracker
	return pollUntil(ctx, env, func() (bool, error) {
		startedAt := time.Now()
		pending, _, err := env.Company.ListRequests(ctx, "pending", tracker.watermark, 0)
		if err != nil {
			return false, err
		}
		for _, request := range pending {
			if !tracker.addRow(string(request.ID), string(request.ID), startedAt) {
				continue
			}
			if env.Term.JSON {
				env.Term.Out.PrintJSONLine(request)
			} else if err := reviewRequest(ctx, env, request.ID); err != nil {
				delete(tracker.seen, string(request.ID))
				return false, err
			}
		}
		tracker.advanceWatermark(startedAt)
		return false, nil
	})
}

// reviewRequest prints the request id if it is still pending, and prompts for a decision if the user may make one.
func reviewRequest(ctx context.Context, env *Env, id ids.UUID) error {
	for reveal := false; ; {
		request, err := env.Company.GetRequest(ctx, id, reveal)
		if err != nil || request.Status != "pending" {
			return ignoreConflict(env, err)
		}
		env.Term.Out.Printf("\n")
		printRequest(ctx, env, request)
		if !env.Term.IsInteractive() || !request.CanDecide || request.HasApproved {
			return nil
		}
		var decided approval.Request
		precondition := approval.ArgumentsPrecondition{ArgumentsHash: request.CanonicalArgumentsHash}
		choice, err := promptDecision(ctx, env, request)
		switch choice {
		case "reveal":
			reveal = true
			continue
		case "edit":
			body := approval.ApproveInput{ArgumentsPrecondition: precondition}
			if body.Arguments, err = promptEdits(ctx, env, request.Arguments); err != nil {
				return err
			} else if body.Arguments == nil {
				continue
			}
			if decided, err = approveRequest(ctx, env, id, body); apiclient.GetError(err).Status/100 == 4 {
				env.Term.Err.Printf("%v\n", err)
				continue
			}
		case "approve":
			decided, err = approveRequest(ctx, env, id, approval.ApproveInput{ArgumentsPrecondition: precondition})
		case "decline":
			var reason string
			if reason, err = env.Term.PromptLine(ctx, "Reason for the agent (optional):"); err == nil {
				decided, err = declineRequest(ctx, env, id, approval.DeclineInput{ArgumentsPrecondition: precondition, Reason: reason})
			}
		default:
			return err
		}
		if err == nil {
			printApprovalResult(env.Term.Out, decided)
		}
		return ignoreConflict(env, err)
	}
}

// ignoreConflict prints a 409 error and returns nil for it: the request has expired or another approver has decided it.
func ignoreConflict(env *Env, err error) error {
	if apiclient.GetError(err).Status == http.StatusConflict {
		env.Term.Err.Printf("%v\n", err)
		return nil
	}
	return err
}

// promptDecision has no default choice and discards buffered input, so that an accidental keystroke cannot decide a request.
// The prompt repeats the tool name, because long arguments can scroll the header out of view.
func promptDecision(ctx context.Context, env *Env, r approval.Item) (string, error) {
	choices, prompt := []string{"approve", "edit", "decline", "skip"}, "[a]pprove, [e]dit, [d]ecline or [s]kip?"
	if len(r.MaskedFields) > 0 {
		choices, prompt = append(choices, "reveal"), "[a]pprove, [e]dit, [d]ecline, [r]eveal masked values, or [s]kip?"
	}
	env.Term.DiscardInput()
	for {
		input, err := env.Term.PromptLine(ctx, r.Scope+" for "+getCallerName(r)+": "+prompt)
		if err != nil {
			return "", err
		}
		for _, choice := range choices {
			if input != "" && strings.HasPrefix(choice, strings.ToLower(input)) {
				return choice, nil
			}
		}
	}
}

// promptEdits reads name=value pairs until an empty line, and returns arguments with those edits. It returns nil if there are none.
func promptEdits(ctx context.Context, env *Env, arguments jsontext.Value) (edited jsontext.Value, _ error) {
	for {
		pair, err := env.Term.PromptLine(ctx, "Change, as name=text or name:=JSON (Enter when done):")
		if err != nil || pair == "" {
			return edited, err
		}
		if next, err := readArguments(ctx, env, string(arguments), []string{pair}); err != nil {
			env.Term.Err.Printf("%v\n", err)
		} else {
			arguments, edited = next, next
		}
	}
}
