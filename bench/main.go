// Bench measures the built binary through its public interfaces, and prints one table.
package main

import (
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"time"

	"toolgate/e2e/instance"
)

// scenario measures one topic, and adds rows to the table. It panics on any failure (see panicOnError).
type scenario struct {
	name string
	run  func(*bench)
}

// scenarios run in this order.
var scenarios = []scenario{
	{"start", benchmarkStartup},
	{"calls", benchmarkCalls},
	{"methods", benchmarkMethods},
	{"connectors", benchmarkConnectors},
	{"outcomes", benchmarkOutcomes},
	{"sizes", benchmarkSizes},
	{"configuration", benchmarkConfiguration},
	{"ledger", benchmarkLedger},
	{"listing", benchmarkListing},
	{"stdio", benchmarkStdio},
	{"callers", benchmarkCallers},
	{"oauth", benchmarkOAuth},
	{"signin", benchmarkSignIn},
	{"engine", benchmarkPolicyEngine},
	{"policies", benchmarkPolicies},
	{"approvals", benchmarkApprovals},
	{"audit", benchmarkAudit},
	{"operations", benchmarkOperations},
	{"openapi", benchmarkOpenAPI},
	{"cli", benchmarkCLI},
	{"hook", benchmarkHook},
	{"console", benchmarkConsole},
	{"team", benchmarkTeam},
	{"overload", benchmarkOverload},
	{"waiting", benchmarkPendingApprovals},
	{"slow", benchmarkSlowUpstream},
	{"peer", benchmarkPeer},
}

var (
	scenarioPattern = flag.String("only", "", "run only the scenarios that match this `pattern`")
	loadDuration    = flag.Duration("duration", 10*time.Second, "total duration of each load measurement")
	warmUpDuration  = flag.Duration("warm-up", 5*time.Second, "duration of the unmeasured load before a comparison")
	echoAddress     = flag.String("serve-echo", "", "only serve the echo upstream on this `address`, for a peer to call")
	isStdioServer   = flag.Bool("serve-stdio", false, "only serve the echo upstream on standard input and output")
	upstreamURL     = flag.String("upstream", "", "`URL` of an echo upstream started with -serve-echo; by default the benchmark serves its own")
)

// bench holds the state of one benchmark run.
type bench struct {
	table
	binaryPath string
	tempDir    string
	echoURL    string   // MCP at /mcp, plain HTTP under /api/
	cleanups   []func() // run when the scenario ends
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	debug.SetGCPercent(400) // the load generator shares the CPUs with the server
	if *isStdioServer {
		serveStdio()
		return
	}
	if *echoAddress != "" {
		log.Printf("The echo upstream is at http://%s/mcp", *echoAddress)
		log.Fatal(http.ListenAndServe(*echoAddress, newEchoHandler()))
	}
	if err := runScenarios(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func runScenarios() (err error) {
	pattern, err := regexp.Compile(*scenarioPattern)
	if err != nil {
		return fmt.Errorf("-only: %w", err)
	}
	b := &bench{echoURL: *upstreamURL}
	if b.tempDir, err = os.MkdirTemp("", "toolgate-bench-"); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(b.tempDir) }()
	if b.binaryPath, err = instance.FindOrBuildBinary(b.tempDir); err != nil {
		return err
	}
	if b.echoURL == "" {
		echo := httptest.NewServer(newEchoHandler())
		defer echo.Close()
		b.echoURL = echo.URL
	}
	defer b.printTable(os.Stdout)
	for _, s := range scenarios {
		if pattern.MatchString(s.name) {
			if err := b.runScenario(s); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
		}
	}
	return nil
}

func (b *bench) runScenario(s scenario) error {
	log.Printf("== %s", s.name)
	defer func() {
		for _, cleanup := range slices.Backward(b.cleanups) {
			cleanup()
		}
		b.cleanups = nil
	}()
	return recoverPanic(func() { s.run(b) })
}

// recoverPanic runs operation, and returns its panic as an error.
func recoverPanic(operation func()) (err error) {
	defer func() {
		if panicValue := recover(); panicValue != nil {
			err = fmt.Errorf("%v", panicValue)
		}
	}()
	operation()
	return nil
}

// addCleanup registers cleanup to run when the scenario ends.
func (b *bench) addCleanup(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

// panicOnError aborts the scenario if err is not nil, because measurements from a run with errors are invalid.
func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

// mustGet returns value, or panics if err is not nil.
func mustGet[T any](value T, err error) T {
	panicOnError(err)
	return value
}
