package jsonapi

import (
	"fmt"
	"maps"
	"net/url"
	"reflect"
)

// EncodeQuery returns the non-zero fields of the struct request that have a `query` tag, including those of embedded structs.
func EncodeQuery(request any) url.Values {
	query := url.Values{}
	for field, value := range reflect.ValueOf(request).Fields() {
		if field.Anonymous {
			maps.Copy(query, EncodeQuery(value.Interface()))
		} else if name := field.Tag.Get("query"); name != "" && !value.IsZero() {
			query.Set(name, fmt.Sprint(value.Interface()))
		}
	}
	return query
}
