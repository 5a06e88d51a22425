package e2e

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/e2e/instance"
	"toolgate/internal/platform/db"
)

func TestBackupWithOperatorSchemaChanges(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	ledger := s.openLedger(t)
	requireRestoredPolicy := func(t *testing.T, file string) string {
		restored, restoreOutput := startRestoredServer(t, file, s.readDataFile(t, "master.key"))
		restoredAgent := agent
		restoredAgent.URL, restoredAgent.t = restored.URL, t
		restoredAgent.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
		return restoreOutput
	}

	t.Run("TableRewrite", func(t *testing.T) {
		// companies precedes policies in the backup and now exceeds the pipe buffer, so the backup blocks on it.
		_, err := ledger.Exec(t.Context(), `
			INSERT INTO companies (id, name, status, approvers)
			SELECT gen_random_uuid(), string_agg(gen_random_uuid()::text, ''), 'archived', 'members' FROM generate_series(1, 100000)`)
		require.NoError(t, err)
		backup := instance.NewCommand(t.Context(), binaryPath, nil, "backup", "--data", s.DataDir, "-")
		stdout, err := backup.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, backup.Start())
		header := make([]byte, 1)
		_, err = io.ReadFull(stdout, header)
		require.NoError(t, err)

		rewriteErr := make(chan error, 1)
		go func() {
			_, err := ledger.Exec(t.Context(), `ALTER TABLE policies ADD COLUMN operator_id uuid DEFAULT gen_random_uuid()`)
			rewriteErr <- err
		}()
		waitUntil(t, "the table rewrite completed or was blocked", func() bool {
			isWaiting, err := db.QueryValue[bool](t.Context(), ledger, `SELECT EXISTS (SELECT FROM pg_locks WHERE relation = 'policies'::regclass AND NOT granted)`)
			return len(rewriteErr) > 0 || err == nil && isWaiting
		})
		remainingBytes, err := io.ReadAll(stdout)
		require.NoError(t, err)
		require.NoError(t, backup.Wait())
		require.NoError(t, <-rewriteErr)
		file := filepath.Join(t.TempDir(), "backup")
		require.NoError(t, os.WriteFile(file, append(header, remainingBytes...), 0o600))
		requireRestoredPolicy(t, file)
	})

	t.Run("UnknownTableAndColumn", func(t *testing.T) {
		_, err := ledger.Exec(t.Context(), `CREATE TABLE notes (id serial); INSERT INTO notes DEFAULT VALUES; ALTER TABLE policies ADD "Owner, ""team""" text`)
		require.NoError(t, err)
		file := filepath.Join(t.TempDir(), "backup")
		backupOutput := requireCommandSuccess(t, nil, "backup", "--data", s.DataDir, file)
		assert.Contains(t, requireRestoredPolicy(t, file), `policies."Owner, ""team"""`)
		assert.Contains(t, backupOutput, "Skipped, because Toolgate did not create them: notes")
	})
}
