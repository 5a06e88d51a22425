package reporting

import "testing"

// ExpireCallScans makes ListCalls stop after its first batch of events, until t ends.
func ExpireCallScans(t *testing.T) {
	previous := maxCallScanDuration
	maxCallScanDuration = -1
	t.Cleanup(func() { maxCallScanDuration = previous })
}
