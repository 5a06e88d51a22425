package redact

import (
	"bytes"
	"encoding/base64"
	"regexp"
	"slices"
	"strings"
)

const (
	minTokenLength = 12 // excluding the prefix
	maxNameLength  = 64 // limits the name in name=value
)

// tokenPrefixes are the key prefixes of well-known providers and of Toolgate.
var tokenPrefixes = strings.Fields(`sk- sk_live_ sk_test_ rk_live_ rk_test_ whsec_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat-
	xoxb- xoxa- xoxp- xoxr- xoxs- xapp- AKIA AIza ya29. pcgw_ pcgt_ pcp_`)

// tokenPrefixTrigrams is a prefilter that contains the first trigram of each token format, so that most bytes cost one table lookup.
var tokenPrefixTrigrams = func() (table [1 << 15]bool) {
	for _, prefix := range append([]string{"eyJ", "bearer", "basic", "-----"}, tokenPrefixes...) {
		table[getFirstTrigram(prefix)] = true
	}
	return table
}()

// findSecrets returns the spans of probable secrets in unstructured text.
func findSecrets(text []byte) []span {
	return slices.Concat(findKnownTokens(text), findGatewayTokens(text), findNamedSecrets(text))
}

// findKnownTokens returns the spans of credentials that are recognizable by their format alone.
func findKnownTokens(text []byte) []span {
	var spans []span
	var trigram uint16
	end := 0 // end offset of the previous match
	for offset, c := range text[:max(len(text)-minTokenLength+2, 0)] {
		if trigram = shiftTrigram(trigram, c); !tokenPrefixTrigrams[trigram] {
			continue
		}
		if i := offset - 2; i >= end && (i == 0 || !isAlnum(text[i-1])) {
			if s := matchKnownToken(text[i:]); s.end > 0 {
				spans, end = append(spans, span{i + s.start, i + s.end}), i+s.end
			}
		}
	}
	return spans
}

func matchKnownToken(text []byte) span {
	for _, prefix := range tokenPrefixes {
		if text[0] == prefix[0] && hasPrefix(text, prefix) {
			return scanToken(text, len(prefix), 0)
		}
	}
	switch {
	case hasPrefix(text, "eyJ"): // base64 of {" and a letter, which is how a JWT starts
		return scanToken(text, len("eyJ"), 0)
	case hasPrefixFold(text, "bearer "):
		return scanToken(text, len("bearer "), len("bearer "))
	case hasPrefixFold(text, "basic "):
		s := scanToken(text, len("basic "), len("basic "))
		if pair, err := base64.StdEncoding.AppendDecode(nil, text[s.start:s.end]); err == nil && bytes.Contains(pair, []byte(":")) {
			return s
		}
	case hasPrefix(text, "-----BEGIN ") && bytes.Contains(text[:min(len(text), maxNameLength)], []byte("PRIVATE KEY")):
		block, _, _ := bytes.Cut(text, []byte("-----END "))
		return span{0, len(block)}
	}
	return span{}
}

// gatewayTokenPattern matches a gateway token after its configurable prefix: the token ID, and 32 random bytes in base64url.
var gatewayTokenPattern = regexp.MustCompile(`^_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.[\w-]{43}`)

// findGatewayTokens runs gatewayTokenPattern only at an underscore that is followed by a dot at the expected offset.
func findGatewayTokens(text []byte) (spans []span) {
	const dot = len("_00000000-0000-0000-0000-000000000000")
	for offset := 0; ; offset++ {
		if offset = findNextByte(text, offset, '_'); offset+dot >= len(text) {
			return spans
		}
		if text[offset+dot] == '.' && gatewayTokenPattern.Match(text[offset:]) {
			start := offset
			for start > 0 && isAlnum(text[start-1]) {
				start--
			}
			spans = append(spans, span{start, offset + scanToken(text[offset:], 0, 0).end})
			offset = spans[len(spans)-1].end - 1
		}
	}
}

// scanToken returns the span from start to the end of the token that begins at the offset prefix.
// The span is empty if the token is shorter than minTokenLength.
func scanToken(text []byte, prefix, start int) span {
	end := skipWhile(text, prefix, func(c byte) bool { return isAlnum(c) || isInSet(c, "-_.~+/=") })
	if end-prefix < minTokenLength {
		return span{}
	}
	return span{start, end}
}

// findNamedSecrets returns the spans of URL userinfo, and of values that follow a secret name in a query, form, header or JSON text.
func findNamedSecrets(text []byte) []span {
	var spans []span
	equals, colon := -1, -1 // offsets of the next '=' and ':'
	for i := 0; i < len(text); i++ {
		if equals < i {
			equals = findNextByte(text, i, '=')
		}
		if colon < i {
			colon = findNextByte(text, i, ':')
		}
		if i = min(equals, colon); i == len(text) {
			break
		}
		if hasPrefix(text[i:], "://") {
			spans = appendUserinfo(spans, text, i+len("://"))
		} else if name := scanTrailingName(text[:i]); isSecretName(name) {
			if s := scanValue(text, i+1, string(name)); s.end > s.start {
				spans = append(spans, s)
				i = s.end - 1
			}
		}
	}
	return spans
}

// findNextByte returns the first offset of c at or after i, or len(text) if there is none.
func findNextByte(text []byte, i int, c byte) int {
	if offset := bytes.IndexByte(text[i:], c); offset >= 0 {
		return i + offset
	}
	return len(text)
}

// appendUserinfo appends spans for both the username and the password, because a token is often passed as the username.
func appendUserinfo(spans []span, text []byte, start int) []span {
	authority := text[start:skipWhile(text, start, func(c byte) bool { return c > ' ' && !isInSet(c, `/?#"`) })]
	userinfo := authority[:max(bytes.LastIndexByte(authority, '@'), 0)]
	for _, part := range bytes.SplitN(userinfo, []byte(":"), 2) {
		if len(part) > 0 {
			spans = append(spans, span{start, start + len(part)})
		}
		start += len(part) + 1
	}
	return spans
}

func scanTrailingName(text []byte) []byte {
	text = bytes.TrimRight(text, ` "'`)
	start := len(text)
	for start > 0 && len(text)-start < maxNameLength && (isAlnum(text[start-1]) || isInSet(text[start-1], "_-[]")) {
		start--
	}
	return text[start:]
}

// scanValue returns the span of the value that starts at or after i. An unterminated value extends to the end of text.
func scanValue(text []byte, i int, name string) span {
	i = skipWhile(text, i, func(c byte) bool { return isInSet(c, " \t") })
	switch {
	case i == len(text), hasPrefix(text[i:], `\"`): // an escaped string is matched after the next level of unescaping
		return span{}
	case text[i] == '"', text[i] == '\'':
		return span{i + 1, findClosingQuote(text, i)}
	case text[i] == '{', text[i] == '[':
		return span{i, skipBrackets(text, i)}
	case strings.EqualFold(name, "cookie"):
		return span{i, skipWhile(text, i, func(c byte) bool { return !isInSet(c, "\r\n\"'") })}
	}
	for _, scheme := range [...]string{"bearer ", "basic ", "token "} {
		if hasPrefixFold(text[i:], scheme) {
			i += len(scheme)
		}
	}
	return span{i, skipWhile(text, i, func(c byte) bool { return c > ' ' && !isInSet(c, `&"`) })}
}

func findClosingQuote(text []byte, open int) int {
	for i := open + 1; i < len(text); i++ {
		switch text[i] {
		case '\\':
			i++
		case text[open]:
			return i
		}
	}
	return len(text)
}

func skipBrackets(text []byte, open int) int {
	depth := 0
	for i := open; i < len(text); i++ {
		switch text[i] {
		case '"':
			i = findClosingQuote(text, i)
		case '{', '[':
			depth++
		case '}', ']':
			if depth--; depth == 0 {
				return i + 1
			}
		}
	}
	return len(text)
}

// skipWhile returns the first offset at or after i whose byte does not satisfy predicate.
func skipWhile(text []byte, i int, predicate func(byte) bool) int {
	for i < len(text) && predicate(text[i]) {
		i++
	}
	return i
}

func isInSet(c byte, set string) bool { return strings.IndexByte(set, c) >= 0 }

func hasPrefix(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && string(text[:len(prefix)]) == prefix
}

func hasPrefixFold(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && bytes.EqualFold(text[:len(prefix)], []byte(prefix))
}
