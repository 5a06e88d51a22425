package toolschema

import (
	"regexp"
	"regexp/syntax"
	"strings"
)

const (
	classEscapeSyntax = `\\[dDsSwW]|\\[pP]\{(?:[LMNPSZ]|L[ultmo]|N[dlo])\}`
	escapeSyntax      = classEscapeSyntax + `|\\[\^$\\.*+?()\[\]{}|/fnrtv]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}`
)

var (
	// patternTokenPattern matches one token of the syntax that JavaScript accepts with the flag u: a character class, an escape,
	// the start of a group, a quantifier, or a literal.
	patternTokenPattern = regexp.MustCompile(`\[(?:[^\\\]]|\\-|` + escapeSyntax + `)+\]|` + escapeSyntax + `|\\[bB]|\((?:\?(?:[:=!]|<[=!]))?|\{\d+(?:,\d*)?\}|[^\\\[\]{}]`)
	// classEscapeRangePattern matches a range with a class escape as a bound, such as [\w-.].
	classEscapeRangePattern = regexp.MustCompile(`(?:` + classEscapeSyntax + `)-[^\]]|.[^\^]-(?:` + classEscapeSyntax + `)|.[^\[]\^-(?:` + classEscapeSyntax + `)`)
	unicodeEscapePattern    = regexp.MustCompile(`\\u([0-9a-fA-F]{4})|\\.`)
)

// isPortablePattern reports whether pattern certainly compiles as a JavaScript regular expression with the flag u.
// It checks the tokens itself, and translates them so that Go's parser can check groups, ranges and repetitions.
func isPortablePattern(pattern string) bool {
	tokens := patternTokenPattern.FindAllString(pattern, -1)
	if strings.Join(tokens, "") != pattern {
		return false
	}
	var isLookaround []bool // for each open group
	var isQuantifiable bool
	for index, token := range tokens {
		if strings.ContainsAny(token[:1], "*+?{") && !isQuantifiable || token[0] == '[' && (token == "[^]" || classEscapeRangePattern.MatchString(token)) {
			return false
		}
		isQuantifiable = token != "^" && token != "$" && token != `\b` && token != `\B` && token[0] != '('
		if last := len(isLookaround) - 1; token == ")" && last >= 0 {
			isQuantifiable, isLookaround = !isLookaround[last], isLookaround[:last]
		} else if token[0] == '(' {
			isLookaround, tokens[index] = append(isLookaround, strings.ContainsAny(token, "=!")), "(?:"
		}
	}
	translated := unicodeEscapePattern.ReplaceAllStringFunc(strings.Join(tokens, ""), func(escape string) string {
		if digits, isUnicode := strings.CutPrefix(escape, `\u`); isUnicode {
			return `\x{` + digits + `}`
		}
		return escape
	})
	_, err := syntax.Parse(translated, syntax.Perl)
	return err == nil
}
