// Package postgres supervises Toolgate's private PostgreSQL.
//
// In the data directory it owns "lock", "postgres.log", "postgres.link", "postgres.pass" and "postgres",
// which contains the socket and the cluster. PostgreSQL listens on no TCP port.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/retry"
)

const (
	superuser    = "toolgate"
	socketPort   = "5432" // used only in the socket's file name
	restartDelay = 500 * time.Millisecond
)

// Server is a running private PostgreSQL.
type Server struct {
	cluster *cluster
	socket  *socketDir
	lock    *os.File
	log     *slog.Logger

	stopSupervising context.CancelFunc
	stopped         chan error
}

// Start locks dataDir, creates the cluster there if there is none, and returns once it accepts
// connections. ctx bounds only the startup: PostgreSQL is then restarted as needed until Stop.
// It calls ClearClientEnvironment.
func Start(ctx context.Context, dataDir string, log *slog.Logger) (*Server, error) {
	s, err := openServer(ctx, dataDir, log)
	if err != nil {
		return nil, err
	}
	warnNearEndOfLife(log, s.cluster.installation.Major, time.Now())
	postmaster, err := s.launchWithPassword(ctx)
	if err != nil {
		return nil, errors.Join(err, s.release())
	}
	ctx, s.stopSupervising = context.WithCancel(context.WithoutCancel(ctx))
	go func() { s.stopped <- s.supervise(ctx, postmaster) }()
	return s, nil
}

// openServer does everything that Start does before it starts the postmaster. The caller must call release.
func openServer(ctx context.Context, dataDir string, log *slog.Logger) (_ *Server, err error) {
	ClearClientEnvironment()
	if dataDir, err = filepath.Abs(dataDir); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dataDir, 0o700); err != nil {
		return nil, fmt.Errorf("create the data directory: %w", err)
	}
	s := &Server{log: log, stopped: make(chan error, 1)}
	if s.lock, err = lockDataDir(ctx, dataDir); err != nil {
		return nil, err
	}
	if s.cluster, err = openCluster(ctx, dataDir); err == nil {
		s.socket, err = prepareSocketDir(s.cluster.home)
	}
	if err != nil {
		return nil, errors.Join(err, s.release())
	}
	return s, nil
}

// Stop shuts PostgreSQL down cleanly and unlocks the data directory. Call it once.
func (s *Server) Stop() error {
	s.stopSupervising()
	return errors.Join(<-s.stopped, s.release())
}

// GetURL returns a database's connection URL, for both pgx and psql. It references the password file and contains
// no secret, so it may appear in a log or a command line. The empty password parameter overrides PGPASSWORD.
func (s *Server) GetURL(database string) string {
	passwordPath := strings.NewReplacer("+", "%20", "%2F", "/").Replace(url.QueryEscape(s.cluster.getPasswordPath()))
	return fmt.Sprintf("postgres:///%s?host=%s&port=%s&user=%s&password=&passfile=%s&sslmode=disable", database, s.socket.path, socketPort, superuser, passwordPath)
}

// EnsureDatabase creates the database unless it exists.
func (s *Server) EnsureDatabase(ctx context.Context, name string) error {
	err := s.WithConnection(ctx, "postgres", func(conn *pgx.Conn) error {
		exists, err := db.QueryValue[bool](ctx, conn, "SELECT EXISTS (SELECT FROM pg_database WHERE datname = $1)", name)
		if err == nil && !exists {
			_, err = conn.Exec(ctx, "CREATE DATABASE "+pgx.Identifier{name}.Sanitize())
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("create database %s: %w", name, err)
	}
	return nil
}

// WithConnection calls fn with a new connection to database, and closes the connection afterward.
func (s *Server) WithConnection(ctx context.Context, database string, fn func(*pgx.Conn) error) error {
	conn, err := pgx.Connect(ctx, s.GetURL(database))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	return fn(conn)
}

// Exec executes sql on a new connection to database.
func (s *Server) Exec(ctx context.Context, database, sql string, args ...any) error {
	return s.WithConnection(ctx, database, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql, args...)
		return err
	})
}

// launch starts the postmaster and waits until it accepts connections, with no timeout on crash recovery.
func (s *Server) launch(ctx context.Context) (*process, error) {
	postmaster, err := s.cluster.startPostmaster(ctx)
	if err != nil {
		return nil, err
	}
	err = pollUntil(ctx, func() (bool, error) {
		select {
		case <-postmaster.exited:
			return false, postmaster.newExitError()
		default:
			_, status := s.cluster.readPostmasterStatus()
			return status == "ready", nil
		}
	})
	if err != nil {
		_ = postmaster.stop()
		return nil, err
	}
	return postmaster, nil
}

// supervise restarts the postmaster whenever it exits, and stops it when ctx is canceled.
func (s *Server) supervise(ctx context.Context, postmaster *process) error {
	for {
		select {
		case <-ctx.Done():
			return postmaster.stop()
		case <-postmaster.exited:
		}
		for err := postmaster.newExitError(); err != nil; postmaster, err = s.launch(ctx) {
			// A service manager may signal all processes at once, in which case ctx is canceled during this delay.
			if !retry.Sleep(ctx, restartDelay) {
				return nil
			}
			s.log.Error("PostgreSQL is down; starting it again", "error", err)
		}
	}
}

func (s *Server) release() error {
	var err error
	if s.socket != nil {
		err = s.socket.remove()
	}
	return errors.Join(err, s.lock.Close())
}

// ClearClientEnvironment removes the PG* variables from this process, so that an embedded database's URL
// is its complete configuration. pgx reads them whenever it parses a URL, inside Temporal too,
// and no URL parameter overrides PGSERVICE.
func ClearClientEnvironment() {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "PG") {
			_ = os.Unsetenv(name) // fails only for a malformed name
		}
	}
}
