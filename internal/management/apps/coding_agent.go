package apps

import (
	"context"
	"encoding/json/jsontext"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// CodingAgentSetup is the result of EnableCodingAgent.
type CodingAgentSetup struct {
	ConnectionID ids.UUID `json:"connectionId"`
	Created      bool     `json:"created"`
}

// EnableCodingAgent creates the connection for coding agents' own tools, a profile that permits them to all agents, and the default rules.
// It restores an archived connection, as apply --prune leaves it. If the connection is not archived it changes nothing, so a rule that an admin
// has edited or deleted remains so.
func (s *Service) EnableCodingAgent(ctx context.Context, actor access.Actor, _ struct{}) (CodingAgentSetup, error) {
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, "tool_connection.coding_agent_enabled", func(tx pgx.Tx, entry *audit.Entry) (CodingAgentSetup, error) {
		existingID, err := db.QueryValue[ids.UUID](ctx, tx, `SELECT (SELECT id FROM connections WHERE company_id = $1 AND key = $2 AND transport = $3)`,
			actor.CompanyID, connectors.ClientConnectionKey, connectors.ClientTransport)
		if err != nil {
			return CodingAgentSetup{}, err
		}
		e := &accessEditor{ctx: ctx, tx: tx, actor: actor, catalog: s.Catalog.WithTx(tx)}
		var connection catalog.Connection
		if existingID == "" {
			connection, err = e.catalog.Connections.Create(ctx, actor, catalog.NewConnection{
				Transport: connectors.ClientTransport, Key: connectors.ClientConnectionKey,
				ConnectionFields: catalog.ConnectionFields{Name: "Coding agent", Status: "active", Enabled: true, AuthKind: "none"},
			})
		} else {
			connection, err = e.restoreConnection(existingID)
		}
		if err != nil {
			return CodingAgentSetup{ConnectionID: existingID}, err
		}
		*entry = audit.Entry{ID: connection.ID, ApplicationID: connection.ApplicationID, ConnectionID: connection.ID}
		if err := e.addCodingAgentRules(); err != nil {
			return CodingAgentSetup{}, err
		}
		return CodingAgentSetup{ConnectionID: connection.ID, Created: true}, e.addCodingAgentProfile(connection.ID)
	})
}

// restoreConnection activates an archived connection. For any other, it returns audit.ErrUnchanged.
func (e *accessEditor) restoreConnection(id ids.UUID) (catalog.Connection, error) {
	connection, err := catalog.FindConnection(e.ctx, e.tx, e.actor.CompanyID, id)
	if err != nil {
		return connection, err
	} else if connection.Status != "archived" {
		return connection, audit.ErrUnchanged
	}
	connection, err = e.catalog.Connections.Update(e.ctx, e.actor, jsonapi.Patch[catalog.ConnectionFields]{
		ByID: jsonapi.ByID{ID: id}, Fields: map[string]jsontext.Value{"status": jsontext.Value(`"active"`), "enabled": jsontext.Value(`true`)},
	})
	if err != nil {
		return connection, err
	}
	return connection, e.catalog.Connections.Unarchive(e.ctx, e.actor, id)
}

// addCodingAgentRules adds each default rule, unless a policy has its name.
func (e *accessEditor) addCodingAgentRules() error {
	existingNames, err := db.QueryValue[[]string](e.ctx, e.tx, `SELECT ARRAY(SELECT name FROM policies WHERE company_id = $1 AND policy_type <> 'trust_rule')`, e.actor.CompanyID)
	if err != nil {
		return err
	}
	for _, rule := range listCodingAgentRules() {
		if slices.Contains(existingNames, rule.Name) {
			continue
		}
		if _, err := rules.AddPolicy(e.ctx, e.tx, e.actor, rule); err != nil {
			return err
		}
	}
	return nil
}

// addCodingAgentProfile permits the tools with a profile, because an allow policy would precede every policy that is added later.
// It leaves an existing profile unchanged.
func (e *accessEditor) addCodingAgentProfile(connectionID ids.UUID) error {
	if err := e.load(e.ctx, e.catalog, e.actor, connectionID); err != nil || e.profile.ID != "" {
		return err
	}
	if err := e.saveEntries(true, nil); err != nil {
		return err
	}
	return e.saveBindings(buildTargets(e.actor.CompanyID, true, nil, nil), nil)
}
