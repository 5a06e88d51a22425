package osservice

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"text/template"
)

const (
	unitName  = "toolgate.service"
	linuxUser = "toolgate"
)

// SystemDataDir is the data directory of a system-wide service.
const SystemDataDir = "/var/lib/toolgate"

// The unit omits SystemCallFilter, RestrictNamespaces and MemoryDenyWriteExecute, which break the sandbox or the JIT compilers of
// stdio servers, and ProtectHome and ProtectSystem=strict, which would override the paths that a stdio template grants.
// The prefix ":" of ExecStart turns off the expansion of $VARIABLE.
var unitTemplate = parseTemplate(`# `+marker+`
# Put settings in the EnvironmentFile, and other changes in a drop-in (systemctl edit).
[Unit]
Description=Toolgate, a tool gateway for AI agents
{{- if .IsSystemWide}}
Wants=network-online.target
After=network-online.target
{{- end}}

[Service]
Type=exec
ExecStart={{quote ":" .Executable}} serve --data {{quote .DataDir}}
{{- range $name, $value := .Environment}}
Environment={{quote $name "=" $value}}
{{- end}}
EnvironmentFile=-{{if .IsSystemWide}}/etc{{else}}%E{{end}}/toolgate/serve.env
Restart=on-failure
RestartSec=5
# Only Toolgate receives SIGTERM: it drains calls for up to twice --drain, and then stops PostgreSQL.
KillMode=mixed
TimeoutStopSec=120
OOMPolicy=continue
UMask=0077
NoNewPrivileges=yes
{{- if .IsSystemWide}}
User=`+linuxUser+`
Group=`+linuxUser+`
StateDirectory=toolgate
StateDirectoryMode=0700
# Commands such as 'sudo toolgate restore' create files that root owns.
ExecStartPre=+/bin/chown -RP `+linuxUser+`:`+linuxUser+` {{quote .DataDir}}
CapabilityBoundingSet=
ProtectSystem=full
PrivateTmp=yes
PrivateDevices=yes
ProtectControlGroups=yes
ProtectKernelModules=yes
LockPersonality=yes
RestrictRealtime=yes
{{- end}}

[Install]
WantedBy={{if .IsSystemWide}}multi-user{{else}}default{{end}}.target
`, func(value string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "%", "%%").Replace(value) + `"`
})

type systemd struct{ *Service }

func (s systemd) getTemplate() *template.Template { return unitTemplate }

func (s systemd) getDefinitionPath() string {
	if s.IsSystemWide() {
		return "/etc/systemd/system/" + unitName
	}
	return filepath.Join(s.ConfigDir, "systemd", "user", unitName)
}

// buildCommand returns the argv of program, which is systemctl or journalctl, for the service's manager.
func (s systemd) buildCommand(program string, args ...string) []string {
	if s.IsSystemWide() {
		return slices.Concat([]string{program}, args)
	}
	return slices.Concat([]string{program, "--user"}, args)
}

func (s systemd) checkAvailable(ctx context.Context) error {
	path, err := s.RunCommand(ctx, s.buildCommand("systemctl", "show", "--property=FragmentPath", "--value", unitName)...)
	if err != nil {
		return fmt.Errorf("systemd is not available (%w); run 'toolgate serve' under another supervisor", err)
	}
	if path != "" && resolveLinks(path) != resolveLinks(s.getDefinitionPath()) { // the new unit would override it
		return newForeignDefinitionError(path)
	}
	return nil
}

func (s systemd) createUser(ctx context.Context) error {
	entry, err := s.RunCommand(ctx, "getent", "passwd", linuxUser)
	if err != nil {
		return s.runCommands(ctx, []string{"useradd", "--system", "--user-group", "--no-create-home", "--home-dir", SystemDataDir, "--shell", "/usr/sbin/nologin", linuxUser})
	}
	if !strings.HasSuffix(entry, "/nologin") && !strings.HasSuffix(entry, "/false") {
		return fmt.Errorf("the OS user %s exists and has a login shell, so its agents could read the keys; rename it, or run 'usermod --shell /usr/sbin/nologin %[1]s'", linuxUser)
	}
	return nil
}

func (s systemd) start(ctx context.Context) error {
	return s.runCommands(ctx, s.buildCommand("systemctl", "daemon-reload"), s.buildCommand("systemctl", "enable", unitName), s.buildCommand("systemctl", "restart", unitName))
}

func (s systemd) stop(ctx context.Context) error {
	return s.runCommands(ctx, s.buildCommand("systemctl", "disable", "--now", unitName))
}

func (s systemd) isRunning(ctx context.Context) bool {
	return s.runCommands(ctx, s.buildCommand("systemctl", "is-active", "--quiet", unitName)) == nil
}

func (s systemd) getLogCommand() string {
	return strings.Join(s.buildCommand("journalctl", "--unit", unitName), " ")
}
