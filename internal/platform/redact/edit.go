package redact

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"toolgate/internal/platform/jsonapi"
)

const maxChanges = 50

// Change is one difference between two values, with secrets masked. From is nil for an added field, and To for a removed field.
type Change struct {
	Path string         `json:"path"`
	From jsontext.Value `json:"from,omitzero"`
	To   jsontext.Value `json:"to,omitzero"`
}

// Diff returns up to maxChanges differences between two values. For a changed secret, both From and To are the redaction marker.
func Diff(before, after jsontext.Value) []Change {
	return appendChanges(nil, "", before, after, false)
}

func appendChanges(changes []Change, path string, before, after jsontext.Value, secret bool) []Change {
	if len(changes) == maxChanges || isEqualJSON(before, after) {
		return changes
	}
	beforeChildren, afterChildren := splitChildren(before), splitChildren(after)
	kind := before.Kind()
	if secret || kind != after.Kind() || kind != '{' && (kind != '[' || len(beforeChildren.names) != len(afterChildren.names)) {
		return append(changes, Change{Path: RedactText(path), From: summarizeValue(before, secret), To: summarizeValue(after, secret)})
	}
	added := slices.DeleteFunc(afterChildren.names, func(name string) bool { return beforeChildren.values[name] != nil })
	for _, name := range append(beforeChildren.names, added...) {
		changes = appendChanges(changes, joinPath(path, kind, name), beforeChildren.values[name], afterChildren.values[name], IsSecretKey(name))
	}
	return changes
}

func summarizeValue(v jsontext.Value, secret bool) jsontext.Value {
	switch {
	case v == nil:
		return nil
	case secret:
		return appendQuoted(nil, redactionMarker)
	}
	if v = RedactJSON(v); len(v) > maxSummaryChars {
		return appendQuoted(nil, truncationMarker)
	}
	return v
}

// Unmask takes an edited copy of Mask(actual), and restores the original value of each unchanged masked field.
// It fails if the original of a remaining marker is ambiguous: in a string that was changed, or in a list that was reordered.
func Unmask(edited, actual jsontext.Value) (jsontext.Value, error) {
	masked, _ := Mask(actual)
	return unmask("", edited, masked, actual)
}

func unmask(path string, edited, masked, actual jsontext.Value) (jsontext.Value, error) {
	kind := edited.Kind()
	switch {
	case actual != nil && isEqualJSON(edited, masked):
		return actual, nil
	case !hasMask(edited):
		return edited, nil
	case kind == '"' && hasMask(actual) && isEqualJSON(masked, actual):
		return edited, nil // the original string contained the marker literally, and nothing was masked
	case kind == '"' || kind != masked.Kind():
		return nil, newUnresolvedMaskError(path)
	}
	editedChildren, maskedChildren, actualChildren := splitChildren(edited), splitChildren(masked), splitChildren(actual)
	if kind == '[' && !editedChildren.isAlignedWith(maskedChildren) {
		return nil, newUnresolvedMaskError(path)
	}
	restored := make([][]byte, len(editedChildren.names))
	for i, name := range editedChildren.names {
		if strings.Contains(name, redactionMarker) && actualChildren.values[name] == nil {
			return nil, newUnresolvedMaskError(joinPath(path, kind, name))
		}
		value, err := unmask(joinPath(path, kind, name), editedChildren.values[name], maskedChildren.values[name], actualChildren.values[name])
		if err != nil {
			return nil, err
		}
		if kind == '{' {
			restored[i] = append(appendQuoted(nil, name), ':')
		}
		restored[i] = append(restored[i], value...)
	}
	brackets := map[jsontext.Kind]string{'{': "{%s}", '[': "[%s]"}
	return fmt.Appendf(nil, brackets[kind], bytes.Join(restored, []byte(","))), nil
}

func newUnresolvedMaskError(path string) error {
	return fmt.Errorf("%s was changed and still contains %s", RedactText(path), redactionMarker)
}

func hasMask(v jsontext.Value) bool {
	canonical, _ := jsonapi.Canonicalize(v) // decodes a marker that was written with escape sequences
	return bytes.Contains(canonical, []byte(redactionMarker))
}

func isEqualJSON(a, b jsontext.Value) bool {
	first, _ := jsonapi.Canonicalize(a) // fails only for an absent value, which stays empty
	second, _ := jsonapi.Canonicalize(b)
	return bytes.Equal(first, second)
}

// children are the members of an object by name, or the items of a list by index.
type children struct {
	names  []string
	values map[string]jsontext.Value
}

func splitChildren(v jsontext.Value) children {
	p := children{values: map[string]jsontext.Value{}}
	dec := newDecoder(v)
	for _, err := dec.ReadToken(); err == nil && !slices.Contains([]jsontext.Kind{0, '}', ']'}, dec.PeekKind()); {
		name := strconv.Itoa(len(p.names))
		if v.Kind() == '{' {
			token, _ := dec.ReadToken() // ReadValue returns the same error
			name = token.String()
		}
		var value jsontext.Value
		value, err = dec.ReadValue()
		p.names, p.values[name] = append(p.names, name), value.Clone()
	}
	return p
}

// isAlignedWith reports whether the items correspond by index: the lists have equal length and differ in at most one item.
func (p children) isAlignedWith(other children) bool {
	differing := slices.DeleteFunc(slices.Clone(p.names), func(name string) bool { return isEqualJSON(p.values[name], other.values[name]) })
	return len(p.names) == len(other.names) && len(differing) <= 1
}

func joinPath(parent string, kind jsontext.Kind, name string) string {
	if kind == '[' {
		return parent + "[" + name + "]"
	}
	return strings.TrimPrefix(parent+"."+name, ".")
}
