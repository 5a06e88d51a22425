-- +goose Up

-- A gateway that serves an app's profile and acts as no agent now needs a binding of that profile to itself or to the company.
-- This binds each gateway that could call the app without one, so its access stays the same.
-- It skips the modes in which the binding would permit more calls than before.
INSERT INTO profile_bindings (id, company_id, profile_id, target_type, target_id, priority, metadata)
SELECT gen_random_uuid(), g.company_id, p.id, 'gateway', g.id, 100, '{}'
FROM gateways g JOIN profiles p ON p.id = g.profile_id
WHERE p.app_of IS NOT NULL AND g.status <> 'archived' AND g.agent_id IS NULL
    AND (g.context_scope_type <> 'agent' OR coalesce(length(g.context_scope_id), 0) < 32) -- shorter text is a label, not an agent's ID
    AND (g.default_profile_mode = 'gateway_only' OR g.default_profile_mode = 'gateway_then_context' AND p.default_action = 'deny')
    AND NOT EXISTS (SELECT FROM profile_bindings b WHERE b.profile_id = p.id AND b.target_type = 'company')
ON CONFLICT DO NOTHING;
