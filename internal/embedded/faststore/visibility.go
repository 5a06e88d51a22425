package faststore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"net/url"
	"strings"

	"go.temporal.io/server/common/config"
	"go.temporal.io/server/common/log"
	"go.temporal.io/server/common/metrics"
	temporalsql "go.temporal.io/server/common/persistence/sql"
	"go.temporal.io/server/common/persistence/sql/sqlplugin"
	"go.temporal.io/server/common/persistence/sql/sqlplugin/postgresql"
	"go.temporal.io/server/common/resolver"
)

// VisibilityPlugin is the name of a variant of Temporal's PostgreSQL plugin that group-commits visibility rows.
// That table has about seventy generated columns, whose cost per statement far exceeds their cost per row.
const VisibilityPlugin = "postgres12_grouped"

func init() { temporalsql.RegisterPlugin(VisibilityPlugin, plugin{}) }

type plugin struct{}

func (plugin) GetVisibilityQueryConverter() sqlplugin.VisibilityQueryConverter {
	converter, _ := temporalsql.GetPluginVisibilityQueryConverter(postgresql.PluginNamePGX) // importing postgresql registers the plugin
	return converter
}

func (plugin) CreateDB(kind sqlplugin.DbKind, cfg *config.SQL, r resolver.ServiceResolver, logger log.Logger, mh metrics.Handler) (sqlplugin.GenericDB, error) {
	delegateConfig := *cfg
	delegateConfig.PluginName = postgresql.PluginNamePGX
	delegate, err := temporalsql.NewSQLDB(kind, &delegateConfig, r, logger, mh)
	if err != nil {
		return nil, err
	}
	query := url.Values{}
	for name, value := range cfg.ConnectAttributes {
		query.Set(name, value)
	}
	committer, err := newGroupCommitter("postgres:///" + cfg.DatabaseName + "?" + query.Encode())
	return &visibilityDB{delegateDB: delegate.(delegateDB), committer: committer}, err
}

// delegateDB combines the interfaces that Temporal's PostgreSQL plugin implements.
type delegateDB interface {
	sqlplugin.DB
	sqlplugin.AdminDB
}

type visibilityDB struct {
	delegateDB
	committer *groupCommitter
}

var visibilityColumns = strings.Join(sqlplugin.DbFields, ", ")

var upsertVisibility = `
	INSERT INTO executions_visibility (` + visibilityColumns + `)
	SELECT DISTINCT ON (run_id) * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::timestamp[], $6::timestamp[], $7::int[],
		$8::timestamp[], $9::bigint[], $10::bigint[], $11::bigint[], $12::bigint[], $13::bytea[], $14::text[], $15::text[], $16::jsonb[],
		$17::text[], $18::text[], $19::text[], $20::text[], $21::bigint[]) r(` + visibilityColumns + `)
	ORDER BY run_id, _version DESC
	ON CONFLICT (namespace_id, run_id) DO UPDATE SET (` + visibilityColumns + `) = (excluded.` + strings.Join(sqlplugin.DbFields, ", excluded.") + `)
	WHERE executions_visibility._version < excluded._version`

func (v *visibilityDB) InsertIntoVisibility(ctx context.Context, r *sqlplugin.VisibilityRow) (sql.Result, error) {
	return v.upsert(ctx, r, v.delegateDB.InsertIntoVisibility) // a run's first row has its lowest version
}

func (v *visibilityDB) ReplaceIntoVisibility(ctx context.Context, r *sqlplugin.VisibilityRow) (sql.Result, error) {
	return v.upsert(ctx, r, v.delegateDB.ReplaceIntoVisibility)
}

func (v *visibilityDB) upsert(ctx context.Context, r *sqlplugin.VisibilityRow, delegate func(context.Context, *sqlplugin.VisibilityRow) (sql.Result, error)) (sql.Result, error) {
	var attributes driver.Value
	var err error
	if r.SearchAttributes != nil {
		if attributes, err = r.SearchAttributes.Value(); err != nil {
			return nil, err
		}
	}
	err = v.committer.commit(ctx, row{upsertVisibility, []any{
		r.NamespaceID, r.RunID, r.WorkflowTypeName, r.WorkflowID, r.StartTime, r.ExecutionTime, r.Status,
		r.CloseTime, r.HistoryLength, r.HistorySizeBytes, r.ExecutionDuration, r.StateTransitionCount, r.Memo, r.Encoding, r.TaskQueue, attributes,
		r.ParentWorkflowID, r.ParentRunID, r.RootWorkflowID, r.RootRunID, r.Version,
	}})
	if errors.Is(err, errRolledBack) {
		rolledBackUpserts.Inc()
		return delegate(ctx, r)
	}
	return driver.RowsAffected(1), err
}

func (v *visibilityDB) Close() error {
	v.committer.pool.Close()
	return v.delegateDB.Close()
}
