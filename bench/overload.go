package main

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"toolgate/internal/platform/limits"
)

var (
	overloadFactor      = flag.Float64("overload", 10, "multiple of the sustainable rate that the overload scenario sends")
	overloadCallerCount = flag.Int("overload-callers", 4, "number of callers that generate that load")
)

// benchmarkOverload sends calls above the sustainable rate, for three periods of -duration.
// Concurrent requests of a low-rate caller and of an approver must all succeed.
func benchmarkOverload(b *bench) {
	s := b.startServer()
	s.connectEcho("echo", "")
	profile, requestApproval := s.allowAllTools(), s.setUpApprovalTool()
	lowRateClient := s.createGateway(profile)
	sustainableTarget := s.newEchoTarget("MCP call, the sustainable load", lowRateClient, "echo__echo")
	warmUp(sustainableTarget, 32, *warmUpDuration)
	sustainable := measureLoad(32, sustainableTarget)
	b.addRows(sustainable)

	l := &openLoopLoad{}
	for range *overloadCallerCount {
		l.callers = append(l.callers, s.createGateway(profile))
	}
	ctx, stop := context.WithCancel(context.Background())
	var generator errgroup.Group
	generator.Go(func() error { return l.generate(ctx, *overloadFactor*sustainable.perSecond) })
	defer func() { stop(); panicOnError(generator.Wait()) }()

	var calls, approvals []time.Duration
	for period := range 3 {
		stopMonitor, startedAt := monitorUsage(sustainableTarget.pids), time.Now()
		for time.Since(startedAt) < *loadDuration {
			calls = append(calls, measureDuration(func() { sustainableTarget.call(sequence.Add(1)) }))
			approvals = append(approvals, measureDuration(func() { s.approveRequest(requestApproval()) }))
		}
		served, shed := l.resetCounts()
		seconds := time.Since(startedAt).Seconds()
		_, peak := stopMonitor()
		b.addRows(row{name: fmt.Sprint("overload, period ", period+1, " of 3"), perSecond: float64(served) / seconds, peakMemory: peak}.
			withNote("%.0f per second shed with Retry-After; responses at %.1fx the sustainable rate", float64(shed)/seconds,
				float64(served+shed)/seconds/sustainable.perSecond))
	}
	b.addRows(newLatencyRow("another caller's call, during overload", calls))
	b.addRows(newLatencyRow("request, approve and run, during overload", approvals))
}

// openLoopLoad sends calls at a fixed rate, without waiting for responses and ignoring Retry-After.
type openLoopLoad struct {
	callers []mcpClient

	mu                     sync.Mutex
	servedCount, shedCount int
}

// generate sends perSecond calls per second until ctx ends. Each must succeed or be shed.
func (l *openLoopLoad) generate(ctx context.Context, perSecond float64) error {
	var calls errgroup.Group
	calls.SetLimit(5000) // each call uses a local port and a file descriptor
	for startedAt, sent := time.Now(), 0; ctx.Err() == nil; time.Sleep(time.Millisecond) {
		for ; float64(sent) < perSecond*time.Since(startedAt).Seconds() && ctx.Err() == nil; sent++ {
			caller := l.callers[sent%len(l.callers)]
			calls.Go(func() error { return l.sendCall(caller) })
		}
	}
	return calls.Wait()
}

func (l *openLoopLoad) sendCall(caller mcpClient) error {
	response, err := caller.Send(context.Background(), http.MethodPost, "",
		`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo__echo", "arguments": `+formatArguments(sequence.Add(1), 100)+`}}`)
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case err != nil:
		return err
	case (response.Status == http.StatusTooManyRequests || response.Status == http.StatusServiceUnavailable) && response.Header.Get("Retry-After") != "":
		l.shedCount++
	case gjson.GetBytes(response.Body, "result.content").Exists() && !gjson.GetBytes(response.Body, "result.isError").Bool():
		l.servedCount++
	default:
		return fmt.Errorf("a call was neither served nor shed: %d %.500s", response.Status, response.Body)
	}
	return nil
}

// resetCounts returns the counts since the previous call, and sets them to zero.
func (l *openLoopLoad) resetCounts() (served, shed int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	served, shed, l.servedCount, l.shedCount = l.servedCount, l.shedCount, 0, 0
	return served, shed
}

var waitingCount = flag.Int("waiting", 50_000, "number of pending approvals in the waiting scenario")

// benchmarkPendingApprovals compares allowed calls on a server with many pending approvals and on a server with none.
func benchmarkPendingApprovals(b *bench) {
	const clientCount = 32
	loadedServer := b.startServer()
	withApprovals := loadedServer.newReferenceTarget(fmt.Sprintf("MCP call, with %d pending approvals", *waitingCount))
	requestApproval := loadedServer.setUpApprovalTool()

	var requestedCount atomic.Int64
	oldest, stopMonitor := requestApproval(), monitorUsage(withApprovals.pids)
	elapsed := measureDuration(func() {
		panicOnError(runConcurrently(clientCount, func(int) {
			for requestedCount.Add(1) < int64(*waitingCount) {
				requestApproval()
			}
		}))
	})
	cpu, peak := stopMonitor()
	b.addRows(row{
		name: fmt.Sprintf("create %d pending approvals", *waitingCount), clients: clientCount,
		perSecond: float64(*waitingCount) / elapsed.Seconds(), cpu: cpu / time.Duration(*waitingCount), peakMemory: peak,
	}.withNote("target 1 GiB, PostgreSQL included"))

	withoutApprovals := b.startServer().newReferenceTarget("MCP call, with no pending approval")
	warmUp(withoutApprovals, clientCount, *warmUpDuration)
	warmUp(withApprovals, clientCount, *warmUpDuration)
	b.addComparison("that rate", compareTargets(clientCount, withoutApprovals, withApprovals))
	b.addRows(measureRepeated("a page of the approval queue", 20, func() { loadedServer.admin.get(loadedServer.toolsPath + "/action-requests?status=pending&limit=50") }))
	b.addRows(measureRepeated("approve and run the oldest", 1, func() { loadedServer.approveRequest(oldest) }))
}

// setUpApprovalTool adds a tool that requires approval. The returned function calls it, and returns the 202 response.
func (s *server) setUpApprovalTool() (requestApproval func() gjson.Result) {
	s.connectEcho("approval", "")
	s.admin.createResource(s.toolsPath+"/policies", `{"name": "Require approval", "policyType": "require_approval", "selectors": {"toolName": "approval.echo"}}`)
	callers := make([]agent, 10) // the sum of their quotas is the company's limit on waiting calls
	for i := range callers {
		callers[i] = s.createAgent()
	}
	return func() gjson.Result {
		n := sequence.Add(1)
		accepted := callers[n%int64(len(callers))].invoke("approval.echo", formatArguments(n, 100))
		requireField(accepted, "decision", "require_approval")
		return accepted
	}
}

var slowCallCount = flag.Int("slow-calls", 1000, "concurrent calls in the slow scenario")

// benchmarkSlowUpstream sends many concurrent calls to an upstream that responds after 5 s. All must succeed.
func benchmarkSlowUpstream(b *bench) {
	s := b.startServer()
	s.connectEcho("slow", "?delay=5s")
	profile, callsPerCaller := s.allowAllTools(), limits.NewDefault().CallsPerCaller
	var callers []mcpClient
	for len(callers)*callsPerCaller < *slowCallCount {
		callers = append(callers, s.createGateway(profile))
	}
	latencies, stopMonitor := make([]time.Duration, *slowCallCount), monitorUsage([]int{s.GetPID()})
	panicOnError(runConcurrently(*slowCallCount, func(i int) {
		latencies[i] = measureDuration(func() { callers[i%len(callers)].callEcho("slow__echo", sequence.Add(1), 100) })
	}))
	r := newLatencyRow("concurrent calls to an upstream that takes 5 s", latencies)
	cpu, peak := stopMonitor()
	r.clients, r.cpu, r.peakMemory = *slowCallCount, cpu/time.Duration(*slowCallCount), peak
	b.addRows(r.withNote("all succeeded"))
}
