package cli

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	"github.com/spf13/cobra"

	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/platform/ids"
)

func newGroupsCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "groups", Aliases: []string{"group"}, Short: "Manage groups and their members"}
	cmd.AddCommand(
		newListCommand(loader, apiclient.Groups, "List the groups", "There are no groups.", term.NewHeader("NAME", "MEMBERS", "CLAIM VALUE"),
			func(g identity.Group) term.Row {
				return term.Row{term.Bold.Apply(g.Name), g.MemberCount, derefString(g.ClaimValue)}
			}),
		newResourceCommand(loader, apiclient.Groups, "show GROUP", "Show a group's members, and the rules that use it", showGroup),
		newCreateGroupCommand(loader), newUpdateGroupCommand(loader),
		newResourceCommand(loader, apiclient.Groups, "delete GROUP", "Delete a group that no rule or gateway uses", deleteGroup),
		newGroupMembersCommand(loader, "add GROUP EMAIL...", "Add members to a group", addGroupMembers),
		newGroupMembersCommand(loader, "remove GROUP EMAIL...", "Remove manually added members from a group", removeGroupMembers),
	)
	return cmd
}

func buildGroupPath(env *Env, group identity.Group) string {
	return env.Company.BuildPath("/groups/" + string(group.ID))
}

// getGroupName returns the name of the group id, or id if the lookup fails.
func getGroupName(ctx context.Context, env *Env, id ids.UUID) string {
	group, _ := apiclient.Groups.Find(ctx, env.Company, string(id)) // zero on error
	return cmp.Or(group.Name, string(id))
}

func showGroup(ctx context.Context, env *Env, group identity.Group) error {
	members, err := apiclient.Members.List(ctx, env.Company)
	if err != nil {
		return err
	}
	detail, err := env.Client.Get[identity.GroupDetail](ctx, buildGroupPath(env, group))
	return env.Term.PrintResult(detail, err, func() {
		rows := []term.Row{term.NewField("Name", term.Bold.Apply(detail.Name))}
		if detail.ClaimValue != nil {
			rows = append(rows, term.NewField("Claim value", *detail.ClaimValue))
		}
		for _, use := range detail.UsedBy {
			rows = append(rows, term.NewField("Used by", use.Kind+" "+use.Name))
		}
		for _, member := range members {
			if _, name := apiclient.Members.Identify(member); slices.Contains(detail.ClaimUserIDs, member.UserID) {
				rows = append(rows, term.NewField("Member by claim", name))
			} else if slices.Contains(detail.MemberUserIDs, member.UserID) {
				rows = append(rows, term.NewField("Member", name))
			}
		}
		env.Term.Out.PrintFields(rows)
	})
}

func registerGroupFlags(cmd *cobra.Command) {
	cmd.Flags().String("description", "", "what the group is for")
	cmd.Flags().String("claim-value", "", "also include each user whose OIDC groups claim contains this `value`")
}

// readGroupFlags returns the API fields whose flags are set. An empty value is null, which clears its field.
func readGroupFlags(cmd *cobra.Command) map[string]*string {
	fields := map[string]*string{}
	for name, field := range map[string]string{"name": "name", "description": "description", "claim-value": "claimValue"} {
		if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed {
			fields[field] = nil
			if value := flag.Value.String(); value != "" {
				fields[field] = &value
			}
		}
	}
	return fields
}

func newCreateGroupCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{
		Use: "create NAME [EMAIL...]", Short: "Create a group", Args: cobra.MinimumNArgs(1),
		Example: "  toolgate groups create Engineering --claim-value engineering\n  toolgate groups create Approvers approver@example.com",
	}
	cmd.RunE = loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
		userIDs, err := resolveUserIDs(ctx, env, args[1:])
		if err != nil {
			return err
		}
		flags := readGroupFlags(cmd)
		fields := identity.GroupFields{Name: args[0], Description: flags["description"], ClaimValue: flags["claimValue"], MemberUserIDs: userIDs}
		group, err := env.Client.Post[identity.Group](ctx, env.Company.BuildPath("/groups"), fields)
		return printGroupResult(env, "Created", group, err)
	})
	registerGroupFlags(cmd)
	return cmd
}

func newUpdateGroupCommand(loader *envLoader) *cobra.Command {
	var cmd *cobra.Command
	cmd = newResourceCommand(loader, apiclient.Groups, "update GROUP", "Change a group's name, description or claim value", func(ctx context.Context, env *Env, group identity.Group) error {
		group, err := env.Client.FetchJSON[identity.Group](ctx, http.MethodPatch, buildGroupPath(env, group), readGroupFlags(cmd))
		return printGroupResult(env, "Saved", group, err)
	})
	registerGroupFlags(cmd)
	cmd.Flags().String("name", "", "the new `name`")
	cmd.MarkFlagsOneRequired("name", "description", "claim-value")
	return cmd
}

func deleteGroup(ctx context.Context, env *Env, group identity.Group) error {
	group, err := env.Client.FetchJSON[identity.Group](ctx, http.MethodDelete, buildGroupPath(env, group), nil)
	return printGroupResult(env, "Deleted", group, err)
}

// newGroupMembersCommand returns a command whose arguments are a group and users. It calls change with the group's path.
func newGroupMembersCommand(loader *envLoader, usage, help string, change func(ctx context.Context, env *Env, groupPath string, userIDs []ids.UUID) (identity.Group, error)) *cobra.Command {
	return &cobra.Command{
		Use: usage, Short: help, Args: cobra.MinimumNArgs(2), ValidArgsFunction: completeFirstArg(completeNames(loader, apiclient.Groups)),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error {
			group, err := apiclient.Groups.Find(ctx, env.Company, args[0])
			if err != nil {
				return err
			}
			userIDs, err := resolveUserIDs(ctx, env, args[1:])
			if err != nil {
				return err
			}
			group, err = change(ctx, env, buildGroupPath(env, group), userIDs)
			return printGroupResult(env, "Saved", group, err)
		}),
	}
}

func addGroupMembers(ctx context.Context, env *Env, groupPath string, userIDs []ids.UUID) (identity.Group, error) {
	return env.Client.Post[identity.Group](ctx, groupPath+"/members", identity.NewGroupMembers{UserIDs: userIDs})
}

func removeGroupMembers(ctx context.Context, env *Env, groupPath string, userIDs []ids.UUID) (group identity.Group, err error) {
	for _, id := range userIDs {
		if group, err = env.Client.FetchJSON[identity.Group](ctx, http.MethodDelete, groupPath+"/members/"+string(id), nil); err != nil {
			return group, err
		}
		if slices.Contains(group.ClaimUserIDs, id) {
			env.Term.Err.PrintWarning("%s is still a member, because the identity provider lists them in the group", getUserName(ctx, env, id))
		}
	}
	return group, nil
}

// resolveUserIDs returns the user ID of each email address or ID in names.
func resolveUserIDs(ctx context.Context, env *Env, names []string) (userIDs []ids.UUID, err error) {
	members, err := apiclient.Members.List(ctx, env.Company)
	for i := 0; i < len(names) && err == nil; i++ {
		var member identity.Member
		member, err = apiclient.FindUnique(apiclient.Members.Kind, names[i], members, apiclient.Members.Identify)
		userIDs = append(userIDs, member.UserID)
	}
	return userIDs, err
}

func printGroupResult(env *Env, verb string, group identity.Group, err error) error {
	return env.Term.PrintResult(group, err, func() {
		env.Term.Out.PrintSuccess("%s the group %s, with %s", verb, term.Bold.Apply(group.Name), term.FormatCount(group.MemberCount, "member"))
	})
}
