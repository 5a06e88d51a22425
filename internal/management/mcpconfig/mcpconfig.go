// Package mcpconfig parses the config files in which Claude, Codex, Cursor, Gemini CLI, OpenCode, VS Code, Zed and other MCP clients list their servers.
// A Server contains the file's secrets until MaskSecrets is applied. Errors and warnings never contain secrets.
package mcpconfig

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
)

const (
	maxServers = 1000
	maxDepth   = 200
)

// The values of Server.Transport.
const (
	TransportRemote = "remote_http"
	TransportLocal  = "local_stdio"
)

// BearerKey is the Credential.Key of a token that is sent as Authorization: Bearer.
const BearerKey = "credentials.authorization"

// ErrNoServers is returned for a valid file without an entry.
var ErrNoServers = errors.New("the file lists no servers under mcpServers, servers, mcp, mcp_servers or context_servers")

var bearerSchemePattern = regexp.MustCompile(`(?i)^[\s\pZ]*bearer[\s\pZ]+`)

// TrimBearerScheme removes a leading "Bearer" from value, ignoring case and surrounding Unicode whitespace.
func TrimBearerScheme(value string) string { return bearerSchemePattern.ReplaceAllString(value, "") }

// Server is one entry of a config file.
type Server struct {
	Name        string
	Transport   string // empty if the entry is invalid; Warnings then contains the reason
	URL         string // without the credentials from its userinfo and query
	Command     string
	Args        []string
	Cwd         string
	Credentials []Credential          // every header and variable, because any of them may be secret
	ToolFilter  connectors.ToolFilter // the tools that the file enables or disables
	Disabled    bool
	Unresolved  []string // placeholders that have no value, such as ${input:token}; they are left unexpanded
	Warnings    []string
}

// Credential is a value to store as a secret.
type Credential struct {
	Key   string // in the format of apps/connect: BearerKey, headers.<Name>, query.<name> or env.<KEY>
	Value string
}

// GetLabel returns the credential's display name.
func (c Credential) GetLabel() string {
	if c.Key == BearerKey {
		return "Bearer token"
	}
	_, name, _ := strings.Cut(c.Key, ".")
	return name
}

// LookupFunc returns a placeholder's value, and has the signature of os.LookupEnv.
// name is HOME for ${HOME}, $HOME, ${env:HOME} and {env:HOME}, and input:token for ${input:token}. See also FilePrefix.
type LookupFunc func(name string) (value string, ok bool)

// allowDuplicateNames matches the behavior of MCP clients, which use the last value of a duplicate key.
var allowDuplicateNames = jsontext.AllowDuplicateNames(true)

type entryMap map[string]jsontext.Value

type configFile struct {
	MCPServers   entryMap `json:"mcpServers"`      // Claude, Cursor, Windsurf, Gemini
	Servers      entryMap `json:"servers"`         // VS Code's mcp.json
	CodexServers entryMap `json:"mcp_servers"`     // Codex
	ZedServers   entryMap `json:"context_servers"` // Zed
	MCP          entryMap `json:"mcp"`             // OpenCode's servers, VS Code's member servers, or Gemini's settings
	Projects     map[string]struct {
		MCPServers      entryMap `json:"mcpServers"`
		DisabledServers []string `json:"disabledMcpServers"`
	} `json:"projects"` // Claude Code's ~/.claude.json

	// readSettings interprets these members.
	Tools           jsontext.Value `json:"tools"`
	Permission      jsontext.Value `json:"permission"`
	Agent           jsontext.Value `json:"agent"`
	AllowedServers  []string       `json:"allowMCPServers"`
	ExcludedServers []string       `json:"excludeMCPServers"`
	ExcludedTools   []string       `json:"excludeTools"`
}

// entryGroup is the entries under one key of a file.
type entryGroup struct {
	entries       entryMap
	dialect       dialect
	disabledNames []string
}

// fileEntry is one entry, with its name in the file.
type fileEntry struct {
	name       string
	raw        jsontext.Value
	dialect    dialect
	isDisabled bool
}

// Parse is ParseFile for text whose path is unknown.
func Parse(text []byte, lookup LookupFunc) ([]Server, error) { return ParseFile("", text, lookup) }

// ParseFile returns the servers in a config file, sorted by name. path is only used to identify the file's client, and is not opened.
// If lookup is nil, only placeholders with a default are expanded.
func ParseFile(path string, text []byte, lookup LookupFunc) ([]Server, error) {
	groups, settings, err := readGroups(path, text)
	if err != nil {
		return nil, err
	}
	entries := mergeEntries(groups)
	switch {
	case len(entries) == 0:
		return nil, ErrNoServers
	case len(entries) > maxServers:
		return nil, fmt.Errorf("the file lists more than %d servers", maxServers)
	case len(settings.toolRules)+len(settings.excludedTools) > maxToolRules:
		return nil, fmt.Errorf("the file has more than %d rules that enable or disable tools", maxToolRules)
	}
	var servers []Server
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		servers = append(servers, readServer(name, entries[name], settings, lookup))
	}
	return servers, nil
}

var (
	lineEndingPattern = regexp.MustCompile(`\r\n?`)
	// codeFencePattern matches text that was copied with its Markdown code fence.
	codeFencePattern = regexp.MustCompile("(?s)^(\\s*)```[\\w ]*(\n.*)```\\s*$")
)

func readGroups(path string, text []byte) (groups []entryGroup, settings fileSettings, err error) {
	if text, _, err = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), text); err != nil {
		return nil, settings, err
	}
	text = codeFencePattern.ReplaceAll(lineEndingPattern.ReplaceAll(text, []byte("\n")), []byte("$1$2"))
	switch {
	case addCommandPattern.Match(text):
		entries, err := readAddCommand(string(text))
		return []entryGroup{{entries: entries, dialect: shellDialect}}, settings, err
	case tomlStartPattern.Match(text):
		text, err = convertTOML(text)
	default:
		text, err = standardizeJSON(text)
	}
	if err != nil {
		return nil, settings, err
	}
	var f configFile
	if err := json.Unmarshal(text, &f, allowDuplicateNames); err != nil {
		return nil, settings, fmt.Errorf("line %d: %s", getErrorLine(text, err), describeTypeError(err, "the file"))
	}
	groups = f.listGroups(path)
	if !slices.ContainsFunc(groups, func(group entryGroup) bool { return len(group.entries) > 0 }) {
		groups = []entryGroup{{entries: selectServerEntries(decodeLeniently[entryMap](text))}} // as in a Claude Code plugin
	}
	return groups, f.readSettings(), nil
}

func (f configFile) listGroups(path string) []entryGroup {
	hasGeminiKeys := f.MCP["allowed"] != nil || f.MCP["excluded"] != nil
	for _, raw := range f.MCPServers {
		members := decodeLeniently[entryMap](raw)
		hasGeminiKeys = hasGeminiKeys || slices.ContainsFunc([]string{"httpUrl", "includeTools", "excludeTools", "trust"}, func(key string) bool { return members[key] != nil })
	}
	groups := []entryGroup{
		{entries: f.MCPServers, dialect: detectDialect(path, hasGeminiKeys)}, {entries: f.Servers},
		{entries: f.CodexServers, dialect: literalDialect}, {entries: f.ZedServers, dialect: literalDialect},
	}
	openCodeEntries := selectServerEntries(f.MCP)
	if openCodeEntries["servers"] == nil {
		groups = append(groups, entryGroup{entries: decodeLeniently[entryMap](f.MCP["servers"])})
	}
	groups = append(groups, entryGroup{entries: openCodeEntries, dialect: openCodeDialect})
	for _, projectPath := range slices.Sorted(maps.Keys(f.Projects)) {
		groups = append(groups, entryGroup{entries: f.Projects[projectPath].MCPServers, disabledNames: f.Projects[projectPath].DisabledServers})
	}
	return groups
}

// mergeEntries drops exact duplicates, and appends a number to the name of an entry that conflicts with a different entry.
func mergeEntries(groups []entryGroup) map[string]fileEntry {
	entries, seen, duplicateCounts := map[string]fileEntry{}, map[[2]string]bool{}, map[string]int{}
	for _, group := range groups {
		for _, name := range slices.Sorted(maps.Keys(group.entries)) {
			canonical, _ := jsonapi.Canonicalize(group.entries[name]) // an entry with duplicate keys is compared verbatim
			if key := [2]string{name, string(canonical)}; !seen[key] {
				seen[key] = true
				uniqueName := name
				for entries[uniqueName].raw != nil {
					duplicateCounts[name]++
					uniqueName = fmt.Sprintf("%s %d", name, duplicateCounts[name]+1)
				}
				entries[uniqueName] = fileEntry{name, group.entries[name], group.dialect, slices.Contains(group.disabledNames, name)}
			}
		}
	}
	return entries
}

// selectServerEntries returns the members that have a URL or a command, for an object that may also contain other settings.
func selectServerEntries(members entryMap) entryMap {
	entries := maps.Clone(members)
	maps.DeleteFunc(entries, func(_ string, raw jsontext.Value) bool {
		entry := decodeLeniently[entryMap](raw)
		return !slices.ContainsFunc([]string{"url", "serverUrl", "httpUrl", "command"}, func(key string) bool { return entry[key].Kind() == '"' || entry[key].Kind() == '[' })
	})
	return entries
}

var (
	positionPattern = regexp.MustCompile(`line \d+, column \d+`)
	// hujson's other error messages quote the file, which may contain secrets.
	safeCausePattern = regexp.MustCompile(`invalid character '[[:punct:]]'.*|unexpected EOF|invalid literal`)
)

// standardizeJSON removes comments and trailing commas from text, and preserves line numbers.
func standardizeJSON(text []byte) ([]byte, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, errors.New("the file is empty")
	}
	if measureDepth(text) > maxDepth {
		return nil, fmt.Errorf("the file is nested deeper than %d levels", maxDepth)
	}
	standardJSON, err := hujson.Standardize(append(text, '\n')) // a line comment must end with a newline
	if err != nil {
		return nil, errors.New(strings.TrimSuffix(positionPattern.FindString(err.Error())+": not valid JSON: "+safeCausePattern.FindString(err.Error()), ": "))
	}
	return standardJSON, nil
}

var bracketTokenPattern = regexp.MustCompile(`(?s)"(?:[^"\\]|\\.)*"|//[^\n]*|/\*.*?\*/|[][{}]`)

// measureDepth returns a value above maxDepth if text is nested too deeply. It runs before hujson, whose recursion is unbounded.
func measureDepth(text []byte) int {
	depth := 0
	for depth <= maxDepth {
		match := bracketTokenPattern.FindIndex(text)
		if match == nil {
			break
		}
		switch text[match[0]] {
		case '[', '{':
			depth++
		case ']', '}':
			depth--
		}
		text = text[match[1]:]
	}
	return depth
}

func getErrorLine(text []byte, err error) int {
	var offset int64
	if e, ok := errors.AsType[*json.SemanticError](err); ok {
		offset = e.ByteOffset
	} else if e, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		offset = e.ByteOffset
	}
	return 1 + strings.Count(string(text[:offset]), "\n")
}

// describeTypeError names the field that has the wrong type. It omits the value, which may be a secret.
func describeTypeError(err error, subject string) string {
	if e, ok := errors.AsType[*json.SemanticError](err); ok && e.JSONPointer != "" {
		return strings.Join(slices.Collect(e.JSONPointer.Tokens()), ".") + " has the wrong type"
	}
	return subject + " is not a valid JSON object"
}
