// Package jsonapi encodes, decodes and validates the JSON of API requests and responses.
package jsonapi

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"toolgate/internal/platform/apierror"
)

// TimeLayout is the format of every timestamp in a response: UTC, with milliseconds.
const TimeLayout = "2006-01-02T15:04:05.000Z"

var marshalOptions = json.JoinOptions(
	json.Deterministic(true),
	jsontext.AllowInvalidUTF8(true), // invalid bytes become U+FFFD instead of failing the response
	json.WithMarshalers(json.MarshalToFunc(func(enc *jsontext.Encoder, t time.Time) error {
		return enc.WriteToken(jsontext.String(t.UTC().Format(TimeLayout)))
	})),
)

// Marshal encodes v with sorted map keys and with timestamps in TimeLayout.
func Marshal(v any) (jsontext.Value, error) { return json.Marshal(v, marshalOptions) }

// MustMarshal is Marshal, but panics on error. Every jsontext.Value in v must be valid JSON.
func MustMarshal(v any) jsontext.Value {
	encoded, err := Marshal(v)
	if err != nil {
		panic(err)
	}
	return encoded
}

// Decode unmarshals data into v and validates it. It rejects unknown and duplicate fields with an error that names the field.
func Decode(data []byte, v any) error {
	if err := Unmarshal(data, v); err != nil {
		return err
	}
	return Validate(v)
}

// Unmarshal is Decode without validation.
func Unmarshal(data []byte, v any) error {
	err := json.Unmarshal(data, v, unmarshalOptions)
	if err == nil {
		return nil
	}
	if apiErr := apierror.From(err); apiErr != nil {
		return apiErr
	}
	if semanticErr, ok := errors.AsType[*json.SemanticError](err); ok {
		return apierror.Invalid(convertSemanticError(semanticErr))
	}
	return apierror.New(apierror.KindInvalid, "invalid_json", "Invalid JSON: %s", strings.TrimPrefix(err.Error(), "jsontext: "))
}

// CheckDepth rejects JSON that is nested deeper than maxDepth. It does not check the syntax.
func CheckDepth(data []byte, maxDepth int) error {
	if bytes.Count(data, []byte("{"))+bytes.Count(data, []byte("[")) <= maxDepth {
		return nil // the depth cannot exceed the number of opening brackets
	}
	for i, depth, quoted := 0, 0, false; i < len(data); i++ {
		switch c := data[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == ']' || c == '}':
			depth--
		case c == '[' || c == '{':
			if depth++; depth > maxDepth {
				return apierror.New(apierror.KindInvalid, "json_too_deep", "JSON is nested deeper than %d levels (--max-json-depth)", maxDepth)
			}
		}
	}
	return nil
}

// Canonicalize returns a copy of v with sorted keys and no whitespace. It preserves number literals,
// because RFC 8785 would give 2^53 and 2^53+1 the same form.
func Canonicalize(v jsontext.Value) (jsontext.Value, error) {
	canonical := v.Clone()
	err := canonical.Canonicalize(jsontext.CanonicalizeRawInts(false), jsontext.CanonicalizeRawFloats(false))
	return canonical, err
}

// IsNull reports whether v is absent or null.
func IsNull(v jsontext.Value) bool { return len(v) == 0 || v.Kind() == 'n' }

// GetString returns the decoded text of v, or "" if v is not a JSON string.
func GetString(v jsontext.Value) string {
	text, _ := jsontext.AppendUnquote(nil, v)
	return string(text)
}

// CoalesceObject returns v, or {} if v is absent or null.
func CoalesceObject(v jsontext.Value) jsontext.Value {
	if IsNull(v) {
		return jsontext.Value("{}")
	}
	return v
}

func convertSemanticError(semanticErr *json.SemanticError) apierror.Issue {
	path := slices.Collect(semanticErr.JSONPointer.Tokens())
	if errors.Is(semanticErr.Err, json.ErrUnknownName) {
		return newIssue("unknown_field", path, "is not a known field")
	}
	return newIssue("invalid_type", path, "must be "+describeType(semanticErr.GoType))
}

func newIssue(code string, path []string, problem string) apierror.Issue {
	name := strings.Join(path, ".")
	if name == "" {
		name = "the body"
	}
	return apierror.Issue{Code: code, Path: path, Message: name + " " + problem}
}

// describeType returns the JSON type that corresponds to t, for use in an error message.
func describeType(t reflect.Type) string {
	switch {
	case t == nil:
		return "of another type"
	case t.Kind() == reflect.Pointer:
		return describeType(t.Elem())
	case t == reflect.TypeFor[time.Time]():
		return "a time such as 2030-01-31T12:00:00Z"
	case t.Name() == "UUID":
		return "a UUID"
	case t.Kind() == reflect.String:
		return "a string"
	case t.Kind() == reflect.Bool:
		return "true or false"
	case t.Kind() == reflect.Slice:
		return "a list"
	case t.Kind() == reflect.Struct, t.Kind() == reflect.Map:
		return "an object"
	case t.Kind() == reflect.Float64:
		return "a number"
	default:
		return "a whole number"
	}
}

// unmarshalOptions treats a null boolean or integer as absent. If null decoded to zero, "enabled": null would disable a block policy.
var unmarshalOptions = json.JoinOptions(
	json.RejectUnknownMembers(true),
	json.WithUnmarshalers(json.JoinUnmarshalers(
		json.UnmarshalFromFunc(func(dec *jsontext.Decoder, _ *bool) error { return skipNull(dec) }),
		json.UnmarshalFromFunc(unmarshalInteger[int]),
		json.UnmarshalFromFunc(unmarshalInteger[int64]),
	)),
)

// skipNull consumes a null. For any other value it returns errors.ErrUnsupported, which selects the default decoding.
func skipNull(dec *jsontext.Decoder) error {
	if dec.PeekKind() != 'n' {
		return errors.ErrUnsupported
	}
	return dec.SkipValue()
}

// unmarshalInteger also accepts a zero fraction, such as 60000.0, which Python emits for computed numbers.
func unmarshalInteger[T int | int64](dec *jsontext.Decoder, target *T) error {
	if dec.PeekKind() != '0' {
		return skipNull(dec)
	}
	text, err := dec.ReadValue()
	if err != nil {
		return err
	}
	digits, fraction, _ := strings.Cut(string(text), ".")
	number, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || strings.Trim(fraction, "0") != "" {
		return strconv.ErrSyntax
	}
	*target = T(number)
	return nil
}
