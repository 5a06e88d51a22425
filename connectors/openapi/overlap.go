package openapi

import (
	"encoding/json/jsontext"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"

	"golang.org/x/text/unicode/norm"

	"toolgate/connectors/httpapi"
)

// A path value can select another operation: me in /users/{id} requests /users/me. The call would then bypass that operation's policies.

// pathTemplate has the literal texts of each segment of a path. A parameter is between each two texts of a segment.
type pathTemplate struct {
	path     string
	segments [][]string
}

// routeIndex has the path templates of a connection's tools.
type routeIndex map[routeKey][]pathTemplate

type routeKey struct {
	method       string
	segmentCount int
}

// SetDefinitions implements connectors.DefinitionReceiver. The index is built on first use.
func (u *upstream) SetDefinitions(definitions []jsontext.Value) {
	u.getRouteIndex = sync.OnceValue(func() routeIndex {
		index := routeIndex{}
		for _, definition := range definitions {
			if r, _, err := decodeCall(definition, nil); err == nil {
				template := parseTemplate(r.Path)
				key := routeKey{r.Method, len(template.segments)}
				index[key] = append(index[key], template)
			}
		}
		return index
	})
}

func parseTemplate(path string) pathTemplate {
	template := pathTemplate{path: path}
	for _, segment := range splitPath(templateVariablePattern.ReplaceAllString(path, "{}")) {
		template.segments = append(template.segments, strings.Split(foldText(segment), "{}"))
	}
	return template
}

func splitPath(path string) []string {
	return strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
}

// foldText decodes text once, and removes the differences of case and Unicode form that a router may ignore.
func foldText(text string) string {
	if decoded, err := url.PathUnescape(text); err == nil {
		text = decoded
	}
	return strings.ToLower(norm.NFKC.String(text))
}

// ignoredSuffixPattern matches what some routers remove from a segment: path parameters, a format extension, and trailing spaces and dots.
var ignoredSuffixPattern = regexp.MustCompile(`(\.(json|xml|ya?ml|csv|html?))?[ .]*(;.*)?$`)

// listSegmentations returns the lists of segments that a server could route an escaped path by.
// Some servers decode a path before they split it, and a proxy may have decoded it once already.
func listSegmentations(path string) [][]string {
	segments := splitPath(path)
	for i := range segments {
		segments[i] = foldText(segments[i])
	}
	segmentations := [][]string{segments}
	if strings.Contains(path, "%") {
		segmentations = append(segmentations, splitPath(foldText(path)), splitPath(foldText(foldText(path))))
	}
	return segmentations
}

// checkOverlap rejects an escaped path of r if a parameter supplies a part that is literal in another tool's path.
func (u *upstream) checkOverlap(r route, path string) error {
	if !strings.Contains(r.Path, "{") {
		return nil
	}
	own, methods := parseTemplate(r.Path), []string{r.Method}
	if r.Method == http.MethodHead { // servers route HEAD to a GET handler
		methods = append(methods, http.MethodGet)
	}
	for _, segmentation := range listSegmentations(path) {
		for _, method := range methods {
			for _, other := range u.getRouteIndex()[routeKey{method, len(segmentation)}] {
				if other.hasLiteralBeyond(own) && other.matches(segmentation) {
					return httpapi.NewArgumentError("The path parameters select another operation, %s %.200s. Call its tool instead", method, other.path)
				}
			}
		}
	}
	return nil
}

// hasLiteralBeyond reports whether t has a different number of segments than other, or more literal text in a segment.
func (t pathTemplate) hasLiteralBeyond(other pathTemplate) bool {
	return !slices.EqualFunc(t.segments, other.segments, func(texts, otherTexts []string) bool {
		return len(strings.Join(texts, "")) <= len(strings.Join(otherTexts, ""))
	})
}

func (t pathTemplate) matches(segments []string) bool {
	return slices.EqualFunc(t.segments, segments, func(texts []string, segment string) bool {
		return matchesSegment(texts, segment) || strings.ContainsAny(segment, ".; ") && matchesSegment(texts, strings.TrimSpace(ignoredSuffixPattern.ReplaceAllString(segment, "")))
	})
}

// matchesSegment reports whether segment consists of texts, with at least one byte between each two.
func matchesSegment(texts []string, segment string) bool {
	remainder, matches := strings.CutPrefix(segment, texts[0])
	if !matches || len(texts) == 1 {
		return matches && remainder == ""
	}
	for _, text := range texts[1 : len(texts)-1] {
		if remainder == "" {
			return false
		}
		if _, remainder, matches = strings.Cut(remainder[1:], text); !matches {
			return false
		}
	}
	return remainder != "" && strings.HasSuffix(remainder[1:], texts[len(texts)-1])
}
