package postgres

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFindInstallationSelectsVersion(t *testing.T) {
	var dirs []string
	for _, version := range []string{"14.20", "15.15", "19beta1", "18.1", "16.11"} {
		dir := t.TempDir()
		for _, program := range []string{"postgres", "initdb"} {
			require.NoError(t, os.WriteFile(filepath.Join(dir, program), fmt.Appendf(nil, "#!/bin/sh\necho 'postgres (PostgreSQL) %s'\n", version), 0o700))
		}
		dirs = append(dirs, dir)
	}
	t.Setenv(binVariable, strings.Join(dirs, ":"))
	for clusterMajor, expectedDir := range map[int]string{0: dirs[3], 14: dirs[0], 19: dirs[2]} {
		installation, err := FindInstallation(t.Context(), clusterMajor)
		require.NoError(t, err)
		assert.Equal(t, expectedDir, installation.Dir)
	}

	t.Setenv(binVariable, dirs[0])
	_, err := FindInstallation(t.Context(), 0)
	assert.ErrorContains(t, err, "PostgreSQL 15 or newer is needed, but found only 14")
}

func TestEndOfLifeWarning(t *testing.T) {
	for _, test := range []struct {
		major           int
		month           time.Month
		expectedWarning bool
	}{{14, time.January, true}, {15, time.April, false}, {15, time.June, true}, {16, time.December, false}} {
		var output strings.Builder
		warnNearEndOfLife(slog.New(slog.NewTextHandler(&output, nil)), test.major, time.Date(2027, test.month, 1, 0, 0, 0, 0, time.UTC))
		assert.Equal(t, test.expectedWarning, strings.Contains(output.String(), UpgradeCommand), "%+v", test)
	}
}

func TestWriteThroughIsSetOnlyOnMacOS(t *testing.T) {
	assert.Equal(t, []string{"wal_sync_method=fsync_writethrough"}, getPlatformSettings("darwin"))
	assert.Empty(t, getPlatformSettings("linux"))
}
