package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// createTree creates executable files, with their contents, in a new directory, and returns a function that makes names absolute.
func createTree(t *testing.T, files map[string]string) (getPaths func(names ...string) []string) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	for name, content := range files {
		path := filepath.Join(root, name)
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o755)))
	}
	return func(names ...string) (paths []string) {
		for _, name := range names {
			paths = append(paths, filepath.Join(root, name))
		}
		return paths
	}
}

func TestProgramPathsCoverInterpreterAndPackageOnly(t *testing.T) {
	getPaths := createTree(t, map[string]string{
		"node/bin/node": "", "node/lib/node_modules/npm/bin/npx.js": "#!/usr/bin/env -S node --flag\n", "node/share/private": "",
		"repo/node_modules/dependency/index.js": "", "repo/server/package.json": "", "repo/server/dist/index.js": "",
		"package.json": "", "loose.py": "", "data.json": "",
	})
	t.Setenv("HOME", getPaths(".")[0])
	t.Setenv("PATH", getPaths("node/bin")[0])
	require.NoError(t, os.Symlink("../lib/node_modules/npm/bin/npx.js", getPaths("node/bin/npx")[0]))

	assert.Equal(t, getPaths("node/bin", "node/lib"), ListProgramPaths("npx"))
	assert.Empty(t, ListProgramPaths("/bin/sh"))
	assert.Equal(t, getPaths("repo/node_modules", "repo/server"), ListScriptPaths(getPaths("repo/server/dist/index.js")[0]))
	assert.Equal(t, getPaths("loose.py"), ListScriptPaths(getPaths("loose.py")[0]), "a manifest in HOME does not grant HOME")
	assert.False(t, IsScript(getPaths("data.json")[0]))
}

func TestPrivateFilesAreThoseNotWorldReadable(t *testing.T) {
	getPaths := createTree(t, map[string]string{"hosts": "", "shadow": "", "ssl/certs/ca.pem": "", "ssl/private/key.pem": ""})
	require.NoError(t, errors.Join(os.Chmod(getPaths(".")[0], 0o755), os.Chmod(getPaths("shadow")[0], 0o640), os.Chmod(getPaths("ssl/private")[0], 0o710)))
	assert.Equal(t, getPaths("shadow", "ssl/private"), listPrivateFiles(getPaths(".")[0]))
}

func TestGrantOfRootExcludesDevicesAndSystemPrograms(t *testing.T) {
	access := Policy{Grants: Grants{Writable: []string{"/", "/dev", "/usr/bin"}}}.DescribeAccess()
	assert.Subset(t, access.Hidden, []string{"/dev", "/proc", "/sys"})
	assert.Contains(t, access.WriteProtected, "/usr")
	assert.Equal(t, []string{"/dev"}, access.Rejected)
	assert.Equal(t, []string{"/usr/bin"}, access.ReadOnly)
}

func TestSeatbeltProfile(t *testing.T) {
	const data = `/Users/a/"quoted"/data`
	rules := []pathRule{{root: "/usr"}, {root: "/Users/a", writable: true, excluded: []string{data}}}
	profile, parameters := buildSeatbeltProfile(rules, false, nil)
	assert.Equal(t, []string{"P0=/usr", "P1=/Users/a", "P2=" + data, `P3=/Users/a/"quoted"`}, parameters)
	assert.Equal(t, seatbeltBase+`(allow file-read* file-map-executable (require-all (subpath (param "P0"))))
(allow file-read* file-map-executable file-write* network-bind network-outbound (require-all (subpath (param "P1")) (require-not (subpath (param "P2")))))
(deny file-write-unlink (literal (param "P1")))
(deny file-write-unlink (literal (param "P3")))
`, profile)

	profile, _ = buildSeatbeltProfile(nil, true, []Service{{Port: 5432}})
	assert.Equal(t, seatbeltBase+seatbeltNetwork+`(deny network-outbound (remote ip "*:5432"))`+"\n", profile)
	assert.Equal(t, strings.Count(profile, "("), strings.Count(profile, ")"))
}
