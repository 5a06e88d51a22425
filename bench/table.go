package main

import (
	"fmt"
	"io"
	"log"
	"strings"
	"text/tabwriter"
	"time"
)

// row is one measurement. A field that was not measured is zero, and is printed as an empty cell.
type row struct {
	name       string
	clients    int
	perSecond  float64
	p50, p99   time.Duration
	cpu        time.Duration // per call, of the server and its database
	peakMemory int64         // in bytes, of the same processes
	note       string
}

type table struct{ rows []row }

// addRows records rows, and logs them immediately as progress.
func (t *table) addRows(rows ...row) {
	t.rows = append(t.rows, rows...)
	for _, r := range rows {
		log.Println("  " + strings.Join(strings.Fields(r.String()), " "))
	}
}

// addComparison records rows, and notes the rate of each later row as a percentage of the first, which is called referenceName.
func (t *table) addComparison(referenceName string, rows []row) {
	t.addRows(rows[0])
	for _, r := range rows[1:] {
		t.addRows(r.withNote("%.0f%% of %s", 100*r.perSecond/rows[0].perSecond, referenceName))
	}
}

// withNote returns the row with a note, such as its performance target.
func (r row) withNote(format string, args ...any) row {
	r.note = fmt.Sprintf(format, args...)
	return r
}

func (r row) String() string {
	return strings.Join([]string{
		r.name, formatNonZero("%.0f", float64(r.clients)), formatNonZero("%.0f", r.perSecond), formatDuration(r.p50), formatDuration(r.p99), formatDuration(r.cpu),
		formatNonZero("%.0f MiB", float64(r.peakMemory)/(1<<20)), r.note,
	}, "\t")
}

func (t *table) printTable(out io.Writer) {
	columns := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(columns, "\nScenario\tClients\tPer second\tp50\tp99\tCPU each\tPeak memory\tNote")
	for _, r := range t.rows {
		_, _ = fmt.Fprintln(columns, r)
	}
	_ = columns.Flush()
}

func formatNonZero(format string, value float64) string {
	if value == 0 {
		return ""
	}
	return fmt.Sprintf(format, value)
}

// formatDuration rounds d to three significant digits.
func formatDuration(d time.Duration) string {
	if d == 0 {
		return ""
	}
	unit := time.Nanosecond
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}
