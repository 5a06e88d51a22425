-- +goose Up

-- A claimed call has at most one round of elicitation requests pending. The sealed columns are erased when the round or the call ends.
ALTER TABLE invocations
    ADD elicitation_modes     smallint NOT NULL DEFAULT 0, -- the modes that the caller declared: 1 is form, 2 is URL
    ADD input_round           smallint NOT NULL DEFAULT 0, -- the number of the latest round
    ADD input_status          text NOT NULL DEFAULT '',    -- of that round: pending, delivered, answered or cancelled
    ADD sealed_input_request  bytea,
    ADD sealed_input_response bytea;
