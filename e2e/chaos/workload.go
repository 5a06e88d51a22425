package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/execution/invocation"
)

// requestTimeout is how long a client waits before it retries on a random gateway. The first request may still be executing.
const requestTimeout = 4 * time.Second

// The rules that can apply to an operation. Each is a segment of the operation's URL, which the policies match.
const (
	ruleAllow    = "allowed"
	ruleApproval = "approval"
	ruleQuorum   = "quorum" // requires two approvals
	ruleBlock    = "blocked"
	ruleCharge   = "charged"
)

// operation is one action that must have at most one effect. Its name is also its idempotency key.
type operation struct {
	name         string
	rule         string
	connection   string // only "keyed" forwards idempotency keys to the provider
	entryPoint   entryPoint
	amount       int
	isCancelled  bool
	isDuplicated bool // two clients send it concurrently
	// disconnectAfter is nonzero if the operation has no idempotency key. Its first request disconnects after this duration.
	disconnectAfter time.Duration

	active       interval // from the first request to the terminal response
	requestCount int      // counted only for an operation with no idempotency key
	lastResponse callResponse
	responses    []callResponse // every response that was terminal or had an invocation ID
}

// callResponse is the parsed response of an entry point. code is empty for a success.
type callResponse struct {
	isTerminal         bool
	httpStatus         int // set only for a hook request that was not accepted; 0 after a timeout
	invocationID, code string
	status             invocation.Status // set instead of code if the response has only a status
}

type workload struct {
	fixtures
	config   runConfig
	cluster  *cluster
	external *externalServer
	agentKey atomic.Pointer[apiKey]

	mu         sync.Mutex
	operations []operation

	releasedCount, startedCount, finishedCount atomic.Int64 // counts of operations
}

func newWorkload(ctx context.Context, config runConfig, c *cluster, external *externalServer) (w *workload, err error) {
	w = &workload{config: config, cluster: c, external: external}
	random := rand.New(rand.NewPCG(config.seed, 2))
	for i := range config.callCount {
		op := operation{
			name: fmt.Sprint("op-", i),
			rule: pickRandom(random, ruleAllow, ruleAllow, ruleAllow, ruleAllow, ruleAllow, ruleApproval, ruleApproval, ruleQuorum, ruleQuorum, ruleBlock,
				ruleCharge),
			connection: pickRandom(random, "plain", "plain", "keyed", "oauth", "stdio"), entryPoint: pickRandom[entryPoint](random, (*workload).callViaHook,
				(*workload).callViaMCP, (*workload).callViaSession),
			amount: 1 + random.IntN(9), isCancelled: random.IntN(8) == 0 && !config.withoutClaims, isDuplicated: random.IntN(8) == 0,
		}
		if op.rule == ruleCharge {
			op.entryPoint = (*workload).callViaHook
		} else if random.IntN(6) == 0 {
			op.entryPoint, op.isDuplicated, op.disconnectAfter = (*workload).callViaUnkeyedMCP, false, time.Duration(1+random.IntN(500))*time.Millisecond
		}
		w.operations = append(w.operations, op)
	}
	// The payer's balance is exhausted before the run ends.
	w.fixtures, err = createFixtures(ctx, apiclient.Client{URL: c.gateways[0].URL, Key: c.adminKey}, external.URL, config.callCount/5+1)
	w.agentKey.Store(w.firstAgentKey)
	return w, err
}

func pickRandom[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// send sends one request to a random gateway. The status is 0 after a transport error or a timeout.
func (w *workload) send(ctx context.Context, client apiclient.Client, method, path, body string) (int, gjson.Result) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	client.URL = w.pickGatewayURL()
	reply, err := client.Send(ctx, method, path, body)
	if err != nil {
		return 0, gjson.Result{}
	}
	w.external.leaks.scan("the response to "+path, string(reply.Body))
	return reply.Status, gjson.ParseBytes(reply.Body)
}

func (w *workload) pickGatewayURL() string {
	return *w.cluster.gateways[rand.IntN(len(w.cluster.gateways))].url.Load()
}

// runOperations runs the operations with at most clientCount concurrent clients.
// A client that a fault delays for three request timeouts releases its permit, and continues in the background.
func (w *workload) runOperations(ctx context.Context) {
	var clients sync.WaitGroup
	defer clients.Wait()
	semaphore := make(chan struct{}, w.config.clientCount)
	for i := range w.operations {
		waitForCount(ctx, &w.releasedCount, i+1)
		select {
		case semaphore <- struct{}{}:
		case <-ctx.Done():
			return
		}
		w.startedCount.Add(1)
		release := sync.OnceFunc(func() { <-semaphore })
		releaseTimer := time.AfterFunc(3*requestTimeout, release)
		clients.Go(func() {
			startedAt := time.Now()
			var duplicates sync.WaitGroup
			if w.operations[i].isDuplicated {
				duplicates.Go(func() { w.retryUntilTerminal(ctx, &w.operations[i]) })
			}
			w.retryUntilTerminal(ctx, &w.operations[i])
			duplicates.Wait()
			w.mu.Lock()
			w.operations[i].active = interval{startedAt, time.Now()}
			w.mu.Unlock()
			releaseTimer.Stop()
			release()
			w.finishedCount.Add(1)
		})
	}
}

// retryUntilTerminal retries op until it has received two terminal responses, the second of which is a replay.
// Without an idempotency key it stops at the first, because a further request would be a new call.
func (w *workload) retryUntilTerminal(ctx context.Context, op *operation) {
	expectedOutcomes := 2
	if op.disconnectAfter > 0 {
		expectedOutcomes = 1
	}
	for outcomes, backoff := 0, 50*time.Millisecond; outcomes < expectedOutcomes && ctx.Err() == nil; {
		response := op.entryPoint(w, ctx, op)
		w.mu.Lock()
		if op.lastResponse = response; response.isTerminal || response.invocationID != "" {
			op.responses = append(op.responses, response)
		}
		w.mu.Unlock()
		if !response.isTerminal {
			time.Sleep(backoff)
			backoff = min(2*backoff, 2*time.Second)
			continue
		}
		outcomes++
	}
}

// waitForCount returns when count has reached n, or when ctx ends.
func waitForCount(ctx context.Context, count *atomic.Int64, n int) {
	for count.Load() < int64(n) && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
}

func (w *workload) snapshotOperations() []operation {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.operations)
}

// runApprover simulates one of two approvers, who decide each request immediately, near its expiry, or never.
// Some approvals are edits, which put approverIndex in the body argument.
func (w *workload) runApprover(ctx context.Context, approverIndex int) {
	approver := apiclient.Client{Key: []string{w.payerKey, w.cluster.adminKey}[approverIndex]}
	random := rand.New(rand.NewPCG(w.config.seed, uint64(3+approverIndex)))
	var pendingDecisions sync.WaitGroup
	defer pendingDecisions.Wait()
	for lastSeenAt := map[string]time.Time{}; ctx.Err() == nil; time.Sleep(250 * time.Millisecond) {
		_, list := w.send(ctx, approver, http.MethodGet, "/api/companies/"+w.companyID+"/tools/action-requests", "")
		for _, request := range list.Get("actionRequests.#.request").Array() {
			id, hash := request.Get("id").Str, request.Get("canonicalArgumentsHash").Str
			if time.Since(lastSeenAt[id+hash]) < 2*approvalSeconds*time.Second {
				continue
			}
			lastSeenAt[id+hash] = time.Now()
			decision := pickRandom(random, "approve", "approve", "approve", "approve", "edit", "decline", "")
			delay := pickRandom(random, 0, 0, 0, time.Second, approvalSeconds*time.Second-150*time.Millisecond)
			var edit string
			if decision == "edit" {
				decision, edit = "approve",
					fmt.Sprintf(`, "arguments": {"method": "POST", "url": %q, "body": "edit-%d"}`, request.Get("arguments.url").Str, approverIndex)
			}
			if decision != "" {
				pendingDecisions.Go(func() {
					time.Sleep(delay)
					w.send(ctx, approver, http.MethodPost, "/api/tool-gateway/action-requests/"+id+"/"+decision,
						fmt.Sprintf(`{"companyId": %q, "argumentsHash": %q %s}`, w.companyID, hash, edit))
				})
			}
		}
	}
}
