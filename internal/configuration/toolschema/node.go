package toolschema

import (
	"bytes"
	"encoding/json/jsontext"
	"iter"
	"slices"

	"toolgate/internal/platform/jsonapi"
)

// node is a mutable JSON value that preserves member order and number literals. A nil node is an absent value.
type node struct {
	kind    jsontext.Kind
	literal jsontext.Value   // of a scalar
	items   []*node          // of an array
	names   []string         // of an object, in order
	members map[string]*node // a removed member is nil
}

// parseNode returns nil unless raw is exactly one JSON value without duplicate keys.
func parseNode(raw jsontext.Value) *node {
	if !raw.IsValid() {
		return nil
	}
	return readNode(jsontext.NewDecoder(bytes.NewBuffer(raw)))
}

// readNode ignores errors, because parseNode has validated the input of dec.
func readNode(dec *jsontext.Decoder) *node {
	n := &node{kind: dec.PeekKind()}
	if n.kind != '{' && n.kind != '[' {
		literal, _ := dec.ReadValue()
		n.literal = literal.Clone()
		return n
	}
	_, _ = dec.ReadToken()
	for dec.PeekKind() != '}' && dec.PeekKind() != ']' {
		if n.kind == '[' {
			n.items = append(n.items, readNode(dec))
			continue
		}
		token, _ := dec.ReadToken()
		name := token.String()
		n.set(name, readNode(dec))
	}
	_, _ = dec.ReadToken()
	return n
}

func newObject() *node              { return &node{kind: '{'} }
func newArray(items ...*node) *node { return &node{kind: '[', items: items} }
func newString(text string) *node   { return &node{kind: '"', literal: jsonapi.MustMarshal(text)} }

func (n *node) getKind() jsontext.Kind {
	if n == nil {
		return 0
	}
	return n.kind
}

// getString returns "" unless n is a string.
func (n *node) getString() string {
	if n.getKind() != '"' {
		return ""
	}
	return jsonapi.GetString(n.literal)
}

func (n *node) getItems() []*node {
	if n == nil {
		return nil
	}
	return n.items
}

func (n *node) get(name string) *node {
	if n == nil {
		return nil
	}
	return n.members[name]
}

func (n *node) set(name string, value *node) {
	if n.members == nil {
		n.members = map[string]*node{}
	}
	if _, exists := n.members[name]; !exists {
		n.names = append(n.names, name)
	}
	n.members[name] = value
}

func (n *node) remove(names ...string) {
	for _, name := range names {
		if n.get(name) != nil {
			n.members[name] = nil
		}
	}
}

// ensureObject returns the member name, after replacing it with {} if it is not an object.
func (n *node) ensureObject(name string) *node {
	if n.get(name).getKind() != '{' {
		n.set(name, newObject())
	}
	return n.get(name)
}

func (n *node) iterateMembers() iter.Seq2[string, *node] {
	return func(yield func(string, *node) bool) {
		if n == nil {
			return
		}
		for _, name := range n.names {
			if value := n.members[name]; value != nil && !yield(name, value) {
				return
			}
		}
	}
}

// walkValues calls visit for n and for every value in it, at any depth.
func (n *node) walkValues(visit func(*node)) {
	visit(n)
	for _, item := range n.items {
		item.walkValues(visit)
	}
	for _, value := range n.iterateMembers() {
		value.walkValues(visit)
	}
}

func (n *node) encode() jsontext.Value { return n.appendJSON(nil) }

func (n *node) appendJSON(out []byte) []byte {
	switch n.kind {
	case '[':
		out = append(out, '[')
		for _, item := range n.items {
			out = append(item.appendJSON(out), ',')
		}
		return append(bytes.TrimSuffix(out, []byte(",")), ']')
	case '{':
		out = append(out, '{')
		for name, value := range n.iterateMembers() {
			out, _ = jsontext.AppendQuote(out, name) // name is valid UTF-8
			out = append(value.appendJSON(append(out, ':')), ',')
		}
		return append(bytes.TrimSuffix(out, []byte(",")), '}')
	}
	return append(out, n.literal...)
}

// encodeCanonical returns the JSON text of n with sorted keys.
func (n *node) encodeCanonical() string {
	canonical, _ := jsonapi.Canonicalize(n.encode()) // a node is valid JSON
	return string(canonical)
}

// removeDuplicates retains the first of each set of equal values, in order.
func removeDuplicates(values []*node) []*node {
	seen := map[string]bool{}
	return slices.DeleteFunc(values, func(value *node) bool {
		key := value.encodeCanonical()
		isDuplicate := seen[key]
		seen[key] = true
		return isDuplicate
	})
}
