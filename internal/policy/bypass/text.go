package bypass

import (
	"fmt"
	"path"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"
)

// textTest is a call of matches, startsWith, endsWith or contains with a literal, converted to a regular expression.
type textTest struct {
	operand string // the source of the tested value, without calls that only trim it or change its letter case
	pattern string
}

var patternFormatsByFunction = map[string]string{"startsWith": "^%s", "endsWith": "%s$", "contains": "%s"}

// parseTextTest returns false unless e tests an unparsed value, such as args.path, against a literal.
func parseTextTest(e ast.Expr) (test textTest, ok bool) {
	if e.Kind() != ast.CallKind || !e.AsCall().IsMemberFunction() || len(e.AsCall().Args()) != 1 {
		return test, false
	}
	call := e.AsCall()
	literal, isString := call.Args()[0].AsLiteral().(types.String)
	if format := patternFormatsByFunction[call.FunctionName()]; format != "" {
		test.pattern = fmt.Sprintf(format, regexp.QuoteMeta(string(literal)))
	} else if call.FunctionName() == "matches" {
		test.pattern = strings.ReplaceAll(string(literal), `\/`, "/")
	}
	operand := call.Target()
	for operand.Kind() == ast.CallKind && operand.AsCall().IsMemberFunction() && slices.Contains([]string{"trim", "lowerAscii", "upperAscii"}, operand.AsCall().FunctionName()) {
		operand = operand.AsCall().Target()
	}
	test.operand = formatExpression(operand)
	return test, isString && test.pattern != "" && !strings.Contains(test.operand, "(")
}

var (
	// patternPreamble matches the flags, anchors, groups and white space before the first literal of a pattern.
	patternPreamble = regexp.MustCompile(`^(?:\(\?[a-zA-Z]*[:)]|[(^]|\\[Ab]|\\s[*+]| \*)*`)
	// directoryPattern matches a pattern that selects one directory and everything in it.
	directoryPattern = regexp.MustCompile(`^\^?((?:/(?:[\w -]|\\[.-])+)+)(?:/?(?:\.[*+]\$?)?|\((?:\?:)?(?:/\|\$|\$\|/)\)|\((?:\?:)?/\.\*\)\?\$)$`)
	pathOperand      = regexp.MustCompile(`(?i)path|file|dir`)
)

func rewritePathTest(e ast.Expr, allows bool) (Kind, string) {
	test, ok := parseTextTest(e)
	preamble := patternPreamble.FindString(test.pattern)
	isAnchored := strings.Contains(preamble, "^") || strings.Contains(preamble, `\A`)
	hasOnlySuffix := !isAnchored && strings.HasSuffix(test.pattern, "$")
	if !ok || !strings.HasPrefix(test.pattern[len(preamble):], "/") || hasOnlySuffix || !isAnchored && !pathOperand.MatchString(test.operand) {
		return "", ""
	}
	match := directoryPattern.FindStringSubmatch(test.pattern)
	switch {
	case match != nil && (isAnchored || allows):
		within := fmt.Sprintf("path.within(%s, %q)", test.operand, path.Clean(strings.ReplaceAll(match[1], `\`, "")))
		if allows {
			return PathPrefix, within
		}
		// A relative path may resolve to any directory.
		return PathPrefix, fmt.Sprintf(`!path.within(%s, "/") || %s`, test.operand, within)
	case test.pattern == "^/", !isAnchored, allows && !canMatchDotSegment(test.pattern):
		return "", ""
	default:
		return PathPrefix, fmt.Sprintf("path.clean(%s).matches(%q)", test.operand, test.pattern)
	}
}

// canMatchDotSegment reports whether pattern lacks an end anchor, or has a character class that contains ".".
func canMatchDotSegment(pattern string) bool {
	tree, err := syntax.Parse(pattern, syntax.Perl)
	return err == nil && (!strings.HasSuffix(pattern, "$") || hasDotInClass(tree))
}

func hasDotInClass(re *syntax.Regexp) bool {
	for bounds := range slices.Chunk(re.Rune, 2) {
		if re.Op == syntax.OpCharClass && bounds[0] <= '.' && '.' <= bounds[1] {
			return true
		}
	}
	return re.Op == syntax.OpAnyChar || re.Op == syntax.OpAnyCharNotNL || slices.ContainsFunc(re.Sub, hasDotInClass)
}

var (
	sqlOperand      = regexp.MustCompile(`(?i)sql|query|statement`)
	sqlReadKeyword  = regexp.MustCompile(`(?i)^(select|with|show|explain)\b`)
	sqlWriteKeyword = regexp.MustCompile(`(?i)^(insert|update|delete|drop|alter|truncate|create)\b`)
)

func rewriteSQLTest(e ast.Expr, allows bool) (Kind, string) {
	test, ok := parseTextTest(e)
	text := test.pattern[len(patternPreamble.FindString(test.pattern)):]
	switch isSQL := sqlOperand.MatchString(test.operand); {
	case ok && (isSQL && sqlReadKeyword.MatchString(text) || strings.HasPrefix(text, "SELECT")):
		return SQLPattern, "sql.isReadOnly(" + test.operand + ")"
	case ok && isSQL && !allows && sqlWriteKeyword.MatchString(text):
		return SQLPattern, "!sql.isReadOnly(" + test.operand + ")"
	default:
		return "", ""
	}
}
