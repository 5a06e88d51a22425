package cli

import (
	"context"
	"net/http"
	"strconv"

	"github.com/spf13/cobra"

	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/execution/treasury"
)

func newCompaniesCommand(loader *envLoader) *cobra.Command {
	listCmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List your companies", Args: cobra.NoArgs,
		RunE: loader.wrapInstanceCommand(func(ctx context.Context, env *Env, _ []string) error {
			companies, err := env.Client.Get[[]identity.Company](ctx, "/api/companies")
			return env.Term.PrintList(companies, err, "You belong to no company.", term.NewHeader("ID", "STATUS", "APPROVERS", "NAME"), func(c identity.Company) term.Row {
				return term.Row{c.ID, colorStatus(c.Status), c.Approvers, term.Bold.Apply(c.Name)}
			})
		}),
	}
	createCmd := &cobra.Command{
		Use: "create NAME", Short: "Create a company, as an instance admin", Args: cobra.ExactArgs(1),
		RunE: loader.wrapInstanceCommand(func(ctx context.Context, env *Env, args []string) error {
			return sendChange(ctx, env, http.MethodPost, "/api/companies", apiclient.Fields{"name": args[0]}, "Created the company", args[0])
		}),
	}
	updateCmd := &cobra.Command{Use: "update", Short: "Change the selected company's settings", Args: cobra.NoArgs}
	readFields := addFieldFlags(updateCmd, fieldFlag{"name", "name", "the new `name`"}, fieldFlag{"approvers", "approvers", "`who` can approve: members or admins"},
		fieldFlag{"status", "status", "the `status`: active, archived, or paused, which denies every call"})
	updateCmd.MarkFlagsOneRequired("name", "approvers", "status")
	updateCmd.RunE = loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
		return sendChange(ctx, env, http.MethodPatch, env.Company.BuildPath(""), readFields(), "Saved", env.Company.Name)
	})
	cmd := &cobra.Command{Use: "companies", Aliases: []string{"company"}, Short: "List, create and change companies"}
	cmd.AddCommand(listCmd, createCmd, updateCmd)
	return cmd
}

func newWalletsCommand(loader *envLoader) *cobra.Command {
	listCmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the wallets", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			list, err := env.Client.Get[treasury.WalletList](ctx, env.Company.BuildPath("/treasury/wallets"))
			return env.Term.PrintList(list.Wallets, err, "There are no wallets.", term.NewHeader("OWNER", "TYPE", "BALANCE"), func(w treasury.Wallet) term.Row {
				return term.Row{w.OwnerID, w.OwnerType, w.Balance}
			})
		}),
	}
	creditCmd := newResourceArgsCommand(loader, apiclient.Members, "credit EMAIL AMOUNT", "Add coins to a member's wallet", cobra.ExactArgs(2),
		func(ctx context.Context, env *Env, member identity.Member, args []string) error {
			amount, err := strconv.ParseInt(args[0], 10, 64)
			if err != nil {
				return newExitError(exitUsage, "AMOUNT must be an integer, not %q", args[0])
			}
			return sendChange(ctx, env, http.MethodPost, env.Company.BuildPath("/treasury/credits"), treasury.NewCredit{UserID: member.UserID, Amount: amount}, "Credited", member.Name)
		})
	cmd := &cobra.Command{Use: "wallets", Aliases: []string{"wallet"}, Short: "List and credit the treasury's wallets"}
	cmd.AddCommand(listCmd, creditCmd)
	return cmd
}
