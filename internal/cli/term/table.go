package term

import (
	"fmt"
	"strings"

	"golang.org/x/text/width"
)

// Row is a table row. A cell that is not a StyledText is formatted with fmt.Sprint.
type Row []any

// NewHeader returns a row of column names.
func NewHeader(names ...string) (header Row) {
	for _, name := range names {
		header = append(header, Faint.Apply(name))
	}
	return header
}

// NewField returns a row with a label and its value.
func NewField(label string, value any) Row { return Row{Faint.Apply(label), value} }

// minLastColumnWidth is the width below which PrintTable does not truncate the last column.
const minLastColumnWidth = 24

// PrintTable prints rows in aligned columns. On a terminal, it truncates the last column to the terminal width.
func (w *Writer) PrintTable(rows []Row) { w.printAligned(rows, w.columns) }

// PrintFields prints rows in aligned columns, without truncation.
func (w *Writer) PrintFields(rows []Row) { w.printAligned(rows, 0) }

func (w *Writer) printAligned(rows []Row, maxWidth int) {
	cells, widths := make([][]StyledText, len(rows)), map[int]int{}
	for i, row := range rows {
		for j, value := range row {
			cell, ok := value.(StyledText)
			if !ok {
				cell.Text = fmt.Sprint(value)
			}
			cell.Text = Escape(cell.Text)
			cells[i], widths[j] = append(cells[i], cell), max(widths[j], measureWidth(cell.Text))
		}
	}
	for _, row := range cells {
		var line string
		var usedWidth int
		for j, cell := range row {
			if j == len(row)-1 && maxWidth > 0 {
				cell.Text = Truncate(cell.Text, max(maxWidth-usedWidth, minLastColumnWidth))
			}
			line += w.render(cell) + strings.Repeat(" ", widths[j]+2-measureWidth(cell.Text))
			usedWidth += widths[j] + 2
		}
		w.writeString(strings.TrimRight(line, " ") + "\n")
	}
}

func measureWidth(text string) (columns int) {
	for _, r := range text {
		if kind := width.LookupRune(r).Kind(); kind == width.EastAsianWide || kind == width.EastAsianFullwidth {
			columns++
		}
		columns++
	}
	return columns
}

// Truncate limits text to maxWidth terminal columns, including a trailing ellipsis.
func Truncate(text string, maxWidth int) string {
	if measureWidth(text) <= maxWidth {
		return text
	}
	for offset, r := range text {
		if maxWidth -= measureWidth(string(r)); maxWidth < 1 {
			return text[:offset] + "…"
		}
	}
	return text
}
