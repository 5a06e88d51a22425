-- +goose Up

ALTER TABLE notification_channels
    DROP CONSTRAINT notification_channels_kind_check,
    ADD CONSTRAINT notification_channels_kind_check CHECK (kind IN ('webhook', 'slack', 'slack_app')),
    ADD slack_channel       text NOT NULL DEFAULT '',
    ADD bot_token_secret_id uuid CONSTRAINT bot_token_secret_exists REFERENCES secrets,
    ADD app_token_secret_id uuid CONSTRAINT app_token_secret_exists REFERENCES secrets,
    ADD slack_team_id       text NOT NULL DEFAULT '', -- the bot token's workspace, stored before the first message
    ADD bot_token_error     text NOT NULL DEFAULT '',
    ADD socket_error        text NOT NULL DEFAULT '';

-- The messages that a Slack app posts for an action request. A click is accepted only on one of these.
CREATE TABLE slack_messages (
    request_id      uuid NOT NULL REFERENCES action_requests ON DELETE CASCADE,
    channel_id      uuid NOT NULL REFERENCES notification_channels ON DELETE CASCADE,
    user_id         uuid, -- the recipient of a direct message; null for the message in slack_channel
    conversation_id text NOT NULL DEFAULT '', -- this and message_ts are empty until the message is posted
    message_ts      text NOT NULL DEFAULT '',
    notification_id uuid, -- the last notification that was applied to the message
    UNIQUE NULLS NOT DISTINCT (request_id, channel_id, user_id)
);
CREATE INDEX slack_messages_by_timestamp ON slack_messages (message_ts);
CREATE INDEX slack_messages_by_channel ON slack_messages (channel_id);

-- The processes that can open Socket Mode connections. Only those with the lowest IDs do.
CREATE TABLE slack_listeners (
    id         uuid PRIMARY KEY,
    expires_at timestamptz NOT NULL
);
