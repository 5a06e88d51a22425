package bypass

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"cel.dev/cel-go/common/ast"
)

var (
	// domainPattern matches a pattern that selects the addresses of one email domain.
	domainPattern = regexp.MustCompile(`^[^|@]*@((?:[\w-]+\\?\.)+[\w-]+)\$?$`)
	// recipientArgument matches the arguments that may contain several addresses in one string.
	recipientArgument = regexp.MustCompile(`^args\.(to|cc|bcc|recipients?)$`)
)

// rewriteRecipientTest converts a test of the text of a recipient argument, or a test of args.to without cc and bcc, to a test of every address.
func (r *rewriter) rewriteRecipientTest(e ast.Expr, allows bool) (Kind, string) {
	if !allows || e.Kind() != ast.CallKind {
		return "", ""
	}
	if operand, domain := parseDomainTest(e); recipientArgument.MatchString(operand) {
		return Recipients, r.formatDomainTest(operand, domain)
	}
	if call := e.AsCall(); call.FunctionName() == "allInDomain" && len(call.Args()) == 2 && formatExpression(call.Args()[0]) == "args.to" && r.listOmittedCopyFields() != nil {
		return Recipients, r.formatDomainTest("args.to", formatExpression(call.Args()[1]))
	}
	return "", ""
}

// parseDomainTest returns the sources of the operand and the domain of a test such as x.endsWith("@example.com"), or empty strings.
func parseDomainTest(e ast.Expr) (operand, domain string) {
	test, ok := parseTextTest(e)
	if match := domainPattern.FindStringSubmatch(test.pattern); ok && match != nil {
		return test.operand, strconv.Quote(strings.ReplaceAll(match[1], `\`, ""))
	}
	return "", ""
}

// formatDomainTest returns a call of email.allInDomain. If recipients is args.to, the call also tests the omitted copy fields.
func (r *rewriter) formatDomainTest(recipients, domain string) string {
	if omitted := r.listOmittedCopyFields(); recipients == "args.to" && omitted != nil {
		recipients = "[args.?to, args.?" + strings.Join(omitted, ", args.?") + "]"
	}
	return fmt.Sprintf("email.allInDomain(%s, %s)", recipients, domain)
}

// listOmittedCopyFields returns those of the arguments cc and bcc that the tools declare, and that the expression does not read.
func (r *rewriter) listOmittedCopyFields() (names []string) {
	for _, name := range []string{"cc", "bcc"} {
		if r.isDeclared(name) && !strings.Contains(r.source, "args."+name) && !strings.Contains(r.source, "args.?"+name) {
			names = append(names, name)
		}
	}
	return names
}
