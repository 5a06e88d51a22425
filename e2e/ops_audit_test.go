package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

func verifyAuditChain(c *company, head string) apiResponse {
	c.t.Helper()
	return c.admin.get(c.path + "/audit/verify?head=" + head).requireOK()
}

func TestAuditVerificationDetectsTampering(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	env := []string{"TOOLGATE_DATA=" + c.server.DataDir, "TOOLGATE_COMPANY=" + c.id}
	head := strings.TrimSpace(requireCommandSuccess(t, env, "audit", "head"))
	id := agent.invoke("wiki.write", wiki.formatWrite(`{"title": "é \u202e \n"}`)).requireAccepted("allow")
	agent.waitForResult(id)
	assert.Contains(t, requireCommandSuccess(t, env, "audit", "verify", "--head", head), "intact")
	requireCommandError(t, "position:hash", env, "audit", "verify", "--head", "latest")

	export := requireCommandSuccess(t, env, "audit", "export")
	previousHash := strings.Repeat("0", 64)
	var checkpoints []string
	var allowedLine gjson.Result
	for text := range strings.Lines(export) {
		line := gjson.Parse(text)
		previousHash = fmt.Sprintf("%x", sha256.Sum256([]byte(previousHash+line.Get("event").Raw)))
		require.Equal(t, previousHash, line.Get("hash").Str)
		checkpoints = append(checkpoints, line.Get("position").Raw+":"+previousHash)
		if line.Get("event.action").Str == "tool_gateway.call_allowed" {
			allowedLine = line
		}
	}
	assert.Contains(t, checkpoints, head)
	assert.NotContains(t, export, wiki.key)
	partialExport := requireCommandSuccess(t, env, "audit", "export", "--after", fmt.Sprint(allowedLine.Get("position").Int()-1))
	assert.Equal(t, allowedLine.Get("hash").Str, gjson.Get(partialExport, "hash").Str)
	operator := c.createUser("operator")
	for _, route := range []string{"head", "verify", "export"} {
		operator.get(c.path + "/audit/" + route).requireStatus(http.StatusForbidden)
	}

	eventID, ledger := allowedLine.Get("event.id").Str, c.server.openLedger(t)
	for _, tampering := range [][2]string{{`UPDATE audit_events SET tool_name = 'wiki.read'`, "was changed"}, {`DELETE FROM audit_events`, "is missing"}} {
		_, err := ledger.Exec(t.Context(), tampering[0]+` WHERE company_id = $1 AND id = $2`, c.id, eventID)
		require.NoError(t, err)
		output, err := runCommand(t, env, "audit", "verify")
		require.Error(t, err)
		assert.Regexp(t, eventID+".*"+tampering[1], output)
	}
}
