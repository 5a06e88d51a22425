package osservice

import (
	"context"
	"encoding/xml"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// commandRecorder replaces the service manager's programs.
type commandRecorder struct {
	commands []string
	outputs  map[string]string // by command; the output "fail" is an error
}

func (r *commandRecorder) runCommand(_ context.Context, argv ...string) (string, error) {
	command := strings.Join(argv, " ")
	r.commands = append(r.commands, command)
	if r.outputs[command] == "fail" {
		return "", errors.New("exit status 1")
	}
	return r.outputs[command], nil
}

const showUnitCommand = "systemctl show --property=FragmentPath --value toolgate.service"

func newTestService(t *testing.T, goos string, uid int, outputs map[string]string) (*Service, *commandRecorder) {
	recorder := &commandRecorder{outputs: outputs}
	return &Service{
		OS: goos, UID: uid, HomeDir: "/home/user", ConfigDir: "/home/user/.config", Executable: "/usr/bin/toolgate", DataDir: SystemDataDir,
		Environment: map[string]string{"PATH": "/bin"}, RootDir: t.TempDir(), RunCommand: recorder.runCommand,
	}, recorder
}

func readDefinition(t *testing.T, s *Service) string {
	text, err := os.ReadFile(s.RootDir + s.getManager().getDefinitionPath())
	require.NoError(t, err)
	return string(text)
}

func writeFile(t *testing.T, path, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func TestSystemUnitUsesDedicatedUserAndUninstallRetainsData(t *testing.T) {
	s, recorder := newTestService(t, "linux", 0, map[string]string{"getent passwd toolgate": "fail"})
	keyPath := s.RootDir + s.DataDir + "/master.key"
	writeFile(t, keyPath, "key")
	require.NoError(t, s.Install(t.Context()))
	assert.Equal(t, []string{
		showUnitCommand, "getent passwd toolgate",
		"useradd --system --user-group --no-create-home --home-dir /var/lib/toolgate --shell /usr/sbin/nologin toolgate",
		"systemctl daemon-reload", "systemctl enable toolgate.service", "systemctl restart toolgate.service",
	}, recorder.commands)
	// The package's scripts match the start of this ExecStart.
	assert.Subset(t, strings.Split(readDefinition(t, s), "\n"),
		[]string{`ExecStart=":/usr/bin/toolgate" serve --data "/var/lib/toolgate"`, "User=toolgate", "StateDirectoryMode=0700", "KillMode=mixed"})

	recorder.commands, recorder.outputs = nil, map[string]string{
		"getent passwd toolgate": "toolgate:x:999:999::/var/lib/toolgate:/usr/sbin/nologin", showUnitCommand: "/etc/systemd/system/toolgate.service",
	}
	require.NoError(t, s.Install(t.Context()))
	assert.NotContains(t, strings.Join(recorder.commands, "\n"), "useradd")
	assert.True(t, s.GetStatus(t.Context()).IsRunning)

	for _, expected := range []bool{true, false} {
		wasInstalled, err := s.Uninstall(t.Context())
		require.NoError(t, err)
		assert.Equal(t, expected, wasInstalled)
	}
	assert.Contains(t, recorder.commands, "systemctl disable --now toolgate.service")
	assert.FileExists(t, keyPath)
}

func TestUserUnitEscapesValues(t *testing.T) {
	s, recorder := newTestService(t, "linux", 1000, nil)
	s.DataDir = `/data/100% "a\b"`
	require.NoError(t, s.Install(t.Context()))
	assert.Contains(t, readDefinition(t, s), `--data "/data/100%% \"a\\b\""`)
	assert.NotContains(t, readDefinition(t, s), "User=")
	for _, command := range recorder.commands {
		assert.True(t, strings.HasPrefix(command, "systemctl --user "), command)
	}
	s.DataDir = "/data\nUser=root"
	assert.ErrorContains(t, s.Install(t.Context()), "control character")
}

func TestForeignDefinitionIsUnchanged(t *testing.T) {
	for _, goos := range []string{"linux", "darwin"} {
		s, recorder := newTestService(t, goos, 0, nil)
		writeFile(t, s.RootDir+s.getManager().getDefinitionPath(), "foreign")
		assert.ErrorContains(t, s.Install(t.Context()), "was not written by")
		_, err := s.Uninstall(t.Context())
		assert.ErrorContains(t, err, "was not written by")
		assert.Equal(t, "foreign", readDefinition(t, s))
		assert.Empty(t, recorder.commands)
	}
}

func TestFailedPreconditionWritesNoUnit(t *testing.T) {
	for expectedError, outputs := range map[string]map[string]string{
		"systemd is not available": {showUnitCommand: "fail"},
		"was not written by":       {showUnitCommand: "/usr/lib/systemd/system/toolgate.service"},
		"has a login shell":        {"getent passwd toolgate": "toolgate:x:1001:1001::/home/toolgate:/bin/bash"},
	} {
		s, _ := newTestService(t, "linux", 0, outputs)
		assert.ErrorContains(t, s.Install(t.Context()), expectedError)
		assert.False(t, s.GetStatus(t.Context()).IsInstalled)
	}
}

func TestLaunchDaemonUsesUnusedRoleID(t *testing.T) {
	s, recorder := newTestService(t, "darwin", 0, map[string]string{
		"id _toolgate": "fail", "launchctl print system/toolgate": "fail",
		"dscl . -list /Users UniqueID": "_first 450", "dscl . -list /Groups PrimaryGroupID": "_second 451",
	})
	s.Executable = "/opt/a & <b>/toolgate"
	require.NoError(t, s.Install(t.Context()))
	assert.Subset(t, recorder.commands, []string{"dscl . -create /Users/_toolgate UniqueID 452", "launchctl bootstrap system /Library/LaunchDaemons/toolgate.plist"})
	var job struct {
		Values    []string `xml:"dict>string"`
		Arguments []string `xml:"dict>array>string"`
	}
	require.NoError(t, xml.Unmarshal([]byte(readDefinition(t, s)), &job))
	assert.Contains(t, job.Values, "_toolgate")
	assert.Equal(t, []string{"/etc/toolgate/serve.env", s.Executable, "serve", "--data", SystemDataDir}, job.Arguments[3:])
}

func TestSystemProgramIsReplaceableOnlyByRoot(t *testing.T) {
	assert.NoError(t, checkPermissions(0o755, 0))
	assert.NoError(t, checkPermissions(os.ModeDir|os.ModeSticky|0o777, 0))
	assert.ErrorContains(t, checkPermissions(0o755, 1000), "writable")
	assert.ErrorContains(t, checkPermissions(os.ModeDir|0o775, 0), "writable")
	assert.ErrorContains(t, checkPermissions(os.ModeDir|0o700, 0), "not accessible")

	dir := t.TempDir()
	require.NoError(t, os.Chmod(dir, 0o777))
	require.NoError(t, os.Symlink("/bin/sh", dir+"/toolgate"))
	assert.ErrorContains(t, CheckSystemProgram(dir+"/toolgate"), "writable")
}
