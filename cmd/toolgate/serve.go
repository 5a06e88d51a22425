package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"toolgate/api"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/temporalconn"
	"toolgate/internal/server"
)

const defaultListenAddress = "127.0.0.1:8787"

func newServerConfig(listenAddress string) *server.Config {
	cfg := server.NewConfig(listenAddress)
	cfg.Version, cfg.Backend.StartEmbedded = version, startEmbedded
	return cfg
}

func newServeCommand() *cobra.Command {
	return configureServerCommand(newServerConfig(defaultListenAddress), &cobra.Command{
		Use:   "serve",
		Short: "Run the gateway",
		Long: "Runs the gateway and a worker. It also runs its own PostgreSQL and Temporal under --data,\n" +
			"unless it is given --database-url and --temporal-address.",
	})
}

func newWorkerCommand() *cobra.Command {
	cfg := newServerConfig("127.0.0.1:8788")
	cfg.IsWorker = true
	return configureServerCommand(cfg, &cobra.Command{
		Use:   "worker",
		Short: "Run workflows without serving the API",
		Long: "Runs approved calls, webhooks and schedules for an instance on your own PostgreSQL and Temporal.\n" +
			"It serves only /api/health. Give it the same master key, --public-url and --allow-private as serve.",
	})
}

// configureServerCommand binds cmd's flags to cfg, and makes cmd run a server process.
func configureServerCommand(cfg *server.Config, cmd *cobra.Command) *cobra.Command {
	cfg.RegisterFlags(cmd.Flags())
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		process, err := server.Start(cmd.Context(), cfg, cmd.OutOrStdout(), slog.Default())
		if err != nil {
			return err
		}
		return process.Serve(cmd.Context())
	}
	return cmd
}

func newServicesCommand() *cobra.Command {
	var options temporalconn.EmbeddedOptions
	var metricsListen string
	cmd := &cobra.Command{
		Use:   "services",
		Short: "Run only the embedded PostgreSQL and Temporal",
		Long: "Runs the embedded PostgreSQL and Temporal until it is interrupted, and prints the shell assignments\n" +
			"with which any number of serve and worker processes connect to them. DIR/services.env contains the same assignments.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			servers, err := startEmbedded(cmd.Context(), options, slog.Default())
			if err != nil {
				return err
			}
			defer servers.Stop(slog.Default())
			if metricsListen != "" {
				stop, err := server.StartMetricsServer(metricsListen, http.NewServeMux(), servers.Metrics, slog.Default())
				if err != nil {
					return fmt.Errorf("--temporal-metrics-listen: %w", err)
				}
				defer stop()
			}
			if _, err := fmt.Fprint(cmd.OutOrStdout(), servers.Endpoints.FormatShellExports()); err != nil {
				return err
			}
			<-cmd.Context().Done()
			return nil
		},
	}
	server.RegisterEmbeddedFlags(cmd.Flags(), &options)
	cmd.Flags().StringVar(&metricsListen, "temporal-metrics-listen", "", "`address` on which to serve this process's /metrics to anyone who can reach it; off by default")
	cmd.Flags().Uint16Var(&options.TemporalPort, "temporal-port", 0, "fixed `port` for Temporal; its certificate is also reused, so that other processes reconnect after a restart")
	return cmd
}

func newHealthCommand() *cobra.Command {
	var client apiclient.Client
	cmd := &cobra.Command{
		Use:   "health",
		Short: "Exit with status 0 if a running instance can accept calls",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), 5*time.Second)
			defer cancel()
			var health api.Health
			if err := client.Do(ctx, http.MethodGet, "/api/health", nil, &health); err != nil {
				return err
			}
			for _, warning := range health.Warnings {
				cmd.PrintErrln("warning:", warning.Reason)
			}
			_, err := fmt.Fprintln(cmd.OutOrStdout(), health.Status)
			return err
		},
	}
	cmd.Flags().StringVar(&client.URL, "url", "http://"+defaultListenAddress, "`URL` of the instance")
	return cmd
}
