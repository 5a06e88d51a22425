package openapi

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strings"

	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/jsonapi"
)

// This file maps each Swagger 2.0 operation to the specs of OpenAPI 3. Schemas stay raw JSON, so that their numbers are exact.

// listSwaggerServers returns a server for each scheme. A missing scheme or host is that of the document's URL.
func (d *document) listSwaggerServers() (servers []server) {
	host := strings.TrimSuffix(jsonapi.GetString(d.lookupRef("#/host")), "/")
	basePath := "/" + strings.TrimLeft(jsonapi.GetString(d.lookupRef("#/basePath")), "/")
	if host == "" || strings.Contains(host, "://") {
		return []server{{URL: host + basePath}}
	}
	for _, scheme := range listScalars(d.lookupRef("#/schemes")) {
		servers = append(servers, server{URL: scheme + "://" + host + basePath})
	}
	if servers == nil {
		return []server{{URL: "//" + host + basePath}}
	}
	return servers
}

// listSwaggerTypes returns an operation's consumes or produces, or else the document's field with that name.
func (d *document) listSwaggerTypes(operationTypes jsontext.Value, field string) []string {
	if operationTypes == nil {
		return listScalars(d.lookupRef("#/" + field))
	}
	return listScalars(operationTypes)
}

type swaggerParameter struct {
	parameterSpec
	Type             jsontext.Value `json:"type"`
	CollectionFormat string         `json:"collectionFormat"`
}

// decodeSwaggerParameter returns a parameter with its schema and style. Except for a body, the parameter object is itself the schema.
func (d *document) decodeSwaggerParameter(raw jsontext.Value) (_ parameterSpec, err error) {
	var p swaggerParameter
	if raw, err = d.resolveRefs(raw); err != nil {
		return p.parameterSpec, err
	}
	if err = d.decodeResolved(raw, &p); p.Schema == nil && p.In != "body" {
		p.Schema = raw
	}
	p.styleSpec = styleSpec{}
	if jsonapi.GetString(p.Type) == "array" {
		p.Style = map[string]string{"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}[p.CollectionFormat]
		p.Explode = new(p.CollectionFormat == "multi")
	}
	return p.parameterSpec, err
}

// addSwaggerInputs is addInputs for Swagger 2.0, in which a body is one body parameter or several formData parameters.
func (in *inputBuilder) addSwaggerInputs(op operation, rawParameters []jsontext.Value) error {
	var parameters []parameterSpec
	var body bodySpec
	formFields, consumes := map[string]parameterSpec{}, in.doc.listSwaggerTypes(op.Consumes, "consumes")
	for _, raw := range rawParameters {
		switch p, err := in.doc.decodeSwaggerParameter(raw); {
		case err != nil:
			return err
		case p.In == "body":
			body = newSwaggerBody(p, consumes)
		case p.In == "formData":
			formFields[formatScalar(p.Name)] = p
		default:
			parameters = append(parameters, p)
		}
	}
	if body.Content == nil && len(formFields) > 0 {
		body = newSwaggerForm(formFields, consumes)
	}
	if in.route.allowsBody() {
		if err := in.addBody(body); err != nil {
			return err
		}
	}
	return in.addParameters(parameters)
}

func newSwaggerBody(p parameterSpec, consumes []string) bodySpec {
	body := bodySpec{Description: p.Description, Required: p.Required, Content: map[string]mediaSpec{}}
	for _, contentType := range consumes {
		if parseMediaType(contentType) != "" {
			body.Content[contentType] = mediaSpec{Schema: p.Schema}
		}
	}
	if len(body.Content) == 0 {
		body.Content["*/*"] = mediaSpec{Schema: p.Schema} // JSON, unless the schema describes a file
	}
	return body
}

func newSwaggerForm(fields map[string]parameterSpec, consumes []string) bodySpec {
	isConsumed := func(mediaType string) bool {
		return slices.ContainsFunc(consumes, func(contentType string) bool { return parseMediaType(contentType) == mediaType })
	}
	contentType := httpapi.FormType
	if isConsumed(multipartType) && !isConsumed(httpapi.FormType) {
		contentType = multipartType
	}
	schema, media := inputSchema{Type: "object", Properties: object{}}, mediaSpec{Encoding: map[string]encodingSpec{}}
	for _, name := range listSortedKeys(fields) {
		p := fields[name]
		if schema.Properties[name] = p.Schema; p.Required {
			schema.Required = append(schema.Required, name)
		}
		if members := decodeMembers(p.Schema); isFileSchema(members) || isFileSchema(decodeMembers(members["items"])) {
			contentType = multipartType
		} else {
			media.Encoding[name] = encodingSpec{styleSpec: p.styleSpec}
		}
	}
	media.Schema, _ = json.Marshal(schema, allowDuplicateNames) // cannot fail: the document was already validated
	return bodySpec{Required: schema.Required != nil, Content: map[string]mediaSpec{contentType: media}}
}
