package openapi

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"toolgate/api/route"
)

var (
	pathParameterPattern = regexp.MustCompile(`\{(\w+)\}`)
	wordPattern          = regexp.MustCompile(`[A-Za-z0-9]+`)
	// topicPattern captures the first path segment after the common prefixes, which becomes the route's tag.
	topicPattern = regexp.MustCompile(`^(?:/api)?(?:/companies/\{companyId\})?(?:/tools|/tool-gateway)?/(?:tool-)?([^/{]+)`)
)

// nameSet holds the names that are already allocated.
type nameSet map[string]bool

// allocate returns name, with a numeric suffix if name is already allocated.
func (n nameSet) allocate(name string) string {
	unique := name
	for i := 2; n[unique]; i++ {
		unique = name + strconv.Itoa(i)
	}
	n[unique] = true
	return unique
}

// toOpenAPIPath removes the "..." of a wildcard parameter, which OpenAPI does not support.
func toOpenAPIPath(path string) string { return strings.ReplaceAll(path, "...}", "}") }

// buildOperationID derives the ID from the method and path, so that editing a summary does not break generated clients.
func buildOperationID(r route.Route) string {
	path := strings.TrimPrefix(toOpenAPIPath(r.Path), "/api/")
	id := strings.ToLower(r.Method) + toPascalCase(pathParameterPattern.ReplaceAllString(path, ""))
	if last := path[strings.LastIndex(path, "/")+1:]; pathParameterPattern.MatchString(last) {
		id += "By" + toPascalCase(last)
	}
	return id
}

func toPascalCase(text string) string {
	var joined strings.Builder
	for _, w := range wordPattern.FindAllString(text, -1) {
		joined.WriteString(strings.ToUpper(w[:1]) + w[1:])
	}
	return joined.String()
}

type routeGroup struct {
	tag    string
	routes []route.Route
}

// groupByTag groups routes by topic, in order of first appearance.
func groupByTag(routes []route.Route) (groups []routeGroup) {
	for _, r := range routes {
		name := "server"
		if match := topicPattern.FindStringSubmatch(r.Path); match != nil {
			name = match[1]
		}
		index := slices.IndexFunc(groups, func(g routeGroup) bool { return g.tag == name })
		if index < 0 {
			index, groups = len(groups), append(groups, routeGroup{tag: name})
		}
		groups[index].routes = append(groups[index].routes, r)
	}
	return groups
}
