package policy

import (
	"encoding/json/jsontext"
	"slices"
	"strconv"
	"strings"

	exact "github.com/shopspring/decimal"

	"toolgate/internal/policy/expression"
)

// argumentSource provides a call's arguments to predicates.
type argumentSource interface {
	findValue(*field) *value // nil if the field is absent
	matchesPattern(t *predicate, text *value) bool
	hasHash(hash string) bool
	evaluateCondition(*expression.Program) (bool, error)
	evaluateAmount(*expression.Program) (exact.Decimal, error)
}

// field is an argument path that a predicate references, or a prefix of one.
type field struct {
	index        int // into callArguments.values
	name         string
	path         string
	isIndex      bool
	hasPredicate bool
	children     map[string][]*field // by case-folded name
}

// fieldTree contains every field that a company's predicates reference, so that one pass over the arguments extracts all of them.
type fieldTree struct {
	root field
	size int
}

func newFieldTree() *fieldTree { return &fieldTree{size: 1} }

func (t *fieldTree) add(path string) *field {
	node := &t.root
	for name := range strings.SplitSeq(path, ".") {
		folded := foldCase(name)
		existingIndex := slices.IndexFunc(node.children[folded], func(f *field) bool { return f.name == name })
		if existingIndex >= 0 {
			node = node.children[folded][existingIndex]
			continue
		}
		arrayIndex, err := strconv.ParseUint(name, 10, 31)
		child := &field{index: t.size, name: name, isIndex: err == nil && strconv.FormatUint(arrayIndex, 10) == name}
		t.size++
		if node.children == nil {
			node.children = map[string][]*field{}
		}
		node.children[folded] = append(node.children[folded], child)
		node = child
	}
	node.path, node.hasPredicate = path, true
	return node
}

// callArguments is the argumentSource of a real call. It parses raw on the first lookup, and retains only the referenced fields.
type callArguments struct {
	raw         jsontext.Value
	hash        string
	evalContext *evalContext
	values      []*value
	input       *expression.Input // built for the first expression
}

func (a *callArguments) findValue(f *field) *value {
	if a.values == nil {
		fields := a.evalContext.engine.fields
		a.values = make([]*value, fields.size)
		a.visit(&fields.root, a.raw)
	}
	return a.values[f.index]
}

func (a *callArguments) matchesPattern(p *predicate, text *value) bool {
	return p.pattern.MatchString(text.text)
}

func (a *callArguments) hasHash(hash string) bool { return a.hash == hash }

func (a *callArguments) visit(f *field, raw jsontext.Value) {
	if f.hasPredicate {
		a.values[f.index] = newValue(raw)
	}
	kind := raw.Kind()
	if f.children == nil || kind == kindNull || len(raw) == 0 {
		return
	}
	if kind != kindObject {
		// A string or array in place of an expected object could contain the field in a form that the predicate cannot read.
		a.markChildrenAmbiguous(f, kind == kindArray)
		if kind != kindArray {
			return
		}
	}
	for name, child := range iterateChildren(raw) {
		for _, childField := range f.children[foldCase(name)] {
			if childField.name != name {
				a.markAmbiguous(childField)
			} else if a.values[childField.index] != ambiguousValue {
				a.visit(childField, child)
			}
		}
	}
}

func (a *callArguments) markAmbiguous(f *field) {
	if a.values[f.index] != ambiguousValue {
		a.values[f.index] = ambiguousValue
		a.markChildrenAmbiguous(f, false)
	}
}

func (a *callArguments) markChildrenAmbiguous(f *field, exceptIndexes bool) {
	for _, variants := range f.children {
		for _, child := range variants {
			if !exceptIndexes || !child.isIndex {
				a.markAmbiguous(child)
			}
		}
	}
}
