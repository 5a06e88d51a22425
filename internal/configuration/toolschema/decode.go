package toolschema

import (
	"bytes"
	stdjson "encoding/json" // only for Number, which the validator compares exactly
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// maxDigits limits a number's length and exponent, since the validator expands each number to full precision.
const maxDigits = 1000

// decodeJSON decodes the projected parts of raw into the representation that the validator requires.
func decodeJSON(raw jsontext.Value, p *projection) (any, error) {
	dec := jsontext.NewDecoder(bytes.NewBuffer(raw))
	value, err := decodeValue(dec, p)
	if err != nil {
		path := slices.Collect(dec.StackPointer().Tokens())
		if errors.Is(err, errNumberTooLarge) {
			return nil, newArgumentsError(newIssue(path, "number_too_large", err.Error()))
		}
		return nil, newArgumentsError(newIssue(path, "invalid_json", "must be valid JSON, with no repeated field"))
	}
	return value, nil
}

var errNumberTooLarge = fmt.Errorf("must have at most %d digits, and an exponent within ±%[1]d", maxDigits)

func decodeValue(dec *jsontext.Decoder, p *projection) (any, error) {
	if placeholder := p.getPlaceholder(dec.PeekKind()); placeholder != nil {
		_, err := dec.ReadValue()
		return placeholder, err
	}
	token, err := dec.ReadToken()
	if err != nil {
		return nil, err
	}
	switch token.Kind() {
	case '{':
		return decodeObject(dec, p)
	case '[':
		return decodeArray(dec)
	case '0':
		return decodeNumber(token.String())
	case '"':
		return token.String(), nil
	case 'n':
		return nil, nil
	default:
		return token.Bool(), nil
	}
}

func decodeObject(dec *jsontext.Decoder, p *projection) (any, error) {
	object := map[string]any{}
	for {
		token, err := dec.ReadToken()
		if err != nil || token.Kind() == '}' {
			return object, err
		}
		name := token.String()
		if object[name], err = decodeValue(dec, p.getMember(name)); err != nil {
			return nil, err
		}
	}
}

func decodeArray(dec *jsontext.Decoder) (any, error) {
	array := []any{}
	for dec.PeekKind() != ']' {
		item, err := decodeValue(dec, nil)
		if err != nil {
			return nil, err
		}
		array = append(array, item)
	}
	_, err := dec.ReadToken()
	return array, err
}

func decodeNumber(text string) (any, error) {
	if len(text) > maxDigits {
		return nil, errNumberTooLarge
	}
	if index := strings.IndexAny(text, "eE"); index >= 0 {
		if exponent, err := strconv.Atoi(text[index+1:]); err != nil || exponent > maxDigits || exponent < -maxDigits {
			return nil, errNumberTooLarge
		}
	}
	return stdjson.Number(text), nil
}

// projection is the part of a value that a schema constrains, so that the rest need not be decoded. A nil projection includes the whole value.
type projection struct {
	members map[string]*projection // nil if no member is constrained; a member that is absent from the map gets typeOnly
}

var typeOnly = &projection{}

// newProjection handles only simple keywords, and returns nil if schema has any other.
func newProjection(schema any) *projection {
	keywords, _ := schema.(map[string]any) // nil for a boolean schema
	p := &projection{}
	for keyword, value := range keywords {
		switch keyword {
		case "type", "title", "description", "default", "examples", "$schema", "$defs", "definitions":
		case "properties", "required":
			p.members = map[string]*projection{}
		case "additionalProperties":
			if _, isBool := value.(bool); !isBool {
				return nil
			}
			p.members = map[string]*projection{}
		default:
			return nil
		}
	}
	properties, _ := keywords["properties"].(map[string]any)
	for name, property := range properties {
		p.members[name] = newProjection(property)
	}
	return p
}

func (p *projection) getMember(member string) *projection {
	if p == nil {
		return nil
	}
	if inner, isListed := p.members[member]; isListed {
		return inner
	}
	return typeOnly
}

// getPlaceholder returns an empty value of the JSON type kind if the projection includes only the type, and otherwise nil.
func (p *projection) getPlaceholder(kind jsontext.Kind) any {
	switch {
	case p == nil:
	case kind == '"':
		return ""
	case kind == '[':
		return []any{}
	case kind == '{' && p.members == nil:
		return map[string]any{}
	}
	return nil
}
