package embedded

import (
	"context"
	"fmt"
	"net/url"
	"strings"

	"github.com/jackc/pgx/v5"
	"go.temporal.io/server/common/config"
	"go.temporal.io/server/common/headers"
	"go.temporal.io/server/common/log"
	"go.temporal.io/server/common/persistence/sql/sqlplugin/postgresql"
	"go.temporal.io/server/tools/common/schema"
	sqltool "go.temporal.io/server/tools/sql"
	"golang.org/x/sync/errgroup"

	"toolgate/internal/embedded/postgres"
	"toolgate/internal/embedded/serverversion"
)

// store is one of Temporal's two databases.
type store struct {
	database   string
	schemaName string // the path among the schemas that Temporal embeds
	startupSQL string // SQL to run at each start
}

var (
	mainStore       = store{database: "temporal", schemaName: "postgresql/v12/temporal"}
	visibilityStore = store{database: "temporal_visibility", schemaName: "postgresql/v12/visibility", startupSQL: dropUnusedIndexes}
)

// dropUnusedIndexes retains only the indexes for the console's list, its status filter and its search by ID.
// Updating the other indexes, about seventy, costs more per workflow than all its other writes together.
const dropUnusedIndexes = `
DO $$
DECLARE unused regclass;
BEGIN
	FOR unused IN
		SELECT indexrelid FROM pg_index
		WHERE indrelid = 'executions_visibility'::regclass AND NOT indisunique
			AND indexrelid::regclass::text NOT IN ('default_idx', 'by_status', 'by_workflow_id')
	LOOP
		EXECUTE format('DROP INDEX %s', unused);
	END LOOP;
END $$`

// prepareStores creates Temporal's databases, or upgrades them to the schema of the linked server.
func prepareStores(ctx context.Context, db *postgres.Server, logger log.Logger) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, s := range []store{mainStore, visibilityStore} {
		group.Go(func() error {
			if err := s.prepare(ctx, db, logger); err != nil {
				return fmt.Errorf("prepare database %s: %w", s.database, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (s store) prepare(ctx context.Context, db *postgres.Server, logger log.Logger) error {
	if err := db.EnsureDatabase(ctx, s.database); err != nil {
		return err
	}
	sqlConfig, err := s.buildSQLConfig(db)
	if err != nil {
		return err
	}
	tool, err := sqltool.NewConnection(sqlConfig, logger)
	if err != nil {
		return err
	}
	defer tool.Close()
	conn, err := pgx.Connect(ctx, db.GetURL(s.database))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()

	if _, err := tool.ReadSchemaVersion(); err != nil {
		if err := schema.NewSetupSchemaTask(tool, &schema.SetupConfig{InitialVersion: "0.0"}, logger).Run(); err != nil {
			return err
		}
	}
	migrator := &atomicMigrator{DB: tool, ctx: ctx, conn: conn}
	if err := schema.NewUpdateSchemaTask(migrator, &schema.UpdateConfig{SchemaName: s.schemaName}, logger).Run(); err != nil {
		return err
	}
	// Temporal looks rows up by key, so coarse statistics suffice. ANALYZE at the default target used a fifteenth of a loaded server's CPU.
	_, err = conn.Exec(ctx, `ALTER DATABASE `+s.database+` SET default_statistics_target = 10;`+s.startupSQL)
	return err
}

func (s store) buildSQLConfig(db *postgres.Server) (*config.SQL, error) {
	address, err := url.Parse(db.GetURL(s.database))
	if err != nil {
		return nil, err
	}
	attributes := map[string]string{}
	for name, values := range address.Query() {
		attributes[name] = values[0]
	}
	return &config.SQL{
		PluginName:        postgresql.PluginNamePGX, // pgx prepares each statement once
		DatabaseName:      s.database,
		User:              attributes["user"],
		ConnectProtocol:   "tcp",
		ConnectAddr:       "localhost", // required, but the host attribute overrides it with the socket
		ConnectAttributes: attributes,
		MaxConns:          poolSize,
		MaxIdleConns:      poolSize,
	}, nil
}

// atomicMigrator commits each schema version's statements in one transaction with its version number.
// Temporal's tool commits them individually, and cannot resume every interrupted migration.
type atomicMigrator struct {
	schema.DB
	ctx     context.Context
	conn    *pgx.Conn
	pending []string
}

// statementRewriter removes CONCURRENTLY, which is not allowed in a transaction and not needed without other connections.
// It adds IF EXISTS to DROP INDEX, because dropUnusedIndexes may have dropped the index already.
var statementRewriter = strings.NewReplacer(
	"DROP INDEX IF EXISTS ", "DROP INDEX IF EXISTS ",
	"DROP INDEX CONCURRENTLY IF EXISTS ", "DROP INDEX IF EXISTS ",
	"DROP INDEX CONCURRENTLY ", "DROP INDEX IF EXISTS ",
	"DROP INDEX ", "DROP INDEX IF EXISTS ",
	"INDEX CONCURRENTLY ", "INDEX ",
)

func (a *atomicMigrator) Exec(statement string, _ ...any) error {
	a.pending = append(a.pending, statementRewriter.Replace(statement))
	return nil
}

func (a *atomicMigrator) UpdateSchemaVersion(version, minCompatible string) error {
	statements := a.pending
	a.pending = nil
	return pgx.BeginFunc(a.ctx, a.conn, func(tx pgx.Tx) error {
		for _, statement := range statements {
			if _, err := tx.Exec(a.ctx, statement); err != nil {
				return fmt.Errorf("version %s: %w", version, err)
			}
		}
		_, err := tx.Exec(a.ctx, "UPDATE schema_version SET curr_version = $1, min_compatible_version = $2", version, minCompatible)
		return err
	})
}

// checkServerVersion rejects data that the linked Temporal server cannot upgrade. It must precede any change to Temporal's schema.
func checkServerVersion(ctx context.Context, db *postgres.Server) error {
	if err := db.EnsureDatabase(ctx, mainStore.database); err != nil {
		return err
	}
	var previous string
	err := db.WithConnection(ctx, mainStore.database, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, `
			CREATE TABLE IF NOT EXISTS toolgate_server_version (version) AS
			SELECT CASE WHEN to_regclass('schema_version') IS NULL THEN $1 ELSE $2 END`,
			pgx.QueryExecModeSimpleProtocol, headers.ServerVersion, serverversion.FirstReleaseVersion)
		if err != nil {
			return err
		}
		return conn.QueryRow(ctx, `SELECT version FROM toolgate_server_version`).Scan(&previous)
	})
	if err != nil {
		return fmt.Errorf("read the Temporal version of the data directory: %w", err)
	}
	return serverversion.CheckUpgrade(previous, headers.ServerVersion)
}

// recordServerVersion must run after the server has loaded its shard, so that the previous release can still start after a failed upgrade.
func recordServerVersion(ctx context.Context, db *postgres.Server) error {
	return db.Exec(ctx, mainStore.database, `UPDATE toolgate_server_version SET version = $1 WHERE version <> $1`, headers.ServerVersion)
}
