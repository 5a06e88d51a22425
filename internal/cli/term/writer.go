package term

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"
)

// Writer is stdout or stderr. Its Print methods escape invisible characters in their arguments.
type Writer struct {
	dest     io.Writer
	columns  int // terminal width; 0 if dest is not a terminal
	useColor bool
}

func newWriter(file *os.File) *Writer {
	w := &Writer{dest: file}
	if term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		columns, _, _ := term.GetSize(int(file.Fd())) // 0 if the terminal reports no size
		w.columns, w.useColor = cmp.Or(columns, 80), os.Getenv("NO_COLOR") == ""
	}
	return w
}

// Style is the parameter of an ANSI SGR escape sequence.
type Style string

// The supported styles.
const (
	Plain  Style = ""
	Bold   Style = "1"
	Faint  Style = "2"
	Red    Style = "31"
	Green  Style = "32"
	Yellow Style = "33"
)

// StyledText is a Printf argument or table cell that is rendered with Style if the Writer uses color.
type StyledText struct {
	Style Style
	Text  string
}

// Apply returns text with the style s.
func (s Style) Apply(text string) StyledText { return StyledText{s, text} }

func (w *Writer) render(cell StyledText) string {
	if !w.useColor || cell.Style == Plain || cell.Text == "" {
		return Escape(cell.Text)
	}
	return "\x1b[" + string(cell.Style) + "m" + Escape(cell.Text) + "\x1b[0m"
}

// Printf escapes args, but not format. Every argument other than a signed integer is converted to a string first.
func (w *Writer) Printf(format string, args ...any) {
	for i, arg := range args {
		if cell, ok := arg.(StyledText); ok {
			args[i] = w.render(cell)
		} else if !reflect.ValueOf(arg).CanInt() {
			args[i] = Escape(fmt.Sprint(arg))
		}
	}
	w.writeString(fmt.Sprintf(format, args...))
}

// PrintSuccess is Printf for one line that starts with a green check mark.
func (w *Writer) PrintSuccess(format string, args ...any) {
	w.Printf(w.render(Green.Apply("✓"))+" "+format+"\n", args...)
}

// PrintWarning is Printf for one line that starts with a yellow exclamation mark.
func (w *Writer) PrintWarning(format string, args ...any) {
	w.Printf(w.render(Yellow.Apply("!"))+" "+format+"\n", args...)
}

// PrintBlock prints multi-line text, with indent before each line.
func (w *Writer) PrintBlock(indent, text string) {
	w.writeString(indent + strings.ReplaceAll(EscapeLines(strings.TrimRight(text, "\n")), "\n", "\n"+indent) + "\n")
}

// PrintSection prints a title line followed by indented text.
func (w *Writer) PrintSection(title, text string) {
	w.Printf("%s\n", Faint.Apply(title))
	w.PrintBlock("  ", text)
}

// PrintJSON prints v as indented JSON, and returns any write error.
func (w *Writer) PrintJSON(v any) error { return w.WriteRaw(FormatIndentedJSON(v) + "\n") }

// PrintJSONLine prints v as one line of a JSON Lines stream.
func (w *Writer) PrintJSONLine(v any) { w.writeString(FormatJSON(v) + "\n") }

// IsTerminal reports whether w is a terminal that supports escape sequences.
func (w *Writer) IsTerminal() bool { return w.columns > 0 }

// WriteRaw writes text without escaping it.
func (w *Writer) WriteRaw(text string) error {
	_, err := io.WriteString(w.dest, text)
	return err
}

// writeString discards the write error, because no other stream is available to report it.
func (w *Writer) writeString(text string) { _ = w.WriteRaw(text) }

const (
	spinnerDelay     = 300 * time.Millisecond // before the first frame
	spinnerInterval  = 100 * time.Millisecond
	progressLogDelay = 2 * time.Second
)

// StartSpinner displays message with a spinner until stop is called.
// If w is not a terminal, it prints message once, after progressLogDelay.
func (w *Writer) StartSpinner(message string) (stop func()) {
	stopped, startedAt := make(chan struct{}), time.Now()
	var wg sync.WaitGroup
	wg.Go(func() {
		if !w.IsTerminal() {
			select {
			case <-stopped:
			case <-time.After(progressLogDelay):
				w.Printf("%s...\n", message)
			}
			return
		}
		const clearLine = "\r\x1b[K"
		frames := []rune("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏")
		for i, delay := 0, spinnerDelay; ; i, delay = i+1, spinnerInterval {
			select {
			case <-stopped:
				w.writeString(clearLine)
				return
			case <-time.After(delay):
				w.writeString(clearLine + Truncate(fmt.Sprintf("%c %s (%s)", frames[i%len(frames)], Escape(message), FormatAge(startedAt)), w.columns-1))
			}
		}
	})
	return sync.OnceFunc(func() {
		close(stopped)
		wg.Wait()
	})
}
