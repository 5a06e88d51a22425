package mcpproto

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"regexp"
	"strings"
)

// The methods of the resources, prompts and completions capabilities.
const (
	MethodListResources = "resources/list"
	MethodListTemplates = "resources/templates/list"
	MethodReadResource  = "resources/read"
	MethodListPrompts   = "prompts/list"
	MethodGetPrompt     = "prompts/get"
	MethodComplete      = "completion/complete"
)

// CodeLegacyResourceNotFound is the error code for an unknown resource before ModernRevision, which uses CodeInvalidParams.
const CodeLegacyResourceNotFound = -32002

// The identifier of the MCP Apps extension, and the settings that a client declares for it.
const (
	AppsExtension = "io.modelcontextprotocol/ui"
	AppsSettings  = `{"mimeTypes":["text/html;profile=mcp-app"]}`
)

var schemePattern = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]{0,63}:`)

// GetURIScheme returns the lower-case scheme of a URI or URI template, or "" if it has none.
func GetURIScheme(uri string) string {
	return strings.ToLower(strings.TrimSuffix(schemePattern.FindString(uri), ":"))
}

// ParsePage returns the items under key in the result of a list method, and the cursor of the next page, if there is one.
func ParsePage(result jsontext.Value, key string) (items []jsontext.Value, nextCursor string, isValid bool) {
	var members map[string]jsontext.Value
	isValid = json.Unmarshal(result, &members) == nil && json.Unmarshal(members[key], &items) == nil && items != nil &&
		(members["nextCursor"] == nil || json.Unmarshal(members["nextCursor"], &nextCursor) == nil)
	return items, nextCursor, isValid
}
