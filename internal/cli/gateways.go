package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/policy"
)

func addClientFlag(cmd *cobra.Command, client *string) {
	addEnumFlag(cmd, client, "client", "", gateway.ListSnippetClients()[0], "MCP client to print the configuration for", gateway.ListSnippetClients()...)
}

func newGatewaysCommand(loader *envLoader) *cobra.Command {
	listCmd := newListCommand(loader, apiclient.Gateways, "List the gateways", "There are no gateways. 'toolgate connect URL' creates one.",
		term.NewHeader("URL", "STATUS", "TOKENS", "SIGN-IN", "NAME"), func(g gateway.Detail) term.Row {
			return term.Row{g.EndpointURL, colorStatus(g.Status), len(apiclient.FilterActiveTokens(g.Tokens)), describeSignIn(g.AuthConfig), term.Bold.Apply(g.Name)}
		})
	var client string
	tokenCmd := newResourceCommand(loader, apiclient.Gateways, "token GATEWAY", "Create a token, and print the client configuration",
		func(ctx context.Context, env *Env, g gateway.Detail) error {
			token, err := createGatewayToken(ctx, env, g, client)
			return env.Term.PrintResult(token, err, func() { printSnippet(env.Term, token, client) })
		})
	addClientFlag(tokenCmd, &client)
	cmd := &cobra.Command{Use: "gateways", Aliases: []string{"gateway"}, Short: "List the MCP gateways, and connect clients to them"}
	cmd.AddCommand(listCmd, tokenCmd, newGatewaySnippetCommand(loader), newUpdateGatewayCommand(loader),
		newResourceCommand(loader, apiclient.Gateways, "tokens GATEWAY", "List a gateway's active tokens", printGatewayTokens),
		newResourceArgsCommand(loader, apiclient.Gateways, "revoke GATEWAY TOKEN", "Revoke a token, by name or ID", cobra.ExactArgs(2), revokeGatewayToken))
	return cmd
}

func newGatewaySnippetCommand(loader *envLoader) *cobra.Command {
	var client string
	cmd := newResourceCommand(loader, apiclient.PersonalGateways, "snippet GATEWAY", "Print the client configuration with which you sign in, without a token",
		func(_ context.Context, env *Env, g gateway.MemberGateway) error {
			if !g.OAuth {
				return fmt.Errorf("you cannot sign in to %q; an admin can allow it with 'toolgate gateways update'", g.Name)
			}
			return env.Term.PrintResult(g.SignInSnippets, nil, func() { printClientSnippet(env.Term, g.SignInSnippets, client) })
		})
	addClientFlag(cmd, &client)
	return cmd
}

func createGatewayToken(ctx context.Context, env *Env, g gateway.Detail, client string) (gateway.MintedToken, error) {
	return env.Client.Post[gateway.MintedToken](ctx, env.Company.BuildGatewayPath("/gateways/"+string(g.ID)+"/tokens"), apiclient.Fields{
		"name": client, "clientLabel": client, "ownerNote": "Minted from the command line",
	})
}

// printClientSnippet writes only the snippet to stdout, so that it can be piped to a file or a shell.
func printClientSnippet(t *term.Terminal, snippets []gateway.Snippet, client string) {
	for _, snippet := range snippets {
		if snippet.Client == client {
			t.Err.Printf("%s %s\n\n", term.Bold.Apply(snippet.Label+":"), strings.Join(snippet.Notes, " "))
			t.Out.PrintBlock("", snippet.Text)
		}
	}
}

func printSnippet(t *term.Terminal, token gateway.MintedToken, client string) {
	printClientSnippet(t, token.ClientSnippets, client)
	expiry := "never expires"
	if token.ExpiresAt != nil {
		expiry = "expires on " + token.ExpiresAt.Local().Format(time.DateOnly)
	}
	t.Err.Printf("\nThe token is shown only once, and %s. Use --client to select another client.\n", expiry)
}

// addToGateway adds connections to the profile of the gateway name. If gateways has no such gateway, it creates the gateway and a profile.
func addToGateway(ctx context.Context, env *Env, connections []connectionWithTools, name string, gateways []gateway.Detail) (g gateway.Detail, err error) {
	if index := slices.IndexFunc(gateways, func(g gateway.Detail) bool { return g.Name == name }); index >= 0 {
		g = gateways[index]
	} else if g, err = createGateway(ctx, env, name); err != nil {
		return g, err
	}
	path := "/api/tool-profiles/" + string(g.ProfileID)
	profile, err := env.Client.Get[profiles.Detail](ctx, path)
	for _, c := range connections {
		if err == nil && !slices.ContainsFunc(profile.Entries, func(e profiles.Entry) bool { return e.ConnectionID == c.ID }) {
			_, err = env.Client.Post[profiles.Entry](ctx, path+"/entries", profiles.EntryFields{SelectorType: policy.ByConnection, ConnectionID: c.ID})
		}
	}
	if err == nil {
		env.Term.Err.PrintSuccess("The gateway %s serves the profile %s at %s\n", term.Bold.Apply(g.Name), profile.ProfileKey, g.EndpointURL)
	}
	return g, err
}

func createGateway(ctx context.Context, env *Env, name string) (gateway.Detail, error) {
	existingProfiles, err := apiclient.Profiles.List(ctx, env.Company)
	if err != nil {
		return gateway.Detail{}, err
	}
	baseKey := "gateway-" + gateway.DeriveSlug(name)
	key := baseKey // must be unused: reusing a profile would expose its tools on the new gateway
	for suffix := 2; findProfile(existingProfiles, key) != nil; suffix++ {
		key = fmt.Sprintf("%s-%d", baseKey, suffix)
	}
	profile, err := env.Client.Post[profiles.Detail](ctx, env.Company.BuildPath("/tools/profiles"), apiclient.Fields{"profileKey": key, "name": key})
	if err != nil {
		return gateway.Detail{}, err
	}
	return env.Client.Post[gateway.Detail](ctx, env.Company.BuildPath("/tools/gateways"), apiclient.Fields{"name": name, "profileId": string(profile.ID)})
}

func newTokensCommand(loader *envLoader) *cobra.Command {
	listCmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the gateways that you can use, and your active tokens", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(listPersonalTokens),
	}
	revokeCmd := &cobra.Command{
		Use: "revoke TOKEN", Short: "Revoke one of your tokens or sign-ins, by name or ID", Args: cobra.ExactArgs(1),
		ValidArgsFunction: completeFirstArg(completeNames(loader, apiclient.PersonalTokens)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			id, err := apiclient.PersonalTokens.ResolveID(ctx, env.Company, args[0])
			if err != nil {
				return err
			}
			revoked, err := env.Client.Post[gateway.Token](ctx, env.Company.BuildPath("/tools/my-gateway-tokens/"+string(id)+"/revoke"), apiclient.Fields{})
			return env.Term.PrintResult(revoked, err, func() { env.Term.Out.Printf("Revoked %s.\n", term.Bold.Apply(revoked.Name)) })
		}),
	}
	cmd := &cobra.Command{Use: "tokens", Aliases: []string{"token"}, Short: "Manage your personal gateway tokens, whose calls run on your behalf"}
	cmd.AddCommand(listCmd, newCreateTokenCommand(loader), revokeCmd)
	return cmd
}

func newCreateTokenCommand(loader *envLoader) *cobra.Command {
	var client, name, expiresAt string
	cmd := &cobra.Command{
		Use: "create GATEWAY", Short: "Create a personal token, and print the client configuration", Args: cobra.ExactArgs(1),
		ValidArgsFunction: completeFirstArg(completeNames(loader, apiclient.PersonalGateways)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			id, err := apiclient.PersonalGateways.ResolveID(ctx, env.Company, args[0])
			if err != nil {
				return err
			}
			body := apiclient.Fields{"name": cmp.Or(name, client), "clientLabel": client}
			if expiresAt != "" {
				body["expiresAt"] = expiresAt
			}
			token, err := env.Client.Post[gateway.MintedToken](ctx, env.Company.BuildGatewayPath("/gateways/"+string(id)+"/my-tokens"), body)
			return env.Term.PrintResult(token, err, func() { printSnippet(env.Term, token, client) })
		}),
	}
	addClientFlag(cmd, &client)
	cmd.Flags().StringVar(&name, "name", "", "`name` of the token (default: the value of --client)")
	cmd.Flags().StringVar(&expiresAt, "expires", "", "expiry `date` such as 2030-01-31, if earlier than the gateway's default")
	return cmd
}

func listPersonalTokens(ctx context.Context, env *Env, _ []string) error {
	gateways, err := apiclient.PersonalGateways.List(ctx, env.Company)
	const emptyMessage = "No gateway allows personal tokens or sign-in. An admin can enable them."
	err = env.Term.PrintList(gateways, err, emptyMessage, term.NewHeader("URL", "PERSONAL TOKENS", "OAUTH", "GATEWAY"), func(g gateway.MemberGateway) term.Row {
		return term.Row{g.EndpointURL, enabledLabels[g.PersonalTokens], enabledLabels[g.OAuth], term.Bold.Apply(g.Name)}
	})
	rows := []term.Row{term.NewHeader("ID", "EXPIRES", "LAST USED", "GATEWAY", "TOKEN")}
	for _, g := range gateways {
		for _, token := range apiclient.FilterActiveTokens(g.Tokens) {
			rows = append(rows, term.Row{token.ID, formatOptionalDate(token.ExpiresAt), formatOptionalDate(token.LastUsedAt), g.Name, term.Bold.Apply(token.Name)})
		}
	}
	if len(rows) > 1 && !env.Term.JSON {
		env.Term.Out.Printf("\n")
		env.Term.Out.PrintTable(rows)
	}
	return err
}

var enabledLabels = map[bool]string{true: "on", false: "off"}

func formatOptionalDate(date *time.Time) string {
	if date == nil {
		return "never"
	}
	return date.Local().Format(time.DateOnly)
}
