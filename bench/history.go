package main

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/bench/fill"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

var auditEventCount = flag.Int("audit-events", 1_000_000, "number of stored events in the audit scenario, and of stored calls in the ledger scenario")

// insertHistory inserts eventCount audit events and their invocations, and returns a connection pool for the ledger.
func (s *server) insertHistory(eventCount int) *pgxpool.Pool {
	ledger := s.openLedger()
	panicOnError(fill.InsertAuditEvents(context.Background(), ledger, ids.UUID(s.companyID), eventCount))
	return ledger
}

// benchmarkAudit reads a page of the feed with each filter, over a month of history.
func benchmarkAudit(b *bench) {
	s := b.startServer()
	ctx, ledger := context.Background(), s.insertHistory(*auditEventCount)
	queryValue := func(query string) string {
		return mustGet(db.QueryValue[string](ctx, ledger, `SELECT (SELECT `+query+` LIMIT 1)::text`))
	}
	feedPath := "/api/tool-gateway/audit?window=30d&companyId=" + s.companyID + "&"
	connection := queryValue(`id FROM connections WHERE key = 'service-00'`)
	placeholders := strings.NewReplacer(
		"busiestAgent", queryValue(`id FROM agents WHERE name = 'Agent 000'`),
		"quietestAgent", queryValue(`id FROM agents WHERE name = 'Agent 099'`),
		"busiestApp", connection,
		"someUser", queryValue(`id FROM users WHERE name = 'Member 00'`),
		"someToken", queryValue(`token_id FROM invocations`),
		"oldestCall", queryValue(`min(id) FROM invocations`),
		"secondPage", url.QueryEscape(s.admin.get(feedPath).Get("nextCursor").String()),
	)
	for _, filter := range []string{
		"limit=100", "cursor=secondPage", "agent=busiestAgent", "agent=quietestAgent", "app=busiestApp", "userId=someUser", "tokenId=someToken",
		"invocationId=oldestCall", "outcome=allowed", "outcome=waiting", "search=e", "search=delete", "search=trust_rule", "search=nothing",
		"agent=quietestAgent&outcome=blocked&search=get", "agent=busiestAgent&app=busiestApp",
	} {
		var eventCount int64
		page := measureRepeated("audit page, "+filter, 30, func() { eventCount = s.admin.get(feedPath + placeholders.Replace(filter)).Get("events.#").Int() })
		b.addRows(page.withNote("target 50 ms; %d of %d events", eventCount, *auditEventCount))
	}
	for _, view := range []string{"activity", "usage?range=30d"} {
		b.addRows(measureRepeated("the busiest connection's "+view, 30, func() { s.admin.get(fmt.Sprintf("/api/tool-connections/%s/%s", connection, view)) }))
	}
}

const pendingApprovalCount = 10_000

var stateHashPattern = regexp.MustCompile(`data-state-hash="(\w+)"`)

// benchmarkConsole measures each page with a month of history and a long approval queue, and the latency until a page receives a new request.
func benchmarkConsole(b *bench) {
	s := b.startServer()
	ctx, ledger := context.Background(), s.insertHistory(*auditEventCount)
	mustGet(ledger.Exec(ctx, `TRUNCATE call_stats, call_stats_cursors`)) // the backdated events precede the aggregation cursor
	panicOnError(reporting.AggregateCallStats(ctx, ledger))

	s.connectEcho("echo", "")
	profile, caller := s.allowAllTools(), s.createAgent()
	policy := s.admin.createResource(s.toolsPath+"/policies", `{"name": "Require approval", "policyType": "require_approval"}`)
	gateway := s.admin.createResource(s.toolsPath+"/gateways", `{"name": "Editors", "profileId": %q}`, profile)
	first := caller.invoke("echo.echo", formatArguments(sequence.Add(1), 300))
	keys := mustGet(vault.Open(ctx, ledger, mustGet(vault.LoadMasterKey(ctx, ledger, filepath.Join(s.DataDir, "master.key")))))
	panicOnError(fill.InsertPendingApprovals(ctx, ledger, keys, first.Get("invocation_id").String(), formatArguments(0, 300), pendingApprovalCount-1))

	placeholders := strings.NewReplacer(
		"{request}", first.Get("action_request_id").String(), "{call}", first.Get("invocation_id").String(),
		"{app}", mustGet(db.QueryValue[string](ctx, ledger, `SELECT id::text FROM connections WHERE key = 'service-00'`)),
		"{agent}", caller.id, "{profile}", profile, "{policy}", policy, "{gateway}", gateway,
	)
	for _, path := range strings.Fields(`/ /?risk=destructive /?search=nothing /approvals?view=similar /approvals?view=table
		/audit/calls /audit/calls?risk=write&agentId={agent} /approvals?view=decided /approvals/{request} /invocations/{call} /overview /overview?window=30d
		/audit?window=30d /audit?window=30d&search=delete&outcome=blocked /apps /apps/new /apps/{app} /apps/{app}/access /apps/{app}/identities
		/apps/{app}/settings /gateways /gateways/{gateway} /agents /agents/{agent} /runtimes /profiles /profiles/{profile} /policies
		/policies/{policy} /trust /members /secrets /wallets /settings /account`) {
		b.addRows(s.admin.measurePage(path, placeholders.Replace(path)).withNote("target 100 ms; %d events", *auditEventCount))
	}
	b.addRows(measureRequestVisibility(s.admin.withHeader("Toolgate-Script", "1"), caller).withNote("target 1 s; from the agent's call until the long poll returns the card"))
}

func (c client) measurePage(name, address string) row {
	c.getPage(address) // compiles the configuration and the template
	return measureRepeated("console page "+name, 20, func() { c.getPage(address) })
}

func (c client) getPage(address string) string {
	response := mustGet(c.Send(context.Background(), http.MethodGet, address, nil))
	if response.Status != http.StatusOK {
		panic(fmt.Errorf("GET %s: %d", address, response.Status))
	}
	return string(response.Body)
}

// measureRequestVisibility measures the time from a call until a long poll, like that of the page's script, returns its action request.
func measureRequestVisibility(browser client, caller agent) row {
	latencies := make([]time.Duration, 20)
	for i := range latencies {
		stateHash := stateHashPattern.FindStringSubmatch(browser.getPage("/news?queue=1"))[1]
		var requestedAt time.Time
		var request, updates string
		panicOnError(runConcurrently(2, func(goroutineIndex int) {
			if goroutineIndex == 0 {
				updates = browser.getPage("/news?queue=1&mark=" + stateHash)
				return
			}
			time.Sleep(100 * time.Millisecond) // so that the poll is waiting
			requestedAt = time.Now()
			request = caller.invoke("echo.echo", formatArguments(sequence.Add(1), 300)).Get("action_request_id").String()
		}))
		latencies[i] = time.Since(requestedAt)
		if !strings.Contains(updates, request) {
			panic("the long poll did not return the new request")
		}
	}
	return newLatencyRow("new request visible in the console", latencies)
}
