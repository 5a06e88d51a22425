-- +goose Up

-- The physical database that held these rows when Toolgate last connected. If the current one differs, commits may have been lost.
-- The values are null until the first connection. Backups omit this table.
CREATE TABLE database_identity (
    singleton         boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    system_identifier bigint, -- differs after a dump is loaded into another cluster
    database_oid      bigint, -- differs after a dump is loaded into another database
    table_oid         bigint, -- of this table; differs after a dump is loaded into the same database
    timeline_id       bigint, -- differs after point-in-time recovery or the promotion of a replica
    recorded_at       timestamptz -- increases with each change
);
INSERT INTO database_identity DEFAULT VALUES;
