package expression

import (
	"slices"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"

	"toolgate/internal/policy/shellscript"
	"toolgate/internal/policy/sqlquery"
)

// parsingNamespaces are the prefixes of the functions in this file.
var parsingNamespaces = []string{"path", "url", "email", "sql", "shell"}

// patternValidators validate the string literals in a function's second operand during compilation.
var patternValidators = map[string]func(string) error{
	"path.within":       discardResult(cleanAbsolutePath),
	"url.within":        discardResult(parseUnambiguousURL),
	"url.hasHost":       discardResult(parseHostPattern),
	"email.allInDomain": discardResult(parseHostPattern),
}

func discardResult[T any](parse func(string) (T, error)) func(string) error {
	return func(text string) error {
		_, err := parse(text)
		return err
	}
}

// declareFunctions returns the functions for paths, URLs, email addresses, SQL and shell scripts. adapter converts their results.
func declareFunctions(adapter types.Adapter) []cel.EnvOption {
	text, texts := cel.StringType, cel.ListType(cel.StringType)
	declare := func(name string, result *cel.Type, apply func([]ref.Val) (any, error), signatures ...[]*cel.Type) cel.EnvOption {
		binding := cel.FunctionBinding(func(operands ...ref.Val) ref.Val {
			value, err := apply(operands)
			if err != nil {
				return newErrorValue("%s: %v", name, err)
			}
			return adapter.NativeToValue(value)
		})
		var overloads []cel.FunctionOpt
		for _, operands := range signatures {
			overloads = append(overloads, cel.Overload(name+"_"+operands[len(operands)-1].String(), operands, result, binding))
		}
		return cel.Function(name, overloads...)
	}
	oneText, oneValue := []*cel.Type{text}, []*cel.Type{cel.DynType}
	textAndPatterns := [][]*cel.Type{{text, text}, {text, texts}}
	return []cel.EnvOption{
		declare("path.within", cel.BoolType, bindMatcher(cleanAbsolutePath, cleanAbsolutePath, containsPath), textAndPatterns...),
		declare("path.clean", text, bindParser(cleanPath), oneText),
		declare("path.base", text, bindParser(getBaseName), oneText),
		declare("path.ext", text, bindParser(getExtension), oneText),
		declare("path.resolve", text, func(operands []ref.Val) (any, error) {
			return resolvePath(getString(operands[0]), getString(operands[1]))
		}, []*cel.Type{text, text}),

		declare("url.parse", cel.ObjectType("expression.URL"), bindParser(parseURL), oneText),
		declare("url.hasHost", cel.BoolType, bindMatcher(parseURLHost, parseHostPattern, hostPattern.matchesHost), textAndPatterns...),
		declare("url.within", cel.BoolType, bindMatcher(parseUnambiguousURL, parseUnambiguousURL, (*URL).containsURL), textAndPatterns...),

		declare("email.addresses", texts, bindRecipients(func(a emailAddress) string { return a.localPart + "@" + a.domain }), oneValue),
		declare("email.domains", texts, bindRecipients(func(a emailAddress) string { return a.domain }), oneValue),
		declare("email.allInDomain", cel.BoolType, areAllInDomain, []*cel.Type{cel.DynType, text}, []*cel.Type{cel.DynType, texts}),

		declare("sql.isReadOnly", cel.BoolType, func(operands []ref.Val) (any, error) {
			return sqlquery.IsReadOnly(getString(operands[0])), nil
		}, oneValue),

		declare("shell.commands", cel.ListType(cel.ObjectType("shellscript.Command")), bindParser(shellscript.ListCommands), oneText),
		declare("shell.isValid", cel.BoolType, func(operands []ref.Val) (any, error) {
			_, err := shellscript.ListCommands(getString(operands[0]))
			return err == nil && operands[0].Type() == types.StringType, nil
		}, oneValue),
	}
}

// getString returns "" if value is not a string.
func getString(value ref.Val) string {
	text, _ := value.(types.String)
	return string(text)
}

func bindParser[T any](parse func(string) (T, error)) func([]ref.Val) (any, error) {
	return func(operands []ref.Val) (any, error) { return parse(getString(operands[0])) }
}

// bindMatcher returns a function that reports whether any pattern in its second operand matches its first.
func bindMatcher[V, P any](parseValue func(string) (V, error), parsePattern func(string) (P, error), matches func(P, V) bool) func([]ref.Val) (any, error) {
	return func(operands []ref.Val) (any, error) {
		value, err := parseValue(getString(operands[0]))
		if err != nil {
			return nil, err
		}
		patterns, err := parsePatterns(operands[1], parsePattern)
		return slices.ContainsFunc(patterns, func(pattern P) bool { return matches(pattern, value) }), err
	}
}

// parsePatterns parses a string, or each string of a list.
func parsePatterns[P any](operand ref.Val, parse func(string) (P, error)) (patterns []P, err error) {
	items := []ref.Val{operand}
	if list, isList := operand.(traits.Lister); isList {
		items = slices.Collect(iterateElements(list))
	}
	if len(items) > maxPatterns {
		return nil, errTooManyPatterns
	}
	for _, item := range items {
		pattern, err := parse(getString(item))
		if err != nil {
			return nil, err
		}
		patterns = append(patterns, pattern)
	}
	return patterns, nil
}

const (
	maxPatterns        = 256
	errTooManyPatterns = valueFreeError("the list has more than 256 elements")
)

func bindRecipients(format func(emailAddress) string) func([]ref.Val) (any, error) {
	return func(operands []ref.Val) (any, error) {
		addresses, err := parseRecipients(operands[0])
		texts := make([]string, len(addresses))
		for i, address := range addresses {
			texts[i] = format(address)
		}
		return texts, err
	}
}

// areAllInDomain is false if a recipient does not parse. It is also false if there is none, because the call may name them in another argument.
func areAllInDomain(operands []ref.Val) (any, error) {
	domains, err := parsePatterns(operands[1], parseHostPattern)
	addresses, parseErr := parseRecipients(operands[0])
	isOutside := func(address emailAddress) bool {
		return !slices.ContainsFunc(domains, func(domain hostPattern) bool { return domain.matchesHost(address.domain) })
	}
	return parseErr == nil && len(addresses) > 0 && !slices.ContainsFunc(addresses, isOutside), err
}
