package cli

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	"github.com/spf13/cobra"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/platform/ids"
)

func newMembersCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "members", Aliases: []string{"member"}, Short: "Invite, change and remove members"}
	cmd.AddCommand(
		newListCommand(loader, apiclient.Members, "List the users of the company", "There are no members.", term.NewHeader("NAME", "EMAIL", "ROLE", "STATUS"),
			func(m identity.Member) term.Row {
				return term.Row{term.Bold.Apply(m.Name), derefString(m.Email), string(m.MembershipRole), colorStatus(m.Status)}
			}),
		newInviteCommand(loader), newMemberPermissionsCommand(loader),
		newUpdateCommand(loader, apiclient.Members, "update EMAIL", "Change a member's name, email address, role or status", buildMemberPath,
			fieldFlag{"name", "name", "the new `name`"}, fieldFlag{"email", "email", "the new email `address`, for a member who has no credentials"},
			memberRoleFlag, fieldFlag{"status", "status", "the `status`: active or suspended"}),
		newResourceCommand(loader, apiclient.Members, "reinvite EMAIL", "Replace the invitation link of a member who has never signed in",
			func(ctx context.Context, env *Env, m identity.Member) error {
				return createSignInLink(ctx, env, buildMemberPath(env, m)+"/invitation", apiclient.Fields{})
			}),
		newResourceCommand(loader, apiclient.Members, "reset-sign-in EMAIL", "Remove a member's credentials and personal identities, and print a one-time link",
			func(ctx context.Context, env *Env, m identity.Member) error {
				return createSignInLink(ctx, env, buildMemberPath(env, m)+"/sign-in-reset", apiclient.Fields{})
			}),
		newResourceCommand(loader, apiclient.Members, "remove EMAIL", "Archive a member, and end their tokens, signed-in clients and waiting calls", removeMember),
	)
	return cmd
}

func removeMember(ctx context.Context, env *Env, member identity.Member) error {
	removed, err := env.Client.FetchJSON[identity.Member](ctx, http.MethodDelete, buildMemberPath(env, member), nil)
	return env.Term.PrintResult(removed, err, func() {
		ended := removed.Ended
		env.Term.Out.PrintSuccess("Removed %s, and ended %s, %s and %s", term.Bold.Apply(removed.Name),
			term.FormatCount(len(ended.Tokens), "token"), term.FormatCount(len(ended.Clients), "client"), term.FormatCount(len(ended.Calls), "waiting call"))
		var rows []term.Row
		for _, token := range ended.Tokens {
			rows = append(rows, term.Row{string(token.Kind) + " token", token.Name, cmp.Or(token.GatewayName, token.AgentName)})
		}
		for _, client := range ended.Clients {
			rows = append(rows, term.Row{"client", client.Name, client.GatewayName})
		}
		for _, call := range ended.Calls {
			rows = append(rows, term.Row{"waiting call", call.Scope, call.InvocationID})
		}
		if len(rows) > 0 {
			env.Term.Out.PrintTable(rows)
		}
	})
}

func buildMemberPath(env *Env, member identity.Member) string {
	return env.Company.BuildPath("/members/" + string(member.ID))
}

var memberRoleFlag = fieldFlag{"role", "membershipRole", "the `role`: caller, viewer, operator, admin or owner"}

func newInviteCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "invite EMAIL", Short: "Invite a member, by default as an operator, and print their one-time link", Args: cobra.ExactArgs(1)}
	readFields := addFieldFlags(cmd, fieldFlag{"name", "name", "the member's `name` (default: the email address)"}, memberRoleFlag)
	cmd.Long = cmd.Short + ".\nAn instance admin can pass the ID of an existing user instead of EMAIL."
	cmd.RunE = loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
		fields := readFields()
		if _, err := ids.Parse(args[0]); err == nil {
			fields["userId"] = args[0]
		} else {
			fields["email"], fields["name"] = args[0], cmp.Or(fields["name"], args[0])
		}
		return createSignInLink(ctx, env, env.Company.BuildPath("/members"), fields)
	})
	return cmd
}

// createSignInLink posts fields to path, and writes only the response's link to stdout.
func createSignInLink(ctx context.Context, env *Env, path string, fields apiclient.Fields) error {
	invited, err := env.Client.Post[identity.InvitedMember](ctx, path, fields)
	return env.Term.PrintResult(invited, err, func() {
		if invited.InviteURL == "" {
			env.Term.Err.PrintSuccess("Added %s", term.Bold.Apply(invited.Name))
			return
		}
		env.Term.Err.PrintSuccess("Send this link to %s. It can be used once, and expires in seven days", term.Bold.Apply(invited.Name))
		env.Term.Out.Printf("%s\n", invited.InviteURL)
	})
}

func newMemberPermissionsCommand(loader *envLoader) *cobra.Command {
	var addedKeys, removedKeys []string
	cmd := newResourceCommand(loader, apiclient.Members, "permissions EMAIL", "Show or change a member's permissions", func(ctx context.Context, env *Env, member identity.Member) error {
		if len(addedKeys)+len(removedKeys) > 0 {
			grants, err := editGrants(member.Grants, addedKeys, removedKeys)
			if err != nil {
				return err
			}
			if member, err = env.Client.FetchJSON[identity.Member](ctx, http.MethodPatch, buildMemberPath(env, member)+"/permissions", identity.NewGrants{Grants: grants}); err != nil {
				return err
			}
		}
		return env.Term.PrintList(member.Grants, nil, "The member has only the permissions of their role.", term.NewHeader("PERMISSION", "SCOPE", "RESTRICTION"), func(g identity.Grant) term.Row {
			return term.Row{term.Bold.Apply(string(g.PermissionKey)), term.FormatJSON(g.Scope), member.GetRestriction(g.PermissionKey)}
		})
	})
	cmd.Flags().StringSliceVar(&addedKeys, "add", nil, "permission `keys` to grant, such as tools:view_audit")
	cmd.Flags().StringSliceVar(&removedKeys, "remove", nil, "permission `keys` to remove")
	return cmd
}

// editGrants returns grants without removedKeys and with addedKeys. A key that is already granted retains its scope.
func editGrants(grants []identity.Grant, addedKeys, removedKeys []string) ([]identity.Grant, error) {
	hasKey := func(key string) func(identity.Grant) bool {
		return func(g identity.Grant) bool { return string(g.PermissionKey) == key }
	}
	for _, key := range removedKeys {
		if !slices.ContainsFunc(grants, hasKey(key)) {
			return nil, newExitError(exitError, "the member has no permission %q", key)
		}
		grants = slices.DeleteFunc(grants, hasKey(key))
	}
	for _, key := range addedKeys {
		if !slices.ContainsFunc(grants, hasKey(key)) {
			grants = append(grants, identity.Grant{PermissionKey: access.Permission(key)})
		}
	}
	return grants, nil
}
