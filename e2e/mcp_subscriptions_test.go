package e2e

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	resourceUpdated = "notifications/resources/updated"
	feedPrefix      = "toolgate://feed/"
)

// feedServer is an upstream that accepts a subscription to any URI.
type feedServer struct {
	*mcp.Server
	t                *testing.T
	unsubscribedURIs chan string
}

// connectFeed connects a feedServer as "feed". transport is "session", "stateless" or "sse".
func (c *company) connectFeed(transport string) feedServer {
	feed := feedServer{t: c.t, unsubscribedURIs: make(chan string, 300)}
	feed.Server = mcp.NewServer(&mcp.Implementation{Name: "feed", Version: "1"}, &mcp.ServerOptions{
		Capabilities:     &mcp.ServerCapabilities{Resources: &mcp.ResourceCapabilities{Subscribe: true}},
		SubscribeHandler: func(context.Context, *mcp.SubscribeRequest) error { return nil },
		UnsubscribeHandler: func(_ context.Context, request *mcp.UnsubscribeRequest) error {
			feed.unsubscribedURIs <- request.Params.URI
			return nil
		},
	})
	feed.AddResource(&mcp.Resource{Name: "a", URI: "news://a"}, nil)
	getServer := func(*http.Request) *mcp.Server { return feed.Server }
	var handler http.Handler = mcp.NewStreamableHTTPHandler(getServer, &mcp.StreamableHTTPOptions{Stateless: transport == "stateless"})
	if transport == "sse" {
		handler = mcp.NewSSEHandler(getServer, nil)
	}
	c.connectMCP("feed", newFakeUpstream(c.t, handler.ServeHTTP))
	return feed
}

func (f feedServer) sendUpdate(uri string) {
	assert.NoError(f.t, f.ResourceUpdated(context.Background(), &mcp.ResourceUpdatedNotificationParams{URI: uri}))
}

func (g mcpClient) subscribeToResource(uri string) apiResponse {
	g.t.Helper()
	return g.sendRPC("resources/subscribe", fmt.Sprintf(`"uri": %q`, uri))
}

// requireUpdate requires that the next notification, apart from list changes, is an update of uri.
func (s *eventStream) requireUpdate(uri string) apiResponse {
	s.t.Helper()
	for {
		if message := s.readMessage(); message.getField("method").Str != "notifications/resources/list_changed" {
			return message.requireField("method", resourceUpdated).requireField("params.uri", uri)
		}
	}
}

func TestResourceUpdateReachesOnlyAuthorizedSubscribers(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"session", "stateless", "sse"} {
		t.Run(transport, func(t *testing.T) {
			c := newCompany(t)
			feed := c.connectFeed(transport)
			g := c.createGateway(c.allowAllTools(), "")
			other := c.createGatewayToken(g, "")
			g.subscribeToResource(feedPrefix+"news://a").requireField("result", "{}") // before its stream is open
			stream, otherStream := g.openLegacyStream(""), other.openLegacyStream("")
			other.subscribeToResource(feedPrefix+"news://b").requireField("result", "{}")
			listenStream := g.openSubscription(`{"resourceSubscriptions":["news://a"]}`)

			feed.sendUpdate("news://a")
			stream.requireUpdate(feedPrefix + "news://a")
			listenStream.requireUpdate("news://a").requireField(`params._meta.io\.modelcontextprotocol/subscriptionId`, "s1")
			feed.sendUpdate("news://b")
			otherStream.requireUpdate(feedPrefix + "news://b")

			g.sendRPC("resources/unsubscribe", `"uri": "toolgate://feed/news://a"`).requireField("result", "{}")
			feed.sendUpdate("news://a")
			listenStream.requireUpdate("news://a")
			g.subscribeToResource(feedPrefix+"news://c").requireField("result", "{}")
			feed.sendUpdate("news://c")
			stream.requireUpdate(feedPrefix + "news://c")
			listenStream.disconnect()
			assert.Equal(t, "news://a", receiveWithTimeout(t, feed.unsubscribedURIs))
			if transport == "stateless" { // each subscription is a request of its own
				assert.Equal(t, "news://a", receiveWithTimeout(t, feed.unsubscribedURIs))
			}

			c.createPolicy("block", `"selectors": {"toolName": "feed.mcp:resources"}, "conditions": {"arguments": {"fieldMatches": {"uri": "^news://c$"}}}`)
			feed.sendUpdate("news://c")
			assert.Equal(t, "news://c", receiveWithTimeout(t, feed.unsubscribedURIs))
			g.subscribeToResource(feedPrefix + "news://c").requireRPCError("deny_policy_block")
			g.subscribeToResource(feedPrefix+"news://d").requireField("result", "{}")
			feed.sendUpdate("news://d")
			stream.requireUpdate(feedPrefix + "news://d")

			c.revokeGatewayToken(other)
			feed.sendUpdate("news://b")
			assert.Equal(t, "news://b", receiveWithTimeout(t, feed.unsubscribedURIs))
		})
	}
}

func TestResourceSubscriptionIsRejectedWithReason(t *testing.T) {
	c := newCompany(t)
	c.connectFeed("stateless")
	c.connectShop("legacy", false)
	c.connectShop("modern", true)
	c.createPolicy("require_approval", `"selectors": {"toolName": "feed.mcp:resources"}, "conditions": {"arguments": {"fieldMatches": {"uri": "^news://b$"}}}`)
	g := c.createGateway(c.allowAllTools(), "")

	g.subscribeToResource("unknown://a").requireRPCError("resource_not_found")
	g.subscribeToResource("news://b").requireRPCError("deny_subscription_requires_approval")
	g.subscribeToResource("legacy://home").requireField("error.code", "-32601")
	g.subscribeToResource("modern://home").requireRPCError("subscription_unsupported")
	g.withStatelessRevision("{}").subscribeToResource("news://a").requireField("error.code", "-32601")
	g.sendListenRequest(`{"resourceSubscriptions":["unknown://a","news://a","news://b","legacy://home","news://a"]}`).
		requireNotification("notifications/subscriptions/acknowledged").requireField("params.notifications", `{"resourceSubscriptions":["news://a"]}`)

	_, err := getSharedServer(t).openLedger(t).Exec(t.Context(), `
		INSERT INTO resource_subscriptions (id, token_id, subscriber_id, sealed_uri, expires_at, relayed_until)
		SELECT gen_random_uuid(), $1::uuid, 'another session', '', now() + interval '1 minute', now() FROM generate_series(1, 254)`, g.tokenID)
	require.NoError(t, err)
	g.subscribeToResource("news://c").requireField("result", "{}")
	g.subscribeToResource("news://d").requireRPCError("subscription_limit_reached")
	g.subscribeToResource("news://c").requireField("result", "{}")
	c.createGatewayToken(g, "").subscribeToResource("news://d").requireField("result", "{}")
}

func TestResourceUpdateOfServerEverythingReachesGoClient(t *testing.T) {
	t.Parallel()
	const uri = "toolgate://everything/demo://resource/dynamic/text/1"
	for transport, revision := range map[string]string{"stdio": "2025-11-25", "http": statelessRevision} {
		c := getSharedServer(t).createCompany(t)
		c.connectServerEverything(transport)
		updatedURIs := make(chan string, 10)
		session := c.createGateway(c.allowAllTools(), "").connectSDKClient(revision, &mcp.ClientOptions{
			ResourceUpdatedHandler: func(_ context.Context, request *mcp.ResourceUpdatedNotificationRequest) {
				updatedURIs <- request.Params.URI
			},
		})
		require.NoError(t, session.Subscribe(t.Context(), &mcp.SubscribeParams{URI: uri}))
		_, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: everythingPrefix + "toggle-subscriber-updates"})
		require.NoError(t, err)
		assert.Equal(t, uri, receiveWithTimeout(t, updatedURIs), transport)
	}
}

func TestResourceSubscriptionMovesBetweenReplicas(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	c, replica := cluster.startNode(t, "serve").createCompany(t), cluster.startNode(t, "serve")
	feed := c.connectFeed("session")
	g := c.createGateway(c.allowAllTools(), "")
	onReplica := g
	onReplica.URL = replica.URL
	stream := g.openLegacyStream("")
	onReplica.subscribeToResource("news://a").requireField("result", "{}")
	feed.sendUpdate("news://a")
	stream.requireUpdate("news://a")

	stream.disconnect()
	require.NoError(t, replica.Stop())
	stream = g.openLegacyStream("")
	ticker := time.NewTicker(50 * time.Millisecond) // an update is lost until the stream has subscribed again
	defer ticker.Stop()
	ctx, stopUpdates := context.WithCancel(t.Context())
	defer stopUpdates()
	go func() {
		for {
			select {
			case <-ticker.C:
				_ = feed.ResourceUpdated(ctx, &mcp.ResourceUpdatedNotificationParams{URI: "news://a"})
			case <-ctx.Done():
				return
			}
		}
	}()
	stream.requireUpdate("news://a")
}
