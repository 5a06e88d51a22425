-- +goose Up

-- A call of the entry point "client" is one of a coding agent's own tools. NOT VALID skips a scan of rows that satisfied a stricter constraint.
ALTER DOMAIN entry_point DROP CONSTRAINT entry_point_check;
ALTER DOMAIN entry_point ADD CONSTRAINT entry_point_check CHECK (VALUE IN ('hook', 'mcp', 'session', 'test', 'client')) NOT VALID;

-- The post-tool hook finds its call by dedup_key, which is never active for this entry point.
CREATE INDEX client_calls_by_key ON invocations (dedup_key) WHERE entry_point = 'client';
CREATE INDEX open_client_calls ON invocations (agent_id) WHERE entry_point = 'client' AND ended_at IS NULL;
