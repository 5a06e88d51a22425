package bypass

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
)

var (
	// positionalList matches the lists whose elements have different meanings, such as a program and its arguments.
	positionalList = regexp.MustCompile(`(?i)\.(argv|args|arguments|cmd|command|params|parameters)$`)
	// itemVariable matches a use of the variable that a rewrite would shadow.
	itemVariable = regexp.MustCompile(`(^|[^.\w])item\b`)
)

// rewriteListIndex converts a test of one element of an argument to a test of every element.
func (r *rewriter) rewriteListIndex(e ast.Expr, allows bool) (Kind, string) {
	if itemVariable.MatchString(formatExpression(e)) {
		return "", ""
	}
	e = ast.NewExprFactory().CopyExpr(e)
	var list, element string
	for _, index := range listCalls(e, operators.Index) {
		operands := index.AsCall().Args()
		_, isConstant := operands[1].AsLiteral().(types.Int)
		source := formatExpression(operands[0])
		if list == "" && isConstant && strings.HasPrefix(source, "args") && !strings.Contains(source, "(") && !positionalList.MatchString(source) && !slices.Contains(r.sizedLists, source) {
			list, element = source, formatExpression(index)
		}
		if formatExpression(index) == element {
			index.SetKindCase(parseExpression("item"))
		}
	}
	if list == "" || len(listCalls(e, operators.Has)) > 0 {
		return "", ""
	}
	if !allows {
		return ListIndex, fmt.Sprintf("%s.exists(item, %s)", list, formatExpression(e))
	}
	if operand, domain := parseDomainTest(e); operand == "item" {
		return ListIndex, r.formatDomainTest(list, domain)
	}
	return ListIndex, fmt.Sprintf("size(%s) > 0 && %[1]s.all(item, %s)", list, formatExpression(e))
}

// listSizedLists returns the operands of size() in e, except where it is compared with 0. An expression that bounds a list's size can test each index.
func listSizedLists(e ast.Expr) (lists []string) {
	source := formatExpression(e)
	for _, size := range listCalls(e, overloads.Size) {
		call := size.AsCall()
		switch {
		case strings.Contains(source, formatExpression(size)+" > 0"):
		case call.IsMemberFunction():
			lists = append(lists, formatExpression(call.Target()))
		case len(call.Args()) == 1:
			lists = append(lists, formatExpression(call.Args()[0]))
		}
	}
	return lists
}
