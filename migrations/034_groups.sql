-- +goose Up

CREATE TABLE groups (
    id          uuid PRIMARY KEY,
    company_id  uuid NOT NULL REFERENCES companies,
    name        text NOT NULL,
    description text,
    claim_value text, -- a user whose OIDC groups claim contains this value is a member; null if all members are added manually
    discovered  boolean NOT NULL DEFAULT false, -- a sign-in created it
    created_at  timestamptz NOT NULL DEFAULT now(),
    updated_at  timestamptz NOT NULL DEFAULT now(),
    UNIQUE (company_id, id)
);
CREATE UNIQUE INDEX group_name_taken ON groups (company_id, lower(name));
CREATE INDEX groups_by_claim_value ON groups (claim_value) WHERE claim_value IS NOT NULL;

-- A user can have one row of each source, so that a sign-in never changes a manual membership.
CREATE TABLE group_members (
    company_id uuid NOT NULL,
    group_id   uuid NOT NULL,
    user_id    uuid NOT NULL,
    source     text NOT NULL CHECK (source IN ('manual', 'claim')),
    PRIMARY KEY (group_id, user_id, source),
    FOREIGN KEY (company_id, group_id) REFERENCES groups (company_id, id) ON DELETE CASCADE,
    FOREIGN KEY (company_id, user_id) REFERENCES memberships (company_id, principal_id) ON DELETE CASCADE
);
CREATE INDEX group_members_by_user ON group_members (company_id, user_id);
CREATE INDEX memberships_by_principal ON memberships (principal_id);

ALTER TABLE profile_bindings DROP CONSTRAINT profile_bindings_target_type_check,
    ADD CONSTRAINT profile_bindings_target_type_check CHECK (target_type IN ('company', 'agent', 'project', 'routine', 'issue', 'gateway', 'user', 'group'));
