package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/rules"
)

func newBudgetsCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "budgets", Aliases: []string{"budget"}, Short: "Show the amounts used in the current window of each budget", Args: cobra.NoArgs,
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, _ []string) error {
			list, err := env.Client.Get[rules.BudgetUsageList](ctx, env.Company.BuildPath("/tools/budgets"))
			return env.Term.PrintResult(list.Budgets, err, func() { printBudgets(env.Term, list.Budgets) })
		}),
	}
}

func printBudgets(terminal *term.Terminal, budgets []rules.BudgetUsage) {
	if len(budgets) == 0 {
		terminal.Err.Printf("No budget is enabled.\n")
		return
	}
	rows := []term.Row{term.NewHeader("BUDGET", "FOR", "USED", "LIMIT", "REMAINING", "RESETS IN", "IF EXCEEDED")}
	for _, budget := range budgets {
		if len(budget.Buckets) == 0 {
			budget.Buckets = []rules.BudgetBucket{{Label: "-", Used: "0", Remaining: budget.Limit}}
		}
		if budget.Shadow {
			budget.Name += " (shadow mode)"
		}
		for _, bucket := range budget.Buckets {
			rows = append(rows, term.Row{
				term.Bold.Apply(budget.Name), bucket.Label, string(bucket.Used), string(budget.Limit), string(bucket.Remaining),
				term.FormatDuration(time.Until(budget.ResetsAt)), colorStatus(budget.OnExceeded.String()),
			})
		}
	}
	terminal.Out.PrintTable(rows)
}
