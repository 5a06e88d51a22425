package connectors

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// ToolFilter selects which of an upstream's tools a connection has. An element is a name, in which * matches any text and ? one character.
type ToolFilter struct {
	IncludeTools []string `json:"includeTools,omitzero" validate:"max=1000,dive,min=1,max=512"` // nil includes every tool, and an empty list none
	ExcludeTools []string `json:"excludeTools,omitzero" validate:"max=1000,dive,min=1,max=512"` // has precedence over IncludeTools
}

// IsEmpty reports whether the filter allows every tool.
func (f ToolFilter) IsEmpty() bool { return f.IncludeTools == nil && len(f.ExcludeTools) == 0 }

// Allows reports whether the tool name passes the filter. ExcludeTools also matches SanitizeToolName(name), by which some clients refer to a tool.
func (f ToolFilter) Allows(name string) bool {
	if f.IsEmpty() {
		return true
	}
	isExcluded := matchesAnyPattern(f.ExcludeTools, name) || matchesAnyPattern(f.ExcludeTools, SanitizeToolName(name))
	return !isExcluded && (f.IncludeTools == nil || matchesAnyPattern(f.IncludeTools, name))
}

// Intersect returns a filter that allows only tools that both f and other allow, with sorted lists.
// If both have IncludeTools, it omits an element with a wildcard unless both contain it.
func (f ToolFilter) Intersect(other ToolFilter) ToolFilter {
	merge := func(a, b []string) []string { return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b)))) }
	merged := ToolFilter{ExcludeTools: merge(f.ExcludeTools, other.ExcludeTools)}
	if f.IncludeTools == nil && other.IncludeTools == nil {
		return merged
	}
	merged.IncludeTools = []string{}
	for _, pattern := range merge(f.IncludeTools, other.IncludeTools) {
		if f.includesPattern(pattern) && other.includesPattern(pattern) {
			merged.IncludeTools = append(merged.IncludeTools, pattern)
		}
	}
	return merged
}

// includesPattern reports whether IncludeTools certainly matches every name that pattern matches.
func (f ToolFilter) includesPattern(pattern string) bool {
	return f.IncludeTools == nil || slices.Contains(f.IncludeTools, pattern) || !strings.ContainsAny(pattern, "*?") && matchesAnyPattern(f.IncludeTools, pattern)
}

var invalidToolNameChars = regexp.MustCompile(`[^A-Za-z0-9_-]`)

// SanitizeToolName replaces each character that model APIs reject in a tool's name with an underscore.
func SanitizeToolName(name string) string { return invalidToolNameChars.ReplaceAllString(name, "_") }

// patternEscaper leaves only * and ? special for path.Match.
var patternEscaper = strings.NewReplacer(`\`, `\\`, `[`, `\[`, "/", "\x00")

func matchesAnyPattern(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		if !strings.ContainsAny(pattern, "*?") {
			return pattern == name
		}
		isMatch, _ := path.Match(patternEscaper.Replace(pattern), strings.ReplaceAll(name, "/", "\x00")) // an escaped pattern is valid
		return isMatch
	})
}
