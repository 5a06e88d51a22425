package cli

import (
	"context"
	"net/http"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
)

// reviewFlags are the flags of the tools command that change a catalog entry.
type reviewFlags struct{ acceptedHash, rejectedHash, risk string }

func (f *reviewFlags) registerFlags(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.acceptedHash, "accept", "", "accept the new or changed TOOL, if its version is still this `hash`")
	cmd.Flags().StringVar(&f.rejectedHash, "reject", "", "block the new or changed TOOL and end its review, if its version is still this `hash`")
	cmd.Flags().StringVar(&f.risk, "risk", "", "override the risk `level` of TOOL; auto removes the override")
	cmd.MarkFlagsMutuallyExclusive("accept", "reject", "risk")
}

// showOrReviewEntry applies review to the catalog entry name, or prints the entry if review is zero.
func showOrReviewEntry(ctx context.Context, env *Env, name string, review reviewFlags) error {
	entry, err := env.Company.FindEntry(ctx, name)
	switch path := "/api/tool-catalog-entries/" + string(entry.ID); {
	case err != nil:
	case review.acceptedHash != "":
		entry, err = env.Client.FetchJSON[catalog.Entry](ctx, http.MethodPatch, path, apiclient.Fields{"acceptVersionHash": review.acceptedHash})
		return env.Term.PrintResult(entry, err, func() { env.Term.Err.PrintSuccess("Accepted %s", term.Bold.Apply(entry.Scope)) })
	case review.rejectedHash != "":
		return sendChange(ctx, env, http.MethodPost, path+"/reject", apiclient.Fields{"versionHash": review.rejectedHash}, "Rejected and blocked", entry.Scope)
	case review.risk == "auto":
		return sendChange(ctx, env, http.MethodPatch, path, map[string]*string{"riskLevel": nil}, "Removed the risk override of", entry.Scope)
	case review.risk != "":
		return sendChange(ctx, env, http.MethodPatch, path, apiclient.Fields{"riskLevel": review.risk}, "Saved the risk of", entry.Scope)
	}
	return env.Term.PrintResult(entry, err, func() {
		if printEntry(env.Term.Out, entry); getReviewStatus(entry) != "ok" {
			env.Term.Err.Printf("\nTo accept this version, repeat the command with --accept %s\nTo block it, use --reject instead.\n", entry.VersionHash)
		}
	})
}

// warnAboutUnlistedReviews reports the entries that await review and that the tool list omits.
func warnAboutUnlistedReviews(out *term.Writer, entries []toolWithAccess) {
	pendingCount := 0
	for _, entry := range entries {
		if !entry.IsTool() && getReviewStatus(entry.Entry) != "ok" {
			pendingCount++
		}
	}
	if pendingCount > 0 {
		out.PrintWarning("Instructions, resources or prompts await review (%d); 'toolgate tools --all' lists them.", pendingCount)
	}
}
