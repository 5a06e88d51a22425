package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/osservice"
	"toolgate/internal/cli/term"
	"toolgate/internal/platform/hostconfig"
)

const (
	serviceStartTimeout = 5 * time.Minute // includes the migrations after an upgrade
	postgresBinVariable = "TOOLGATE_POSTGRES_BIN"
	systemSearchPath    = "/usr/local/bin:/usr/bin:/bin"
)

// NewServiceCommand returns the command that manages the systemd unit or launchd job of the local instance.
func NewServiceCommand(host Host) *cobra.Command {
	cmd := &cobra.Command{
		Use: "service", Short: "Run the gateway as a systemd unit or launchd job",
		Long: "As root, the service starts at boot and runs as a dedicated OS user, whose keys no other user can read.\nAs any other user, it starts at that user's login.",
	}
	var printJSON bool
	addSubcommand := func(name, help string, run func(context.Context, *term.Terminal, Host, *osservice.Service) error) *cobra.Command {
		subcommand := &cobra.Command{Use: name, Short: help, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
			service, err := newService(host, os.Geteuid())
			if err != nil {
				return err
			}
			return run(cmd.Context(), term.New(printJSON), host, service)
		}}
		cmd.AddCommand(subcommand)
		return subcommand
	}
	addSubcommand("install", "Write the service's definition, and start or restart it", installService)
	addSubcommand("uninstall", "Stop the service and delete its definition, but not its data", uninstallService)
	addSubcommand("status", "Show whether the service is installed and running", printServiceStatus).Flags().BoolVar(&printJSON, "json", false, "print the result as JSON")
	cmd.PersistentPreRun = func(*cobra.Command, []string) {}
	cmd.SetFlagErrorFunc(newUsageError)
	wrapUsageErrors(cmd)
	return cmd
}

// newService returns the service of the user with uid, without its Executable and Environment.
func newService(host Host, uid int) (*osservice.Service, error) {
	service := &osservice.Service{OS: runtime.GOOS, UID: uid, DataDir: osservice.SystemDataDir, RunCommand: osservice.RunCommand}
	if service.IsSystemWide() {
		return service, nil
	}
	var errs [3]error
	service.HomeDir, errs[0] = os.UserHomeDir()
	service.ConfigDir, errs[1] = getConfigDir()
	service.DataDir, errs[2] = filepath.Abs(cmp.Or(os.Getenv(hostconfig.GetVariableName("data")), host.DataDir))
	return service, cmp.Or(errs[:]...)
}

// configurePrograms sets the service's Executable and Environment.
func configurePrograms(ctx context.Context, host Host, service *osservice.Service) (err error) {
	if service.Executable, err = os.Executable(); err != nil {
		return err
	}
	postgresDir, _, err := host.FindPostgres(ctx, service.DataDir)
	if err != nil {
		return err
	}
	if !service.IsSystemWide() {
		// Stdio servers need the user's toolchains, which the service manager's PATH omits.
		service.Environment = map[string]string{"PATH": cmp.Or(os.Getenv("PATH"), systemSearchPath) + ":" + postgresDir}
		return nil
	}
	// PostgreSQL's directory is fixed, because a search could find an installation that another user can modify.
	service.Environment = map[string]string{"PATH": systemSearchPath, postgresBinVariable: postgresDir}
	if err := osservice.CheckSystemProgram(service.Executable); err != nil {
		return fmt.Errorf("%w; install the package or run 'sudo make install', and use that binary", err)
	}
	if err := osservice.CheckSystemProgram(filepath.Join(postgresDir, "postgres")); err != nil {
		return fmt.Errorf("%w; set %s to an installation that root owns, or install the service without sudo", err, postgresBinVariable)
	}
	return nil
}

func installService(ctx context.Context, terminal *term.Terminal, host Host, service *osservice.Service) error {
	host.DataDir = service.DataDir
	if host.readRunningURL() != "" && !service.GetStatus(ctx).IsRunning {
		return fmt.Errorf("another Toolgate process is using %s; stop it first", service.DataDir)
	}
	if err := configurePrograms(ctx, host, service); err != nil {
		return err
	}
	if err := service.Install(ctx); err != nil {
		return err
	}
	stopSpinner := terminal.Err.StartSpinner("Waiting for the service to start")
	instanceURL, err := waitForService(ctx, host, service)
	stopSpinner()
	status, out := service.GetStatus(ctx), terminal.Out
	if err != nil {
		return fmt.Errorf("%s is installed, but %w; read its log with: %s", status.DefinitionPath, err, status.LogCommand)
	}
	out.PrintSuccess("Toolgate is running at %s", instanceURL)
	out.PrintFields(append(listServiceFields(status), term.NewField("Data", service.DataDir)))
	if service.IsSystemWide() {
		out.Printf("\nSign in as your own user:\n\n  sudo cat %s | toolgate login %s\n", filepath.Join(service.DataDir, host.KeyFile), instanceURL)
		out.Printf("  sudo toolgate admin login-link    # for the console\n")
	} else {
		out.Printf("\nSign in to the console:\n\n  toolgate admin login-link\n")
	}
	out.Printf("\nThen start a coding agent:\n\n  toolgate run -- claude\n")
	return nil
}

// waitForService returns the instance's URL when the service has published it.
func waitForService(ctx context.Context, host Host, service *osservice.Service) (string, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, serviceStartTimeout, fmt.Errorf("the service did not start within %s", serviceStartTimeout))
	defer cancel()
	for ticks := time.Tick(time.Second); ; {
		select {
		case <-ctx.Done():
			return "", context.Cause(ctx)
		case <-ticks:
		}
		if instanceURL := host.readRunningURL(); instanceURL != "" {
			return instanceURL, nil
		}
		if !service.GetStatus(ctx).IsRunning {
			return "", cmp.Or(context.Cause(ctx), errors.New("the service exited during startup"))
		}
	}
}

func uninstallService(ctx context.Context, terminal *term.Terminal, _ Host, service *osservice.Service) error {
	wasInstalled, err := service.Uninstall(ctx)
	if err == nil && wasInstalled {
		terminal.Out.PrintSuccess("Stopped and removed the service. Its data remains in %s", service.DataDir)
	} else if err == nil {
		terminal.Out.Printf("No service is installed at %s\n", service.GetStatus(ctx).DefinitionPath)
	}
	return err
}

// printServiceStatus shows the caller's service or, if it has none, the system-wide one.
func printServiceStatus(ctx context.Context, terminal *term.Terminal, host Host, service *osservice.Service) error {
	status := service.GetStatus(ctx)
	if systemService, err := newService(host, 0); err == nil && !status.IsInstalled {
		if systemStatus := systemService.GetStatus(ctx); systemStatus.IsInstalled {
			status = systemStatus
		}
	}
	err := terminal.PrintResult(status, nil, func() {
		state := term.Green.Apply("running")
		if !status.IsInstalled {
			state = term.Yellow.Apply("not installed; run 'toolgate service install'")
		} else if !status.IsRunning {
			state = term.Red.Apply("stopped")
		}
		terminal.Out.PrintFields(append([]term.Row{term.NewField("State", state)}, listServiceFields(status)...))
	})
	if err == nil && !status.IsRunning {
		return newSilentExitError(exitUnavailable)
	}
	return err
}

func listServiceFields(status osservice.Status) []term.Row {
	return []term.Row{term.NewField("Definition", status.DefinitionPath), term.NewField("Settings", status.SettingsPath), term.NewField("Log", status.LogCommand)}
}
