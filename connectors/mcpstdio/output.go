package mcpstdio

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"iter"
	"log/slog"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"toolgate/internal/platform/redact"
)

const (
	maxOutputLineBytes = 16 << 10
	maxStartupLines    = 8
	// minSecretLineBytes prevents a short line of a secret, such as "}", from being masked in all output.
	minSecretLineBytes = 8
)

// outputLog receives a server's non-protocol output, and scrubs it before logging or retaining it.
type outputLog struct {
	log      *slog.Logger
	scrubber *redact.Scrubber

	mu           sync.Mutex
	startupLines []string
	isPrivate    atomic.Bool // set at the first call, after which a line may contain arguments or results
}

func newOutputLog(log *slog.Logger, secrets []string) *outputLog {
	patterns := slices.Clone(secrets)
	for _, secret := range secrets { // output is scrubbed per line, and a secret such as a private key has several lines
		for line := range strings.Lines(secret) {
			if line = strings.TrimSpace(line); len(line) >= minSecretLineBytes {
				patterns = append(patterns, line)
			}
		}
	}
	return &outputLog{log: log, scrubber: redact.NewScrubber(patterns)}
}

func (o *outputLog) scrubText(text string) string {
	return redact.RedactText(o.scrubber.ScrubText(text))
}

// recordLine logs line, and retains it if no call was sent yet. It omits an oversized line, because a truncated secret could not be scrubbed.
func (o *outputLog) recordLine(level slog.Level, stream string, line []byte, isComplete bool) {
	text := "(oversized line omitted)"
	if isComplete && len(line) <= maxOutputLineBytes {
		text = o.scrubText(string(line))
	}
	isPrivate := o.isPrivate.Load()
	if isPrivate {
		level = slog.LevelDebug // the default log level must not record arguments or results
	}
	o.log.Log(context.Background(), level, "stdio server output", "stream", stream, "line", text)
	if isPrivate {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.startupLines = append(o.startupLines[max(0, len(o.startupLines)-maxStartupLines+1):], text)
}

// formatStartupLines returns the last lines that were written before the first call, as a suffix for an error message.
func (o *outputLog) formatStartupLines() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.startupLines) == 0 {
		return ""
	}
	return ". Its output at startup:\n" + strings.Join(o.startupLines, "\n")
}

// clearSecrets releases the plaintext secrets. The process must have exited, and all of its output must have been read.
func (o *outputLog) clearSecrets() { o.scrubber = nil }

// retainedEndBytes is the length of the prefix and of the suffix that are retained from an oversized line.
const retainedEndBytes = 128

// iterateLines yields each non-blank line, and whether it is complete. A line longer than maxBytes is reduced to its prefix and suffix.
func iterateLines(r io.Reader, maxBytes int64) iter.Seq2[[]byte, bool] {
	return func(yield func([]byte, bool) bool) {
		reader := bufio.NewReaderSize(r, 64<<10)
		for {
			line, isComplete, err := readLine(reader, maxBytes)
			if line = bytes.TrimSpace(line); len(line) > 0 && !yield(line, isComplete) || err != nil {
				return
			}
		}
	}
}

func readLine(reader *bufio.Reader, maxBytes int64) (_ []byte, isComplete bool, err error) {
	line, isComplete := new(bytes.Buffer), true
	for err = bufio.ErrBufferFull; errors.Is(err, bufio.ErrBufferFull); {
		var chunk []byte
		chunk, err = reader.ReadSlice('\n')
		line.Write(chunk)
		buffered := line.Bytes()
		isComplete = isComplete && int64(len(bytes.TrimSuffix(buffered, []byte("\n")))) <= maxBytes
		if !isComplete && len(buffered) > 2*retainedEndBytes {
			line = bytes.NewBuffer(slices.Concat(buffered[:retainedEndBytes], buffered[len(buffered)-retainedEndBytes:]))
		}
	}
	return line.Bytes(), isComplete, err
}

// responseIDPattern relies on SDKs writing id as the first or last member of a response, not counting jsonrpc.
var responseIDPattern = regexp.MustCompile(`^\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"id"\s*:\s*"?(\d+)` +
	`|[{,]\s*"id"\s*:\s*"?(\d+)"?\s*(?:,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?\}$`)

// extractResponseID returns the request ID in a response line that cannot be parsed, or 0 if it finds none.
func extractResponseID(line []byte) int64 {
	match := responseIDPattern.FindSubmatch(line)
	if match == nil || line[0] != '{' {
		return 0
	}
	id, _ := strconv.ParseInt(string(match[1])+string(match[2]), 10, 64)
	return id
}
