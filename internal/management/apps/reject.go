package apps

import (
	"context"
	"encoding/json/jsontext"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/jsonapi"
)

// ToolRejection identifies the version of a new or changed catalog entry that an admin rejects.
type ToolRejection struct {
	jsonapi.ByID
	VersionHash string `json:"versionHash" validate:"required,max=200"`
}

// RejectTool completes the review of a catalog entry and blocks it, in one transaction. It returns the block policy.
func (s *Service) RejectTool(ctx context.Context, actor access.Actor, in ToolRejection) (rules.Policy, error) {
	review := jsonapi.Patch[catalog.Review]{ByID: in.ByID, Fields: map[string]jsontext.Value{"acceptVersionHash": jsonapi.MustMarshal(in.VersionHash)}}
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_catalog_entry.rejected", func(tx pgx.Tx, entry *audit.Entry) (rules.Policy, error) {
		tool, err := s.Catalog.WithTx(tx).Entries.Review(ctx, actor, review)
		if err != nil {
			return rules.Policy{}, err
		}
		*entry = audit.Entry{ID: tool.ID, ApplicationID: tool.ApplicationID, ConnectionID: tool.ConnectionID, After: map[string]string{"toolName": tool.Name, "versionHash": in.VersionHash}}
		return rules.BlockTool(ctx, tx, actor, tool)
	})
}
