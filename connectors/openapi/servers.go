package openapi

import (
	"cmp"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/limits"
)

type server struct {
	URL       string                    `json:"url"`
	Variables map[string]serverVariable `json:"variables"`
}

type serverVariable struct {
	Default jsontext.Value `json:"default"`
	Enum    jsontext.Value `json:"enum"`
}

var (
	templateVariablePattern = regexp.MustCompile(`\{([^{}]+)\}`)
	repeatedSlashPattern    = regexp.MustCompile(`([^:/])//+`)
)

func (d *document) readServers() (servers []server, err error) {
	if d.isSwagger {
		return d.listSwaggerServers(), nil
	}
	if raw := d.lookupRef("#/servers"); raw != nil {
		err = d.decodeResolved(raw, &servers)
	}
	return servers, err
}

// resolveServerURLs substitutes variable defaults, resolves each server URL against base, and returns those that are valid URL prefixes.
func resolveServerURLs(servers []server, base string) (prefixes []string) {
	for _, s := range servers {
		expanded := templateVariablePattern.ReplaceAllStringFunc(s.URL, func(placeholder string) string {
			if v, ok := s.Variables[placeholder[1:len(placeholder)-1]]; ok {
				return formatScalar(v.Default)
			}
			return placeholder
		})
		baseURL, _ := url.Parse(base) // base is empty or already validated
		if resolved, err := baseURL.Parse(expanded); err == nil && !strings.Contains(expanded, "{") {
			resolved.RawQuery = ""
			if prefix, err := httpapi.NormalizePrefix(resolved.String()); err == nil && !slices.Contains(prefixes, prefix) {
				prefixes = append(prefixes, prefix)
			}
		}
	}
	return prefixes
}

// ListServerURLs returns the base URLs that a document declares. documentURL is empty for an inline document.
// variables override the defaults of server variables, and select the servers that have them. An error in variables is an *apierror.Error.
func ListServerURLs(text []byte, documentURL string, variables map[string]string, instanceLimits limits.Limits) ([]string, error) {
	doc, err := parseDocument(text, nil, instanceLimits)
	if err != nil {
		return nil, err
	}
	if _, err := url.Parse(documentURL); err != nil {
		return nil, errors.New("documentUrl is not a URL")
	}
	servers := doc.servers
	if len(servers) == 0 {
		servers = doc.listPathServers()
	}
	if servers, err = applyVariables(servers, variables); err != nil {
		return nil, err
	}
	prefixes := resolveServerURLs(servers, cmp.Or(documentURL, "https:")) // the scheme of a Swagger host without schemes
	for i, prefix := range prefixes {
		if httpsIndex := slices.Index(prefixes, strings.Replace(prefix, "http:", "https:", 1)); httpsIndex > i && strings.HasPrefix(prefix, "http:") {
			prefixes[i], prefixes[httpsIndex] = prefixes[httpsIndex], prefix
		}
	}
	return prefixes, nil
}

// listPathServers returns the servers of the first path if every path has its own. Otherwise it returns the default server.
func (d *document) listPathServers() (servers []server) {
	paths := decodeMembers(d.lookupRef("#/paths"))
	for _, path := range slices.Backward(listSortedKeys(paths)) {
		var item pathItem
		if strings.HasPrefix(path, "x-") || d.decodeResolved(paths[path], &item) != nil {
			continue
		}
		if servers = item.Servers; len(servers) == 0 {
			break
		}
	}
	if len(servers) == 0 {
		return []server{{URL: "/"}}
	}
	return servers
}

// applyVariables returns the servers whose URL has all of variables, with their values substituted.
// A variable that has no value and no default takes the first item of its enum. It returns an error if no server remains.
func applyVariables(servers []server, variables map[string]string) (applied []server, _ error) {
	var firstProblem string
	for _, s := range servers {
		problem := s.findVariableProblem(variables)
		if firstProblem = cmp.Or(firstProblem, problem); problem != "" {
			continue
		}
		s.URL = templateVariablePattern.ReplaceAllStringFunc(s.URL, func(placeholder string) string {
			value, _ := s.getValue(placeholder[1:len(placeholder)-1], variables)
			return value
		})
		s.URL = repeatedSlashPattern.ReplaceAllString(s.URL, "$1/") // as in https://example.com/{basePath} with the value /v1
		applied = append(applied, s)
	}
	if applied == nil {
		return nil, apierror.InvalidField("configValues.serverVariables", firstProblem)
	}
	return applied, nil
}

func (s server) getValue(name string, variables map[string]string) (value string, hasValue bool) {
	if value, hasValue = variables[name]; hasValue {
		return value, true
	}
	for _, raw := range append([]jsontext.Value{s.Variables[name].Default}, decodeItems(s.Variables[name].Enum)...) {
		if raw != nil {
			return formatScalar(raw), true
		}
	}
	return "", false
}

func (s server) findVariableProblem(variables map[string]string) string {
	for _, name := range listSortedKeys(variables) {
		allowed := listScalars(s.Variables[name].Enum)
		switch {
		case !strings.Contains(s.URL, "{"+name+"}"):
			return fmt.Sprintf("has %.100q, which is not a variable of the server %.200s", name, s.URL)
		case allowed != nil && !slices.Contains(allowed, variables[name]):
			return fmt.Sprintf("must set %.100s to one of %.500s", name, strings.Join(allowed, ", "))
		}
	}
	for _, match := range templateVariablePattern.FindAllStringSubmatch(s.URL, -1) {
		if _, hasValue := s.getValue(match[1], variables); !hasValue {
			return fmt.Sprintf("must set %.100s, which has no default in the server %.200s", match[1], s.URL)
		}
	}
	return ""
}

// listScalars returns the formatted items of an array, or nil for another JSON type.
func listScalars(raw jsontext.Value) (scalars []string) {
	for _, item := range decodeItems(raw) {
		scalars = append(scalars, formatScalar(item))
	}
	return scalars
}
