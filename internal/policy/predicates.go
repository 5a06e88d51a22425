package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/policy/expression"
)

const (
	maxPathLength    = 120
	maxListLength    = 100
	maxPatternLength = 256
)

// matchResult is the three-valued result of a predicate.
type matchResult uint8

const (
	mismatched matchResult = iota
	matched
	indeterminate // the field differs in type or letter case, which the upstream may still accept
)

func toMatchResult(match bool) matchResult {
	if match {
		return matched
	}
	return mismatched
}

func (t matchResult) negate() matchResult {
	return [...]matchResult{mismatched: matched, matched: mismatched, indeterminate: indeterminate}[t]
}

type operator uint8

const (
	fieldEquals operator = iota
	fieldNotEquals
	fieldIn
	fieldMatches
	fieldGreaterThan
	fieldLessThan
	fieldExists
	fieldAbsent
	expressionHolds // conditions.expression, which has no key in operatorKeys
)

var operatorKeys = []string{
	"fieldEquals", "fieldNotEquals", "fieldIn", "fieldMatches", "fieldGreaterThan", "fieldLessThan", "fieldExists", "fieldAbsent",
}

// predicate is one condition on one field of the arguments, or an expression.
type predicate struct {
	operator operator
	field    *field // nil for an expression
	program  *expression.Program
	err      error // set in the copy that matchArguments returns for an expression that failed
	operands []*value
	pattern  *regexp.Regexp
	text     string // for traces, such as `amount fieldLessThan 100`
}

// match returns p's result, and the predicate to report for it.
func (p *predicate) match(args argumentSource) (matchResult, *predicate) {
	if p.operator != expressionHolds {
		return p.evaluate(args), p
	}
	holds, err := args.evaluateCondition(p.program)
	if err != nil {
		return indeterminate, &predicate{operator: expressionHolds, text: p.text, err: err}
	}
	return toMatchResult(holds), p
}

func (p *predicate) evaluate(args argumentSource) matchResult {
	found := args.findValue(p.field)
	switch {
	case found == ambiguousValue:
		return indeterminate
	case p.operator == fieldExists:
		return toMatchResult(found != nil)
	case p.operator == fieldAbsent:
		return toMatchResult(found == nil)
	case found == nil:
		return toMatchResult(p.operator == fieldNotEquals)
	case p.operator == fieldEquals, p.operator == fieldIn:
		return found.matchAny(p.operands)
	case p.operator == fieldNotEquals:
		return found.matchAny(p.operands).negate()
	case found.kind != p.operands[0].kind:
		return indeterminate
	case p.operator == fieldMatches:
		return toMatchResult(args.matchesPattern(p, found))
	case p.operator == fieldGreaterThan:
		return toMatchResult(found.number.compare(&p.operands[0].number) > 0)
	default:
		return toMatchResult(found.number.compare(&p.operands[0].number) < 0)
	}
}

// parsePredicates parses the "arguments" condition group.
func parsePredicates(path string, raw jsontext.Value, fields *fieldTree) ([]predicate, error) {
	var predicates []predicate
	err := forEachKeyNonEmpty(path, raw, func(path, key string, operands jsontext.Value) error {
		index := slices.Index(operatorKeys, key)
		if index < 0 {
			return apierror.InvalidField(path, "is not one of "+strings.Join(operatorKeys, ", "))
		}
		add := func(path, name string, operand jsontext.Value) error {
			if utf8.RuneCountInString(name) > maxPathLength || slices.Contains(strings.Split(strings.TrimSpace(name), "."), "") {
				return apierror.InvalidField(path, fmt.Sprintf("must name a field by a path such as to.0.address, of at most %d characters", maxPathLength))
			}
			p := predicate{operator: operator(index), field: fields.add(name), text: strings.TrimSpace(fmt.Sprintf("%s %s %s", name, key, []byte(operand)))}
			err := p.setOperand(path, operand)
			predicates = append(predicates, p)
			return err
		}
		if operator(index) < fieldExists {
			return forEachKeyNonEmpty(path, operands, add)
		}
		names, err := readStrings(path, operands, true)
		for _, name := range names {
			err = cmp.Or(err, add(path, name, nil))
		}
		return err
	})
	return predicates, err
}

func (p *predicate) setOperand(path string, raw jsontext.Value) (err error) {
	items := []jsontext.Value{raw}
	switch p.operator {
	case fieldExists, fieldAbsent:
		return nil
	case fieldIn:
		items, err = readList(path, raw, maxListLength)
	case fieldMatches:
		p.pattern, err = parsePattern(path, raw)
	case fieldGreaterThan, fieldLessThan:
		if raw.Kind() != kindNumber {
			err = apierror.InvalidField(path, "must be a number")
		}
	}
	for _, item := range items {
		operand := newValue(item)
		if max(operand.number.magnitude, -operand.number.magnitude) > maxRuleMagnitude {
			return apierror.InvalidField(path, fmt.Sprintf("must have an exponent within ±%d", maxRuleMagnitude))
		}
		p.operands = append(p.operands, operand)
	}
	return err
}

var (
	errUnsafePattern     = apierror.Unprocessable("Tool policy fieldMatches includes an unsafe regular expression")
	backreferencePattern = regexp.MustCompile(`^\\[1-9k]`)
)

func parsePattern(path string, raw jsontext.Value) (*regexp.Regexp, error) {
	literal, err := readStrings(path, raw, false)
	if err != nil {
		return nil, err
	}
	if utf8.RuneCountInString(literal[0]) > maxPatternLength {
		return nil, errUnsafePattern
	}
	tree, err := syntax.Parse(literal[0], syntax.Perl)
	invalid, _ := errors.AsType[*syntax.Error](err)
	switch {
	case invalid != nil && backreferencePattern.MatchString(invalid.Expr), err == nil && hasNestedRepetition(tree, false):
		return nil, errUnsafePattern
	case err != nil:
		return nil, apierror.Unprocessable("%s is not a valid regular expression: %v", path, err)
	}
	return regexp.Compile(literal[0])
}

// hasNestedRepetition reports whether an unbounded repetition is itself repeated, as in (a+)+.
func hasNestedRepetition(re *syntax.Regexp, repeated bool) bool {
	unbounded := re.Op == syntax.OpStar || re.Op == syntax.OpPlus || re.Op == syntax.OpRepeat && re.Max < 0
	return unbounded && repeated || slices.ContainsFunc(re.Sub, func(sub *syntax.Regexp) bool {
		return hasNestedRepetition(sub, repeated || unbounded || re.Op == syntax.OpRepeat)
	})
}
