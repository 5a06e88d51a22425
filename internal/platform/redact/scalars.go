package redact

import (
	"encoding/json/jsontext"
	"fmt"
	"iter"
)

// scalar is a string or number literal in a JSON text.
type scalar struct {
	raw          jsontext.Value
	start        int
	isName       bool
	parentOffset int // byte offset of the enclosing object or array
}

// iterateScalars yields the member names, strings and numbers of v in order. It stops at the first syntax error.
func iterateScalars(v jsontext.Value) iter.Seq[scalar] {
	return func(yield func(scalar) bool) {
		dec := newDecoder(v)
		parents := []int{0}
		for {
			if kind := dec.PeekKind(); kind != '"' && kind != '0' {
				if _, err := dec.ReadToken(); err != nil {
					return
				}
				parents = append(parents, int(dec.InputOffset()))[:dec.StackDepth()+1]
				continue
			}
			raw, err := dec.ReadValue()
			if err != nil {
				return
			}
			container, read := dec.StackIndex(dec.StackDepth())
			start := int(dec.InputOffset()) - len(raw)
			if !yield(scalar{raw, start, container == '{' && read%2 == 1, parents[len(parents)-1]}) {
				return
			}
		}
	}
}

// rewriteScalars replaces each scalar in v for which change returns non-nil. All other bytes are preserved.
func rewriteScalars(v jsontext.Value, change func(scalar) []byte) jsontext.Value {
	var out []byte
	copied := 0
	for t := range iterateScalars(v) {
		if replacement := change(t); replacement != nil {
			out = append(append(out, v[copied:t.start]...), replacement...)
			copied = t.start + len(t.raw)
		}
	}
	if copied == 0 {
		return v
	}
	return append(out, v[copied:]...)
}

// deduplicateNames appends #N to member names that redaction has made equal, because JSON decoders reject duplicate names.
func deduplicateNames(v jsontext.Value) jsontext.Value {
	type member struct {
		parent int
		name   string
	}
	seen, number := map[member]bool{}, 1
	return rewriteScalars(v, func(t scalar) (replacement []byte) {
		if !t.isName {
			return nil
		}
		name := string(jsonEscaping.unescape(t.raw[1 : len(t.raw)-1]))
		m := member{t.parentOffset, name}
		for seen[m] {
			number++
			m.name = fmt.Sprintf("%s#%d", name, number)
			replacement = appendQuoted(nil, m.name)
		}
		seen[m] = true
		return replacement
	})
}

// ReplaceStrings applies replace to the decoded text of each string value in v. All other bytes are preserved.
func ReplaceStrings(v jsontext.Value, replace func(string) string) jsontext.Value {
	return rewriteScalars(v, func(t scalar) []byte {
		if t.isName || t.raw.Kind() != '"' {
			return nil
		}
		text := string(jsonEscaping.unescape(t.raw[1 : len(t.raw)-1]))
		if replaced := replace(text); replaced != text {
			return appendQuoted(nil, replaced)
		}
		return nil
	})
}
