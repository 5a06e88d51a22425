package cli

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestRowTrackerReportsLateRowOnceAndEvictsOldRows(t *testing.T) {
	var tracker rowTracker
	start := time.Now()
	assert.True(t, tracker.addRow("b", "2", start))
	tracker.advanceWatermark(start.Add(time.Second))
	assert.False(t, tracker.addRow("b", "2", start))
	assert.True(t, tracker.addRow("a", "1", start.Add(2*time.Second)), "row a committed after row b")
	tracker.advanceWatermark(start.Add(maxCommitLag + time.Second))
	assert.Equal(t, "2", tracker.watermark)
	assert.Empty(t, tracker.seen)
	assert.False(t, tracker.addRow("a", "1", start))
}
