// Package clienthook handles the hook events of coding agents. It converts a call of the agent's own tools to an invocation, and its decision to the client's format.
package clienthook

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// expiryMargin lets the workflow expire an approval request before the handler cancels it.
const expiryMargin = time.Second

var errNotEnabled = apierror.Conflict("coding_agent_not_enabled", "The company has no connection "+connectors.ClientConnectionKey+", or it is archived. An admin creates or restores it with 'toolgate hook enable'")

// Service handles hook events.
type Service struct {
	Snapshots   *snapshot.Cache
	Invocations *invocation.Submitter
}

// Options are the settings of the hook command that sent an event.
type Options struct {
	Client      string `json:"-" query:"client"`
	Project     string `json:"-" query:"project"`
	Home        string `json:"-" query:"home"`
	Gateway     string `json:"-" query:"gateway"` // the name of the client's MCP server that is a gateway of this instance
	WaitSeconds int    `json:"-" query:"wait" validate:"min=1,max=3600"`
}

// HandleEvent returns the output of the hook. Before a tool call, it waits up to options.WaitSeconds for an approver, and an error must deny the call.
func (s *Service) HandleEvent(ctx context.Context, caller access.Actor, options Options, event Event) (Output, error) {
	client := clients[options.Client]
	if client == nil {
		return Output{}, apierror.InvalidField("client", "must be claude-code, codex, gemini-cli or cursor")
	}
	switch event.GetPhase() {
	case PhaseBeforeTool:
		return s.authorizeCall(ctx, caller, client, options, event)
	case PhaseAfterTool, PhaseAfterFailure:
		return Output{}, s.Invocations.ReportOutcome(ctx, caller, client.getCallRef(event, options), event.buildReport())
	case PhaseSessionEnd:
		return Output{}, s.Invocations.EndClientSession(ctx, caller, event.getSessionID())
	}
	return Output{}, apierror.InvalidField("hook_event_name", "must name the event before a tool call, after a tool call, or at the end of a session")
}

func (s *Service) authorizeCall(ctx context.Context, caller access.Actor, client *client, options Options, event Event) (Output, error) {
	if slices.Contains(client.internalTools, event.ToolName) && event.MCPContext.ServerName == "" {
		return client.passOutput, nil
	}
	snap, err := s.Snapshots.Get(ctx, caller)
	if err != nil {
		return Output{}, err
	}
	toolName, arguments := client.normalizeCall(event, options)
	tool := snap.Catalog.FindByScope(connectors.ClientConnectionKey + "." + toolName)
	switch {
	case toolName == connectors.ClientMCP && isGatewayCall(snap.Catalog, options.Gateway, arguments):
		return client.passOutput, nil
	case tool == nil || !tool.Connection.Kind.RunsInClient || tool.Connection.Archived:
		return Output{}, errNotEnabled
	case !path.IsAbs(arguments.Directory) || !path.IsAbs(arguments.Project):
		return Output{}, apierror.InvalidField("cwd", "and the project directory must be absolute paths")
	}
	encoded, err := jsonapi.Marshal(arguments)
	if err != nil {
		return Output{}, apierror.InvalidField("tool_input", "must be valid JSON")
	}
	timeout := time.Duration(options.WaitSeconds) * time.Second
	handle, err := s.Invocations.SubmitClientCall(ctx, invocation.Request{
		Caller: caller, Tool: tool, ToolName: tool.Scope, Arguments: encoded, Timeout: timeout, ClientCall: client.getCallRef(event, options),
	})
	if err != nil {
		return Output{}, err
	}
	defer handle.Close()
	if err := handle.WaitForAuthorization(ctx, timeout+expiryMargin); err != nil {
		return Output{}, err
	}
	if handle.Status == invocation.Executing {
		return client.passOutput, nil
	}
	return client.formatDenial(describeDenial(handle.Invocation)), nil
}

// isGatewayCall reports whether an MCP call goes to gatewayName, which authorizes it itself. Without a server's name, the tool's name decides.
func isGatewayCall(tools *catalog.Catalog, gatewayName string, arguments connectors.ClientArguments) bool {
	switch server := *arguments.Server; {
	case gatewayName == "":
		return false
	case server == "":
		return tools.IsGatewayToolName(arguments.Tool)
	default: // Codex replaces the hyphens in a server's name
		return server == gatewayName || arguments.Client == codex.name && server == strings.ReplaceAll(gatewayName, "-", "_")
	}
}

// describeDenial returns the text that the model reads instead of the tool's output.
func describeDenial(inv *invocation.Invocation) string {
	if inv.Error == nil {
		return fmt.Sprintf("Toolgate did not allow this call (%s).", inv.ID)
	}
	return fmt.Sprintf("Toolgate did not allow this call (%s, %s). %s", inv.Error.Code, inv.ID, inv.Error.Message)
}
