-- +goose Up

-- An MCP server's instructions, prompts and resources are catalog entries too. A connection that already has a baseline
-- gets them from its next refresh, so they start out pending review.
ALTER TABLE catalog_entries ADD COLUMN kind text NOT NULL DEFAULT 'tool' CHECK (kind IN ('tool', 'prompt', 'instructions', 'resources'));

-- A server can list other tool definitions to a client that declares the MCP Apps extension, which would quarantine reviewed tools.
-- So a connection that already has a baseline declares the extension only once its resources have been reviewed.
ALTER TABLE connections ADD COLUMN baseline_predates_apps boolean NOT NULL DEFAULT false;
UPDATE connections SET baseline_predates_apps = true WHERE last_catalog_refresh_at IS NOT NULL;
