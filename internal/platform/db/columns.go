package db

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
)

var wordBoundary = regexp.MustCompile(`([a-z0-9])([A-Z])`)

// ListColumns returns a select list with table's column for each field of T, less the names in computed.
// A column is the field's db tag, or else its name in snake case.
//
// Use it instead of "*": a running process would fail on a column that a newer replica's migration has added.
func ListColumns[T any](table string, computed ...string) string {
	var qualified []string
	for _, column := range listFieldColumns(reflect.TypeFor[T]()) {
		if !slices.Contains(computed, column) {
			qualified = append(qualified, table+"."+column)
		}
	}
	return strings.Join(qualified, ", ")
}

// listFieldColumns visits the fields that pgx.RowToStructByName fills.
func listFieldColumns(row reflect.Type) (columns []string) {
	for field := range row.Fields() {
		switch tag := field.Tag.Get("db"); {
		case field.Anonymous && field.Type.Kind() == reflect.Struct:
			columns = append(columns, listFieldColumns(field.Type)...)
		case !field.IsExported() || tag == "-":
		case tag != "":
			columns = append(columns, tag)
		default:
			columns = append(columns, strings.ToLower(wordBoundary.ReplaceAllString(field.Name, "${1}_${2}")))
		}
	}
	return columns
}
