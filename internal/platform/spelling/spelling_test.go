package spelling

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFindNearest(t *testing.T) {
	candidates := []string{"notes.list_notes", "notes.get_note", "to", "id", "path", "cc", "bcc"}
	for name, expected := range map[string]string{
		"notes.get_notes": "notes.get_note", "idd": "id", "PATH": "path", "paht": "path", "acc": "bcc",
		"amount": "", "x": "", "": "", strings.Repeat("a", 1000): "",
	} {
		assert.Equal(t, expected, FindNearest(name, slices.Values(candidates)), name)
	}
}
