package redact

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const maxPathSegments = 16

var pathIndexPattern = regexp.MustCompile(`\[(\*|\d+)\]`)

// filterPath selects values by the names and indexes that lead to them.
type filterPath struct {
	segments   []string
	isAnchored bool // it starts at the root of a document, instead of at any depth
}

func parseFilterPath(source string) (filterPath, error) {
	var path filterPath
	source = pathIndexPattern.ReplaceAllString(strings.ReplaceAll(source, "[]", "[*]"), ".$1")
	source, path.isAnchored = strings.CutPrefix(strings.TrimPrefix(source, "$.."), "$.")
	if source == "structuredContent" {
		source, path.isAnchored = "*", true
	}
	path.segments = strings.Split(strings.TrimPrefix(source, "structuredContent."), ".") // so that it also selects the copy in a text block
	isInvalid := func(segment string) bool {
		return segment == "" || segment == "$" || segment != strings.TrimSpace(segment) || segment != "*" && strings.ContainsAny(segment, "*[]")
	}
	switch {
	case strings.HasPrefix(source, "/") || slices.ContainsFunc(path.segments, isInvalid):
		return path, errors.New("must be names, indexes or * separated by dots, such as customer.ssn or items.*.email")
	case len(path.segments) > maxPathSegments || len(source) > maxPatternBytes:
		return path, fmt.Errorf("must have at most %d segments and %d bytes", maxPathSegments, maxPatternBytes)
	}
	return path, nil
}

// pathCursor is a partial match: the location of the current value matches path.segments[:matchedCount].
type pathCursor struct {
	path                      *filterPath
	filterIndex, matchedCount int
}

func (c pathCursor) isComplete() bool { return c.matchedCount == len(c.path.segments) }

// appendCursors appends those of added that cursors does not contain. It does not modify the array of cursors.
func appendCursors(cursors []pathCursor, added ...pathCursor) []pathCursor {
	cursors = slices.Clip(cursors)
	for _, c := range added {
		if !slices.Contains(cursors, c) {
			cursors = append(cursors, c)
		}
	}
	return cursors
}

// advanceCursors returns the cursors of the child with the given name or index. An unanchored path can start at any child.
func (s *filterScan) advanceCursors(cursors []pathCursor, name []byte) (advanced []pathCursor) {
	for _, candidates := range [...][]pathCursor{cursors, s.unanchoredCursors} {
		for _, c := range candidates {
			if c.isComplete() {
				continue
			}
			if segment := c.path.segments[c.matchedCount]; segment == "*" || bytes.EqualFold([]byte(segment), name) {
				c.matchedCount++
				advanced = append(advanced, c)
			}
		}
	}
	return advanced
}

// enterMember returns the cursors of a member. A flattened name such as "customer.ssn" also counts as one segment for each part.
func (s *filterScan) enterMember(cursors []pathCursor, name []byte) []pathCursor {
	advanced := s.advanceCursors(cursors, name)
	if bytes.IndexByte(name, '.') < 0 {
		return advanced
	}
	for part := range bytes.SplitSeq(name, []byte(".")) {
		cursors = s.advanceCursors(cursors, part)
	}
	return appendCursors(advanced, cursors...)
}

// enterItem returns the cursors of an array's item. A path may omit the index, so the array's own cursors remain.
func (s *filterScan) enterItem(cursors []pathCursor, index int) []pathCursor {
	var buffer [20]byte
	return appendCursors(cursors, s.advanceCursors(cursors, strconv.AppendInt(buffer[:0], int64(index), 10))...)
}

// matchQuotedNames returns an edit for each value that follows a path's last name in quotes, as in "ssn": … or 'ssn': ….
// It applies to text that is not valid JSON, such as a Python dict or an excerpt, in which the parents of a member are unknown.
func (s *filterScan) matchQuotedNames(text []byte) (edits []edit) {
	if !s.hasPaths() {
		return nil
	}
	for colon := findNextByte(text, 0, ':'); colon < len(text) && !s.isOverLimit(); colon = findNextByte(text, colon+1, ':') {
		var value span
		for _, candidates := range [...][]pathCursor{s.anchoredCursors, s.unanchoredCursors} {
			for _, c := range candidates {
				if hasQuotedSuffix(text[:colon], c.path.getLastName()) {
					if value = scanLiteral(text, colon+1); value.start < value.end {
						s.countMatches(c.filterIndex, KindPath, 1)
					}
				}
			}
		}
		if value.start < value.end {
			edits, colon = append(edits, edit{value, plainMarker}), value.end-1
		}
	}
	return edits
}

// getLastName returns the last segment that is not *, or * if there is none.
func (p *filterPath) getLastName() string {
	for _, segment := range slices.Backward(p.segments) {
		if segment != "*" {
			return segment
		}
	}
	return "*"
}

func hasQuotedSuffix(text []byte, name string) bool {
	start, end := len(text)-len(name)-2, len(text)-1
	return start >= 0 && isInSet(text[end], `"'`) && text[start] == text[end] && bytes.EqualFold(text[start+1:end], []byte(name))
}

// scanLiteral returns the span of the value that starts at or after i, without its quotes. An unquoted scalar ends at a delimiter.
func scanLiteral(text []byte, i int) span {
	if i = skipWhile(text, i, func(c byte) bool { return c <= ' ' }); i < len(text) && isInSet(text[i], `"'{[`) {
		return scanValue(text, i, "")
	}
	return span{i, skipWhile(text, i, func(c byte) bool { return !isInSet(c, ",}]\r\n") })}
}
