package session

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/access"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// Tool is an element of a session's tool list.
type Tool struct {
	Name                   string           `json:"name"`
	DisplayName            string           `json:"displayName"`
	Description            string           `json:"description"`
	ParametersSchema       jsontext.Value   `json:"parametersSchema"`
	PluginID               string           `json:"pluginId"` // the connection's key, which prefixes Name
	ProviderType           string           `json:"providerType"`
	Risk                   policy.Risk      `json:"risk"`
	MayRequireApproval     bool             `json:"mayAsk"`
	ApplicationID          ids.UUID         `json:"applicationId"`
	ApplicationKey         string           `json:"applicationKey"`
	ApplicationDisplayName string           `json:"applicationDisplayName"`
	ConnectionID           ids.UUID         `json:"connectionId"`
	CatalogEntryID         ids.UUID         `json:"catalogEntryId"`
	UpstreamToolName       string           `json:"upstreamToolName"`
	ProviderMetadata       ProviderMetadata `json:"providerMetadata"`
}

// ProviderMetadata contains the additional fields of the upstream's tool definition.
type ProviderMetadata struct {
	OutputSchema jsontext.Value `json:"outputSchema,omitzero"`
	Annotations  jsontext.Value `json:"annotations,omitzero"`
}

// ListTools returns the tools that are visible to the session.
func (s *Service) ListTools(ctx context.Context, actor access.Actor) ([]Tool, error) {
	visible, err := s.Discovery.List(ctx, actor)
	if err != nil {
		return nil, err
	}
	visible = discovery.OmitAppOnlyTools(visible)
	tools := make([]Tool, len(visible))
	for i, t := range visible {
		tools[i] = Tool{
			Name: t.GatewayName, DisplayName: cmp.Or(t.Title, t.Name), Description: t.FormatDescription(), ParametersSchema: t.InputSchema,
			PluginID: t.Connection.Key, ProviderType: t.ProviderType, Risk: t.Risk, MayRequireApproval: t.MayRequireApproval,
			ApplicationID: t.ApplicationID, ApplicationKey: t.ApplicationKey, ApplicationDisplayName: t.Connection.ApplicationName,
			ConnectionID: t.ConnectionID, CatalogEntryID: t.EntryID, UpstreamToolName: t.Name,
		}
		if err := json.Unmarshal(t.GetListedDefinition(), &tools[i].ProviderMetadata); err != nil {
			return nil, err
		}
	}
	return tools, nil
}
