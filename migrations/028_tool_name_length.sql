-- +goose Up

-- 49 leaves room for the prefix that Claude Code adds, within the 64 characters of model APIs.
ALTER TABLE gateways ADD COLUMN max_tool_name_length integer NOT NULL DEFAULT 49;
