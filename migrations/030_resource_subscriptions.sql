-- +goose Up

-- One row for each resource that an MCP session or a subscriptions/listen request has subscribed to.
CREATE TABLE resource_subscriptions (
    id            text PRIMARY KEY, -- a keyed hash of subscriber_id and the URI
    token_id      uuid NOT NULL REFERENCES tokens ON DELETE CASCADE,
    subscriber_id text NOT NULL,
    sealed_uri    bytea NOT NULL, -- in the client's form
    expires_at    timestamptz NOT NULL, -- renewed by the client's stream
    invocation_id text, -- the resources/subscribe invocation whose process relays the updates
    relayed_until timestamptz NOT NULL -- the lease of that process
);
CREATE INDEX ON resource_subscriptions (token_id, subscriber_id);
