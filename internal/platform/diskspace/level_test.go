package diskspace

import (
	"log/slog"
	"math"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNewSampleClassifiesFreeSpace(t *testing.T) {
	const mib, gib, tib = 1 << 20, 1 << 30, 1 << 40
	for name, c := range map[string]struct {
		freeBytes, totalBytes, configuredMinFree int64
		previous, expected                       Level
	}{
		"2 TiB disk, 99.8% used":        {freeBytes: 4 * gib, totalBytes: 2 * tib, expected: Sufficient},
		"2 TiB disk below 2 GiB":        {freeBytes: 2*gib - 1, totalBytes: 2 * tib, expected: Low},
		"2 TiB disk at 1 GiB":           {freeBytes: gib, totalBytes: 2 * tib, expected: Low},
		"2 TiB disk below 1 GiB":        {freeBytes: gib - 1, totalBytes: 2 * tib, expected: Full},
		"new 1 GiB volume":              {freeBytes: 900 * mib, totalBytes: gib, expected: Sufficient},
		"4 GiB volume below an eighth":  {freeBytes: 511 * mib, totalBytes: 4 * gib, expected: Full},
		"512 MiB volume below 128 MiB":  {freeBytes: 127 * mib, totalBytes: 512 * mib, expected: Full},
		"configured minimum":            {freeBytes: 9 * gib, totalBytes: tib, configuredMinFree: 10 * gib, expected: Full},
		"largest configurable minimum":  {freeBytes: tib, totalBytes: tib, configuredMinFree: math.MaxInt64, previous: Full, expected: Full},
		"full, just above the minimum":  {freeBytes: gib + mib, totalBytes: tib, previous: Full, expected: Full},
		"full, beyond the hysteresis":   {freeBytes: gib + 128*mib, totalBytes: tib, previous: Full, expected: Low},
		"low, just above the threshold": {freeBytes: 2*gib + mib, totalBytes: tib, previous: Low, expected: Low},
		"low, beyond the hysteresis":    {freeBytes: 2*gib + 128*mib, totalBytes: tib, previous: Low, expected: Sufficient},
		"full, one log segment freed":   {freeBytes: 145 * mib, totalBytes: 512 * mib, previous: Full, expected: Full},
		"size not reported":             {expected: Sufficient},
	} {
		assert.Equal(t, c.expected, newSample(c.freeBytes, c.totalBytes, c.configuredMinFree, c.previous).level, name)
	}
}

func TestNewMonitorRejectsMissingDirectory(t *testing.T) {
	directory := filepath.Join(t.TempDir(), "missing")
	_, err := NewMonitor(directory, 0, slog.New(slog.DiscardHandler))
	assert.ErrorContains(t, err, directory+": no such file or directory")
}
