package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"maps"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// The functions in this file decode parts of a rule's JSON. Their errors name the path parameter.

// readStrings decodes one string, or a non-empty array of strings if list is true. It rejects blank strings.
func readStrings(path string, raw jsontext.Value, list bool) ([]string, error) {
	values := []string{""}
	var target any = &values[0]
	expected := "a string that is not blank"
	if list {
		target, expected = &values, "a list of one or more strings that are not blank"
	}
	isBlank := func(s string) bool { return strings.TrimSpace(s) == "" }
	if json.Unmarshal(raw, target) != nil || len(values) == 0 || slices.ContainsFunc(values, isBlank) {
		return nil, apierror.InvalidField(path, "must be "+expected)
	}
	return values, nil
}

// readValue decodes a non-null value. expected describes the valid values in the error message.
func readValue[T any](path string, raw jsontext.Value, expected string) (T, error) {
	var value T
	if jsonapi.IsNull(raw) || jsonapi.Unmarshal(raw, &value) != nil {
		return value, apierror.InvalidField(path, "must be "+expected)
	}
	return value, nil
}

func readBool(path string, raw jsontext.Value) (bool, error) {
	return readValue[bool](path, raw, "true or false")
}

func readInt(path string, raw jsontext.Value, minValue, maxValue int) (int, error) {
	expected := fmt.Sprintf("a whole number from %d to %d", minValue, maxValue)
	value, err := readValue[int](path, raw, expected)
	if err == nil && (value < minValue || value > maxValue) {
		err = apierror.InvalidField(path, "must be "+expected)
	}
	return value, err
}

func readList(path string, raw jsontext.Value, maxLength int) ([]jsontext.Value, error) {
	expected := fmt.Sprintf("a list of 1 to %d values", maxLength)
	items, err := readValue[[]jsontext.Value](path, raw, expected)
	if err != nil || len(items) == 0 || len(items) > maxLength {
		return nil, apierror.InvalidField(path, "must be "+expected)
	}
	return items, nil
}

// forEachKey calls visit for every member of an object, ordered by key, and returns the first error.
func forEachKey(path string, raw jsontext.Value, visit func(path, key string, value jsontext.Value) error) error {
	members, err := readValue[map[string]jsontext.Value](path, raw, "an object")
	for _, key := range slices.Sorted(maps.Keys(members)) {
		err = cmp.Or(err, visit(path+"."+key, key, members[key]))
	}
	return err
}

// forEachKeyNonEmpty is forEachKey, and also rejects an empty object.
func forEachKeyNonEmpty(path string, raw jsontext.Value, visit func(path, key string, value jsontext.Value) error) error {
	var emptyErr error = apierror.InvalidField(path, "must not be empty")
	err := forEachKey(path, raw, func(path, key string, value jsontext.Value) error {
		emptyErr = nil
		return visit(path, key, value)
	})
	return cmp.Or(err, emptyErr)
}

func newUnknownKeyError(path string) error {
	return apierror.InvalidField(path, "is not a known field")
}
