package rules

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/jsonapi"
)

func TestParseGroupReferencesInExpressions(t *testing.T) {
	for expression, expected := range map[string]struct {
		names         []string
		readsAllNames bool
	}{
		`"a" in caller.groups && !('b c' in caller.groups)`: {names: []string{"a", "b c"}},
		`args.groups == []`:                          {},
		`caller.userId == ""`:                        {},
		`"ext-" + "a" in caller.groups`:              {readsAllNames: true},
		`"\u0061" in caller.groups`:                  {readsAllNames: true},
		`caller.groups.exists(g, g.startsWith("x"))`: {readsAllNames: true},
		`[caller].exists(c, "a" in c.groups)`:        {readsAllNames: true},
	} {
		references := parseGroupReferences(jsonapi.MustMarshal(map[string]string{"expression": expression}))
		assert.Equal(t, expected.names, slices.Sorted(maps.Keys(references.names)), expression)
		assert.Equal(t, expected.readsAllNames, references.readsAllNames, expression)
	}
}
