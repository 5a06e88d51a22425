package e2e

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
)

func newSingleToolServer(capabilities *mcp.ServerCapabilities) (*mcp.Server, func(*http.Request) *mcp.Server) {
	server := mcp.NewServer(&mcp.Implementation{Name: "upstream", Version: "1"}, &mcp.ServerOptions{Capabilities: capabilities})
	addTool(server, "get_echo", "Repeats its arguments", echoArguments)
	return server, func(*http.Request) *mcp.Server { return server }
}

func TestConnectDetectsSSETransportAndRedirect(t *testing.T) {
	c := newCompany(t)
	_, getServer := newSingleToolServer(newStaticCapabilities())
	mux := http.NewServeMux()
	mux.Handle("/events", mcp.NewSSEHandler(getServer, nil))
	mux.Handle("/rpc", http.RedirectHandler("/rpc/", http.StatusTemporaryRedirect))
	mux.Handle("/rpc/", mcp.NewStreamableHTTPHandler(getServer, nil))
	u := newFakeUpstream(t, mux.ServeHTTP)
	cli := c.newCLI()
	cli.run(0, "connect", u.URL+"/events", "--name", "detected")
	cli.run(0, "connect", u.URL+"/rpc", "--name", "redirected")
	cli.run(0, "connect", writeTempFile(t, "mcp.json", fmt.Sprintf(`{"mcpServers": {"imported": {"type": "sse", "url": "%s/events?imported"}}}`, u.URL))).
		requireNoOutput("old HTTP+SSE")

	c.allowAllTools()
	agent := c.createAgent()
	for _, name := range []string{"detected", "redirected", "imported"} {
		assert.Equal(t, "{}", agent.invokeForText(name+".get_echo"), name)
	}
	assert.Len(t, u.listToolCalls(), 3)
}

func TestUpstreamListChangedRefreshesCatalog(t *testing.T) {
	c := newCompany(t)
	g := c.createGateway(c.allowAllTools(), "")
	hasAddedTool := func(connectionID string) bool {
		return c.admin.get("/api/tool-connections/" + connectionID + "/catalog").getField(`catalog.#(name=="get_more")`).Exists()
	}
	for _, transport := range []string{"legacy", "modern", "sse"} {
		server, getServer := newSingleToolServer(nil)
		var handler http.Handler = mcp.NewStreamableHTTPHandler(getServer, &mcp.StreamableHTTPOptions{Stateless: transport == "modern"})
		if transport == "sse" {
			handler = mcp.NewSSEHandler(getServer, nil)
		}
		var streamCount atomic.Int64
		u := newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodGet || r.Header.Get("Mcp-Method") == "subscriptions/listen" {
				streamCount.Add(1)
				defer streamCount.Add(-1)
			}
			handler.ServeHTTP(w, r)
		})
		id := c.connectMCP(transport, u)
		waitUntil(t, "a notification added a tool of "+transport, func() bool { // a notification is lost until the listener has subscribed
			addTool(server, "get_more", "Is added later", echoArguments)
			return hasAddedTool(id)
		})
		waitUntil(t, "only the listener had a stream", func() bool { return streamCount.Load() == 1 })
		c.admin.patch("/api/tool-connections/"+id, `{"enabled": false}`).requireOK()
		g.listTools()
		waitUntil(t, "the listener was stopped", func() bool { return streamCount.Load() == 0 })
	}

	// This server declares no listChanged, and notifies on the stream of a call.
	server, getServer := newSingleToolServer(newStaticCapabilities())
	handler := mcp.NewStreamableHTTPHandler(getServer, &mcp.StreamableHTTPOptions{Stateless: true})
	id := c.connectMCP("inline", newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Mcp-Method") == "tools/call" {
			addTool(server, "get_more", "Is added by a call", echoArguments)
			w.Header().Set("Content-Type", "text/event-stream")
			_, _ = fmt.Fprint(w, `data: {"jsonrpc":"2.0","method":"notifications/tools/list_changed"}`+"\n\n")
		}
		handler.ServeHTTP(w, r)
	}))
	g.callTool("inline__get_echo", `{}`).requireToolText("{}")
	waitUntil(t, "the notification added a tool", func() bool { return hasAddedTool(id) })
}
