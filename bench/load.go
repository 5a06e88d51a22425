package main

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
)

// roundCount is the number of interleaved rounds per target in a comparison, so that background noise affects all targets equally.
const roundCount = 4

// sequence makes every call's arguments unique, so that no call is deduplicated.
var sequence atomic.Int64

// loadTarget is an operation to measure under load.
type loadTarget struct {
	name string
	pids []int         // the processes whose CPU time and memory are measured, with their descendants
	call func(n int64) // panics on any failure; n is unique
}

// loadStats accumulates the rounds of one target.
type loadStats struct {
	latencies    []time.Duration
	elapsed, cpu time.Duration
	peakMemory   int64
}

// measureLoad measures one target with clientCount concurrent clients for -duration.
func measureLoad(clientCount int, target loadTarget) row {
	return compareTargets(clientCount, target)[0]
}

// compareTargets measures each target for -duration, in interleaved rounds.
func compareTargets(clientCount int, targets ...loadTarget) []row {
	stats := make([]loadStats, len(targets))
	for range roundCount {
		for i, target := range targets {
			stats[i].runRound(target, clientCount, *loadDuration/roundCount)
		}
	}
	rows := make([]row, len(targets))
	for i, target := range targets {
		rows[i] = stats[i].toRow(target.name, clientCount)
	}
	return rows
}

// warmUp runs a target without recording its measurements.
func warmUp(target loadTarget, clientCount int, d time.Duration) {
	new(loadStats).runRound(target, clientCount, d)
}

func (s *loadStats) runRound(target loadTarget, clientCount int, d time.Duration) {
	stopMonitor := monitorUsage(target.pids)
	start := time.Now()
	var mu sync.Mutex
	panicOnError(runConcurrently(clientCount, func(int) {
		for startedAt := time.Now(); startedAt.Sub(start) < d; startedAt = time.Now() {
			target.call(sequence.Add(1))
			mu.Lock()
			s.latencies = append(s.latencies, time.Since(startedAt))
			mu.Unlock()
		}
	}))
	s.elapsed += time.Since(start)
	cpu, memory := stopMonitor()
	s.cpu, s.peakMemory = s.cpu+cpu, max(s.peakMemory, memory)
}

func (s *loadStats) toRow(name string, clientCount int) row {
	r := newLatencyRow(name, s.latencies)
	r.clients, r.perSecond = clientCount, float64(len(s.latencies))/s.elapsed.Seconds()
	r.cpu, r.peakMemory = s.cpu/time.Duration(len(s.latencies)), s.peakMemory
	return r
}

// measureRepeated measures n sequential runs of operation.
func measureRepeated(name string, n int, operation func()) row {
	latencies := make([]time.Duration, n)
	for i := range latencies {
		latencies[i] = measureDuration(operation)
	}
	return newLatencyRow(name, latencies)
}

func measureDuration(operation func()) time.Duration {
	start := time.Now()
	operation()
	return time.Since(start)
}

func newLatencyRow(name string, latencies []time.Duration) row {
	slices.Sort(latencies)
	return row{name: name, p50: latencies[len(latencies)/2], p99: latencies[len(latencies)*99/100]}
}

// runConcurrently runs n goroutines, and returns the first panic among them.
func runConcurrently(n int, work func(i int)) error {
	var workers errgroup.Group
	for i := range n {
		workers.Go(func() error { return recoverPanic(func() { work(i) }) })
	}
	return workers.Wait()
}

// monitorUsage measures the processes pids and their descendants until stop is called. It reads /proc, so it reports zero on other systems than Linux.
// Memory is the proportional set size, which counts PostgreSQL's shared buffers once.
func monitorUsage(pids []int) (stop func() (cpu time.Duration, peakMemory int64)) {
	before := sumCPUTime(listProcessTree(pids))
	done, peak := make(chan struct{}), make(chan int64)
	go func() {
		var peakBytes int64
		for tick := time.Tick(5 * time.Second); ; {
			select {
			case <-done:
				peak <- max(peakBytes, sumMemory(listProcessTree(pids)))
				return
			case <-tick:
				peakBytes = max(peakBytes, sumMemory(listProcessTree(pids)))
			}
		}
	}()
	return func() (time.Duration, int64) {
		cpu := sumCPUTime(listProcessTree(pids)) - before
		close(done)
		return cpu, <-peak
	}
}

func listProcessTree(pids []int) (processes []procfs.ProcStat) {
	all, _ := procfs.AllProcs()
	byPID, children := map[int]procfs.ProcStat{}, map[int][]int{}
	for _, process := range all {
		if stat, err := process.Stat(); err == nil {
			byPID[stat.PID], children[stat.PPID] = stat, append(children[stat.PPID], stat.PID)
		}
	}
	for queue := slices.Clone(pids); len(queue) > 0; queue = queue[1:] {
		if stat, ok := byPID[queue[0]]; ok {
			processes, queue = append(processes, stat), append(queue, children[stat.PID]...)
		}
	}
	return processes
}

func sumCPUTime(processes []procfs.ProcStat) (total time.Duration) {
	const tick = 10 * time.Millisecond
	for _, stat := range processes {
		total += time.Duration(int(stat.UTime+stat.STime)+stat.CUTime+stat.CSTime) * tick
	}
	return total
}

func sumMemory(processes []procfs.ProcStat) (total int64) {
	for _, stat := range processes {
		if process, err := procfs.NewProc(stat.PID); err == nil {
			mappings, _ := process.ProcSMapsRollup() // zero if the process has just exited
			total += int64(mappings.Pss)
		}
	}
	return total
}
