package db

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/platform/jsonapi"
)

const (
	defaultPoolSize = 12
	connectTimeout  = 3 * time.Second
	readOnlyState   = "25006" // read_only_sql_transaction

	// cancellationDelay is how long a statement may continue after its context is canceled. Interrupting a statement closes its connection,
	// and a new one costs far more than a typical statement, so clients that time out would otherwise slow down all later requests.
	cancellationDelay = 500 * time.Millisecond
)

var (
	// ErrInvalidURL replaces pgx's parse error, which quotes the URL and cannot always mask the password in a malformed one.
	ErrInvalidURL = errors.New("--database-url is not a valid PostgreSQL connection URL, or names a file that cannot be read")
	// ErrReadOnly means that the server rejects writes.
	ErrReadOnly = errors.New("the database is read-only: it is a standby, or default_transaction_read_only is on")
	// ErrFsyncOff means that the server acknowledges commits that are not durable.
	ErrFsyncOff = errors.New("the database has fsync=off, so a crash of its host can lose a claim and a call can be sent twice: " +
		"set fsync=on, or pass --allow-fsync-off")

	errConnectionSetup = errors.New("set up a database connection")
)

// Options are the requirements that each connection of a pool must meet.
type Options struct {
	// AllowReadOnly accepts a standby. Otherwise a connection goes to the first host that accepts writes.
	AllowReadOnly bool
	// RequireFsync rejects a server that has fsync=off.
	RequireFsync bool
	// WaitForReplicas raises synchronous_commit from local to on. It is always raised from off.
	WaitForReplicas bool
	// AfterConnect, if set, runs on each new connection before its first use. An error discards the connection.
	AfterConnect func(context.Context, *pgx.Conn) error
	// OnError, if set, observes each error that the server sends on any connection. It must not block.
	OnError func(error)
}

// Open is OpenWithOptions with the zero Options.
func Open(ctx context.Context, url string) (*pgxpool.Pool, error) {
	return OpenWithOptions(ctx, url, Options{})
}

// OpenWithOptions connects to the database at url, which may set pool_max_conns.
func OpenWithOptions(ctx context.Context, url string, options Options) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, ErrInvalidURL
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = defaultPoolSize
	}
	if config.ConnConfig.ConnectTimeout == 0 {
		config.ConnConfig.ConnectTimeout = connectTimeout
	}
	if !options.AllowReadOnly {
		config.ConnConfig.ValidateConnect = options.prepareWriteSession
	}
	config.ConnConfig.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn(), DeadlineDelay: cancellationDelay}
	}
	shouldKeepOpen := config.ConnConfig.OnPgError
	config.ConnConfig.OnPgError = func(conn *pgconn.PgConn, err *pgconn.PgError) bool {
		if options.OnError != nil {
			options.OnError(err)
		}
		// A connection on which a write was rejected is closed, so that its replacement connects to the primary.
		return (options.AllowReadOnly || err.Code != readOnlyState) && shouldKeepOpen(conn, err)
	}
	config.AfterConnect = options.setUpConnection
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	if err := pool.Ping(ctx); err != nil {
		pool.Close()
		return nil, fmt.Errorf("connect to the database: %w", err)
	}
	return pool, nil
}

// prepareWriteSession makes the session's commits durable, and implies target_session_attrs=read-write.
// synchronous_commit is set even if it is adequate, so that a configuration reload cannot lower it.
func (o Options) prepareWriteSession(ctx context.Context, conn *pgconn.PgConn) error {
	inadequateValues := `'off'`
	if o.WaitForReplicas {
		inadequateValues += `, 'local'`
	}
	if _, err := conn.Exec(ctx, `
		SELECT set_config('synchronous_commit', CASE WHEN value IN (`+inadequateValues+`) THEN 'on' ELSE value END, false)
		FROM current_setting('synchronous_commit') AS value`).ReadAll(); err != nil {
		return err
	}
	return o.checkWriteSettings(ctx, conn)
}

func (o Options) checkWriteSettings(ctx context.Context, conn *pgconn.PgConn) error {
	row, err := queryTextRow(ctx, conn, `SELECT current_setting('transaction_read_only'), current_setting('fsync')`)
	if err != nil {
		return err
	}
	switch readOnly, fsync := row[0], row[1]; {
	case readOnly == "on":
		return ErrReadOnly
	case fsync == "off" && o.RequireFsync:
		return ErrFsyncOff
	}
	return nil
}

// CheckWritable returns an error unless a write on pool would succeed and meet the options. It writes nothing.
// A configuration reload can change both settings under open connections; the pool is then reset, so that no write uses them.
func (o Options) CheckWritable(ctx context.Context, pool *pgxpool.Pool) error {
	return pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		err := o.checkWriteSettings(ctx, conn.Conn().PgConn())
		if errors.Is(err, ErrReadOnly) || errors.Is(err, ErrFsyncOff) {
			pool.Reset()
		}
		return err
	})
}

func (o Options) setUpConnection(ctx context.Context, conn *pgx.Conn) error {
	// Columns of type json use the same codec as API requests and responses.
	conn.TypeMap().RegisterType(&pgtype.Type{Name: "json", OID: pgtype.JSONOID, Codec: &pgtype.JSONCodec{
		Marshal:   func(v any) ([]byte, error) { return jsonapi.Marshal(v) },
		Unmarshal: func(data []byte, v any) error { return json.Unmarshal(data, v) },
	}})
	if o.AfterConnect == nil {
		return nil
	}
	if err := o.AfterConnect(ctx, conn); err != nil {
		// The cause is not wrapped, so that callers cannot mistake it for the result of their own statement.
		return fmt.Errorf("%w: %s", errConnectionSetup, err.Error())
	}
	return nil
}

// queryTextRow returns the only row of the last statement in sql. It prepares no statement.
func queryTextRow(ctx context.Context, conn *pgconn.PgConn, sql string) ([]string, error) {
	results, err := conn.Exec(ctx, sql).ReadAll()
	if err != nil {
		return nil, err
	}
	var row []string
	for _, value := range results[len(results)-1].Rows[0] {
		row = append(row, string(value))
	}
	return row, nil
}

// ErrTransactionPooling means that a proxy shares server sessions between client connections.
var ErrTransactionPooling = errors.New("--database-url points to a connection pooler in transaction mode, which breaks LISTEN, the migration lock, " +
	"session settings and failover detection: connect to PostgreSQL directly, or use pool_mode=session")

// CheckDedicatedSessions returns ErrTransactionPooling unless each of pool's connections has a server session of its own.
//
// While a second connection holds a transaction open, a transaction pooler has either given it
// the first connection's session, or may give the first connection another one.
func CheckDedicatedSessions(ctx context.Context, pool *pgxpool.Pool) error {
	var conns [2]*pgconn.PgConn
	for i := range conns {
		conn, err := pgconn.ConnectConfig(ctx, &pool.Config().ConnConfig.Config)
		if err != nil {
			return fmt.Errorf("connect to the database: %w", err)
		}
		defer func() { _ = conn.Close(ctx) }()
		conns[i] = conn
	}
	const selectSessionID = `SELECT pg_backend_pid()`
	first, err := queryTextRow(ctx, conns[0], selectSessionID)
	if err != nil {
		return err
	}
	second, err := queryTextRow(ctx, conns[1], `BEGIN; `+selectSessionID)
	if err != nil {
		return err
	}
	if second[0] == first[0] {
		return ErrTransactionPooling
	}
	firstAgain, err := queryTextRow(ctx, conns[0], selectSessionID)
	if err == nil && firstAgain[0] != first[0] {
		return ErrTransactionPooling
	}
	return err
}
