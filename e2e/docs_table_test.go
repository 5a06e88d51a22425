package e2e

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// readDocsTable returns the cells of each row of a table in docs/page: the first one after heading whose first column is firstColumn.
func readDocsTable(t *testing.T, page, heading, firstColumn string) (rows [][]string) {
	t.Helper()
	text, err := os.ReadFile("../docs/" + page)
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(text), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n#")
	_, table, found := strings.Cut(section, "\n| "+firstColumn+" |")
	require.True(t, found, "docs/%s has no table with the column %q under %q", page, firstColumn, heading)
	table, _, _ = strings.Cut(table, "\n\n")
	for _, line := range strings.Split(strings.TrimSpace(table), "\n")[2:] {
		rows = append(rows, strings.Split(strings.Trim(line, "| "), " | "))
	}
	return rows
}

var codeSpanPattern = regexp.MustCompile("`(.*?)`")

// listCodeSpans returns the text of each Markdown code span in cell.
func listCodeSpans(cell string) (spans []string) {
	for _, match := range codeSpanPattern.FindAllStringSubmatch(cell, -1) {
		spans = append(spans, match[1])
	}
	return spans
}
