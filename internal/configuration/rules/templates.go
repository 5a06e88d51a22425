package rules

import (
	"context"
	_ "embed"
	"encoding/json/v2"

	"toolgate/internal/access"
	"toolgate/internal/platform/jsonapi"
)

// templatesJSON must equal the examples in docs/policies.md, which TestDocumentedPolicies checks.
//
//go:embed templates.json
var templatesJSON []byte

// Template is a policy for a common requirement. Its tool names and values are examples.
type Template struct {
	Key    string       `json:"key"`
	Policy PolicyFields `json:"policy"`
}

// TemplateList contains all templates.
type TemplateList struct {
	Templates []Template `json:"templates"`
}

// ListTemplates returns the built-in templates.
func (*Service) ListTemplates(context.Context, access.Actor, jsonapi.None) (list TemplateList, err error) {
	err = json.Unmarshal(templatesJSON, &list.Templates)
	return list, err
}
