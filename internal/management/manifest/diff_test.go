package manifest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestDiffLinesGroupsChangesIntoHunks(t *testing.T) {
	for _, test := range []struct{ before, after, expected string }{
		{"a b", "a b", ""},
		{"", "a b", "+ a|+ b"},
		{"a b", "", "- a|- b"},
		{"a b c d e f g", "a b c X e f g", "  b|  c|- d|+ X|  e|  f"},
		{"a b c d e f", "X b c d e Y", "- a|+ X|  b|  c|  d|  e|- f|+ Y"},
		{"a b c d e f g", "X b c d e f Y", "- a|+ X|  b|  c|  ...|  e|  f|- g|+ Y"},
	} {
		assert.Equal(t, test.expected, strings.Join(diffLines(strings.Fields(test.before), strings.Fields(test.after)), "|"))
	}
}
