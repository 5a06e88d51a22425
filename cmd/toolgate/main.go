// Toolgate is a tool gateway for AI agents.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"toolgate/internal/cli"
	"toolgate/internal/embedded/postgres"
	"toolgate/internal/platform/hostconfig"
	"toolgate/internal/server"
)

// version is set by the linker; see the Makefile.
var version = "dev"

func main() {
	if os.Getenv("GOGC") == "" {
		tuneGCPercent(struct{}{})
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // restores the default handlers, so a second signal terminates the process

	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		os.Exit(cli.ReportError(os.Stderr, err))
	}
}

// newRootCommand returns the command tree. Before any command runs, it applies the TOOLGATE_* variables and sets slog.Default.
func newRootCommand() *cobra.Command {
	var logLevel, logFormat string
	root := &cobra.Command{
		Use:   "toolgate",
		Short: "A tool gateway for AI agents",
		Long: "Toolgate authorizes an agent's tool calls, requests approval when a policy requires it, and executes each call once.\n\n" +
			"Every server flag has an environment variable, such as TOOLGATE_LOG_LEVEL for --log-level. The flag takes precedence.\n" +
			"Client commands read TOOLGATE_URL, TOOLGATE_KEY and TOOLGATE_COMPANY. On the instance's host, these are optional.",
		Version:       version,
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if err := hostconfig.ApplyEnvironment(cmd.Flags(), os.Getenv); err != nil {
				return err
			}
			log, err := newLogger(logLevel, logFormat)
			if err == nil {
				slog.SetDefault(log)
			}
			return err
		},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})
	root.PersistentFlags().StringVar(&logLevel, "log-level", "info", "minimum `level` to log: debug, info, warn or error")
	root.PersistentFlags().StringVar(&logFormat, "log-format", "text", "`format` of the log on standard error: text or json")
	host := cli.Host{DataDir: server.GetDefaultDataDir(), AddressFile: server.AddressFile, KeyFile: server.AdminKeyFile, DefaultURL: "http://" + defaultListenAddress}
	host.FindPostgres = postgres.FindPrograms
	root.AddCommand(cli.NewCommands(host)...)
	root.AddCommand(cli.NewServiceCommand(host), newVersionCommand())
	root.AddCommand(newServeCommand(), newWorkerCommand(), newServicesCommand(), newDemoCommand(), newHealthCommand())
	root.AddCommand(newBackupCommand(), newRestoreCommand(), newMasterKeyCommand(), newAdminCommand())
	cli.GroupCommands(root)
	return root
}

func newLogger(levelName, format string) (*slog.Logger, error) {
	var level slog.Level
	if err := level.UnmarshalText([]byte(levelName)); err != nil {
		return nil, fmt.Errorf("--log-level is %q; use debug, info, warn or error", levelName)
	}
	options := &slog.HandlerOptions{Level: level}
	switch format {
	case "text":
		return slog.New(slog.NewTextHandler(os.Stderr, options)), nil
	case "json":
		return slog.New(slog.NewJSONHandler(os.Stderr, options)), nil
	default:
		return nil, fmt.Errorf("--log-format is %q; use text or json", format)
	}
}
