package policy

import (
	"encoding/json/v2"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy/bypass"
)

// CheckBypasses returns a warning, whose message lacks the subject, for each bypassable form in the policy's conditions.
// isDeclared reports whether the policy's tools declare a top-level argument.
func (p Policy) CheckBypasses(isDeclared func(name string) bool) (warnings []Warning) {
	for _, condition := range p.listArgumentConditions() {
		kinds, replacement := bypass.Rewrite(condition.source, bypass.Options{Allows: p.Type == TypeAllow, IsDeclared: isDeclared})
		for _, kind := range kinds {
			warnings = append(warnings, Warning{
				Code: string(kind), Expression: replacement,
				Message: fmt.Sprintf("can be bypassed: %s %s. Replace it with this expression: %s", condition.label, kind.Describe(), replacement),
			})
		}
	}
	return warnings
}

// argumentCondition is a condition on the arguments.
type argumentCondition struct {
	label  string // identifies the condition in a message
	source string // in CEL
}

var comparisonFormats = map[operator]string{
	fieldEquals: "%s == %s", fieldNotEquals: "%s != %s", fieldIn: "%s in [%s]", fieldMatches: "%s.matches(%s)", fieldGreaterThan: "%s > %s", fieldLessThan: "%s < %s",
}

// listArgumentConditions returns conditions.expression, and the translation of each predicate that compares a field.
// It omits a predicate on a list's element if another predicate requires the next element to be absent.
func (p Policy) listArgumentConditions() (conditions []argumentCondition) {
	if jsonapi.IsNull(p.Conditions) {
		return nil
	}
	predicates := compileRule(&Policy{Type: TypeAllow, Conditions: p.Conditions}, newFieldTree()).predicates
	for _, condition := range predicates {
		if comparisonFormats[condition.operator] != "" && !slices.ContainsFunc(predicates, condition.isBoundedBy) {
			label := fmt.Sprintf("its condition %s on %q", operatorKeys[condition.operator], condition.field.path)
			conditions = append(conditions, argumentCondition{label, condition.formatExpression()})
		}
	}
	var stored struct {
		Expression string `json:"expression"`
	}
	if json.Unmarshal(p.Conditions, &stored) == nil && stored.Expression != "" {
		conditions = append(conditions, argumentCondition{"its expression", stored.Expression})
	}
	return conditions
}

// isBoundedBy reports whether p tests the element 0 of a list, and other requires the element 1 to be absent.
func (p *predicate) isBoundedBy(other predicate) bool {
	list, _, hasIndex := strings.Cut(p.field.path+".", ".0.")
	return hasIndex && other.operator == fieldAbsent && other.field.path == list+".1"
}

var identifierPattern = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// formatExpression translates a comparison. The result tests the presence of each key up to the first index, because an absent key is an error in CEL.
func (p *predicate) formatExpression() string {
	reference, hasIndex := "args", false
	var presenceTests, operands []string
	for name := range strings.SplitSeq(p.field.path, ".") {
		presenceTest := fmt.Sprintf("%q in %s", name, reference)
		if _, err := strconv.ParseUint(name, 10, 31); err == nil && reference != "args" {
			reference, hasIndex = reference+"["+name+"]", true
		} else if identifierPattern.MatchString(name) && !slices.Contains([]string{"in", "null", "true", "false"}, name) {
			reference += "." + name
			presenceTest = "has(" + reference + ")"
		} else {
			reference += "[" + strconv.Quote(name) + "]"
		}
		if !hasIndex {
			presenceTests = append(presenceTests, presenceTest)
		}
	}
	for _, operand := range p.operands {
		if operand.kind == kindString {
			operands = append(operands, strconv.Quote(operand.text))
		} else {
			operands = append(operands, string(operand.raw))
		}
	}
	isPresent, comparison := strings.Join(presenceTests, " && "), fmt.Sprintf(comparisonFormats[p.operator], reference, strings.Join(operands, ", "))
	if p.operator == fieldNotEquals {
		return "!(" + isPresent + ") || " + comparison
	}
	return isPresent + " && " + comparison
}
