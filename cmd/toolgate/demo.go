package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/demo"
	"toolgate/internal/server"
)

func newDemoCommand() *cobra.Command {
	var assumeYes, keepRunning bool
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch an agent's calls being allowed, blocked, approved and retried",
		Long:  "Starts a temporary Toolgate and a small wiki, and explains each of an agent's calls. It deletes all its data on exit.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			scenario := &demo.Demo{Out: cmd.OutOrStdout(), Confirm: func(prompt string) (bool, error) { return promptConfirmation(cmd, prompt, assumeYes) }}
			return runDemo(cmd.Context(), scenario, keepRunning)
		},
	}
	cmd.Flags().BoolVar(&assumeYes, "yes", false, "approve without a prompt")
	cmd.Flags().BoolVar(&keepRunning, "keep", false, "keep running afterwards, so that you can connect an MCP client")
	return cmd
}

func runDemo(ctx context.Context, scenario *demo.Demo, keepRunning bool) error {
	dir, err := os.MkdirTemp("", "toolgate-demo-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	_, _ = fmt.Fprintf(scenario.Out, "Starting Toolgate, with its own PostgreSQL and Temporal, in %s\n", dir)
	cfg := newServerConfig("127.0.0.1:0")
	cfg.Backend.DataDir, cfg.DrainTimeout = dir, time.Second
	var startupOutput strings.Builder
	process, err := server.Start(ctx, cfg, &startupOutput, slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})))
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	serveErr := make(chan error, 1)
	go func() { serveErr <- process.Serve(ctx) }()

	key, err := os.ReadFile(filepath.Join(dir, server.AdminKeyFile))
	if err == nil {
		scenario.Admin = apiclient.Client{URL: process.GetURL(), Key: strings.TrimSpace(string(key))}
		err = scenario.Run(ctx)
	}
	if err == nil && keepRunning {
		_, _ = fmt.Fprintf(scenario.Out, "\n%sAn edit from your client waits there for your approval. Press Ctrl-C to stop and remove everything.\n", &startupOutput)
		<-ctx.Done()
	} else if err == nil {
		_, _ = fmt.Fprintln(scenario.Out, "\nThis Toolgate stops now. To try a client, run: toolgate demo --keep")
	}
	stop()
	return errors.Join(err, <-serveErr)
}

// promptConfirmation repeats prompt until it reads yes or no from standard input.
func promptConfirmation(cmd *cobra.Command, prompt string, assumeYes bool) (bool, error) {
	out := cmd.OutOrStdout()
	if assumeYes {
		_, _ = fmt.Fprintln(out, prompt, "[y/n] y")
		return true, nil
	}
	responses := make(chan string)
	go func() {
		defer close(responses)
		for lines := bufio.NewScanner(cmd.InOrStdin()); lines.Scan(); {
			responses <- strings.ToLower(strings.TrimSpace(lines.Text()))
		}
	}()
	for {
		_, _ = fmt.Fprint(out, prompt, " [y/n] ")
		select {
		case <-cmd.Context().Done():
			return false, errors.New("interrupted")
		case response, open := <-responses:
			switch {
			case !open:
				return false, errors.New("standard input is closed: run this in a terminal, or pass --yes")
			case response == "y", response == "yes":
				return true, nil
			case response == "n", response == "no":
				return false, nil
			}
		}
	}
}
