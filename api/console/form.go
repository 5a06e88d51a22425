package console

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"toolgate/api/route"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// formFields is a form decoded to the JSON object that the REST API accepts. A value is raw JSON, a string, a slice or nested formFields.
//
// A control's name is a dotted path into the request, with an optional suffix that selects the decoding:
//
//	name           trimmed string, omitted if blank
//	name:secret    string, not trimmed
//	name:nullable  trimmed string, null if blank
//	name:json      a number, true, false or any other JSON, omitted if blank
//	name:list      each control of this name is one item; a blank control yields an empty list
//	name:rows      likewise, but each item is JSON
//	name:lines     a list with an item on each line, omitted if blank
//
// A final key that may contain dots is written in brackets, as in credentialValues[headers.X-API-Key]:secret.
// If several controls have the same name, the last one is used, so a checkbox can override a hidden default.
// A name that starts with _ is not decoded; the page's handler reads it directly.
type formFields map[string]any

// formEdit validates or modifies a decoded form before it is bound to a request type.
type formEdit func(*requestContext, formFields) error

// parseForm returns the posted form. The server's request body limit applies.
func (rc *requestContext) parseForm() (url.Values, error) {
	request := rc.Gin.Request
	if err := request.ParseForm(); err != nil {
		return nil, cmp.Or(apierror.From(err), apierror.BadRequest("The form is malformed"))
	}
	return request.PostForm, nil
}

// getFormValue requires that parseForm has been called, as bindRequest does.
func (rc *requestContext) getFormValue(name string) string { return rc.Gin.Request.PostForm.Get(name) }

// hasFormValue reports whether the parsed form contains the named control, even with a blank value.
func (rc *requestContext) hasFormValue(name string) bool { return rc.Gin.Request.PostForm.Has(name) }

// bindRequest decodes an In from the query, the path and, for a POST, the form after applying edits.
func bindRequest[In any](rc *requestContext, edits ...formEdit) (in In, err error) {
	values, err := rc.parseForm()
	if err != nil {
		return in, err
	}
	form, err := decodeForm(values)
	for i := 0; i < len(edits) && err == nil; i++ {
		err = edits[i](rc, form)
	}
	if err != nil {
		return in, err
	}
	body, err := jsonapi.Marshal(form)
	if err != nil {
		return in, err
	}
	return route.BindFrom[In](rc.Request, body)
}

var controlNamePattern = regexp.MustCompile(`^(\w+(?:\.\w+){0,4})(?:\[(.+)\])?(?::(\w+))?$`)

func decodeForm(values url.Values) (formFields, error) {
	form := formFields{}
	// Shorter paths are processed first, so that a nested control overrides a member of its parent's JSON value.
	for _, name := range slices.SortedFunc(maps.Keys(values), func(a, b string) int { return strings.Count(a, ".") - strings.Count(b, ".") }) {
		if strings.HasPrefix(name, "_") {
			continue
		}
		parts := controlNamePattern.FindStringSubmatch(name)
		if parts == nil {
			return nil, apierror.BadRequest("The form has an invalid field name: %.80q", name)
		}
		path := strings.Split(parts[1], ".")
		if parts[2] != "" {
			path = append(path, parts[2])
		}
		value, err := decodeControl(parts[1], parts[3], values[name])
		if err != nil {
			return nil, err
		}
		if value != nil {
			form.set(path, value)
		}
	}
	return form, nil
}

func decodeControl(path, kind string, values []string) (any, error) {
	last := values[len(values)-1]
	trimmed := strings.TrimSpace(strings.ReplaceAll(last, "\r\n", "\n"))
	switch {
	case kind == "list" || kind == "rows":
		items := []any{}
		for _, value := range values {
			item, err := decodeControl(path, map[string]string{"rows": "json"}[kind], []string{value})
			if err != nil {
				return nil, err
			} else if item != nil {
				items = append(items, item)
			}
		}
		return items, nil
	case kind == "secret" && last != "":
		return last, nil
	case kind == "nullable" && trimmed == "":
		return jsontext.Value("null"), nil
	case trimmed == "":
		return nil, nil
	case kind == "lines":
		return decodeControl(path, "list", strings.Split(trimmed, "\n"))
	case kind == "json":
		var value jsontext.Value
		if err := json.Unmarshal([]byte(trimmed), &value); err != nil {
			return nil, apierror.InvalidField(path, "is not valid JSON: "+strings.TrimPrefix(err.Error(), "jsontext: "))
		}
		return value, nil
	default:
		return trimmed, nil
	}
}

// set stores value at path. It creates missing parent objects, and retains the other members of existing ones.
func (f formFields) set(path []string, value any) {
	for _, key := range path[:len(path)-1] {
		inner, isFields := f[key].(formFields)
		if !isFields {
			inner = formFields{}
			for name, member := range parseObjectMembers(f[key]) {
				inner[name] = member
			}
			f[key] = inner
		}
		f = inner
	}
	f[path[len(path)-1]] = value
}

// parseObjectMembers returns the members of a raw JSON object, or an empty map for any other value.
func parseObjectMembers(value any) map[string]jsontext.Value {
	members := map[string]jsontext.Value{}
	if raw, ok := value.(jsontext.Value); ok && raw.Kind() == '{' {
		_ = json.Unmarshal(raw, &members) // raw was validated when it was decoded
	}
	return members
}

// submitPatch is submitForm with optimistic locking: the _version control contains jsonapi.HashContent of the fields that the form showed.
func submitPatch[T, Out any](rc *requestContext, handle route.Handler[jsonapi.Patch[T], Out], edits ...formEdit) (out Out, err error) {
	if err := rc.checkPermission(handle); err != nil {
		return out, err
	}
	patch, err := bindRequest[jsonapi.Patch[T]](rc, edits...)
	if err != nil {
		return out, err
	}
	patch.IfVersion = rc.getFormValue("_version")
	return handle(rc.Context(), rc.Actor, patch)
}

// restoreNameAndDescription retains each stored value that differs from the posted one only by the normalization of browsers and decodeForm.
func (f formFields) restoreNameAndDescription(name string, description *string) {
	if f["name"] == normalizeInput(name) {
		f["name"] = name
	}
	posted, _ := f["description"].(string)
	if posted == normalizeTextarea(toText(description)) {
		delete(f, "description")
	}
}

// normalizeTextarea returns value as decodeForm reads it from a textarea.
func normalizeTextarea(value string) string {
	return strings.TrimSpace(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(value))
}

// normalizeInput returns value as a single-line input submits it.
func normalizeInput(value string) string {
	return strings.TrimSpace(strings.NewReplacer("\r", "", "\n", "").Replace(value))
}
