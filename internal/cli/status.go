package cli

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/execution/notify"
	"toolgate/internal/management/alerts"
	"toolgate/internal/policy"
)

// maxPendingCount limits the number of pending requests that fetchStatus reads.
const maxPendingCount = 1000

type instanceStatus struct {
	URL              string                    `json:"url"`
	Status           string                    `json:"status"`
	Reason           string                    `json:"reason,omitzero"`
	Warnings         []healthWarning           `json:"warnings,omitempty"`
	User             identity.User             `json:"user"`
	Company          identity.Company          `json:"company"`
	PendingApprovals int                       `json:"pendingApprovals"`
	Connections      []catalog.Connection      `json:"connections"`
	AppAlerts        []alerts.ConnectionAlerts `json:"attention"`
	ExpiringTokens   []alerts.ExpiringToken    `json:"expiringTokens"`
	Channels         []notify.Channel          `json:"channels"`
	PolicyWarnings   []policy.Warning          `json:"policyWarnings"`
}

type healthWarning struct {
	Code   string `json:"code"`
	Reason string `json:"reason"`
}

func newStatusCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "status", Short: "Show the instance's health, connections and alerts", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			status, err := fetchStatus(ctx, env)
			if err = env.Term.PrintResult(status, err, func() { printStatus(env.Term.Out, status) }); err == nil && status.Status != "ok" {
				return newSilentExitError(exitUnavailable)
			}
			return err
		}),
	}
}

func fetchStatus(ctx context.Context, env *Env) (s instanceStatus, err error) {
	s.URL, s.Company = env.Client.URL, env.Company.Company
	health, err := env.Client.Send(ctx, http.MethodGet, "/api/health", nil) // the body of a 503 is also used: it contains the reason
	if err != nil {
		return s, cmp.Or(ctx.Err(), err)
	}
	var errs [7]error
	errs[0] = json.Unmarshal(health.Body, &s)
	s.User, errs[1] = env.Client.Get[identity.User](ctx, "/api/me")
	s.Connections, errs[2] = apiclient.Connections.List(ctx, env.Company)
	pending, _, err := env.Company.ListRequests(ctx, "pending", "", maxPendingCount)
	s.PendingApprovals, errs[3] = len(pending), err
	report, err := env.Client.Get[alerts.Report](ctx, env.Company.BuildPath("/tools/apps/attention"))
	if s.AppAlerts, s.ExpiringTokens = report.Apps, report.ExpiringTokens; apiclient.GetError(err).Code != "apps_disabled" {
		errs[4] = err
	}
	if s.Channels, err = apiclient.Channels.List(ctx, env.Company); apiclient.GetError(err).Status != http.StatusForbidden { // only admins can list channels
		errs[5] = err
	}
	found, err := env.Client.Get[rules.WarningList](ctx, env.Company.BuildPath("/tools/policies/warnings"))
	s.PolicyWarnings, errs[6] = found.Warnings, err
	return s, cmp.Or(errs[:]...)
}

func printStatus(out *term.Writer, s instanceStatus) {
	health := colorStatus(s.Status)
	if s.Reason != "" {
		health = term.Red.Apply(s.Status + ": " + s.Reason)
	}
	pending := term.Plain.Apply("none")
	switch {
	case s.PendingApprovals == maxPendingCount:
		pending = term.Yellow.Apply(fmt.Sprintf("%d calls or more", maxPendingCount))
	case s.PendingApprovals > 0:
		pending = term.Yellow.Apply(term.FormatCount(s.PendingApprovals, "call") + "; see 'toolgate approvals list'")
	}
	out.PrintFields([]term.Row{
		term.NewField("Instance", s.URL), term.NewField("Health", health), term.NewField("Company", s.Company.Name),
		term.NewField("User", s.User.Name), term.NewField("Pending", pending),
	})
	rows := []term.Row{term.NewHeader("CONNECTION", "TRANSPORT", "STATUS", "HEALTH", "NAME")}
	for _, c := range s.Connections {
		if c.Status == "active" && !c.Enabled {
			c.Status = "disabled"
		}
		if c.Sandbox == "off" {
			c.Transport += " (sandbox off)"
		}
		rows = append(rows, term.Row{term.Bold.Apply(c.Key), c.Transport, colorStatus(c.Status), colorStatus(c.HealthStatus), c.Name})
	}
	out.Printf("\n")
	out.PrintTable(rows)
	printAlerts(out, s)
}

func printAlerts(out *term.Writer, s instanceStatus) {
	rows := []term.Row{term.NewHeader("ALERT SOURCE", "COUNT", "REASON")}
	for _, warning := range s.Warnings {
		rows = append(rows, term.Row{term.Bold.Apply("This instance"), 1, warning.Reason})
	}
	for _, app := range s.AppAlerts {
		for _, alert := range app.Alerts {
			rows = append(rows, term.Row{term.Bold.Apply(app.Connection.Key), alert.Count, alert.Message})
		}
	}
	for _, warning := range s.PolicyWarnings {
		rows = append(rows, term.Row{term.Bold.Apply("Policy"), 1, warning.Message})
	}
	for _, token := range s.ExpiringTokens {
		rows = append(rows, term.Row{term.Bold.Apply(token.GatewayName), 1, "The token " + token.Name + " expires in " + term.FormatDuration(time.Until(token.ExpiresAt))})
	}
	for _, channel := range s.Channels {
		if problem := channel.DescribeProblem(); problem != "" {
			rows = append(rows, term.Row{term.Bold.Apply(channel.Name), max(1, channel.PendingCount+channel.FailedCount), problem})
		}
	}
	if len(rows) > 1 {
		out.Printf("\n")
		out.PrintFields(rows)
	}
}
