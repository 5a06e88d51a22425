-- +goose Up

-- An existing connection starts in shadow mode, so the upgrade changes no decision. The built-in treasury has no labels.
ALTER TABLE connections ADD COLUMN data_flow text NOT NULL DEFAULT 'shadow' CHECK (data_flow IN ('require_approval', 'block', 'shadow', 'off'));
ALTER TABLE connections ALTER data_flow SET DEFAULT 'require_approval';
UPDATE connections SET data_flow = 'require_approval' WHERE transport = 'builtin';

-- Every smallint below is a policy.Labels bit set.
ALTER TABLE catalog_entries ADD COLUMN labels_override smallint;

-- Both are set at admission: the labels of the call's result, and, if the tool sends data out, those that its caller held.
ALTER TABLE invocations ADD COLUMN result_labels smallint NOT NULL DEFAULT 0, ADD COLUMN held_labels smallint NOT NULL DEFAULT 0;

-- The labels that a run or a token holds, with one row for each tool whose results it has received.
CREATE TABLE held_labels (
    company_id        uuid NOT NULL,
    holder_id         uuid NOT NULL, -- see dataflow.GetHolderID
    entry_id          uuid NOT NULL,
    labels            smallint NOT NULL,
    scope             text NOT NULL,
    identity_owner_id uuid, -- set if the calls in invocation_ids ran under a personal identity
    invocation_ids    text[] COLLATE "C" NOT NULL, -- newest first
    received_at       timestamptz NOT NULL,
    expires_at        timestamptz NOT NULL,
    PRIMARY KEY (company_id, holder_id, entry_id)
) WITH (fillfactor = 70);

-- Keyed hashes of the email addresses, URLs and hosts in a labeled result.
CREATE TABLE received_addresses (
    company_id        uuid NOT NULL,
    holder_id         uuid NOT NULL,
    is_untrusted      boolean NOT NULL,
    set_hash          bigint NOT NULL, -- of address_hashes, so that an identical result adds no row
    address_hashes    bigint[] NOT NULL,
    invocation_id     text COLLATE "C" NOT NULL,
    scope             text NOT NULL,
    identity_owner_id uuid,
    received_at       timestamptz NOT NULL,
    PRIMARY KEY (company_id, holder_id, is_untrusted, set_hash)
);
