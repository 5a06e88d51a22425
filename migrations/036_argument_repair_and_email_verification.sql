-- +goose Up

ALTER TABLE invocations ADD sealed_repair bytea; -- the toolschema.ArgumentRepair of the request that admitted the call

-- Gateways now accept Entra ID's xms_edov instead of email_verified. One that already has OAuth enabled does not, because an upgrade
-- must not let more users sign in. Disabling OAuth or changing the issuer resets the column.
ALTER TABLE gateways ADD requires_email_verified boolean NOT NULL DEFAULT false;
UPDATE gateways SET requires_email_verified = true WHERE (auth_config #>> '{oauth,enabled}')::boolean;
