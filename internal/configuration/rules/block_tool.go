package rules

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// BlockTool creates a policy that blocks tool and is evaluated before all others. It replaces the policy of an earlier call for the same tool.
func BlockTool(ctx context.Context, store db.Store, actor access.Actor, tool catalog.Entry) (Policy, error) {
	fields := PolicyFields{
		Name: fmt.Sprintf("Rejected: %.120s (%s)", tool.Scope, tool.ID[len(tool.ID)-6:]), PolicyType: policy.TypeBlock, Enabled: true,
		Selectors: jsonapi.MustMarshal(map[string]ids.UUID{"catalogEntryId": tool.ID}),
	}
	return audit.ChangeConfig(ctx, store, actor, "tool_policy.created", func(tx pgx.Tx, entry *audit.Entry) (Policy, error) {
		if _, err := tx.Exec(ctx, `DELETE FROM policies WHERE company_id = $1 AND name = $2 AND policy_type = 'block' AND selectors::jsonb = $3::jsonb`,
			actor.CompanyID, fields.Name, fields.Selectors); err != nil {
			return Policy{}, err
		}
		created, err := insertPolicy(ctx, tx, actor, fields)
		if err != nil {
			return created, err
		}
		*entry = audit.Entry{ID: created.ID, After: created.PolicyFields}
		_, err = tx.Exec(ctx, `UPDATE policies SET position = (SELECT least(min(position), 1) - 1 FROM policies WHERE company_id = $1) WHERE company_id = $1 AND id = $2`,
			actor.CompanyID, created.ID)
		return created, err
	})
}
