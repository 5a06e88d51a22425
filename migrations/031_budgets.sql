-- +goose Up

-- The total of one bucket of a budget in one window. With a foreign key, deleting a policy would fail the calls in flight.
CREATE TABLE budget_counters (
    policy_id      uuid NOT NULL,
    window_seconds integer NOT NULL,
    window_end     bigint NOT NULL, -- in seconds since the Unix epoch
    bucket         text COLLATE "C" NOT NULL,
    shard          integer NOT NULL, -- 0 for an enforced budget; the backend's process ID in shadow mode
    used           numeric NOT NULL,
    PRIMARY KEY (policy_id, window_seconds, window_end, bucket, shard)
) WITH (fillfactor = 50);

-- The part of a counter that belongs to one call. Deleting the row releases it, so it is released at most once.
CREATE TABLE budget_reservations (
    invocation_id  text COLLATE "C" NOT NULL,
    policy_id      uuid NOT NULL,
    window_seconds integer NOT NULL,
    window_end     bigint NOT NULL,
    bucket         text COLLATE "C" NOT NULL,
    amount         numeric NOT NULL,
    PRIMARY KEY (invocation_id, policy_id)
);

-- Windows are aligned to the Unix epoch. now() is constant in a transaction, so all its statements use the same window.
CREATE FUNCTION get_budget_window_end(seconds integer) RETURNS bigint LANGUAGE sql STABLE
    RETURN ((floor(extract(epoch FROM now()) / seconds) + 1) * seconds)::bigint;

-- Deletes a call's reservation in one budget, and subtracts it from the counter that it was added to.
-- +goose StatementBegin
CREATE FUNCTION release_budget(call_id text, budget_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH released AS (DELETE FROM budget_reservations WHERE invocation_id = call_id AND policy_id = budget_id RETURNING *)
    UPDATE budget_counters c SET used = c.used - r.amount FROM released r
    WHERE (c.policy_id, c.window_seconds, c.window_end, c.bucket, c.shard) = (r.policy_id, r.window_seconds, r.window_end, r.bucket, 0);
END
$$;
-- +goose StatementEnd

-- Sets a call's reservation in one budget to charge, in the current window. The caller must have locked the invocation's row.
-- It aborts the transaction as assert_rows_affected does if that increases the total to more than max_total, which may be null.
-- +goose StatementBegin
CREATE FUNCTION reserve_budget(call_id text, budget_id uuid, seconds integer, bucket_key text, charge numeric, max_total numeric, may_exist boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    current_end bigint := get_budget_window_end(seconds);
    reserved    numeric;
    total       numeric;
BEGIN
    IF may_exist THEN
        SELECT amount INTO reserved FROM budget_reservations
        WHERE invocation_id = call_id AND policy_id = budget_id AND window_seconds = seconds AND window_end = current_end AND bucket = bucket_key;
        IF reserved = charge THEN
            RETURN;
        END IF;
        PERFORM release_budget(call_id, budget_id);
    END IF;
    WITH reservation AS (INSERT INTO budget_reservations VALUES (call_id, budget_id, seconds, current_end, bucket_key, charge))
    INSERT INTO budget_counters AS c VALUES (budget_id, seconds, current_end, bucket_key, 0, charge)
    ON CONFLICT (policy_id, window_seconds, window_end, bucket, shard) DO UPDATE SET used = c.used + charge RETURNING used INTO total;
    IF charge > coalesce(reserved, 0) AND total > max_total THEN
        RAISE EXCEPTION 'the charge exceeds the budget' USING ERRCODE = 'TG001', CONSTRAINT = 'budget_within_limit';
    END IF;
END
$$;
-- +goose StatementEnd
