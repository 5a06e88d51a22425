-- +goose Up

ALTER TABLE memberships DROP CONSTRAINT memberships_membership_role_check,
    ADD CONSTRAINT memberships_membership_role_check CHECK (membership_role IN ('owner', 'admin', 'operator', 'viewer', 'caller'));
