package jsonapi

import (
	"encoding/json/jsontext"
	"errors"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/go-playground/validator/v10"

	"toolgate/internal/platform/apierror"
)

// embeddedFieldMarker is the name of an embedded struct in a validator namespace. parseNamespace removes it, because JSON inlines the struct.
const embeddedFieldMarker = "~"

// KeyPattern matches the values that the validation tag `key` accepts.
var KeyPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._:-]*$`)

var structValidator = newValidator()

// newValidator registers four custom tags: `notblank`, `name` (not blank, and at most 160 characters),
// `key` (matches KeyPattern) and `object` (raw JSON that is an object, null or absent).
func newValidator() *validator.Validate {
	v := validator.New(validator.WithRequiredStructEnabled())
	v.RegisterTagNameFunc(getFieldName)
	for tag, isValid := range map[string]func(reflect.Value) bool{
		"notblank": func(f reflect.Value) bool { return strings.TrimSpace(f.String()) != "" },
		"key":      func(f reflect.Value) bool { return KeyPattern.MatchString(f.String()) },
		"object":   func(f reflect.Value) bool { return CoalesceObject(jsontext.Value(f.Bytes())).Kind() == '{' },
	} {
		if err := v.RegisterValidation(tag, func(fl validator.FieldLevel) bool { return isValid(fl.Field()) }); err != nil {
			panic(err)
		}
	}
	v.RegisterAlias("name", "notblank,max=160")
	return v
}

func getFieldName(field reflect.StructField) string {
	if name := field.Tag.Get("query"); name != "" {
		return name
	}
	name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
	if name == "" && (field.Anonymous || options == "embed") {
		return embeddedFieldMarker
	}
	return name
}

// Validate checks the struct that v points to against its `validate` tags.
func Validate(v any) error {
	err := structValidator.Struct(v)
	fieldErrors, ok := errors.AsType[validator.ValidationErrors](err)
	if !ok {
		return err
	}
	root := reflect.Indirect(reflect.ValueOf(v)).Type().Name()
	issues := make([]apierror.Issue, len(fieldErrors))
	for i, fieldErr := range fieldErrors {
		issues[i] = newIssue(fieldErr.ActualTag(), parseNamespace(strings.TrimPrefix(fieldErr.Namespace(), root)), describeFieldError(fieldErr))
	}
	return apierror.Invalid(issues...)
}

func parseNamespace(namespace string) []string {
	return strings.FieldsFunc(namespace, func(r rune) bool { return strings.ContainsRune(".[]"+embeddedFieldMarker, r) })
}

func describeFieldError(fieldErr validator.FieldError) string {
	unit := map[reflect.Kind]string{reflect.String: " characters", reflect.Slice: " items", reflect.Map: " fields"}[fieldErr.Kind()]
	switch tag := fieldErr.ActualTag(); tag {
	case "required", "notblank", "required_if", "required_without":
		return "is required"
	case "min", "gte":
		return "must be at least " + fieldErr.Param() + unit
	case "max", "lte":
		return "must be at most " + fieldErr.Param() + unit
	case "gt":
		return "must be more than " + fieldErr.Param() + unit
	case "oneof":
		if fieldErr.Kind() == reflect.String && !strings.Contains(fieldErr.Param(), " ") {
			return "must be " + strconv.Quote(fieldErr.Param())
		}
		return "must be one of " + strings.ReplaceAll(fieldErr.Param(), " ", ", ")
	case "unique":
		return "must not contain duplicate values"
	case "email":
		return "must be an email address"
	case "http_url":
		return "must be an http or https URL"
	case "uuid":
		return "must be a UUID"
	case "key":
		return "must start with a letter or digit, and contain only letters, digits and . _ : -"
	case "object":
		return "must be an object"
	default:
		return "fails the check " + tag
	}
}
