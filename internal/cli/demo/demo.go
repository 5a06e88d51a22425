// Package demo runs and prints a scripted sequence of agent calls to an example wiki, using only Toolgate's public API.
package demo

import (
	"context"
	"crypto/rand"
	"encoding/json/jsontext"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/management/fixture"
)

// Demo holds the state of one demo run.
type Demo struct {
	Admin   apiclient.Client
	Out     io.Writer
	Confirm func(prompt string) (bool, error)

	wiki      *fixture.Wiki
	wikiURL   string
	companyID string
	profileID string
	agent     apiclient.Client
	err       error // the first error; once it is set, nothing more is sent or printed
}

// Run starts the wiki and runs each step. The wiki server runs until ctx is done.
func (d *Demo) Run(ctx context.Context) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	key := rand.Text()
	d.wiki, d.wikiURL = fixture.NewWiki(key), "http://"+listener.Addr().String()
	server := &http.Server{Handler: d.wiki, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }()
	context.AfterFunc(ctx, func() { _ = server.Close() })

	d.printLine("A wiki is running at %s. It requires an API key, which Toolgate stores and never sends to the agent.", d.wikiURL)
	d.printLine("The policies: reads are allowed, writes require approval, and deletes are denied.")
	d.createConfiguration(ctx, key)

	d.printLine("\n1. The agent reads a page.")
	d.printResult(ctx, d.invokeTool(ctx, "read-42", "wiki.read", d.formatArguments("GET", "")))

	d.printLine("\n2. The agent tries to delete it.")
	d.printResult(ctx, d.invokeTool(ctx, "delete-42", "wiki.write", d.formatArguments("DELETE", "")))
	d.printWikiState()

	d.editPage(ctx)
	d.callThroughGateway(ctx)
	return d.err
}

func (d *Demo) editPage(ctx context.Context) {
	d.printLine("\n3. The agent edits it, and the call waits for your approval.")
	edit := d.formatArguments("PUT", `, "body": {"excerpt": "Test, tag, build, announce."}`)
	call := d.invokeTool(ctx, "edit-42", "wiki.write", edit)
	var isApproved bool
	if d.err == nil {
		isApproved, d.err = d.Confirm("   Approve this edit?")
	}
	action := map[bool]string{true: "approve", false: "decline"}[isApproved]
	d.postAsAdmin(ctx, "/api/tool-gateway/action-requests/"+call.ActionRequestID+"/"+action, `{"companyId": %q}`, d.companyID)
	d.printResult(ctx, call)
	d.printWikiState()

	d.printLine("\n4. The agent retries the edit with the same idempotency key. Toolgate returns the same call, and sends nothing to the wiki.")
	d.printResult(ctx, d.invokeTool(ctx, "edit-42", "wiki.write", edit))
	d.printWikiState()
}

func (d *Demo) formatArguments(method, extraFields string) string {
	return fmt.Sprintf(`{"method": %q, "url": %q%s}`, method, d.wikiURL+"/api/page/42", extraFields)
}

type invokeResponse struct {
	InvocationID    string `json:"invocation_id"`
	Decision        string `json:"decision"`
	ReasonCode      string `json:"reason_code"`
	ActionRequestID string `json:"action_request_id"`
}

func (d *Demo) invokeTool(ctx context.Context, idempotencyKey, scope, arguments string) (call invokeResponse) {
	d.printLine("   invoke       %s %s", scope, arguments)
	body := fmt.Sprintf(`{"version": "1", "requested_scope": %q, "arguments": %s}`, scope, arguments)
	d.sendRequest(ctx, d.agent.WithHeader("Idempotency-Key", idempotencyKey), http.MethodPost, "/hooks/v1/tools/invoke", body, &call)
	d.printLine("   202          %s: %s (%s)", call.InvocationID, call.Decision, call.ReasonCode)
	return call
}

func (d *Demo) printResult(ctx context.Context, call invokeResponse) {
	var result struct {
		Status string `json:"status"`
		Result struct {
			Body jsontext.Value `json:"body"`
		} `json:"result"`
		Error struct {
			Message string `json:"message"`
		} `json:"error"`
	}
	d.sendRequest(ctx, d.agent, http.MethodGet, "/hooks/v1/tools/invocations/"+call.InvocationID+"?wait=60", nil, &result)
	d.printLine("   tool.result  %s: %s%s", result.Status, []byte(result.Result.Body), result.Error.Message)
}

func (d *Demo) printWikiState() {
	if page, exists := d.wiki.GetPage("42"); exists {
		d.printLine("   the wiki     has page 42; edits received: %d", page.Edits)
	} else {
		d.printLine("   the wiki     no longer has page 42")
	}
}

func (d *Demo) printLine(format string, args ...any) {
	if d.err == nil {
		_, _ = fmt.Fprintf(d.Out, format+"\n", args...)
	}
}

func (d *Demo) sendRequest(ctx context.Context, client apiclient.Client, method, path string, body, out any) {
	if d.err == nil {
		d.err = client.Do(ctx, method, path, body, out)
	}
}

// callThroughGateway creates a gateway, reads the page with an MCP tools/call request, and prints the client configurations.
func (d *Demo) callThroughGateway(ctx context.Context) {
	d.printLine("\n5. Any MCP client gets the same tools under the same policies, through a gateway.")
	gateway := d.postAsAdmin(ctx, "/api/companies/"+d.companyID+"/tools/gateways", `{"name": "Toolgate demo", "profileId": %q}`, d.profileID)
	token := d.postAsAdmin(ctx, "/api/tool-gateway/gateways/"+gateway.ID+"/tokens",
		`{"companyId": %q, "name": "Demo", "clientLabel": "Your MCP client", "ownerNote": "Created by toolgate demo"}`, d.companyID)
	var response struct {
		Result struct {
			Page struct {
				Body jsontext.Value `json:"body"`
			} `json:"structuredContent"`
		} `json:"result"`
		Error jsontext.Value `json:"error"`
	}
	d.printLine("   tools/call   wiki__read %s", d.formatArguments("GET", ""))
	call := fmt.Sprintf(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "wiki__read", "arguments": %s}}`, d.formatArguments("GET", ""))
	d.sendRequest(ctx, d.Admin.WithKey(token.Token), http.MethodPost, gateway.EndpointPath, call, &response)
	if response.Error != nil {
		d.err = fmt.Errorf("the gateway rejected the call: %s", response.Error)
	}
	d.printLine("   result       %s", response.Result.Page.Body)

	for _, snippet := range token.Snippets {
		if snippet.Client == "claude_code" || snippet.Client == "cursor" {
			d.printLine("\n%s. %s\n\n  %s", snippet.Label, snippet.Notes[0], strings.ReplaceAll(snippet.Text, "\n", "\n  "))
		}
	}
	d.printLine("\nThen prompt the client to read %s/api/page/42, to change the excerpt with a PUT, and to delete the page.", d.wikiURL)
}

type createResponse struct {
	ID    string `json:"id"`
	Token string `json:"token"`

	EndpointPath string            `json:"endpointPath"`
	Snippets     []gateway.Snippet `json:"clientSnippets"`
}

// postAsAdmin sends a POST with the body that format and args produce.
func (d *Demo) postAsAdmin(ctx context.Context, path, format string, args ...any) (response createResponse) {
	d.sendRequest(ctx, d.Admin, http.MethodPost, path, fmt.Sprintf(format, args...), &response)
	return response
}

// createConfiguration stores wikiKey as a secret, and creates the connection, agent, profile and policies.
func (d *Demo) createConfiguration(ctx context.Context, wikiKey string) {
	var companies []createResponse
	if d.sendRequest(ctx, d.Admin, http.MethodGet, "/api/companies", nil, &companies); d.err != nil {
		return
	}
	d.companyID = companies[0].ID
	companyPath := "/api/companies/" + d.companyID

	secret := d.postAsAdmin(ctx, companyPath+"/secrets", `{"name": "Wiki API key", "value": %q}`, wikiKey)
	wiki := d.postAsAdmin(ctx, companyPath+"/tools/connections", `{
		"name": "wiki", "transport": "rest_api", "status": "active", "enabled": true, "config": {"allow": [%q]},
		"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-API-Key"}]}`, d.wikiURL+"/api/", secret.ID)
	d.postAsAdmin(ctx, "/api/tool-connections/"+wiki.ID+"/catalog/refresh", `{}`)

	agent := d.postAsAdmin(ctx, companyPath+"/agents", `{"name": "Docs agent"}`)
	d.agent = d.Admin.WithKey(d.postAsAdmin(ctx, "/api/agents/"+agent.ID+"/keys", `{}`).Token)
	profile := d.postAsAdmin(ctx, companyPath+"/tools/profiles", `{
		"profileKey": "wiki", "name": "Wiki", "entries": [{"selectorType": "connection", "connectionId": %q}]}`, wiki.ID)
	d.profileID = profile.ID
	d.postAsAdmin(ctx, companyPath+"/tools/profiles/"+profile.ID+"/bind", `{"targetType": "agent", "targetId": %q}`, agent.ID)

	d.postAsAdmin(ctx, companyPath+"/tools/policies", `{
		"name": "No deletes", "description": "Agents may not delete pages.", "policyType": "block", "priority": 10,
		"selectors": {"toolName": "wiki.write"}, "conditions": {"arguments": {"fieldEquals": {"method": "DELETE"}}}}`)
	d.postAsAdmin(ctx, companyPath+"/tools/policies", `{
		"name": "Writes require approval", "policyType": "require_approval", "priority": 20,
		"selectors": {"toolName": "wiki.write"}, "config": {"onlyIfAllowed": true}}`)
}
