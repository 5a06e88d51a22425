package console

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"strings"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// policyForm is the data of the policy form. Selectors and conditions without a dedicated control remain JSON, so that saving preserves them.
type policyForm struct {
	rules.Policy
	AgentIDs, GroupIDs, ConnectionIDs []ids.UUID
	ToolNames, Risks                  []string
	ArgumentConditions                []argumentCondition
	OtherSelectors, OtherConditions   map[string]jsontext.Value
	Settings                          policySettings
	Expression                        string
	Templates                         []rules.Template // set for a new policy
	Warnings                          []policy.Warning
	ShadowReport                      *reporting.ShadowReport
	BudgetUsage                       *rules.BudgetUsage
}

// GetVersion identifies the stored fields, so that saving the form fails if they have changed.
func (f policyForm) GetVersion() string { return jsonapi.HashContent(f.PolicyFields) }

// argumentCondition is one condition row of the form. Value is JSON, or an unquoted string.
type argumentCondition struct{ Field, Operator, Value string }

var labelsByOperator = map[string]string{
	"fieldEquals": "is", "fieldNotEquals": "is not", "fieldIn": "is one of", "fieldMatches": "matches",
	"fieldGreaterThan": "is more than", "fieldLessThan": "is less than", "fieldExists": "is present", "fieldAbsent": "is absent",
}

func (argumentCondition) ListOperators() map[string]string { return labelsByOperator }

// NewCondition returns the row that "Add a condition" copies.
func (policyForm) NewCondition() argumentCondition { return argumentCondition{Operator: "fieldEquals"} }

// newPolicyForm returns the defaults of a new policy: require approval, only for calls that would otherwise be allowed.
func newPolicyForm() policyForm {
	form := policyForm{Settings: policySettings{OnlyIfAllowed: true}}
	form.SetDefaults()
	form.PolicyType = policy.TypeRequireApproval
	return form
}

func buildPolicyForm(p rules.Policy) policyForm {
	form := policyForm{Policy: p, OtherSelectors: parseObjectMembers(p.Selectors)}
	form.AgentIDs, form.ConnectionIDs = extractSelector[ids.UUID](form.OtherSelectors, "agentId"), extractSelector[ids.UUID](form.OtherSelectors, "connectionId")
	form.GroupIDs = extractSelector[ids.UUID](form.OtherSelectors, "groupId")
	form.ToolNames, form.Risks = extractSelector[string](form.OtherSelectors, "toolName"), extractSelector[string](form.OtherSelectors, "riskLevel")
	form.ArgumentConditions, form.OtherConditions = splitConditions(p.Conditions)
	form.Expression, form.Settings = jsonapi.GetString(form.OtherConditions["expression"]), parsePolicySettings(p.PolicyFields)
	delete(form.OtherConditions, "expression")
	return form
}

// extractSelector removes key from selectors and returns its values. It prefers the plural key if both exist.
func extractSelector[T any](selectors map[string]jsontext.Value, key string) []T {
	if selectors[key+"s"] != nil {
		key += "s"
	}
	values := parseValueList[T](selectors[key])
	if values != nil {
		delete(selectors, key)
	}
	return values
}

// splitConditions returns the argument conditions as rows, and the other condition groups unchanged.
func splitConditions(conditions jsontext.Value) (argumentConditions []argumentCondition, remaining map[string]jsontext.Value) {
	remaining = parseObjectMembers(conditions)
	for _, name := range []string{"arguments", "args"} {
		group := parseObjectMembers(remaining[name])
		delete(remaining, name)
		for _, operator := range slices.Sorted(maps.Keys(group)) {
			for _, field := range parseValueList[string](group[operator]) {
				argumentConditions = append(argumentConditions, argumentCondition{Field: field, Operator: operator})
			}
			values := parseObjectMembers(group[operator])
			for _, field := range slices.Sorted(maps.Keys(values)) {
				argumentConditions = append(argumentConditions, argumentCondition{field, operator, formatConditionValue(values[field])})
			}
		}
	}
	return argumentConditions, remaining
}

// formatConditionValue returns value as input text: a string without quotes if that is unambiguous, and otherwise JSON.
func formatConditionValue(value jsontext.Value) string {
	var text string
	if json.Unmarshal(value, &text) == nil && text != "" && text == strings.Join(strings.Fields(text), " ") && !jsontext.Value(text).IsValid() {
		return text
	}
	return string(jsonapi.MustMarshal(value))
}

// parseConditionValue reads a row's value. Text such as 12345 or true is a string if field accepts a string and not the other type.
func parseConditionValue(operator, text string, field toolschema.Field) any {
	raw := jsontext.Value(strings.TrimSpace(text))
	isEquality := operator == "fieldEquals" || operator == "fieldNotEquals"
	switch {
	case operator == "fieldIn" && (!raw.IsValid() || raw.Kind() != '['):
		var items []any
		for item := range strings.SplitSeq(text, ",") {
			items = append(items, parseConditionValue("fieldEquals", item, field))
		}
		return items
	case !raw.IsValid(), operator == "fieldMatches" && raw.Kind() != '"':
		return string(raw)
	case isEquality && !jsonapi.IsNull(raw) && !field.Accepts(raw) && slices.Contains(field.Types, "string"):
		return string(raw)
	default:
		return raw
	}
}

// addPolicyConditions adds the condition rows to form, and sets blank JSON fields to null.
// A value is converted to the type that the selected tools declare, unless its row is in storedConditions.
func addPolicyConditions(rc *requestContext, form formFields, storedConditions []argumentCondition) error {
	snap, err := rc.loadSnapshot()
	if err != nil {
		return err
	}
	findField := rules.NewFieldLookup(snap.Catalog.Entries, form.toPolicyFields())
	posted := rc.Gin.Request.PostForm
	names, operators, values := posted["_field"], posted["_operator"], posted["_value"]
	if len(operators) != len(names) || len(values) != len(names) {
		return apierror.BadRequest("Each condition needs a field, an operator and a value")
	}
	seen, fieldsByOperator := map[argumentCondition]bool{}, map[string][]string{}
	for i, name := range names {
		row := argumentCondition{Field: strings.TrimSpace(name), Operator: operators[i]}
		switch {
		case row.Field == "":
			return apierror.InvalidField("conditions.arguments", "must each have a field")
		case seen[row]:
			return apierror.InvalidField("conditions.arguments", "have two conditions on "+row.Field+" with the same operator")
		case row.Operator == "fieldExists" || row.Operator == "fieldAbsent":
			fieldsByOperator[row.Operator] = append(fieldsByOperator[row.Operator], row.Field)
			form.set([]string{"conditions", "arguments", row.Operator}, fieldsByOperator[row.Operator])
		default:
			var field toolschema.Field
			if !slices.Contains(storedConditions, argumentCondition{name, row.Operator, values[i]}) {
				field = findField(row.Field)
			}
			form.set([]string{"conditions", "arguments", row.Operator, row.Field}, parseConditionValue(row.Operator, values[i], field))
		}
		seen[row] = true
	}
	for _, key := range []string{"selectors", "conditions", "config"} {
		if _, isPresent := form[key]; !isPresent {
			form[key] = nil
		}
	}
	return nil
}

// restoreUnchangedFields removes from form each field that the user did not edit.
// The form re-encodes what it shows (toolName as toolNames, for example), so it compares the controls' values and not the JSON.
func (f policyForm) restoreUnchangedFields(form formFields) {
	form.restoreNameAndDescription(f.Name, f.Description)
	submitted := buildPolicyForm(rules.Policy{PolicyFields: form.toPolicyFields()})
	if submitted.hashSelectors() == f.hashSelectors() {
		delete(form, "selectors")
	}
	if submitted.hashConditions() == f.hashConditions() {
		delete(form, "conditions")
	}
	switch {
	case submitted.PolicyType != f.PolicyType:
	case submitted.Settings.hashControls(f.PolicyType) == f.Settings.hashControls(f.PolicyType):
		delete(form, "config")
	default:
		f.Settings.restoreUnchangedKeys(form, f.PolicyType, submitted.Settings)
	}
}

// toPolicyFields returns the form's type, selectors, conditions and config, without validating them.
func (f formFields) toPolicyFields() rules.PolicyFields {
	policyType, _ := f["policyType"].(string)
	return rules.PolicyFields{
		PolicyType: policyType, Selectors: jsonapi.MustMarshal(f["selectors"]), Conditions: jsonapi.MustMarshal(f["conditions"]), Config: jsonapi.MustMarshal(f["config"]),
	}
}

func toSortedSet[T cmp.Ordered](values []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(values)))
}

func (f policyForm) hashSelectors() string {
	tools := make([]string, len(f.ToolNames))
	for i, name := range f.ToolNames {
		tools[i] = normalizeInput(name)
	}
	return jsonapi.HashContent([]any{toSortedSet(f.AgentIDs), toSortedSet(f.GroupIDs), toSortedSet(f.ConnectionIDs), toSortedSet(tools), toSortedSet(f.Risks), f.OtherSelectors})
}

func (f policyForm) hashConditions() string {
	rows := make([]string, len(f.ArgumentConditions))
	for i, row := range f.ArgumentConditions {
		row.Field = normalizeInput(row.Field)
		rows[i] = jsonapi.HashContent(row)
	}
	return jsonapi.HashContent([]any{toSortedSet(rows), normalizeTextarea(f.Expression), f.OtherConditions})
}
