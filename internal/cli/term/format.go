package term

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"time"
	"unicode/utf16"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// Escape replaces every invisible character in text, including newlines and tabs, with an escape sequence.
func Escape(text string) string { return redact.EscapeInvisible(text, "") }

// EscapeLines is Escape, except that it preserves newlines and tabs and converts CRLF to LF.
func EscapeLines(text string) string {
	return redact.EscapeInvisible(strings.ReplaceAll(text, "\r\n", "\n"), "\n\t")
}

// FormatJSON encodes v on one line. Invisible characters become \u escapes, which decode to the same value.
func FormatJSON(v any) string { return escapeJSON(jsonapi.MustMarshal(v)) }

// FormatIndentedJSON is FormatJSON with two-space indentation.
func FormatIndentedJSON(v any) string {
	value := jsonapi.MustMarshal(v)
	_ = value.Indent(jsontext.WithIndent("  ")) // MustMarshal returns valid JSON
	return escapeJSON(value)
}

func escapeJSON(value jsontext.Value) string {
	var escaped strings.Builder
	for _, r := range string(value) {
		if r == '\n' || !redact.IsInvisible(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.Encode([]rune{r}) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	return escaped.String()
}

// FormatDuration rounds d down to whole seconds, minutes, hours or days. A negative d is "0s".
func FormatDuration(d time.Duration) string {
	switch d = max(d, 0); {
	case d < time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%dm", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	}
	return fmt.Sprintf("%dd", d/(24*time.Hour))
}

// FormatAge formats the time elapsed since t.
func FormatAge(t time.Time) string { return FormatDuration(time.Since(t)) }

// FormatCount returns count followed by noun, which gets the suffix "s" unless count is 1.
func FormatCount(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}
