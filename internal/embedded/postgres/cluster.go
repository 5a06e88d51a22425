package postgres

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"toolgate/internal/platform/hostconfig"
)

// serverSettings are passed on the command line, so that a new release's values apply to existing clusters.
var serverSettings = []string{
	"cluster_name=toolgate",
	"listen_addresses=",
	"port=" + socketPort,
	"unix_socket_directories=..", // a relative path stays within the socket path limit for any data directory
	"unix_socket_permissions=0700",

	"fsync=on",
	"synchronous_commit=on",
	"full_page_writes=on",

	// Even an error's primary message can contain a value, so errors are sent only to the client.
	"log_min_messages=log",
	"log_error_verbosity=terse",
	"log_min_error_statement=panic",
	"log_statement=none",
	"log_parameter_max_length=0",
	"log_checkpoints=off",

	"max_connections=200",
	"shared_buffers=48MB", // the operating system's page cache serves the rest
	"random_page_cost=1.1",
	"jit=off",
	"max_parallel_workers_per_gather=0",
	"timezone=UTC",
	"log_timezone=UTC",
}

// getPlatformSettings returns the settings that only the system goos needs. On macOS, fsync leaves data in the drive's write cache.
func getPlatformSettings(goos string) []string {
	if goos == "darwin" {
		return []string{"wal_sync_method=fsync_writethrough"}
	}
	return nil
}

// A cluster is built in the directory stagingName, which is renamed to activeName when it is complete.
const (
	activeName  = "data"
	stagingName = "draft"
)

// cluster is a PostgreSQL data directory, with the installation and the account that run it.
type cluster struct {
	home         string // contains the socket and the cluster's directory
	name         string // the cluster's directory within home
	installation Installation
	account      *syscall.Credential

	workDir  string // the programs' working directory; "/" if empty
	extraEnv []string
}

func openCluster(ctx context.Context, dataDir string) (*cluster, error) {
	c := &cluster{home: filepath.Join(dataDir, "postgres"), name: activeName}
	var err error
	if c.account, err = prepareHomeDir(c.home); err != nil {
		return nil, err
	}
	if err := errors.Join(c.removeStagingDir(ctx), c.finishUpgrade()); err != nil {
		return nil, err
	}
	major, err := c.readMajorVersion()
	if err != nil {
		return nil, fmt.Errorf("read the cluster's version: %w", err)
	}
	if c.installation, err = FindInstallation(ctx, major); err != nil {
		return nil, err
	}
	if major == 0 {
		return c, c.create(ctx)
	}
	return c, nil
}

// FindPrograms returns the directory and major version of the installation that Start would use for dataDir. It changes nothing.
func FindPrograms(ctx context.Context, dataDir string) (dir string, major int, err error) {
	c := &cluster{home: filepath.Join(dataDir, "postgres"), name: activeName}
	if major, err = c.readMajorVersion(); err != nil {
		return "", 0, fmt.Errorf("read the cluster's version: %w", err)
	}
	installation, err := FindInstallation(ctx, major)
	return installation.Dir, installation.Major, err
}

// readMajorVersion returns the version in PG_VERSION, or 0 if the cluster has not been created.
func (c *cluster) readMajorVersion() (int, error) {
	text, err := os.ReadFile(filepath.Join(c.home, c.name, "PG_VERSION"))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// create initializes the cluster in the staging directory and renames it, so that a crash cannot leave a partial active cluster.
func (c *cluster) create(ctx context.Context) error {
	staging := *c
	staging.name = stagingName
	if err := staging.initialize(ctx); err != nil {
		return err
	}
	if err := os.RemoveAll(c.getPasswordPath()); err != nil { // a deleted cluster's password file is stale
		return err
	}
	return c.renameDirectory(stagingName, activeName)
}

// removeStagingDir deletes the cluster of an interrupted creation or upgrade, once its processes have exited.
func (c *cluster) removeStagingDir(ctx context.Context) error {
	home, err := c.lockHomeDir(ctx)
	if err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(filepath.Join(c.home, stagingName)), home.Close())
}

// initialize creates an empty cluster, whose superuser has no password yet.
func (c *cluster) initialize(ctx context.Context) error {
	return c.runToCompletion(ctx, nil, "initdb", "--pgdata", filepath.Join(c.getChildHomePath(), c.name),
		"--username", superuser, "--auth=reject", "--data-checksums",
		"--encoding=UTF8", "--locale=C", "--lc-ctype="+unicodeLocale, "--no-instructions")
}

// writeConfigFile atomically replaces a file in the cluster's directory, unless it has that text already.
func (c *cluster) writeConfigFile(name, text string) error {
	path := filepath.Join(c.home, c.name, name)
	if current, _ := os.ReadFile(path); string(current) != text { // an unreadable file is replaced
		if err := hostconfig.WritePrivateFile(path, text); err != nil {
			return err
		}
	}
	return c.chownToAccount(path)
}

// renameDirectory durably renames a directory within home.
func (c *cluster) renameDirectory(oldName, newName string) error {
	return hostconfig.RenameDurably(filepath.Join(c.home, oldName), filepath.Join(c.home, newName))
}

func (c *cluster) startPostmaster(ctx context.Context) (*process, error) {
	if err := c.writeHBARules(); err != nil {
		return nil, fmt.Errorf("write pg_hba.conf: %w", err)
	}
	return c.startExclusive(ctx, nil, "postgres", c.getServerArgs()...)
}

// getServerArgs returns the arguments of the postgres program, with extraSettings after the standard ones.
func (c *cluster) getServerArgs(extraSettings ...string) []string {
	args := []string{"-D", filepath.Join(c.getChildHomePath(), c.name)}
	for _, setting := range slices.Concat(serverSettings, c.getWALSettings(), getPlatformSettings(runtime.GOOS), extraSettings) {
		args = append(args, "-c", setting)
	}
	return args
}

// runToCompletion is startExclusive, followed by a wait for the program's exit.
func (c *cluster) runToCompletion(ctx context.Context, stdin io.Reader, program string, args ...string) error {
	p, err := c.startExclusive(ctx, stdin, program, args...)
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		_ = p.stop()
		return ctx.Err()
	case <-p.exited:
		return p.wait()
	}
}

// startExclusive starts a program once every earlier PostgreSQL process has exited.
func (c *cluster) startExclusive(ctx context.Context, stdin io.Reader, program string, args ...string) (*process, error) {
	home, err := c.lockHomeDir(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = home.Close() }()

	// PostgreSQL would treat these lock files as valid if their PID had been reused or belonged to a zombie.
	for _, stale := range []string{c.getPIDFilePath(), filepath.Join(c.home, ".s.PGSQL."+socketPort+".lock")} {
		if err := os.RemoveAll(stale); err != nil {
			return nil, err
		}
	}
	return c.start(home, stdin, program, args...)
}

// lockHomeDir returns the home directory, open and locked. Every PostgreSQL process inherits the
// lock, so acquiring it proves that all processes of an earlier run have exited.
func (c *cluster) lockHomeDir(ctx context.Context) (*os.File, error) {
	home, err := os.Open(c.home)
	if err != nil {
		return nil, err
	}
	timeoutErr := fmt.Errorf("processes of an earlier PostgreSQL still use %s", c.home)
	ctx, cancel := context.WithTimeoutCause(ctx, stopTimeout, timeoutErr)
	defer cancel()
	err = pollUntil(ctx, func() (bool, error) {
		locked, err := tryLock(home)
		for _, name := range []string{activeName, stagingName} {
			if pid, status := (&cluster{home: c.home, name: name}).readPostmasterStatus(); !locked && status == "ready" {
				_ = syscall.Kill(pid, fastShutdown) // an orphaned postmaster that received no parent-death signal
			}
		}
		return locked, err
	})
	if err != nil {
		_ = home.Close()
		return nil, err
	}
	return home, nil
}

// readPostmasterStatus reads the first and eighth lines of postmaster.pid, as pg_ctl does.
func (c *cluster) readPostmasterStatus() (pid int, status string) {
	text, _ := os.ReadFile(c.getPIDFilePath()) // a missing file gives an empty status
	lines := strings.Split(string(text), "\n")
	pid, err := strconv.Atoi(lines[0])
	if err != nil || pid <= 1 || len(lines) < 8 {
		return 0, ""
	}
	return pid, strings.TrimSpace(lines[7])
}

func (c *cluster) getPIDFilePath() string {
	return filepath.Join(c.home, c.name, "postmaster.pid")
}

const (
	// minWALMegabytes lets checkpoints recycle segments. With less they delete segments instead,
	// and each idle connection can keep a deleted one's 16 MB allocated.
	minWALMegabytes = 128
	// maxWALMegabytes bounds the replay after a power loss.
	maxWALMegabytes = 512
)

// getWALSettings limits the write-ahead log to a sixteenth of the file system. PostgreSQL recycles
// log segments instead of deleting them, so a fixed limit would permanently fill a small volume.
func (c *cluster) getWALSettings() []string {
	megabytes := uint64(maxWALMegabytes)
	var stat syscall.Statfs_t
	if syscall.Statfs(c.home, &stat) == nil && stat.Blocks > 0 {
		megabytes = min(max((stat.Blocks*uint64(stat.Bsize))>>20/16, minWALMegabytes), megabytes)
	}
	return []string{fmt.Sprintf("max_wal_size=%dMB", megabytes), fmt.Sprintf("min_wal_size=%dMB", minWALMegabytes)}
}
