package cli

import (
	"context"
	"errors"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/term"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/management/alerts"
)

func newResolveCommand(loader *envLoader) *cobra.Command {
	var note string
	cmd := &cobra.Command{
		Use: "resolve [INVOCATION happened|did_not_happen]", Short: "List the calls whose outcome is unknown, or record whether one took effect",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 0 && len(args) != 2 {
				return errors.New("specify an invocation ID and happened or did_not_happen, or no arguments")
			}
			return nil
		},
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			if len(args) == 0 {
				return printUnresolvedCalls(ctx, env)
			}
			path := "/api/tool-gateway/invocations/" + url.PathEscape(args[0]) + "/resolve"
			return sendChange(ctx, env, http.MethodPost, path, invocation.ManualResolution{Outcome: args[1], Note: note}, "Recorded "+args[1]+" for", args[0])
		}),
	}
	cmd.Flags().StringVar(&note, "note", "", "`text` for the audit trail, such as how you checked")
	return cmd
}

type unresolvedCall struct {
	InvocationID  string `json:"invocationId"`
	ConnectionKey string `json:"connectionKey"`
}

func printUnresolvedCalls(ctx context.Context, env *Env) error {
	report, err := env.Client.Get[alerts.Report](ctx, env.Company.BuildPath("/tools/apps/attention"))
	var calls []unresolvedCall
	for _, app := range report.Apps {
		for _, alert := range app.Alerts {
			if alert.Reason != alerts.UnknownOutcomes {
				continue
			}
			for _, id := range alert.SubjectIDs {
				calls = append(calls, unresolvedCall{id, app.Connection.Key})
			}
			if alert.Count > len(alert.SubjectIDs) {
				env.Term.Err.PrintWarning("%s has %d unresolved calls; only the oldest %d are listed", app.Connection.Key, alert.Count, len(alert.SubjectIDs))
			}
		}
	}
	return env.Term.PrintList(calls, err, "No call has an unknown outcome.", term.NewHeader("INVOCATION", "CONNECTION"), func(c unresolvedCall) term.Row {
		return term.Row{term.Bold.Apply(c.InvocationID), c.ConnectionKey}
	})
}
