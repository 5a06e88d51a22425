package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"log/slog"
	mathrand "math/rand/v2"
	"net/http"
	"slices"
	"syscall"
	"time"

	"github.com/tidwall/gjson"
	"go.temporal.io/api/common/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/temporalconn"
)

// leaseExpiryPause is longer than a claim's lease, so that the in-flight calls of a paused process are completed by another process.
const leaseExpiryPause = 18 * time.Second

// maxNotifiedOperations limits the operations whose approvals are sent to the channel. A channel sends one
// notification at a time, and pauses for 30 s when its process is killed, so its backlog would grow throughout a long run.
const maxNotifiedOperations = 1500

// faultRecord holds the data about injected faults that checkInvariants needs.
type faultRecord struct {
	rollbacks []interval             // the periods whose commits were lost
	revokedAt map[ids.UUID]time.Time // by token: when the request that revoked it returned
	// unsubscribedAt is when the channel stopped receiving approval notifications. It is zero in a short run.
	unsubscribedAt time.Time
}

type interval struct{ start, end time.Time }

func (r faultRecord) listRollbacksDuring(active interval) []interval {
	return slices.DeleteFunc(slices.Clone(r.rollbacks), func(rollback interval) bool {
		return rollback.start.After(active.end) || rollback.end.Before(active.start)
	})
}

type fault struct {
	name  string
	apply func(ctx context.Context, c *cluster, target *node) error
}

// listFaults returns the faults that are applied in round-robin order, so that a short run includes each one.
func listFaults(topology string, w *workload) []fault {
	kill := fault{"kill -9", func(_ context.Context, _ *cluster, target *node) error { return crashNode(target) }}
	faults := slices.Concat([]fault{
		kill,
		{"terminate workflows", terminateWorkflows},
		{"crash PostgreSQL", crashPostgres},
		{"revoke a key", w.replaceAgentKey},
		{"reset workflows", resetWorkflows},
		{"kill a stdio server", w.killStdioServer},
		{"pause until leases expire", func(_ context.Context, _ *cluster, target *node) error { return pauseNode(target, leaseExpiryPause) }},
	}, storageFaults, []fault{
		kill,
		{"pause", func(_ context.Context, _ *cluster, target *node) error { return pauseNode(target, 2*time.Second) }},
		{"restart", func(_ context.Context, _ *cluster, target *node) error {
			if err := target.Stop(); err != nil {
				return fmt.Errorf("%s: %w", target.name, err)
			}
			return target.start()
		}},
	})
	if topology == embeddedTopology {
		return faults
	}
	return append(faults,
		fault{"crash Temporal", func(_ context.Context, c *cluster, _ *node) error { return crashNode(c.temporalServer) }},
		fault{"pause Temporal", func(_ context.Context, c *cluster, _ *node) error { return pauseNode(c.temporalServer, 3*time.Second) }})
}

// injectFaults distributes the faults evenly among the calls, and returns their counts by name. It throttles the workload through
// releasedCount, so that each fault overlaps both in-flight and new calls, regardless of the previous fault's duration.
func (c *cluster) injectFaults(ctx context.Context, config runConfig, w *workload) (map[string]int, error) {
	random := mathrand.New(mathrand.NewPCG(config.seed, 0))
	faultCounts, faults := map[string]int{}, listFaults(config.topology, w)
	for i := range config.faultCount {
		waitCtx, cancel := context.WithTimeout(ctx, waitTimeout)
		threshold := (i + 1) * config.callCount / (config.faultCount + 1)
		w.releasedCount.Store(int64(threshold + config.callCount/(config.faultCount+1)/2))
		waitForCount(waitCtx, &w.startedCount, threshold)
		time.Sleep(time.Duration(100+random.IntN(400)) * time.Millisecond)
		err := waitCtx.Err()
		cancel()
		if err != nil {
			return faultCounts, fmt.Errorf("calls stopped completing before fault %d: %w", i+1, err)
		}
		if threshold > maxNotifiedOperations && c.unsubscribedAt.IsZero() {
			c.unsubscribedAt = time.Now()
			if _, err := w.sendAsAdmin(ctx, http.MethodPatch, "/api/notification-channels/"+w.channelID, `{"topics": ["attention"]}`); err != nil {
				return faultCounts, err
			}
		}
		f, target := faults[i%len(faults)], c.toolgateNodes[random.IntN(len(c.toolgateNodes))]
		if i == 0 {
			target = c.gateways[0] // a gateway is more likely than the worker to have in-flight calls
		}
		log.Printf("%s: fault %d of %d: %s", config.topology, i+1, config.faultCount, f.name)
		if err := f.apply(ctx, c, target); err != nil {
			return faultCounts, fmt.Errorf("%s: %w", f.name, err)
		}
		faultCounts[f.name]++
	}
	w.releasedCount.Store(int64(config.callCount))
	return faultCounts, nil
}

// crashAllWhen waits until requestInFlight is closed, then kills all Toolgate processes simultaneously and restarts them.
func (c *cluster) crashAllWhen(ctx context.Context, requestInFlight <-chan struct{}) (err error) {
	select {
	case <-requestInFlight:
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(waitTimeout):
		return errors.New("no call reached the provider")
	}
	for _, n := range c.toolgateNodes {
		n.Signal(syscall.SIGKILL)
	}
	for _, n := range c.toolgateNodes {
		err = errors.Join(err, crashNode(n))
	}
	return err
}

func crashNode(n *node) error {
	n.Kill()
	return n.start()
}

func pauseNode(n *node, d time.Duration) error {
	n.Pause()
	time.Sleep(d)
	n.Signal(syscall.SIGCONT)
	return nil
}

// crashPostgres stops the ledger's PostgreSQL without a checkpoint. Its parent process restarts it.
func crashPostgres(ctx context.Context, c *cluster, _ *node) error {
	pid, err := c.database.ReadPostmasterPID()
	if err != nil {
		return err
	}
	if err := syscall.Kill(pid, syscall.SIGQUIT); err != nil {
		return err
	}
	return waitUntil(ctx, "PostgreSQL has restarted", func() bool { return syscall.Kill(pid, 0) != nil && c.ledger.Ping(ctx) == nil })
}

// applyToWorkflows applies action to the workflows of some open calls, some pending deliveries and the newest calls.
// Most attempts race with the workflow's completion, so only one must succeed.
func applyToWorkflows(ctx context.Context, c *cluster, action func(temporal client.Client, workflowID string) error) error {
	endpoints, err := c.readEndpoints()
	if err != nil {
		return err
	}
	var temporal client.Client
	if err := waitUntil(ctx, "Temporal responds", func() bool {
		temporal, err = endpoints.Temporal.Dial(ctx, slog.New(slog.DiscardHandler))
		return err == nil
	}); err != nil {
		return err
	}
	defer temporal.Close()
	return waitUntil(ctx, "a workflow accepts the request", func() (accepted bool) {
		targets, _ := db.QueryValues[string](ctx, c.ledger, `
			(SELECT id FROM invocations WHERE ended_at IS NULL ORDER BY random() LIMIT 10)
			UNION ALL (SELECT id FROM deliveries WHERE push_due_at IS NOT NULL LIMIT 5)
			UNION ALL (SELECT id FROM invocations ORDER BY id DESC LIMIT 10)`) // empty after an error, which causes a retry
		for _, id := range targets {
			accepted = action(temporal, id) == nil || accepted
		}
		return accepted
	})
}

func terminateWorkflows(ctx context.Context, c *cluster, _ *node) error {
	return applyToWorkflows(ctx, c, func(temporal client.Client, id string) error { return temporal.TerminateWorkflow(ctx, id, "", "chaos") })
}

func resetWorkflows(ctx context.Context, c *cluster, _ *node) error {
	const firstTaskCompletedEventID = 4
	return applyToWorkflows(ctx, c, func(temporal client.Client, id string) error {
		_, err := temporal.ResetWorkflowExecution(ctx, &workflowservice.ResetWorkflowExecutionRequest{
			Namespace: temporalconn.DefaultNamespace, WorkflowExecution: &common.WorkflowExecution{WorkflowId: id},
			WorkflowTaskFinishEventId: firstTaskCompletedEventID, Reason: "chaos", RequestId: rand.Text(),
		})
		return err
	})
}

// sendAsAdmin retries a request until it returns 2xx.
func (w *workload) sendAsAdmin(ctx context.Context, method, path, body string) (reply gjson.Result, err error) {
	err = waitUntil(ctx, method+" "+path+" succeeds", func() bool {
		var status int
		status, reply = w.send(ctx, apiclient.Client{Key: w.cluster.adminKey}, method, path, body)
		return status/100 == 2
	})
	return reply, err
}

// replaceAgentKey revokes the key that hook calls are using, and then gives the clients a new one.
func (w *workload) replaceAgentKey(ctx context.Context, c *cluster, _ *node) error {
	keys := "/api/agents/" + w.agentID + "/keys"
	created, err := w.sendAsAdmin(ctx, http.MethodPost, keys, `{}`)
	if err != nil {
		return err
	}
	oldKey := w.agentKey.Load()
	if _, err := w.sendAsAdmin(ctx, http.MethodDelete, keys+"/"+string(oldKey.id), ""); err != nil {
		return err
	}
	c.revokedAt[oldKey.id] = time.Now()
	w.agentKey.Store(newAPIKey(created))
	return nil
}

// killStdioServer kills one of the stdio processes that the cluster has started.
func (w *workload) killStdioServer(ctx context.Context, _ *cluster, _ *node) error {
	return waitUntil(ctx, "a stdio server is running", func() bool {
		slots, _ := w.sendAsAdmin(ctx, http.MethodGet, "/api/companies/"+w.companyID+"/tools/runtime-slots", "")
		return slices.ContainsFunc(slots.Get("runtimeSlots.#(processId>0)#.processId").Array(), func(pid gjson.Result) bool {
			return syscall.Kill(int(pid.Int()), syscall.SIGKILL) == nil
		})
	})
}
