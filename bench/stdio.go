package main

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"
)

// benchmarkStdio compares a call to a running stdio process with the same call to a remote server.
func benchmarkStdio(b *bench) {
	s := b.startServer()
	s.createEchoTemplate()
	s.createConnection("local", `"transport": "local_stdio", "config": {"templateId": "echo"}`)
	s.compareWithRemote("warm stdio call", "local.echo")
}

func (s *server) createEchoTemplate() {
	s.admin.createResource(s.toolsPath+"/stdio-templates", `{"templateId": "echo", "name": "Echo", "command": %q, "args": ["-serve-stdio"]}`,
		mustGet(os.Executable()))
}

// compareWithRemote compares calls of the echo tool scope with calls of a remote echo tool that has no credential.
func (s *server) compareWithRemote(name, scope string) {
	s.connectEcho("echo", "")
	s.allowAllTools()
	caller := s.createAgent()
	remote := s.newTarget("remote MCP call", func(n int64) { caller.callEcho("echo.echo", n) })
	other := s.newTarget(name, func(n int64) { caller.callEcho(scope, n) })
	warmUp(other, 32, *warmUpDuration)
	for _, clientCount := range []int{32, 1} {
		s.bench.addComparison("the remote call's rate", compareTargets(clientCount, remote, other))
	}
}

var (
	callerCount = flag.Int("callers", 200, "callers of one stdio connection in the callers scenario")
	maxRuntimes = flag.Int("max-runtimes", 64, "the server's --max-runtimes in the callers scenario")
)

// benchmarkCallers measures one stdio connection with more callers than --max-runtimes, for each sessionScope.
func benchmarkCallers(b *bench) {
	s := b.startServer("--max-runtimes", strconv.Itoa(*maxRuntimes))
	s.createEchoTemplate()
	s.allowAllTools()
	callers := make([]agent, *callerCount)
	for i := range callers {
		callers[i] = s.createAgent()
	}
	for _, scope := range []string{"shared", "caller"} {
		id := s.createConnection(scope, `"transport": "local_stdio", "config": {"templateId": "echo", "sessionScope": %q}`, scope)
		b.addRows(s.measureCallers("one stdio call each, sessionScope "+scope, callers, scope+".echo", id, 0))
		b.addRows(s.measureCallers("continuous stdio calls, sessionScope "+scope, callers, scope+".echo", id, *loadDuration))
	}
}

// measureCallers has each caller call a tool once, and then repeatedly until loadDuration has passed.
func (s *server) measureCallers(name string, callers []agent, tool, connectionID string, loadDuration time.Duration) row {
	countStarts := func() (starts int64) {
		for _, count := range s.admin.get(s.toolsPath + "/runtime-slots").Get(fmt.Sprintf("runtimeSlots.#(connectionId==%q)#.starts", connectionID)).Array() {
			starts += count.Int()
		}
		return starts
	}
	startsBefore, latencies := countStarts(), make([][]time.Duration, len(callers))
	stopMonitor, start := monitorUsage([]int{s.GetPID()}), time.Now()
	panicOnError(runConcurrently(len(callers), func(i int) {
		for len(latencies[i]) == 0 || time.Since(start) < loadDuration {
			latencies[i] = append(latencies[i], measureDuration(func() { callers[i].callEcho(tool, sequence.Add(1)) }))
		}
	}))
	total := loadStats{latencies: slices.Concat(latencies...), elapsed: time.Since(start)}
	total.cpu, total.peakMemory = stopMonitor()
	fewestCalls := len(slices.MinFunc(latencies, func(a, b []time.Duration) int { return len(a) - len(b) }))
	return total.toRow(name, len(callers)).withNote("--max-runtimes %d: %d process starts, slowest call %s, at least %d calls for each caller",
		*maxRuntimes, countStarts()-startsBefore, formatDuration(slices.Max(total.latencies)), fewestCalls)
}
