-- +goose Up

-- Policies are evaluated in order of (priority, position, created_at, id). A row with the default position
-- sorts after those that were placed explicitly, and by age among its peers, so existing rows keep their order.
ALTER TABLE policies ADD COLUMN position integer NOT NULL DEFAULT 2147483647;
DROP INDEX policies_in_order;
CREATE INDEX policies_in_order ON policies (company_id, priority, position, created_at, id);

-- The time of the last edit to a column other than name and description.
-- A block or a quorum with a later time than an approval request applies to that request's call.
ALTER TABLE policies ADD COLUMN rule_updated_at timestamptz NOT NULL DEFAULT clock_timestamp();
UPDATE policies SET rule_updated_at = updated_at;
