package cli

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/platform/ids"
)

func newIdentitiesCommand(loader *envLoader) *cobra.Command {
	var isPersonal bool
	addCmd := newResourceArgsCommand(loader, apiclient.Connections, "add CONNECTION CREDENTIAL=SECRET...", "Add an identity whose credentials are stored secrets", cobra.MinimumNArgs(2),
		func(ctx context.Context, env *Env, c catalog.Connection, pairs []string) error {
			return addIdentity(ctx, env, c, pairs, isPersonal)
		})
	addCmd.Example = "  toolgate secrets set my-wiki-token\n  toolgate identities add wiki credentials.authorization=my-wiki-token --personal"
	authorizeCmd := newResourceCommand(loader, apiclient.Connections, "authorize CONNECTION", "Print the link with which you sign in to an OAuth connection",
		func(ctx context.Context, env *Env, c catalog.Connection) error {
			started, err := env.Client.Post[oauthclient.StartedAuthorization](ctx, "/api/tools/oauth/"+string(c.ID)+"/start", catalog.GrantSelector{AsCurrentUser: &isPersonal})
			return env.Term.PrintResult(started, err, func() { env.Term.Out.Printf("%s\n", started.AuthorizationURL) })
		})
	for _, cmd := range []*cobra.Command{addCmd, authorizeCmd} {
		cmd.Flags().BoolVar(&isPersonal, "personal", false, "the identity is yours, and not the organization's")
	}
	cmd := &cobra.Command{Use: "identities", Aliases: []string{"identity"}, Short: "Manage the upstream accounts that calls run as"}
	cmd.AddCommand(
		newResourceCommand(loader, apiclient.Connections, "list CONNECTION", "List a connection's identities", printIdentities), addCmd, authorizeCmd,
		newResourceCommand(loader, apiclient.Grants, "revoke ID", "Revoke an identity", func(ctx context.Context, env *Env, g catalog.Grant) error {
			return sendChange(ctx, env, http.MethodDelete, buildGrantPath(g), nil, "Revoked", string(g.ID))
		}),
		newResourceArgsCommand(loader, apiclient.Grants, "audience ID EMAIL...", "Set the members whose calls use a shared identity; 'all' selects everyone", cobra.MinimumNArgs(2), setAudience),
		newResourceArgsCommand(loader, apiclient.Grants, "delegate ID AGENT", "Let an agent use your personal identity", cobra.ExactArgs(2), delegateIdentity),
		newResourceArgsCommand(loader, apiclient.Grants, "undelegate ID AGENT", "End a delegation", cobra.ExactArgs(2), endDelegation),
	)
	return cmd
}

func buildGrantPath(g catalog.Grant) string {
	return apiclient.BuildConnectionPath(g.ConnectionID, "/grants/"+string(g.ID))
}

func printIdentities(ctx context.Context, env *Env, c catalog.Connection) error {
	list, err := env.Client.Get[catalog.GrantList](ctx, apiclient.BuildConnectionPath(c.ID, "/grants"))
	header := term.NewHeader("ID", "STATUS", "DEFAULT", "DELEGATIONS", "LAST USED", "AUDIENCE")
	return env.Term.PrintList(list.Grants, err, "There are no identities.", header, func(g catalog.Grant) term.Row {
		audience := "all members"
		if g.SubjectUserID != "" {
			audience = "personal: " + getUserName(ctx, env, g.SubjectUserID)
		} else if len(g.MemberUserIDs) > 0 {
			audience = term.FormatCount(len(g.MemberUserIDs), "member")
		}
		return term.Row{g.ID, colorStatus(g.Status), g.IsDefault, len(g.Delegations), formatOptionalDate(g.LastUsedAt), audience}
	})
}

func addIdentity(ctx context.Context, env *Env, c catalog.Connection, pairs []string, isPersonal bool) error {
	fields := catalog.GrantFields{Kind: "organization"}
	if isPersonal {
		fields.Kind = "user"
	}
	for _, pair := range pairs {
		credentialName, secretName, _ := strings.Cut(pair, "=")
		secret, err := apiclient.Secrets.Find(ctx, env.Company, secretName)
		if apiclient.GetError(err).Status != 0 {
			return err
		} else if err != nil { // the message omits pair, which may contain a secret's value
			return newExitError(exitUsage, "each argument must be CREDENTIAL=SECRET, where SECRET is the name of a secret from 'toolgate secrets list'")
		}
		fields.CredentialSecretRefs = append(fields.CredentialSecretRefs, catalog.SecretRef{SecretID: secret.ID, ConfigPath: credentialName})
	}
	grant, err := env.Client.Post[catalog.Grant](ctx, apiclient.BuildConnectionPath(c.ID, "/grants/installations"), fields)
	return env.Term.PrintResult(grant, err, func() { env.Term.Out.PrintSuccess("Added the identity %s", grant.ID) })
}

func setAudience(ctx context.Context, env *Env, g catalog.Grant, emails []string) (err error) {
	request := catalog.NewAudience{MemberUserIDs: []ids.UUID{}}
	if !slices.Equal(emails, []string{"all"}) {
		if request.MemberUserIDs, err = resolveUserIDs(ctx, env, emails); err != nil {
			return err
		}
	}
	return sendChange(ctx, env, http.MethodPut, buildGrantPath(g)+"/members", request, "Saved the audience of", string(g.ID))
}

func delegateIdentity(ctx context.Context, env *Env, g catalog.Grant, args []string) error {
	agentID, err := apiclient.Agents.ResolveID(ctx, env.Company, args[0])
	if err != nil {
		return err
	}
	return sendChange(ctx, env, http.MethodPost, buildGrantPath(g)+"/delegations", catalog.NewDelegation{AgentID: agentID}, "Delegated the identity to", args[0])
}

func endDelegation(ctx context.Context, env *Env, g catalog.Grant, args []string) error {
	agentID, err := apiclient.AllAgents.ResolveID(ctx, env.Company, args[0])
	if err != nil {
		return err
	}
	index := slices.IndexFunc(g.Delegations, func(d catalog.Delegation) bool { return d.AgentID == agentID })
	if index < 0 {
		return newExitError(exitError, "the identity is not delegated to %q", args[0])
	}
	return sendChange(ctx, env, http.MethodDelete, buildGrantPath(g)+"/delegations/"+string(g.Delegations[index].ID), nil, "Ended the delegation to", args[0])
}
