package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/connectors"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/ids"
)

const templatesPath = "/tools/stdio-templates"

// sandboxFlags configures the sandbox of the commands in a config file.
type sandboxFlags struct {
	readOnly, writable   []string
	noNetwork, noSandbox bool
}

func (f *sandboxFlags) registerFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.readOnly, "read-only", nil, "a `path` that the file's commands may read in their sandbox")
	flags.StringArrayVar(&f.writable, "writable", nil, "a `path` that the file's commands may read and write in their sandbox")
	flags.BoolVar(&f.noNetwork, "no-network", false, "disable network access in the sandbox of the file's commands")
	flags.BoolVar(&f.noSandbox, "no-sandbox", false, "run one command, such as docker, with full access to Toolgate's keys; select it with --name")
	for _, name := range []string{"read-only", "writable", "no-network"} {
		cmd.MarkFlagsMutuallyExclusive("no-sandbox", name)
	}
}

// applyTo sets the sandbox of each upstream that is a stdio server.
func (f sandboxFlags) applyTo(upstreams []upstream) error {
	setting := connectors.SandboxSetting{Off: f.noSandbox, SandboxGrants: connectors.SandboxGrants{ReadOnly: f.readOnly, Writable: f.writable}}
	if f.noNetwork {
		setting.Network = new(false)
	}
	for _, paths := range [][]string{setting.ReadOnly, setting.Writable} {
		for index, path := range paths {
			absolute, err := filepath.Abs(path)
			if path == "" || err != nil {
				return newExitError(exitUsage, "--read-only and --writable require a path, not %q", path)
			}
			paths[index] = absolute
		}
	}
	stdioUpstreams := slices.DeleteFunc(slices.Clone(upstreams), func(u upstream) bool { return u.template == nil })
	switch {
	case !setting.IsDefault() && !slices.ContainsFunc(upstreams, func(u upstream) bool { return u.template != nil || u.err != nil }):
		return newExitError(exitUsage, "--read-only, --writable, --no-network and --no-sandbox apply only to a config file with a command")
	case f.noSandbox && len(stdioUpstreams) > 1:
		return newExitError(exitUsage, "--no-sandbox applies to one command, and the file has %d; select one with --name", len(stdioUpstreams))
	}
	for _, u := range stdioUpstreams {
		u.template.Sandbox = setting
	}
	return nil
}

// runWithTemplate stores u.template as an approved template, and calls connect with whether the template changed.
// If connect fails, it restores the previous template. connectionID is the upstream's existing connection, if any.
func runWithTemplate(ctx context.Context, env *Env, u upstream, connectionID ids.UUID, preapproved bool, connect func(changed bool) error) error {
	if u.template == nil {
		return connect(false)
	}
	list, err := env.Client.Get[catalog.TemplateList](ctx, env.Company.BuildPath(templatesPath))
	if err != nil {
		return err
	}
	desired := *u.template
	var previous *catalog.Template
	if index := slices.IndexFunc(list.Templates, func(t catalog.Template) bool { return t.TemplateID == desired.TemplateID }); index >= 0 {
		previous = &list.Templates[index]
		if desired, err = mergeTemplate(*previous, desired, connectionID != ""); err != nil {
			return err
		}
		differences := listDifferences(previous.TemplateFields, desired)
		if previous.Status == "active" && len(differences) == 0 {
			return connect(false)
		}
		if err := checkTemplateUnshared(ctx, env, desired.TemplateID, connectionID, differences); err != nil {
			return err
		}
		if len(differences) > 0 {
			env.Term.Err.Printf("%s differs from the approved template in: %s\n", term.Bold.Apply(u.Name), strings.Join(differences, ", "))
		}
	}
	if err := confirmTemplate(ctx, env, u, desired, preapproved); err != nil {
		return err
	}
	if err := saveTemplate(ctx, env, desired, previous != nil); err != nil {
		return err
	}
	if err = connect(true); err != nil { // restore the template even after Ctrl-C
		return errors.Join(err, restoreTemplate(context.WithoutCancel(ctx), env, desired.TemplateID, previous, connectionID))
	}
	return nil
}

func saveTemplate(ctx context.Context, env *Env, fields catalog.TemplateFields, replace bool) error {
	_, err := env.Client.Fetch(ctx, http.MethodPost, env.Company.BuildPath(templatesPath), catalog.NewTemplate{TemplateFields: fields, Replace: replace})
	return err
}

// mergeTemplate returns desired with the settings of previous that a config file cannot express.
func mergeTemplate(previous catalog.Template, desired catalog.TemplateFields, isConnected bool) (catalog.TemplateFields, error) {
	newKeys := slices.DeleteFunc(slices.Clone(desired.EnvKeys), func(key string) bool { return slices.Contains(previous.EnvKeys, key) })
	if isConnected && len(newKeys) > 0 {
		return desired, newExitError(exitError, "the file adds the variables %s, but an existing connection's variables cannot change; remove the connection and connect again",
			strings.Join(newKeys, ", "))
	}
	if previous.Status != "active" && !isConnected {
		return desired, nil
	}
	desired.Description, desired.Tools, desired.EnvKeys = previous.Description, previous.Tools, slices.Concat(previous.EnvKeys, newKeys)
	// --no-sandbox applies to one exact command line, so a changed command line requires the flag again.
	isSameCommand := previous.Command == desired.Command && slices.Equal(previous.Args, desired.Args) && previous.Cwd == desired.Cwd
	if desired.Sandbox.IsDefault() && (isSameCommand || !previous.Sandbox.Off) {
		desired.Sandbox = previous.Sandbox
	}
	return desired, nil
}

// listDifferences returns the names of the fields that differ. It omits their values, because an argument can be a secret.
func listDifferences(previous, desired catalog.TemplateFields) (fields []string) {
	for field, isEqual := range map[string]bool{
		"command": previous.Command == desired.Command, "args": slices.Equal(previous.Args, desired.Args), "cwd": previous.Cwd == desired.Cwd,
		"envKeys": slices.Equal(previous.EnvKeys, desired.EnvKeys), "sandbox": term.FormatJSON(previous.Sandbox) == term.FormatJSON(desired.Sandbox),
	} {
		if !isEqual {
			fields = append(fields, field)
		}
	}
	slices.Sort(fields)
	return fields
}

// checkTemplateUnshared returns an error if a connection other than connectionID uses the template.
func checkTemplateUnshared(ctx context.Context, env *Env, templateID string, connectionID ids.UUID, differences []string) error {
	connections, err := apiclient.Connections.List(ctx, env.Company)
	u := upstream{template: &catalog.TemplateFields{TemplateID: templateID}}
	if index := slices.IndexFunc(connections, func(c catalog.Connection) bool { return c.ID != connectionID && u.matchesConnection(c) }); index >= 0 {
		return newExitError(exitError, "the template %q differs from the file in %s, and the connection %s uses it; rename the server in the file",
			templateID, cmp.Or(strings.Join(differences, ", "), "status"), connections[index].Key)
	}
	return err
}

// confirmTemplate prints a command and its sandbox grants, and prompts for approval unless preapproved is true.
func confirmTemplate(ctx context.Context, env *Env, u upstream, template catalog.TemplateFields, preapproved bool) error {
	out := env.Term.Err
	formatCommand := func(args []string) string { return term.FormatJSON(append([]string{template.Command}, args...)) }
	errNotApproved := newExitError(exitError, "the server runs %s on Toolgate's host; pass --allow-commands to approve it", formatCommand(u.maskedArgs))
	if !slices.Equal(u.maskedArgs, template.Args) {
		out.PrintWarning("%s: one of the args may be a secret, and admins can read args; values in env are stored encrypted", template.Name)
	}
	if !preapproved && !env.Term.IsInteractive() {
		return errNotApproved
	}
	preview, err := env.Client.Post[catalog.TemplatePreview](ctx, env.Company.BuildPath(templatesPath+"/preview"), template)
	if err != nil {
		return err
	}
	args := template.Args
	if preapproved { // the output may be written to a log
		args = u.maskedArgs
	}
	if preview.Grants != nil { // a masked argument that starts with a slash would be printed as a missing path
		for _, arg := range template.Args {
			if !slices.Contains(args, arg) {
				preview.Grants.Rejected = slices.DeleteFunc(preview.Grants.Rejected, func(path string) bool { return strings.HasSuffix(arg, path) })
			}
		}
	}
	out.Printf("%s runs this command on Toolgate's host:\n  %s\n", term.Bold.Apply(template.Name), formatCommand(args))
	if len(u.template.EnvKeys) > 0 {
		out.Printf("  with the file's values for %s\n", strings.Join(u.template.EnvKeys, ", "))
	}
	for _, line := range preview.ListGrantLines() {
		out.Printf("  %s %s\n", term.Faint.Apply(fmt.Sprintf("%-16s", line.Label)), line.Value)
	}
	if preapproved {
		return nil
	}
	env.Term.DiscardInput()
	input, err := env.Term.PromptLine(ctx, "Approve it? [y/N]")
	if err == nil && !strings.EqualFold(input, "y") && !strings.EqualFold(input, "yes") {
		return errNotApproved
	}
	return err
}

// restoreTemplate reverts the template templateID to previous, or deletes it if previous is nil.
func restoreTemplate(ctx context.Context, env *Env, templateID string, previous *catalog.Template, connectionID ids.UUID) (err error) {
	path := env.Company.BuildPath(templatesPath + "/" + templateID)
	if previous == nil {
		if _, err = env.Client.Fetch(ctx, http.MethodDelete, path, nil); apiclient.GetError(err).Code == catalog.CodeTemplateInUse {
			return nil // an interrupted connect may have saved its connection
		}
		return err
	}
	if err = saveTemplate(ctx, env, previous.TemplateFields, true); err == nil && previous.Status != "active" {
		_, err = env.Client.Fetch(ctx, http.MethodPost, path+"/disable", catalog.DisableTemplateRequest{Reason: previous.DisabledReason})
	} else if err == nil && connectionID != "" { // best effort: clear the health error that the failed command caused
		_, _ = env.Client.Fetch(ctx, http.MethodPost, apiclient.BuildConnectionPath(connectionID, "/health-check"), nil)
	}
	return err
}
