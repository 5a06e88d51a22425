package db_test

import (
	"context"
	"net"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

// startPooler runs every client's simple queries on one server session, like a transaction pooler with a pool of one.
func startPooler(t *testing.T, databaseURL string) (poolerURL string) {
	session, err := pgconn.Connect(t.Context(), databaseURL)
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })

	var sessionLock sync.Mutex
	forwardQuery := func(client *pgproto3.Backend, query *pgproto3.Query) error {
		sessionLock.Lock()
		defer sessionLock.Unlock()
		session.Frontend().Send(query)
		if err := session.Frontend().Flush(); err != nil {
			return err
		}
		for {
			message, err := session.Frontend().Receive()
			if err != nil {
				return err
			}
			client.Send(message)
			if _, isLast := message.(*pgproto3.ReadyForQuery); isLast {
				return client.Flush()
			}
		}
	}
	serveClient := func(conn net.Conn) {
		defer func() { _ = conn.Close() }()
		client := pgproto3.NewBackend(conn, conn)
		if _, err := client.ReceiveStartupMessage(); err != nil {
			return
		}
		client.Send(&pgproto3.AuthenticationOk{})
		client.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
		for err := client.Flush(); err == nil; {
			message, _ := client.Receive()
			query, isQuery := message.(*pgproto3.Query)
			if !isQuery {
				return
			}
			err = forwardQuery(client, query)
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serveClient(conn)
		}
	}()
	return "postgres://toolgate@" + listener.Addr().String() + "/test?sslmode=disable"
}

func TestCheckDedicatedSessions(t *testing.T) {
	directURL := testdb.CreateDatabase(t)
	for url, expectedErr := range map[string]error{directURL: nil, startPooler(t, directURL): db.ErrTransactionPooling} {
		pool, err := db.Open(t.Context(), url)
		require.NoError(t, err)
		require.Equal(t, expectedErr, db.CheckDedicatedSessions(t.Context(), pool))
		pool.Close()
	}
}

func TestCancellationInterruptsOnlyLongStatement(t *testing.T) {
	pool := testdb.NewPool(t)
	runCanceled := func(sql string) (isClosed bool) {
		conn, err := pool.Acquire(t.Context())
		require.NoError(t, err)
		defer conn.Release()
		ctx, cancel := context.WithCancel(t.Context())
		results := conn.Conn().PgConn().Exec(ctx, sql)
		cancel()
		_ = results.Close()
		return conn.Conn().IsClosed()
	}
	require.True(t, runCanceled(`SELECT pg_sleep(600)`))
	for attempt := 1; runCanceled(`SELECT pg_sleep(0.05)`); attempt++ { // a loaded machine can make one statement long
		require.Less(t, attempt, 10, "a short statement closes its connection")
	}
}
