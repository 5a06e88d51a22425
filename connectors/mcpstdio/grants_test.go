package mcpstdio

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/sandbox"
)

func describeAccess(command string, args ...string) sandbox.Access {
	return sandbox.Policy{Grants: buildGrants(connectors.Template{Command: command, Args: args})}.DescribeAccess()
}

func TestShebangInWritableFileDoesNotGrantPackageDirectory(t *testing.T) {
	project, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	notes := filepath.Join(project, "notes")
	require.NoError(t, errors.Join(os.WriteFile(filepath.Join(project, "package.json"), nil, 0o600), os.WriteFile(notes, nil, 0o600)))
	assert.Equal(t, []string{notes}, describeAccess("/bin/cat", notes).Writable)

	require.NoError(t, os.WriteFile(notes, []byte("#!/bin/sh\n"), 0o600))
	assert.Equal(t, []string{notes}, describeAccess("/bin/cat", notes).ReadOnly)
	assert.Equal(t, []string{notes}, describeAccess("/bin/sh", "-c", "cat", notes).ReadOnly)
	assert.Equal(t, []string{project}, describeAccess("/bin/sh", "-e", notes).ReadOnly)
}

func TestMissingAbsolutePathInArgsIsReported(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	assert.Equal(t, []string{missing}, describeAccess("/bin/cat", "-n", "@scope/package", "--root="+missing).Rejected)
}

func TestRecordedPrivateFilesAccumulate(t *testing.T) {
	s := Sandbox{Dirs: PrivateDirs{Root: t.TempDir()}}
	require.NoError(t, s.Dirs.recordPrivateFiles([]string{"/etc/first", "/etc/second"}))
	require.NoError(t, s.Dirs.recordPrivateFiles([]string{"/etc/second", "/etc/third"}))
	assert.Equal(t, []string{"/etc/first", "/etc/second", "/etc/third"}, s.BuildPolicy(connectors.Template{Command: "/bin/cat"}).PrivateFiles)
}
