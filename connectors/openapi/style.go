package openapi

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"strings"

	"toolgate/connectors/httpapi"
)

// style specifies how an array or object is serialized in a URL, header or form.
type style struct {
	Style   string `json:"style"`
	Explode bool   `json:"explode,omitzero"`
	// Fields lists the declared properties of an object that the style flattens.
	Fields []string `json:"fields,omitzero"`
}

// delimitersByStyle has the styles that separate items with a character other than the comma. Only Swagger 2.0 has the tab.
var delimitersByStyle = map[string]string{"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}

// flattensObject reports whether an object's fields are sent as top-level parameters, without the object's name.
func (s style) flattensObject() bool { return s.Explode && s.Style != "deepObject" }

func formatCompactJSON(value jsontext.Value) string {
	value = value.Clone()
	_ = value.Compact() // cannot fail: value was just decoded
	return string(value)
}

// formatValue returns the content of a string, and the compact JSON of any other value.
func formatValue(value jsontext.Value) string {
	if kind := value.Kind(); kind == '{' || kind == '[' {
		return formatCompactJSON(value)
	}
	return formatScalar(value)
}

// formatElements returns the items of an array, the fields of an object as name, nameSeparator and value, or a single scalar.
func formatElements(value jsontext.Value, nameSeparator string, escape func(string) string) (elements []string) {
	switch value.Kind() {
	case '[':
		for _, item := range decodeItems(value) {
			elements = append(elements, escape(formatValue(item)))
		}
	case '{':
		fields := decodeMembers(value)
		for _, name := range listSortedKeys(fields) {
			elements = append(elements, escape(name)+nameSeparator+escape(formatValue(fields[name])))
		}
	default:
		elements = []string{escape(formatValue(value))}
	}
	return elements
}

// formatExploded returns name=value for each item of an array, and field=value for each field of an object.
func formatExploded(name string, value jsontext.Value) []string {
	elements := formatElements(value, "=", httpapi.EscapeComponent)
	if value.Kind() != '{' {
		for i := range elements {
			elements[i] = httpapi.EscapeComponent(name) + "=" + elements[i]
		}
	}
	return elements
}

// formatInline serializes value for a path or header.
func (s style) formatInline(name string, value jsontext.Value, escape func(string) string) string {
	nameSeparator, prefix, separator := ",", "", ","
	if s.Explode {
		nameSeparator = "="
	}
	switch {
	case s.Style == "matrix" && s.Explode:
		return ";" + strings.Join(formatExploded(name, value), ";")
	case s.Style == "matrix":
		prefix = ";" + escape(name) + "="
	case s.Style == "label" && s.Explode:
		prefix, separator = ".", "."
	case s.Style == "label":
		prefix = "."
	case delimitersByStyle[s.Style] != "":
		separator = escape(delimitersByStyle[s.Style])
	}
	return prefix + strings.Join(formatElements(value, nameSeparator, escape), separator)
}

// formatPairs serializes value for a query or form.
func (s style) formatPairs(name string, value jsontext.Value) []string {
	switch {
	case s.Style == "deepObject":
		return appendDeepObject(nil, name, value)
	case s.Explode:
		return formatExploded(name, value)
	}
	separator := cmp.Or(httpapi.EscapeComponent(delimitersByStyle[s.Style]), ",")
	return []string{httpapi.EscapeComponent(name) + "=" + strings.Join(formatElements(value, separator, httpapi.EscapeComponent), separator)}
}

// appendDeepObject also serializes arrays and nested objects, as in a[0][b]=c. OpenAPI leaves that undefined, but APIs that use deepObject expect it.
func appendDeepObject(pairs []string, name string, value jsontext.Value) []string {
	switch value.Kind() {
	case '{':
		fields := decodeMembers(value)
		for _, field := range listSortedKeys(fields) {
			pairs = appendDeepObject(pairs, name+"["+field+"]", fields[field])
		}
	case '[':
		for i, item := range decodeItems(value) {
			pairs = appendDeepObject(pairs, fmt.Sprintf("%s[%d]", name, i), item)
		}
	default:
		pairs = append(pairs, httpapi.EscapeComponent(name)+"="+httpapi.EscapeComponent(formatValue(value)))
	}
	return pairs
}

// reservedUnescaper implements allowReserved, except for the characters that delimit a query, its parameters or a nested name: # & ; = + [ ]
var reservedUnescaper = strings.NewReplacer("%3A", ":", "%2F", "/", "%3F", "?", "%40", "@", "%21", "!", "%24", "$", "%27", "'", "%28", "(", "%29", ")", "%2A", "*")

// formatQueryPairs is formatPairs with allowReserved applied. A comma in an item of an array stays encoded.
func (p parameter) formatQueryPairs(value jsontext.Value) []string {
	pairs := p.formatPairs(p.Name, value)
	if !p.AllowReserved {
		return pairs
	}
	for i := range pairs {
		if pairs[i] = reservedUnescaper.Replace(pairs[i]); value.Kind() == '"' {
			pairs[i] = strings.ReplaceAll(pairs[i], "%2C", ",")
		}
	}
	return pairs
}
