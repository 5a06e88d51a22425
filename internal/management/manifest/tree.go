package manifest

import (
	"bytes"
	"encoding/json/jsontext"
	"slices"
	"strconv"
	"strings"

	"toolgate/internal/platform/jsonapi"
)

// node is a JSON value that preserves member order, number literals and source line numbers.
type node struct {
	kind     jsontext.Kind
	text     string // the value of a string, or the literal of any other scalar
	key      string // member name in the parent object
	line     int
	children []*node
}

func newObject(members ...*node) *node { return &node{kind: '{', children: members} }

func newString(key, text string) *node { return &node{kind: '"', key: key, text: text} }

// toTree returns the tree of v's JSON encoding, as the API writes it.
func toTree(v any) *node {
	return readTree(jsontext.NewDecoder(bytes.NewBuffer(jsonapi.MustMarshal(v))))
}

// readTree reads one value from dec, whose input must be valid JSON.
func readTree(dec *jsontext.Decoder) *node {
	token, _ := dec.ReadToken()
	n := &node{kind: token.Kind()}
	if n.isScalar() {
		n.text = token.String()
		return n
	}
	for dec.PeekKind() != '}' && dec.PeekKind() != ']' {
		var key string
		if n.kind == '{' {
			key = readTree(dec).text
		}
		n.children = append(n.children, readTree(dec).withKey(key))
	}
	_, _ = dec.ReadToken()
	return n
}

func (n *node) isScalar() bool { return n.kind != '{' && n.kind != '[' }

// isEmpty reports whether the node is nil, null, or an empty object or list.
func (n *node) isEmpty() bool {
	return n == nil || n.kind == 'n' || !n.isScalar() && len(n.children) == 0
}

func (n *node) withKey(key string) *node {
	n.key = key
	return n
}

// getChildren returns nil if n is nil.
func (n *node) getChildren() []*node {
	if n == nil {
		return nil
	}
	return n.children
}

// get returns the member of an object with the name key, the item of a list at the index key, or nil.
func (n *node) get(key string) *node {
	for i, child := range n.getChildren() {
		if n.kind == '{' && child.key == key || n.kind == '[' && strconv.Itoa(i) == key {
			return child
		}
	}
	return nil
}

// getString returns the value of the member key, or "" if it is absent or not a string.
func (n *node) getString(key string) string {
	if child := n.get(key); child != nil && child.kind == '"' {
		return child.text
	}
	return ""
}

// addIfAbsent appends child if n is an object that has no member with the same key.
func (n *node) addIfAbsent(child *node) {
	if n.kind == '{' && n.get(child.key) == nil {
		n.children = append(n.children, child)
	}
}

func (n *node) delete(key string) { n.deleteFunc(func(child *node) bool { return child.key == key }) }

func (n *node) deleteFunc(shouldDelete func(*node) bool) {
	n.children = slices.DeleteFunc(n.children, shouldDelete)
}

func (n *node) clone() *node {
	copied := *n
	copied.children = make([]*node, len(n.children))
	for i, child := range n.children {
		copied.children[i] = child.clone()
	}
	return &copied
}

// MarshalJSONTo implements json.MarshalerTo.
func (n *node) MarshalJSONTo(enc *jsontext.Encoder) error {
	if n.kind == '"' {
		return enc.WriteToken(jsontext.String(n.text))
	} else if n.isScalar() {
		return enc.WriteValue(jsontext.Value(n.text))
	}
	begin, end := jsontext.BeginArray, jsontext.EndArray
	if n.kind == '{' {
		begin, end = jsontext.BeginObject, jsontext.EndObject
	}
	if err := enc.WriteToken(begin); err != nil {
		return err
	}
	for _, child := range n.children {
		if n.kind == '{' {
			if err := enc.WriteToken(jsontext.String(child.key)); err != nil {
				return err
			}
		}
		if err := child.MarshalJSONTo(enc); err != nil {
			return err
		}
	}
	return enc.WriteToken(end)
}

// isEqual compares a and b recursively, ignoring the order of object members.
func isEqual(a, b *node) bool {
	if a == nil || b == nil || a.kind != b.kind || a.text != b.text || len(a.children) != len(b.children) {
		return a == b
	}
	if a.kind == '{' {
		a, b = a.sortByKey(), b.sortByKey()
	}
	return slices.EqualFunc(a.children, b.children, func(x, y *node) bool { return x.key == y.key && isEqual(x, y) })
}

func (n *node) sortByKey() *node {
	return newObject(slices.SortedFunc(slices.Values(n.children), func(a, b *node) int { return strings.Compare(a.key, b.key) })...)
}

// isEquivalent is isEqual, except that all values for which isEmpty is true are equal.
func isEquivalent(a, b *node) bool { return a.isEmpty() && b.isEmpty() || isEqual(a, b) }

// diffFields returns the top-level members that differ between two objects, with their values in after.
func diffFields(before, after *node) map[string]jsontext.Value {
	changed := map[string]jsontext.Value{}
	for _, child := range slices.Concat(before.children, after.children) {
		if value := after.get(child.key); !isEquivalent(before.get(child.key), value) {
			changed[child.key] = jsonapi.MustMarshal(value)
		}
	}
	return changed
}

// omitDefaults recursively deletes the members of n that are equivalent to those of defaults.
func (n *node) omitDefaults(defaults *node) {
	n.deleteFunc(func(child *node) bool {
		defaultValue := defaults.get(child.key)
		if isEquivalent(child, defaultValue) {
			return true
		}
		if child.kind == '{' && !defaultValue.isEmpty() {
			child.omitDefaults(defaultValue)
		}
		return false
	})
}
