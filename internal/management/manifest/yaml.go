package manifest

import (
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"toolgate/internal/platform/redact"
)

// Limits on a document after alias expansion.
const (
	maxValues    = 1_000_000
	maxTextBytes = 32 << 20
	maxDepth     = 100
)

// parseYAML parses text, which must contain exactly one non-empty YAML document. It rejects duplicate keys and ambiguous numbers.
func parseYAML(text string) (*node, error) {
	loader, err := yaml.NewLoader(strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	var root *node
	bareTags := findBareTags(text)
	for {
		var document yaml.Node
		if err := loader.Load(&document); errors.Is(err, io.EOF) {
			break
		} else if syntaxErr, ok := errors.AsType[*yaml.LoadError](err); ok {
			return nil, convertSyntaxError(syntaxErr, text)
		} else if err != nil {
			return nil, newLineError(1, "%v", err)
		}
		next, err := (&yamlConverter{bareTags: bareTags}).convertNode(document.Content[0], 0)
		switch {
		case err != nil:
			return nil, err
		case next.kind == 'n':
		case root != nil:
			return nil, newLineError(next.line, "a second document starts here; a file must contain only one")
		default:
			root = next
		}
	}
	if root == nil || root.kind != '{' {
		return nil, newLineError(1, "the file must contain a mapping, with keys such as connections and policies")
	}
	return root, nil
}

// convertSyntaxError quotes the start of the line, so that a tab or another invisible character is visible in the message.
func convertSyntaxError(e *yaml.LoadError, text string) error {
	line, message := max(e.Mark.Line, 1), e.Message
	if lines := strings.SplitN(text, "\n", line+1); line <= len(lines) {
		message += fmt.Sprintf(", in the line that starts %.20q", lines[line-1])
	}
	if contextLine := e.ContextMark.Line; contextLine > 0 && contextLine != line {
		message += fmt.Sprintf(", %s from line %d", e.ContextMsg, contextLine)
	}
	return newLineError(line, "%s", message)
}

// yamlConverter tracks the size of the converted tree, because nested aliases can expand exponentially.
type yamlConverter struct {
	valueCount, byteCount int
	bareTags              map[position]bool
}

type position struct{ line, column int }

const tagHint = "; put a value that starts with ! in single quotes"

// findBareTags returns the position of each ! that precedes whitespace. At the start of a value it is a tag that
// the loader discards, which would invert an expression such as "! sql.isReadOnly(args.sql)".
func findBareTags(text string) map[position]bool {
	positions := map[position]bool{}
	for lineIndex, line := range strings.Split(text, "\n") {
		column := 0
		for offset, r := range line {
			if column++; r == '!' && (offset+1 == len(line) || line[offset+1] <= ' ') {
				positions[position{lineIndex + 1, column}] = true
			}
		}
	}
	return positions
}

func (c *yamlConverter) convertNode(y *yaml.Node, depth int) (*node, error) {
	if c.valueCount, c.byteCount = c.valueCount+1, c.byteCount+len(y.Value); c.valueCount > maxValues || c.byteCount > maxTextBytes {
		return nil, newLineError(y.Line, "after alias expansion, the file has more than %d values or %d MiB", maxValues, maxTextBytes>>20)
	}
	if depth > maxDepth {
		return nil, newLineError(y.Line, "values are nested deeper than %d levels, or an alias refers to itself", maxDepth)
	}
	if c.bareTags[position{y.Line, y.Column}] {
		return nil, newLineError(y.Line, "the tag ! is not supported"+tagHint)
	}
	switch y.Kind {
	case yaml.AliasNode:
		return c.convertNode(y.Alias, depth+1)
	case yaml.MappingNode:
		return c.convertMapping(y, depth)
	case yaml.SequenceNode:
		list := &node{kind: '[', line: y.Line}
		for _, item := range y.Content {
			child, err := c.convertNode(item, depth+1)
			if err != nil {
				return nil, err
			}
			list.children = append(list.children, child)
		}
		return list, nil
	default:
		return convertScalar(y)
	}
}

func (c *yamlConverter) convertMapping(y *yaml.Node, depth int) (*node, error) {
	n, keyLines := &node{kind: '{', line: y.Line}, map[string]int{}
	var merged []*node
	for pair := range slices.Chunk(y.Content, 2) {
		key := pair[0]
		c.byteCount += len(key.Value)
		value, err := c.convertNode(pair[1], depth+1)
		switch {
		case err != nil:
			return nil, err
		case key.Kind != yaml.ScalarNode:
			return nil, newLineError(key.Line, "a key must be a scalar")
		case key.ShortTag() == "!!merge" && value.kind == '[':
			merged = append(merged, value.children...)
		case key.ShortTag() == "!!merge":
			merged = append(merged, value)
		case keyLines[key.Value] != 0:
			return nil, newLineError(key.Line, "%s is already set on line %d", key.Value, keyLines[key.Value])
		default:
			value.line, keyLines[key.Value] = key.Line, key.Line
			n.children = append(n.children, value.withKey(key.Value))
		}
	}
	for _, source := range merged {
		if source.kind != '{' {
			return nil, newLineError(y.Line, "<< merges only mappings")
		}
		for _, child := range source.children {
			if keyLines[child.key] == 0 {
				keyLines[child.key], n.children = child.line, append(n.children, child)
			}
		}
	}
	return n, nil
}

// convertScalar copies number literals without parsing them, so that no precision is lost.
func convertScalar(y *yaml.Node) (*node, error) {
	n := &node{kind: '"', text: y.Value, line: y.Line}
	switch tag := y.ShortTag(); {
	case isNumber(y.Value) && (y.Style == 0 || tag == "!!int" || tag == "!!float"):
		n.kind = '0'
	case tag == "!!int", tag == "!!float":
		return nil, newLineError(y.Line, "%s could be read in more than one way: write a plain decimal number, or put it in quotes", y.Value)
	case tag == "!!null":
		n.kind, n.text = 'n', "null"
	case tag == "!!bool" && (strings.EqualFold(y.Value, "true") || strings.EqualFold(y.Value, "false")):
		n.text = strings.ToLower(y.Value)
		n.kind = jsontext.Kind(n.text[0])
	case tag != "!!str" && tag != "!!timestamp" && tag != "!!merge":
		return nil, newLineError(y.Line, "the tag %s is not supported"+tagHint, tag)
	}
	return n, nil
}

func isNumber(text string) bool {
	return jsontext.Value(text).Kind() == '0' && jsontext.Value(text).IsValid()
}

// formatYAML returns YAML that parseYAML converts back to an equal tree.
func formatYAML(n *node) string {
	text, err := yaml.Dump(n.toYAMLNode(), yaml.WithV4Defaults(), yaml.WithCompactSeqIndent(false), yaml.WithLineWidth(-1))
	if err != nil {
		panic(err) // the tree is valid JSON
	}
	return redact.EscapeInvisible(string(text), "\n") // toYAMLNode double-quotes every string with an invisible character
}

// maxFlowListLength is the maximum length of a list of scalars that is written on one line.
const maxFlowListLength = 6

func (n *node) toYAMLNode() *yaml.Node {
	y := &yaml.Node{Kind: yaml.ScalarNode, Value: n.text}
	switch n.kind {
	case '"':
		y.Tag = "!!str"
		if isNumber(n.text) || n.text == "<<" || strings.ContainsFunc(n.text, redact.IsInvisible) {
			y.Style = yaml.DoubleQuotedStyle
		}
	case '{':
		y.Kind = yaml.MappingNode
		for _, child := range n.children {
			y.Content = append(y.Content, newString("", child.key).toYAMLNode(), child.toYAMLNode())
		}
	case '[':
		y.Kind = yaml.SequenceNode
		for _, child := range n.children {
			y.Content = append(y.Content, child.toYAMLNode())
		}
		if len(n.children) <= maxFlowListLength && !slices.ContainsFunc(n.children, func(child *node) bool { return !child.isScalar() }) {
			y.Style = yaml.FlowStyle
		}
	}
	return y
}
