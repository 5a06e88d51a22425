// Chaos injects crashes and races into an embedded and a scaled-out Toolgate, and then verifies against the upstream's
// request log that every accepted call completed once and that no effect was duplicated.
//
// Everything runs on loopback, in processes that this program starts. The seed determines the calls and the faults,
// but not their interleaving.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"syscall"
	"time"

	"toolgate/e2e/instance"
	"toolgate/internal/audit/chain"
	"toolgate/internal/cli/apiclient"
)

// runConfig holds the parameters of one run.
type runConfig struct {
	topology              string
	seed                  uint64
	callCount, faultCount int
	clientCount           int
	// withoutClaims removes each claim from the ledger once its lease has expired. The checker must report the resulting duplicate effects.
	withoutClaims bool
}

// waitTimeout bounds each wait for progress, including the final wait for every call to complete and be delivered.
const waitTimeout = 5 * time.Minute

// crashPattern matches from the start of the line.
var crashPattern = regexp.MustCompile(`(?m)^.*(panic|fatal error)`)

func main() {
	dispatchProcessRole()
	var config runConfig
	flag.StringVar(&config.topology, "topology", "", "run only `embedded` or scaled-out; by default both run at once, with half of the calls and faults each")
	flag.Uint64Var(&config.seed, "seed", 1, "random seed, which determines the calls and the faults")
	flag.IntVar(&config.callCount, "calls", 10_000, "number of calls")
	flag.IntVar(&config.faultCount, "faults", 100, "number of faults, distributed evenly among the calls")
	flag.IntVar(&config.clientCount, "clients", 64, "number of concurrent calls in each topology")
	flag.BoolVar(&config.withoutClaims, "without-claims", false, "remove expired claims from the ledger, to verify that the checker fails")
	flag.Parse()
	log.SetFlags(log.Ltime)
	topologies := []string{embeddedTopology, scaledOutTopology}
	if slices.Contains(topologies, config.topology) {
		topologies = []string{config.topology}
	} else if config.topology != "" {
		log.Fatalf("-topology is %q; it must be one of %v", config.topology, topologies)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	dir, err := os.MkdirTemp("", "toolgate-chaos-")
	if err == nil {
		err = config.runTopologies(ctx, topologies, dir)
	}
	if err != nil {
		log.Fatalf("%v; the logs are in %s", err, dir)
	}
	_ = os.RemoveAll(dir)
}

// dispatchProcessRole runs the stdio server or re-executes in a mount namespace. It returns only in the process that runs the workload.
func dispatchProcessRole() {
	if len(os.Args) == 2 && os.Args[1] == stdioServerArgument {
		serveStdio()
		os.Exit(0)
	}
	enterMountNamespace()
}

// runTopologies divides the calls and faults among topologies, runs them concurrently, and prints their reports.
func (config runConfig) runTopologies(ctx context.Context, topologies []string, dir string) error {
	binary, err := instance.FindOrBuildBinary(dir)
	if err != nil {
		return err
	}
	config.callCount, config.faultCount = config.callCount/len(topologies), config.faultCount/len(topologies)
	errs := make([]error, len(topologies))
	var runs sync.WaitGroup
	for i, topology := range topologies {
		topologyConfig := config
		topologyConfig.topology = topology
		runs.Go(func() {
			result, err := topologyConfig.run(ctx, binary, filepath.Join(dir, topology))
			fmt.Printf("\n%s: %s", topology, result)
			if err == nil && len(result.violations) > 0 {
				err = fmt.Errorf("%d violations", len(result.violations))
			}
			if err != nil {
				errs[i] = fmt.Errorf("%s: %w", topology, err)
			}
		})
	}
	runs.Wait()
	return errors.Join(errs...)
}

func (config runConfig) run(ctx context.Context, binary, dir string) (report, error) {
	external := newExternalServer(config.seed)
	defer external.Close()
	c := &cluster{}
	defer c.shutDown()
	if err := c.start(ctx, config.topology, binary, dir); err != nil {
		return report{}, err
	}
	w, err := newWorkload(ctx, config, c, external)
	if err != nil {
		return report{}, err
	}
	if config.withoutClaims {
		if err := c.dropExpiredClaims(ctx); err != nil {
			return report{}, err
		}
	}

	ctx, cancel := context.WithCancel(ctx)
	var background sync.WaitGroup
	defer func() { cancel(); background.Wait() }()
	background.Go(func() { w.runOperations(ctx) })
	for i := range 2 {
		background.Go(func() { w.runApprover(ctx, i) })
	}
	if config.withoutClaims { // a claim expires only if its process is killed while sending
		w.releasedCount.Store(int64(config.callCount))
		if err := c.crashAllWhen(ctx, external.requestBlocked); err != nil {
			return report{}, err
		}
	}
	faultCounts, err := c.injectFaults(ctx, config, w)
	if err != nil {
		return report{}, err
	}
	drainCtx, stopWaiting := context.WithTimeout(ctx, waitTimeout+time.Duration(config.callCount/max(config.faultCount, 1))*time.Second)
	defer stopWaiting()
	waitForCount(drainCtx, &w.finishedCount, config.callCount)
	c.waitUntilIdle(drainCtx)

	result, err := checkInvariants(ctx, c, w.snapshotOperations(), external.snapshotRecord())
	if err != nil {
		return result, err
	}
	result.faultCounts, result.outcomeCounts["OAuth refreshes"] = faultCounts, int(external.refreshCount.Load())
	admin := apiclient.Client{URL: c.gateways[0].URL, Key: c.adminKey}
	var verification chain.Report
	if err := admin.Do(ctx, http.MethodGet, "/api/companies/"+w.companyID+"/audit/verify", nil, &verification); err != nil || !verification.Intact {
		result.addViolation("audit verification failed: %+v (%v)", verification.Violation, err)
	}
	for _, n := range c.started {
		text := n.ReadLog()
		if match := crashPattern.FindStringIndex(text); match != nil {
			result.addViolation("the log of %s contains a panic or a fatal error: %.6000s", n.name, text[match[0]:])
		}
		external.leaks.scan("the log of "+n.name, text)
	}
	result.violations = append(result.violations, external.leaks.listViolations()...)
	return result, nil
}
