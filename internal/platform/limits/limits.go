// Package limits protects a process from overload. It has the limits that an operator can configure, the in-memory
// limiters that enforce them, and a circuit breaker for the services that requests depend on.
package limits

import "time"

// Limits bounds the resources that requests and callers can use. An error names the exceeded limit by its flag.
type Limits struct {
	RequestBytes    int64 // --max-request-bytes
	ResultBytes     int64 // --max-result-bytes, counted after decoding
	JSONDepth       int   // --max-json-depth
	ToolsPerCompany int   // --max-tools
	CallsPerProcess int   // --max-calls
	CallsPerCaller  int   // --max-calls-per-caller
	Listings        int   // --max-listings
	AuthFailures    int   // --max-auth-failures, from one address in a minute
	OpenRequests    int64 // --max-requests
	OpenStreams     int64 // --max-streams
	BufferedBytes   int64 // --max-held-bytes, for each of: HTTP bodies, arguments, upstream responses and webhook payloads

	Runtimes    int           // --max-runtimes, the stdio processes of one worker
	RuntimeIdle time.Duration // --runtime-idle

	UpstreamSessions    int           // --max-upstream-sessions, the MCP sessions over HTTP of one process
	UpstreamSessionIdle time.Duration // --upstream-session-idle

	// These count rows in the database, so they apply across processes. Each flag has a variant that ends in -per-caller.
	WaitingCalls  UsageBound // --max-waiting-calls
	WaitingBytes  UsageBound // --max-waiting-bytes, for each of: arguments of waiting calls, and unacknowledged messages
	OpenRuns      UsageBound // --max-open-runs
	Conversations UsageBound // --max-conversations
	Deliveries    UsageBound // --max-deliveries, for each of: unacknowledged messages, and webhook pushes being retried

	RunIdle  time.Duration // --run-idle
	LabelTTL time.Duration // --label-ttl
}

// UsageBound is a maximum for each company, and one for each of its callers.
type UsageBound struct{ PerCompany, PerCaller int64 }

// NewDefault returns the default value of each limit.
func NewDefault() Limits {
	return Limits{
		RequestBytes:    8 << 20,
		ResultBytes:     32 << 20,
		JSONDepth:       200,
		ToolsPerCompany: 20_000,
		CallsPerProcess: 2_000,
		CallsPerCaller:  500,
		Listings:        256,
		AuthFailures:    20,
		OpenRequests:    10_000,
		OpenStreams:     10_000,
		BufferedBytes:   128 << 20,
		Runtimes:        64,
		RuntimeIdle:     10 * time.Minute,

		UpstreamSessions:    10_000,
		UpstreamSessionIdle: time.Hour,

		WaitingCalls:  UsageBound{PerCompany: 100_000, PerCaller: 10_000},
		WaitingBytes:  UsageBound{PerCompany: 1 << 30, PerCaller: 256 << 20},
		OpenRuns:      UsageBound{PerCompany: 100_000, PerCaller: 10_000},
		Conversations: UsageBound{PerCompany: 200_000, PerCaller: 20_000},
		Deliveries:    UsageBound{PerCompany: 100_000, PerCaller: 10_000},
		RunIdle:       7 * 24 * time.Hour,
		LabelTTL:      8 * time.Hour,
	}
}
