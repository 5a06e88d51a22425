package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"toolgate/internal/platform/vault"
	"toolgate/internal/server"
)

const newKeyVariable = "TOOLGATE_NEW_MASTER_KEY"

func newMasterKeyCommand() *cobra.Command {
	var ledger ledgerFlags
	group := &cobra.Command{Use: "master-key", Short: "Replace the master key while Toolgate runs"}
	ledger.registerFlags(group.PersistentFlags())
	addSubcommand := func(name, short, long string, run func(context.Context, *ledgerFlags, *pgxpool.Pool, vault.MasterKey, io.Writer) error) {
		group.AddCommand(&cobra.Command{Use: name, Short: short, Long: long, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
			return ledger.withInstance(cmd.Context(), func(pool *pgxpool.Pool, master vault.MasterKey) error {
				return run(cmd.Context(), &ledger, pool, master, cmd.OutOrStdout())
			})
		}})
	}
	addSubcommand("rotate", "Replace an embedded instance's master.key",
		"Generates a new DATA/master.key and retires the old key, which is saved to a separate file for earlier backups. No restart is needed.", rotateKeyFile)
	addSubcommand("add", "Add the key in "+newKeyVariable+" as a second valid master key",
		"The first step of a rotation on several processes. Then give each the new key as "+server.MasterKeyVariable+", and run 'retire'.", addMasterKey)
	addSubcommand("retire", "Retire every master key except the current one",
		"The last step of a rotation, run with the new key. Running processes are unaffected, but one that still has an old key cannot start again.", retireMasterKeys)
	return group
}

// rotateKeyFile replaces master.key. The steps are ordered so that the key in the file unwraps the working keys after a crash at any point.
func rotateKeyFile(ctx context.Context, ledger *ledgerFlags, pool *pgxpool.Pool, oldKey vault.MasterKey, out io.Writer) error {
	if ledger.databaseURL != "" || os.Getenv(server.MasterKeyVariable) != "" {
		return errors.New("'rotate' replaces an embedded instance's master.key; for a key that is kept elsewhere, use 'add' and then 'retire'")
	}
	newKey, retiredKeyPath := vault.NewMasterKey(), filepath.Join(ledger.dataDir, "master-"+oldKey.GetID()+".retired")
	if err := vault.AddMasterKey(ctx, pool, oldKey, newKey); err != nil {
		return err
	}
	if err := oldKey.Write(retiredKeyPath); err != nil {
		return err
	}
	if _, err := vault.RetireOtherMasterKeys(ctx, pool, newKey, func() error { return newKey.Write(ledger.getKeyPath()) }); err != nil {
		return err
	}
	_, err := fmt.Fprintf(out, "%s is now master key %s: keep a copy elsewhere.\nEarlier backups need the old key, now in %s: move it off this machine.\n",
		ledger.getKeyPath(), newKey.GetID(), retiredKeyPath)
	return err
}

func addMasterKey(ctx context.Context, _ *ledgerFlags, pool *pgxpool.Pool, current vault.MasterKey, out io.Writer) error {
	newKey, err := server.ParseKeyVariable(newKeyVariable)
	if err == nil {
		err = vault.AddMasterKey(ctx, pool, current, newKey)
	}
	if err == nil {
		_, err = fmt.Fprintf(out, "Master key %s now opens the ledger too. Give it to every process, and then run 'toolgate master-key retire' with it.\n", newKey.GetID())
	}
	return err
}

func retireMasterKeys(ctx context.Context, _ *ledgerFlags, pool *pgxpool.Pool, current vault.MasterKey, out io.Writer) error {
	retired, err := vault.RetireOtherMasterKeys(ctx, pool, current, func() error { return nil })
	if err == nil {
		_, err = fmt.Fprintf(out, "Only master key %s opens the ledger. Retired: %v\n", current.GetID(), retired)
	}
	return err
}
