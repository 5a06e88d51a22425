package redact

import (
	"strconv"
	"strings"
	"unicode"
)

const brailleBlank = '\u2800'

// IsInvisible reports whether r is a control character, has no glyph, looks like an ASCII space, or changes the text direction.
func IsInvisible(r rune) bool {
	return !unicode.IsPrint(r) || r == brailleBlank ||
		r > unicode.MaxASCII && unicode.In(r, unicode.Other_Default_Ignorable_Code_Point, unicode.Variation_Selector)
}

// EscapeInvisible replaces each invisible character that is not in exceptions with its Go and YAML escape sequence. Invalid UTF-8 becomes U+FFFD.
func EscapeInvisible(text, exceptions string) string {
	var escaped strings.Builder
	for _, r := range text {
		if IsInvisible(r) && !strings.ContainsRune(exceptions, r) {
			escaped.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}
