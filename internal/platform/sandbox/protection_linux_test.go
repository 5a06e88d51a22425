//go:build amd64 || arm64

package sandbox

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPrivateFileStaysUnreadableAfterItsModeChanges(t *testing.T) {
	forEachConfiguration(t, func(_ *testing.T, f *fixture) {
		f.createFiles("etc/hosts", "etc/service.env", "etc/named.env") // all world-readable
		f.policy.PrivateFiles = []string{f.getPath("etc/service.env"), f.getPath("etc/named.env")}
		f.policy.ReadOnly = append(f.policy.ReadOnly, f.getPath("etc"), f.getPath("etc/named.env"))
		f.assertAccess([]string{"read @/etc/hosts", "read @/etc/named.env"}, []string{"read @/etc/service.env"})
	})
}

func TestLinkTargetStaysProtectedIfTheLinkCannotBeResolved(t *testing.T) {
	forEachConfiguration(t, func(t *testing.T, f *fixture) {
		f.createFiles("live/readme", "archive/key.pem", "archive/certificate.pem")
		require.NoError(t, os.Symlink("../archive/key.pem", f.getPath("live/key.pem")))
		f.policy.ReadOnly, f.policy.SecretPaths = append(f.policy.ReadOnly, f.root), []string{f.getPath("live/key.pem")}
		f.policy.Protection = f.policy.AddLinkTargets()
		require.NoError(t, os.Chmod(f.getPath("live"), 0o600))
		defer func() { _ = os.Chmod(f.getPath("live"), 0o700) }()
		if os.Getuid() != 0 { // assertAccess changes the owner of every entry, which an unprivileged user cannot do in this directory
			require.NoError(t, errors.Join(os.Chmod(f.getPath("live"), 0o700), os.Remove(f.getPath("live/key.pem"))))
		}
		f.assertAccess([]string{"read @/archive/certificate.pem"}, []string{"read @/archive/key.pem"})
	})
}

func TestGrantOfAncestorExcludesDatabaseDirs(t *testing.T) {
	getPaths := createTree(t, map[string]string{"postgresql/base": ""})
	defer func(original []string) { databaseDirs = original }(databaseDirs)
	databaseDirs = getPaths("postgresql", "missing")
	assert.Equal(t, getPaths("postgresql"), Policy{Grants: Grants{Writable: getPaths(".")}}.DescribeAccess().Hidden)
}

func TestProgramPathsInHome(t *testing.T) {
	getPaths := createTree(t, map[string]string{
		"bin/server": "", "ssl/key.pem": "", "conf/token": "", "jdk/bin/java": "", "jdk/conf/security": "",
		".local/bin/uv": "", ".local/share/uv/python/bin/python": "", ".local/share/uv/credentials/token": "",
	})
	t.Setenv("HOME", getPaths(".")[0])
	assert.Equal(t, getPaths("bin"), ListProgramPaths(getPaths("bin/server")[0]))
	assert.Equal(t, getPaths("jdk/bin", "jdk/conf"), ListProgramPaths(getPaths("jdk/bin/java")[0]))
	assert.Equal(t, getPaths(".local/bin", ".local/share/uv/python"), ListProgramPaths(getPaths(".local/bin/uv")[0]))
}
