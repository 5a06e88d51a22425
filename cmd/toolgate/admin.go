package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/signin"
	"toolgate/internal/embedded/postgres"
	"toolgate/internal/operations/rollback"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/temporalconn"
	"toolgate/internal/server"
)

func newAdminCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "admin", Short: "Administer an instance from its host"}
	cmd.AddCommand(newLoginLinkCommand(), newMarkRestoredCommand(), newUpgradePostgresCommand())
	return cmd
}

func newLoginLinkCommand() *cobra.Command {
	var dataDir, databaseURL, publicURL, user string
	cmd := &cobra.Command{
		Use:   "login-link",
		Short: "Print a one-time link that signs a browser in",
		Long: "Prints a link that signs a browser in, once and within an hour, as the instance admin or as --user.\n" +
			"It needs no key and no password: it writes to the running instance's database.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if databaseURL == "" {
				endpoints, err := temporalconn.ReadEndpoints(dataDir)
				if err != nil {
					return fmt.Errorf("no instance is running in %s; start it, or give --data or --database-url: %w", dataDir, err)
				}
				postgres.ClearClientEnvironment()
				databaseURL = endpoints.DatabaseURL
			}
			pool, err := db.Open(cmd.Context(), databaseURL)
			if err != nil {
				return err
			}
			defer pool.Close()
			address, _ := os.ReadFile(filepath.Join(dataDir, server.AddressFile)) // the file does not exist on a host without a gateway
			base := cmp.Or(strings.TrimRight(publicURL, "/"), strings.TrimSpace(string(address)), "http://"+defaultListenAddress)
			link, err := signin.CreateRecoveryLink(cmd.Context(), &identity.Authenticator{Pool: pool, PublicURL: base}, user)
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), link)
			}
			return err
		},
	}
	server.RegisterDataDir(cmd.Flags(), &dataDir)
	temporalconn.RegisterDatabaseURL(cmd.Flags(), &databaseURL)
	cmd.Flags().StringVar(&publicURL, "public-url", "", "`URL` at which users reach the instance (default: its address on this host)")
	cmd.Flags().StringVar(&user, "user", "", "`email` address or ID of the user to sign in")
	return cmd
}

func newUpgradePostgresCommand() *cobra.Command {
	var dataDir string
	cmd := &cobra.Command{
		Use:   "upgrade-postgres",
		Short: "Move the embedded database to the newest installed PostgreSQL major version",
		Long: "Stop Toolgate first. Both versions must be installed, and the disk needs space for a second copy of DATA/postgres.\n" +
			"The old cluster is deleted only after the new one has started, so an interrupted upgrade can be run again.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := os.Stat(filepath.Join(dataDir, "postgres")); err != nil {
				return fmt.Errorf("found no embedded database; give its --data: %w", err)
			}
			oldMajor, newMajor, err := postgres.Upgrade(cmd.Context(), dataDir, newIdentityTransferHooks(cmd.Context()), slog.Default())
			switch {
			case err != nil:
				return err
			case oldMajor == newMajor:
				cmd.Printf("%s uses PostgreSQL %d, and no newer version is installed.\n", dataDir, oldMajor)
			default:
				cmd.Printf("Upgraded %s from PostgreSQL %d to %d.\n", dataDir, oldMajor, newMajor)
			}
			return nil
		},
	}
	server.RegisterDataDir(cmd.Flags(), &dataDir)
	return cmd
}

// newIdentityTransferHooks returns hooks that prevent the new cluster's system identifier from being detected as a rollback,
// unless the old cluster had an unhandled rollback.
func newIdentityTransferHooks(ctx context.Context) postgres.UpgradeHooks {
	withLedger := func(fn func(*pgxpool.Pool) error) func(*postgres.Server) error {
		return func(database *postgres.Server) error { return withEmbeddedLedger(ctx, database, db.Options{}, fn) }
	}
	var isRollbackPending bool
	return postgres.UpgradeHooks{
		BeforeCopy: withLedger(func(pool *pgxpool.Pool) (err error) {
			isRollbackPending, err = rollback.IsPending(ctx, pool)
			return err
		}),
		AfterCopy: withLedger(func(pool *pgxpool.Pool) error {
			if isRollbackPending {
				return nil
			}
			return rollback.ClearIdentity(ctx, pool)
		}),
	}
}
