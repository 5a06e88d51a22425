package cli

import (
	"context"
	"encoding/json/v2"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// activeTrustRules identifies a rule by the ID suffix that the list shows, since names are not unique.
var activeTrustRules = apiclient.Resource[rules.Policy]{
	Kind:     "active trust rule",
	Identify: func(p rules.Policy) (ids.UUID, string) { return p.ID, shortenID(p.ID) },
	List: func(ctx context.Context, c apiclient.Company) ([]rules.Policy, error) {
		list, err := c.Client.Get[rules.TrustRuleList](ctx, c.BuildPath("/tools/trust-rules"))
		return slices.DeleteFunc(list.TrustRules, func(p rules.Policy) bool { return !p.Enabled }), err
	},
}

func newTrustCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{Use: "trust", Short: "List and revoke the trust rules that allow calls without approval"}
	cmd.AddCommand(&cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the active trust rules", Args: cobra.NoArgs, RunE: loader.wrapCommand(listTrustRules),
	}, newResourceCommand(loader, activeTrustRules, "revoke ID", "Revoke a trust rule", revokeTrustRule))
	return cmd
}

func listTrustRules(ctx context.Context, env *Env, _ []string) error {
	trustRules, err := activeTrustRules.List(ctx, env.Company)
	agentNames := map[ids.UUID]string{}
	agents, _ := apiclient.Agents.List(ctx, env.Company) // the names are optional
	for _, agent := range agents {
		agentNames[agent.ID] = agent.Name
	}
	return env.Term.PrintList(trustRules, err, "No trust rule is active.", term.NewHeader("ID", "NAME", "CALLER", "USES", "EXPIRES IN"), func(p rules.Policy) term.Row {
		var config policy.TrustConfig
		var selectors rules.TrustSelectors
		_, _ = json.Unmarshal(p.Config, &config), json.Unmarshal(p.Selectors, &selectors) // the server has validated both
		caller, expiry := "a gateway's client", "never"
		if name, found := agentNames[selectors.AgentID]; found {
			caller = name
		}
		if expiresAt := config.TrustRule.ExpiresAt; expiresAt != nil {
			expiry = term.FormatDuration(time.Until(*expiresAt))
		}
		return term.Row{shortenID(p.ID), term.Bold.Apply(p.Name), caller, config.TrustRule.HitCount, expiry}
	})
}

func revokeTrustRule(ctx context.Context, env *Env, p rules.Policy) error {
	revoked, err := env.Client.Post[rules.Policy](ctx, env.Company.BuildPath("/tools/trust-rules/"+string(p.ID)+"/revoke"), rules.RevokeRequest{})
	return env.Term.PrintResult(revoked, err, func() { env.Term.Out.PrintSuccess("Revoked %s", revoked.Name) })
}

func printRememberedUntil(out *term.Writer, r approval.Request) {
	if r.RememberedUntil != nil {
		out.Printf("This caller can call the tool without that approval until %s. 'toolgate policy trust list' shows the rule.\n", r.RememberedUntil.Local().Format(time.DateTime))
	}
}
