package main

import (
	"context"
	"encoding/json/jsontext"
	"fmt"

	"github.com/tidwall/gjson"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// defaultsElicitor simulates a caller whose user submits each form with its default values.
type defaultsElicitor struct{}

func (defaultsElicitor) Elicit(_ context.Context, requests map[string]mcpproto.Elicitation) (map[string]connectors.InputResponse, error) {
	responses := map[string]connectors.InputResponse{}
	for key, request := range requests {
		content := map[string]jsontext.Value{}
		for name, property := range gjson.GetBytes(jsonapi.MustMarshal(request), "requestedSchema.properties").Map() {
			if value := property.Get("default"); value.Exists() {
				content[name] = jsontext.Value(value.Raw)
			}
		}
		responses[key] = connectors.InputResponse{Result: fmt.Appendf(nil, `{"action":"accept","content":%s}`, jsonapi.MustMarshal(content))}
	}
	return responses, nil
}

func (defaultsElicitor) NewCompletionFunc(string) func() { return func() {} }
