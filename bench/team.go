package main

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/coreos/go-oidc/v3/oidc/oidctest"
	"golang.org/x/oauth2"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/jsonapi"
)

var teamMemberCount = flag.Int("members", 2000, "number of members in the team scenario, which has one group for each 10 members")

const (
	teamOIDCClientID = "toolgate"
	teamRedirectURI  = "http://127.0.0.1:1/callback"
)

// benchmarkTeam signs each member in to the console and to a gateway, and then measures their calls and the console's pages.
// Each member is in three groups, and each group has a profile binding.
func benchmarkTeam(b *bench) {
	memberCount, groupCount, issuer := *teamMemberCount, max(*teamMemberCount/10, 1), b.startIssuer()
	s := b.startServer("--oidc-issuer", issuer.url, "--oidc-client-id", teamOIDCClientID)
	s.connectEcho("echo", "")
	profileID, groupIDs := s.allowAllTools(), make([]string, groupCount)
	for i := range groupIDs {
		groupIDs[i] = s.admin.createResource(s.companyPath+"/groups", `{"name": "group-%d", "claimValue": "group-%[1]d"}`, i)
		s.admin.post(s.toolsPath+"/profiles/"+profileID+"/bind", `{"targetType": "group", "targetId": %q}`, groupIDs[i])
	}
	gateway := s.admin.post(s.toolsPath+"/gateways", `{"name": "Team", "profileId": %q, "authConfig": {"signIn": {"allowedGroupIds": %s}}}`, profileID, jsonapi.MustMarshal(groupIDs))
	anonymous, endpoint := s.admin.withKey(""), s.URL+gateway.Get("endpointPath").String()
	clientID := anonymous.post("/oauth/register", `{"client_name": "Editor", "redirect_uris": [%q]}`, teamRedirectURI).Get("client_id").String()

	var browser client
	var clients []mcpClient
	signIn := func(index int) {
		browser = issuer.signIn(anonymous, fmt.Sprintf(`"sub": "%d", "email": "member-%[1]d@example.com", "email_verified": true, "groups": ["group-%d", "group-%d", "group-%d"]`,
			index, index%groupCount, (index+1)%groupCount, (index+2)%groupCount))
	}
	var joinLatencies, consentLatencies []time.Duration
	for i := range memberCount {
		joinLatencies = append(joinLatencies, measureDuration(func() { signIn(i) }))
		consentLatencies = append(consentLatencies, measureDuration(func() { clients = append(clients, browser.authorizeClient(clientID, endpoint)) }))
	}
	b.addRows(newLatencyRow("first single sign-on, which joins", joinLatencies[memberCount*9/10:]).withNote("the last tenth of %d members in %d groups", memberCount, groupCount))
	b.addRows(newLatencyRow("consent page, consent and token", consentLatencies[memberCount*9/10:]))
	b.addRows(measureRepeated("later single sign-on", 100, func() { signIn(int(sequence.Add(1)) % memberCount) }))

	targets := []loadTarget{
		s.newEchoTarget("MCP call with a gateway token", s.createGateway(profileID), "echo__echo"),
		s.newTarget("with each member's signed-in client in turn", func(n int64) { clients[n%int64(memberCount)].callEcho("echo__echo", n, 100) }),
	}
	warmUp(targets[1], 32, *warmUpDuration)
	b.addComparison("the plain call's rate", compareTargets(32, targets...))
	b.addRows(measureRepeated("sign-on of a new member, and one call", 20, func() {
		signIn(memberCount + int(sequence.Add(1))) // invalidates the compiled configuration
		clients[0].callEcho("echo__echo", sequence.Add(1), 100)
	}))

	placeholders := strings.NewReplacer("{group}", groupIDs[0], "{gateway}", gateway.Get("id").String(), "{profile}", profileID)
	for _, path := range strings.Fields(`/ /members /groups /groups/{group} /clients /gateways/{gateway} /profiles/{profile} /policies/new /audit /audit/calls /configuration`) {
		b.addRows(s.admin.measurePage(path, placeholders.Replace(path)))
	}
	for _, path := range []string{"/my-gateways", "/my-calls"} {
		b.addRows(browser.measurePage(path+" as a caller", path))
	}
}

// oidcIssuer is an OpenID Connect provider whose authorization code is the ID token itself.
type oidcIssuer struct {
	url string
	key *rsa.PrivateKey
}

// startIssuer serves an oidcIssuer until the scenario ends.
func (b *bench) startIssuer() oidcIssuer {
	key, mux := mustGet(rsa.GenerateKey(rand.Reader, 2048)), http.NewServeMux()
	discovery := &oidctest.Server{PublicKeys: []oidctest.PublicKey{{PublicKey: key.Public(), KeyID: "k", Algorithm: oidc.RS256}}}
	mux.Handle("/", discovery)
	mux.HandleFunc("/token", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = fmt.Fprintf(w, `{"access_token": "a", "token_type": "Bearer", "id_token": %q}`, r.FormValue("code"))
	})
	httpServer := httptest.NewServer(mux)
	b.addCleanup(httpServer.Close)
	discovery.SetIssuer(httpServer.URL)
	return oidcIssuer{httpServer.URL, key}
}

// signToken returns a token for audience that is valid for a day. claims holds further JSON members.
func (i oidcIssuer) signToken(audience, claims string) string {
	return oidctest.SignIDToken(i.key, "k", oidc.RS256, fmt.Sprintf(`{"iss": %q, "aud": %q, "exp": %d, %s}`, i.url, audience, time.Now().Add(24*time.Hour).Unix(), claims))
}

// signIn completes a single sign-on with claims, and returns a client with the session's cookie.
func (i oidcIssuer) signIn(anonymous client, claims string) client {
	started := anonymous.sendForm(http.MethodGet, "/sso", nil, http.StatusSeeOther)
	request := parseRedirectQuery(started)
	callback := url.Values{"state": request["state"], "code": {i.signToken(teamOIDCClientID, fmt.Sprintf(`"nonce": %q, %s`, request.Get("nonce"), claims))}}
	return anonymous.withCookiesFrom(anonymous.withCookiesFrom(started).sendForm(http.MethodGet, "/sso/callback?"+callback.Encode(), nil, http.StatusSeeOther))
}

// authorizeClient consents to the OAuth client clientID as the user of c, and returns a client of endpoint with the access token.
func (c client) authorizeClient(clientID, endpoint string) mcpClient {
	verifier := oauth2.GenerateVerifier()
	request := url.Values{
		"client_id": {clientID}, "redirect_uri": {teamRedirectURI}, "resource": {endpoint}, "response_type": {"code"},
		"code_challenge": {oauth2.S256ChallengeFromVerifier(verifier)}, "code_challenge_method": {"S256"},
	}
	consentPath := "/oauth/authorize?" + request.Encode()
	c.getPage(consentPath)
	consent := c.withHeader("Toolgate-Script", "1").sendForm(http.MethodPost, consentPath, url.Values{"decision": {"allow"}}, http.StatusNoContent)
	config := oauth2.Config{ClientID: clientID, RedirectURL: teamRedirectURI, Endpoint: oauth2.Endpoint{TokenURL: c.URL + "/oauth/token", AuthStyle: oauth2.AuthStyleInParams}}
	token := mustGet(config.Exchange(context.Background(), parseRedirectQuery(consent).Get("code"), oauth2.VerifierOption(verifier)))
	return newMCPClient(endpoint, token.AccessToken)
}

// sendForm sends form, and panics unless the response has expectedStatus.
func (c client) sendForm(method, path string, form url.Values, expectedStatus int) apiclient.Response {
	response := mustGet(c.withHeader("Content-Type", "application/x-www-form-urlencoded").Send(context.Background(), method, path, form.Encode()))
	if response.Status != expectedStatus {
		panic(fmt.Errorf("%s %.50s: %d %.2000s", method, path, response.Status, response.Body))
	}
	return response
}

func (c client) withCookiesFrom(response apiclient.Response) client {
	var cookies []string
	for _, line := range response.Header.Values("Set-Cookie") {
		cookies = append(cookies, strings.Split(line, ";")[0])
	}
	return c.withHeader("Cookie", strings.Join(cookies, "; "))
}

func parseRedirectQuery(response apiclient.Response) url.Values {
	return mustGet(url.Parse(response.Header.Get("Location"))).Query()
}
