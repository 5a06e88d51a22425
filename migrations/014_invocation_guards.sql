-- +goose Up

-- Finds the writes that a caller has made on a connection since a given time.
CREATE INDEX invocations_writes_by_caller ON invocations (connection_id, coalesce(agent_id, token_id), created_at)
    WHERE risk_level NOT IN ('read', 'low');
CREATE INDEX invocations_failed_internally ON invocations (company_id, ended_at) WHERE error_code = 'internal_error';

-- Set when a request without an idempotency key joined the call. Its tool.result or MCP task then says so.
ALTER TABLE invocations ADD COLUMN result_replayed boolean NOT NULL DEFAULT false;

-- The last event of an MCP request: its response carried the outcome of invocation_id, or, if that is null, the client cancelled it.
-- The primary key serializes a response and its notifications/cancelled, which may reach different processes.
CREATE TABLE mcp_request_events (
    request_key   bytea PRIMARY KEY, -- as in held_requests
    invocation_id text COLLATE "C",
    recorded_at   timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- +goose StatementBegin
CREATE FUNCTION is_token_revoked(token uuid, root uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tokens WHERE id IN (token, root) AND revoked_at IS NOT NULL);
END
$$;
-- +goose StatementEnd

-- Whether a caller has lost access permanently. A paused agent, a suspended member and a disabled gateway have not.
-- +goose StatementBegin
CREATE FUNCTION is_caller_revoked(company uuid, token uuid, root uuid, agent uuid, person uuid, gateway uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN is_token_revoked(token, root)
        OR EXISTS (SELECT FROM agents WHERE id = agent AND status = 'terminated')
        OR EXISTS (SELECT FROM memberships WHERE company_id = company AND principal_id IN (agent, person) AND status = 'archived')
        OR EXISTS (SELECT FROM gateways WHERE id = gateway AND status = 'archived')
        OR EXISTS (SELECT FROM companies WHERE id = company AND status = 'archived');
END
$$;
-- +goose StatementEnd

-- Authorization locks order claims against revocations and configuration changes. A claim holds its company's lock in shared mode.
-- A change takes it in exclusive mode, only while it commits. So a claim either commits before the change does, or sees the change.
-- Board keys and browser sessions belong to no company, and use the lock of the null company.
CREATE FUNCTION get_authorization_lock_id(company uuid) RETURNS bigint LANGUAGE sql IMMUTABLE
    RETURN hashtextextended('authorization/' || coalesce(company::text, ''), 0);

-- Aborts the transaction as must() does if the token is revoked, or if the configuration is newer than judged_version.
-- It is volatile, so each query has a snapshot from after the lock was granted.
-- +goose StatementBegin
CREATE FUNCTION assert_authorization_current(company uuid, judged_version bigint, token uuid, root uuid, token_has_company boolean)
RETURNS void LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(get_authorization_lock_id(company));
    IF NOT token_has_company THEN
        PERFORM pg_advisory_xact_lock_shared(get_authorization_lock_id(NULL));
    END IF;
    IF EXISTS (SELECT FROM companies WHERE id = company AND config_version > judged_version) THEN
        RAISE EXCEPTION 'the configuration changed after the decision' USING ERRCODE = 'TG001', CONSTRAINT = 'config_version_current';
    ELSIF EXISTS (SELECT FROM tokens WHERE id IN (token, root) AND revoked_at IS NOT NULL) THEN
        RAISE EXCEPTION 'the token was revoked after the decision' USING ERRCODE = 'TG001';
    END IF;
END
$$;
-- +goose StatementEnd

-- The trigger's argument names the column that holds the company's ID.
-- +goose StatementBegin
CREATE FUNCTION lock_authorization() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(get_authorization_lock_id((to_jsonb(NEW) ->> TG_ARGV[0])::uuid));
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE CONSTRAINT TRIGGER lock_authorization AFTER UPDATE OF config_version ON companies DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION lock_authorization('id');
CREATE CONSTRAINT TRIGGER lock_authorization AFTER UPDATE OF revoked_at ON tokens DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION lock_authorization('company_id');

-- Wakes invocation.Service.WatchRevocations in every process, with a payload in the format of wake.Hub.Bridge.
-- There is one trigger for each condition of is_caller_revoked.
-- +goose StatementBegin
CREATE FUNCTION notify_revocation() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('toolgate_wake', 'database revocations');
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER notify_revocation AFTER UPDATE OF revoked_at ON tokens FOR EACH ROW EXECUTE FUNCTION notify_revocation();
CREATE TRIGGER notify_revocation AFTER UPDATE OF status ON agents FOR EACH ROW WHEN (NEW.status = 'terminated') EXECUTE FUNCTION notify_revocation();
CREATE TRIGGER notify_revocation AFTER UPDATE OF status ON memberships FOR EACH ROW WHEN (NEW.status = 'archived') EXECUTE FUNCTION notify_revocation();
CREATE TRIGGER notify_revocation AFTER UPDATE OF status ON gateways FOR EACH ROW WHEN (NEW.status = 'archived') EXECUTE FUNCTION notify_revocation();
CREATE TRIGGER notify_revocation AFTER UPDATE OF status ON companies FOR EACH ROW WHEN (NEW.status = 'archived') EXECUTE FUNCTION notify_revocation();
