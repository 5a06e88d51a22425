package invocation

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// An upstream also sends text before and beside its result. The enforced filters mask it, or withhold it. Its matches are not counted.

// filterMessage returns nil if message is withheld.
func (f *resultFilters) filterMessage(message jsontext.Value, layout *redact.Layout) jsontext.Value {
	if f == nil {
		return message
	}
	run := f.enforced.newRun()
	if message = run.maskJSON(message, layout); run.mustWithhold() {
		return nil
	}
	return message
}

// filterProgress returns "" if text is withheld.
func (f *resultFilters) filterProgress(text string) string {
	if f == nil {
		return text
	}
	run := f.enforced.newRun()
	if text = run.maskText(text); run.mustWithhold() {
		return ""
	}
	return text
}

// filterHeaders omits each value that is withheld.
func (f *resultFilters) filterHeaders(headers http.Header) http.Header {
	if f == nil {
		return headers
	}
	type response struct {
		Headers map[string]string `json:"headers"` // as in an HTTP connector's result, so that the same paths apply
	}
	filtered := http.Header{}
	for name, values := range headers {
		for _, value := range values {
			var masked response
			encoded, _ := json.Marshal(response{map[string]string{name: value}}, jsontext.AllowInvalidUTF8(true)) // cannot fail with that option
			if json.Unmarshal(f.filterMessage(encoded, httpLayout), &masked) == nil && masked.Headers[name] != "" {
				filtered[name] = append(filtered[name], masked.Headers[name])
			}
		}
	}
	return filtered
}

// filterElicitations filters the encoded requests of a round, except for their keys. It returns a failure if one is withheld.
func (f *resultFilters) filterElicitations(encoded jsontext.Value) (jsontext.Value, error) {
	if f == nil {
		return encoded, nil
	}
	var requests map[string]jsontext.Value
	if err := json.Unmarshal(encoded, &requests); err != nil {
		return nil, err
	}
	for key, request := range requests {
		if requests[key] = f.filterMessage(request, elicitationLayout); requests[key] == nil {
			return nil, &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeInputCancelled,
				Message: "The upstream received the call and requested input, but a policy withheld that request because of its content"}
		}
	}
	return jsonapi.MustMarshal(requests), nil
}
