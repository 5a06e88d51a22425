package openapi

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

// allowDuplicateNames uses the last value of a duplicate key, as most OpenAPI tools do.
var allowDuplicateNames = jsontext.AllowDuplicateNames(true)

type object = map[string]jsontext.Value

type document struct {
	version   string
	isSwagger bool // the format is Swagger 2.0
	servers   []server
	root      *node
	files     *fileSet // nil for an inline document
	selfURL   *url.URL // the $self of OpenAPI 3.2, or nil
	legacyMode
}

// node is a JSON value of the document. Its children are parsed when a reference first traverses it.
type node struct {
	raw      jsontext.Value
	children map[string]*node
}

func (n *node) getChild(name string) *node {
	if n.children == nil {
		n.children = map[string]*node{}
		for key, raw := range decodeMembers(n.raw) {
			n.children[key] = &node{raw: raw}
		}
		for i, raw := range decodeItems(n.raw) {
			n.children[strconv.Itoa(i)] = &node{raw: raw}
		}
	}
	return n.children[name]
}

// decodeMembers and decodeItems return nil for a value of another JSON type.
func decodeMembers(raw jsontext.Value) (members object) {
	if raw.Kind() == '{' {
		_ = json.Unmarshal(raw, &members, allowDuplicateNames) // the document was already validated
	}
	return members
}

func decodeItems(raw jsontext.Value) (items []jsontext.Value) {
	if raw.Kind() == '[' {
		_ = json.Unmarshal(raw, &items, allowDuplicateNames)
	}
	return items
}

// formatScalar returns the content of a string, or the JSON text of a number or boolean.
func formatScalar(raw jsontext.Value) string {
	if raw.Kind() == '"' || raw.Kind() == 'n' {
		return jsonapi.GetString(raw)
	}
	return string(raw)
}

func decodeText(text []byte) []byte {
	text, _, _ = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), text) // the decoders replace invalid bytes instead of failing
	return text
}

var versionFieldPattern = regexp.MustCompile(`(openapi|swagger)["']?\s*:\s*["']?[23]\.\d`)

// IsDocument reports whether text contains the version field of an OpenAPI or Swagger document.
func IsDocument(text []byte) bool { return versionFieldPattern.Match(decodeText(text)) }

// parseDocument parses a document's root file. files is nil if the document has no URL.
func parseDocument(text []byte, files *fileSet, instanceLimits limits.Limits) (*document, error) {
	raw, err := convertToJSON(decodeText(text), instanceLimits)
	if err != nil {
		return nil, fmt.Errorf("the OpenAPI document cannot be read: %w", err)
	}
	doc := &document{root: &node{raw: raw}, files: files}
	doc.version = formatScalar(doc.lookupRef("#/openapi"))
	if swaggerVersion := formatScalar(doc.lookupRef("#/swagger")); doc.version == "" && swaggerVersion != "" {
		doc.version, doc.isSwagger = swaggerVersion, true
	}
	switch {
	case doc.version == "":
		return nil, errors.New("the document has no openapi field and no swagger field, so it is not an OpenAPI document")
	case doc.isSwagger && !doc.hasVersion("2"), !doc.isSwagger && !doc.hasVersion("3"):
		return nil, fmt.Errorf("the document has the version %.20s, and only Swagger 2.0 and OpenAPI 3 are supported", doc.version)
	}
	doc.applySelfURL()
	doc.servers, err = doc.readServers()
	return doc, err
}

// hasVersion reports whether the document's version starts with one of prefixes.
func (d *document) hasVersion(prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(d.version, prefix) })
}

func convertToJSON(text []byte, instanceLimits limits.Limits) (jsontext.Value, error) {
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return convertYAMLToJSON(text, instanceLimits)
	}
	dec := jsontext.NewDecoder(bytes.NewBuffer(text), allowDuplicateNames)
	for {
		_, err := dec.ReadToken()
		if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
			return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(text[:syntaxErr.ByteOffset], []byte("\n")), syntaxErr.Err)
		}
		switch {
		case err != nil:
			return nil, err
		case dec.StackDepth() > instanceLimits.JSONDepth:
			return nil, newDepthError(instanceLimits)
		case dec.StackDepth() == 0 && len(bytes.TrimSpace(text[dec.InputOffset():])) > 0:
			return nil, fmt.Errorf("line %d: text follows the document's end", 1+bytes.Count(text[:dec.InputOffset()], []byte("\n")))
		case dec.StackDepth() == 0:
			return bytes.TrimSpace(text), nil
		}
	}
}

func newDepthError(instanceLimits limits.Limits) error {
	return fmt.Errorf("it is nested deeper than %d levels (--max-json-depth)", instanceLimits.JSONDepth)
}

func encodeString(text string) jsontext.Value { return jsonapi.MustMarshal(text) }
