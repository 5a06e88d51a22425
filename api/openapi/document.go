// Package openapi describes the API from the route table and the Go types that the server itself uses.
package openapi

import (
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"reflect"
	"strconv"
	"strings"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type document struct {
	OpenAPI string `json:"openapi"`
	Info    struct {
		Title   string `json:"title"`
		Version string `json:"version"`
	} `json:"info"`
	Tags       []tag                           `json:"tags"`
	Paths      map[string]map[string]operation `json:"paths"`
	Components struct {
		Schemas         map[string]*schema        `json:"schemas"`
		SecuritySchemes map[string]securityScheme `json:"securitySchemes"`
	} `json:"components"`
}

type tag struct {
	Name string `json:"name"`
}

type securityScheme struct {
	Type        string `json:"type"`
	Scheme      string `json:"scheme,omitzero"`
	In          string `json:"in,omitzero"`
	Name        string `json:"name,omitzero"`
	Description string `json:"description"`
}

type operation struct {
	ID          string                `json:"operationId"`
	Summary     string                `json:"summary"`
	Tags        []string              `json:"tags"`
	Permission  string                `json:"x-permission"`
	Security    []map[string][]string `json:"security"`
	Parameters  []parameter           `json:"parameters,omitempty"`
	RequestBody *body                 `json:"requestBody,omitzero"`
	Responses   map[string]body       `json:"responses"`
}

type parameter struct {
	Name     string  `json:"name"`
	In       string  `json:"in"`
	Required bool    `json:"required,omitzero"`
	Schema   *schema `json:"schema"`
}

// body is a request body or a response.
type body struct {
	Description string           `json:"description,omitzero"`
	Required    bool             `json:"required,omitzero"`
	Content     map[string]media `json:"content,omitzero"`
}

type media struct {
	Schema *schema `json:"schema"`
}

var securitySchemes = map[string]securityScheme{
	"key":     {Type: "http", Scheme: "bearer", Description: "A user's API key, an agent key or a run token"},
	"browser": {Type: "apiKey", In: "cookie", Name: route.CookieName, Description: "A browser session"},
	"session": {Type: "apiKey", In: "header", Name: route.SessionHeader, Description: "An agent session's token"},
	"token":   {Type: "http", Scheme: "bearer", Description: "The kind of token that the operation's x-permission names"},
}

// BuildDocument returns the OpenAPI 3.1 document of the routes.
func BuildDocument(routes []route.Route, version string) jsontext.Value {
	doc := document{OpenAPI: "3.1.0", Paths: map[string]map[string]operation{}}
	doc.Info.Title, doc.Info.Version = "Toolgate", version
	schemas := &components{schemas: map[string]*schema{}, namesByUsage: map[typeUsage]string{}, usedNames: nameSet{}}
	operationIDs := nameSet{}
	for _, group := range groupByTag(routes) {
		doc.Tags = append(doc.Tags, tag{group.tag})
		for _, r := range group.routes {
			op := operation{
				ID: operationIDs.allocate(buildOperationID(r)), Summary: r.Summary, Tags: []string{group.tag},
				Permission: r.Rule.Name, Security: getSecurityRequirements(r.Rule), Responses: schemas.describeResponses(r),
			}
			op.Parameters, op.RequestBody = schemas.describeRequest(r)
			path := toOpenAPIPath(r.Path)
			if doc.Paths[path] == nil {
				doc.Paths[path] = map[string]operation{}
			}
			doc.Paths[path][strings.ToLower(r.Method)] = op
		}
	}
	doc.Components.Schemas, doc.Components.SecuritySchemes = schemas.schemas, securitySchemes
	return jsonapi.MustMarshal(doc)
}

func getSecurityRequirements(rule access.Rule) []map[string][]string {
	switch {
	case rule.Name == access.Public.Name:
		return nil
	case rule.Name == access.Session.Name:
		return []map[string][]string{{"session": nil}}
	case rule.Anonymous:
		return []map[string][]string{{"token": nil}}
	case rule.Check(access.Actor{Kind: access.Browser, InstanceAdmin: true}) == nil:
		return []map[string][]string{{"key": nil}, {"browser": nil}}
	default:
		return []map[string][]string{{"key": nil}}
	}
}

func (c *components) describeRequest(r route.Route) (parameters []parameter, requestBody *body) {
	for _, match := range pathParameterPattern.FindAllStringSubmatch(toOpenAPIPath(r.Path), -1) {
		parameters = append(parameters, parameter{Name: match[1], In: "path", Required: true, Schema: newSchema("string")})
	}
	var content *schema
	if r.In != nil {
		in := reflect.New(r.In)
		if defaulter, ok := in.Interface().(jsonapi.Defaulter); ok {
			defaulter.SetDefaults()
		}
		parameters = append(parameters, c.describeQuery(in.Elem())...)
		if r.Method != http.MethodGet {
			content = c.describeInline(in.Elem(), requestDirection)
		}
	}
	if content != nil && content.isEmptyObject() {
		content = nil
	}
	if r.CompanyInRequest {
		company := c.describeValue(reflect.ValueOf(ids.UUID("")), requestDirection).disallowNull()
		required := r.Rule.Check(access.Actor{Kind: access.AgentKey}) != nil // an agent's token determines its company
		if content == nil || content.Properties == nil {
			parameters = append(parameters, parameter{Name: "companyId", In: "query", Required: required, Schema: company})
		} else {
			content.addProperty("companyId", company, required)
		}
	}
	if content == nil {
		return parameters, nil
	}
	return parameters, &body{Required: len(content.Required) > 0 || r.Method == http.MethodPatch, Content: newJSONContent(content)}
}

func (c *components) describeQuery(in reflect.Value) (parameters []parameter) {
	if in.Kind() != reflect.Struct {
		return nil
	}
	required := findRequiredFields(in)
	for _, field := range reflect.VisibleFields(in.Type()) {
		if name := field.Tag.Get("query"); name != "" {
			described := c.describeField(field, in.FieldByIndex(field.Index), requestDirection).disallowNull()
			parameters = append(parameters, parameter{Name: name, In: "query", Required: required[name], Schema: described})
		}
	}
	return parameters
}

func (c *components) describeResponses(r route.Route) map[string]body {
	success := body{Description: http.StatusText(r.Status)}
	if r.Out != nil && r.Status != http.StatusNoContent {
		success.Content = newJSONContent(c.describeValue(newZeroValue(r.Out), responseDirection))
	}
	// The other error formats have only the field "error" in common.
	apiErr := newSchema("object")
	apiErr.addProperty("error", &schema{}, true)
	if reflect.ValueOf(r.WriteError).Pointer() == reflect.ValueOf(route.WriteRESTError).Pointer() {
		apiErr = c.describeValue(reflect.ValueOf(route.ErrorBody{}), responseDirection)
	}
	responses := map[string]body{
		strconv.Itoa(r.Status): success,
		"default":              {Description: "An error", Content: newJSONContent(apiErr)},
	}
	if r.Out != nil && r.Out.Implements(reflect.TypeFor[route.StatusCoder]()) {
		responses["2XX"] = body{Description: "The same response with another status", Content: success.Content}
	}
	return responses
}

func newJSONContent(s *schema) map[string]media { return map[string]media{"application/json": {s}} }

var tableCellEscaper = strings.NewReplacer("|", `\|`, "<", "&lt;", "\n", " ")

// BuildRouteReference returns a Markdown table of the routes, with those of one topic together.
func BuildRouteReference(routes []route.Route) []byte {
	table := []byte("| Method | Path | Permission | Summary |\n|---|---|---|---|\n")
	for _, group := range groupByTag(routes) {
		for _, r := range group.routes {
			table = fmt.Appendf(table, "| %s | `%s` | %s | %s |\n", r.Method, r.Path, tableCellEscaper.Replace(r.Rule.Name), tableCellEscaper.Replace(r.Summary))
		}
	}
	return table
}
