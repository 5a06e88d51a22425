package cli

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/connectors"
	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/management/testcall"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// defaultAgentName is the agent whose access a user's call has if --agent is not set.
const defaultAgentName = "command-line"

type callOptions struct {
	argsFlag, agent, idempotencyKey string
	approvalTimeout                 time.Duration
}

// callState is the state of a call in the tool.result format, for both hooks API calls and test calls.
type callState struct {
	invocation.ToolResult
	ActionRequestID ids.UUID `json:"action_request_id,omitzero"`

	displayText string       // result for text mode
	refresh     func() error // reloads the state from the server
}

func (c *callState) isInProgress() bool {
	return c.Status == "pending_approval" || c.Status == "running"
}

func newCallCommand(loader *envLoader) *cobra.Command {
	var opts callOptions
	cmd := &cobra.Command{
		Use: "call TOOL [name=text | name:=JSON ...]", Short: "Call a tool under the same policies as an agent",
		Long: "Calls a tool, waits for any required approval, and prints the result.\n" + argumentsHelp + "\n\n" +
			"With a user's key, the call has the access of --agent. With an agent's key in TOOLGATE_KEY, the call runs as that agent.",
		Example: "  toolgate call notes.get_note id:=1\n  toolgate call notes.create_note --args @note.json --wait 0",
		Args:    cobra.MinimumNArgs(1), ValidArgsFunction: completeTool(loader),
		RunE: func(cmd *cobra.Command, args []string) error {
			env, err := loader.load() // an agent's key needs no company
			if err != nil {
				return err
			}
			arguments, err := readArguments(cmd.Context(), env, opts.argsFlag, args[1:])
			if err != nil {
				return err
			}
			return runCall(cmd.Context(), env, args[0], arguments, opts)
		},
	}
	cmd.Flags().StringVar(&opts.argsFlag, "args", "", argumentsFlagHelp)
	addResourceFlag(cmd, loader, apiclient.Agents, &opts.agent, "agent", "a", "`name` of the agent to call as (default: "+defaultAgentName+", created on first use)")
	cmd.Flags().StringVar(&opts.idempotencyKey, "idempotency-key", "", "idempotency `key`; a retry with the same key returns the same call")
	cmd.Flags().DurationVar(&opts.approvalTimeout, "wait", 24*time.Hour, "how long to wait for an approval before exiting with 5")
	return cmd
}

func runCall(ctx context.Context, env *Env, toolName string, arguments jsontext.Value, opts callOptions) (err error) {
	if opts.idempotencyKey != "" {
		env.Client = env.Client.WithHeader("Idempotency-Key", opts.idempotencyKey)
	}
	var call *callState
	if opts.agent == "" && hasAgentKey(ctx, env) {
		call, err = submitAgentCall(ctx, env, toolName, arguments)
	} else {
		call, err = submitTestCall(ctx, env, toolName, arguments, opts.agent)
	}
	if err == nil && call.isInProgress() {
		err = waitForCall(ctx, env, call, opts.approvalTimeout)
	}
	switch err = env.Term.PrintResult(call, err, func() { printCall(env.Term, call) }); {
	case err != nil || call.Status == "succeeded":
		return err
	case call.isInProgress():
		return newExitError(exitPending, "the call is pending approval and runs once approved; run the same command again to get the result")
	case call.Status == "failed":
		return newExitError(exitFailed, "the call failed (%s): %s", call.Error.Code, call.Error.Message)
	}
	return newExitError(exitDenied, "the call did not run (%s): %s", call.Error.Code, call.Error.Message)
}

func hasAgentKey(ctx context.Context, env *Env) bool {
	if os.Getenv(keyVariable) == "" {
		return false
	}
	_, err := env.Client.Get[identity.Agent](ctx, "/api/agents/me")
	return err == nil
}

func printCall(t *term.Terminal, call *callState) {
	if call.Repaired != nil {
		t.Err.PrintWarning("%s", call.Repaired.Notice)
	}
	if call.Edited != nil {
		t.Err.PrintWarning("The approver changed the arguments to %s", term.Truncate(string(call.Edited.Arguments), 500))
	}
	if call.Masked != nil && !strings.Contains(call.displayText, call.Masked.Notice) {
		t.Err.PrintWarning("%s", call.Masked.Notice)
	}
	if call.Replay != nil && !strings.Contains(call.displayText, call.Replay.Notice) && call.Error == nil {
		t.Err.PrintWarning("%s", call.Replay.Notice)
	}
	if call.displayText != "" {
		t.Out.PrintBlock("", call.displayText)
	}
}

func waitForCall(ctx context.Context, env *Env, call *callState, approvalTimeout time.Duration) error {
	message := "Waiting for the result"
	if call.Status == "pending_approval" {
		message = "Waiting for approval"
		env.Term.Err.Printf("%s A user must approve this call: toolgate approvals approve %s\n", term.Yellow.Apply("?"), shortenID(call.ActionRequestID))
	}
	stopSpinner, deadline := env.Term.Err.StartSpinner(message), time.Now().Add(approvalTimeout)
	err := pollUntil(ctx, env, func() (bool, error) {
		err := call.refresh()
		return !call.isInProgress() || call.Status == "pending_approval" && time.Now().After(deadline), err
	})
	if stopSpinner(); errors.Is(err, context.Canceled) {
		env.Term.Err.Printf("Stopped waiting. The call %s was not cancelled, and may still run.\n", call.InvocationID)
	}
	return err
}

func submitAgentCall(ctx context.Context, env *Env, scope string, arguments jsontext.Value) (*callState, error) {
	call, err := env.Client.Post[callState](ctx, "/hooks/v1/tools/invoke", struct {
		Version   string         `json:"version"`
		Scope     string         `json:"requested_scope"`
		Arguments jsontext.Value `json:"arguments"`
	}{"1", scope, arguments})
	if err != nil {
		return nil, err
	}
	if call.Status = "running"; call.ActionRequestID != "" {
		call.Status = "pending_approval"
	}
	call.refresh = func() error {
		latest, err := env.Client.Get[invocation.ToolResult](ctx, "/hooks/v1/tools/invocations/"+call.InvocationID+"?wait=1")
		if err == nil {
			call.ToolResult = latest
		}
		if call.Result != nil {
			call.displayText = term.FormatIndentedJSON(call.Result)
		}
		return err
	}
	return &call, nil
}

// statusByPhase maps a test call's phase to a tool.result status.
var statusByPhase = map[string]string{"waiting": "pending_approval", "running": "running", "denied": "denied", "cancelled": "denied", "expired": "expired"}

// statusByReplayedStatus maps the status of a replayed invocation that did not run to a tool.result status.
var statusByReplayedStatus = map[invocation.Status]string{
	invocation.Denied: "denied", invocation.RateLimited: "denied", invocation.Cancelled: "denied", invocation.Expired: "expired",
}

func submitTestCall(ctx context.Context, env *Env, toolName string, arguments jsontext.Value, agentName string) (*callState, error) {
	if err := selectCompany(ctx, env); err != nil {
		return nil, err
	}
	tool, err := env.Company.FindTool(ctx, toolName)
	if err != nil {
		return nil, err
	}
	agentID, err := resolveCallingAgent(ctx, env, agentName)
	if err != nil {
		return nil, err
	}
	path := apiclient.BuildConnectionPath(tool.ConnectionID, "/test-calls")
	stopSpinner := env.Term.Err.StartSpinner("Calling " + tool.Scope)
	outcome, err := env.Client.Post[testcall.Outcome](ctx, path, testcall.CallRequest{AgentID: agentID, ToolName: tool.Scope, Parameters: arguments})
	if stopSpinner(); err != nil {
		return nil, err
	}
	call := &callState{ActionRequestID: outcome.ActionRequestID, ToolResult: invocation.ToolResult{InvocationID: outcome.InvocationID, RequestedScope: tool.Scope, Repaired: outcome.Repaired}}
	call.refresh = func() error {
		progress, err := env.Client.Get[testcall.Progress](ctx, path+"/"+string(call.ActionRequestID))
		if err == nil {
			call.setResult(statusByPhase[progress.Phase], progress.TerminalResult)
		}
		return err
	}
	switch {
	case outcome.Replay != nil: // polling the action request would return the earlier outcome without the notice
		call.setResult(statusByReplayedStatus[outcome.Replay.Status], outcome.TerminalResult)
	case call.ActionRequestID != "":
		return call, call.refresh()
	case outcome.Decision == "off":
		call.setResult("denied", outcome.TerminalResult)
	case outcome.Result == nil && outcome.Error == nil:
		return nil, newExitError(exitPending, "the call %s has not completed; run the same command again to get the result", call.InvocationID)
	default:
		call.setResult("", outcome.TerminalResult)
	}
	return call, nil
}

// setResult copies a test call's result into c. An empty status means that the call ran, and source determines whether it succeeded.
func (c *callState) setResult(status string, source testcall.TerminalResult) {
	c.Status, c.Edited, c.Replay, c.Masked = cmp.Or(status, "succeeded"), source.Edited, source.Replay, source.Masked
	if callErr := source.Error; callErr != nil {
		c.Status, c.Error = cmp.Or(status, "failed"), &invocation.Error{Code: callErr.ReasonCode, Message: callErr.Message, Details: callErr.Details}
		if callErr.Details != nil && c.Status == "failed" {
			c.displayText = term.FormatIndentedJSON(callErr.Details)
		}
	} else if result := source.Result; result != nil {
		c.Result, c.displayText = jsonapi.MustMarshal(result.Data), result.Content
		if content := jsontext.Value(result.Content); content.IsValid() {
			c.displayText = term.FormatIndentedJSON(content)
		} else if result.Content == "" {
			c.displayText = term.FormatIndentedJSON(c.Result)
		}
		if result.Error != "" {
			c.Status, c.Result, c.Error = "failed", nil, &invocation.Error{Code: connectors.CodeToolError, Message: result.Error, Details: c.Result}
		}
	} else if !c.isInProgress() {
		c.Status, c.Error = cmp.Or(status, "failed"), &invocation.Error{Code: "no_result", Message: "The call ended without a result"}
	}
}

// resolveCallingAgent returns the ID of the agent name. If name is empty, it uses defaultAgentName and creates that agent if necessary.
func resolveCallingAgent(ctx context.Context, env *Env, name string) (ids.UUID, error) {
	if name != "" {
		return apiclient.Agents.ResolveID(ctx, env.Company, name)
	}
	agents, err := apiclient.Agents.List(ctx, env.Company)
	if index := slices.IndexFunc(agents, func(a identity.Agent) bool { return a.Name == defaultAgentName }); index >= 0 {
		return agents[index].ID, nil
	} else if err != nil {
		return "", err
	}
	created, err := env.Client.Post[identity.Agent](ctx, env.Company.BuildPath("/agents"), apiclient.Fields{"name": defaultAgentName})
	if getExitCode(err) == exitAuth {
		return "", newExitError(exitUsage, "specify the agent to call as with --agent%s", apiclient.FormatChoices(agents, apiclient.Agents.Identify))
	} else if err == nil {
		env.Term.Err.Printf("Created the agent %s. Calls without --agent have its access.\n", defaultAgentName)
	}
	return created.ID, err
}
