package server

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/pflag"

	"toolgate/internal/platform/vault"
)

// Files in the data directory. Commands on the same host use AdminKeyFile and AddressFile to reach a running instance.
const (
	AdminKeyFile  = "admin.key"
	AddressFile   = "address"
	MasterKeyFile = "master.key"
)

// MasterKeyVariable takes precedence over MasterKeyFile. It has no flag, because other users can read a command line.
const MasterKeyVariable = "TOOLGATE_MASTER_KEY"

// RegisterDataDir binds dir to the --data flag.
func RegisterDataDir(flags *pflag.FlagSet, dir *string) {
	flags.StringVar(dir, "data", GetDefaultDataDir(), "`directory` for keys and the embedded database")
}

// GetDefaultDataDir returns the default of --data for the current user.
func GetDefaultDataDir() string {
	home, err := os.UserHomeDir()
	if os.Geteuid() == 0 || err != nil {
		return "/var/lib/toolgate"
	}
	return filepath.Join(cmp.Or(os.Getenv("XDG_DATA_HOME"), filepath.Join(home, ".local", "share")), "toolgate")
}

// ParseKeyVariable parses the master key in the environment variable name.
func ParseKeyVariable(name string) (vault.MasterKey, error) {
	key, err := vault.ParseMasterKey(os.Getenv(name))
	if err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return key, err
}

// openKeys unwraps the working keys with the master key from MasterKeyVariable, or else from MasterKeyFile in dataDir.
func openKeys(ctx context.Context, pool *pgxpool.Pool, dataDir string) (*vault.Keys, error) {
	var master vault.MasterKey
	var err error
	if os.Getenv(MasterKeyVariable) == "" {
		master, err = vault.LoadMasterKey(ctx, pool, filepath.Join(dataDir, MasterKeyFile))
	} else {
		master, err = ParseKeyVariable(MasterKeyVariable)
	}
	if err != nil {
		return nil, err
	}
	return vault.Open(ctx, pool, master)
}
