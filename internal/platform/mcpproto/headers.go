package mcpproto

import (
	"bytes"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The headers of the streamable HTTP transport.
const (
	VersionHeader = "Mcp-Protocol-Version"
	SessionHeader = "Mcp-Session-Id"
	MethodHeader  = "Mcp-Method"
	NameHeader    = "Mcp-Name"
)

const (
	// headerAnnotation marks a schema property whose argument ModernRevision also sends in an Mcp-Param-* header.
	headerAnnotation = "x-mcp-header"

	base64Prefix, base64Suffix = "=?base64?", "?="
)

var (
	// literalKeywords have a value that is data, not a schema.
	literalKeywords = []string{"const", "default", "enum", "examples"}
	// schemaMapKeywords have, like properties, a value that maps names to schemas.
	schemaMapKeywords = []string{"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties"}
)

// ParamHeaders maps each Mcp-Param-* header of a tool to the path of the argument that it duplicates.
type ParamHeaders map[string][]string

// ParseParamHeaders reads the x-mcp-header annotations of a tool definition. After an error, ModernRevision forbids calling the tool.
func ParseParamHeaders(definition jsontext.Value) (ParamHeaders, error) {
	if !bytes.Contains(definition, []byte(headerAnnotation)) {
		return nil, nil
	}
	var tool struct {
		InputSchema any `json:"inputSchema"`
	}
	if err := json.Unmarshal(definition, &tool); err != nil {
		return nil, errors.New("its schema cannot be read")
	}
	paramHeaders := ParamHeaders{}
	return paramHeaders, paramHeaders.collectAnnotations(tool.InputSchema, nil, true)
}

// collectAnnotations traverses a schema. isDirect means that only properties keywords lead to node from the root.
func (p ParamHeaders) collectAnnotations(node any, path []string, isDirect bool) error {
	if list, ok := node.([]any); ok {
		for _, schema := range list {
			if err := p.collectAnnotations(schema, nil, false); err != nil {
				return err
			}
		}
	}
	schema, _ := node.(map[string]any)
	for keyword, value := range schema {
		var err error
		switch {
		case keyword == headerAnnotation:
			err = p.addAnnotation(value, schema["type"], path, isDirect)
		case keyword == "properties", slices.Contains(schemaMapKeywords, keyword):
			subschemas, _ := value.(map[string]any)
			for name, subschema := range subschemas {
				if err := p.collectAnnotations(subschema, append(path, name), isDirect && keyword == "properties"); err != nil {
					return err
				}
			}
		case !slices.Contains(literalKeywords, keyword):
			err = p.collectAnnotations(value, nil, false)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p ParamHeaders) addAnnotation(value, schemaType any, path []string, isDirect bool) error {
	name, _ := value.(string)
	header := http.CanonicalHeaderKey("Mcp-Param-" + name)
	switch {
	case !isDirect || len(path) == 0:
		return fmt.Errorf("%s is not on a property that is reachable through properties alone", headerAnnotation)
	case schemaType != "string" && schemaType != "integer" && schemaType != "boolean":
		return fmt.Errorf("%s is on a property that is not a string, integer or boolean", headerAnnotation)
	case !httpguts.ValidHeaderFieldName(name):
		return fmt.Errorf("%s is not a valid header name", headerAnnotation)
	case p[header] != nil:
		return fmt.Errorf("%s names one header twice", headerAnnotation)
	}
	p[header] = slices.Clone(path)
	return nil
}

// SetHeaders sets the header of each annotated argument that is present and not null.
func (p ParamHeaders) SetHeaders(header http.Header, arguments jsontext.Value) {
	if len(p) == 0 {
		return
	}
	var root map[string]jsontext.Value
	_ = json.Unmarshal(arguments, &root) // a non-object has no members
	for name, path := range p {
		value := root[path[0]]
		for _, key := range path[1:] {
			var members map[string]jsontext.Value
			_ = json.Unmarshal(value, &members)
			value = members[key]
		}
		switch value.Kind() {
		case '"':
			text, _ := jsontext.AppendUnquote(nil, value) // valid, since it was just decoded
			header.Set(name, EncodeHeaderValue(string(text)))
		case '0':
			header.Set(name, formatInteger(string(value)))
		case 't', 'f':
			header.Set(name, string(value))
		}
	}
}

// formatInteger formats 1e3 and 1000.0 as 1000. It returns a number unchanged if float64 cannot represent it exactly.
func formatInteger(number string) string {
	if f, err := strconv.ParseFloat(number, 64); err == nil && math.Abs(f) < 1<<53 && f == math.Trunc(f) {
		return strconv.FormatInt(int64(f), 10)
	}
	return number
}

// EncodeHeaderValue encodes text in base64 if a header cannot represent it unchanged, or if it already has the encoded form.
func EncodeHeaderValue(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) || strings.TrimSpace(text) != text ||
		strings.HasPrefix(text, base64Prefix) && strings.HasSuffix(text, base64Suffix) {
		return base64Prefix + base64.StdEncoding.EncodeToString([]byte(text)) + base64Suffix
	}
	return text
}

// CheckParamHeaders returns an error unless each Mcp-Param-* header of a request matches its argument.
func CheckParamHeaders(header http.Header, definition, arguments jsontext.Value) error {
	paramHeaders, err := ParseParamHeaders(definition)
	if err != nil || len(paramHeaders) == 0 {
		return nil //nolint:nilerr // a client is not required to send headers for invalid annotations
	}
	expected := http.Header{}
	paramHeaders.SetHeaders(expected, arguments)
	for name := range paramHeaders {
		if err := checkHeader(name, header.Values(name), expected.Values(name)); err != nil {
			return err
		}
	}
	return nil
}

// CheckNameHeader returns an error unless NameHeader matches name, which is read from the request body.
func CheckNameHeader(header http.Header, name string) error {
	return checkHeader(NameHeader, header.Values(NameHeader), []string{EncodeHeaderValue(name)})
}

func checkHeader(name string, actual, expected []string) error {
	if len(actual) != len(expected) || len(actual) == 1 && normalizeHeaderValue(actual[0]) != expected[0] {
		return fmt.Errorf("%s does not match the request's body", name)
	}
	return nil
}

// normalizeHeaderValue returns value in the form that EncodeHeaderValue produces, because a client may encode any text in base64.
func normalizeHeaderValue(value string) string {
	encoded, hasPrefix := strings.CutPrefix(value, base64Prefix)
	encoded, hasSuffix := strings.CutSuffix(encoded, base64Suffix)
	if text, err := base64.StdEncoding.DecodeString(encoded); hasPrefix && hasSuffix && err == nil {
		return EncodeHeaderValue(string(text))
	}
	return value
}
