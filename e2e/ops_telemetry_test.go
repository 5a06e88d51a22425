package e2e

import (
	"context"
	"encoding/hex"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	collect "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/workflowservice/v1"
	temporal "go.temporal.io/sdk/client"
	"google.golang.org/grpc"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/temporalconn"
)

// traceCollector is an OTLP collector that stores the exported spans.
type traceCollector struct {
	collect.UnimplementedTraceServiceServer
	url string

	mu           sync.Mutex
	spans        []*otlp.Span
	exportedText strings.Builder
}

func newTraceCollector(t *testing.T) *traceCollector {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	c, server := &traceCollector{url: "http://" + listener.Addr().String()}, grpc.NewServer()
	collect.RegisterTraceServiceServer(server, c)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return c
}

func (c *traceCollector) Export(_ context.Context, in *collect.ExportTraceServiceRequest) (*collect.ExportTraceServiceResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exportedText.WriteString(in.String())
	for _, resource := range in.ResourceSpans {
		for _, scope := range resource.ScopeSpans {
			c.spans = append(c.spans, scope.Spans...)
		}
	}
	return &collect.ExportTraceServiceResponse{}, nil
}

// listSpanAncestors returns the names of the span that traceparent identifies and of its ancestors, innermost first.
func (c *traceCollector) listSpanAncestors(traceparent string) (names []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	parts := strings.Split(traceparent, "-")
	for id := parts[2]; ; {
		i := slices.IndexFunc(c.spans, func(s *otlp.Span) bool {
			return hex.EncodeToString(s.TraceId) == parts[1] && hex.EncodeToString(s.SpanId) == id
		})
		if i < 0 {
			return names
		}
		names, id = append(names, c.spans[i].Name), hex.EncodeToString(c.spans[i].ParentSpanId)
	}
}

func TestMetricsAndTraces(t *testing.T) {
	t.Parallel()
	traces := newTraceCollector(t)
	s := startServer(t, "--metrics-listen", "127.0.0.1:0", "--otlp-endpoint", traces.url)
	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(respondWithJSON(http.StatusOK, `{"title": "canary-result"}`))
	const callerTraceID = "4bf92f3577b34da6a3ce929d0e0e4736"
	agent.client = agent.withHeader("traceparent", "00-"+callerTraceID+"-00f067aa0ba902b7-01").withHeader("tracestate", "vendor=canary-state")
	formatArguments := func(callIndex int) string {
		return fmt.Sprintf(`{"method": "POST", "url": "%s/api/canary-path?q=canary-query", "body": {"canary-name": %d}}`, wiki.URL, callIndex)
	}

	allowedID := agent.invoke("wiki.write", formatArguments(1)).requireAccepted("allow")
	agent.waitForResult(allowedID).requireField("status", "succeeded")
	assert.Len(t, filterEvents(waitForCompletedHistory(t, s.dialTemporal(t), allowedID), enums.EVENT_TYPE_WORKFLOW_TASK_COMPLETED), 1)
	c.createApprovalPolicy("wiki.write")
	_, requestID := agent.invoke("wiki.write", formatArguments(2)).requirePendingApproval()
	c.approveAndWait(c.admin, requestID).requireOK().requireField("status", "executed")
	agent.invoke("wiki.write", formatArguments(3)).requirePendingApproval()
	agent.get("/sign-in/canary-link")
	agent.get("/canary-route").requireStatus(http.StatusNotFound)

	c.admin.get("/metrics").requireStatus(http.StatusNotFound)
	scraper := client{apiclient.Client{URL: regexp.MustCompile(`url=(\S+)/metrics`).FindStringSubmatch(s.ReadLog())[1]}, t}
	scraper.get("/api/health").requireOK()
	scraper.get("/api/companies").requireStatus(http.StatusNotFound)
	expectedLines := []string{
		"toolgate_ledger_up 1", "toolgate_calls_awaiting_approval 1", `toolgate_upstream_request_seconds_count{result="2xx"} 2`,
		`toolgate_call_seconds_count{door="hook",status="succeeded"} 2`,
		`toolgate_http_request_seconds_count{route="POST /hooks/v1/tools/invoke",status="202"} 3`,
	}
	var metrics string
	waitUntil(t, "the calls were counted", func() bool {
		metrics = scraper.get("/metrics").requireOK().String()
		return !slices.ContainsFunc(expectedLines, func(line string) bool { return !strings.Contains(metrics, line+"\n") })
	})

	require.NoError(t, s.Stop()) // shutdown flushes the remaining spans
	for i, spanName := range []string{"Decide", "Review"} {
		header := wiki.listRequests()[i].Header
		require.Contains(t, header.Get("traceparent"), callerTraceID)
		assert.Empty(t, header.Get("tracestate"))
		assert.Equal(t, []string{"POST", spanName, "POST /hooks/v1/tools/invoke"}, traces.listSpanAncestors(header.Get("traceparent")))
	}
	assert.Contains(t, traces.exportedText.String(), allowedID)
	for _, text := range []string{metrics, traces.exportedText.String()} {
		assert.NotContains(t, text, "canary") // also the prefix of the upstream's key
		assert.NotContains(t, text, agent.Key)
	}
}

func TestDisabledTracingSendsNoTraceparent(t *testing.T) {
	agent, wiki := newCompany(t).setUpWiki(nil)
	agent.client = agent.withHeader("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01")
	agent.waitForResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))
	assert.Empty(t, wiki.listRequests()[0].Header.Get("traceparent"))
}

// searchRuns returns the workflow ID of each run that matches the visibility query. In a new namespace, the query fails briefly.
func searchRuns(t *testing.T, c temporal.Client, query string) (workflowIDs []string, err error) {
	matches, err := c.ListWorkflow(t.Context(), &workflowservice.ListWorkflowExecutionsRequest{Namespace: temporalconn.DefaultNamespace, Query: query})
	for _, run := range matches.GetExecutions() {
		workflowIDs = append(workflowIDs, run.Execution.WorkflowId)
	}
	return workflowIDs, err
}

func TestSearchAttributesFilterByAgentAndTool(t *testing.T) {
	c := newCompany(t)
	temporalClient := c.server.dialTemporal(t)
	agent, wiki := c.setUpWiki(nil)
	otherAgent := c.createAgent()
	waitUntil(t, "the search attributes were queryable", func() bool {
		otherAgent.waitForResult(otherAgent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))
		time.Sleep(250 * time.Millisecond)
		matches, _ := searchRuns(t, temporalClient, fmt.Sprintf("ToolgateAgent = %q", otherAgent.id))
		return len(matches) > 0
	})

	c.createApprovalPolicy("wiki.write")
	readID := agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	writeID, _ := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	require.NoError(t, temporalClient.TerminateWorkflow(t.Context(), writeID, "", "test"))
	c.server.execSQL(t, `UPDATE invocations SET due_at = now() - interval '1 minute' WHERE id = $1`, writeID)
	triggerSchedule(t, c.server, "reconcile") // starts a second workflow run
	for tool, expected := range map[string][]string{"wiki.read": {readID}, "wiki.write": {writeID, writeID}} {
		waitUntil(t, tool+" was found", func() bool {
			matches, err := searchRuns(t, temporalClient, fmt.Sprintf("ToolgateAgent = %q AND ToolgateTool = %q", agent.id, tool))
			require.NoError(t, err)
			return len(matches) >= len(expected) && slices.Equal(expected[:1], slices.Compact(matches))
		})
	}
	assert.Empty(t, filterEvents(waitForCompletedHistory(t, temporalClient, readID), enums.EVENT_TYPE_UPSERT_WORKFLOW_SEARCH_ATTRIBUTES))
}
