package postgres

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/hostconfig"
)

// hbaRules require a password on the socket. File permissions and peer authentication cannot
// distinguish Toolgate from a sandboxed child process, which runs as the same user.
const hbaRules = `# Toolgate rewrites this file at each start.
local all         all scram-sha-256
local replication all scram-sha-256
`

const invalidPasswordState = "28P01"

// getPasswordPath returns the path of the superuser's password file, which has libpq's .pgpass format.
func (c *cluster) getPasswordPath() string { return c.home + ".pass" }

// writeHBARules replaces pg_hba.conf. It runs before each postmaster starts, so none uses other rules.
func (c *cluster) writeHBARules() error { return c.writeConfigFile("pg_hba.conf", hbaRules) }

// setPassword uses single-user mode, which opens no socket and needs no credential, so PostgreSQL must be stopped.
func (c *cluster) setPassword(ctx context.Context, password string) error {
	statement := fmt.Sprintf("ALTER ROLE %s PASSWORD '%s'\n", superuser, strings.ReplaceAll(password, "'", "''"))
	args := append([]string{"--single"}, c.getServerArgs("exit_on_error=on", "password_encryption=scram-sha-256", "log_min_duration_statement=-1")...)
	if err := c.runToCompletion(ctx, strings.NewReader(statement), "postgres", append(args, "postgres")...); err != nil {
		return fmt.Errorf("set the database password: %w", err)
	}
	return nil
}

// resetPassword gives the superuser a new random password, and stores it in the password file.
func (c *cluster) resetPassword(ctx context.Context) error {
	password := rand.Text()
	if err := c.setPassword(ctx, password); err != nil {
		return err
	}
	return hostconfig.WritePrivateFile(c.getPasswordPath(), fmt.Sprintf("*:*:*:%s:%s\n", superuser, password))
}

// launchWithPassword starts the postmaster, and resets the password if the file is missing or the
// cluster rejects it. That also repairs a reset that a crash interrupted.
func (s *Server) launchWithPassword(ctx context.Context) (*process, error) {
	if _, err := os.Stat(s.cluster.getPasswordPath()); !errors.Is(err, fs.ErrNotExist) {
		postmaster, err := s.launch(ctx)
		if err != nil {
			return nil, err
		}
		conn, err := pgconn.Connect(ctx, s.GetURL("postgres"))
		if err == nil {
			_ = conn.Close(ctx)
			return postmaster, nil
		}
		stopErr := postmaster.stop()
		if db.GetSQLState(err) != invalidPasswordState || stopErr != nil {
			return nil, errors.Join(err, stopErr)
		}
		s.log.Warn("PostgreSQL rejected the stored password; resetting it", "file", s.cluster.getPasswordPath())
	}
	if err := s.cluster.resetPassword(ctx); err != nil {
		return nil, err
	}
	return s.launch(ctx)
}
