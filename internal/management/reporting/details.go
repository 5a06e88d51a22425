package reporting

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// callDetails are the details of an event about a call or a dry run.
type callDetails struct {
	// ToolName, ApplicationID and ConnectionID duplicate fields of the event, for Paperclip-compatible scripts.
	Tool          string   `json:"tool"`
	ToolName      string   `json:"toolName"`
	ApplicationID ids.UUID `json:"applicationId"`
	ConnectionID  ids.UUID `json:"connectionId"`

	callcontent.EventContent
	ArgumentsHash      string `json:"argumentsHash,omitzero"`
	AskedArgumentsHash string `json:"askedArgumentsHash,omitzero"`
	ContentHidden      bool   `json:"contentHidden,omitzero"`

	Other jsontext.Value `json:",embed"`
}

// prepareEventForActor unseals or removes the content in e.Details, according to the actor's permissions.
// call is nil unless the event's invocation is still stored.
func (s *Service) prepareEventForActor(actor access.Actor, e *Event, call *Invocation) {
	reasonCode := *cmp.Or(e.ReasonCode, new(""))
	e.NormalizedOutcome = audit.NormalizeOutcome(e.NormalizedOutcome, reasonCode)
	if e.EntityType != audit.EntityInvocation && e.Action != audit.PolicyTested {
		if e.EntityType == "tool_connection" { // stored-format version 1 recorded credentials in a connection's URL
			e.Details = redact.ReplaceStrings(e.Details, redact.MaskQueryCredentials)
		}
		return
	}
	var d callDetails
	if json.Unmarshal(e.Details, &d) != nil { // the row was altered, so its private fields cannot be identified
		d = callDetails{}
	}
	d.ToolName, d.ApplicationID, d.ConnectionID = d.Tool, e.ApplicationID, e.ConnectionID
	if call != nil {
		d.ContentHidden = call.ContentHidden
	} else {
		d.ContentHidden = !actor.CanReadContent(access.Call{UserID: e.UserID, IdentityOwnerID: e.OwnerID})
	}
	if d.ContentHidden {
		explanation := invocation.GetPublicExplanation(reasonCode, d.Explanation)
		d.EventContent, d.ArgumentsHash, d.AskedArgumentsHash = callcontent.EventContent{}, "", ""
		d.Explanation = explanation
	} else {
		d.Open(s.Keys, e.EntityID)
		d.addInvocationContent(e.Action, call)
	}
	e.Details = jsonapi.MustMarshal(d)
}

// addInvocationContent adds the content that is stored in the invocation's row rather than in the event.
func (d *callDetails) addInvocationContent(action string, call *Invocation) {
	var result callcontent.Content
	switch {
	case call == nil:
	case action == gatewayPrefix+"call_completed", action == gatewayPrefix+"call_failed":
		d.ArgumentsSummary, result = call.summaries.GetCurrentArguments(), call.summaries.Result
	case action == gatewayPrefix+"late_answer":
		result = call.summaries.LateResult
	}
	d.ErrorMessage = cmp.Or(d.ErrorMessage, result.ErrorMessage)
	if digest := d.ResultSummary; digest != nil && digest.Summary == "" {
		digest.Summary = callcontent.ErasedText
		if result.ResultSummary != nil && result.ResultSummary.SHA256 == digest.SHA256 {
			d.ResultSummary = result.ResultSummary
		}
	}
	if d.ArgumentsSummary != nil {
		d.RedactionPlan = new(d.ArgumentsSummary.GetPlan())
	}
}
