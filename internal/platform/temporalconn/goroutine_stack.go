package temporalconn

import "runtime"

// GrowStack grows the calling goroutine's stack to 64 KiB in one step. Call it while the stack has few frames.
//
// Temporal runs each request and task on a new goroutine with a deep call stack. The runtime would otherwise
// double that stack several times and copy every frame each time, which used a tenth of the server's CPU.
func GrowStack() { allocateFrame(false) }

// allocateFrame has a large frame, for which the runtime grows the stack on entry even if useFrame is false.
//
//go:noinline
func allocateFrame(useFrame bool) {
	if useFrame {
		var frame [40 << 10]byte
		runtime.KeepAlive(&frame)
	}
}
