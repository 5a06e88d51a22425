package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/yosida95/uritemplate/v3"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// maxCompletionValues is MCP's limit for the values of one completion.
const maxCompletionValues = 100

// hasArgumentRules reports whether a rule tests the arguments with which the caller invokes entry.
func hasArgumentRules(x *exchange, entry *catalog.Tool) bool {
	return len(x.snapshot.Engine.DescribeArgumentRules(&entry.Tool, x.snapshot.BuildCaller(x.Actor), time.Now())) > 0
}

// buildValues returns the context's arguments, with value for the argument that is being completed.
func (p *completionParams) buildValues(value string) map[string]string {
	values := map[string]string{}
	maps.Copy(values, p.Context.Arguments)
	values[p.Argument.Name] = value
	return values
}

// isValueDenied reports whether the rules deny the prompt or resource that results from value. p.Ref must be in the upstream's form.
func (p *completionParams) isValueDenied(x *exchange, entry *catalog.Tool, value string) bool {
	if p.Ref.Type == promptRefType {
		return previewEffect(x, entry, jsonapi.MustMarshal(p.buildValues(value))) == policy.Deny
	}
	template, err := uritemplate.New(p.Ref.URI)
	if err != nil {
		return true
	}
	variables := uritemplate.Values{}
	for name, text := range p.buildValues(value) {
		variables.Set(name, uritemplate.String(text))
	}
	uri, err := template.Expand(variables)
	uri = strings.ReplaceAll(uri, "%2F", "/") // servers complete a path even if the template's expression encodes its slashes
	return err != nil || ambiguousURIPattern.MatchString(uri) || previewEffect(x, entry, encodeReadArguments(selectStricterSpelling(x, entry, uri))) == policy.Deny
}

// filterCompletion returns result without the values for which isDenied is true. It omits total, which would count them.
func filterCompletion(result jsontext.Value, isDenied func(value string) bool) jsontext.Value {
	var filtered struct {
		Completion struct {
			Values  []string `json:"values"`
			HasMore bool     `json:"hasMore,omitzero"`
		} `json:"completion"`
	}
	if json.Unmarshal(result, &filtered) != nil {
		return emptyCompletion
	}
	values := filtered.Completion.Values
	filtered.Completion.Values = slices.DeleteFunc(values[:min(len(values), maxCompletionValues)], isDenied)
	return jsonapi.MustMarshal(filtered)
}
