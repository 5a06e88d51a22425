-- +goose Up

-- If set, the latest version of this secret is the channel's URL.
ALTER TABLE notification_channels ADD url_secret_id uuid CONSTRAINT url_secret_exists REFERENCES secrets;
