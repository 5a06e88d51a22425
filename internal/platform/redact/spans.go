package redact

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// maxEncodingDepth is the maximum number of nested encodings that are decoded in the search for a secret.
const maxEncodingDepth = 3

// span is the byte range text[start:end].
type span struct{ start, end int }

// findFunc returns the spans of text that contain a secret, in any order.
type findFunc func(text []byte) []span

// escapeScheme is an encoding that represents a character as an escape sequence that starts with prefix.
type escapeScheme struct {
	prefix byte
	// decode appends the decoded escape sequence at the start of text to dst. width is 0 if the sequence is invalid.
	decode func(dst, text []byte) (out []byte, width int)
}

var (
	percentEscaping = escapeScheme{'%', decodePercent}
	jsonEscaping    = escapeScheme{'\\', decodeBackslash}
)

// findInEncodedText calls find on text, and on text after up to maxDepth levels of unescaping.
// The spans are sorted, do not overlap, and are offsets into the original text.
func findInEncodedText(text []byte, maxDepth int, find findFunc) []span {
	spans := find(text)
	for _, e := range [...]escapeScheme{percentEscaping, jsonEscaping} {
		if maxDepth == 0 {
			break
		}
		if unescaped := e.unescape(text); len(unescaped) < len(text) {
			spans = append(spans, e.mapSpansToSource(text, findInEncodedText(unescaped, maxDepth-1, find))...)
		}
	}
	return mergeSpans(spans)
}

// unescape returns text with its escape sequences decoded. Invalid sequences are preserved.
func (e escapeScheme) unescape(text []byte) []byte {
	if bytes.IndexByte(text, e.prefix) < 0 {
		return text
	}
	unescaped := make([]byte, 0, len(text))
	for {
		i := bytes.IndexByte(text, e.prefix)
		if i < 0 {
			return append(unescaped, text...)
		}
		var width int
		unescaped, width = e.decodeNext(append(unescaped, text[:i]...), text[i:])
		text = text[i+width:]
	}
}

// decodeNext decodes the first byte or escape sequence of text, appends it to dst, and returns its width in text.
func (e escapeScheme) decodeNext(dst, text []byte) ([]byte, int) {
	if text[0] == e.prefix {
		if out, width := e.decode(dst, text); width > 0 {
			return out, width
		}
	}
	return append(dst, text[0]), 1
}

// mapSpansToSource converts sorted spans of unescape(text) to spans of text.
func (e escapeScheme) mapSpansToSource(text []byte, spans []span) []span {
	return e.alignSpans(text, spans, func(decoded, _ int) int { return decoded })
}

// expandSpans extends sorted spans of text so that none splits an escape sequence.
func (e escapeScheme) expandSpans(text []byte, spans []span) []span {
	return e.alignSpans(text, spans, func(_, width int) int { return width })
}

// alignSpans converts spans to offsets in text that are on escape sequence boundaries.
// size returns the length of one byte or escape sequence in the coordinates of the input spans.
func (e escapeScheme) alignSpans(text []byte, spans []span, size func(decoded, width int) int) []span {
	var unit []byte
	offset, position := 0, 0
	for i, s := range spans {
		spans[i].start = offset
		for position < s.end {
			var width int
			unit, width = e.decodeNext(unit[:0], text[offset:])
			offset, position = offset+width, position+size(len(unit), width)
			if position <= s.start {
				spans[i].start = offset
			}
		}
		spans[i].end = offset
	}
	return spans
}

func decodePercent(dst, text []byte) ([]byte, int) {
	if len(text) >= 3 {
		if out, err := hex.AppendDecode(dst, text[1:3]); err == nil {
			return out, 3
		}
	}
	return dst, 0
}

func decodeBackslash(dst, text []byte) ([]byte, int) {
	if len(text) < 2 {
		return dst, 0
	}
	if i := strings.IndexByte(`"\/bfnrt`, text[1]); i >= 0 {
		return append(dst, "\"\\/\b\f\n\r\t"[i]), 2
	}
	first, ok := parseCodeUnit(text)
	if !ok {
		return dst, 0
	}
	if second, ok := parseCodeUnit(text[6:]); ok {
		if r := utf16.DecodeRune(first, second); r != utf8.RuneError {
			return utf8.AppendRune(dst, r), 12
		}
	}
	return utf8.AppendRune(dst, first), 6
}

// parseCodeUnit parses the \uXXXX sequence at the start of text.
func parseCodeUnit(text []byte) (rune, bool) {
	if len(text) < 6 || text[0] != '\\' || text[1] != 'u' {
		return 0, false
	}
	var unit [2]byte
	_, err := hex.Decode(unit[:], text[2:6])
	return rune(unit[0])<<8 | rune(unit[1]), err == nil
}

// mergeSpans sorts spans, and merges those that overlap or are adjacent.
func mergeSpans(spans []span) []span {
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	merged := spans[:0]
	for _, s := range spans {
		if last := len(merged) - 1; last >= 0 && s.start <= merged[last].end {
			merged[last].end = max(merged[last].end, s.end)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

// appendMasked appends text to dst, with each span replaced by redactionMarker. spans must be sorted, and may extend past the end of text.
func appendMasked(dst, text []byte, spans []span) []byte {
	offset := 0
	for _, s := range spans {
		if s.start >= len(text) {
			break
		}
		dst = append(append(dst, text[offset:s.start]...), redactionMarker...)
		offset = min(s.end, len(text))
	}
	return append(dst, text[offset:]...)
}
