package redact

import (
	"bytes"
	"encoding/base64"
	"encoding/json/jsontext"
	"slices"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
)

// maxTextDepth bounds the nesting of JSON in strings, each level of which is one more pass. A deeper text makes the scan incomplete.
const maxTextDepth = 12

// filterScan is the state of one FilterJSON or FilterText call.
type filterScan struct {
	filters                            []*Filter
	anchoredCursors, unanchoredCursors []pathCursor // the start of each path
	secretFilterIndexes                []int

	counts     []map[string]int
	matchCount int
	isTooDeep  bool
}

func newFilterScan(filters []*Filter) *filterScan {
	s := &filterScan{filters: filters}
	for filterIndex, f := range filters {
		for i := range f.paths {
			if cursor := (pathCursor{path: &f.paths[i], filterIndex: filterIndex}); cursor.path.isAnchored {
				s.anchoredCursors = append(s.anchoredCursors, cursor)
			} else {
				s.unanchoredCursors = append(s.unanchoredCursors, cursor)
			}
		}
		if slices.Contains(f.Config.Detectors, KindSecret) {
			s.secretFilterIndexes = append(s.secretFilterIndexes, filterIndex)
		}
	}
	return s
}

func (s *filterScan) hasPaths() bool          { return len(s.anchoredCursors)+len(s.unanchoredCursors) > 0 }
func (s *filterScan) hasSecretDetector() bool { return len(s.secretFilterIndexes) > 0 }
func (s *filterScan) isOverLimit() bool       { return s.matchCount > MaxFilterMatches || s.isTooDeep }

func (s *filterScan) countMatches(filterIndex int, kind string, count int) {
	if s.counts == nil {
		s.counts = make([]map[string]int, len(s.filters))
	}
	if s.counts[filterIndex] == nil {
		s.counts[filterIndex] = map[string]int{}
	}
	s.counts[filterIndex][kind] += count
	s.matchCount += count
}

// countPathMatches counts each complete cursor, and reports whether there is one.
func (s *filterScan) countPathMatches(cursors []pathCursor) (isMatch bool) {
	for _, c := range cursors {
		if c.isComplete() {
			s.countMatches(c.filterIndex, KindPath, 1)
			isMatch = true
		}
	}
	return isMatch
}

func (s *filterScan) countSecretMatch() {
	for _, filterIndex := range s.secretFilterIndexes {
		s.countMatches(filterIndex, KindSecret, 1)
	}
}

// matchText appends an edit for each match of a pattern or detector in text, or in its percent or backslash decoding.
func (s *filterScan) matchText(edits []edit, text []byte, usesPatterns bool) []edit {
	for filterIndex, f := range s.filters {
		for _, m := range f.matchers {
			if (usesPatterns || m.kind != KindPattern) && !s.isOverLimit() {
				edits = s.appendMatches(edits, filterIndex, m.kind, findInEncodedText(text, maxEncodingDepth, m.find))
			}
		}
	}
	return edits
}

// matchAcrossDocuments appends an edit for each match of a pattern that contains a quote, and so is not within one JSON string.
func (s *filterScan) matchAcrossDocuments(edits []edit, text []byte) []edit {
	lacksQuote := func(match span) bool { return bytes.IndexByte(text[match.start:match.end], '"') < 0 }
	for filterIndex, f := range s.filters {
		for _, m := range f.matchers {
			if m.kind == KindPattern && !s.isOverLimit() {
				edits = s.appendMatches(edits, filterIndex, m.kind, slices.DeleteFunc(m.find(text), lacksQuote))
			}
		}
	}
	return edits
}

func (s *filterScan) appendMatches(edits []edit, filterIndex int, kind string, matches []span) []edit {
	if len(matches) > 0 {
		s.countMatches(filterIndex, kind, len(matches))
	}
	for _, match := range matches {
		edits = append(edits, edit{match, plainMarker})
	}
	return edits
}

// scanText returns the sorted edits of text. A JSON document in it is scanned as JSON, up to its first syntax error.
func (s *filterScan) scanText(text []byte, state valueState) (edits []edit) {
	offset := 0
	for start := findDocument(text, 0); start < len(text) && !s.isOverLimit(); start = findDocument(text, offset) {
		edits = appendShifted(edits, s.scanProse(text[offset:start], state), offset)
		document := s.scanDocument(text[start:], valueState{cursors: state.cursors, textDepth: state.textDepth})
		edits, offset = appendShifted(edits, document.edits, start), start+document.end
	}
	if offset == 0 {
		return s.scanProse(text, state)
	}
	edits = appendShifted(edits, s.scanProse(text[offset:], state), offset)
	return mergeEdits(s.matchAcrossDocuments(edits, text))
}

// findDocument returns the first offset from offset on at which an object with a member, or an array of such objects, starts.
// At offset 0, a text that is one valid array or string is a document too. The result is len(text) if there is none.
func findDocument(text []byte, offset int) int {
	isSpace := func(c byte) bool { return c <= ' ' }
	if start := skipWhile(text, 0, isSpace); offset == 0 && start < len(text) && isInSet(text[start], `["`) {
		if jsontext.Value(text).IsValid(jsontext.AllowDuplicateNames(true)) {
			return start
		}
	}
	for start := findNextByte(text, offset, '{'); start < len(text); start = findNextByte(text, start+1, '{') {
		if hasPrefix(text[skipWhile(text, start+1, isSpace):], `"`) {
			if before := bytes.TrimRight(text[offset:start], " \t\r\n"); bytes.HasSuffix(before, []byte("[")) {
				return offset + len(before) - 1
			}
			return start
		}
	}
	return len(text)
}

// scanProse returns the sorted edits of text that contains no JSON document, unless that is escaped.
func (s *filterScan) scanProse(text []byte, state valueState) []edit {
	if len(text) == 0 {
		return nil
	}
	if bytes.Contains(text, []byte(`\":`)) {
		return s.scanEscapedText(text, state)
	}
	return mergeEdits(s.matchText(s.matchQuotedNames(text), text, true))
}

// scanEscapedText is scanText for text with JSON escape sequences. No edit splits a sequence.
func (s *filterScan) scanEscapedText(escaped []byte, state valueState) []edit {
	if state.textDepth++; state.textDepth > maxTextDepth {
		s.isTooDeep = true
		return nil
	}
	return escapeEdits(escaped, s.scanText(jsonEscaping.unescape(escaped), state))
}

// scanBase64 returns one edit that replaces the string literal raw, if it encodes text with a match. Binary data is not scanned.
func (s *filterScan) scanBase64(raw jsontext.Value, state valueState) (edits []edit, isBase64 bool) {
	data, err := base64.RawStdEncoding.AppendDecode(nil, bytes.TrimRight(jsonEscaping.unescape(raw[1:len(raw)-1]), "=\r\n"))
	if err != nil {
		return nil, false
	}
	charset := encoding.Nop
	if hasPrefix(data, "\xff\xfe") {
		charset = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	} else if hasPrefix(data, "\xfe\xff") {
		charset = unicode.UTF16(unicode.BigEndian, unicode.UseBOM)
	}
	if isBinary(data) && charset == encoding.Nop {
		return nil, true
	}
	text, _ := charset.NewDecoder().Bytes(data) // replaces invalid input, and does not fail
	if edits = s.scanText(text, state); len(edits) == 0 {
		return nil, true
	}
	masked, _ := charset.NewEncoder().Bytes(applyEdits(text, edits))
	return []edit{{span{1, len(raw) - 1}, base64.StdEncoding.AppendEncode(nil, masked)}}, true
}

// isBinary reports whether data has a NUL byte and is not valid UTF-8.
func isBinary(data []byte) bool { return bytes.IndexByte(data, 0) >= 0 && !utf8.Valid(data) }
