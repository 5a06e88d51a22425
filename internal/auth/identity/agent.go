package identity

import (
	"context"
	"reflect"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// AgentFields are the writable fields of an agent.
type AgentFields struct {
	Name        string  `json:"name" validate:"name"`
	Role        string  `json:"role" validate:"name"`
	AdapterType *string `json:"adapterType" validate:"omitnil,max=160"`
	Status      string  `json:"status" validate:"oneof=active idle running paused error pending_approval terminated"`
}

// SetDefaults implements jsonapi.Defaulter.
func (f *AgentFields) SetDefaults() { f.Role, f.Status = "general", "active" }

// Agent is a program that calls tools.
type Agent struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	AgentFields
	CreatedAt time.Time `json:"createdAt"`
	UpdatedAt time.Time `json:"updatedAt"`
}

// AgentColumns is the select list of an Agent.
var AgentColumns = db.ListColumns[Agent]("agents")

// ListAgents returns a page of the company's agents. The cursor of the next page is the last agent's ID.
func (s *Agents) ListAgents(ctx context.Context, actor access.Actor, in jsonapi.Paging) ([]Agent, error) {
	rows, err := db.QueryAll[Agent](ctx, s.Pool, `SELECT `+AgentColumns+` FROM agents WHERE company_id = $1 AND id > $2 ORDER BY id LIMIT $3`, actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	rows, _ = jsonapi.Paginate(in, rows, func(a Agent) ids.UUID { return a.ID })
	return rows, err
}

// GetAgent returns the agent in.ID of the actor's company.
func (s *Agents) GetAgent(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Agent, error) {
	return FindAgent(ctx, s.Pool, actor.CompanyID, in.ID)
}

// GetCurrentAgent returns the authenticated agent.
func (s *Agents) GetCurrentAgent(ctx context.Context, actor access.Actor, _ jsonapi.None) (Agent, error) {
	return FindAgent(ctx, s.Pool, actor.CompanyID, actor.AgentID)
}

// FindAgent returns the agent id, or a not-found error unless it belongs to companyID.
func FindAgent(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Agent, error) {
	return db.QueryOne[Agent](ctx, q, "Agent", `SELECT `+AgentColumns+` FROM agents WHERE company_id = $1 AND id = $2`, companyID, id)
}

// CreateAgent creates an agent, and the membership that stores its permission grants.
func (s *Agents) CreateAgent(ctx context.Context, actor access.Actor, in AgentFields) (Agent, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "agent.created", func(tx pgx.Tx, entry *audit.Entry) (Agent, error) {
		agent, err := db.QueryOne[Agent](ctx, tx, "Agent", `
			INSERT INTO agents (id, company_id, name, role, adapter_type, status) VALUES ($1, $2, $3, $4, $5, $6) RETURNING `+AgentColumns,
			ids.New(), actor.CompanyID, in.Name, in.Role, in.AdapterType, in.Status)
		if err != nil {
			return agent, err
		}
		*entry = audit.Entry{ID: agent.ID, AgentID: agent.ID, After: in}
		_, err = insertMembership(ctx, tx, actor.CompanyID, "agent", agent.ID, access.Operator)
		return agent, err
	})
}

// UpdateAgent renames, pauses or terminates an agent. Terminating it revokes its tokens.
func (s *Agents) UpdateAgent(ctx context.Context, actor access.Actor, in jsonapi.Patch[AgentFields]) (Agent, error) {
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, "agent.updated", func(tx pgx.Tx, entry *audit.Entry) (Agent, error) {
		current, err := FindAgent(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return current, err
		}
		next, err := in.Apply(current.AgentFields)
		if err != nil {
			return current, err
		}
		if reflect.DeepEqual(next, current.AgentFields) {
			return current, audit.ErrUnchanged
		}
		// Reactivation also revokes, so that a token minted while the agent was terminated never becomes valid.
		if (current.Status == "terminated") != (next.Status == "terminated") {
			if err := revokeTokens(ctx, tx, actor, "agent_terminated", `company_id = $1 AND agent_id = $2`, actor.CompanyID, in.ID); err != nil {
				return current, err
			}
		}
		*entry = audit.Entry{ID: in.ID, AgentID: in.ID, Before: current.AgentFields, After: next}
		return db.QueryOne[Agent](ctx, tx, "Agent", `
			UPDATE agents SET name = $3, role = $4, adapter_type = $5, status = $6, updated_at = now()
			WHERE company_id = $1 AND id = $2 RETURNING `+AgentColumns, actor.CompanyID, in.ID, next.Name, next.Role, next.AdapterType, next.Status)
	})
}

// NewAgentKey is the input of CreateAgentKey.
type NewAgentKey struct {
	jsonapi.ByID
	Name string `json:"name" validate:"name"`
}

// SetDefaults implements jsonapi.Defaulter.
func (k *NewAgentKey) SetDefaults() { k.Name = "default" }

// CreateAgentKey mints an agent's API key.
func (s *Agents) CreateAgentKey(ctx context.Context, actor access.Actor, in NewAgentKey) (MintedKey, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "agent_key.created", func(tx pgx.Tx, entry *audit.Entry) (MintedKey, error) {
		agent, err := FindAgent(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return MintedKey{}, err
		}
		if agent.Status == "terminated" {
			return MintedKey{}, apierror.Conflict("agent_terminated", "The agent is terminated. Set its status to active before creating a key")
		}
		key, err := MintToken(ctx, tx, access.Actor{Kind: access.AgentKey, CompanyID: actor.CompanyID, AgentID: in.ID, CreatorID: actor.GetCreatorID()}, in.Name, nil)
		*entry = audit.Entry{ID: key.ID, AgentID: in.ID, After: key.Key}
		return key, err
	})
}

// ListAgentKeys lists an agent's keys, without their secrets.
func (s *Agents) ListAgentKeys(ctx context.Context, actor access.Actor, in jsonapi.ByID) ([]Key, error) {
	return db.QueryAll[Key](ctx, s.Pool, `
		SELECT `+keyColumns+` FROM tokens WHERE kind = 'agent' AND company_id = $1 AND agent_id = $2 ORDER BY id`, actor.CompanyID, in.ID)
}

// AgentKeyRef identifies one of an agent's keys.
type AgentKeyRef struct {
	AgentID ids.UUID `json:"-" path:"agentId"`
	KeyID   ids.UUID `json:"-" path:"keyId"`
}

// RevokeAgentKey revokes a key, which also invalidates every run token and session derived from it.
func (s *Agents) RevokeAgentKey(ctx context.Context, actor access.Actor, in AgentKeyRef) (Key, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "agent_key.revoked", func(tx pgx.Tx, entry *audit.Entry) (Key, error) {
		key, err := db.QueryOne[Key](ctx, tx, "Key", `
			UPDATE tokens SET revoked_at = coalesce(revoked_at, now())
			WHERE kind = 'agent' AND company_id = $1 AND agent_id = $2 AND id = $3 RETURNING `+keyColumns, actor.CompanyID, in.AgentID, in.KeyID)
		*entry = audit.Entry{ID: key.ID, AgentID: in.AgentID, After: key}
		return key, err
	})
}
