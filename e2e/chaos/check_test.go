package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/ids"
)

// testRecords holds the client, ledger and external records of one operation. By default it is an approved hook call that was sent once.
type testRecords struct {
	op                    operation
	call                  ledgerEntry
	retries               []ledgerEntry
	requests              []string
	pushes                []webhookPush
	bodies, notifications []string
	faults                faultRecord
}

func newValidRecords() *testRecords {
	call := ledgerEntry{Operation: "op-1", Accepted: true, Approved: true, ClaimCount: 1, ApprovalRequestCount: 1, ApprovalCount: 1, VoterCount: 1, TerminalEventCount: 1, Deliveries: []string{"dlv_1"}}
	call.ID, call.ProviderKey, call.ActionRequestID = "inv_1", "inv_1", "request"
	call.EntryPoint, call.Status, call.SendCount = invocation.EntryPointHook, invocation.Succeeded, 1
	return &testRecords{
		op:   operation{name: "op-1", rule: ruleApproval, connection: "plain", amount: 5, responses: []callResponse{{invocationID: "inv_1"}, {isTerminal: true, invocationID: "inv_1"}}},
		call: call, requests: []string{""}, pushes: []webhookPush{{"dlv_1", "succeeded", false}, {"dlv_1", "succeeded", true}},
		bodies: []string{""}, notifications: []string{"approval.requested", "approval.resolved"},
	}
}

func (s *testRecords) listViolations() []string {
	external := externalRecord{
		requests: map[string][]string{"op-1": s.requests}, bodies: map[string][]string{"op-1": s.bodies},
		results: map[string][]webhookPush{"inv_1": s.pushes}, notifications: map[string][]string{"inv_1": s.notifications},
	}
	return compareRecords(append(s.retries, s.call), []operation{s.op}, external, s.faults).violations
}

func (s *testRecords) setCharge(coins int) {
	s.bodies = nil
	s.op.rule, s.requests, s.call.CreditedAmount, s.call.ClaimCount, s.call.SendCount = ruleCharge, nil, coins, 0, 0
}

func (s *testRecords) setResends(keys ...string) {
	s.op.connection, s.requests, s.call.ClaimCount, s.call.SendCount = "keyed", keys, len(keys), len(keys)
}

func (s *testRecords) setTerminalStatus(status invocation.Status, noEffect bool) {
	s.call.Status, s.call.NoEffect = status, noEffect
	s.pushes = []webhookPush{{"dlv_1", s.call.GetToolResult().Status, true}}
}

// addRollback simulates a rollback during the operation. admittedAt is the admission time of the retained call, in Unix seconds.
func (s *testRecords) addRollback(admittedAt int64, requestCount int) {
	s.op.active, s.faults.rollbacks = interval{time.Unix(1, 0), time.Unix(9, 0)}, []interval{{time.Unix(4, 0), time.Unix(6, 0)}}
	s.call.CreatedAt, s.requests = time.Unix(admittedAt, 0), make([]string, requestCount)
}

// revokeToken revokes the call's token at second 5.
func (s *testRecords) revokeToken(claimedAt int64) {
	s.call.TokenID, s.call.LastClaimAt = "token", new(time.Unix(claimedAt, 0))
	s.faults.revokedAt = map[ids.UUID]time.Time{"token": time.Unix(5, 0)}
}

// addFailedAttempt adds another invocation under the same key, which sent nothing.
func (s *testRecords) addFailedAttempt(noEffect bool) {
	other := ledgerEntry{Operation: "op-1", Accepted: true, TerminalEventCount: 1}
	other.ID, other.Status, other.NoEffect = "inv_0", invocation.Failed, noEffect
	s.retries = append(s.retries, other)
}

func TestCheckerAcceptsValidRecords(t *testing.T) {
	for name, change := range map[string]func(*testRecords){
		"a claim before a revocation":            func(s *testRecords) { s.revokeToken(4) },
		"a retry of a lost admission":            func(s *testRecords) { s.addRollback(7, 2) },
		"one send":                               func(*testRecords) {},
		"an edit":                                func(s *testRecords) { s.call.Edit, s.bodies = "edit-1", []string{"edit-1"} },
		"a charge":                               func(s *testRecords) { s.setCharge(5) },
		"a resend with one key":                  func(s *testRecords) { s.setResends("a", "a") },
		"a retry after a failure with no effect": func(s *testRecords) { s.addFailedAttempt(true) },
		"a failure with an unknown outcome":      func(s *testRecords) { s.setTerminalStatus(invocation.Failed, false) },
	} {
		s := newValidRecords()
		change(s)
		assert.Empty(t, s.listViolations(), name)
	}
}

func TestCheckerReportsEachViolation(t *testing.T) {
	for name, c := range map[string]struct {
		change   func(*testRecords)
		expected string
	}{
		"claimed after a revocation":       {func(s *testRecords) { s.revokeToken(6) }, "after its token was revoked"},
		"resent after a rollback":          {func(s *testRecords) { s.addRollback(2, 2) }, "duplicate effect after a rollback"},
		"one rollback and three sends":     {func(s *testRecords) { s.addRollback(7, 3) }, "duplicate effect after a rollback"},
		"not completed":                    {func(s *testRecords) { s.setTerminalStatus(invocation.Executing, false) }, "did not complete"},
		"completed twice":                  {func(s *testRecords) { s.call.TerminalEventCount = 2 }, "2 terminal audit events"},
		"completion not audited":           {func(s *testRecords) { s.call.TerminalEventCount = 0 }, "0 terminal audit events"},
		"send not audited":                 {func(s *testRecords) { s.call.SendCount = 2 }, "the audit has 1"},
		"approval request not audited":     {func(s *testRecords) { s.call.ApprovalRequestCount = 0 }, "0 approval requests"},
		"approved twice":                   {func(s *testRecords) { s.call.ApprovalCount = 2 }, "2 approvals"},
		"no delivery":                      {func(s *testRecords) { s.call.Deliveries = nil }, "not delivered once"},
		"two deliveries":                   {func(s *testRecords) { s.call.Deliveries = []string{"dlv_1", "dlv_2"} }, "not delivered once"},
		"push not acknowledged":            {func(s *testRecords) { s.pushes = s.pushes[:1] }, "not delivered once"},
		"pushed under another ID":          {func(s *testRecords) { s.pushes[0].deliveryID = "dlv_2" }, "was pushed as"},
		"pushed as a failure":              {func(s *testRecords) { s.pushes[0].status = "failed" }, "was pushed as"},
		"sent twice":                       {func(s *testRecords) { s.requests = []string{"", ""} }, "duplicate effect"},
		"resent with two keys":             {func(s *testRecords) { s.setResends("a", "b") }, "duplicate effect"},
		"resent with no key":               {func(s *testRecords) { s.setResends("", "") }, "duplicate effect"},
		"resent with no claim":             {func(s *testRecords) { s.setResends("a"); s.requests = []string{"a", "a"} }, "2 times under 1 claims"},
		"not approved":                     {func(s *testRecords) { s.call.Approved = false }, "no allow or approval"},
		"quorum not met":                   {func(s *testRecords) { s.op.rule = ruleQuorum }, "approved by 1 users"},
		"edit not sent":                    {func(s *testRecords) { s.call.Edit = "edit-1" }, "not the one approved"},
		"resolution not notified":          {func(s *testRecords) { s.notifications = s.notifications[:1] }, "the channel received"},
		"blocked":                          {func(s *testRecords) { s.op.rule = ruleBlock }, "no allow or approval"},
		"effect not recorded":              {func(s *testRecords) { s.setTerminalStatus(invocation.Failed, true) }, "records no effect"},
		"success without an effect":        {func(s *testRecords) { s.requests = nil }, "succeeded with no effect"},
		"two results for a key":            {func(s *testRecords) { s.addFailedAttempt(false) }, "2 terminal results"},
		"wrong amount":                     {func(s *testRecords) { s.setCharge(4) }, "transferred 4 coins of 5"},
		"charged nothing":                  {func(s *testRecords) { s.setCharge(0) }, "succeeded with no effect"},
		"charged without approval":         {func(s *testRecords) { s.setCharge(5); s.call.Approved = false }, "no allow or approval"},
		"charged and failed":               {func(s *testRecords) { s.setCharge(5); s.setTerminalStatus(invocation.Failed, false) }, "transferred 5 coins"},
		"charge not recorded":              {func(s *testRecords) { s.setCharge(5); s.setTerminalStatus(invocation.Failed, true) }, "records no effect"},
		"charged twice":                    {func(s *testRecords) { s.setCharge(5); s.addFailedAttempt(true); s.retries[0].CreditedAmount = 5 }, "duplicate effect"},
		"no terminal response":             {func(s *testRecords) { s.op.responses = s.op.responses[:1] }, "received no terminal response"},
		"response differs from the ledger": {func(s *testRecords) { s.op.responses[1].code = "cancelled" }, "the ledger does not have"},
		"accepted and lost":                {func(s *testRecords) { s.op.responses[0].invocationID = "inv_0" }, "the ledger does not have"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newValidRecords()
			c.change(s)
			result := s.listViolations()
			require.NotEmpty(t, result)
			assert.Contains(t, result[0], c.expected)
		})
	}
}
