package postgres

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"toolgate/internal/platform/db"
)

// An upgrade is committed when the staging directory is renamed to upgradedName. The old cluster is then renamed to retiredName and deleted.
const (
	upgradedName = "upgraded"
	retiredName  = "retired"
)

// UpgradeCommand is the command line that calls Upgrade, for messages.
const UpgradeCommand = "toolgate admin upgrade-postgres"

// UpgradeHooks run while a cluster accepts connections. An error cancels the upgrade.
type UpgradeHooks struct {
	BeforeCopy func(oldServer *Server) error
	AfterCopy  func(newServer *Server) error
}

// Upgrade moves the cluster in dataDir to the newest installed major version, if that is newer than its own.
// It builds a complete copy and starts it before it replaces the old cluster, so a failure or a crash leaves one of the two intact.
func Upgrade(ctx context.Context, dataDir string, hooks UpgradeHooks, log *slog.Logger) (oldMajor, newMajor int, err error) {
	s, err := openServer(ctx, dataDir, log)
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, s.release()) }()
	staging := *s.cluster
	staging.name = stagingName
	if staging.installation, err = FindInstallation(ctx, 0); err != nil {
		return 0, 0, err
	}
	oldMajor, newMajor = s.cluster.installation.Major, staging.installation.Major
	if newMajor <= oldMajor {
		return oldMajor, oldMajor, nil
	}
	if err := s.buildUpgradedCopy(ctx, &staging, hooks); err != nil {
		// pg_upgrade starts its own servers, and leaves them running if it is interrupted. lockHomeDir stops them.
		if home, stopErr := staging.lockHomeDir(context.WithoutCancel(ctx)); stopErr == nil {
			_ = home.Close()
		}
		return 0, 0, fmt.Errorf("the upgrade to PostgreSQL %d failed, and the data directory still uses %d: %w", newMajor, oldMajor, err)
	}
	if err := s.cluster.renameDirectory(stagingName, upgradedName); err != nil {
		return 0, 0, err
	}
	return oldMajor, newMajor, s.cluster.finishUpgrade()
}

func (s *Server) buildUpgradedCopy(ctx context.Context, staging *cluster, hooks UpgradeHooks) error {
	// pg_upgrade needs the old cluster shut down cleanly, and both clusters with the same checksum setting.
	var checksums string
	if err := s.runTemporarily(ctx, func(conn *pgx.Conn) error {
		return errors.Join(conn.QueryRow(ctx, "SHOW data_checksums").Scan(&checksums), hooks.BeforeCopy(s))
	}); err != nil {
		return err
	}
	if err := staging.initialize(ctx); err != nil {
		return err
	}
	setChecksums := func(flag string) error {
		if checksums == "on" {
			return nil
		}
		return staging.runToCompletion(ctx, nil, "pg_checksums", flag, "--pgdata", filepath.Join(staging.getChildHomePath(), staging.name))
	}
	if err := setChecksums("--disable"); err != nil {
		return err
	}
	if err := s.runPGUpgrade(ctx, *staging); err != nil {
		return err
	}
	if err := setChecksums("--enable"); err != nil {
		return err
	}
	alteredSettings, err := os.ReadFile(filepath.Join(s.cluster.home, activeName, "postgresql.auto.conf"))
	if err == nil {
		err = staging.writeConfigFile("postgresql.auto.conf", string(alteredSettings))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}

	upgraded := &Server{cluster: staging, socket: s.socket, log: s.log}
	return upgraded.runTemporarily(ctx, func(conn *pgx.Conn) error {
		return errors.Join(upgraded.analyzeDatabases(ctx, conn), hooks.AfterCopy(upgraded))
	})
}

// runTemporarily starts the postmaster, calls fn with a connection, and shuts the postmaster down.
func (s *Server) runTemporarily(ctx context.Context, fn func(*pgx.Conn) error) error {
	postmaster, err := s.launchWithPassword(ctx)
	if err != nil {
		return err
	}
	return errors.Join(s.WithConnection(ctx, "postgres", fn), postmaster.stop())
}

// runPGUpgrade copies the stopped cluster into the empty staging cluster. Both require the password throughout.
func (s *Server) runPGUpgrade(ctx context.Context, staging cluster) error {
	config, err := pgconn.ParseConfig(s.GetURL("postgres"))
	if err != nil {
		return err
	}
	if err := errors.Join(staging.setPassword(ctx, config.Password), staging.writeHBARules()); err != nil {
		return err
	}
	// pg_upgrade needs a writable working directory, a short socket path, and paths without shell metacharacters.
	workDir, err := os.MkdirTemp("/tmp", "toolgate-upgrade-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(workDir) }()
	homeLink := filepath.Join(workDir, "home")
	if err := errors.Join(os.Symlink(staging.getChildHomePath(), homeLink), staging.chownToAccount(workDir)); err != nil {
		return err
	}
	staging.workDir, staging.extraEnv = workDir, []string{"PGPASSWORD=" + config.Password}
	return staging.runToCompletion(ctx, nil, "pg_upgrade", "--username", superuser, "--socketdir", workDir,
		"--old-bindir", filepath.Dir(s.cluster.installation.GetProgramPath("pg_controldata")), "--old-datadir", filepath.Join(homeLink, activeName),
		"--new-bindir", filepath.Dir(staging.installation.GetProgramPath("pg_controldata")), "--new-datadir", filepath.Join(homeLink, stagingName))
}

// analyzeDatabases collects planner statistics, which pg_upgrade transfers only in part, and only from version 18.
func (s *Server) analyzeDatabases(ctx context.Context, conn *pgx.Conn) error {
	names, err := db.QueryValues[string](ctx, conn, "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate")
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := s.Exec(ctx, name, "ANALYZE"); err != nil {
			return fmt.Errorf("analyze database %s: %w", name, err)
		}
	}
	return nil
}

// finishUpgrade makes a committed upgrade the active cluster. It runs at each start, and resumes after a crash at any step.
func (c *cluster) finishUpgrade() error {
	if _, err := os.Stat(filepath.Join(c.home, upgradedName)); err == nil {
		if err := c.renameDirectory(activeName, retiredName); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err := c.renameDirectory(upgradedName, activeName); err != nil {
			return err
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(filepath.Join(c.home, retiredName))
}

// getEndOfLife returns the month of a major version's last fixes: each is supported until the fifth November after its release.
func getEndOfLife(major int) time.Time {
	const yearOffset = 2012 // version 15 reaches its end of life in 2027
	return time.Date(major+yearOffset, time.November, 1, 0, 0, 0, 0, time.UTC)
}

// warnNearEndOfLife warns from six months before major's end of life.
func warnNearEndOfLife(log *slog.Logger, major int, now time.Time) {
	if endOfLife := getEndOfLife(major); now.After(endOfLife.AddDate(0, -6, 0)) {
		log.Warn("the embedded PostgreSQL is near or past its end of life: install a newer version, stop Toolgate, and run '"+UpgradeCommand+"'",
			"version", major, "end_of_life", endOfLife.Format("2006-01"))
	}
}
