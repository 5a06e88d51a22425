package policy

import (
	"bytes"
	"encoding/json/jsontext"
	"iter"
	"strconv"
	"strings"
	"unicode"

	"toolgate/internal/platform/jsonapi"
)

// The JSON types, identified by the kind of their first token. kindBool represents both true and false.
const (
	kindNull   jsontext.Kind = 'n'
	kindBool   jsontext.Kind = 't'
	kindString jsontext.Kind = '"'
	kindNumber jsontext.Kind = '0'
	kindObject jsontext.Kind = '{'
	kindArray  jsontext.Kind = '['
)

// value is an argument value or a predicate's operand.
type value struct {
	kind       jsontext.Kind
	isSymbolic bool   // represents any value of its kind that equals no operand
	text       string // of a string or a boolean
	number     decimal
	raw        jsontext.Value
}

// ambiguousValue is the sentinel for a field whose name differs in letter case, or whose parent has an unexpected type.
var ambiguousValue = new(value)

func newValue(raw jsontext.Value) *value {
	v := &value{kind: raw.Kind(), raw: raw}
	switch v.kind {
	case 't', 'f':
		v.kind, v.text = kindBool, v.kind.String()
	case kindNumber:
		v.number = parseDecimal(string(raw))
	case kindString:
		v.text = jsonapi.GetString(raw)
	}
	return v
}

// matchAny compares v with each option. The result is indeterminate if no option has v's type, unless all options are null.
func (v *value) matchAny(options []*value) matchResult {
	var sameType, otherType, hasIndeterminate bool
	for _, option := range options {
		if option.kind != v.kind {
			otherType = otherType || option.kind != kindNull
			continue
		}
		result := v.equals(option)
		if result == matched {
			return matched
		}
		sameType, hasIndeterminate = true, hasIndeterminate || result == indeterminate
	}
	if hasIndeterminate || otherType && !sameType {
		return indeterminate
	}
	return mismatched
}

// equals compares v with other, which must have the same kind.
func (v *value) equals(other *value) matchResult {
	switch {
	case v.isSymbolic:
		return mismatched
	case v.kind == kindNumber:
		return toMatchResult(v.number.compare(&other.number) == 0)
	case v.kind == kindObject, v.kind == kindArray:
		return v.deepEquals(other)
	default:
		return toMatchResult(v.text == other.text)
	}
}

// deepEquals compares two objects or arrays. The result is indeterminate if they differ only in types and in the letter case of keys.
func (v *value) deepEquals(other *value) matchResult {
	expectedMembers, folded := map[string]jsontext.Value{}, map[string]bool{}
	for name, raw := range iterateChildren(other.raw) {
		expectedMembers[name], folded[foldCase(name)] = raw, true
	}
	result, count := matched, 0
	for name, raw := range iterateChildren(v.raw) {
		count++
		expected, exact := expectedMembers[name]
		outcome := mismatched
		if exact {
			outcome = newValue(raw).matchAny([]*value{newValue(expected)})
		} else if folded[foldCase(name)] {
			outcome = indeterminate
		}
		if outcome == mismatched {
			return mismatched
		}
		result = max(result, outcome)
	}
	if count < len(expectedMembers) {
		return mismatched
	}
	return result
}

// iterateChildren yields an object's members by name, or an array's elements by index, as subslices of raw.
func iterateChildren(raw jsontext.Value) iter.Seq2[string, jsontext.Value] {
	return func(yield func(string, jsontext.Value) bool) {
		dec := jsontext.NewDecoder(bytes.NewBuffer(raw), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
		openToken, err := dec.ReadToken()
		isObject := openToken.Kind() == kindObject
		for index := 0; err == nil; index++ {
			var name string
			if !isObject {
				name = strconv.Itoa(index)
			} else if key, err := dec.ReadToken(); err == nil && key.Kind() == kindString {
				name = key.String()
			} else {
				return
			}
			if dec.PeekKind() == ']' {
				return
			}
			child, err := dec.ReadValue()
			end := int(dec.InputOffset())
			if err != nil || !yield(name, raw[end-len(child):end]) {
				return
			}
		}
	}
}

// foldCase maps all names that a case-insensitive decoder treats as equal, such as k, K and the Kelvin sign, to one string.
func foldCase(name string) string {
	return strings.Map(func(r rune) rune { return unicode.ToLower(unicode.ToUpper(r)) }, name)
}
