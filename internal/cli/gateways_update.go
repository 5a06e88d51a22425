package cli

import (
	"context"
	"net/http"
	"slices"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/ids"
)

// gatewayPatch omits the fields that no flag sets, so that it does not undo a concurrent change of them.
type gatewayPatch struct {
	MaxToolNameLength int `json:"maxToolNameLength,omitzero"`
	AuthConfig        struct {
		SignIn struct {
			Enabled         *bool       `json:"enabled,omitzero"`
			AllowedUserIDs  *[]ids.UUID `json:"allowedUserIds,omitzero"`
			AllowedGroupIDs *[]ids.UUID `json:"allowedGroupIds,omitzero"`
		} `json:"signIn"`
	} `json:"authConfig"`
}

// listEdit holds the names to add to a list, and to remove from it.
type listEdit struct{ added, removed []string }

// applyListEdit returns the edited list, or nil if edit is empty.
func applyListEdit[T any](ctx context.Context, env *Env, resource apiclient.Resource[T], edit listEdit, current []ids.UUID) (*[]ids.UUID, error) {
	if len(edit.added)+len(edit.removed) == 0 {
		return nil, nil
	}
	for i, name := range slices.Concat(edit.added, edit.removed) {
		id, err := resource.ResolveID(ctx, env.Company, name)
		switch {
		case err != nil:
			return nil, err
		case i >= len(edit.added):
			current = slices.DeleteFunc(current, func(listed ids.UUID) bool { return listed == id })
		case !slices.Contains(current, id):
			current = append(current, id)
		}
	}
	return &current, nil
}

func newUpdateGatewayCommand(loader *envLoader) *cobra.Command {
	var patch gatewayPatch
	var signIn string
	var users, groups listEdit
	cmd := newResourceCommand(loader, apiclient.Gateways, "update GATEWAY", "Change who can sign in to a gateway, or how it names its tools",
		func(ctx context.Context, env *Env, g gateway.Detail) (err error) {
			signInPatch, current := &patch.AuthConfig.SignIn, g.AuthConfig.SignIn
			if signIn != "" {
				signInPatch.Enabled = new(signIn == "on")
			}
			if signInPatch.AllowedUserIDs, err = applyListEdit(ctx, env, apiclient.Members, users, current.AllowedUserIDs); err != nil {
				return err
			}
			if signInPatch.AllowedGroupIDs, err = applyListEdit(ctx, env, apiclient.Groups, groups, current.AllowedGroupIDs); err != nil {
				return err
			}
			updated, err := env.Client.FetchJSON[gateway.Detail](ctx, http.MethodPatch, env.Company.BuildGatewayPath("/gateways/"+string(g.ID)), patch)
			return env.Term.PrintResult(updated, err, func() {
				env.Term.Out.Printf("%s lists tool names of at most %d characters.\nSign-in: %s.\n",
					term.Bold.Apply(updated.Name), updated.MaxToolNameLength, describeSignIn(updated.AuthConfig))
			})
		})
	flags := cmd.Flags()
	flags.IntVar(&patch.MaxToolNameLength, "max-tool-name-length", 0, "shorten listed tool names to this `length`, from 24 to 64")
	addEnumFlag(cmd, &signIn, "sign-in", "", "", "whether clients can sign in at Toolgate", "on", "off")
	flags.StringArrayVar(&users.added, "allow-user", nil, "allow the member with this `email` address to sign in")
	flags.StringArrayVar(&users.removed, "remove-user", nil, "remove the member with this `email` address from the allowed users")
	flags.StringArrayVar(&groups.added, "allow-group", nil, "allow the members of this `group` to sign in")
	flags.StringArrayVar(&groups.removed, "remove-group", nil, "remove this `group` from the allowed groups")
	cmd.MarkFlagsOneRequired("max-tool-name-length", "sign-in", "allow-user", "remove-user", "allow-group", "remove-group")
	return cmd
}

// describeSignIn summarizes who can sign in to a gateway.
func describeSignIn(auth gateway.AuthConfig) string {
	switch {
	case auth.OAuth.Enabled:
		return "external issuer"
	case !auth.SignIn.Enabled:
		return "off"
	}
	description := "admins"
	if count := len(auth.SignIn.AllowedGroupIDs); count > 0 {
		description += ", " + term.FormatCount(count, "group")
	}
	if count := len(auth.SignIn.AllowedUserIDs); count > 0 {
		description += ", " + term.FormatCount(count, "user")
	}
	return description
}
