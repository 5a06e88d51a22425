-- +goose Up

-- Existing templates get the default sandbox.
ALTER TABLE stdio_templates
    ADD COLUMN cwd     text  NOT NULL DEFAULT '',
    ADD COLUMN sandbox jsonb NOT NULL DEFAULT '{}'; -- "off", or an object with additional grants
