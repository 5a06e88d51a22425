package mcpconfig

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
)

// toolLists are the members of an entry that enable or disable tools.
type toolLists struct {
	IncludeTools      []string       `json:"includeTools"`   // Gemini
	ExcludeTools      []string       `json:"excludeTools"`   // Gemini
	EnabledTools      []string       `json:"enabled_tools"`  // Codex
	CodexDisabled     []string       `json:"disabled_tools"` // Codex
	WindsurfDisabled  []string       `json:"disabledTools"`  // Windsurf, Roo Code, Kiro
	CopilotToolsValue jsontext.Value `json:"tools"`          // a list in Copilot CLI, and a table of approval settings in Codex
}

func (l toolLists) toFilter() (filter connectors.ToolFilter) {
	filter.ExcludeTools = slices.Concat(l.ExcludeTools, l.CodexDisabled, l.WindsurfDisabled)
	for _, included := range [][]string{decodeLeniently[[]string](l.CopilotToolsValue), l.EnabledTools, l.IncludeTools} {
		if included != nil {
			filter.IncludeTools = included
		}
	}
	for i, name := range filter.IncludeTools {
		filter.IncludeTools[i], _, _ = strings.Cut(name, "(") // Gemini accepts name(arguments)
	}
	return filter
}

// normalizeFilter sorts the lists, and removes elements that have no effect.
func normalizeFilter(filter connectors.ToolFilter) connectors.ToolFilter {
	normalize := func(names []string) []string {
		slices.Sort(names)
		return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
	}
	if filter.IncludeTools = normalize(filter.IncludeTools); slices.Contains(filter.IncludeTools, "*") {
		filter.IncludeTools = nil
	}
	if filter.ExcludeTools = normalize(filter.ExcludeTools); len(filter.ExcludeTools) == 0 {
		filter.ExcludeTools = nil
	}
	return filter
}

// decodeLeniently returns the zero value if raw is absent or has another type, because clients use the same key for different settings.
func decodeLeniently[T any](raw jsontext.Value) (value T) {
	if json.Unmarshal(raw, &value, allowDuplicateNames) != nil {
		return *new(T)
	}
	return value
}

// maxToolRules bounds the file-level rules, each of which is applied to every server.
const maxToolRules = 1000

// fileSettings are the settings outside the entries that disable servers or tools.
type fileSettings struct {
	allowedServers, excludedServers []string   // Gemini; allowedServers is empty if all are allowed
	excludedTools                   []string   // Gemini
	toolRules                       []toolRule // OpenCode, in file order
	zedProfile                      zedProfile
}

// toolRule enables or disables the tools whose name, <server>_<tool>, matches pattern. The last matching rule applies.
type toolRule struct {
	pattern   string
	isEnabled bool
}

type zedProfile struct {
	EnablesAllServers *bool `json:"enable_all_context_servers"`
	Servers           map[string]struct {
		Tools map[string]bool `json:"tools"`
	} `json:"context_servers"`
}

func (f configFile) readSettings() fileSettings {
	geminiTools := decodeLeniently[struct {
		Exclude []string `json:"exclude"`
	}](f.Tools)
	zedAgent := decodeLeniently[struct {
		DefaultProfile string                `json:"default_profile"`
		Profiles       map[string]zedProfile `json:"profiles"`
	}](f.Agent)
	if zedAgent.DefaultProfile == "" {
		zedAgent.DefaultProfile = "write"
	}
	return fileSettings{
		allowedServers:  slices.Concat(decodeLeniently[[]string](f.MCP["allowed"]), f.AllowedServers),
		excludedServers: slices.Concat(decodeLeniently[[]string](f.MCP["excluded"]), f.ExcludedServers),
		excludedTools:   slices.Concat(geminiTools.Exclude, f.ExcludedTools),
		toolRules:       slices.Concat(readToolRules(f.Tools), readToolRules(f.Permission)),
		zedProfile:      zedAgent.Profiles[zedAgent.DefaultProfile],
	}
}

// readToolRules reads OpenCode's tools, whose values are booleans, or its permission, whose values are allow, ask or deny.
func readToolRules(raw jsontext.Value) (rules []toolRule) {
	if raw.Kind() == '"' {
		return []toolRule{{"*", jsonapi.GetString(raw) != "deny"}}
	}
	dec := jsontext.NewDecoder(bytes.NewReader(raw), allowDuplicateNames)
	if token, err := dec.ReadToken(); err != nil || token.Kind() != '{' {
		return nil
	}
	for dec.PeekKind() == '"' {
		token, _ := dec.ReadToken() // raw is valid JSON
		pattern := token.String()
		value, _ := dec.ReadValue()
		if value.Kind() == '{' { // rules by argument; an MCP tool is matched only by *
			value = decodeLeniently[entryMap](value)["*"]
		}
		if kind := value.Kind(); kind == 't' || kind == 'f' || kind == '"' {
			rules = append(rules, toolRule{pattern, kind != 'f' && jsonapi.GetString(value) != "deny"})
		}
	}
	return rules
}

func (s fileSettings) disablesServer(name string) bool {
	return slices.Contains(s.excludedServers, name) || len(s.allowedServers) > 0 && !slices.Contains(s.allowedServers, name)
}

// restrictTools adds the file-level settings for the server name to filter.
func (s fileSettings) restrictTools(filter *connectors.ToolFilter, name string, serverDialect dialect) {
	for _, tool := range s.excludedTools {
		filter.ExcludeTools = append(filter.ExcludeTools, strings.TrimPrefix(strings.TrimPrefix(tool, name+"__"), "mcp_"+name+"_"))
	}
	if enablesAll := s.zedProfile.EnablesAllServers; enablesAll != nil && !*enablesAll {
		filter.IncludeTools = []string{}
	}
	zedTools := s.zedProfile.Servers[name].Tools
	for _, tool := range slices.Sorted(maps.Keys(zedTools)) {
		applyToolRule(filter, tool, zedTools[tool])
	}
	if serverDialect != openCodeDialect {
		return
	}
	prefix := connectors.SanitizeToolName(name) + "_"
	for _, rule := range s.toolRules {
		for _, pattern := range stripPatternPrefix(rule.pattern, prefix) {
			applyToolRule(filter, pattern, rule.isEnabled)
		}
	}
}

// applyToolRule changes filter for a rule that overrides earlier ones. An exception to a partial wildcard exclusion remains excluded.
func applyToolRule(filter *connectors.ToolFilter, pattern string, isEnabled bool) {
	switch {
	case pattern == "*" && isEnabled:
		*filter = connectors.ToolFilter{}
	case pattern == "*":
		*filter = connectors.ToolFilter{IncludeTools: []string{}}
	case isEnabled:
		filter.ExcludeTools = slices.DeleteFunc(filter.ExcludeTools, func(excluded string) bool { return excluded == pattern })
		if filter.IncludeTools != nil {
			filter.IncludeTools = append(filter.IncludeTools, pattern)
		}
	default:
		filter.ExcludeTools = append(filter.ExcludeTools, pattern)
	}
}

// stripPatternPrefix returns patterns that together match a text exactly if pattern matches prefix followed by that text.
func stripPatternPrefix(pattern, prefix string) []string {
	remainders := []string{pattern}
	for i := 0; i < len(prefix) && len(remainders) > 0; i++ {
		var next []string
		for _, remainder := range remainders {
			rest := strings.TrimLeft(remainder, "*")
			if rest != remainder {
				next = append(next, remainder)
			}
			if len(rest) > 1 && (rest[0] == prefix[i] || rest[0] == '?') {
				next = append(next, rest[1:])
			}
		}
		slices.Sort(next)
		remainders = slices.Compact(next)
	}
	return remainders
}
