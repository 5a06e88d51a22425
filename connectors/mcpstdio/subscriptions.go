package mcpstdio

import (
	"context"
	"encoding/json/jsontext"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
)

// subscribeToResource serves a call that has a Subscription, which ends with p.
// It prevents the idle timeout of p but not its eviction, so that subscriptions cannot exhaust --max-runtimes.
func (p *process) subscribeToResource(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	unregister := context.AfterFunc(p.ctx, call.Subscription.End)
	context.AfterFunc(call.Subscription.Context, func() { unregister() })
	return p.session.subscriptions.Subscribe(ctx, p.revision, call, func(ctx context.Context, r mcpwire.Request) (mcpwire.Message, error) {
		return p.session.sendRequest(ctx, r, nil)
	})
}
