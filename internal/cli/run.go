package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/launch"
	"toolgate/internal/cli/term"
	"toolgate/internal/management/reporting"
	"toolgate/internal/management/sandboxedrun"
	"toolgate/internal/platform/sandbox"
)

// runRequestTimeout bounds each request that `toolgate run` sends after it has started the command.
const runRequestTimeout = 30 * time.Second

// runOptions are the flags of `toolgate run`.
type runOptions struct {
	client, gateway    string
	readOnly, writable []string
	allowedPorts       []uint
	defaultDataDir     string
}

func newRunCommand(loader *envLoader) *cobra.Command {
	options := runOptions{defaultDataDir: loader.host.DataDir}
	cmd := &cobra.Command{
		Use: "run [flags] -- COMMAND [ARGUMENT...]", Short: "Start a coding agent in a sandbox, with its tools subject to your rules", Args: cobra.MinimumNArgs(1),
		Example: "  toolgate run -- claude\n  toolgate run --read-only ~/.aws -- codex exec 'Fix the tests'",
		RunE:    loader.wrapCommand(options.runCommand),
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.StringVar(&options.client, "client", "", "`name` of the client that COMMAND starts: "+strings.Join(launch.ListClientNames(), ", ")+" (default: detected from COMMAND)")
	flags.StringVar(&options.gateway, "gateway", "", "`name` of the gateway whose tools the agent gets (default: toolgate, if it exists)")
	flags.StringArrayVar(&options.readOnly, "read-only", nil, "`path` that the agent may read, such as a credential store; repeatable")
	flags.StringArrayVar(&options.writable, "writable", nil, "`path` that the agent may read and write; repeatable")
	flags.UintSliceVar(&options.allowedPorts, "allow-port", nil, "TCP `port` to unblock, if Toolgate's PostgreSQL uses it and requires credentials; repeatable")
	return cmd
}

func (o *runOptions) runCommand(ctx context.Context, env *Env, command []string) error {
	client, err := launch.SelectClient(o.client, command)
	if err != nil {
		return newExitError(exitUsage, "%v", err)
	}
	// From here on, a signal must not end this process before it has finished the run.
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, launch.ForwardedSignals...)
	defer signal.Stop(signals)

	run, err := startSandboxedRun(ctx, env, client, cmp.Or(o.gateway, "toolgate"))
	if err != nil {
		return err
	}
	runPath := env.Company.BuildPath("/tools/sandboxed-runs/" + string(run.RunID))
	renewalCtx, stopRenewal := context.WithCancel(context.WithoutCancel(ctx))
	go renewRunTokens(renewalCtx, func(ctx context.Context) error {
		_, err := env.Client.Fetch(ctx, http.MethodPost, runPath+"/renew", apiclient.Fields{})
		return err
	})
	exitCode, err := o.launchCommand(ctx, env, client, command, run, signals)
	stopRenewal()

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), runRequestTimeout)
	defer cancel()
	status := "succeeded"
	if err != nil || exitCode != 0 {
		status = "failed"
	}
	_, finishErr := env.Client.Fetch(ctx, http.MethodPost, runPath+"/finish", apiclient.Fields{"status": status})
	if finishErr != nil {
		env.Term.Err.PrintWarning("The run %s was not finished: %v. Its tokens expire within %.0f minutes", run.RunID, finishErr, sandboxedrun.TokenLifetime.Minutes())
	} else if err == nil {
		printRunSummary(ctx, env, run)
	}
	return cmp.Or(err, newSilentExitError(exitCode))
}

// startSandboxedRun also enables the built-in application for the client's tools. Only an admin may do that, so a 403 is ignored.
func startSandboxedRun(ctx context.Context, env *Env, client *launch.Client, gatewayName string) (run sandboxedrun.SandboxedRun, err error) {
	if client.HasHooks() {
		_, err = env.Client.Fetch(ctx, http.MethodPost, env.Company.BuildPath("/tools/coding-agent/enable"), apiclient.Fields{})
		if err != nil && apiclient.GetError(err).Status != http.StatusForbidden {
			return run, err
		}
	} else {
		env.Term.Err.PrintWarning("The command is sandboxed, but rules do not apply to its built-in tools. If it starts a supported client, pass --client")
	}
	return env.Client.Post[sandboxedrun.SandboxedRun](ctx, env.Company.BuildPath("/tools/sandboxed-runs"), sandboxedrun.NewSandboxedRun{AgentName: client.Name, GatewayName: gatewayName})
}

func (o *runOptions) launchCommand(ctx context.Context, env *Env, client *launch.Client, command []string, run sandboxedrun.SandboxedRun, signals <-chan os.Signal) (exitCode int, err error) {
	request := launch.Request{
		Client: client, Command: command, UserKey: env.Client.Key, Signals: signals, Warn: env.Term.Err.PrintWarning,
		URL: env.Client.URL, Token: run.Token, GatewayToken: run.GatewayToken,
		Grants: sandbox.Grants{ReadOnly: o.readOnly, Writable: o.writable}, Protection: sandbox.Protection{Services: run.Protection.Services},
	}
	if run.GatewayPath != "" {
		request.GatewayURL = env.Client.URL + run.GatewayPath
	} else if o.gateway != "" {
		return 0, newExitError(exitAuth, "the gateway %q does not exist, is not active, or does not allow you to sign in", o.gateway)
	}
	for _, port := range o.allowedPorts {
		if port != uint(uint16(port)) {
			return 0, newExitError(exitUsage, "--allow-port is %d; the maximum is 65535", port)
		}
		request.Grants.AllowedPorts = append(request.Grants.AllowedPorts, uint16(port))
	}
	if hostname, _ := os.Hostname(); hostname == run.Protection.Hostname {
		request.Protection.SecretPaths, request.Protection.ProgramPaths = run.Protection.SecretPaths, run.Protection.ProgramPaths
	}
	loginPath, err := getLoginPath()
	if err != nil {
		return 0, err
	}
	request.Protection.SecretPaths = append(request.Protection.SecretPaths, env.dataDir, o.defaultDataDir, filepath.Dir(loginPath))
	return launch.Run(ctx, request)
}

// renewRunTokens renews the run's tokens until ctx ends. It compares wall-clock times, because timers stop while the host is suspended.
func renewRunTokens(ctx context.Context, requestRenewal func(context.Context) error) {
	for renewedAt := time.Now().Round(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(2 * time.Second):
		}
		if time.Since(renewedAt).Abs() > sandboxedrun.TokenLifetime/3 {
			requestCtx, cancel := context.WithTimeout(ctx, runRequestTimeout)
			if requestRenewal(requestCtx) == nil {
				renewedAt = time.Now().Round(0)
			}
			cancel()
		}
	}
}

// printRunSummary prints the number of the run's calls for each tool and status to standard error.
func printRunSummary(ctx context.Context, env *Env, run sandboxedrun.SandboxedRun) {
	type callGroup struct{ tool, status string }
	counts, callCount := map[callGroup]int{}, 0
	for cursor := new(""); cursor != nil; {
		page, err := env.Client.Get[reporting.RunDecisions](ctx, env.Company.BuildPath("/tools/runs/"+string(run.RunID)+"/decisions?cursor="+url.QueryEscape(*cursor)))
		if err != nil {
			env.Term.Err.PrintWarning("The calls of the run %s could not be listed: %v", run.RunID, err)
			return
		}
		for _, decision := range page.Decisions {
			status := decision.Invocation.GetDisplayStatus()
			if decision.ActionRequest != nil {
				status += " (required approval)"
			}
			counts[callGroup{decision.Invocation.ToolName, status}]++
		}
		callCount, cursor = callCount+len(page.Decisions), page.NextCursor
	}
	env.Term.Err.Printf("Toolgate run %s ended. Tool calls: %d\n", run.RunID, callCount)
	rows := []term.Row{term.NewHeader("CALLS", "STATUS", "TOOL")}
	for _, group := range slices.SortedFunc(maps.Keys(counts), func(a, b callGroup) int { return cmp.Or(cmp.Compare(a.tool, b.tool), cmp.Compare(a.status, b.status)) }) {
		rows = append(rows, term.Row{fmt.Sprint(counts[group]), colorStatus(group.status), group.tool})
	}
	if callCount > 0 {
		env.Term.Err.PrintTable(rows)
	}
}
