// Package codingagent is the connector of the application that represents a coding agent's own tools. Toolgate authorizes their calls, and the client runs them.
package codingagent

import (
	"context"
	"encoding/json/jsontext"
	"fmt"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
)

// NewKind returns the coding agent connector.
func NewKind() connectors.Kind {
	return connectors.Kind{
		Transport: connectors.ClientTransport, ApplicationType: connectors.ClientTransport, ProviderType: connectors.ClientTransport,
		HasStaticTools: true, RunsInClient: true,
		Open: func(c connectors.Connection) (connectors.Upstream, error) {
			return upstream{}, jsonapi.Decode(jsonapi.CoalesceObject(c.Config), &struct{}{})
		},
	}
}

type upstream struct{}

func (upstream) GetDestination() string { return connectors.ClientTransport }

const (
	inputProperty   = `"input": {"description": "The arguments in the client's own format."}`
	pathsProperties = `"paths": {"type": "array", "items": {"type": "string"}, "description": "Absolute paths."}, ` + inputProperty
)

// ListTools returns the definitions of the tools. Their properties are the fields of connectors.ClientArguments.
func (upstream) ListTools(context.Context, connectors.Credential) ([]jsontext.Value, error) {
	return []jsontext.Value{
		defineTool(connectors.ClientShell, "Run a shell command", false, `"command": {"type": "string"}`),
		defineTool(connectors.ClientReadFile, "Read, list or search files", true, pathsProperties),
		defineTool(connectors.ClientWriteFile, "Create, edit or delete files", false, pathsProperties),
		defineTool(connectors.ClientWebFetch, "Fetch web pages", true, `"urls": {"type": "array", "items": {"type": "string"}}, `+inputProperty),
		defineTool(connectors.ClientWebSearch, "Search the web", true, `"query": {"type": "string"}, `+inputProperty),
		defineTool(connectors.ClientMCP, "Call a tool of another MCP server", false, `"server": {"type": "string"}, `+inputProperty),
		defineTool(connectors.ClientOther, "Call a tool that Toolgate does not recognize", false, inputProperty),
	}, nil
}

func defineTool(name, title string, isReadOnly bool, properties string) jsontext.Value {
	return fmt.Appendf(nil, `{
		"name": %q, "title": %q, "description": "A coding agent's own tool, which its client runs.",
		"inputSchema": {"type": "object", "properties": {%s,
			"client": {"type": "string"}, "tool": {"type": "string", "description": "The tool's name in the client, or at its MCP server."},
			"cwd": {"type": "string"}, "project": {"type": "string"}}},
		"annotations": {"readOnlyHint": %t}
	}`, name, title, properties, isReadOnly)
}

// Call is never reached, because the executor does not send a call of a kind with RunsInClient.
func (upstream) Call(context.Context, connectors.Call) (jsontext.Value, error) {
	return nil, &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeClientTool, Message: "Only a coding agent's client can run this tool."}
}
