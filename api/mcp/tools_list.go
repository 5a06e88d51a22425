package mcp

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"sync"
	"time"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// listTools serves tools/list, always as a single page.
func (h *toolsHandler) listTools(r request) (reply, error) {
	if r.params.Cursor != "" {
		return reply{}, errForeignCursor
	}
	visible, err := h.listVisibleTools(r)
	if err != nil {
		return reply{}, err
	}
	return r.newListReply("tools", h.encodeToolList(r, visible), ""), nil
}

// encodeToolList returns the definitions that tools/list has for a caller who can see visible.
func (h *toolsHandler) encodeToolList(r request, visible []discovery.Tool) [][]byte {
	var definitions [][]byte
	if onDemand := r.gateway.OnDemandToolsConfig; onDemand.Enabled {
		definitions = buildOnDemandDefinitions(onDemand)
	} else {
		getName := newNameFunc(r.exchange, visible)
		if definitions = h.encodeDefinitions(r, discovery.OmitAppOnlyTools(visible), getName); r.supportsApps() {
			definitions = append(definitions, h.encodeViewTools(r, visible, getName)...)
		}
	}
	if slices.ContainsFunc(visible, func(tool discovery.Tool) bool { return tool.MayRequireApproval }) {
		definitions = append(definitions, waitToolDefinition)
	}
	return definitions
}

func (h *toolsHandler) listVisibleTools(r request) ([]discovery.Tool, error) {
	if err := r.requireAction(gateway.ListAction); err != nil {
		return nil, err
	}
	return h.discovery.List(r.Context(), r.Actor)
}

func (h *toolsHandler) encodeDefinitions(r request, tools []discovery.Tool, getName func(discovery.Tool) string) [][]byte {
	cache, isModern := h.getToolCache(r), r.isModern()
	definitions := make([][]byte, 0, len(tools)+1)
	getMapper := sync.OnceValue(func() *uriMapper { return newURIMapper(r.exchange) })
	for _, tool := range tools {
		if definition := loadOrCompute(&cache.definitions, listedTool{tool, getName(tool), isModern}, listedTool.encode); definition != nil {
			if tool.App.IsAppTool {
				definition = exposeView(getMapper(), tool, definition)
			}
			definitions = append(definitions, definition)
		}
	}
	return definitions
}

// toolCache holds the encoded definitions and search terms of a company's tools, for one config version.
type toolCache struct {
	version            int64
	definitions, terms sync.Map
}

func (h *toolsHandler) getToolCache(r request) *toolCache {
	if cache, ok := h.caches.Load(r.Actor.CompanyID); ok && cache.(*toolCache).version >= r.snapshot.Version {
		return cache.(*toolCache)
	}
	newCache := &toolCache{version: r.snapshot.Version}
	h.caches.Store(r.Actor.CompanyID, newCache)
	return newCache
}

func loadOrCompute[K comparable, V any](cache *sync.Map, key K, compute func(K) V) V {
	value, ok := cache.Load(key)
	if !ok {
		value, _ = cache.LoadOrStore(key, compute(key))
	}
	return value.(V)
}

// listedTool is the cache key of an encoded definition, which depends on the listed name and the revision.
type listedTool struct {
	discovery.Tool
	name     string
	isModern bool
}

type toolDefinition struct {
	Name         string         `json:"name"`
	Title        string         `json:"title"`
	Description  string         `json:"description"`
	InputSchema  jsontext.Value `json:"inputSchema"`
	OutputSchema jsontext.Value `json:"outputSchema,omitempty"`
	// Execution is removed, because it would advertise the upstream's tasks, which are not relayed.
	Execution      jsontext.Value `json:"execution,omitzero"`
	UnknownMembers jsontext.Value `json:",embed"`
}

// encode returns the upstream's definition with the name l.name, repaired for strict clients. It returns nil for a withheld tool.
func (l listedTool) encode() []byte {
	if l.IsWithheld() {
		return nil
	}
	var decoded struct {
		toolDefinition
		// These shadow the string fields, because an upstream may send any JSON type.
		Title       jsontext.Value `json:"title"`
		Description jsontext.Value `json:"description"`
	}
	_ = json.Unmarshal(l.GetListedDefinition(), &decoded) // the catalog stores only objects with a name
	listed := decoded.toolDefinition
	listed.Name, listed.Description, listed.InputSchema, listed.Execution = l.name, l.FormatDescription(), l.InputSchema, nil
	listed.Title = cmp.Or(l.Title, l.Name)
	_, headerErr := mcpproto.ParseParamHeaders(l.Definition) // clients drop a tool with an invalid annotation
	return toolschema.RepairDefinition(jsonapi.MustMarshal(listed), l.isModern, headerErr != nil)
}

func newToolNotFoundError(name string) error {
	return apierror.New(apierror.KindInBand, "tool_not_found", "This gateway has no tool named %.200q", name)
}

func filterVisibleTools(x *exchange, tools ...*catalog.Tool) []discovery.Tool {
	return discovery.FilterVisible(tools, x.snapshot, x.snapshot.BuildCaller(x.Actor), time.Now())
}
