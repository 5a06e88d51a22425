-- +goose Up

-- A row that remains after a crash or a disconnect stops counting as a waiting request at waits_until.
-- The default is for the inserts of an older replica during a rolling upgrade.
ALTER TABLE waiting_mcp_requests ADD waits_until timestamptz NOT NULL DEFAULT now() + interval '1 hour';

-- Notifies discovery.Monitor in every process, with a payload in the format of pubsub.Hub.RunBridge.
-- +goose StatementBegin
CREATE FUNCTION notify_config_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('toolgate_wake', 'database config-changes');
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER notify_config_change AFTER UPDATE OF config_version ON companies FOR EACH ROW EXECUTE FUNCTION notify_config_change();
