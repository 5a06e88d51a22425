package redact

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"unicode/utf8"
)

const (
	maxPatternBytes = 1024
	// maxPatternInstructions bounds the work for one byte of text, which counted repetitions multiply.
	maxPatternInstructions = 2000
	// maxPatternPasses bounds how many times, on average, the searches for one pattern may read each byte of a text.
	maxPatternPasses = 16
)

// filterPattern finds all matches of a regular expression in linear time. Regexp.FindAll is quadratic for a pattern such as
// a(.*z)?, because each search reads to the end of the text before it returns a short match.
type filterPattern struct {
	first *regexp.Regexp
	next  *regexp.Regexp // skips one character, which is the context for ^ and \b. Group 1 is the match
}

func compileFilterPattern(source string) (*filterPattern, error) {
	if len(source) > maxPatternBytes {
		return nil, fmt.Errorf("must have at most %d bytes", maxPatternBytes)
	}
	parsed, err := syntax.Parse(source, syntax.Perl)
	if err != nil {
		return nil, fmt.Errorf("must be an RE2 regular expression: %w", err)
	}
	if program, err := syntax.Compile(parsed.Simplify()); err != nil || len(program.Inst) > maxPatternInstructions {
		return nil, fmt.Errorf("must compile to at most %d instructions", maxPatternInstructions)
	}
	first, firstErr := regexp.Compile(source)
	next, nextErr := regexp.Compile(`(?s:.)(` + parsed.String() + `)`)
	if err := errors.Join(firstErr, nextErr); err != nil {
		return nil, fmt.Errorf("must be an RE2 regular expression: %w", err)
	}
	if first.MatchString("") {
		return nil, errors.New("must not match the empty string")
	}
	return &filterPattern{first, next}, nil
}

// findMatches returns the non-empty matches. If the searches exceed maxPatternPasses, the rest of text counts as one match.
func (p *filterPattern) findMatches(text []byte) (spans []span) {
	match := p.first.FindIndex(text)
	for remainingBytes := maxPatternPasses * len(text); match != nil; {
		start, end := match[0], match[1]
		if start < end {
			spans = append(spans, span{start, end})
		}
		if end == len(text) || len(spans) > MaxFilterMatches {
			break
		}
		if remainingBytes < 0 {
			return append(spans, span{end, len(text)})
		}
		offset := end // after an empty match, the next search starts one character later
		if start < end {
			_, width := utf8.DecodeLastRune(text[start:end])
			offset -= width
		}
		reader := bytes.NewReader(text[offset:])
		if match = p.next.FindReaderSubmatchIndex(reader); match != nil {
			match = []int{offset + match[2], offset + match[3]}
		}
		remainingBytes -= len(text) - offset - reader.Len()
	}
	return spans
}
