package main

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/tidwall/gjson"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/ids"
)

// approvalSeconds is the expiry of an approval request. It is short, so that approval decisions race with expiry.
const approvalSeconds = 3

// fixtures holds the IDs and tokens that the callers and approvers use.
type fixtures struct {
	companyID, agentID, channelID       string
	firstAgentKey                       *apiKey
	sessionToken, gatewayToken, mcpPath string
	payerKey, messageID                 string
}

type apiKey struct {
	id    ids.UUID
	token string
}

func newAPIKey(created gjson.Result) *apiKey {
	return &apiKey{ids.UUID(created.Get("id").Str), created.Get("token").Str}
}

// createFixtures configures the first company through the public API.
func createFixtures(ctx context.Context, admin apiclient.Client, externalURL string, coins int) (f fixtures, err error) {
	executable, err := os.Executable()
	send := func(client apiclient.Client, method, path, body string, args ...any) gjson.Result {
		var reply jsontext.Value
		if err == nil {
			err = client.Do(ctx, method, path, fmt.Sprintf(body, args...), &reply)
		}
		return gjson.ParseBytes(reply)
	}
	post := func(path, body string, args ...any) gjson.Result {
		return send(admin, http.MethodPost, path, body, args...)
	}

	f.companyID = send(admin, http.MethodGet, "/api/companies", "").Get("0.id").String()
	company := "/api/companies/" + f.companyID
	tools := company + "/tools"

	const connection = `{"name": %q, "transport": "rest_api", "status": "active", "enabled": true, "config": {"allow": ["%s/"], "timeoutMs": 3000 %s}, %s}`
	secretID := post(company+"/secrets", `{"name": "key", "value": "%s0123456789abcdef"}`, secretPrefix).Get("id").Str
	withKey := fmt.Sprintf(`"credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]`, secretID)
	post(tools+"/connections", connection, "plain", externalURL, "", withKey)
	post(tools+"/connections", connection, "keyed", externalURL, `, "idempotencyHeader": "Idempotency-Key"`, withKey)

	oauthConfig := fmt.Sprintf(`, "oauth": {"clientId": "chaos", "authorizationUrl": "%s/authorize", "tokenUrl": "%[1]s/token"}`, externalURL)
	oauthID := post(tools+"/connections", connection, "oauth", externalURL, oauthConfig, `"authKind": "oauth", "credentialPolicy": "shared"`).Get("id").Str
	if authorizationURL := post("/api/tools/oauth/"+oauthID+"/start", `{}`).Get("authorizationUrl").Str; err == nil {
		var consent apiclient.Response
		consent, err = apiclient.Client{URL: authorizationURL}.Send(ctx, http.MethodGet, "", nil)
		send(admin, http.MethodGet, strings.TrimPrefix(consent.Header.Get("Location"), admin.URL), "")
	}

	post(tools+"/stdio-templates", `{"templateId": "stdio", "name": "Chaos", "command": %q, "args": [%q], "envKeys": ["TOKEN"]}`, executable, stdioServerArgument)
	stdioID := post(tools+"/connections", `{"name": "stdio", "transport": "local_stdio", "status": "active", "enabled": true,
		"config": {"templateId": "stdio", "timeoutMs": 3000}, "credentialSecretRefs": [{"secretId": %q, "configPath": "env.TOKEN"}]}`, secretID).Get("id").Str
	post("/api/tool-connections/"+stdioID+"/catalog/refresh", `{}`)

	profileID := post(tools+"/profiles", `{"profileKey": "all", "name": "Everything", "defaultAction": "allow"}`).Get("id").String()
	post(tools+"/profiles/"+profileID+"/bind", `{"targetType": "company", "targetId": %q}`, f.companyID)
	const policy = `{"policyType": %q, "name": %[2]q, "conditions": {"arguments": {"fieldMatches": {"url": "/%[2]s/"}}} %s}`
	post(tools+"/policies", policy, "block", ruleBlock, "")
	post(tools+"/policies", policy, "require_approval", ruleApproval, fmt.Sprintf(`, "config": {"expiresInSeconds": %d}`, approvalSeconds))
	post(tools+"/policies", policy, "require_approval", ruleQuorum,
		fmt.Sprintf(`, "config": {"expiresInSeconds": %d, "requiredApprovals": 2, "remindEverySeconds": 2}`, approvalSeconds))
	post(tools+"/policies", `{"policyType": "block", "name": "Shadow", "priority": 0, "shadow": true}`)
	post(tools+"/policies", `{"policyType": "budget", "name": "Budget", "config": {"amount": "1", "limit": 1e9, "windowSeconds": 2000000000, "keyBy": ["tool"]}}`)
	f.channelID = post(company+"/notification-channels", `{"name": "Chaos", "kind": "webhook", "url": "%s/channel", "topics": ["approval"]}`, externalURL).
		Get("id").Str

	f.agentID = post(company+"/agents", `{"name": "Chaos"}`).Get("id").String()
	agent := "/api/agents/" + f.agentID
	f.firstAgentKey = newAPIKey(post(agent+"/keys", `{}`))
	send(admin, http.MethodPut, agent+"/webhook", `{"url": "%s/webhook"}`, externalURL)
	run := admin.WithKey(post(agent+"/runs", `{}`).Get("token").String())
	f.sessionToken = send(run, http.MethodPost, "/api/tool-gateway/sessions", `{"ttlMs": 3600000}`).Get("token").String()

	payerID := post(company+"/members", `{"name": "Payer", "email": "payer@example.com", "membershipRole": "operator"}`).Get("userId").String()
	f.payerKey = post("/api/board-api-keys", `{"name": "chaos", "userId": %q}`, payerID).Get("token").String()
	post(company+"/treasury/credits", `{"userId": %q, "amount": %d}`, payerID, coins)
	conversationID := post(company+"/conversations", `{"kind": "direct", "agentId": %q, "userIds": [%q]}`, f.agentID, payerID).Get("id").String()
	f.messageID = send(admin.WithKey(f.payerKey), http.MethodPost, "/api/conversations/"+conversationID+"/messages", `{"text": "Go ahead."}`).Get("deliveryId").
		String()

	gateway := post(tools+"/gateways", `{"name": "Chaos", "profileId": %q, "approvalWaitSeconds": 1, "authConfig": {"bearer": {"personalTokens": true}}}`, profileID)
	f.mcpPath = gateway.Get("endpointPath").String()
	f.gatewayToken = send(admin.WithKey(f.payerKey), http.MethodPost, "/api/tool-gateway/gateways/"+gateway.Get("id").String()+"/my-tokens",
		`{"name": "chaos"}`).Get("token").String()
	return f, err
}
