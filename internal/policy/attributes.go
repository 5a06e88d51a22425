package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"slices"
	"strings"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// attribute is a property of a call, other than its arguments, that a rule can select.
type attribute uint8

const (
	actorType attribute = iota
	agentID
	userID
	groupID // has one value for each of the user's groups
	tokenID
	projectID
	routineID
	issueID
	gatewayID
	applicationID // the first tool attribute; the preceding ones are caller attributes
	connectionID
	catalogEntryID
	applicationKey
	providerType
	riskLevel
	toolName // must be last, because a tool has three names
	attributeCount
)

var attributeKeys = [attributeCount]string{
	"actorType", "agentId", "userId", "groupId", "tokenId", "projectId", "routineId", "issueId", "gatewayId",
	"applicationId", "connectionId", "catalogEntryId", "applicationKey", "providerType", "riskLevel", "toolName",
}

func (a attribute) String() string { return attributeKeys[a] }

func (a attribute) isID() bool { return strings.HasSuffix(a.String(), "Id") }

// callAttributes contains a call's attribute values and its time.
type callAttributes struct {
	values [attributeCount + 2]string
	groups *Groups
	now    time.Time
}

func (f *callAttributes) setCaller(c *Caller) {
	f.values[actorType] = c.ActorType
	f.values[agentID] = string(c.AgentID)
	f.values[userID] = string(c.UserID)
	f.groups = c.Groups
	f.values[tokenID] = string(c.TokenID)
	f.values[projectID] = string(c.ProjectID)
	f.values[routineID] = string(c.RoutineID)
	f.values[issueID] = string(c.IssueID)
	if c.Gateway != nil {
		f.values[gatewayID] = string(c.Gateway.ID)
	}
}

func (f *callAttributes) setTool(t *Tool) {
	f.values[applicationID] = string(t.ApplicationID)
	f.values[connectionID] = string(t.ConnectionID)
	f.values[catalogEntryID] = string(t.EntryID)
	f.values[applicationKey] = t.ApplicationKey
	f.values[providerType] = t.ProviderType
	f.values[riskLevel] = string(t.Risk)
	f.values[toolName], f.values[toolName+1], f.values[toolName+2] = t.Name, t.GatewayName, t.Scope
}

func (f *callAttributes) getValues(a attribute) []string {
	switch a {
	case toolName:
		return f.values[toolName:]
	case groupID:
		return f.groups.listIDs()
	default:
		return f.values[a : a+1]
	}
}

// constraint requires an attribute to equal one of values.
type constraint struct {
	attribute attribute
	values    []string // sorted; nil accepts any non-empty value
	source    string   // its JSON path in the rule, such as "selectors.agentIds"
}

func newConstraint(source string, a attribute, values ...string) constraint {
	slices.Sort(values)
	return constraint{attribute: a, values: values, source: source}
}

func (c *constraint) isSatisfied(attributes *callAttributes) bool {
	return slices.ContainsFunc(attributes.getValues(c.attribute), c.accepts)
}

func (c *constraint) accepts(value string) bool {
	_, found := slices.BinarySearch(c.values, value)
	return found || c.values == nil && value != ""
}

// findUnmetConstraint returns the first constraint that is not satisfied, or nil.
func findUnmetConstraint(constraints []constraint, attributes *callAttributes) *constraint {
	for i := range constraints {
		if !constraints[i].isSatisfied(attributes) {
			return &constraints[i]
		}
	}
	return nil
}

var actorTypes = []string{ActorAgent, ActorUser, ActorSystem, "plugin"}

// parseSelectors parses a policy's selectors. On error it also returns the valid ones, which limit the calls that the invalid policy denies.
func parseSelectors(raw jsontext.Value) ([]constraint, error) {
	var constraints []constraint
	err := forEachKey("selectors", jsonapi.CoalesceObject(raw), func(path, key string, value jsontext.Value) error {
		c, err := parseConstraint(path, key, value)
		if err == nil {
			constraints = append(constraints, c)
		}
		return err
	})
	return constraints, err
}

// parseConstraint parses a key such as agentId or agentIds, and rejects a value that is invalid for the attribute.
func parseConstraint(path, key string, raw jsontext.Value) (constraint, error) {
	c, err := readConstraint(path, key, raw)
	for _, value := range c.values {
		err = cmp.Or(err, validateValue(path, c.attribute, value))
	}
	return c, err
}

func readConstraint(path, key string, raw jsontext.Value) (constraint, error) {
	singular, plural := strings.CutSuffix(key, "s")
	index := slices.Index(attributeKeys[:], singular)
	if index < 0 {
		return constraint{}, newUnknownKeyError(path)
	}
	values, err := readStrings(path, raw, plural)
	if attribute(index).isID() {
		for i := range values {
			values[i] = strings.ToLower(values[i])
		}
	}
	return newConstraint(path, attribute(index), values...), err
}

func validateValue(path string, a attribute, value string) error {
	switch {
	case a == actorType && !slices.Contains(actorTypes, value):
		return apierror.InvalidField(path, "must be one of "+strings.Join(actorTypes, ", "))
	case a == riskLevel && !slices.Contains(riskLevels, Risk(value)):
		return apierror.InvalidField(path, "must be one of "+strings.Join(listRiskNames(func(Risk) bool { return true }), ", "))
	case a.isID():
		if _, err := ids.Parse(value); err != nil {
			return apierror.InvalidField(path, "must be a UUID")
		}
	}
	return nil
}

func listRiskNames(include func(Risk) bool) []string {
	names := []string{}
	for _, risk := range riskLevels {
		if include(risk) {
			names = append(names, string(risk))
		}
	}
	return names
}
