package openapi

import (
	"mime"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// mediaTypes is the part of a route that a tool review does not cover, because it changes neither the target nor the data of a request.
type mediaTypes struct {
	Accept string            `json:"accept,omitzero"`
	Parts  map[string]string `json:"parts,omitzero"` // the declared media types of a multipart body, by field
}

const maxAcceptTypes, maxMediaTypeBytes = 16, 200

// listResponseTypes returns the media types of an operation's successful responses, or else those of its default response.
func (d *document) listResponseTypes(op operation) (types []string) {
	if d.isSwagger {
		return d.listSwaggerTypes(op.Produces, "produces")
	}
	responses := decodeMembers(op.Responses)
	for _, status := range listSortedKeys(responses) {
		if strings.HasPrefix(status, "2") || status == "default" && types == nil {
			var response struct {
				Content map[string]struct{} `json:"content"`
			}
			_ = d.decodeResolved(responses[status], &response) // an invalid response does not prevent a call
			types = append(types, listSortedKeys(response.Content)...)
		}
	}
	return types
}

// formatAccept returns the Accept header for types. It prefers JSON, which a result embeds as a value.
func formatAccept(types []string) string {
	var preferred, others []string
	for _, contentType := range slices.Compact(slices.Sorted(slices.Values(types))) {
		switch {
		case !isValidMediaType(contentType):
		case isJSON(contentType) && !strings.Contains(contentType, "*"):
			preferred = append(preferred, contentType)
		default:
			others = append(others, contentType)
		}
	}
	for i := range others {
		if preferred != nil {
			others[i] += ";q=0.9"
		}
	}
	accepted := append(preferred, others...)
	return strings.Join(accepted[:min(len(accepted), maxAcceptTypes)], ", ")
}

// isValidMediaType reports whether contentType is a media type or range that can be sent in a header.
func isValidMediaType(contentType string) bool {
	_, _, err := mime.ParseMediaType(contentType)
	return err == nil && strings.Contains(parseMediaType(contentType), "/") && len(contentType) <= maxMediaTypeBytes && httpguts.ValidHeaderFieldValue(contentType)
}
