package sqlquery

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

type tokenKind uint8

const (
	kindEnd       tokenKind = iota
	kindWord                // a keyword or an unquoted name, with ASCII letters in lower case
	kindQuoted              // a quoted name, without its quotes
	kindString              // its text is not retained
	kindNumber              // its text is not retained
	kindParameter           // $1 or :name
	kindSymbol
)

type token struct {
	kind tokenKind
	text string
}

const whitespace = " \t\r\n"

// symbols lists a symbol before its prefixes. It lacks #, which starts a comment in MySQL, and @name, which is a variable.
// An operator that ends in @ includes a space, because SQLite reads @name(...) as one token, with any quotes in it.
var symbols = []string{
	"->>", "<=>", "!~*", "<@ ", "@@ ", "->", "::", "<=", ">=", "<>", "!=", "==", "||", "&&", "<<", ">>", "~*", "!~", "@>", "=>", "?|", "?&",
	":", "(", ")", "[", "]", ",", ".", ";", "+", "-", "*", "/", "%", "<", ">", "=", "~", "&", "|", "^", "?",
}

// tokenize returns false unless PostgreSQL, MySQL and SQLite agree on where each string, quoted name and comment of text ends.
func tokenize(text string) (tokens []token, ok bool) {
	tokens = make([]token, 0, min(len(text)/3, 256))
	inBrackets := false // SQLite reads everything from [ to the first ] as a name
	for {
		if text = strings.TrimLeft(text, whitespace); text == "" {
			return tokens, true
		}
		length, isComment := scanComment(text)
		if !isComment {
			var next token
			next, length = scanToken(text)
			tokens = append(tokens, next)
		}
		switch source := text[:length]; {
		case length == 0, inBrackets && length > 1 && strings.Contains(source, "]"):
			return nil, false
		case source == "[", source == "]":
			inBrackets = source == "["
		}
		text = text[length:]
	}
}

// scanComment returns the length of the comment that starts text, or 0 if the dialects read it differently.
func scanComment(text string) (length int, isComment bool) {
	if rest, isLineComment := strings.CutPrefix(text, "--"); isLineComment {
		body, _, _ := strings.Cut(rest, "\n")
		body = strings.TrimSuffix(body, "\r")
		// MySQL requires whitespace after the dashes, and only PostgreSQL ends the comment at a carriage return.
		if body != "" && body[0] != ' ' && body[0] != '\t' || strings.Contains(body, "\r") {
			return 0, true
		}
		return len("--") + len(body), true
	}
	rest, isBlockComment := strings.CutPrefix(text, "/*")
	if !isBlockComment {
		return 0, false
	}
	// Only PostgreSQL nests comments. MySQL executes /*! and /*+, MariaDB /*M!, and TiDB /*T!.
	end := strings.Index(rest, "*/")
	if end < 0 || strings.Contains(rest[:end+1], "/*") || rest[0] == '+' || strings.Contains(rest[:2], "!") {
		return 0, true
	}
	return len("/*") + end + len("*/"), true
}

// scanToken returns the token that starts text and its length, which is 0 if there is none.
func scanToken(text string) (token, int) {
	switch first := text[0]; {
	case first == '\'':
		return token{kind: kindString}, scanQuoted(text)
	case first == '"', first == '`':
		length := scanQuoted(text)
		// PostgreSQL reads a backtick as an operator, and so the name as SQL.
		if length == 0 || first == '`' && strings.ContainsFunc(text[1:length-1], func(r rune) bool { return r != ' ' && !isNameCharacter(r) }) {
			return token{}, 0
		}
		return token{kindQuoted, text[1 : length-1]}, length
	case strings.HasPrefix(text, `u&"`), strings.HasPrefix(text, `U&"`): // PostgreSQL decodes escapes in this name
		return token{}, 0
	case isDigit(text, 0), first == '.' && isDigit(text, 1):
		return token{kind: kindNumber}, scanNumber(text)
	case first == '$' && isDigit(text, 1), first == ':' && !isDigit(text, 1) && scanName(text[1:]) > 0:
		return token{kind: kindParameter}, scanParameter(text)
	}
	if length := scanName(text); length > 0 {
		return token{kindWord, strings.Map(convertASCIIToLower, text[:length])}, length
	}
	if index := slices.IndexFunc(symbols, func(symbol string) bool { return symbol[0] == text[0] && strings.HasPrefix(text, symbol) }); index >= 0 {
		return token{kindSymbol, strings.TrimSpace(symbols[index])}, len(symbols[index])
	}
	return token{}, 0
}

// scanQuoted returns 0 if a backslash precedes a quote, which it escapes only in some dialects and modes.
func scanQuoted(text string) (length int) {
	for i := 1; i < len(text); i++ {
		switch {
		case text[i] != text[0]:
		case text[i-1] == '\\':
			return 0
		case i+1 < len(text) && text[i+1] == text[0]:
			i++
		default:
			return i + 1
		}
	}
	return 0
}

// commentInTypeModifier matches a cast such as ::numeric(1/*, in which more than digits and commas follow the parenthesis.
var commentInTypeModifier = regexp.MustCompile(`^(::[\pL\w]+)+\([\d,]*[^\d,)\s]`)

// scanParameter returns 0 if SQLite, which reads :name::type(...) as one token, could find a comment or a quote within that token.
func scanParameter(text string) (length int) {
	if length = 1 + scanName(text[1:]); commentInTypeModifier.MatchString(text[length:]) {
		return 0
	}
	return length
}

// scanNumber returns 0 if a name follows without whitespace, as in 1into.
func scanNumber(text string) (length int) {
	skipDigits := func() {
		for isDigit(text, length) {
			length++
		}
	}
	skipOneOf := func(characters string) bool {
		found := length < len(text) && strings.IndexByte(characters, text[length]) >= 0
		if found {
			length++
		}
		return found
	}
	skipDigits()
	skipOneOf(".")
	skipDigits()
	if skipOneOf("eE") {
		if skipOneOf("+-"); !isDigit(text, length) {
			return 0
		}
		skipDigits()
	}
	if scanName(text[length:]) > 0 {
		return 0
	}
	return length
}

func scanName(text string) (length int) {
	return len(text) - len(strings.TrimLeftFunc(text, isNameCharacter))
}

func isNameCharacter(r rune) bool { return r == '_' || unicode.IsLetter(r) || '0' <= r && r <= '9' }

func isDigit(text string, index int) bool {
	return index < len(text) && '0' <= text[index] && text[index] <= '9'
}

func convertASCIIToLower(r rune) rune {
	if r < utf8.RuneSelf {
		return unicode.ToLower(r)
	}
	return r
}
