package expression

import (
	"bytes"
	"encoding/json/jsontext"
	"strings"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"

	"toolgate/internal/platform/jsonapi"
)

func parseArguments(raw jsontext.Value) ref.Val {
	value, err := decodeValue(jsontext.NewDecoder(bytes.NewBuffer(jsonapi.CoalesceObject(raw))))
	if err != nil {
		return newErrorValue("the arguments are not valid JSON")
	}
	return value
}

// decodeValue converts the next JSON value. A number that is out of range becomes an error value, which fails only an expression that reads it.
func decodeValue(decoder *jsontext.Decoder) (ref.Val, error) {
	token, err := decoder.ReadToken()
	if err != nil {
		return nil, err
	}
	switch token.Kind() {
	case 'n':
		return types.NullValue, nil
	case 't', 'f':
		return types.Bool(token.Bool()), nil
	case '"':
		return types.String(token.String()), nil
	case '0':
		return parseNumber(token.String()), nil
	}
	isObject := token.Kind() == '{'
	var items []ref.Val
	for decoder.PeekKind() != ']' && decoder.PeekKind() != '}' {
		item, err := decodeValue(decoder)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	if _, err := decoder.ReadToken(); err != nil {
		return nil, err
	}
	if isObject {
		return newObject(items), nil
	}
	return types.NewRefValList(types.DefaultTypeAdapter, items), nil
}

// object is a JSON object. It iterates in document order, so evaluation is deterministic. A lookup fails if a
// key differs from the requested one only in letter case, since the upstream may read that key instead.
type object struct {
	traits.Mapper
	keys     []ref.Val
	variants map[string][]ref.Val // keys by case-folded name; built on the first lookup
}

// newObject takes alternating keys and values.
func newObject(items []ref.Val) *object {
	keys, members := make([]ref.Val, len(items)/2), make(map[ref.Val]ref.Val, len(items)/2)
	for i := range keys {
		keys[i], members[items[2*i]] = items[2*i], items[2*i+1]
	}
	return &object{Mapper: types.NewRefValMap(types.DefaultTypeAdapter, members), keys: keys}
}

func foldKey(key ref.Val) string {
	name, _ := key.(types.String)
	return strings.ToLower(strings.ToUpper(string(name)))
}

func (o *object) Find(key ref.Val) (ref.Val, bool) {
	if o.variants == nil {
		o.variants = make(map[string][]ref.Val, len(o.keys))
		for _, k := range o.keys {
			folded := foldKey(k)
			o.variants[folded] = append(o.variants[folded], k)
		}
	}
	if variants := o.variants[foldKey(key)]; len(variants) > 1 || len(variants) == 1 && variants[0] != key {
		return newErrorValue("the call gives the field in another letter case"), true
	}
	return o.Mapper.Find(key)
}

func (o *object) Contains(key ref.Val) ref.Val {
	value, found := o.Find(key)
	if types.IsError(value) {
		return value
	}
	return types.Bool(found)
}

func (o *object) Iterator() traits.Iterator {
	return types.NewRefValList(types.DefaultTypeAdapter, o.keys).Iterator()
}
