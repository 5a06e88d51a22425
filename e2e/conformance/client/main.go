// Command client runs the remote MCP connector as the client under test of the MCP conformance suite.
// The suite passes its server's URL as the last argument, and the scenario in the environment.
package main

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/tidwall/gjson"

	"toolgate/connectors"
	"toolgate/connectors/mcphttp"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

type tool struct {
	Name        string         `json:"name"`
	InputSchema jsontext.Value `json:"inputSchema"`
}

type toolCall struct {
	Name      string         `json:"name"`
	Arguments jsontext.Value `json:"arguments"`
}

func main() {
	if err := runAuthorized(context.Background(), os.Args[len(os.Args)-1]); err != nil {
		log.Fatal(err)
	}
}

func callTools(ctx context.Context, url string, credential connectors.Credential) error {
	kind := mcphttp.NewKind(egress.NewClient(egress.Rules{Local: true}), limits.NewDefault())
	upstream, err := kind.Open(connectors.Connection{Config: jsonapi.MustMarshal(map[string]string{"url": url})})
	if err != nil {
		return err
	}
	rawDefinitions, err := upstream.ListTools(ctx, credential)
	if err != nil {
		return err
	}
	var tools []tool
	definitions := map[string]jsontext.Value{}
	for _, definition := range rawDefinitions {
		var entry tool
		if err := json.Unmarshal(definition, &entry); err != nil {
			return err
		}
		if connectors.GetEntryKind(entry.Name) == connectors.ToolEntry {
			tools, definitions[entry.Name] = append(tools, entry), definition
		} else if err := requestEntry(ctx, upstream, entry.Name, connectors.Call{Definition: definition, Credential: credential}); err != nil {
			return fmt.Errorf("%s: %w", entry.Name, err)
		}
	}
	calls, err := planCalls(tools)
	if err != nil {
		return err
	}
	credential.ElicitationModes = mcpproto.AllElicitationModes
	for _, call := range calls {
		request := connectors.Call{Tool: call.Name, Definition: definitions[call.Name], Arguments: call.Arguments, Credential: credential, Elicitor: defaultsElicitor{}}
		if _, err := upstream.Call(ctx, request); err != nil {
			return fmt.Errorf("%s: %w", call.Name, err)
		}
	}
	return nil
}

// requestEntry gets the prompt of the entry with this name, or reads each of its resources.
func requestEntry(ctx context.Context, upstream connectors.Upstream, name string, call connectors.Call) error {
	send := func(method string, arguments jsontext.Value) (jsontext.Value, error) {
		call.Method, call.Arguments = method, arguments
		return upstream.Call(ctx, call)
	}
	switch connectors.GetEntryKind(name) {
	case connectors.PromptEntry:
		call.Tool = strings.TrimPrefix(name, connectors.PromptEntryPrefix)
		_, err := send(mcpproto.MethodGetPrompt, jsontext.Value(`{}`))
		return err
	case connectors.ResourcesEntry:
		page, err := send(mcpproto.MethodListResources, jsontext.Value(`{}`))
		for _, uri := range gjson.GetBytes(page, "resources.#.uri").Array() {
			if _, err := send(mcpproto.MethodReadResource, fmt.Appendf(nil, `{"uri":%s}`, uri.Raw)); err != nil {
				return err
			}
		}
		return err
	default:
		return nil
	}
}

// planCalls returns the calls in the scenario's context, or else one call of each tool.
func planCalls(tools []tool) ([]toolCall, error) {
	var scenario struct {
		Calls []toolCall `json:"toolCalls"`
	}
	if scenarioContext := os.Getenv("MCP_CONFORMANCE_CONTEXT"); scenarioContext != "" {
		if err := json.Unmarshal([]byte(scenarioContext), &scenario); err != nil || len(scenario.Calls) > 0 {
			return scenario.Calls, err
		}
	}
	for _, t := range tools {
		call := toolCall{Name: t.Name}
		switch t.Name {
		case "add_numbers":
			call.Arguments = jsontext.Value(`{"a":2,"b":3}`)
		case "lookup_user": // listed only to detect whether its $ref is fetched
			continue
		case "json_schema_2020_12_tool": // the scenario requires its schema to be sent back unmodified
			return []toolCall{{"json_schema_echo", fmt.Appendf(nil, `{"schema":%s}`, t.InputSchema)}}, nil
		}
		scenario.Calls = append(scenario.Calls, call)
	}
	return scenario.Calls, nil
}
