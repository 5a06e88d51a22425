package jsonapi

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

// A request type is a struct whose fields are decoded from the body (`json` tag), the query string (`query` tag)
// or the path (`path` tag, in which "*" means the last path parameter).

// Defaulter is implemented by request types that set default values before they are decoded.
type Defaulter interface{ SetDefaults() }

// NewWithDefaults returns the T that an empty request body decodes to.
func NewWithDefaults[T any]() (value T) {
	if defaulter, ok := any(&value).(Defaulter); ok {
		defaulter.SetDefaults()
	}
	return value
}

// None is a request with no fields.
type None struct{}

// ByID is a request whose last path parameter is an object ID.
type ByID struct {
	ID ids.UUID `json:"-" path:"*"`
}

// Patch is a partial update of one object. T contains the updatable fields.
type Patch[T any] struct {
	ByID
	Fields map[string]jsontext.Value `json:",embed"`
	// IfVersion, if set, is the HashContent of the T that a form displayed. Apply fails if the current T has a different hash.
	IfVersion string `json:"-"`
}

// Apply returns current with each field in p.Fields replaced (not merged), and validates the result like a new T.
// A null value leaves a boolean or number field unchanged, unless that field is nullable.
func (p Patch[T]) Apply(current T) (T, error) {
	var next T
	if len(p.Fields) == 0 {
		return next, apierror.BadRequest("At least one field must be present")
	}
	if err := CheckVersion(p.IfVersion, current); err != nil {
		return next, err
	}
	var fields, zero map[string]jsontext.Value
	if err := cmp.Or(json.Unmarshal(MustMarshal(current), &fields), json.Unmarshal(MustMarshal(next), &zero)); err != nil {
		return next, err
	}
	for name, value := range p.Fields {
		if isScalar := zero[name].Kind() == 'f' || zero[name].Kind() == '0'; !isScalar || !IsNull(value) {
			fields[name] = value
		}
	}
	err := Decode(MustMarshal(fields), &next)
	return next, err
}

// NewZeroValue returns the zero T, from which the OpenAPI document derives the request body's schema.
func (Patch[T]) NewZeroValue() any { return *new(T) }

// Paging requests one page of a list that is sorted by ID. If Limit is 0, it requests the entire list.
type Paging struct {
	Limit  int      `json:"-" query:"limit" validate:"min=0,max=1000"`
	Cursor ids.UUID `json:"-" query:"cursor"`
}

// WithDefaultLimit replaces a Limit of 0 with the maximum page size. Use it for lists of unbounded length.
func (p Paging) WithDefaultLimit() Paging {
	p.Limit = cmp.Or(p.Limit, 1000)
	return p
}

// GetCursorArg returns the SQL argument for "id > $n".
func (p Paging) GetCursorArg() ids.UUID {
	return cmp.Or(p.Cursor, "00000000-0000-0000-0000-000000000000")
}

// GetLimitArg returns the SQL argument for "LIMIT $n". It is p.Limit+1, so that Paginate can detect a next page, or nil for no limit.
func (p Paging) GetLimitArg() *int {
	if p.Limit == 0 {
		return nil
	}
	return new(p.Limit + 1)
}

// Page is embedded in the response to a paginated request.
type Page struct {
	NextCursor ids.UUID `json:"nextCursor"`
}

// Paginate truncates rows, which were queried with GetLimitArg, to one page, and returns the cursor of the next page.
func Paginate[T any](p Paging, rows []T, id func(T) ids.UUID) ([]T, Page) {
	if p.Limit == 0 || len(rows) <= p.Limit {
		return rows, Page{}
	}
	return rows[:p.Limit], Page{NextCursor: id(rows[p.Limit-1])}
}

// HashContent returns a hash of v's JSON encoding that ignores whitespace and the order of keys.
func HashContent(v any) string {
	canonical, _ := Canonicalize(MustMarshal(v)) // MustMarshal's output is valid JSON
	sum := sha256.Sum256(canonical)
	return hex.EncodeToString(sum[:])
}

// CheckVersion returns a conflict error unless expectedVersion is empty or equals HashContent(current).
func CheckVersion(expectedVersion string, current any) error {
	if expectedVersion != "" && expectedVersion != HashContent(current) {
		return apierror.Conflict("stale_version", "These settings were changed after this page was loaded, so nothing was saved. Reload the page to see the current values")
	}
	return nil
}
