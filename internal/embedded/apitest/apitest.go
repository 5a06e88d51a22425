// Package apitest makes a test fail when a dependency's types change.
package apitest

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const goldenPath = "testdata/temporal_api.txt"

var shouldUpdate = flag.Bool("update-temporal-api", false, "rewrite "+goldenPath)

// RequireUnchanged compares each type's fields, parameters and methods with the calling package's golden file.
func RequireUnchanged(t *testing.T, types ...reflect.Type) {
	t.Helper()
	var actual strings.Builder
	for _, typ := range types {
		actual.WriteString(strings.Join(describeType(typ), "\n\t") + "\n")
	}
	if *shouldUpdate {
		require.NoError(t, os.WriteFile(goldenPath, []byte(actual.String()), 0o600))
	}
	expected, err := os.ReadFile(goldenPath)
	require.NoError(t, err)
	require.Equal(t, string(expected), actual.String(),
		"Temporal's types changed. Make this package handle each difference, then run this test with -update-temporal-api")
}

// describeType returns a heading, and a line for each member.
func describeType(typ reflect.Type) []string {
	lines := []string{typ.String()}
	switch typ.Kind() {
	case reflect.Struct:
		for field := range typ.Fields() {
			if field.IsExported() {
				lines = append(lines, fmt.Sprintf("%s %s", field.Name, field.Type))
			}
		}
	case reflect.Func:
		lines = []string{fmt.Sprintf("func returning %s", typ.Out(0))}
		for parameter := range typ.Ins() {
			lines = append(lines, parameter.String())
		}
	default:
		for method := range typ.Methods() {
			lines = append(lines, method.Name+"()")
		}
	}
	return lines
}
