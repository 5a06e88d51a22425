package embedded

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"go.temporal.io/server/common/log/tag"
)

// serverLogger forwards the Temporal server's log to slog. A healthy server logs warnings routinely, so info and
// warning messages are logged at debug level. Debug messages are too numerous, and are discarded.
type serverLogger struct {
	log *slog.Logger
	// stopping is set during shutdown, when the services log errors about losing their connections to each other.
	stopping atomic.Bool
}

func (l *serverLogger) Debug(string, ...tag.Tag)           {}
func (l *serverLogger) Info(msg string, tags ...tag.Tag)   { l.write(slog.LevelDebug, msg, tags) }
func (l *serverLogger) Warn(msg string, tags ...tag.Tag)   { l.write(slog.LevelDebug, msg, tags) }
func (l *serverLogger) DPanic(msg string, tags ...tag.Tag) { l.Error(msg, tags...) }

func (l *serverLogger) Error(msg string, tags ...tag.Tag) {
	if l.stopping.Load() || slices.ContainsFunc(tags, isCausedByCancellation) || slices.ContainsFunc(tags, isCausedByStall) {
		l.write(slog.LevelDebug, msg, tags)
		return
	}
	l.write(slog.LevelError, msg, tags)
}

// isCausedByCancellation matches the errors that follow a client's disconnect during a write, as when a worker stops:
// the write is canceled, and its shard rejects requests until it is reacquired. Temporal retries in both cases.
func isCausedByCancellation(t tag.Tag) bool {
	if t.Key() != "error" {
		return false
	}
	text := fmt.Sprint(t.Value()) // gRPC preserves only the error's text
	return strings.Contains(text, "shard status unknown") || strings.Contains(text, context.Canceled.Error())
}

// isCausedByStall matches the deadlock detector of the server's own workers, which run the schedules. It reports a workflow panic
// whenever the process is paused or starved of CPU for 1 s during a workflow task. Temporal retries the task.
func isCausedByStall(t tag.Tag) bool {
	return t.Key() == "Error" && strings.Contains(fmt.Sprint(t.Value()), "[TMPRL1101]")
}

func (l *serverLogger) Panic(msg string, tags ...tag.Tag) {
	l.write(slog.LevelError, msg, tags)
	panic(msg)
}

// Fatal exits the process, because Temporal's code assumes that it does not return.
func (l *serverLogger) Fatal(msg string, tags ...tag.Tag) {
	l.write(slog.LevelError, msg, tags)
	os.Exit(1)
}

func (l *serverLogger) write(level slog.Level, msg string, tags []tag.Tag) {
	ctx := context.Background()
	if !l.log.Enabled(ctx, level) {
		return
	}
	attrs := make([]slog.Attr, len(tags))
	for i, t := range tags {
		attrs[i] = slog.Any(t.Key(), t.Value())
	}
	l.log.LogAttrs(ctx, level, msg, attrs...)
}
