package cli

import (
	"context"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/authserver"
)

func newClientsCommand(loader *envLoader) *cobra.Command {
	revokeCmd := &cobra.Command{
		Use: "revoke CLIENT", Short: "Sign a client out, by name or ID", Args: cobra.ExactArgs(1),
		ValidArgsFunction: completeFirstArg(completeNames(loader, apiclient.SignedInClients)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			id, err := apiclient.SignedInClients.ResolveID(ctx, env.Company, args[0])
			if err != nil {
				return err
			}
			revoked, err := env.Client.Post[authserver.SignedInClient](ctx, env.Company.BuildPath("/tools/signed-in-clients/"+string(id)+"/revoke"), apiclient.Fields{})
			return env.Term.PrintResult(revoked, err, func() { env.Term.Out.Printf("Revoked %s of %s.\n", term.Bold.Apply(revoked.Name), revoked.UserName) })
		}),
	}
	cmd := &cobra.Command{Use: "clients", Aliases: []string{"client"}, Short: "List and revoke the MCP clients that have signed in to gateways"}
	cmd.AddCommand(newListClientsCommand(loader), revokeCmd)
	return cmd
}

func newListClientsCommand(loader *envLoader) *cobra.Command {
	var gatewayName, userName string
	cmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List your signed-in clients, or those of all members if you are an admin", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			gatewayID, err := apiclient.Gateways.ResolveID(ctx, env.Company, gatewayName)
			if err != nil {
				return err
			}
			userID, err := apiclient.Members.ResolveID(ctx, env.Company, userName)
			if err != nil {
				return err
			}
			clients, err := env.Company.ListSignedInClients(ctx, url.Values{"gatewayId": {string(gatewayID)}, "userId": {string(userID)}})
			header := term.NewHeader("ID", "SIGNED IN", "LAST USED", "USER", "GATEWAY", "REDIRECT HOST", "CLIENT")
			return env.Term.PrintList(clients, err, "No client is signed in.", header, func(c authserver.SignedInClient) term.Row {
				return term.Row{c.ID, c.CreatedAt.Local().Format(time.DateOnly), formatOptionalDate(c.LastUsedAt), c.UserName, c.GatewayName, c.RedirectHost, term.Bold.Apply(c.Name)}
			})
		}),
	}
	addResourceFlag(cmd, loader, apiclient.Gateways, &gatewayName, "gateway", "", "only the clients of this `gateway`")
	addResourceFlag(cmd, loader, apiclient.Members, &userName, "user", "", "only the clients of the member with this `email` address")
	return cmd
}
