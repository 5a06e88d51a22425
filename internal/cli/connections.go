package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
)

func newConnectionsCommand(loader *envLoader) *cobra.Command {
	newChangeCommand := func(usage, help, method string, body any, verb string) *cobra.Command {
		return newResourceCommand(loader, apiclient.Connections, usage, help, func(ctx context.Context, env *Env, c catalog.Connection) error {
			return sendChange(ctx, env, method, apiclient.BuildConnectionPath(c.ID, ""), body, verb, c.Key)
		})
	}
	cmd := &cobra.Command{Use: "connections", Aliases: []string{"connection", "apps"}, Short: "Refresh, reconnect, disable and archive connections"}
	cmd.AddCommand(
		newListCommand(loader, apiclient.Connections, "List the connections", "There are no connections.", term.NewHeader("KEY", "TRANSPORT", "STATUS", "ENABLED", "HEALTH", "NAME"),
			func(c catalog.Connection) term.Row {
				return term.Row{term.Bold.Apply(c.Key), c.Transport, colorStatus(c.Status), c.Enabled, colorStatus(c.HealthStatus), c.Name}
			}),
		newResourceCommand(loader, apiclient.Connections, "refresh CONNECTION", "List the upstream's tools again", func(ctx context.Context, env *Env, c catalog.Connection) error {
			return postRefresh(ctx, env, apiclient.BuildConnectionPath(c.ID, "/catalog/refresh"), apiclient.Fields{})
		}),
		newReconnectCommand(loader),
		newChangeCommand("enable CONNECTION", "Enable a connection", http.MethodPatch, map[string]bool{"enabled": true}, "Enabled"),
		newChangeCommand("disable CONNECTION", "Deny every call to a connection", http.MethodPatch, map[string]bool{"enabled": false}, "Disabled"),
		newChangeCommand("archive CONNECTION", "Archive a connection, and revoke its identities permanently", http.MethodDelete, nil, "Archived"),
	)
	return cmd
}

// postRefresh posts body to path, whose response is a catalog.RefreshResult.
func postRefresh(ctx context.Context, env *Env, path string, body any) error {
	result, err := env.Client.Post[catalog.RefreshResult](ctx, path, body)
	return env.Term.PrintResult(result, err, func() {
		env.Term.Out.PrintSuccess("Found %s: %d new, %d changed", term.FormatCount(result.DiscoveredCount, "tool"), result.PendingReviewCount, result.QuarantinedCount)
	})
}

func newReconnectCommand(loader *envLoader) *cobra.Command {
	var source secretSource
	cmd := newResourceArgsCommand(loader, apiclient.Connections, "reconnect CONNECTION [CREDENTIAL]",
		"Restore the default identity, and replace the value of CREDENTIAL if the upstream accepts it", cobra.RangeArgs(1, 2),
		func(ctx context.Context, env *Env, c catalog.Connection, args []string) (err error) {
			request := catalog.ReconnectRequest{CredentialValues: map[string]string{}}
			if len(args) == 1 {
				if request.CredentialValues[args[0]], err = readRequiredSecret(ctx, env, source, "Value of "+args[0]); err != nil {
					return err
				}
			} else if source != (secretSource{}) {
				return newExitError(exitUsage, "specify the name of the credential to replace, such as credentials.authorization")
			}
			return postRefresh(ctx, env, apiclient.BuildConnectionPath(c.ID, "/reconnect"), request)
		})
	cmd.Example = "  toolgate connections reconnect wiki credentials.authorization --from-env WIKI_TOKEN"
	source.registerFlags(cmd.Flags(), "from", "the value")
	cmd.MarkFlagsMutuallyExclusive("from-env", "from-file")
	return cmd
}
