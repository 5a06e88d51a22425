package mcphttp

import (
	"context"
	"encoding/json/jsontext"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
)

// subscribeToResource serves a call that has a Subscription. A legacy session and its standalone stream stay open until that ends.
func (x *exchange) subscribeToResource(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	if !x.session.isModern() && !x.session.hasServerState() {
		return nil, mcpwire.NewSubscriptionUnsupportedFailure("it issues no session ID")
	}
	session, pooled := x.session, x.pooled
	send := func(ctx context.Context, r mcpwire.Request) (mcpwire.Message, error) {
		sender := x.newExchange(session, x.credential) // x must not be modified after this call has returned
		sender.policyHeaders = x.policyHeaders
		response, err := sender.sendRequest(ctx, r)
		if r.Method == call.Method {
			x.sessionStatus = sender.sessionStatus
		}
		return response, err
	}
	if session.isModern() {
		session.inputs = &sessionInputs{} // callers can share the session, and the updates arrive on this request's own stream
		return session.inputs.subscriptions.Subscribe(ctx, session.revision, call, send)
	}
	result, err := session.inputs.subscriptions.Subscribe(ctx, session.revision, call, send)
	if err != nil {
		return nil, err
	}
	x.sessions.retain(pooled)
	context.AfterFunc(call.Subscription.Context, func() { x.sessions.release(pooled) })
	if session.stream == nil {
		session.inputs.ensureStream(ctx, x)
	}
	return result, nil
}
