package reporting

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEscapeCSVFormulaPrefixesFormulaCharacters(t *testing.T) {
	for cell, expected := range map[string]string{
		"=1+1": "'=1+1", " \t-1": " \t'-1", "＋1": "'＋1", `a;"@b`: `a;"'@b`, "a\n=b": "a\n'=b", "2027-01-04": "2027-01-04", "a@example.com": "a@example.com",
	} {
		assert.Equal(t, expected, escapeCSVFormula(cell))
	}
}
