// Package bypass finds the conditions that a caller can evade by its choice of arguments, and rewrites them to expressions that parse the arguments.
package bypass

import (
	"math"
	"slices"

	"cel.dev/cel-go/common"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/parser"
)

// Kind is a bypassable form. Its value is the code of the warning.
type Kind string

const (
	PathPrefix Kind = "bypassable_path_prefix"
	SQLPattern Kind = "bypassable_sql_pattern"
	ListIndex  Kind = "bypassable_list_index"
	Recipients Kind = "bypassable_recipients"
)

// Describe returns a clause that says how a caller evades the form.
func (k Kind) Describe() string {
	switch k {
	case PathPrefix:
		return `compares the text of a path, so a path that contains ".." bypasses it`
	case SQLPattern:
		return `compares the text of SQL, so a second statement, as in "SELECT 1; DELETE FROM t", bypasses it`
	case Recipients:
		return "does not test every recipient, so a second address in the same string, or one in cc or bcc, bypasses it"
	default:
		return "tests one element of a list, so another element, such as a second recipient, bypasses it"
	}
}

// Options describes the rule that contains an expression.
type Options struct {
	// Allows is true if a match allows the call, and false if a match restricts it.
	Allows bool
	// IsDeclared reports whether the rule's tools declare a top-level argument.
	IsDeclared func(name string) bool
}

// Rewrite returns the bypassable forms in the CEL expression source, and an expression in which all are replaced.
// It returns no kinds if there are none, or if source does not parse.
func Rewrite(source string, options Options) (kinds []Kind, rewritten string) {
	tree := parseExpression(source)
	if tree == nil {
		return nil, ""
	}
	r := rewriter{isDeclared: options.IsDeclared, sizedLists: listSizedLists(tree), source: source}
	r.visitCondition(tree, options.Allows)
	if r.kinds == nil {
		return nil, ""
	}
	flattenNegatedCalls(tree)
	slices.Sort(r.kinds)
	return slices.Compact(r.kinds), formatExpression(tree)
}

type rewriter struct {
	isDeclared func(name string) bool
	sizedLists []string // the operands of size()
	source     string
	kinds      []Kind
}

// visitCondition rewrites the boolean expression e in place. allows is true if the call is less restricted when e is true.
func (r *rewriter) visitCondition(e ast.Expr, allows bool) {
	if e.Kind() == ast.CallKind {
		switch call := e.AsCall(); call.FunctionName() {
		case operators.LogicalNot:
			r.visitCondition(call.Args()[0], !allows)
			return
		case operators.LogicalAnd, operators.LogicalOr:
			for _, operand := range call.Args() {
				r.visitCondition(operand, allows)
			}
			return
		case operators.All, operators.Exists:
			if len(call.Args()) == 2 {
				r.visitCondition(call.Args()[1], allows)
			}
			return
		}
	}
	for _, rewrite := range []func(ast.Expr, bool) (Kind, string){r.rewriteListIndex, r.rewriteRecipientTest, rewritePathTest, rewriteSQLTest} {
		if kind, replacement := rewrite(e, allows); replacement != "" {
			if parsed := parseExpression(replacement); parsed != nil {
				r.kinds = append(r.kinds, kind)
				e.SetKindCase(parsed)
				r.visitCondition(e, allows) // the test of an element may be bypassable too
			}
			return
		}
	}
}

// parseExpression returns nil if source is invalid. It expands no macros, so that has, all and exists remain calls and can be formatted.
func parseExpression(source string) ast.Expr {
	p, err := parser.NewParser(parser.EnableOptionalSyntax(true))
	if err != nil {
		return nil
	}
	tree, issues := p.Parse(common.NewTextSource(source))
	if len(issues.GetErrors()) > 0 {
		return nil
	}
	return tree.Expr()
}

// formatExpression returns e on one line.
func formatExpression(e ast.Expr) string {
	source, _ := parser.Unparse(e, ast.NewSourceInfo(nil), parser.WrapOnColumn(math.MaxInt32)) // fails only for an expanded macro
	return source
}

// flattenNegatedCalls replaces each negated method call with an identifier that has its text, because the formatter would parenthesize the call.
func flattenNegatedCalls(e ast.Expr) {
	for _, negation := range listCalls(e, operators.LogicalNot) {
		if operand := negation.AsCall().Args()[0]; operand.Kind() == ast.CallKind && operand.AsCall().IsMemberFunction() {
			operand.SetKindCase(ast.NewExprFactory().NewIdent(operand.ID(), formatExpression(operand)))
		}
	}
}

// listCalls returns the calls of function in e, innermost first.
func listCalls(e ast.Expr, function string) (calls []ast.Expr) {
	ast.PostOrderVisit(e, ast.NewExprVisitor(func(node ast.Expr) {
		if node.Kind() == ast.CallKind && node.AsCall().FunctionName() == function {
			calls = append(calls, node)
		}
	}))
	return calls
}
