package connectors

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"mime"
	"slices"
	"strings"

	"toolgate/internal/platform/jsonapi"
)

// imageTypes are the formats that model APIs accept. An image block in another format fails the model's whole request.
var imageTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}

// GetMediaBlockType returns "image" or "audio" if mediaType is returned as an MCP content block of that type, and otherwise "".
func GetMediaBlockType(mediaType string) string {
	switch {
	case slices.Contains(imageTypes, mediaType):
		return "image"
	case strings.HasPrefix(mediaType, "audio/"):
		return "audio"
	}
	return ""
}

// ContentBlock is an MCP text, image or audio content block.
type ContentBlock struct {
	Type     string         `json:"type"`
	Text     string         `json:"text,omitzero"`
	Data     jsontext.Value `json:"data,omitzero"` // a base64 string
	MIMEType string         `json:"mimeType,omitzero"`
}

// BuildContent returns the MCP content for the result of a connector that is not MCP: the result as text.
// The image or audio body of an HTTP response is in a block of its own instead.
func BuildContent(result jsontext.Value) []ContentBlock {
	if bytes.Contains(result, []byte(`"bodyEncoding"`)) {
		var response struct {
			Status       int               `json:"status"`
			Headers      map[string]string `json:"headers"`
			Body         jsontext.Value    `json:"body,omitzero"`
			BodyEncoding string            `json:"bodyEncoding,omitzero"`
		}
		err := json.Unmarshal(result, &response)
		mediaType, _, _ := mime.ParseMediaType(response.Headers["content-type"])
		if media := (ContentBlock{Type: GetMediaBlockType(mediaType), Data: response.Body, MIMEType: mediaType}); err == nil && response.BodyEncoding == "base64" && media.Type != "" {
			response.Body, response.BodyEncoding = nil, ""
			return []ContentBlock{media, {Type: "text", Text: string(jsonapi.MustMarshal(response))}}
		}
	}
	return []ContentBlock{{Type: "text", Text: string(result)}}
}
