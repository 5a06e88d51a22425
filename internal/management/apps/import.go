package apps

import (
	"context"
	"encoding/json/jsontext"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// ImportRequest contains an MCP client's config file, as a JSON string or object.
type ImportRequest struct {
	MCPJSON jsontext.Value `json:"mcpJson" validate:"required"`
}

// ImportPreview lists the connections that a config file describes.
type ImportPreview struct {
	Drafts []Draft `json:"drafts"`
}

// Draft is one server of a config file, without its secrets.
type Draft struct {
	Name             string                  `json:"name"`
	Transport        string                  `json:"transport"`
	Status           string                  `json:"status"`
	Config           DraftConfig             `json:"config"`
	CredentialRefs   []catalog.CredentialRef `json:"credentialRefs"` // always empty, because a preview stores no secret
	CredentialFields []CredentialField       `json:"credentialFields"`
	Warnings         []string                `json:"warnings"`
}

// DraftConfig is a remote server's URL, or a local server's command, which requires an approved stdio template.
type DraftConfig struct {
	URL             string   `json:"url,omitzero"`
	ImportedCommand string   `json:"importedCommand,omitzero"`
	ImportedArgs    []string `json:"importedArgs,omitzero"`
	ImportedCwd     string   `json:"importedCwd,omitzero"`
	connectors.ToolFilter
}

// ImportJSON previews a config file. It creates nothing, and never reads the server's own environment.
func (s *Service) ImportJSON(ctx context.Context, _ access.Actor, in ImportRequest) (out ImportPreview, err error) {
	if err := RequireEnabled(ctx, s.Pool); err != nil {
		return out, err
	}
	document := []byte(in.MCPJSON)
	if in.MCPJSON.Kind() == '"' {
		document = []byte(jsonapi.GetString(in.MCPJSON))
	} else if jsonapi.IsNull(in.MCPJSON) {
		return out, apierror.InvalidField("mcpJson", "is required")
	}
	servers, err := mcpconfig.Parse(document, nil)
	if err != nil {
		return out, apierror.BadRequest("mcpJson: %v", err)
	}
	for _, server := range servers {
		server = server.MaskSecrets()
		draft := Draft{Name: server.Name, Transport: server.Transport, Status: "draft", Warnings: server.Warnings}
		draft.Config = DraftConfig{server.URL, server.Command, server.Args, server.Cwd, server.ToolFilter}
		for _, credential := range server.Credentials {
			draft.CredentialFields = append(draft.CredentialFields, CredentialField{Key: credential.Key, Label: credential.GetLabel()})
		}
		out.Drafts = append(out.Drafts, draft)
	}
	return out, nil
}
