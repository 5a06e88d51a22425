-- +goose Up

-- How much of a limited resource each caller holds, so that a limit is checked without counting rows.
-- The company's total is the row whose caller_id is its company_id.
-- add_usage counts a new run, conversation or message. Triggers make every other change.
CREATE TABLE usage_counters (
    company_id uuid NOT NULL,
    resource   text NOT NULL,
    caller_id  uuid NOT NULL,
    item_count bigint NOT NULL,
    byte_count bigint NOT NULL,
    PRIMARY KEY (company_id, resource, caller_id)
) WITH (fillfactor = 50);

-- add_usage locks the company's row before the caller's, so changes within one company cannot deadlock.
-- +goose StatementBegin
CREATE FUNCTION add_usage(company uuid, kind text, caller uuid, items bigint, bytes bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO usage_counters AS u
    VALUES (company, kind, company, greatest(items, 0), greatest(bytes, 0)), (company, kind, caller, greatest(items, 0), greatest(bytes, 0))
    ON CONFLICT (company_id, resource, caller_id)
    DO UPDATE SET item_count = greatest(u.item_count + items, 0), byte_count = greatest(u.byte_count + bytes, 0);
END
$$;
-- +goose StatementEnd

-- raise_limit_exceeded aborts the transaction. Its argument says which limit was exceeded.
-- +goose StatementBegin
CREATE FUNCTION raise_limit_exceeded(violation text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'usage limit exceeded' USING ERRCODE = 'TG429', DETAIL = violation;
END
$$;
-- +goose StatementEnd

-- Waiting calls. The caller is the one that callerOf returns in internal/invocation.
-- +goose StatementBegin
CREATE FUNCTION count_waiting_call() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was_waiting integer := (OLD.status IN ('awaiting_approval', 'deferred'))::integer;
    is_waiting  integer := (NEW.status IN ('awaiting_approval', 'deferred'))::integer;
    bytes       bigint := is_waiting * coalesce(octet_length(NEW.sealed_arguments), 0) - was_waiting * coalesce(octet_length(OLD.sealed_arguments), 0);
BEGIN
    IF is_waiting <> was_waiting OR bytes <> 0 THEN
        PERFORM add_usage(NEW.company_id, 'waiting_calls',
            CASE WHEN NEW.door IN ('mcp', 'test') THEN NEW.token_id ELSE coalesce(NEW.agent_id, NEW.token_id) END, is_waiting - was_waiting, bytes);
    END IF;
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER count_waiting_call AFTER UPDATE OF status, sealed_arguments ON invocations FOR EACH ROW
    WHEN (OLD.status = ANY ('{awaiting_approval,deferred}') OR NEW.status = ANY ('{awaiting_approval,deferred}'))
    EXECUTE FUNCTION count_waiting_call();

-- Open runs, by agent.
-- +goose StatementBegin
CREATE FUNCTION release_run() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM add_usage(OLD.company_id, 'open_runs', OLD.agent_id, -1, 0);
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER release_run AFTER UPDATE OF status ON runs FOR EACH ROW
    WHEN (OLD.status = 'running' AND NEW.status <> 'running') EXECUTE FUNCTION release_run();
CREATE INDEX open_runs ON runs (created_at) WHERE status = 'running';

-- Conversations, by the person who opened them. An existing one counts against its first person, and is active as of this migration.
ALTER TABLE conversations ADD created_by_user_id uuid, ADD last_active_at timestamptz NOT NULL DEFAULT now();
CREATE INDEX conversations_by_activity ON conversations (last_active_at);
CREATE INDEX deliveries_by_conversation ON deliveries (conversation_id) WHERE conversation_id IS NOT NULL;
-- +goose StatementBegin
CREATE FUNCTION release_conversation() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM add_usage(OLD.company_id, 'conversations', coalesce(OLD.created_by_user_id, OLD.user_ids[1]), -1, 0);
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER release_conversation AFTER DELETE ON conversations FOR EACH ROW EXECUTE FUNCTION release_conversation();

-- Unacknowledged messages, by their author.
-- +goose StatementBegin
CREATE FUNCTION release_message() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM add_usage(OLD.company_id, 'messages', OLD.user_id, -1, -octet_length(OLD.sealed_text));
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER release_acked_message AFTER UPDATE OF acked_at ON deliveries FOR EACH ROW
    WHEN (OLD.type = 'message' AND OLD.acked_at IS NULL AND NEW.acked_at IS NOT NULL) EXECUTE FUNCTION release_message();
CREATE TRIGGER release_deleted_message AFTER DELETE ON deliveries FOR EACH ROW
    WHEN (OLD.type = 'message' AND OLD.acked_at IS NULL) EXECUTE FUNCTION release_message();

-- Results whose webhook push failed and will be retried, by agent. A push that succeeds at once is never counted.
-- +goose StatementBegin
CREATE FUNCTION count_webhook_retry() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM add_usage(NEW.company_id, 'webhook_retries', NEW.agent_id, CASE WHEN NEW.push_due_at IS NULL THEN -1 ELSE 1 END, 0);
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER count_webhook_retry AFTER UPDATE OF push_due_at, push_attempts ON deliveries FOR EACH ROW
    WHEN (NEW.type = 'tool.result' AND (OLD.push_attempts > 0 AND OLD.push_due_at IS NOT NULL) <> (NEW.push_attempts > 0 AND NEW.push_due_at IS NOT NULL))
    EXECUTE FUNCTION count_webhook_retry();

INSERT INTO usage_counters
SELECT company_id, resource, coalesce(caller_id, company_id), count(*), sum(bytes) FROM (
    SELECT company_id, 'waiting_calls', CASE WHEN door IN ('mcp', 'test') THEN token_id ELSE coalesce(agent_id, token_id) END, octet_length(sealed_arguments)
    FROM invocations WHERE ended_at IS NULL AND status IN ('awaiting_approval', 'deferred')
    UNION ALL SELECT company_id, 'open_runs', agent_id, 0 FROM runs WHERE status = 'running'
    UNION ALL SELECT company_id, 'conversations', user_ids[1], 0 FROM conversations
    UNION ALL SELECT company_id, 'messages', user_id, octet_length(sealed_text) FROM deliveries WHERE type = 'message' AND acked_at IS NULL
    UNION ALL SELECT company_id, 'webhook_retries', agent_id, 0 FROM deliveries WHERE type = 'tool.result' AND push_attempts > 0 AND push_due_at IS NOT NULL
) AS items (company_id, resource, caller_id, bytes)
GROUP BY company_id, resource, ROLLUP (caller_id);
