package mcp

import (
	"bytes"
	"encoding/json/jsontext"
	"regexp"
	"slices"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// A qualified URI is a prefix, the connection's namespace, a slash, and the upstream's URI. The prefix is literal text,
// so a qualified URI template expands to a qualified URI. A view's URI must retain its scheme, and omits it after the namespace.
const (
	qualifiedPrefix     = "toolgate://"
	viewScheme          = "ui://"
	qualifiedViewPrefix = viewScheme + "toolgate/"
)

// selfContainedSchemes are those that a client resolves without a server.
var selfContainedSchemes = []string{"http", "https", "data"}

// uriMapper converts between upstreams' URIs and those of one caller.
type uriMapper struct {
	all, visible  []*catalog.Tool // the company's resources entries, and those that the caller may read
	canOmitPrefix bool
}

func newURIMapper(x *exchange) *uriMapper {
	m := &uriMapper{all: x.snapshot.Catalog.ListByKind(connectors.ResourcesEntry), canOmitPrefix: x.gateway.ToolNaming == gateway.UpstreamNaming}
	for _, entry := range listVisibleEntries(x, connectors.ResourcesEntry) {
		m.visible = append(m.visible, entry.Tool)
	}
	return m
}

func listVisibleEntries(x *exchange, kind connectors.EntryKind) []discovery.Tool {
	return discovery.ListVisibleByKind(kind, x.snapshot, x.snapshot.BuildCaller(x.Actor), time.Now())
}

func qualifyURI(entry *catalog.Tool, uri string) string {
	if rest, isView := strings.CutPrefix(uri, viewScheme); isView {
		return qualifiedViewPrefix + entry.GetExposedName() + "/" + rest
	}
	return qualifiedPrefix + entry.GetExposedName() + "/" + uri
}

// resolveURI returns the resources entry that serves a caller's uri, or nil, and the URI at that upstream.
// An unqualified URI belongs to the caller's only upstream with resources, or to the only one that uses its scheme.
func (m *uriMapper) resolveURI(uri string) (_ *catalog.Tool, upstreamURI string) {
	scheme := ""
	rest, isQualified := strings.CutPrefix(uri, qualifiedPrefix)
	if !isQualified {
		scheme = viewScheme
		rest, isQualified = strings.CutPrefix(uri, qualifiedViewPrefix)
	}
	if namespace, rest, _ := strings.Cut(rest, "/"); isQualified {
		if index := slices.IndexFunc(m.all, func(entry *catalog.Tool) bool { return entry.GetExposedName() == namespace }); index >= 0 {
			return m.all[index], scheme + rest
		}
	}
	if len(m.visible) == 1 {
		return m.visible[0], uri
	}
	return findOnlyUserOfScheme(m.visible, uri), uri
}

func findOnlyUserOfScheme(entries []*catalog.Tool, uri string) (found *catalog.Tool) {
	scheme := mcpproto.GetURIScheme(uri)
	for _, entry := range entries {
		if slices.Contains(entry.Connection.URISchemes, scheme) {
			if found != nil {
				return nil
			}
			found = entry
		}
	}
	return found
}

// exposeURI returns the caller's form of a URI or URI template of entry's upstream. resolveURI is its inverse.
func (m *uriMapper) exposeURI(entry *catalog.Tool, uri string) string {
	if target, upstreamURI := m.resolveURI(uri); m.canOmitPrefix && target == entry && upstreamURI == uri {
		return uri
	}
	return qualifyURI(entry, uri)
}

// exposeLink is exposeURI for a link in a result. It retains a link that the caller resolves itself, or that no upstream would serve.
func (m *uriMapper) exposeLink(entry *catalog.Tool, uri string) string {
	scheme := mcpproto.GetURIScheme(uri)
	if slices.Contains(selfContainedSchemes, scheme) && !slices.Contains(entry.Connection.URISchemes, scheme) {
		return uri
	}
	if target, _ := m.resolveURI(uri); target == nil && !slices.Contains(m.visible, entry) {
		return uri
	}
	return m.exposeURI(entry, uri)
}

// linkPointerPattern matches the JSON pointers of the URIs in the results of tools/call, prompts/get and resources/read.
var linkPointerPattern = regexp.MustCompile(`^/((content/\d+|messages/\d+/content)(/resource)?/uri|contents/\d+/uri|_meta/ui/resourceUri)$`)

// maxLinkDepth is the nesting depth of the deepest match of linkPointerPattern.
const maxLinkDepth = 5

// exposeLinks returns the fragments of a result of connection, with its links and embedded resources in the caller's form.
func exposeLinks(x *exchange, connection *catalog.CompiledConnection, resultParts [][]byte) [][]byte {
	if connection == nil || connection.Resources == nil || !slices.ContainsFunc(resultParts, mayContainLink) {
		return resultParts
	}
	mapper := newURIMapper(x)
	return [][]byte{replaceLinks(bytes.Join(resultParts, nil), func(uri string) string { return mapper.exposeLink(connection.Resources, uri) })}
}

func mayContainLink(resultPart []byte) bool {
	return bytes.Contains(resultPart, []byte(`"uri"`)) || bytes.Contains(resultPart, []byte(`"resourceUri"`))
}

// replaceLinks applies replace to each string at linkPointerPattern in result, and retains all other bytes.
func replaceLinks(result jsontext.Value, replace func(uri string) string) jsontext.Value {
	var replaced []byte
	copiedBytes, decoder := 0, jsontext.NewDecoder(bytes.NewBuffer(result))
	for {
		kind := decoder.PeekKind()
		if kind == '}' || kind == ']' || (kind == '{' || kind == '[') && decoder.StackDepth() < maxLinkDepth {
			if _, err := decoder.ReadToken(); err != nil {
				break
			}
			continue
		}
		value, err := decoder.ReadValue()
		if err != nil { // io.EOF, since the connector has validated result
			break
		}
		parent, tokenCount := decoder.StackIndex(decoder.StackDepth())
		if isMemberValue := parent == '{' && tokenCount%2 == 0; kind != '"' || !isMemberValue {
			continue
		}
		if !linkPointerPattern.MatchString(string(decoder.StackPointer())) {
			continue
		}
		uri, end := jsonapi.GetString(value), int(decoder.InputOffset())
		if exposed := replace(uri); exposed != uri {
			replaced = append(append(replaced, result[copiedBytes:end-len(value)]...), jsonapi.MustMarshal(exposed)...)
			copiedBytes = end
		}
	}
	if replaced == nil {
		return result
	}
	return append(replaced, result[copiedBytes:]...)
}
