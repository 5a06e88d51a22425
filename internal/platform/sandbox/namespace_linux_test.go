//go:build amd64 || arm64

package sandbox

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMountNamespaceProtectsPathsInsideWritableGrant(t *testing.T) {
	// Below ABI 6, root also gets a user namespace.
	for _, abi := range []int{1, abiUnixSockets} {
		t.Run(fmt.Sprint("ABI ", abi), func(t *testing.T) {
			base := t.TempDir()
			home := filepath.Join(base, "home")
			project := filepath.Join(home, "project")
			t.Setenv("HOME", home)
			for _, name := range []string{
				"outside", "home/notes", "home/.bashrc", "home/.store/key",
				"home/project/var/data/key", "home/project/key", "home/project/settings/hooks", "home/project/target",
			} {
				require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(base, name)), 0o700))
				require.NoError(t, os.WriteFile(filepath.Join(base, name), []byte("content\n"), 0o600))
			}
			require.NoError(t, os.Symlink("target", project+"/link"))
			policy := Policy{
				Interactive: true, MountNamespace: true, Grants: Grants{ReadOnly: []string{home}, Writable: []string{project}},
				Protection: Protection{
					SecretPaths:    []string{project + "/var/data", project + "/key", home + "/.store"},
					ProgramPaths:   []string{project + "/settings", project + "/settings/missing", project + "/link"},
					MaxLandlockABI: &abi,
				},
			}
			require.NoError(t, CheckMountNamespace(policy))
			runScript := func(script string) (string, error) {
				cmd, err := Command(policy, "/bin/sh", []string{"-ec", script}, []string{"PATH=/usr/bin:/bin"})
				require.NoError(t, err)
				cmd.Dir = project
				output, err := cmd.CombinedOutput()
				return string(output), err
			}

			output, err := runScript("echo new >created; mv created renamed; echo >var/log; cat ../notes ../.bashrc settings/hooks link; echo >/tmp/private; echo >/dev/shm/private; : </dev/ptmx")
			assert.NoError(t, err, output)
			assert.FileExists(t, project+"/renamed")
			for _, script := range []string{
				"cat var/data/key", "cat key", "cat ../.store/key", "cat ../../outside", "echo >var/data/new", "mv var moved", "ln key copy",
				"echo >settings/hooks", "echo >settings/missing", "mv settings moved", "rm link", "echo >target", "echo >../.bashrc", "echo >../.zshrc",
				fmt.Sprintf("cat /proc/%d/root%s/key", os.Getpid(), project), fmt.Sprintf("cat /proc/%d/environ", os.Getpid()),
			} {
				output, err := runScript(script)
				assert.Error(t, err, script)
				assert.NotContains(t, output, "content", script)
				assert.NotContains(t, output, "sandbox:", script)
			}
		})
	}
}
