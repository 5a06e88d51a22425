package cli

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/earlyhook"
	"toolgate/internal/execution/clienthook"
	"toolgate/internal/management/apps"
)

// hookHelp lists the flags, because earlyhook parses them.
const hookHelp = `Reads a coding agent's hook event from standard input, and prints the decision in the client's format.
It waits for an approver if a policy requires one. If it fails or Toolgate is unreachable, it denies the call.

  --client NAME       claude-code, codex, gemini-cli or cursor
  --url URL           URL of the instance (default: $TOOLGATE_URL, or http://127.0.0.1:8787)
  --key-file FILE     file that contains an agent key or a run token (default: the value of $TOOLGATE_KEY)
  --project DIR       project directory (default: $TOOLGATE_PROJECT_DIR, or the client's)
  --timeout SECONDS   timeout of this hook in the client's settings (default: 600; 60 for gemini-cli, 30 for cursor)
  --gateway NAME      the client's MCP server that is a Toolgate gateway, whose calls are not authorized twice`

func newHookCommand(loader *envLoader) *cobra.Command {
	cmd := &cobra.Command{
		Use: "hook --client NAME", Short: "Authorize a coding agent's own tool call, as its hook", Long: hookHelp, Args: cobra.ArbitraryArgs, DisableFlagParsing: true,
		// The root command's setup fails with exit code 1 for a value such as an invalid TOOLGATE_LOG_LEVEL, and the client would run the tool.
		PersistentPreRunE: func(cmd *cobra.Command, args []string) error {
			if cmd.DisableFlagParsing {
				return nil
			}
			return cmd.Root().PersistentPreRunE(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if slices.Equal(args, []string{"--help"}) || slices.Equal(args, []string{"-h"}) {
				return cmd.Help()
			}
			return runHook(cmd.Context(), earlyhook.GetAttempt(args))
		},
	}
	cmd.AddCommand(&cobra.Command{
		Use: "enable", Short: "Create the application for coding agents' own tools, and its default rules", Args: cobra.NoArgs, RunE: loader.wrapCommand(enableCodingAgent),
	})
	return cmd
}

func enableCodingAgent(ctx context.Context, env *Env, _ []string) error {
	result, err := env.Client.Post[apps.CodingAgentSetup](ctx, env.Company.BuildPath("/tools/coding-agent/enable"), nil)
	return env.Term.PrintResult(result, err, func() {
		if result.Created {
			env.Term.Out.PrintSuccess("Created the connection coding-agent and its default rules, which the console lists under Policies")
		} else {
			env.Term.Out.PrintSuccess("The connection coding-agent exists, so nothing was changed")
		}
	})
}

// runHook prints the hook's output. After a failure it denies the call, unless the tool has already run: a denial would then hide its result.
func runHook(ctx context.Context, attempt *earlyhook.Attempt) error {
	output, err := fetchHookOutput(ctx, attempt)
	if err == nil {
		if _, err = os.Stdout.Write(output); err == nil {
			return nil
		}
	}
	if event, _ := clienthook.ParseEvent(attempt.Event); event.GetPhase() > clienthook.PhaseBeforeTool {
		return newExitError(exitError, "the outcome was not recorded: %v", err)
	}
	return newExitError(earlyhook.ExitDenied, "the call is denied, because Toolgate could not authorize it: %v", err)
}

// fetchHookOutput sends the event, unless earlyhook has done so.
func fetchHookOutput(ctx context.Context, attempt *earlyhook.Attempt) (_ []byte, err error) {
	var response apiclient.Response
	switch {
	case attempt.Err != nil:
		err = attempt.Err
	case attempt.Response != nil:
		response, err = parseRawResponse(attempt.Response)
	default:
		ctx, cancel := context.WithDeadline(ctx, attempt.Deadline)
		defer cancel()
		response, err = apiclient.Client{URL: attempt.URL, Key: attempt.Key}.Send(ctx, http.MethodPost, attempt.FormatPath(), string(attempt.Event))
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, context.DeadlineExceeded):
		return nil, fmt.Errorf("%s did not respond within --timeout", attempt.URL)
	case err != nil:
		return nil, err
	case response.Status != http.StatusOK || response.Header.Get(earlyhook.OutputHeader) == "":
		return nil, apiclient.ParseError(attempt.URL, response)
	}
	return response.Body, nil
}

func parseRawResponse(raw []byte) (apiclient.Response, error) {
	response, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(raw)), nil)
	if err != nil {
		return apiclient.Response{}, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	return apiclient.Response{Status: response.StatusCode, Header: response.Header, Body: body}, err
}
