package openapi

import (
	"cmp"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/jsonapi"
)

const maxToolNameLength, maxArgumentNameLength = 200, 50

var (
	operationMethods = strings.Fields("get head post put patch delete options trace")
	// unsupportedMethods would return the credential, open a tunnel, or serve only a browser's preflight request.
	unsupportedMethods = strings.Fields("OPTIONS TRACE TRACK CONNECT")
	methodPattern      = regexp.MustCompile(`^[A-Z][A-Z_-]{0,39}$`)
)

type pathItem struct {
	Parameters []jsontext.Value `json:"parameters"`
	Servers    []server         `json:"servers"`
	Operations object           `json:",embed"`
}

type operation struct {
	OperationID jsontext.Value   `json:"operationId"`
	Summary     jsontext.Value   `json:"summary"`
	Description jsontext.Value   `json:"description"`
	Deprecated  bool             `json:"deprecated"`
	Parameters  []jsontext.Value `json:"parameters"`
	RequestBody jsontext.Value   `json:"requestBody"`
	Servers     []server         `json:"servers"`
	Responses   jsontext.Value   `json:"responses"`
	Consumes    jsontext.Value   `json:"consumes"` // Swagger 2.0
	Produces    jsontext.Value   `json:"produces"` // Swagger 2.0
}

// toolDefinition is an MCP tool definition.
type toolDefinition struct {
	Name        string      `json:"name"`
	Title       string      `json:"title,omitzero"`
	Description string      `json:"description"`
	InputSchema inputSchema `json:"inputSchema"`
	Annotations annotations `json:"annotations"`
	MediaTypes  mediaTypes  `json:"toolgate/mediaTypes,omitzero"`
	// Legacy is the definition that earlier releases generated, if it differs. See connectors.LegacyDefinitionKey.
	Legacy *toolDefinition `json:"toolgate/legacy,omitzero"`
}

type inputSchema struct {
	Type                 string   `json:"type"`
	Properties           object   `json:"properties"`
	Required             []string `json:"required,omitempty"`
	AdditionalProperties bool     `json:"additionalProperties"`
	Defs                 object   `json:"$defs,omitempty"`
}

// annotations include the route, because a tool review covers annotations.
type annotations struct {
	ReadOnlyHint    bool  `json:"readOnlyHint"`
	DestructiveHint bool  `json:"destructiveHint"`
	Route           route `json:"toolgate/operation"`
}

// importer converts the operations of one document to tools.
type importer struct {
	*upstream
	*schemaConverter
	multipartConverter   *schemaConverter
	credentialParameters map[string]bool // the parameters that the credential sets, keyed by formatParameterKey
	usedNames            map[string]bool
	legacyDefinitions    map[string]toolDefinition // by importedOperation.label
}

// importedOperation is an operation's tool, or the reason that it has none.
type importedOperation struct {
	label      string // the method and path
	definition toolDefinition
	err        error
	encoded    jsontext.Value // definition, or a connectors.SkippedTool with err
}

func newImporter(u *upstream, doc *document, credential connectors.Credential) *importer {
	im := &importer{
		upstream: u, schemaConverter: newSchemaConverter(doc, false), multipartConverter: newSchemaConverter(doc, true),
		credentialParameters: map[string]bool{}, usedNames: map[string]bool{},
	}
	for name := range credential.Query {
		im.credentialParameters[formatParameterKey("query", name)] = true
	}
	for _, name := range listCookieNames(credential.Headers.Get(cookieHeader)) {
		im.credentialParameters[formatParameterKey("cookie", name)] = true
	}
	for _, scheme := range doc.listSecuritySchemes() {
		if scheme.Type == "apiKey" {
			im.credentialParameters[formatParameterKey(scheme.In, scheme.Name)] = true
		}
	}
	return im
}

func listSortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// importTools returns a definition or a connectors.SkippedTool for each operation. It fails if no operation can be called.
func (u *upstream) importTools(doc *document, credential connectors.Credential) ([]jsontext.Value, error) {
	operations, err := u.importWithLegacyDefinitions(doc, credential)
	if err != nil {
		return nil, err
	}
	if len(operations) == 0 {
		return nil, errors.New("the document has no operations under paths")
	}
	if first := operations[0]; !slices.ContainsFunc(operations, func(o importedOperation) bool { return o.err == nil }) {
		return nil, fmt.Errorf("no operation of the document can be called. %.200s, the first of %d, is skipped because %w", first.label, len(operations), first.err)
	}
	tools := make([]jsontext.Value, len(operations))
	for i, o := range operations {
		tools[i] = o.encoded
	}
	return tools, nil
}

func (im *importer) importOperations() (operations []importedOperation, _ error) {
	rawPaths := im.doc.lookupRef("#/paths")
	if getRef(rawPaths) != "" && im.doc.allowNewFeature() {
		var err error
		if rawPaths, err = im.doc.resolveRefs(rawPaths); err != nil {
			return nil, err
		}
	}
	paths, byteCount := decodeMembers(rawPaths), 0
	addOperation := func(o importedOperation) {
		if o = im.attachLegacyDefinition(o); o.err != nil {
			o.encoded = jsonapi.MustMarshal(connectors.SkippedTool{Name: o.label, Reason: "It cannot be called: " + o.err.Error()})
		} else {
			o.encoded = jsonapi.MustMarshal(o.definition)
		}
		operations, byteCount = append(operations, o), byteCount+len(o.encoded)
	}
	for path, rawItem := range im.iteratePaths(paths) {
		var item pathItem
		if strings.HasPrefix(path, "x-") {
			continue
		}
		if err := im.doc.decodeResolved(rawItem, &item); err != nil {
			addOperation(importedOperation{label: path, err: err})
			continue
		}
		for method, raw := range im.iterateOperations(item) {
			definition, err := im.buildDefinition(method, path, item, raw)
			addOperation(importedOperation{label: method + " " + path, definition: definition, err: err})
			switch {
			case len(operations) > im.limits.ToolsPerCompany:
				return nil, fmt.Errorf("the document has more than %d operations (--max-tools)", im.limits.ToolsPerCompany)
			case int64(byteCount) > im.limits.ResultBytes:
				return nil, fmt.Errorf("the document's tools total more than %d bytes (--max-result-bytes)", im.limits.ResultBytes)
			}
		}
	}
	return operations, nil
}

// iteratePaths yields paths in sorted order, and then the items of AutoRest's x-ms-paths. The query in a key of that extension
// only distinguishes the operations of one path, so it becomes a fragment, which is not sent.
func (im *importer) iteratePaths(paths object) iter.Seq2[string, jsontext.Value] {
	return func(yield func(string, jsontext.Value) bool) {
		for _, path := range listSortedKeys(paths) {
			if !yield(path, paths[path]) {
				return
			}
		}
		overloads := decodeMembers(im.doc.lookupRef("#/x-ms-paths"))
		for _, key := range listSortedKeys(overloads) {
			if path := strings.Replace(key, "?", "#", 1); paths[path] == nil && im.doc.allowNewFeature() && !yield(path, overloads[key]) {
				return
			}
		}
	}
}

// iterateOperations yields the HTTP method and the definition of each operation of item.
func (im *importer) iterateOperations(item pathItem) iter.Seq2[string, jsontext.Value] {
	methods, additional := operationMethods, object{}
	if !im.doc.hasVersion(legacyVersions...) {
		methods, additional = append(slices.Clip(methods), "query"), decodeMembers(item.Operations["additionalOperations"])
	}
	return func(yield func(string, jsontext.Value) bool) {
		for _, method := range methods {
			if raw := item.Operations[method]; raw != nil && !yield(strings.ToUpper(method), raw) {
				return
			}
		}
		for _, method := range listSortedKeys(additional) {
			if !yield(method, additional[method]) {
				return
			}
		}
	}
}

func (im *importer) buildDefinition(method, path string, item pathItem, raw jsontext.Value) (definition toolDefinition, err error) {
	if slices.Contains(unsupportedMethods, method) || !methodPattern.MatchString(method) {
		return definition, fmt.Errorf("the method %.40s is not supported", method)
	}
	var op operation
	if err := im.doc.decodeResolved(raw, &op); err != nil {
		return definition, err
	}
	if op.Servers == nil {
		op.Servers = item.Servers
	}
	in := inputBuilder{importer: im, schemaConverter: im.schemaConverter, schema: inputSchema{Type: "object", Properties: object{}}, route: route{Method: method}}
	if in.route.Path, err = im.resolveRelativePath(path, op.Servers); err != nil {
		return definition, err
	}
	if parameters := slices.Concat(item.Parameters, op.Parameters); im.doc.isSwagger {
		err = in.addSwaggerInputs(op, parameters)
	} else {
		err = in.addInputs(op.RequestBody, parameters)
	}
	if err != nil {
		return definition, err
	}
	in.schema.Defs = in.buildDefinitions(in.convertedSchema)
	in.route.mediaTypes.Accept = formatAccept(im.doc.listResponseTypes(op))
	name := im.legacyDefinitions[method+" "+path].Name
	if name == "" {
		name = im.assignUniqueName(formatScalar(op.OperationID), method, path)
	}
	return toolDefinition{
		Name: name, Title: formatScalar(op.Summary), Description: formatDescription(op, method, path), InputSchema: in.schema,
		Annotations: annotations{!in.route.allowsBody() || method == "QUERY", method == http.MethodDelete, in.route}, MediaTypes: in.route.mediaTypes,
	}, nil
}

// resolveRelativePath returns an operation's path relative to the base URL. An operation that overrides servers must remain under that URL.
func (im *importer) resolveRelativePath(path string, servers []server) (string, error) {
	path, _, _ = strings.Cut(path, "#") // some documents use a fragment to distinguish two operations on one path
	baseURL := cmp.Or(im.DocumentURL, im.BaseURL)
	if operationURLs := resolveServerURLs(servers, baseURL); len(servers) > 0 && !slices.Equal(operationURLs, resolveServerURLs(im.doc.servers, baseURL)) {
		index := slices.IndexFunc(operationURLs, func(prefix string) bool { return strings.HasPrefix(prefix+"/", im.BaseURL+"/") })
		if index < 0 {
			return "", errors.New("its server is not under the connection's baseUrl")
		}
		path = strings.TrimPrefix(operationURLs[index], im.BaseURL) + path
	}
	literal := "https://host" + templateVariablePattern.ReplaceAllString(path, "x")
	if normalized, err := httpapi.NormalizePrefix(literal); err != nil || !strings.HasPrefix(path, "/") || !IsSameOrigin(normalized, "https://host") {
		return "", errors.New("its path must start with / and contain no query, dot segment, // or ;")
	}
	return path, nil
}

// assignUniqueName returns the sanitized operation ID, or a name derived from method and path if the ID is empty or already used.
func (im *importer) assignUniqueName(id, method, path string) string {
	name := sanitizeName(id, maxToolNameLength)
	if name == "" || im.usedNames[name] {
		name = sanitizeName(strings.ToLower(method)+path, maxToolNameLength)
	}
	for base, suffix := name, 2; im.usedNames[name]; suffix++ {
		name = fmt.Sprintf("%s_%d", base, suffix)
	}
	im.usedNames[name] = true
	return name
}

func sanitizeName(text string, maxLength int) string {
	return fmt.Sprintf("%.*s", maxLength, strings.Trim(invalidNameCharsPattern.ReplaceAllString(text, "_"), "_"))
}

func formatDescription(op operation, method, path string) string {
	parts := slices.Compact([]string{strings.TrimSpace(formatScalar(op.Summary)), strings.TrimSpace(formatScalar(op.Description))})
	if op.Deprecated {
		parts = append(parts, "Deprecated.")
	}
	parts = append(parts, method+" "+path+" returns {status, headers, body}.")
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "\n\n")
}
