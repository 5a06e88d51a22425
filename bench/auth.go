package main

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/management/fixture"
)

// benchmarkOAuth compares a call with a valid OAuth token to the same call with no credential.
func benchmarkOAuth(b *bench) {
	s := b.startServer()
	httpServer := httptest.NewUnstartedServer(nil)
	issuer := "http://" + httpServer.Listener.Addr().String()
	httpServer.Config.Handler = fixture.NewProvider(issuer, s.URL)
	httpServer.Start()
	b.addCleanup(httpServer.Close)

	id := s.admin.createResource(s.toolsPath+"/connections", `{"name": "authorized", "transport": "remote_http", "status": "active", "enabled": true,
		"authKind": "oauth", "credentialPolicy": "shared", "config": {"url": %q, "oauth": {"issuer": %q}}}`, b.echoURL+"/mcp", issuer)
	page := apiclient.Client{URL: s.admin.post("/api/tools/oauth/"+id+"/start", `{}`).Get("authorizationUrl").String()}
	consentResponse := mustGet(page.Send(context.Background(), http.MethodPost, "", nil))
	s.admin.get(strings.TrimPrefix(consentResponse.Header.Get("Location"), s.URL))

	s.compareWithRemote("call with a valid OAuth token", "authorized.echo")
}

// benchmarkSignIn compares MCP calls with a gateway token, with an issuer's access token, and with two matching shadow policies.
func benchmarkSignIn(b *bench) {
	s := b.startServer()
	s.connectEcho("echo", "")
	profileID := s.allowAllTools()
	plain, shadowed := s.createGateway(profileID), s.createGateway(profileID)
	gateways := s.admin.get(s.toolsPath + "/gateways").Get("gateways")
	const shadow = `{"name": %[1]q, "policyType": %[1]q, "shadow": true, "selectors": {"gatewayId": %q}, "config": %s}`
	blockID := s.admin.createResource(s.toolsPath+"/policies", shadow, "block", gateways.Get("1.id").String(), `{}`)
	s.admin.createResource(s.toolsPath+"/policies", shadow, "rate_limit", gateways.Get("1.id").String(), `{"limit": 100, "windowSeconds": 1}`)

	issuer := b.startIssuer()
	s.admin.post(s.companyPath+"/members", `{"name": "Caller", "email": "caller@example.com"}`)
	s.admin.send(http.MethodPatch, "/api/tool-gateway/gateways/"+gateways.Get("0.id").String(),
		`{"companyId": %q, "authConfig": {"oauth": {"enabled": true, "issuer": %q}}}`, s.companyID, issuer.url)
	signedIn := newMCPClient(plain.URL, issuer.signToken(plain.URL, `"sub": "1", "email": "caller@example.com", "email_verified": true`))

	targets := []loadTarget{
		s.newEchoTarget("MCP call with a gateway token", plain, "echo__echo"),
		s.newEchoTarget("with an issuer's token", signedIn, "echo__echo"),
		s.newEchoTarget("counted by two shadow policies", shadowed, "echo__echo"),
	}
	warmUp(targets[2], 32, *warmUpDuration)
	b.addComparison("the plain call's rate", compareTargets(32, targets...))
	b.addRows(measureRepeated("shadow report", 50, func() { requireField(s.admin.get(s.toolsPath+"/policies/"+blockID+"/shadow"), "examples.#", "10") }))
}
