package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/tidwall/gjson"
)

func TestUnknownOutcomeIsNeverShownAsFailure(t *testing.T) {
	c := newCompany(t)
	wiki, receiver, caller := newFakeUpstream(t, blockUntilDisconnect), newFakeUpstream(t, nil), c.createAgent()
	c.connectHTTP("wiki", wiki, `, "timeoutMs": 1000`)
	c.allowAllTools()
	c.createApprovalPolicy("wiki.write")
	c.createChannel("webhook", receiver.URL)
	id, requestID := caller.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	c.approveAndWait(c.admin, requestID).requireOK()
	caller.waitForResult(id).requireField("error.code", "outcome_unknown")

	receiver.waitForRequests(t, 2)
	assert.Equal(t, `["A call was approved, and its outcome is unknown",true]`, gjson.Get(receiver.listRequests()[1].Body, "[title,request.outcomeUnknown]").Raw)
	c.queryAudit(c.admin, "outcome=failed").requireOK().requireField("events.#", "0")
	c.queryAudit(c.admin, "outcome=outcome_unknown").requireOK().requireField("events.#.entityId", `["`+id+`"]`)

	assertPagesShow := func(label string) {
		t.Helper()
		for path, expected := range map[string]string{
			"/approvals/" + requestID: "<strong>Approved. " + label,
			"/invocations/" + id:      ">" + label + "</span></h1>",
			"/audit":                  `title="outcome_unknown">` + label,
			"/overview":               label + " <b>1</b>",
		} {
			page := c.getPage(path)
			assert.Contains(t, page, expected, path)
			assert.NotRegexp(t, `it failed|Call failed|>Failed</span>|Failed <b>[^0]|upstream responded`, page, path)
		}
	}
	assertPagesShow("Outcome unknown")
	c.newCLI().run(0, "approvals", "show", requestID).requireOutput("outcome_unknown")
	c.admin.submitForm("/invocations/"+id+"/resolve", "outcome", "happened").requireSubmitted()
	assertPagesShow("Happened")
}

func TestOverviewAndAuditReportEqualBlockedCounts(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	c.createPolicy("block", `"selectors": {"toolName": "wiki.read"}`)
	caller.invoke("wiki.read", wiki.formatRead()).requireField("decision", "deny")
	_, declinedRequestID := caller.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	c.postDecision(c.admin, "decline", declinedRequestID).requireOK()
	cancelledID, _ := caller.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	caller.post("/hooks/v1/tools/invocations/"+cancelledID+"/cancel", "").requireStatus(http.StatusOK)

	c.queryAudit(c.admin, "outcome=blocked").requireOK().requireField("events.#", "3")
	assert.Contains(t, c.getPage("/overview"), "Blocked <b>3</b> (1 declined, 1 expired or cancelled)")
}
