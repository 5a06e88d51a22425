package console

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"strings"

	"toolgate/internal/platform/jsonapi"
)

// clause is a human-readable selector or condition of a rule.
type clause struct{ Subject, Value string }

var labelsBySelectorKind = map[string]string{"connection": "app", "catalogEntry": "tool", "toolName": "tool", "riskLevel": "risk"}

// ListClauses describes a rule's selectors and conditions.
func (rc *requestContext) ListClauses(selectors, conditions jsontext.Value) (clauses []clause, err error) {
	members := parseObjectMembers(selectors)
	if members["connectionId"] != nil {
		delete(members, "applicationId") // redundant, because a connection belongs to one application
	}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		kind := strings.TrimSuffix(strings.TrimSuffix(key, "s"), "Id")
		values := parseValueList[string](members[key])
		for i := range values {
			if values[i], err = rc.GetName(kind, values[i]); err != nil {
				return nil, err
			}
		}
		clauses = append(clauses, clause{cmp.Or(labelsBySelectorKind[kind], kind), strings.Join(values, ", ")})
	}
	argumentConditions, remaining := splitConditions(conditions)
	for _, condition := range argumentConditions {
		clauses = append(clauses, clause{condition.Field, strings.TrimSpace(labelsByOperator[condition.Operator] + " " + condition.Value)})
	}
	for _, group := range slices.Sorted(maps.Keys(remaining)) {
		if group == "risk" && string(jsonapi.MustMarshal(remaining[group])) == `{"isWrite":true}` {
			clauses = append(clauses, clause{"risk", "not read-only"})
		} else if group == "expression" {
			clauses = append(clauses, clause{"if", strings.Join(normalizeLines([]string{jsonapi.GetString(remaining[group])}), " ")})
		} else {
			clauses = append(clauses, clause{group, string(remaining[group])})
		}
	}
	return clauses, nil
}

// parseValueList decodes a selector's value, which is a string or an array. It returns nil for any other value.
func parseValueList[T any](raw jsontext.Value) (values []T) {
	if raw.Kind() == '"' {
		raw = jsonapi.MustMarshal([]jsontext.Value{raw})
	}
	if json.Unmarshal(raw, &values) != nil {
		return nil
	}
	return values
}
