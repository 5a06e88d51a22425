package identity

import (
	"context"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// sandboxedAdapterType marks the agents that `toolgate run` acts as. It never acts as another agent that has the same name.
const sandboxedAdapterType = "toolgate_run"

// EnsureSandboxedAgent returns the agent with name that `toolgate run` acts as, and creates it on first use.
// It also returns a paused or terminated agent, so that a new run cannot replace one.
func (s *Agents) EnsureSandboxedAgent(ctx context.Context, actor access.Actor, name string) (Agent, error) {
	agent, err := db.QueryOne[Agent](ctx, s.Pool, "Agent", `
		SELECT `+AgentColumns+` FROM agents WHERE company_id = $1 AND name = $2 AND adapter_type = $3 ORDER BY id LIMIT 1`, actor.CompanyID, name, sandboxedAdapterType)
	if apierror.IsNotFound(err) {
		return s.CreateAgent(ctx, actor, AgentFields{Name: name, Role: "general", AdapterType: new(sandboxedAdapterType), Status: "active"})
	}
	return agent, err
}

// MintRunGatewayToken stores a gateway token that ends with the run subject.RunID.
// If subject has a UserID, the gateway accepts the token only while that user may sign in to it.
func MintRunGatewayToken(ctx context.Context, q db.Querier, subject access.Actor, name string, expiresAt time.Time) (MintedKey, error) {
	id := ids.New()
	if subject.UserID != "" {
		id = newSignedInClientID()
	}
	return insertToken(ctx, q, id, newSecret(subject.Kind, id), subject, name, &expiresAt)
}

// SetRunTokenExpiry sets the expiry time of a run's own tokens, and returns their IDs.
// It returns a not-found error unless actor started the run, which must be a sandboxed agent's.
func SetRunTokenExpiry(ctx context.Context, q db.Querier, actor access.Actor, runID ids.UUID, expiresAt time.Time) ([]ids.UUID, error) {
	tokenIDs, err := db.QueryValues[ids.UUID](ctx, q, `
		UPDATE tokens SET expires_at = $4 WHERE company_id = $1 AND run_id = $2 AND creator_id = $3 AND kind IN ('run', 'gateway') AND root_id IS NULL
			AND EXISTS (SELECT FROM runs r JOIN agents a ON a.id = r.agent_id WHERE r.id = $2 AND a.adapter_type = $5)
		RETURNING id`, actor.CompanyID, runID, actor.UserID, expiresAt, sandboxedAdapterType)
	if err == nil && len(tokenIDs) == 0 {
		return nil, apierror.NotFound("Run")
	}
	return tokenIDs, err
}
