package cli

import (
	"cmp"
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"toolgate/connectors"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/runtimes"
)

func newTemplatesCommand(loader *envLoader) *cobra.Command {
	buildPath := func(env *Env, t catalog.Template) string {
		return env.Company.BuildPath(templatesPath + "/" + t.TemplateID)
	}
	cmd := &cobra.Command{Use: "templates", Aliases: []string{"template"}, Short: "List and withdraw the stdio commands that connect or apply approved"}
	cmd.AddCommand(
		newListCommand(loader, apiclient.Templates, "List the stdio templates", "There are no stdio templates.", term.NewHeader("TEMPLATE", "STATUS", "SANDBOX", "COMMAND"),
			func(t catalog.Template) term.Row {
				return term.Row{term.Bold.Apply(t.TemplateID), colorStatus(t.Status), map[bool]string{false: "on", true: "off"}[t.Sandbox.Off], t.Command}
			}),
		newResourceCommand(loader, apiclient.Templates, "show TEMPLATE", "Show a template's command and sandbox grants", showTemplate),
		newResourceCommand(loader, apiclient.Templates, "withdraw TEMPLATE", "Deny every call to the connections that use a template",
			func(ctx context.Context, env *Env, t catalog.Template) error {
				return sendChange(ctx, env, http.MethodPost, buildPath(env, t)+"/disable", apiclient.Fields{}, "Withdrew", t.TemplateID)
			}),
		newResourceCommand(loader, apiclient.Templates, "delete TEMPLATE", "Delete a template that no connection uses", func(ctx context.Context, env *Env, t catalog.Template) error {
			return sendChange(ctx, env, http.MethodDelete, buildPath(env, t), nil, "Deleted", t.TemplateID)
		}),
	)
	return cmd
}

func showTemplate(_ context.Context, env *Env, t catalog.Template) error {
	return env.Term.PrintResult(t, nil, func() {
		rows := []term.Row{
			term.NewField("Name", term.Bold.Apply(t.Name)), term.NewField("Status", colorStatus(t.Status)),
			term.NewField("Command", term.FormatJSON(append([]string{t.Command}, t.Args...))),
			term.NewField("Directory", cmp.Or(t.Cwd, "its own HOME")), term.NewField("Variables", term.FormatJSON(t.EnvKeys)),
		}
		for _, line := range t.ListGrantLines() {
			rows = append(rows, term.NewField(line.Label, line.Value))
		}
		env.Term.Out.PrintFields(rows)
	})
}

func newRuntimesCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "runtimes", Aliases: []string{"runtime"}, Short: "List, stop and restart the processes of stdio servers"}
	cmd.AddCommand(
		newListCommand(loader, apiclient.Slots, "List the runtime slots", "No process is running.", term.NewHeader("ID", "STATUS", "CALLS", "WORKER", "CONNECTION", "ERROR"),
			func(s runtimes.Slot) term.Row {
				return term.Row{s.ID, colorStatus(s.Status), s.InFlight, s.Host, term.Bold.Apply(s.ConnectionName), derefString(s.LastError)}
			}),
		newResourceCommand(loader, apiclient.Slots, "stop SLOT", "Stop a process, which interrupts its calls", func(ctx context.Context, env *Env, s runtimes.Slot) error {
			return sendChange(ctx, env, http.MethodPost, buildSlotPath(env, s)+"/stop", apiclient.Fields{}, "Stopped", s.ConnectionName)
		}),
		newResourceCommand(loader, apiclient.Slots, "restart SLOT", "Restart a process", restartSlot),
	)
	return cmd
}

func buildSlotPath(env *Env, slot runtimes.Slot) string {
	return env.Company.BuildPath("/tools/runtime-slots/" + string(slot.ID))
}

func restartSlot(ctx context.Context, env *Env, slot runtimes.Slot) error {
	slot, err := env.Client.Post[runtimes.Slot](ctx, buildSlotPath(env, slot)+"/restart", apiclient.Fields{})
	if err == nil && slot.Status != connectors.SlotIdle && slot.Status != connectors.SlotRunning && slot.Status != connectors.SlotStarting {
		return newExitError(exitError, "the process did not restart: %s", cmp.Or(derefString(slot.LastError), "its status is "+slot.Status))
	}
	return env.Term.PrintResult(slot, err, func() {
		env.Term.Out.PrintSuccess("The process of %s is %s", term.Bold.Apply(slot.ConnectionName), slot.Status)
	})
}
