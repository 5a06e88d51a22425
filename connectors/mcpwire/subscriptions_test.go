package mcpwire

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/mcpproto"
)

// Over stdio, all subscriptions/listen requests share one stream.
func TestSubscriptionSetRoutesNotificationsByRequestID(t *testing.T) {
	var set SubscriptionSet
	sendNotification := func(method string, requestID int64, member string) {
		params := fmt.Sprintf(`{%s, "_meta": {"io.modelcontextprotocol/subscriptionId": %d}}`, member, requestID)
		set.HandleNotification(Message{Method: method, Params: jsontext.Value(params)})
	}
	var requestIDs [2]int64
	var updateCounts [2]int
	var contexts [2]context.Context
	for i := range requestIDs {
		ctx, cancel := context.WithCancel(t.Context())
		contexts[i] = ctx
		call := connectors.Call{Subscription: &connectors.Subscription{URI: "news://a", Context: ctx, End: cancel, OnUpdate: func() { updateCounts[i]++ }}}
		_, err := set.Subscribe(t.Context(), mcpproto.ModernRevision, call, func(ctx context.Context, r Request) (Message, error) {
			requestIDs[i] = r.ID
			sendNotification(mcpproto.AcknowledgedMethod, r.ID+1000, `"notifications": {}`)
			sendNotification(mcpproto.AcknowledgedMethod, r.ID, `"notifications": {"resourceSubscriptions": ["news://a"]}`)
			<-ctx.Done()
			return Message{}, ctx.Err()
		})
		require.NoError(t, err)
	}

	sendNotification(mcpproto.ResourceUpdatedMethod, requestIDs[1], `"uri": "news://a"`)
	sendNotification(mcpproto.ResourceUpdatedMethod, requestIDs[0], `"uri": "news://b"`)
	assert.Equal(t, [2]int{0, 1}, updateCounts)

	set.EndAll()
	for _, ctx := range contexts {
		assert.ErrorIs(t, ctx.Err(), context.Canceled)
	}
}
