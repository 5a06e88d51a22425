package main

import (
	"context"
	"net"
	"path/filepath"
	"time"

	collect "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"

	"toolgate/e2e/instance"
)

// benchmarkOperations measures the overhead of telemetry on a call, and the duration of audit sealing, verification, backup and restore.
func benchmarkOperations(b *bench) {
	plain, instrumented := b.startServer(), b.startServer("--metrics-listen", "127.0.0.1:0", "--otlp-endpoint", b.startTraceSink())
	b.addRows(compareTargets(32, plain.newReferenceTarget("MCP call, telemetry off"), instrumented.newReferenceTarget("MCP call, with metrics and every trace"))...)
	panicOnError(instrumented.Stop())
	panicOnError(plain.Stop())

	s, events := b.startServer(), *auditEventCount/10
	ctx, ledger := context.Background(), s.insertHistory(events)
	mustGet(ledger.Exec(ctx, `TRUNCATE audit_chains, audit_links`)) // otherwise verification would report the backdated events as tampering
	backupPath := filepath.Join(s.DataDir, "backup")
	runCommand := func(args ...string) {
		cmd := instance.NewCommand(ctx, b.binaryPath, []string{"TOOLGATE_MASTER_KEY=" + mustGet(s.ReadDataFile("master.key"))}, args...)
		if output, err := cmd.CombinedOutput(); err != nil {
			panic(string(output))
		}
	}
	measureOnce := func(name string, run func()) { b.addRows(measureRepeated(name, 1, run).withNote("%d events", events)) }
	measureOnce("seal the audit", func() { s.admin.get(s.companyPath + "/audit/head") })
	measureOnce("verify the audit", func() { requireField(s.admin.get(s.companyPath+"/audit/verify"), "intact", "true") })
	measureOnce("backup", func() { runCommand("backup", "--data", s.DataDir, backupPath) })
	measureOnce("restore", func() {
		runCommand("restore", "--data", filepath.Join(filepath.Dir(s.DataDir), "restored"), backupPath)
	})
}

type traceSink struct {
	collect.UnimplementedTraceServiceServer
}

func (traceSink) Export(context.Context, *collect.ExportTraceServiceRequest) (*collect.ExportTraceServiceResponse, error) {
	return &collect.ExportTraceServiceResponse{}, nil
}

// startTraceSink starts a collector, and returns its URL.
func (b *bench) startTraceSink() string {
	listener, server := mustGet(net.Listen("tcp", "127.0.0.1:0")), grpc.NewServer()
	collect.RegisterTraceServiceServer(server, traceSink{})
	go func() { _ = server.Serve(listener) }()
	b.addCleanup(server.Stop)
	return "http://" + listener.Addr().String()
}

// benchmarkStartup times a start on an existing data directory, up to the end of the first call.
func benchmarkStartup(b *bench) {
	s := b.startServer()
	s.connectEcho("echo", "")
	s.allowAllTools()
	caller := s.createAgent()
	measureRestart := func(name string, stop func()) row {
		latencies := make([]time.Duration, 5)
		for i := range latencies {
			stop()
			latencies[i] = measureDuration(func() {
				panicOnError(s.Start())
				caller.callEcho("echo.echo", sequence.Add(1))
			})
		}
		return newLatencyRow(name, latencies)
	}
	b.addRows(measureRestart("warm start, to the first result", func() { panicOnError(s.Stop()) }).withNote("target 3 s"))
	b.addRows(measureRestart("start after kill -9, to the first result", s.Kill).withNote("target 5 s"))
}
