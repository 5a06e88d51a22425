-- +goose Up

-- The person who minted a token for an agent or a gateway client, or who minted the token that it derives from.
-- Unlike user_id, it gives the token none of that person's identities or permissions.
ALTER TABLE tokens ADD creator_id uuid REFERENCES users;
CREATE INDEX tokens_by_creator ON tokens (creator_id) WHERE kind IN ('agent', 'gateway');

UPDATE tokens t SET creator_id = g.created_by_user_id FROM gateway_tokens g WHERE g.id = t.id AND t.user_id IS NULL;

-- For the other kinds, only the audit event has the creator. It stays null if retention has deleted that event.
UPDATE tokens t SET creator_id = e.actor_id FROM audit_events e
WHERE t.kind IN ('agent', 'run', 'session') AND e.entity_id = coalesce(t.root_id, t.run_id, t.id)::text
    AND e.company_id = t.company_id AND e.action IN ('agent_key.created', 'run.started') AND e.actor_type = 'user';

-- Terminating an agent and archiving a member now revoke tokens. Apply that to those that were terminated or archived earlier.
UPDATE tokens t SET revoked_at = now() FROM agents a WHERE a.id = t.agent_id AND a.status = 'terminated' AND t.revoked_at IS NULL;

UPDATE tokens t SET revoked_at = now() FROM memberships m JOIN users u ON u.id = m.principal_id
WHERE m.company_id = t.company_id AND m.status = 'archived' AND t.revoked_at IS NULL
    AND (t.user_id = u.id OR t.creator_id = u.id AND NOT u.instance_admin);

-- Pending requests get their requester too. The member is prepended as text, because jsonb rejects an escaped NUL.
UPDATE action_requests r SET ballot = ('{"tokenCreatorId":"' || t.creator_id || '",' || substr(r.ballot::text, 2))::json
FROM invocations i JOIN tokens t ON t.id = i.token_id
WHERE i.id = r.invocation_id AND r.verdict = 'pending' AND r.ballot::text LIKE '{"%' AND i.user_id IS NULL AND t.creator_id IS NOT NULL;
