package openapi

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v4"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

// convertYAMLToJSON converts syntax nodes instead of decoded values, so number literals are preserved, and dates and keys such as 200 remain strings.
// It accepts duplicate keys, unknown tags and non-decimal numbers, because the user does not control the document.
func convertYAMLToJSON(text []byte, instanceLimits limits.Limits) (jsontext.Value, error) {
	var root yaml.Node
	if err := yaml.Unmarshal(text, &root); err != nil && yaml.Unmarshal(bytes.Map(replaceUnparsableRune, text), &root) != nil {
		return nil, err
	}
	if len(root.Content) == 0 {
		return nil, errors.New("it is empty")
	}
	w := yamlWriter{limits: instanceLimits}
	w.writeValue(root.Content[0], 0)
	return w.out, w.err
}

// replaceUnparsableRune replaces the characters that published descriptions contain and the parser rejects: control characters,
// and the separators that are text in YAML 1.2 but line breaks in YAML 1.1.
func replaceUnparsableRune(r rune) rune {
	if r == '\u2028' || r == '\u2029' || unicode.IsControl(r) && !strings.ContainsRune("\t\n\r", r) {
		return ' '
	}
	return r
}

type yamlWriter struct {
	limits    limits.Limits
	out       []byte
	nodeCount int64
	err       error
}

// checkLimits counts one node, and reports whether conversion may continue. Aliases can expand a small document past the limits.
func (w *yamlWriter) checkLimits(depth int) bool {
	switch w.nodeCount++; {
	case w.err != nil:
	case depth > w.limits.JSONDepth:
		w.err = newDepthError(w.limits)
	case w.nodeCount*8+int64(len(w.out)) > 2*w.limits.ResultBytes:
		w.err = fmt.Errorf("after alias expansion, it is larger than %d bytes (--max-result-bytes)", w.limits.ResultBytes)
	}
	return w.err == nil
}

func (w *yamlWriter) writeValue(n *yaml.Node, depth int) {
	if !w.checkLimits(depth) {
		return
	}
	switch n.Kind {
	case yaml.AliasNode:
		w.writeValue(n.Alias, depth+1)
	case yaml.MappingNode:
		w.out = append(w.out, '{')
		w.writeMembers(n, depth, map[string]bool{})
		w.out = append(w.out, '}')
	case yaml.SequenceNode:
		w.out = append(w.out, '[')
		for i, item := range n.Content {
			if i > 0 {
				w.out = append(w.out, ',')
			}
			w.writeValue(item, depth+1)
		}
		w.out = append(w.out, ']')
	default:
		w.out = append(w.out, convertScalar(n)...)
	}
}

// writeMembers writes the members of n in reverse order, and then those that n merges with <<. It skips keys that are already in writtenKeys.
func (w *yamlWriter) writeMembers(n *yaml.Node, depth int, writtenKeys map[string]bool) {
	var merged []*yaml.Node
	switch n.Kind {
	case yaml.AliasNode:
		merged = []*yaml.Node{n.Alias}
	case yaml.SequenceNode:
		merged = n.Content
	default:
		for i := len(n.Content) - 2; i >= 0 && w.checkLimits(depth); i -= 2 { // the last value of a duplicate key takes precedence
			key, value := n.Content[i], n.Content[i+1]
			if key.Value == "<<" && key.Style == 0 {
				merged = append(merged, value)
			} else if !writtenKeys[key.Value] {
				if len(writtenKeys) > 0 {
					w.out = append(w.out, ',')
				}
				writtenKeys[key.Value] = true
				w.out = append(append(w.out, encodeString(key.Value)...), ':')
				w.writeValue(value, depth+1)
			}
		}
	}
	for _, other := range merged {
		if w.checkLimits(depth) {
			w.writeMembers(other, depth+1, writtenKeys)
		}
	}
}

func convertScalar(n *yaml.Node) jsontext.Value {
	switch n.ShortTag() {
	case "!!null", "!!bool", "!!int", "!!float":
		if encoded := jsontext.Value(n.Value); encoded.IsValid() {
			return encoded
		}
		var value any
		if n.Decode(&value) == nil {
			if encoded, err := jsonapi.Marshal(value); err == nil {
				return encoded
			}
		}
	}
	return encodeString(n.Value)
}
