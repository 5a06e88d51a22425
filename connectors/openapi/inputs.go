package openapi

import (
	"cmp"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"mime"
	"slices"
	"strings"

	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/jsonapi"
)

const (
	bodyArgument    = "body"
	multipartType   = "multipart/form-data"
	octetStreamType = "application/octet-stream"
)

// stylesByLocation lists the styles that each parameter location allows. The first is the default.
var stylesByLocation = map[string][]string{
	"path":   {"simple", "label", "matrix"},
	"query":  {"form", "spaceDelimited", "pipeDelimited", "deepObject"},
	"header": {"simple"},
	"cookie": {"form", "cookie"},
}

type parameterSpec struct {
	Name          jsontext.Value       `json:"name"`
	In            string               `json:"in"`
	Description   jsontext.Value       `json:"description"`
	Required      bool                 `json:"required"`
	Schema        jsontext.Value       `json:"schema"`
	Content       map[string]mediaSpec `json:"content"`
	AllowReserved jsontext.Value       `json:"allowReserved"`
	styleSpec
}

type styleSpec struct {
	Style   string `json:"style"`
	Explode *bool  `json:"explode"`
}

type bodySpec struct {
	Description jsontext.Value       `json:"description"`
	Required    bool                 `json:"required"`
	Content     map[string]mediaSpec `json:"content"`
}

type mediaSpec struct {
	Ref      jsontext.Value          `json:"$ref"`
	Schema   jsontext.Value          `json:"schema"`
	Encoding map[string]encodingSpec `json:"encoding"`
}

type encodingSpec struct {
	ContentType jsontext.Value `json:"contentType"`
	styleSpec
}

// inputBuilder builds the input schema and the route of one operation.
type inputBuilder struct {
	*importer
	*schemaConverter
	convertedSchema
	schema inputSchema
	route  route
}

func formatParameterKey(in, name string) string {
	if in == "header" {
		name = strings.ToLower(name)
	}
	return in + " " + name
}

func (in *inputBuilder) resolveStyle(s styleSpec, location string) (style, error) {
	name := cmp.Or(s.Style, stylesByLocation[location][0])
	if !in.doc.isSwagger && !slices.Contains(stylesByLocation[location], name) { // a collectionFormat is valid in every location
		return style{}, fmt.Errorf("a %s parameter cannot have the style %.40s", location, name)
	}
	return style{Style: name, Explode: *cmp.Or(s.Explode, new(name == "form" || name == "cookie"))}, nil
}

// addInputs adds the body and the parameters of an OpenAPI 3 operation.
func (in *inputBuilder) addInputs(rawBody jsontext.Value, rawParameters []jsontext.Value) error {
	if rawBody != nil && in.route.allowsBody() {
		var body bodySpec
		if err := in.doc.decodeResolved(rawBody, &body); err != nil {
			return err
		}
		if err := in.addBody(body); err != nil {
			return err
		}
	}
	parameters := make([]parameterSpec, len(rawParameters))
	for i, raw := range rawParameters {
		p := &parameters[i]
		if err := in.doc.decodeResolved(raw, p); err != nil {
			return err
		}
		if err := in.resolveContent(p.Content); err != nil {
			return err
		}
		if p.In == "querystring" && !in.doc.hasVersion(legacyVersions...) {
			mediaType := selectMediaType(p.Content)
			if parseMediaType(mediaType) != httpapi.FormType || len(p.Content[mediaType].Encoding) > 0 {
				return errors.New("a querystring parameter is supported only as a form without an encoding")
			}
			p.In, p.Schema, p.Content = "query", p.Content[mediaType].Schema, nil // the default style sends each field as a parameter
		}
	}
	return in.addParameters(parameters)
}

// resolveContent replaces the media type references in content with their targets.
func (in *inputBuilder) resolveContent(content map[string]mediaSpec) error {
	for _, mediaType := range listSortedKeys(content) {
		if ref := jsonapi.GetString(content[mediaType].Ref); ref != "" && !in.doc.hasVersion(legacyVersions...) {
			var target mediaSpec
			if err := in.doc.decodeResolved(jsonapi.MustMarshal(reference{ref}), &target); err != nil {
				return err
			}
			content[mediaType] = target
		}
	}
	return nil
}

// addParameters adds the parameters in order, so that an operation's parameters override those of its path item.
func (in *inputBuilder) addParameters(parameters []parameterSpec) error {
	specs := map[string]parameterSpec{}
	for _, p := range parameters {
		if location := strings.ToLower(p.In); location != p.In && in.doc.allowNewFeature() {
			p.In = location
		}
		if p.In != "path" || strings.Contains(in.route.Path, "{"+formatScalar(p.Name)+"}") {
			specs[formatParameterKey(p.In, formatScalar(p.Name))] = p
		}
	}
	for _, match := range templateVariablePattern.FindAllStringSubmatch(in.route.Path, -1) {
		if parameterKey := formatParameterKey("path", match[1]); specs[parameterKey].In == "" {
			specs[parameterKey] = parameterSpec{Name: encodeString(match[1]), In: "path", Schema: jsontext.Value(`{"type":"string"}`)}
		}
	}
	for _, location := range []string{"path", "query", "header", "cookie"} {
		for _, parameterKey := range listSortedKeys(specs) {
			if p := specs[parameterKey]; p.In == location && in.isCallerSupplied(p) {
				if err := in.addParameter(p); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// isCallerSupplied returns false for parameters that the credential or Toolgate sets, and for the headers that OpenAPI requires ignoring.
func (in *inputBuilder) isCallerSupplied(p parameterSpec) bool {
	name := formatScalar(p.Name)
	if in.credentialParameters[formatParameterKey(p.In, name)] && p.In != "path" {
		return false
	}
	if p.In == "cookie" {
		return !isSessionCookie(name) && in.doc.allowNewFeature()
	}
	_, headerErr := in.NormalizeHeaders(map[string]string{name: ""})
	return p.In != "header" || headerErr == nil && !strings.EqualFold(name, "Accept") && !strings.EqualFold(name, "Content-Type")
}

func (in *inputBuilder) addParameter(p parameterSpec) (err error) {
	routeParameter := parameter{Name: formatScalar(p.Name), In: p.In}
	if routeParameter.style, err = in.resolveStyle(p.styleSpec, p.In); err != nil {
		return err
	}
	routeParameter.AllowReserved = p.In == "query" && p.AllowReserved.Kind() == 't' && in.doc.allowNewFeature()
	if mediaType := selectMediaType(p.Content); mediaType != "" {
		p.Schema, routeParameter.JSON = p.Content[mediaType].Schema, isJSON(mediaType)
	}
	if (p.In == "query" || p.In == "cookie") && routeParameter.flattensObject() && !routeParameter.JSON {
		routeParameter.Fields = in.collectProperties(p.Schema, 0).listNames()
	}
	// Model APIs reject a tool that has an argument name such as page[size].
	routeParameter.Argument = cmp.Or(sanitizeName(routeParameter.Name, maxArgumentNameLength), p.In)
	for base, suffix := routeParameter.Argument, 1; in.schema.Properties[routeParameter.Argument] != nil; suffix++ {
		routeParameter.Argument = strings.TrimSuffix(fmt.Sprintf("%s_%s_%d", p.In, base, suffix), "_1")
	}
	in.route.Parameters = append(in.route.Parameters, routeParameter)
	in.addArgument(routeParameter.Argument, p.Schema, formatScalar(p.Description), p.Required || p.In == "path")
	return nil
}

func (in *inputBuilder) addArgument(name string, schema jsontext.Value, description string, required bool) {
	converted := in.convert(schema, &in.convertedSchema, false)
	if members := decodeMembers(converted); description != "" && members != nil {
		members["description"] = encodeString(description)
		converted = jsonapi.MustMarshal(members)
	}
	in.schema.Properties[name] = converted
	if required {
		in.schema.Required = append(in.schema.Required, name)
	}
}

func (in *inputBuilder) addBody(spec bodySpec) error {
	if err := in.resolveContent(spec.Content); err != nil || len(spec.Content) == 0 {
		return err
	}
	contentType := selectMediaType(spec.Content)
	media, description := spec.Content[contentType], formatScalar(spec.Description)
	if binaryType := in.findBinaryType(spec.Content, contentType); binaryType != "" && in.doc.allowNewFeature() {
		contentType = binaryType
	}
	b := &requestBody{ContentType: contentType}
	switch mediaType := parseMediaType(contentType); {
	case mediaType == "":
		return errors.New("its request body has no valid media type")
	case isJSON(contentType):
		if strings.Contains(mediaType, "*") {
			b.ContentType = "application/json"
		}
	case mediaType == httpapi.FormType:
		if err := in.describeForm(b, media); err != nil {
			return err
		}
	case mediaType == multipartType:
		fileNote, err := in.describeMultipart(b, media)
		if err != nil {
			return err
		}
		description += fileNote
	default:
		b.Base64 = !strings.HasPrefix(mediaType, "text/") && !strings.HasSuffix(mediaType, "xml") && !strings.HasSuffix(mediaType, "yaml")
		if strings.Contains(mediaType, "*") {
			b.ContentType = map[bool]string{true: octetStreamType, false: "text/plain"}[b.Base64]
		}
		media.Schema = jsontext.Value(`{"type":"string"}`)
		description += " The whole " + b.ContentType + " body" + map[bool]string{true: ", in base64"}[b.Base64] + "."
	}
	in.route.Body = b
	in.addArgument(bodyArgument, media.Schema, strings.TrimSpace(description), spec.Required)
	return nil
}

// findBinaryType returns the media type for a body whose schema describes a file, although selectedType is JSON or */*. Otherwise it returns "".
func (in *inputBuilder) findBinaryType(content map[string]mediaSpec, selectedType string) string {
	if !isJSON(selectedType) || !isFileSchema(in.doc.resolveMembers(content[selectedType].Schema)) {
		return ""
	}
	for _, contentType := range listSortedKeys(content) {
		if contentType == "*/*" {
			return octetStreamType
		}
		if b := (requestBody{ContentType: contentType}); parseMediaType(contentType) != "" && !isJSON(contentType) && !b.isForm() {
			return contentType
		}
	}
	return ""
}

func (in *inputBuilder) describeForm(b *requestBody, media mediaSpec) error {
	fields := in.collectProperties(media.Schema, 0)
	b.Fields, b.Styles = fields.listNames(), map[string]style{}
	for _, field := range listSortedKeys(media.Encoding) {
		spec := media.Encoding[field].styleSpec
		if spec == (styleSpec{}) {
			continue
		}
		s, err := in.resolveStyle(spec, "query")
		if err != nil {
			return err
		}
		if s.flattensObject() {
			s.Fields = in.collectProperties(fields[field], 0).listNames()
		}
		b.Styles[field] = s
	}
	return nil
}

func parseMediaType(contentType string) string {
	mediaType, _, _ := mime.ParseMediaType(contentType)
	return mediaType
}

func isJSON(contentType string) bool {
	mediaType := parseMediaType(contentType)
	return strings.HasSuffix(mediaType, "/json") || strings.HasSuffix(mediaType, "+json") || mediaType == "*/*"
}

// selectMediaType returns the media type in content that best represents JSON arguments.
func selectMediaType(content map[string]mediaSpec) string {
	getRank := func(contentType string) int {
		mediaType := parseMediaType(contentType)
		return slices.Index([]bool{
			mediaType == "application/json", mediaType == "application/merge-patch+json", isJSON(contentType), mediaType == httpapi.FormType, mediaType == multipartType, true,
		}, true)
	}
	if len(content) == 0 {
		return ""
	}
	return slices.MinFunc(listSortedKeys(content), func(a, b string) int { return getRank(a) - getRank(b) })
}
