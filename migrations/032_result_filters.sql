-- +goose Up

-- The number of matches of each result filter in the call's outcome, by kind. It contains no matched value. NULL if nothing matched.
ALTER TABLE invocations ADD COLUMN filter_report jsonb;
