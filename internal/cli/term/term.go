// Package term implements the CLI's terminal I/O: escaped and styled output, tables, spinners and prompts.
package term

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Terminal is the standard streams of one command. Any of them may be a pipe or a file.
type Terminal struct {
	Out, Err        *Writer
	JSON            bool // print results as JSON, and never prompt
	IsStdinTerminal bool // false for a pipe or a file

	stdin   *bufio.Reader
	stdinFD int
}

// New returns a Terminal for the process's standard streams.
func New(printJSON bool) *Terminal {
	fd := int(os.Stdin.Fd())
	return &Terminal{
		Out: newWriter(os.Stdout), Err: newWriter(os.Stderr), JSON: printJSON,
		stdin: bufio.NewReader(os.Stdin), stdinFD: fd, IsStdinTerminal: term.IsTerminal(fd),
	}
}

// PrintResult returns err if it is not nil. Otherwise it prints result in JSON mode, and calls printText in text mode.
func (t *Terminal) PrintResult(result any, err error, printText func()) error {
	switch {
	case err != nil:
		return err
	case t.JSON:
		return t.Out.PrintJSON(result)
	}
	printText()
	return nil
}

// PrintList is PrintResult with a table as the text form. If items is empty, it prints emptyMessage to stderr instead of the table.
func (t *Terminal) PrintList[T any](items []T, err error, emptyMessage string, header Row, formatRow func(T) Row) error {
	return t.PrintResult(items, err, func() {
		if len(items) == 0 {
			t.Err.Printf("%s\n", emptyMessage)
			return
		}
		rows := []Row{header}
		for _, item := range items {
			rows = append(rows, formatRow(item))
		}
		t.Out.PrintTable(rows)
	})
}

// IsInteractive reports whether a command may prompt: stdin is a terminal and JSON mode is off.
func (t *Terminal) IsInteractive() bool { return t.IsStdinTerminal && !t.JSON }

// readWithContext returns when read does or when ctx is done. read cannot be interrupted, so its goroutine may keep running.
func readWithContext[T any](ctx context.Context, read func() (T, error)) (T, error) {
	var value, zero T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}

// DiscardInput discards the lines already typed on stdin, so that they are not read as the response to the next prompt.
func (t *Terminal) DiscardInput() {
	for {
		_, _ = t.stdin.Discard(t.stdin.Buffered())
		var readable unix.FdSet
		readable.Set(t.stdinFD)
		if readyCount, err := unix.Select(t.stdinFD+1, &readable, nil, nil, &unix.Timeval{}); errors.Is(err, unix.EINTR) {
			continue
		} else if readyCount < 1 {
			return
		}
		if _, err := t.stdin.Peek(1); err != nil {
			return
		}
	}
}

// PromptLine prints prompt and reads one line. It returns context.Canceled on EOF or any other read error.
func (t *Terminal) PromptLine(ctx context.Context, prompt string) (string, error) {
	t.Err.Printf("%s ", Bold.Apply(prompt))
	line, err := readWithContext(ctx, func() (string, error) { return t.stdin.ReadString('\n') })
	if err != nil {
		t.Err.Printf("\n")
		return "", context.Canceled
	}
	return strings.TrimSpace(line), nil
}

// PromptSecret prints label and reads one line with echo disabled.
func (t *Terminal) PromptSecret(ctx context.Context, label string) (string, error) {
	state, err := term.GetState(t.stdinFD)
	if err != nil {
		return "", err
	}
	defer func() { _ = term.Restore(t.stdinFD, state) }()
	t.Err.Printf("%s (not shown): ", Bold.Apply(label))
	secret, err := readWithContext(ctx, func() ([]byte, error) { return term.ReadPassword(t.stdinFD) })
	t.Err.Printf("\n")
	return strings.TrimSpace(string(secret)), err
}

// maxFileBytes exceeds the server's default request size limit.
const maxFileBytes = 64 << 20

// InvalidFileError reports a file that is too large or is not valid UTF-8.
type InvalidFileError struct{ error }

// ReadFile returns the text of the file at path, or of stdin if path is "-". It decodes UTF-16 if the text starts with a UTF-16 byte order mark.
func (t *Terminal) ReadFile(ctx context.Context, path string) (string, error) {
	var source io.Reader = t.stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer func() { _ = file.Close() }()
		source = file
	}
	decoded := transform.NewReader(source, unicode.BOMOverride(encoding.UTF8Validator))
	text, err := readWithContext(ctx, func() ([]byte, error) { return io.ReadAll(io.LimitReader(decoded, maxFileBytes+1)) })
	switch {
	case errors.Is(err, encoding.ErrInvalidUTF8):
		return "", InvalidFileError{fmt.Errorf("%s:%d: invalid UTF-8; save the file as UTF-8", Escape(path), 1+bytes.Count(text, []byte("\n")))}
	case len(text) > maxFileBytes:
		return "", InvalidFileError{fmt.Errorf("%s is larger than %d MiB", Escape(path), maxFileBytes>>20)}
	}
	return string(text), err
}
