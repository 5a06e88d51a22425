package policy

import (
	"encoding/json/jsontext"
	"maps"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// criteria are the conditions under which a policy or a profile entry applies to a call.
type criteria struct {
	constraints []constraint
	window      *timeWindow
	predicates  []predicate // on the arguments
	groups      []string    // the names of the condition groups present
}

// groupKeys lists the selector keys that each condition group accepts. Their plural forms are accepted too.
var groupKeys = map[string][]string{
	"actor":           {"actorType", "agentId", "userId", "groupId", "tokenId"},
	"context":         {"projectId", "routineId", "issueId"},
	"credentialScope": {"applicationId", "connectionId", "catalogEntryId", "applicationKey", "providerType"},
	"trustBoundary":   {"providerType", "applicationKey"},
}

// booleanConditions maps each boolean condition to the constraint that it adds when true.
var booleanConditions = map[string]constraint{
	"context.requireIssue":            {attribute: issueID},
	"context.requireProject":          {attribute: projectID},
	"context.requireRoutine":          {attribute: routineID},
	"trustBoundary.remoteHttpOnly":    {attribute: providerType, values: []string{"mcp_remote_http"}},
	"trustBoundary.paperclipSelfOnly": {attribute: providerType, values: []string{"paperclip_self"}},
}

// ValidateConditions returns an error if the engine cannot compile the conditions in raw.
func ValidateConditions(raw jsontext.Value) error {
	_, err := parseConditions(raw, newFieldTree())
	return err
}

func parseConditions(raw jsontext.Value, fields *fieldTree) (criteria, error) {
	var c criteria
	if jsonapi.IsNull(raw) {
		return c, nil
	}
	err := forEachKeyNonEmpty("conditions", raw, func(path, group string, value jsontext.Value) (err error) {
		c.groups = append(c.groups, group)
		switch {
		case group == "arguments", group == "args":
			predicates, err := parsePredicates(path, value, fields)
			c.predicates = append(c.predicates, predicates...)
			return err
		case group == "expression":
			p, err := parseExpression(path, value)
			c.predicates = append(c.predicates, p)
			return err
		case group == "timeWindow":
			c.window, err = parseTimeWindow(path, value)
			return err
		case group == "risk":
			return forEachKeyNonEmpty(path, value, c.addRisk)
		case groupKeys[group] == nil:
			return newUnknownKeyError(path)
		}
		return forEachKeyNonEmpty(path, value, func(path, key string, value jsontext.Value) error {
			return c.addKey(path, group, key, value)
		})
	})
	return c, err
}

func (c *criteria) addKey(path, group, key string, raw jsontext.Value) error {
	if added, isBoolean := booleanConditions[group+"."+key]; isBoolean {
		enabled, err := readBool(path, raw)
		if enabled {
			c.constraints = append(c.constraints, newConstraint(path, added.attribute, added.values...))
		}
		return err
	}
	if !slices.Contains(groupKeys[group], strings.TrimSuffix(key, "s")) {
		return newUnknownKeyError(path)
	}
	added, err := parseConstraint(path, key, raw)
	c.constraints = append(c.constraints, added)
	return err
}

// addRisk compiles a risk condition into a constraint that lists the matching levels.
func (c *criteria) addRisk(path, key string, raw jsontext.Value) error {
	var matchesRisk func(Risk) bool
	switch key {
	case "levels":
		listed, err := parseConstraint(path, "riskLevels", raw)
		if err != nil {
			return err
		}
		matchesRisk = func(r Risk) bool { return listed.accepts(string(r)) }
	case "max":
		maxLevel, err := parseConstraint(path, "riskLevel", raw)
		if err != nil {
			return err
		}
		matchesRisk = func(r Risk) bool { return r.getRank() <= Risk(maxLevel.values[0]).getRank() }
	case "isWrite", "isDestructive":
		expected, err := readBool(path, raw)
		if err != nil {
			return err
		}
		hasProperty := map[string]func(Risk) bool{"isWrite": Risk.IsWrite, "isDestructive": Risk.IsDestructive}[key]
		matchesRisk = func(r Risk) bool { return hasProperty(r) == expected }
	default:
		return apierror.InvalidField(path, "is not one of levels, max, isWrite, isDestructive")
	}
	c.constraints = append(c.constraints, newConstraint(path, riskLevel, listRiskNames(matchesRisk)...))
	return nil
}

// matchesAttributes reports whether the constraints and the time window match. It ignores the predicates.
func (c *criteria) matchesAttributes(attributes *callAttributes) bool {
	return findUnmetConstraint(c.constraints, attributes) == nil && c.window.contains(attributes.now)
}

// matchArguments evaluates the predicates, and returns the one that is mismatched or indeterminate, if any. A mismatch takes
// precedence, since the rule then does not apply whatever the indeterminate predicate's result.
func (c *criteria) matchArguments(args argumentSource) (matchResult, *predicate) {
	result, failedPredicate := matched, (*predicate)(nil)
	for i := range c.predicates {
		switch match, p := c.predicates[i].match(args); match {
		case mismatched:
			return mismatched, p
		case indeterminate:
			result, failedPredicate = indeterminate, p
		}
	}
	return result, failedPredicate
}

// ListConditionKeys returns the valid keys of selectors and of each condition group, for editor completion.
func ListConditionKeys() (selectors []string, conditions map[string][]string) {
	addPlurals := func(keys []string) (withPlurals []string) {
		for _, key := range keys {
			withPlurals = append(withPlurals, key, key+"s")
		}
		return withPlurals
	}
	conditions = map[string][]string{
		"arguments":  operatorKeys,
		"expression": nil,
		"risk":       {"levels", "max", "isWrite", "isDestructive"},
		"timeWindow": {"startAt", "endAt", "startHourUtc", "endHourUtc", "daysOfWeekUtc"},
	}
	for group, keys := range groupKeys {
		conditions[group] = addPlurals(keys)
	}
	for _, path := range slices.Sorted(maps.Keys(booleanConditions)) {
		group, key, _ := strings.Cut(path, ".")
		conditions[group] = append(conditions[group], key)
	}
	return addPlurals(attributeKeys[:]), conditions
}
