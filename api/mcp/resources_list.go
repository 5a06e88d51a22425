package mcp

import (
	"bytes"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/policy"
)

const (
	// listingTimeout bounds the wait for one upstream's page or completion, including the start of a stdio server.
	listingTimeout        = 20 * time.Second
	maxConcurrentListings = 8
	// maxPageBytes is the page size after which the remaining upstreams are left for the next page.
	maxPageBytes = 4 << 20
)

var errForeignCursor = newInvalidParamsError("params.cursor was not issued by this gateway")

// listCursor maps the namespace of each upstream that has more pages to its own cursor, which is empty for its first page.
type listCursor map[string]string

// upstreamPage is one upstream's part of a page.
type upstreamPage struct {
	items      [][]byte
	nextCursor *string // nil after the last page
}

// listResources serves resources/list and resources/templates/list from the caller's own upstream sessions.
// A page has the next page of each upstream. An upstream that fails is omitted.
func (h *entriesHandler) listResources(r request) (reply, error) {
	if err := r.requireAction(gateway.ListAction); err != nil {
		return reply{}, err
	}
	cursor, err := decodeListCursor(r.params.Cursor)
	if err != nil {
		return reply{}, err
	}
	mapper := newURIMapper(r.exchange)
	pages, err := h.fetchPages(r, mapper, cursor)
	if err != nil {
		return reply{}, err
	}
	var items [][]byte
	next := listCursor{}
	for i, page := range pages {
		if items = append(items, page.items...); page.nextCursor != nil {
			next[mapper.visible[i].GetExposedName()] = *page.nextCursor
		}
	}
	listKey, _ := getListKeys(r.message.Method)
	return r.newListReply(listKey, items, next.encode()), nil
}

// fetchPages returns the page at cursor of each of mapper.visible.
func (h *entriesHandler) fetchPages(r request, mapper *uriMapper, cursor listCursor) ([]upstreamPage, error) {
	pages := make([]upstreamPage, len(mapper.visible))
	var group errgroup.Group
	var byteCount atomic.Int64
	group.SetLimit(maxConcurrentListings)
	deadline := time.Now().Add(listingTimeout)
	for i, entry := range mapper.visible {
		upstreamCursor, hasMorePages := cursor[entry.GetExposedName()]
		if cursor != nil && !hasMorePages {
			continue
		}
		group.Go(func() error {
			if byteCount.Load() > maxPageBytes || time.Now().After(deadline) {
				pages[i].nextCursor = &upstreamCursor
				return nil
			}
			inv, err := h.submitListing(r, entry, struct {
				Cursor string `json:"cursor,omitzero"`
			}{upstreamCursor})
			if err == nil && inv.Status == invocation.Succeeded {
				byteCount.Add(int64(len(inv.Result)))
				pages[i] = parseUpstreamPage(r, mapper, entry, inv.Result)
			}
			return err
		})
	}
	return pages, group.Wait()
}

// submitListing invokes r's method on entry's upstream, and returns the last state of that invocation. It never waits for an approval.
func (h *entriesHandler) submitListing(r request, entry *catalog.Tool, upstreamParams any) (*invocation.Invocation, error) {
	handle, err := h.tools.invocations.Submit(r.Context(), invocation.Request{
		EntryPoint: invocation.EntryPointMCP, Caller: r.Actor, Tool: entry, ToolName: r.message.Method, Arguments: jsonapi.MustMarshal(upstreamParams),
		Headers:          r.gateway.HeaderPolicy.FilterRequestHeaders(r.Gin.Request.Header),
		ElicitationModes: r.getElicitationModes(), // selects the upstream session of the client's calls
	})
	if err != nil {
		return nil, toInBandError(err)
	}
	defer handle.Close()
	if handle.Status != invocation.Deferred || handle.Decision.ReasonCode == connectors.CodeRuntimeStarting {
		handle.WaitFor(r.Context(), listingTimeout)
	}
	if !handle.Status.IsTerminal() {
		ctx, cancel := r.newDetachedContext()
		defer cancel()
		err = cancelCall(ctx, handle, r.Actor)
	}
	return handle.Invocation, err
}

func getListKeys(listMethod string) (listKey, uriKey string) {
	if listMethod == mcpproto.MethodListTemplates {
		return "resourceTemplates", "uriTemplate"
	}
	return "resources", "uri"
}

// parseUpstreamPage omits the items that the rules deny to the caller, and those for which a client would reject the whole list.
func parseUpstreamPage(r request, mapper *uriMapper, entry *catalog.Tool, result jsontext.Value) (page upstreamPage) {
	listKey, uriKey := getListKeys(r.message.Method)
	items, nextCursor, isValid := mcpproto.ParsePage(result, listKey)
	if !isValid {
		return page
	}
	if nextCursor != "" {
		page.nextCursor = &nextCursor
	}
	for _, item := range items {
		members := parseObject(item)
		if members[uriKey].Kind() != '"' || members["name"].Kind() != '"' {
			continue
		}
		if uri := jsonapi.GetString(members[uriKey]); previewEffect(r.exchange, entry, encodeReadArguments(selectStricterSpelling(r.exchange, entry, uri))) != policy.Deny {
			members[uriKey] = jsonapi.MustMarshal(mapper.exposeURI(entry, uri))
			maps.DeleteFunc(members, func(_ string, value jsontext.Value) bool { return jsonapi.IsNull(value) })
			page.items = append(page.items, jsonapi.MustMarshal(members))
		}
	}
	return page
}

// decodeListCursor returns nil for the first page.
func decodeListCursor(text string) (cursor listCursor, _ error) {
	if text == "" {
		return nil, nil
	}
	data, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(data, &cursor) != nil || len(cursor) == 0 {
		return nil, errForeignCursor
	}
	return cursor, nil
}

func (c listCursor) encode() string {
	if len(c) == 0 {
		return ""
	}
	return base64.RawURLEncoding.EncodeToString(jsonapi.MustMarshal(c))
}

// newListReply returns the result of a list method, with items under listKey.
func (r request) newListReply(listKey string, items [][]byte, nextCursor string) reply {
	prefix := []byte("{")
	if r.isModern() { // a policy change applies immediately, so the client must not cache the list
		prefix = slices.Concat([]byte(`{"resultType":"complete","ttlMs":0,"cacheScope":"private","_meta":`), jsonapi.MustMarshal(r.encoder.newResultMeta()), []byte(","))
	}
	suffix := "]}"
	if nextCursor != "" {
		suffix = `],"nextCursor":"` + nextCursor + `"}`
	}
	return r.newResultReply(append(prefix, `"`+listKey+`":[`...), bytes.Join(items, []byte(",")), []byte(suffix))
}
