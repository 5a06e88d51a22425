package main

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// Calls allocate heavily and the live heap is usually small, so a high GOGC saves CPU for little memory. After a burst, however,
// a fixed GOGC of 400 would use gigabytes. The heap may therefore grow by gcHeadroomBytes, within these GOGC bounds.
const (
	gcHeadroomBytes            = 112 << 20
	minGCPercent, maxGCPercent = 100, 400
)

// tuneGCPercent sets GOGC from the live heap size, and schedules itself to run again after the next garbage collection.
func tuneGCPercent(struct{}) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(samples)
	debug.SetGCPercent(int(min(max(100*gcHeadroomBytes/(samples[0].Value.Uint64()+1), minGCPercent), maxGCPercent)))
	runtime.AddCleanup(new(*byte), tuneGCPercent, struct{}{})
}
