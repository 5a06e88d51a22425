package e2e

import (
	"net/http"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// One SIGKILL interrupts calls in each state in which a call could be lost or duplicated.
func TestEveryCallCompletesOnceAfterSIGKILL(t *testing.T) {
	t.Parallel()
	s := startServerOnDisk(t)
	c := s.createCompany(t)
	c.allowAllTools()
	agent := c.createAgent()
	connectUpstream := func(name string, handler http.HandlerFunc, config string) *fakeUpstream {
		u := newFakeUpstream(t, handler)
		c.connectHTTP(name, u, config)
		return u
	}
	successHandler := respondWithJSON(http.StatusOK, `{}`)
	pendingUpstream, approvedUpstream := connectUpstream("waiting", nil, ""), connectUpstream("approved", nil, "")
	inFlightUpstream, inFlightApprovedUpstream := connectUpstream("plain", sequenceHandlers(blockUntilDisconnect, successHandler), ""),
		connectUpstream("asked", sequenceHandlers(blockUntilDisconnect, successHandler), "")
	idempotentUpstream := connectUpstream("keyed", sequenceHandlers(blockUntilDisconnect, successHandler), `, "idempotencyHeader": "Idempotency-Key"`)
	c.createPolicy("require_approval", `"selectors": {"toolNames": ["waiting.write", "approved.write", "asked.write"]}`)
	// approveAsync returns once the approval has committed, without waiting for the result.
	approveAsync := func(requestID string) {
		go func() {
			_, _ = c.admin.Send(t.Context(), http.MethodPost, "/api/tool-gateway/action-requests/"+requestID+"/approve?companyId="+c.id, nil)
		}()
		waitUntil(t, "the approval committed", func() bool {
			return c.getActionRequest(c.admin, requestID).requireString("request.status") != "pending"
		})
	}

	pendingID, pendingRequestID := agent.invoke("waiting.write", pendingUpstream.formatWrite(`{}`)).requirePendingApproval()
	approvedID, approvedRequestID := agent.invoke("approved.write", approvedUpstream.formatWrite(`{}`)).requirePendingApproval()
	inFlightApprovedID, inFlightRequestID := agent.invoke("asked.write", inFlightApprovedUpstream.formatWrite(`{}`)).requirePendingApproval()
	approveAsync(inFlightRequestID)
	inFlightID := agent.withIdempotencyKey("plain").invoke("plain.write", inFlightUpstream.formatWrite(`{}`)).requireAccepted("allow")
	idempotentID := agent.invoke("keyed.write", idempotentUpstream.formatWrite(`{}`)).requireAccepted("allow")
	for _, u := range []*fakeUpstream{inFlightUpstream, inFlightApprovedUpstream, idempotentUpstream} {
		u.waitForRequests(t, 1)
	}
	approveAsync(approvedRequestID)
	s.Kill()
	require.NoError(t, s.Start())

	assert.Empty(t, pendingUpstream.listRequests())
	c.postDecision(c.admin, "approve", pendingRequestID).requireOK()
	agent.waitForSingleResult(pendingID).requireField("status", "succeeded")
	assert.Len(t, pendingUpstream.listRequests(), 1)

	// The SIGKILL can precede or follow this call's claim. In both cases it is sent at most once.
	if result := agent.waitForSingleResult(approvedID); result.requireString("status") == "succeeded" {
		assert.Len(t, approvedUpstream.listRequests(), 1)
	} else {
		result.requireField("error.code", "outcome_unknown")
		assert.LessOrEqual(t, len(approvedUpstream.listRequests()), 1)
	}

	for _, id := range []string{inFlightID, inFlightApprovedID} {
		agent.waitForSingleResult(id).requireField("status", "failed").requireField("error.code", "outcome_unknown").requireField("error.retryable", "false")
	}
	assert.Equal(t, inFlightID, agent.withIdempotencyKey("plain").invoke("plain.write", inFlightUpstream.formatWrite(`{}`)).requireAccepted("allow"))
	assert.Len(t, inFlightUpstream.listRequests(), 1)
	assert.Len(t, inFlightApprovedUpstream.listRequests(), 1)

	agent.waitForSingleResult(idempotentID).requireField("status", "succeeded")
	requireOneProviderKey(t, idempotentUpstream, 2)
}

func TestShutdownDrainsInFlightCall(t *testing.T) {
	t.Parallel()
	s := startServer(t, "--drain", "50s")
	c := s.createCompany(t)
	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
	agent, wiki := c.setUpWiki(blockingHandler)
	id := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	wiki.waitForRequests(t, 1)

	s.Signal(syscall.SIGTERM)
	waitUntil(t, "the server stopped accepting requests", func() bool {
		_, err := agent.Send(t.Context(), http.MethodGet, "/api/health", nil)
		return err != nil
	})
	release()
	require.NoError(t, s.Wait())

	require.NoError(t, s.Start())
	agent.waitForSingleResult(id).requireField("status", "succeeded")
	assert.Len(t, wiki.listRequests(), 1)
}
