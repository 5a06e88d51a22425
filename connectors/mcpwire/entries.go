package mcpwire

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"slices"
	"time"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

const (
	maxInstructionsBytes = 64 << 10
	maxPrompts           = 1000
	maxSummaryPages      = 10
	maxURISchemes        = 32
	// optionalListTimeout bounds the listing of prompts, and that of resources. Their failure does not fail discovery.
	optionalListTimeout = 10 * time.Second
)

var resourcesInputSchema = jsontext.Value(`{"type":"object","required":["uri"],"additionalProperties":false,"properties":{"uri":{"type":"string"}}}`)

// ServerInfo is the part of an initialize or server/discover result that discovery uses.
type ServerInfo struct {
	Instructions                       string
	HasTools, HasPrompts, HasResources bool
}

// ParseServerInfo parses an initialize or server/discover result. A malformed member counts as absent.
func ParseServerInfo(result jsontext.Value) ServerInfo {
	var decoded struct {
		Instructions jsontext.Value `json:"instructions"`
		Capabilities jsontext.Value `json:"capabilities"`
	}
	var capabilities map[string]jsontext.Value
	_ = json.Unmarshal(result, &decoded)
	_ = json.Unmarshal(decoded.Capabilities, &capabilities)
	isDeclared := func(name string) bool { return capabilities[name].Kind() == '{' }
	return ServerInfo{jsonapi.GetString(decoded.Instructions), isDeclared("tools"), isDeclared("prompts"), isDeclared("resources")}
}

// PageFetcher sends the request for one page of a list method in the discovery session.
type PageFetcher func(ctx context.Context, method, cursor string) (Message, error)

// NewListRequest returns the request for one page of a list method, in the format of revision.
func NewListRequest(revision, method, cursor string, credential connectors.Credential) Request {
	return params{Cursor: cursor, elicitationModes: mcpproto.AllElicitationModes, declaresApps: !credential.OmitsApps}.newRequest(revision, method, false)
}

// ListEntries returns the definitions of a server's tools, instructions, prompts and resources.
func ListEntries(ctx context.Context, instanceLimits limits.Limits, server ServerInfo, fetch PageFetcher) ([]jsontext.Value, error) {
	entries, err := ListTools(instanceLimits, func(cursor string) (Message, error) { return fetch(ctx, "tools/list", cursor) })
	// Tools are requested even if they are not declared, because some servers omit the capability.
	if hasNoTools := !server.HasTools && (server.HasPrompts || server.HasResources); err != nil && (!hasNoTools || AsFailure(err).Code != CodeRPCError) {
		return nil, err
	}
	for i, tool := range entries {
		var named struct {
			Name string `json:"name"`
		}
		if json.Unmarshal(tool, &named) == nil && connectors.IsReservedName(named.Name) {
			entries[i] = newSkippedEntry(named.Name, connectors.ReservedNameReason)
		}
	}
	if server.Instructions != "" {
		entries = append(entries, newInstructionsEntry(server.Instructions))
	}
	if server.HasPrompts {
		entries = append(entries, listPromptEntries(ctx, instanceLimits, fetch)...)
	}
	if server.HasResources {
		entries = append(entries, newResourcesEntry(summarizeResources(ctx, fetch)))
	}
	return entries, nil
}

// entryDefinition is the definition of an entry that is not a tool. A review covers its named fields.
type entryDefinition struct {
	Name           string         `json:"name"`
	Title          jsontext.Value `json:"title,omitzero"`
	Description    jsontext.Value `json:"description,omitzero"`
	InputSchema    jsontext.Value `json:"inputSchema,omitzero"`
	UnknownMembers jsontext.Value `json:",embed"`
}

func newSkippedEntry(name, reason string) jsontext.Value {
	return jsonapi.MustMarshal(connectors.SkippedTool{Name: name, Reason: reason})
}

func newInstructionsEntry(text string) jsontext.Value {
	if len(text) > maxInstructionsBytes {
		return newSkippedEntry(connectors.InstructionsEntryName, fmt.Sprintf("The instructions are longer than %d bytes", maxInstructionsBytes))
	}
	return jsonapi.MustMarshal(entryDefinition{Name: connectors.InstructionsEntryName, Description: jsonapi.MustMarshal(text)})
}

// newResourcesEntry returns a definition whose named fields are hashed, so changing one would quarantine every such entry.
func newResourcesEntry(summary connectors.ResourcesDefinition) jsontext.Value {
	return jsonapi.MustMarshal(entryDefinition{
		Name: connectors.ResourcesEntryName, Description: jsontext.Value(`"Lists and reads all of the server's resources."`),
		InputSchema: resourcesInputSchema, UnknownMembers: jsonapi.MustMarshal(summary),
	})
}

// summarizeResources reads the first maxSummaryPages of the server's resources and of its templates. It skips a list that fails.
func summarizeResources(ctx context.Context, fetch PageFetcher) connectors.ResourcesDefinition {
	ctx, cancel := context.WithTimeout(ctx, optionalListTimeout)
	defer cancel()
	var schemes, identifiers []string
	for _, listed := range slices.Concat(listResources(ctx, fetch, mcpproto.MethodListResources), listResources(ctx, fetch, mcpproto.MethodListTemplates)) {
		uri := cmp.Or(listed.URI, listed.Template)
		if scheme := mcpproto.GetURIScheme(uri); scheme != "" && len(schemes) < maxURISchemes && !slices.Contains(schemes, scheme) {
			schemes = append(schemes, scheme)
		}
		identifiers = append(identifiers, uri+" "+listed.Name)
	}
	slices.Sort(schemes)
	slices.Sort(identifiers)
	return connectors.ResourcesDefinition{URISchemes: schemes, ListDigest: fmt.Sprintf("%x", sha256.Sum256(jsonapi.MustMarshal(identifiers)))}
}

type listedResource struct {
	Name     string `json:"name"`
	URI      string `json:"uri"`
	Template string `json:"uriTemplate"`
}

func listResources(ctx context.Context, fetch PageFetcher, method string) (resources []listedResource) {
	cursor := ""
	for range maxSummaryPages {
		var page struct {
			Resources  []listedResource `json:"resources"`
			Templates  []listedResource `json:"resourceTemplates"`
			NextCursor string           `json:"nextCursor"`
		}
		if response, err := fetch(ctx, method, cursor); err != nil || json.Unmarshal(response.Result, &page) != nil {
			break
		}
		if resources, cursor = slices.Concat(resources, page.Resources, page.Templates), page.NextCursor; cursor == "" {
			break
		}
	}
	return resources
}

// listPromptEntries returns one skipped entry with the cause if the prompts cannot be listed.
func listPromptEntries(ctx context.Context, instanceLimits limits.Limits, fetch PageFetcher) []jsontext.Value {
	ctx, cancel := context.WithTimeout(ctx, optionalListTimeout)
	defer cancel()
	prompts, err := listAllPages(instanceLimits, listSpec{noun: "prompt", maxCount: maxPrompts}, func(cursor string) (Message, error) {
		return fetch(ctx, mcpproto.MethodListPrompts, cursor)
	})
	if err != nil {
		return []jsontext.Value{newSkippedEntry(mcpproto.MethodListPrompts, err.Error())}
	}
	for i, prompt := range prompts {
		prompts[i] = newPromptEntry(prompt)
	}
	return prompts
}

// newPromptEntry returns prompt with the entry's name, and with an inputSchema through which a review covers its arguments.
func newPromptEntry(prompt jsontext.Value) jsontext.Value {
	var entry entryDefinition
	err := json.Unmarshal(prompt, &entry)
	isText := func(value jsontext.Value) bool { return jsonapi.IsNull(value) || value.Kind() == '"' }
	isValid := err == nil && entry.Name != "" && isText(entry.Title) && isText(entry.Description)
	entry.Name, entry.InputSchema = connectors.PromptEntryPrefix+entry.Name, buildPromptSchema(prompt)
	if !isValid || entry.InputSchema == nil {
		return newSkippedEntry(entry.Name, "It is not a valid prompt definition, or repeats an argument")
	}
	return jsonapi.MustMarshal(entry)
}

type promptSchema struct {
	Type                 string                    `json:"type"`
	Properties           map[string]promptProperty `json:"properties"`
	Required             []string                  `json:"required,omitempty"`
	AdditionalProperties promptProperty            `json:"additionalProperties"`
}

type promptProperty struct {
	Type        string `json:"type"`
	Title       string `json:"title,omitempty"`
	Description string `json:"description,omitempty"`
}

// buildPromptSchema returns the JSON Schema of prompt's arguments, or nil if they are invalid.
func buildPromptSchema(prompt jsontext.Value) jsontext.Value {
	var decoded struct {
		Arguments []struct {
			Name        string `json:"name"`
			Title       string `json:"title"`
			Description string `json:"description"`
			Required    bool   `json:"required"`
		} `json:"arguments"`
	}
	if json.Unmarshal(prompt, &decoded) != nil {
		return nil
	}
	schema := promptSchema{Type: "object", Properties: map[string]promptProperty{}, AdditionalProperties: promptProperty{Type: "string"}}
	for _, argument := range decoded.Arguments {
		if _, isDuplicate := schema.Properties[argument.Name]; isDuplicate || argument.Name == "" {
			return nil
		}
		schema.Properties[argument.Name] = promptProperty{"string", argument.Title, argument.Description}
		if argument.Required {
			schema.Required = append(schema.Required, argument.Name)
		}
	}
	slices.Sort(schema.Required)
	return jsonapi.MustMarshal(schema)
}

// GetTargetName returns the Mcp-Name header's value for call, or "" if its method has none.
func GetTargetName(call connectors.Call) string {
	switch call.Method {
	case "", mcpproto.MethodGetPrompt:
		return call.Tool
	case mcpproto.MethodReadResource:
		var arguments struct {
			URI string `json:"uri"`
		}
		_ = json.Unmarshal(call.Arguments, &arguments) // validated against resourcesInputSchema
		return arguments.URI
	}
	return ""
}
