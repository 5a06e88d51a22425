-- +goose Up

-- A gateway's sign-in settings are auth_config.signIn. Existing gateways have no such member, so sign-in is disabled for them.

-- An MCP client that a user has authorized for one gateway. Its row in tokens is its identity, across all access tokens.
-- Access tokens and refresh tokens are not stored: they are authenticated with a keyed hash.
CREATE TABLE signed_in_clients (
    id                 uuid PRIMARY KEY REFERENCES tokens ON DELETE CASCADE,
    company_id         uuid NOT NULL REFERENCES companies,
    client_id          text NOT NULL,
    redirect_uri       text NOT NULL,
    refresh_generation bigint NOT NULL DEFAULT 1, -- of the current refresh token
    used_generation    bigint NOT NULL DEFAULT 0, -- the highest generation whose access token has been used
    rotated_at         timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX signed_in_clients_by_company ON signed_in_clients (company_id, id);

CREATE TABLE authorization_codes (
    hash           text PRIMARY KEY,
    company_id     uuid NOT NULL REFERENCES companies,
    gateway_id     uuid NOT NULL REFERENCES gateways,
    user_id        uuid NOT NULL REFERENCES users,
    session_id     uuid NOT NULL REFERENCES tokens ON DELETE CASCADE, -- the console session that consented; revoking it invalidates the code
    client_id      text NOT NULL,
    client_name    text NOT NULL,
    redirect_uri   text NOT NULL,
    code_challenge text NOT NULL,
    expires_at     timestamptz NOT NULL,
    token_id       uuid REFERENCES tokens ON DELETE CASCADE -- set when the code is redeemed
);
CREATE INDEX authorization_codes_by_user ON authorization_codes (user_id, expires_at);
CREATE INDEX authorization_codes_by_session ON authorization_codes (session_id);
CREATE INDEX authorization_codes_by_token ON authorization_codes (token_id);
