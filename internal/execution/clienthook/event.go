package clienthook

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"strings"

	"toolgate/internal/execution/invocation"
)

const maxErrorLength = 200

// Event is the JSON that a client writes to its hook. It has the fields of all clients, and others are ignored.
type Event struct {
	Name           string   `json:"hook_event_name"`
	SessionID      string   `json:"session_id,omitzero"`
	ConversationID string   `json:"conversation_id,omitzero"` // Cursor's SessionID
	Directory      string   `json:"cwd,omitzero"`
	WorkspaceRoots []string `json:"workspace_roots,omitzero"`

	ToolName   string         `json:"tool_name,omitzero"`
	ToolInput  jsontext.Value `json:"tool_input,omitzero"`
	ToolUseID  string         `json:"tool_use_id,omitzero"`
	MCPContext MCPContext     `json:"mcp_context,omitzero"`

	ToolResponse jsontext.Value `json:"tool_response,omitzero"`
	ToolOutput   jsontext.Value `json:"tool_output,omitzero"` // Cursor's ToolResponse
	Error        string         `json:"error,omitzero"`
	ErrorMessage string         `json:"error_message,omitzero"` // Cursor's Error
	FailureType  string         `json:"failure_type,omitzero"`
}

// MCPContext identifies an MCP tool in an event of Gemini CLI.
type MCPContext struct {
	ServerName string `json:"server_name"`
	ToolName   string `json:"tool_name"`
}

// Phase is the point of a tool call or a session at which an event occurs.
type Phase int

// The phases. An event that Toolgate does not handle has PhaseUnknown.
const (
	PhaseUnknown Phase = iota
	PhaseBeforeTool
	PhaseAfterTool
	PhaseAfterFailure
	PhaseSessionEnd
)

// phases maps an event's name in lower case to its phase.
var phases = map[string]Phase{
	"pretooluse": PhaseBeforeTool, "beforetool": PhaseBeforeTool, "posttooluse": PhaseAfterTool, "aftertool": PhaseAfterTool,
	"posttoolusefailure": PhaseAfterFailure, "sessionend": PhaseSessionEnd,
}

// ParseEvent decodes an event. It accepts invalid Unicode, because a client may truncate a tool's output within a character.
func ParseEvent(data []byte) (event Event, err error) {
	err = json.Unmarshal(data, &event, jsontext.AllowInvalidUTF8(true))
	return event, err
}

// GetPhase returns the phase that the event's name denotes.
func (e Event) GetPhase() Phase { return phases[strings.ToLower(e.Name)] }

func (e Event) getSessionID() string { return cmp.Or(e.ConversationID, e.SessionID) }

func (e Event) buildReport() invocation.ClientReport {
	report := invocation.ClientReport{Output: e.ToolResponse, WasRejected: e.FailureType == "permission_denied"}
	if report.Output == nil {
		report.Output = e.ToolOutput
	}
	var response struct { // of Gemini CLI, which has no event for a failure
		Error *struct {
			Message string `json:"message"`
		} `json:"error"`
	}
	if e.GetPhase() == PhaseAfterFailure {
		report.ErrorMessage = summarizeError(cmp.Or(e.Error, e.ErrorMessage))
	} else if e.ToolUseID == "" && json.Unmarshal(e.ToolResponse, &response, jsontext.AllowInvalidUTF8(true)) == nil && response.Error != nil {
		report.ErrorMessage = summarizeError(response.Error.Message)
	}
	return report
}

// summarizeError returns the start of the first line of message. The other lines are usually the tool's output.
func summarizeError(message string) string {
	firstLine, _, _ := strings.Cut(strings.TrimSpace(message), "\n")
	return cmp.Or(fmt.Sprintf("%.*s", maxErrorLength, firstLine), "The tool failed.")
}
