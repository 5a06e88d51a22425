package reporting

import (
	"context"
	"slices"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// A company has far fewer names than events, so a search first matches the names, and then selects events by their index keys.

// eventKind is a combination of action, outcome and reason code.
type eventKind struct {
	KindKey                     int64
	Action, Outcome, ReasonCode string
}

type eventKinds []eventKind

// listEventKinds returns the distinct kinds of a company's events, using a recursive skip scan of the kind_key index.
func (s *Service) listEventKinds(ctx context.Context, companyID ids.UUID) (eventKinds, error) {
	const selectKindsSQL = `SELECT kind_key, action, outcome, reason_code FROM audit_events WHERE company_id = $1`
	return db.QueryAll[eventKind](ctx, s.Pool, `
		WITH RECURSIVE kinds AS (
			(`+selectKindsSQL+` ORDER BY kind_key LIMIT 1)
			UNION ALL
			SELECT next.* FROM kinds, LATERAL (`+selectKindsSQL+` AND kind_key > kinds.kind_key ORDER BY kind_key LIMIT 1) next
		) SELECT * FROM kinds`, companyID)
}

func (kinds eventKinds) filter(predicate func(eventKind) bool) eventKinds {
	return slices.DeleteFunc(slices.Clone(kinds), func(k eventKind) bool { return !predicate(k) })
}

func (kinds eventKinds) toTerm() term {
	keys := make([]int64, len(kinds))
	for i, k := range kinds {
		keys[i] = k.KindKey
	}
	return term{kindKey, keys}
}

// nameIndex has the names of a company's agents, applications, connections and tools at one config version.
type nameIndex struct {
	version  int64
	entities []namedEntity
}

type namedEntity struct {
	column   column
	key      int64
	names    []string      // in lower case
	children []namedEntity // a connection's tools, which a match on the connection includes
}

func (s *Service) loadNameIndex(ctx context.Context, actor access.Actor) (*nameIndex, error) {
	if cached, ok := s.nameIndexes.Load(actor.CompanyID); ok && cached.(*nameIndex).version >= actor.ConfigVersion {
		return cached.(*nameIndex), nil
	}
	rows, err := db.QueryAll[struct {
		KeyColumn               column
		ID                      ids.UUID
		Names                   []string
		ToolNames, GatewayNames []string
	}](ctx, s.Pool, `
		SELECT 'agent_key' AS key_column, id, ARRAY[name] AS names, NULL::text[] AS tool_names, NULL::text[] AS gateway_names
		FROM agents WHERE company_id = $1
		UNION ALL
		SELECT 'app_key', id, ARRAY[name], NULL, NULL FROM applications WHERE company_id = $1
		UNION ALL
		SELECT 'app_key', c.id, ARRAY[c.name, a.name, c.key || '.', c.key || '__'], tools.*
		FROM connections c JOIN applications a ON a.id = c.application_id,
			LATERAL (SELECT array_agg(c.key || '.' || e.name), array_agg(e.gateway_name) FROM catalog_entries e WHERE e.connection_id = c.id) tools
		WHERE c.company_id = $1`, actor.CompanyID)
	if err != nil {
		return nil, err
	}
	names := &nameIndex{version: actor.ConfigVersion}
	for _, row := range rows {
		entity := namedEntity{column: row.KeyColumn, key: audit.HashIndexKey(actor.CompanyID, row.ID), names: toLowerAll(row.Names...)}
		for i, name := range row.ToolNames {
			entity.children = append(entity.children, namedEntity{column: toolKey, key: audit.HashIndexKey(actor.CompanyID, name), names: toLowerAll(name, row.GatewayNames[i])})
		}
		names.entities = append(names.entities, entity)
	}
	s.nameIndexes.Store(actor.CompanyID, names)
	return names, nil
}

// search returns the filter for every entity whose name contains text, which must be in lower case.
func (v *nameIndex) search(text string) filter {
	found := map[column][]int64{}
	var visit func([]namedEntity)
	visit = func(entities []namedEntity) {
		for _, entity := range entities {
			if containsSubstring(entity.names, text) {
				found[entity.column] = append(found[entity.column], entity.key)
			} else {
				visit(entity.children)
			}
		}
	}
	visit(v.entities)
	return filter{{agentKey, found[agentKey]}, {appKey, found[appKey]}, {toolKey, found[toolKey]}}
}

func toLowerAll(names ...string) []string {
	lower := make([]string, len(names))
	for i, name := range names {
		lower[i] = strings.ToLower(name)
	}
	return lower
}

func containsSubstring(names []string, text string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return strings.Contains(name, text) })
}
