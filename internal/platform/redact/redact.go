// Package redact removes secrets from stored and displayed data. For audit summaries and approval requests, it detects secrets
// heuristically by name and format. From upstream responses, it removes known secrets by exact match. It also escapes invisible characters.
package redact

import (
	"bytes"
	"encoding/json/jsontext"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	redactionMarker  = "[REDACTED]"
	truncationMarker = "...[truncated]"

	maxStringChars  = 500
	maxSummaryChars = 4000
	maxArrayItems   = 50
	maxFields       = 200 // maximum number of redacted paths to report

	// lookaheadBytes is how far past the truncation point text is scanned, to detect a secret that spans that point.
	lookaheadBytes = 8 << 10

	// Scrubbing scans the text once per secret, and a very short secret would match unrelated text.
	maxSecrets     = 32
	minSecretBytes = 4
	maxSecretBytes = 16 << 10
)

// Summary is the redacted, truncated form of a value that audit events store.
type Summary struct {
	Summary        string   `json:"summary"`
	SHA256         string   `json:"sha256"`
	SizeBytes      int      `json:"sizeBytes"`
	RedactedFields []string `json:"redactedFields"`
}

// Plan lists the paths of the redacted fields of a value.
type Plan struct {
	RedactedFieldCount int      `json:"redactedFieldCount"`
	RedactedFields     []string `json:"redactedFields"`
}

// GetPlan returns the fields that are redacted in s.
func (s Summary) GetPlan() Plan { return Plan{len(s.RedactedFields), s.RedactedFields} }

// Summarize returns the Summary of v, and stops reading v at the summary's size limit.
// hash is the caller's keyed hash of the complete value.
func Summarize(v jsontext.Value, hash string) Summary {
	w := walker{truncate: true, maxOutputBytes: maxSummaryChars * utf8.UTFMax}
	w.walk(v)
	return Summary{Summary: truncateText(w.out, maxSummaryChars), SHA256: hash, SizeBytes: len(v), RedactedFields: w.fields}
}

// RedactJSON returns v as valid JSON, with secrets masked and long strings and arrays truncated.
func RedactJSON(v jsontext.Value) jsontext.Value {
	w := walker{truncate: true}
	w.walk(v)
	return w.getJSON()
}

// Mask returns v with probable secrets masked and nothing truncated, and the paths of the masked fields.
func Mask(v jsontext.Value) (masked jsontext.Value, fields []string) {
	var w walker
	w.walk(v)
	return w.getJSON(), w.fields
}

// RedactText returns s with secrets masked, truncated to maxSummaryChars.
func RedactText(s string) string {
	text := []byte(s[:min(len(s), maxSummaryChars*utf8.UTFMax+lookaheadBytes)])
	return maskAndTruncate(text, findInEncodedText(text, maxEncodingDepth, findSecrets), maxSummaryChars)
}

// ExtractSecrets returns the first maxSecrets values in v that redaction would mask.
func ExtractSecrets(v jsontext.Value) []string { return ExtractNewSecrets(nil, v) }

// ExtractNewSecrets is ExtractSecrets without the secrets that also occur in before.
func ExtractNewSecrets(before, v jsontext.Value) []string {
	known := map[string]bool{}
	w := walker{onSecret: func(secret []byte) { known[string(secret)] = true }}
	w.walk(before)
	var secrets []string
	add := func(secret string) {
		if len(secret) >= minSecretBytes && len(secrets) < maxSecrets && !slices.Contains(secrets, secret) {
			secrets = append(secrets, secret)
		}
	}
	w = walker{onSecret: func(secret []byte) {
		if known[string(secret)] {
			return
		}
		raw := string(secret[:min(len(secret), maxSecretBytes)])
		add(raw)
		add(string(jsonEscaping.unescape([]byte(raw))))
		if decoded, err := url.QueryUnescape(raw); err == nil {
			add(decoded)
		}
	}}
	w.walk(v)
	return secrets
}

// maskAndTruncate truncates before it masks, because masking shortens text and could move unscanned bytes inside the limit.
func maskAndTruncate(text []byte, spans []span, maxChars int) string {
	prefix := sliceFirstChars(text, maxChars)
	masked := appendMasked(nil, prefix, spans)
	if len(prefix) < len(text) {
		return sanitizeForPostgres(sliceFirstChars(masked, maxChars)) + truncationMarker
	}
	return truncateText(masked, maxChars)
}

func truncateText(text []byte, maxChars int) string {
	if prefix := sliceFirstChars(text, maxChars); len(prefix) < len(text) {
		return sanitizeForPostgres(prefix) + truncationMarker
	}
	return sanitizeForPostgres(text)
}

func sliceFirstChars(text []byte, maxChars int) []byte {
	if len(text) <= maxChars {
		return text
	}
	end := 0
	for ; maxChars > 0 && end < len(text); maxChars-- {
		_, width := utf8.DecodeRune(text[end:])
		end += width
	}
	return text[:end]
}

// sanitizeForPostgres replaces NUL and invalid UTF-8, which the text and jsonb types reject, with U+FFFD.
func sanitizeForPostgres(text []byte) string {
	return strings.ReplaceAll(strings.ToValidUTF8(string(text), "\uFFFD"), "\x00", "\uFFFD")
}

// newDecoder accepts duplicate names and invalid UTF-8, so that secrets in such values are still detected.
func newDecoder(v []byte) *jsontext.Decoder {
	return jsontext.NewDecoder(bytes.NewBuffer(v), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
}

func appendQuoted[Text ~string | ~[]byte](dst []byte, text Text) []byte {
	dst, _ = jsontext.AppendQuote(dst, text) // fails only for invalid UTF-8, which it has replaced
	return dst
}
