package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/operations/backup"
	"toolgate/internal/operations/rollback"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/hostconfig"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
	"toolgate/internal/server"
	"toolgate/migrations"
)

func newBackupCommand() *cobra.Command {
	ledger := ledgerFlags{poolOptions: db.Options{AllowReadOnly: true}}
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Copy the ledger to a new file, sealed with the master key",
		Long: "Copies a consistent snapshot of the ledger, whether or not Toolgate is running. FILE must not exist; - is standard output.\n" +
			"The master key is not in the file, and nothing in the file can be read without it: keep a copy of the key elsewhere.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return ledger.withInstance(cmd.Context(), func(pool *pgxpool.Pool, master vault.MasterKey) error {
				var summary backup.Summary
				err := writeNewFile(args[0], cmd.OutOrStdout(), func(out io.Writer) (err error) {
					summary, err = backup.Write(cmd.Context(), pool, master, out)
					return err
				})
				if err == nil {
					cmd.PrintErrf("Backed up %s.\nRestoring it needs master key %s, which is not in the file: keep a copy of that key elsewhere.\n", describeBackup(summary), master.GetID())
					printSkippedTables(cmd, summary)
				}
				return err
			})
		},
	}
	ledger.registerFlags(cmd.Flags())
	return cmd
}

func describeBackup(s backup.Summary) string {
	return fmt.Sprintf("%d rows of %d tables, as of %s", s.RowCount, s.TableCount, s.TakenAt.UTC().Format(time.RFC3339))
}

func printSkippedTables(cmd *cobra.Command, s backup.Summary) {
	if len(s.Skipped) > 0 {
		cmd.PrintErrf("Skipped, because Toolgate did not create them: %s\n", redact.EscapeInvisible(strings.Join(s.Skipped, ", "), ""))
	}
}

func writeNewFile(path string, stdout io.Writer, write func(io.Writer) error) error {
	if path == "-" {
		return write(stdout)
	}
	if _, err := os.Lstat(path); err == nil {
		return fmt.Errorf("%s already exists; a backup never overwrites a file", path)
	}
	return hostconfig.StreamPrivateFile(path, write)
}

func newRestoreCommand() *cobra.Command {
	var ledger ledgerFlags
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Load a backup into a new data directory or an empty database",
		Long: "Loads a backup; - is standard input. It needs the master key that sealed it, in TOOLGATE_MASTER_KEY or DATA/master.key.\n" +
			"Stop the instance that was backed up first. Calls that were running end as outcome_unknown, and none is sent again.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			master, err := ledger.readMasterKey()
			if err != nil {
				return err
			}
			in := io.NopCloser(cmd.InOrStdin())
			if args[0] != "-" {
				if in, err = os.Open(args[0]); err != nil {
					return err
				}
			}
			defer func() { _ = in.Close() }()
			source, err := backup.Open(in, master)
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			return ledger.withDatabase(cmd.Context(), func(pool *pgxpool.Pool) error {
				restored, err := source.Restore(cmd.Context(), pool)
				if err != nil {
					return err
				}
				cmd.Printf("Restored %s.\n", describeBackup(restored.Summary))
				printSkippedTables(cmd, restored.Summary)
				printRestoredCalls(cmd, restored.Result)
				return ensureAdminKey(cmd.Context(), pool, filepath.Join(ledger.dataDir, server.AdminKeyFile), cmd.OutOrStderr())
			})
		},
	}
	ledger.registerFlags(cmd.Flags())
	return cmd
}

// ensureAdminKey writes a new API key for the first instance admin to path, unless that file exists.
// The original key file may have been lost with the original host.
func ensureAdminKey(ctx context.Context, pool *pgxpool.Pool, path string, out io.Writer) error {
	if _, err := os.Stat(path); err == nil {
		_, err = fmt.Fprintf(out, "%s is unchanged, and works only if it is from the instance that was backed up.\n", path)
		return err
	} else if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	admins, err := db.QueryValues[ids.UUID](ctx, pool, `SELECT id FROM users WHERE instance_admin ORDER BY id LIMIT 1`)
	if len(admins) == 0 {
		return err
	}
	key, err := identity.MintToken(ctx, pool, access.Actor{Kind: access.BoardKey, UserID: admins[0]}, "admin.key, made by a restore", nil)
	if err == nil {
		err = hostconfig.WritePrivateFile(path, key.Token+"\n")
	}
	if err != nil {
		return fmt.Errorf("the restore is complete, but no new admin key was written: %w", err)
	}
	_, err = fmt.Fprintf(out, "A new API key for the first admin is in %s\n", path)
	return err
}

func newMarkRestoredCommand() *cobra.Command {
	var ledger ledgerFlags
	var synchronousReplicas bool
	cmd := &cobra.Command{
		Use:   "mark-restored",
		Short: "Make a database that was restored from a disk snapshot or a file copy safe to start",
		Long: "Run this before the first serve or worker on the restored data. Calls that were running end as outcome_unknown, and none is sent again.\n" +
			"Calls that await approval are marked as possibly run.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := ledger.requireExistingDatabase(); err != nil {
				return err
			}
			return ledger.withDatabase(cmd.Context(), func(pool *pgxpool.Pool) error {
				if _, err := pool.Exec(cmd.Context(), `SELECT FROM invocations LIMIT 0`); db.IsUndefinedTable(err) {
					return errors.New("the database contains no Toolgate ledger")
				}
				if err := migrations.Apply(cmd.Context(), pool); err != nil {
					return err
				}
				result, err := rollback.Mark(cmd.Context(), pool, synchronousReplicas)
				if err == nil {
					printRestoredCalls(cmd, result)
				}
				return err
			})
		},
	}
	ledger.registerFlags(cmd.Flags())
	server.RegisterSynchronousReplicas(cmd.Flags(), &synchronousReplicas)
	return cmd
}

func printRestoredCalls(cmd *cobra.Command, result rollback.Result) {
	cmd.Printf("Calls that will end as outcome_unknown: %d\nCalls that await approval, marked as possibly run: %d\n", result.UnknownCount, result.AwaitingCount)
}
