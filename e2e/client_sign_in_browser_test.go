package e2e

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/e2e/instance"
)

var authorizationURLPattern = regexp.MustCompile(`(http://\S+/oauth/authorize\?\S+)\n`)

// startScript starts cmd, and returns its combined output. The process is killed when the test ends.
func startScript(t *testing.T, cmd *exec.Cmd) *syncBuffer {
	t.Helper()
	output := &syncBuffer{}
	cmd.Stdout, cmd.Stderr = output, output
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Wait() // the test's context has killed it
		if t.Failed() {
			t.Log(output)
		}
	})
	return output
}

// waitForSubmatch waits until output matches pattern, and returns the first submatch. It fails if Node.js reports an uncaught exception.
func waitForSubmatch(t *testing.T, output *syncBuffer, pattern *regexp.Regexp) string {
	t.Helper()
	waitUntil(t, "the output matches "+pattern.String(), func() bool {
		require.NotContains(t, output.String(), "\nNode.js v")
		return pattern.MatchString(output.String())
	})
	return pattern.FindStringSubmatch(output.String())[1]
}

// allowClient checks that the open consent page names clientName and the gateway's tools, and allows the client.
func (b *browser) allowClient(clientName string) {
	b.t.Helper()
	page := b.waitForText(".consent", "Allow "+clientName)
	assert.Contains(b.t, page, "notes.send_note")
	assert.NotContains(b.t, page, "delete_note")
	b.requireAccessible()
	b.clickButton("Allow")
}

// This test uses a dedicated server, because it needs an OpenID provider and a certificate authority.
func TestRealClientsSignInThroughBrowser(t *testing.T) {
	t.Parallel()
	var documentFetchCount atomic.Int64
	documents := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		documentFetchCount.Add(1)
		w.Header().Set("Cache-Control", "max-age=3600")
		_, _ = fmt.Fprintf(w, `{"client_id": "https://%s/client.json", "client_name": "Go client", "redirect_uris": ["http://127.0.0.1/callback"]}`, r.Host)
	}))
	t.Cleanup(documents.Close)
	caFile := writeTempFile(t, "ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: documents.Certificate().Raw})))
	s := newServer(createDatabaseDir(t), "--upstream-ca", caFile, "--oidc-client-id", "toolgate")
	ssoCallbackURL := "http://" + s.Args[slices.Index(s.Args, "--listen")+1] + "/sso/callback"
	providerOutput := startScript(t, newNodeCommand(t, "oidc_provider.js", ssoCallbackURL))
	s.Args = append(s.Args, "--oidc-issuer", waitForSubmatch(t, providerOutput, regexp.MustCompile(`Issuer: (\S+)\n`)))
	s.Env = []string{"TOOLGATE_OIDC_CLIENT_SECRET=client-secret"}
	c := s.start(t).createCompany(t)
	g, _ := c.setUpNotesGateway(0)
	groupID := c.admin.createResource(c.path+"/groups", `{"name": "Engineering", "claimValue": "engineering"}`)
	c.patchGateway(g, `"name": "Engineering tools", "authConfig": {"signIn": {"allowedGroupIds": [%q]}}`, groupID).requireOK()
	endpointURL, b := g.URL+g.path, newBrowser(t, s.URL)
	callEcho := func(t *testing.T, transport mcp.Transport, revision string) {
		session, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(), transport, &mcp.ClientSessionOptions{ProtocolVersion: revision})
		if !assert.NoError(t, err) {
			return
		}
		defer func() { _ = session.Close() }()
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "notes__echo", Arguments: map[string]string{"text": "hello"}})
		if assert.NoError(t, err) {
			assert.Equal(t, newTextResult(`{"text":"hello"}`).Content, result.Content)
		}
	}

	b.runStep("a new user signs the Go client in with a metadata document", func(t *testing.T, b *browser) {
		callback := newFakeUpstream(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "Signed in") })
		handler, err := auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
			ClientIDMetadataDocumentConfig: &auth.ClientIDMetadataDocumentConfig{URL: documents.URL + "/client.json"},
			RedirectURL:                    callback.URL + "/callback",
			AuthorizationCodeFetcher: func(_ context.Context, request *auth.AuthorizationArgs) (*auth.AuthorizationResult, error) {
				b.navigate(request.URL)
				assert.Zero(t, documentFetchCount.Load(), "an anonymous request must not cause a fetch")
				b.clickButton("Continue with single sign-on")
				b.fillField("Account", "engineer")
				b.clickButton("Log in")
				assert.Contains(t, b.waitForText(".consent dl", "Published by "+documents.Listener.Addr().String()), callback.Listener.Addr().String())
				b.allowClient("Go client to use Engineering tools")
				callback.waitForRequests(t, 1)
				cookieOnly := c.admin.withKey("").withHeader("Cookie", callback.listRequests()[0].Header.Get("Cookie"))
				assert.GreaterOrEqual(t, cookieOnly.post("/api/board-api-keys", `{}`).Status, http.StatusUnauthorized, "the callback must not get a usable session")
				response, err := url.Parse(callback.listRequests()[0].Target)
				return &auth.AuthorizationResult{Code: response.Query().Get("code"), State: response.Query().Get("state"), Iss: response.Query().Get("iss")}, err
			},
		})
		require.NoError(t, err)
		callEcho(t, &mcp.StreamableClientTransport{Endpoint: endpointURL, OAuthHandler: handler}, statelessRevision)
		assert.EqualValues(t, 1, documentFetchCount.Load())
	})

	b.runActions(chromedp.EmulateViewport(375, 740))
	for _, sdkVersion := range []string{"v1", "v2"} {
		b.runStep("the TypeScript client "+sdkVersion+" signs in and refreshes", func(t *testing.T, b *browser) {
			output := startScript(t, newNodeCommand(t, "typescript_sign_in_client.js", sdkVersion, strings.Replace(endpointURL, "127.0.0.1", "localhost", 1)))
			b.navigate(waitForSubmatch(t, output, authorizationURLPattern))
			b.allowClient("TypeScript " + sdkVersion)
			waitForSubmatch(t, output, regexp.MustCompile(`(All calls succeeded)`))
		})
	}

	b.runStep("mcp-remote signs in", func(t *testing.T, b *browser) {
		callbackPort, err := instance.FindFreePort()
		require.NoError(t, err)
		bridge := newNodeCommand(t, "node_modules/mcp-remote/dist/proxy.js", endpointURL, callbackPort, "--allow-http", "--transport", "http-only", "--auth-timeout", "120")
		output := &syncBuffer{}
		// With an empty PATH, the bridge cannot open the developer's browser.
		bridge.Env, bridge.Stderr = append(bridge.Env, "MCP_REMOTE_CONFIG_DIR="+t.TempDir(), "PATH="+t.TempDir()), output
		finished := make(chan struct{})
		go func() { defer close(finished); callEcho(t, &mcp.CommandTransport{Command: bridge}, "2025-11-25") }()
		t.Cleanup(func() {
			if <-finished; t.Failed() {
				t.Log(output)
			}
		})
		b.navigate(waitForSubmatch(t, output, authorizationURLPattern))
		waitForSubmatch(t, output, regexp.MustCompile(`(OAuth callback server running)`))
		b.allowClient("MCP CLI Proxy")
		<-finished
	})

	b.runStep("the user revokes a client in the console", func(t *testing.T, b *browser) {
		c.admin.get(c.toolsPath+"/signed-in-clients").requireField("clients.#.name", `["Go client","TypeScript v1","TypeScript v2","MCP CLI Proxy"]`).
			requireField("clients.0.userName", "engineer")
		for _, path := range []string{"/", "/my-gateways", "/my-accounts", "/my-calls"} {
			b.navigate(path)
			b.requireAccessible()
		}
		b.waitForText("td", "notes.echo")
		b.navigate("/clients")
		b.requireAccessible()
		b.clickElement("tr:first-child button", "Revoke")
		b.clickElement("#confirm button", "Revoke")
		b.waitForNotice("Client signed out")
		c.admin.get(c.toolsPath+"/signed-in-clients").requireField("clients.0.name", "TypeScript v1")
	})
}
