package osservice

import (
	"context"
	"errors"
	"fmt"
	"html"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"time"
)

const (
	jobLabel   = "toolgate"
	darwinUser = "_toolgate"
	// The range of user and group IDs for role accounts.
	minRoleID, maxRoleID = 450, 499
	logFile              = "serve.log" // in the data directory
)

// launchd has no equivalent of EnvironmentFile, so a shell reads the settings.
var jobTemplate = parseTemplate(`<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE plist PUBLIC "-//Apple//DTD PLIST 1.0//EN" "http://www.apple.com/DTDs/PropertyList-1.0.dtd">
<!-- `+marker+` -->
<plist version="1.0">
<dict>
	<key>Label</key><string>`+jobLabel+`</string>
	<key>ProgramArguments</key>
	<array>
		<string>/bin/sh</string>
		<string>-ac</string>
		<string>if [ -e "$0" ]; then . "$0" || exit; fi; exec "$@"</string>
		<string>{{quote .GetSettingsPath}}</string>
		<string>{{quote .Executable}}</string>
		<string>serve</string>
		<string>--data</string>
		<string>{{quote .DataDir}}</string>
	</array>
	<key>EnvironmentVariables</key>
	<dict>
	{{- range $name, $value := .Environment}}
		<key>{{quote $name}}</key><string>{{quote $value}}</string>
	{{- end}}
	</dict>
	{{- if .IsSystemWide}}
	<key>UserName</key><string>`+darwinUser+`</string>
	<key>GroupName</key><string>`+darwinUser+`</string>
	{{- end}}
	<key>RunAtLoad</key><true/>
	<key>KeepAlive</key><dict><key>SuccessfulExit</key><false/></dict>
	<key>ExitTimeOut</key><integer>120</integer>
	<key>Umask</key><integer>63</integer>
	<key>StandardOutPath</key><string>{{quote .DataDir "/`+logFile+`"}}</string>
	<key>StandardErrorPath</key><string>{{quote .DataDir "/`+logFile+`"}}</string>
</dict>
</plist>
`, html.EscapeString)

type launchd struct{ *Service }

func (l launchd) getTemplate() *template.Template { return jobTemplate }

func (l launchd) getDefinitionPath() string {
	if l.IsSystemWide() {
		return "/Library/LaunchDaemons/" + jobLabel + ".plist"
	}
	return filepath.Join(l.HomeDir, "Library", "LaunchAgents", jobLabel+".plist")
}

func (l launchd) getDomain() string {
	if l.IsSystemWide() {
		return "system"
	}
	return "gui/" + strconv.Itoa(l.UID)
}

func (l launchd) getTarget() string { return l.getDomain() + "/" + jobLabel }

func (l launchd) checkAvailable(ctx context.Context) error {
	if err := l.runCommands(ctx, []string{"launchctl", "print", l.getDomain()}); err != nil {
		return fmt.Errorf("launchd's domain %s is not available (%w); log in on the desktop, or install the service as root", l.getDomain(), err)
	}
	return nil
}

func (l launchd) createUser(ctx context.Context) error {
	user, group := "/Users/"+darwinUser, "/Groups/"+darwinUser
	if l.runCommands(ctx, []string{"id", darwinUser}) == nil {
		return nil
	}
	id, err := l.findUnusedID(ctx)
	if err != nil {
		return err
	}
	// UniqueID is set last, so that an interrupted attempt is repeated.
	for _, attribute := range [][]string{
		{group, "PrimaryGroupID", id}, {user, "PrimaryGroupID", id}, {user, "UserShell", "/usr/bin/false"},
		{user, "NFSHomeDirectory", SystemDataDir}, {user, "Password", "*"}, {user, "IsHidden", "1"}, {user, "UniqueID", id},
	} {
		if err := l.runCommands(ctx, append([]string{"dscl", ".", "-create"}, attribute...)); err != nil {
			return err
		}
	}
	return nil
}

// findUnusedID returns a role account's ID that no user and no group has.
func (l launchd) findUnusedID(ctx context.Context) (string, error) {
	users, usersErr := l.RunCommand(ctx, "dscl", ".", "-list", "/Users", "UniqueID")
	groups, groupsErr := l.RunCommand(ctx, "dscl", ".", "-list", "/Groups", "PrimaryGroupID")
	if err := errors.Join(usersErr, groupsErr); err != nil {
		return "", err
	}
	fields := strings.Fields(users + " " + groups)
	for id := minRoleID; id <= maxRoleID; id++ {
		if !slices.Contains(fields, strconv.Itoa(id)) {
			return strconv.Itoa(id), nil
		}
	}
	return "", fmt.Errorf("every ID from %d to %d is in use; create the user and group %s yourself", minRoleID, maxRoleID, darwinUser)
}

func (l launchd) start(ctx context.Context) error {
	if err := l.stop(ctx); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(l.RootDir+l.DataDir), 0o755); err != nil {
		return err
	}
	if err := os.MkdirAll(l.RootDir+l.DataDir, 0o700); err != nil { // launchd opens logFile in it
		return err
	}
	if l.IsSystemWide() {
		if err := l.runCommands(ctx, []string{"chown", "-RP", darwinUser + ":" + darwinUser, l.DataDir}); err != nil {
			return err
		}
	}
	return l.runCommands(ctx, []string{"launchctl", "enable", l.getTarget()}, []string{"launchctl", "bootstrap", l.getDomain(), l.getDefinitionPath()})
}

// stop returns when the job is unloaded. bootout can return earlier, and bootstrap fails until then.
func (l launchd) stop(ctx context.Context) error {
	isLoaded := func() bool { return l.runCommands(ctx, []string{"launchctl", "print", l.getTarget()}) == nil }
	if !isLoaded() {
		return nil
	}
	err := l.runCommands(ctx, []string{"launchctl", "bootout", l.getTarget()})
	for deadline := time.Now().Add(3 * time.Minute); isLoaded(); time.Sleep(250 * time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.Join(fmt.Errorf("the job %s is still loaded", l.getTarget()), err)
		}
	}
	return ctx.Err()
}

func (l launchd) isRunning(ctx context.Context) bool {
	output, err := l.RunCommand(ctx, "launchctl", "print", l.getTarget())
	return err == nil && strings.Contains(output, "\tpid = ")
}

func (l launchd) getLogCommand() string {
	return fmt.Sprintf("tail %q", filepath.Join(l.DataDir, logFile))
}
