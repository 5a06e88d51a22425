package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
)

// Exit codes, documented in docs/cli.md.
const (
	exitError       = 1
	exitUsage       = 2
	exitDenied      = 3
	exitAuth        = 4
	exitPending     = 5
	exitFailed      = 6
	exitUnavailable = 7
	exitChanges     = 8
	exitInvalid     = 9
	exitInterrupted = 130
)

// exitCodeError is an error with an exit code. Its message is empty if the command has already printed the outcome.
type exitCodeError struct {
	code    int
	message string
}

func (e *exitCodeError) Error() string { return e.message }

func newExitError(code int, format string, args ...any) error {
	return &exitCodeError{code, term.Escape(fmt.Sprintf(format, args...))}
}

// newSilentExitError returns an error with code and no message, or nil if code is 0.
func newSilentExitError(code int) error {
	if code == 0 {
		return nil
	}
	return &exitCodeError{code: code}
}

func newUsageError(cmd *cobra.Command, err error) error {
	return newExitError(exitUsage, "%v; see '%s --help'", err, cmd.CommandPath())
}

func getExitCode(err error) int {
	if exitErr, ok := errors.AsType[*exitCodeError](err); ok {
		return exitErr.code
	}
	switch apiErr := apiclient.GetError(err); {
	case err == nil:
		return 0
	case errors.As(err, new(term.InvalidFileError)):
		return exitInvalid
	case errors.Is(err, context.Canceled):
		return exitInterrupted
	case apiErr.Status == http.StatusUnauthorized, apiErr.Status == http.StatusForbidden:
		return exitAuth
	case errors.Is(err, apiclient.ErrUnreachable), apiErr.Status == http.StatusServiceUnavailable, apiErr.Status >= http.StatusBadGateway && apiErr.Code == "":
		return exitUnavailable
	case strings.HasPrefix(err.Error(), "unknown command "): // cobra has no error type for this
		return exitUsage
	}
	return exitError
}

// ReportError prints a command's error to stderr, and returns the process's exit code.
func ReportError(stderr io.Writer, err error) int {
	code := getExitCode(err)
	if code != exitInterrupted && err.Error() != "" {
		_, _ = fmt.Fprintln(stderr, "toolgate:", term.EscapeLines(err.Error()))
	}
	return code
}
