-- +goose Up

ALTER TABLE connection_grants
    ADD COLUMN access_expires_at     timestamptz, -- set if the provider issued an expiring token and no refresh token
    ADD COLUMN refresh_failure_count integer NOT NULL DEFAULT 0, -- consecutive token requests that the provider rejected
    ADD COLUMN refresh_error         text,
    ADD COLUMN challenged_at         timestamptz; -- the last HTTP 401 for a call without an OAuth token

-- After a rotation, requests are also signed with the previous secret until it expires.
ALTER TABLE agent_webhooks
    ADD COLUMN sealed_previous_secret     bytea,
    ADD COLUMN previous_secret_expires_at timestamptz;
ALTER TABLE notification_channels
    ADD COLUMN sealed_previous_secret     bytea,
    ADD COLUMN previous_secret_expires_at timestamptz;
