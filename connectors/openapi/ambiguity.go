package openapi

import (
	"cmp"
	"encoding/json/jsontext"
	"maps"
	"slices"
	"strings"

	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

// Policies evaluate arguments as JSON, but the API receives a URL or a form, in which different JSON values can have the same encoding.
// A schema may accept all of them, so the checks in this file ensure that policies and the API interpret a call identically.

// TrimArguments implements connectors.ArgumentValidator.
func (u *upstream) TrimArguments(definition, arguments jsontext.Value) jsontext.Value {
	r, args, err := decodeCall(definition, arguments)
	if err != nil {
		return arguments
	}
	argumentCount := len(args)
	for _, p := range r.Parameters {
		if value := p.getValue(args); value == nil || (p.In == "query" || p.In == "cookie") && len(p.formatPairs(p.Name, value)) == 0 {
			delete(args, p.Argument)
		}
	}
	isTrimmed := len(args) < argumentCount
	if r.Body != nil && r.Body.isForm() {
		fields := decodeMembers(args[bodyArgument])
		fieldCount := len(fields)
		maps.DeleteFunc(fields, func(name string, value jsontext.Value) bool { return len(r.Body.encodeField(name, value)) == 0 })
		if len(fields) < fieldCount {
			args[bodyArgument], isTrimmed = jsonapi.MustMarshal(fields), true
		}
	}
	if !isTrimmed {
		return arguments
	}
	return jsonapi.MustMarshal(args)
}

// collidesWith reports whether a server could interpret field as one of names, or as a nested member of one.
func collidesWith(field string, names []string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return egress.HasParameter(httpapi.EscapeComponent(field), name) })
}

func hasBracket(name string) bool { return strings.ContainsAny(name, "[]") }

// checkQuery rejects the value of a query or cookie parameter if its encoding could be interpreted as another value or another parameter.
func (r route) checkQuery(p parameter, value jsontext.Value) error {
	if !p.flattensObject() {
		return p.checkValue(p.Argument, value)
	}
	for field := range decodeMembers(value) {
		declared := slices.Contains(p.Fields, field)
		collides := slices.ContainsFunc(r.Parameters, func(other parameter) bool {
			return other.In == p.In && other.Name != p.Name && (collidesWith(field, []string{other.Name}) || !declared && other.Fields != nil)
		})
		if collides || !declared && (p.In == "cookie" || hasBracket(field) || collidesWith(field, p.Fields)) {
			return newCollisionError(p.Argument, field)
		}
	}
	return nil
}

// checkForm is checkQuery for form fields. Many servers interpret a[b] as the member b of the object a.
func (b *requestBody) checkForm(fields object) error {
	declaredFields := slices.Clone(b.Fields)
	for _, s := range b.Styles {
		declaredFields = append(declaredFields, s.Fields...)
	}
	for _, name := range listSortedKeys(fields) {
		if collidesWith(name, []string{"_method"}) {
			return httpapi.NewArgumentError("body must not override the method with _method")
		}
		if !slices.Contains(b.Fields, name) && (hasBracket(name) || collidesWith(name, declaredFields)) {
			return newCollisionError(bodyArgument, name)
		}
		s := b.Styles[name]
		if err := s.checkValue(bodyArgument+"."+name, fields[name]); err != nil {
			return err
		}
		for field := range decodeMembers(fields[name]) {
			if s.flattensObject() && (!slices.Contains(s.Fields, field) || collidesWith(field, b.Fields)) {
				return newCollisionError(bodyArgument+"."+name, field)
			}
		}
	}
	return nil
}

func newCollisionError(argument, field string) error {
	return httpapi.NewArgumentError("%.100s must not have the field %.100q, which the API could interpret as another argument", argument, field)
}

// checkValue rejects a value that contains the delimiters of the style.
func (s style) checkValue(argument string, value jsontext.Value) error {
	if s.Style == "deepObject" {
		return checkDeepObject(argument, value)
	}
	if s.Explode {
		return nil
	}
	return checkItems(argument, value, delimitersByStyle[s.Style])
}

func checkItems(argument string, value jsontext.Value, separator string) error {
	if separator != "" && slices.ContainsFunc(decodeItems(value), func(item jsontext.Value) bool { return strings.Contains(formatValue(item), separator) }) {
		return httpapi.NewArgumentError("%.100s must not have an item with %q in it, because that is the item separator", argument, separator)
	}
	return nil
}

func checkDeepObject(argument string, value jsontext.Value) error {
	for dec := jsontext.NewDecoder(strings.NewReader(string(value))); ; {
		containerKind, precedingCount := dec.StackIndex(dec.StackDepth())
		token, err := dec.ReadToken()
		switch kind := token.Kind(); {
		case err != nil: // EOF, because value is valid JSON
			return nil
		case kind == '"' && containerKind == '{' && precedingCount%2 == 0 && hasBracket(token.String()):
			return newCollisionError(argument, token.String())
		case (kind == '}' || kind == ']') && precedingCount == 0 && dec.StackDepth() > 0:
			return httpapi.NewArgumentError("%.100s must not contain an empty list or object, which cannot be sent", argument)
		}
	}
}

func (p parameter) checkHeader(value jsontext.Value, encoded string) error {
	if encoded != strings.Trim(encoded, " \t") {
		return httpapi.NewArgumentError("%s is a header, and must not start or end with a space", p.Argument)
	}
	return checkItems(p.Argument, value, cmp.Or(delimitersByStyle[p.Style], ","))
}
