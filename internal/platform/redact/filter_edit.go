package redact

import (
	"bytes"
	"cmp"
	"slices"
)

var plainMarker = []byte(redactionMarker)

// edit replaces a span of a text.
type edit struct {
	span
	replacement []byte
}

// appendShifted appends the edits of a part of a text that starts at offset.
func appendShifted(edits, partEdits []edit, offset int) []edit {
	for _, e := range partEdits {
		edits = append(edits, edit{span{e.start + offset, e.end + offset}, e.replacement})
	}
	return edits
}

// mergeEdits sorts edits, and merges those that overlap. The replacement is that of the edit that starts first.
func mergeEdits(edits []edit) []edit {
	slices.SortStableFunc(edits, func(a, b edit) int { return cmp.Compare(a.start, b.start) })
	merged := edits[:0]
	for _, e := range edits {
		if last := len(merged) - 1; last >= 0 && e.start < merged[last].end {
			merged[last].end = max(merged[last].end, e.end)
		} else {
			merged = append(merged, e)
		}
	}
	return merged
}

// escapeEdits converts sorted edits of jsonEscaping.unescape(escaped) to edits of escaped.
func escapeEdits(escaped []byte, edits []edit) []edit {
	if len(edits) == 0 {
		return nil
	}
	spans := make([]span, len(edits))
	for i, e := range edits {
		spans[i] = e.span
	}
	for i, source := range jsonEscaping.mapSpansToSource(escaped, spans) {
		if edits[i].span = source; bytes.ContainsAny(edits[i].replacement, `"\`) {
			quoted := appendQuoted(nil, edits[i].replacement)
			edits[i].replacement = quoted[1 : len(quoted)-1]
		}
	}
	return edits
}

// applyEdits returns text itself if edits is empty. edits must be sorted, and must not overlap.
func applyEdits(text []byte, edits []edit) []byte {
	if len(edits) == 0 {
		return text
	}
	out, offset := make([]byte, 0, len(text)), 0
	for _, e := range edits {
		out, offset = append(append(out, text[offset:e.start]...), e.replacement...), e.end
	}
	return append(out, text[offset:]...)
}
