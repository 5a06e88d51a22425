package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCallIsAuthorizedAgainAfterElicitation(t *testing.T) {
	t.Parallel()
	for transport, expectedDenial := range map[string]string{"modern": "no longer allowed (deny_policy_block)", "legacy": "upstream-state cancel"} {
		t.Run(transport, func(t *testing.T) {
			c, u := newCompany(t), newElicitingUpstream(t, transport)
			secretID := c.createSecret(u.key)
			c.createConnection("crm", `"transport": "remote_http", "config": {"url": %q},
				"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-Key"}]`, u.URL, secretID)
			g := c.createGateway(c.allowAllTools(), "").withStatelessRevision(elicitationCapabilities)
			const rotatedKey = "rotated-crm-key"
			responses := fmt.Sprintf(`{"action": "accept", "content": {"name": %q}}`, rotatedKey)
			callWithChange := func(applyChange func()) apiResponse {
				inputRequired := g.callTool("crm__greet", `{}`)
				applyChange()
				return g.retryWithInput("crm__greet", `{}`, inputRequired.requireString("result.requestState"),
					fmt.Sprintf(`{%q: %s}`, inputRequired.requireString("result.inputRequests|@keys|0"), responses))
			}
			listResponseKeys := func() (keys []string) {
				for _, r := range u.listRequests() {
					if strings.Contains(r.Body, `"accept"`) {
						keys = append(keys, r.Header.Get("X-Key"))
					}
				}
				return keys
			}

			callWithChange(func() { c.admin.post("/api/secrets/"+secretID+"/rotate", `{"value": %q}`, rotatedKey).requireOK() }).
				requireToolText("upstream-state acceptmap[name:[REDACTED]]")
			assert.Contains(t, callWithChange(func() { c.createPolicy("block", `"selectors": {"toolName": "greet"}`) }).String(), expectedDenial)
			assert.Equal(t, []string{rotatedKey}, listResponseKeys())
		})
	}
}
