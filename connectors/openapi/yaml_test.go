package openapi

import (
	"testing"

	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/limits"
)

func FuzzConvertYAMLToJSON(f *testing.F) {
	for _, seed := range []string{
		"openapi: 3.1.0\npaths: {/a: {get: {responses: {200: {}}}}}", "a: 1\na: 2", "x: &x {a: 1}\ny: {<<: [*x, {b: ~}], a: 1.10}", "a: &a {<<: *a}",
		"a: [0x1F, .inf, 9007199254740993, 2030-01-31, !env x, !!binary /w==]", "? [1]\n: 2", "<<: 1", "a:\n\tb: 1", "",
	} {
		f.Add(seed)
	}
	instanceLimits := limits.Limits{JSONDepth: 20, ResultBytes: 1 << 16}
	f.Fuzz(func(t *testing.T, text string) {
		if converted, err := convertYAMLToJSON([]byte(text), instanceLimits); err == nil {
			require.True(t, converted.IsValid(), "%s", converted)
		}
	})
}
