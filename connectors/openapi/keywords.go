package openapi

import (
	"bytes"
	"encoding/json/jsontext"
	"regexp"
	"strconv"

	"toolgate/internal/platform/jsonapi"
)

// keywordValidators lists the keywords that are copied unchanged if their value is valid. Invalid keywords, and those that
// convert does not handle either, are dropped, so that one error in a document does not disable a tool's validation.
var keywordValidators = map[string]func(jsontext.Value) bool{
	"title": isString, "description": isString, "format": isString, "contentMediaType": isString, "contentEncoding": isString,
	"default": isValidLiteral, "const": isValidLiteral, "enum": isArray, "deprecated": isTrue, "readOnly": isTrue, "uniqueItems": isTrue,
	"minimum": isNumber, "maximum": isNumber, "exclusiveMinimum": isNumber, "exclusiveMaximum": isNumber, "multipleOf": isPositive,
	"minLength": isCount, "maxLength": isCount, "minItems": isCount, "maxItems": isCount, "minProperties": isCount, "maxProperties": isCount,
}

var (
	countPattern  = regexp.MustCompile(`^\d{1,18}(\.0+)?$`)
	numberPattern = regexp.MustCompile(`^-?[\d.]{1,400}([eE][+-]?\d{1,3})?$`) // the exponent is bounded, because the validator expands numbers to arbitrary precision
)

// normalizeKeywordValue returns value if it is valid for the keyword key, and otherwise nil. A quoted number is converted to a number.
func normalizeKeywordValue(key string, value jsontext.Value) jsontext.Value {
	isValid := keywordValidators[key]
	if isValid == nil {
		return nil
	}
	if isValid(value) {
		return value
	}
	if number := jsontext.Value(jsonapi.GetString(value)); number.Kind() == '0' && number.IsValid() && isValid(number) {
		return number
	}
	return nil
}

func isString(v jsontext.Value) bool { return v.Kind() == '"' }
func isTrue(v jsontext.Value) bool   { return v.Kind() == 't' }
func isCount(v jsontext.Value) bool  { return countPattern.Match(v) }
func isNumber(v jsontext.Value) bool { return numberPattern.Match(v) }
func isArray(v jsontext.Value) bool  { return v.Kind() == '[' && isValidLiteral(v) }

func isPositive(v jsontext.Value) bool {
	number, _ := strconv.ParseFloat(string(v), 64)
	return isNumber(v) && number > 0
}

// isValidLiteral returns false if v contains a duplicate key, or a number that numberPattern does not match.
func isValidLiteral(v jsontext.Value) bool {
	dec := jsontext.NewDecoder(bytes.NewBuffer(v))
	for {
		token, err := dec.ReadToken()
		if err != nil || token.Kind() == '0' && !numberPattern.MatchString(token.String()) {
			return false
		}
		if dec.StackDepth() == 0 {
			return true
		}
	}
}
