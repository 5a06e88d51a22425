package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"

	"toolgate/connectors"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// isEntryRequest reports whether r reads a resource or gets a prompt. These results have no isError form, and cannot be tasks.
func (r request) isEntryRequest() bool { return isEntryMethod(r.message.Method) }

func isEntryMethod(method string) bool {
	return method == mcpproto.MethodReadResource || method == mcpproto.MethodGetPrompt
}

func (r request) newErrorReply(e rpcError) reply { return e.toReply(r.message.ID, http.StatusOK) }

func newEntryPendingReply(r request, inv *invocation.Invocation) reply {
	state := "it has not completed yet"
	if inv.Status == invocation.AwaitingApproval {
		state = "a user must approve it"
	}
	return r.newErrorReply(rpcError{
		Code: getRejectionCode(r.isModern()), Message: "This request is pending, because " + state + ". Repeat it unchanged to get its result.",
		Data: errorData{ReasonCode: "request_pending", Retryable: true, InvocationID: inv.ID, ActionRequestID: inv.ActionRequestID},
	})
}

// newEntryReply returns the outcome of a completed resources/read or prompts/get.
func newEntryReply(r request, handle *invocation.Handle) reply {
	inv, replay := handle.Invocation, handle.GetReplay()
	if replay != nil && replay.Superseded {
		return r.newErrorReply(rpcError{Code: getRejectionCode(r.isModern()), Message: replay.Notice,
			Data: errorData{ReasonCode: invocation.CodeSuperseded, Retryable: true, InvocationID: inv.ID}})
	}
	if urlReply, found := r.newURLRequiredReply(handle); found {
		return urlReply
	}
	if inv.Error != nil {
		return newEntryErrorReply(r, inv, replay)
	}
	members := parseObject(exposeEntryLinks(r, inv))
	meta := parseObject(members["_meta"])
	if edit := inv.GetAppliedEdit(); edit != nil {
		meta["toolgate/edited"] = jsonapi.MustMarshal(edit)
	}
	if r.repair != nil {
		meta["toolgate/repaired"] = jsonapi.MustMarshal(r.repair)
	}
	if replay != nil {
		meta["toolgate/replay"] = jsonapi.MustMarshal(replayMeta{InvocationID: inv.ID, Replay: *replay})
	}
	if masking := inv.GetMasking(); masking != nil {
		meta[maskingMetaKey] = jsonapi.MustMarshal(masking)
		addMaskingToEntry(r, members, masking)
	}
	if len(meta) > 0 {
		members["_meta"] = jsonapi.MustMarshal(meta)
	}
	for _, name := range []string{"resultType", "ttlMs", "cacheScope"} {
		delete(members, name)
	}
	if r.isModern() {
		members["resultType"] = jsontext.Value(`"complete"`)
	}
	if r.isModern() && r.message.Method == mcpproto.MethodReadResource { // a cached read would bypass the rules and the audit log
		members["ttlMs"], members["cacheScope"] = jsontext.Value("0"), jsontext.Value(`"private"`)
	}
	return r.newResultReply(jsonapi.MustMarshal(members))
}

// exposeEntryLinks is exposeLinks, except that a read's result names the resource as its request did.
func exposeEntryLinks(r request, inv *invocation.Invocation) jsontext.Value {
	if r.message.Method != mcpproto.MethodReadResource {
		return exposeLinks(r.exchange, r.snapshot.Catalog.FindConnection(inv.ConnectionID), [][]byte{inv.Result})[0]
	}
	mapper, entry := newURIMapper(r.exchange), r.snapshot.Catalog.FindByEntryID(inv.EntryID)
	_, requestedURI := mapper.resolveURI(r.params.URI)
	return replaceLinks(inv.Result, func(uri string) string {
		if uri == requestedURI {
			return r.params.URI
		}
		return mapper.exposeLink(entry, uri)
	})
}

// parseUpstreamError returns the JSON-RPC error with which the upstream rejected inv, or nil if it has another outcome.
func parseUpstreamError(inv *invocation.Invocation) (upstreamErr *mcpproto.Error[jsontext.Value]) {
	if inv.ErrorCode != connectors.CodeRPCError || inv.NoEffect || json.Unmarshal(inv.Error.Details, &upstreamErr) != nil {
		return nil
	}
	return upstreamErr
}

// newEntryErrorReply relays an upstream's JSON-RPC error, and reports any other failure of inv as Toolgate's own.
func newEntryErrorReply(r request, inv *invocation.Invocation, replay *invocation.Replay) reply {
	upstreamErr := parseUpstreamError(inv)
	if upstreamErr == nil || replay != nil || inv.GetAppliedEdit() != nil {
		failure := r.encoder.newCallError(inv)
		failure.Message = formatErrorText(failure.Message, getRetryAdvice(inv), failure.Data.ReasonCode)
		return r.newErrorReply(addReplayToError(failure, replay))
	}
	if masking := inv.GetMasking(); masking != nil {
		upstreamErr.Message += " " + masking.Notice
	}
	isNotFound := upstreamErr.Code == mcpproto.CodeLegacyResourceNotFound || upstreamErr.Code == mcpproto.CodeInvalidParams
	if isNotFound && r.message.Method == mcpproto.MethodReadResource {
		if data := parseObject(upstreamErr.Data); data["uri"] != nil || r.isModern() {
			data["uri"] = jsonapi.MustMarshal(r.params.URI)
			upstreamErr.Data = jsonapi.MustMarshal(data)
		}
		if r.isModern() {
			upstreamErr.Code = mcpproto.CodeInvalidParams
		}
	}
	return newReply(http.StatusOK, r.message.ID, "error", jsonapi.MustMarshal(upstreamErr))
}
