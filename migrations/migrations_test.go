package migrations

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A database that has applied a migration never applies it again, so an edit would split installations into two schemas.
func TestReleasedMigrationsAreUnchanged(t *testing.T) {
	text, err := os.ReadFile("released.sha256")
	require.NoError(t, err)
	expected := strings.Split(strings.TrimSpace(string(text)), "\n")
	names, err := fs.Glob(migrationFiles, "*.sql")
	require.NoError(t, err)
	require.GreaterOrEqual(t, len(names), len(expected), "a released migration was deleted")
	for i, name := range names[:len(expected)] {
		content, err := migrationFiles.ReadFile(name)
		require.NoError(t, err)
		assert.Equal(t, expected[i], fmt.Sprintf("%x  %s", sha256.Sum256(content), name), "released migrations are frozen: add a new one after the last")
	}
}
