package redact

import (
	"bytes"
	"regexp"
	"slices"
)

// The secret detector is findSecrets without the matches that an agent needs to read, such as pagination tokens and source code.

var (
	paginationNamePattern = regexp.MustCompile(`(?i)(page|pagination|cursor|next|prev|previous|continuation|continue|sync|delta|skip|resume|progress|idempotency)[-_]?token`)
	// placeholderPattern matches a value that refers to a secret, describes its type, or is already masked.
	placeholderPattern = regexp.MustCompile(`^(\$[{(]|\{\{|= |<[\w -]+>|(\$[A-Z_]+|\*+|\[REDACTED\]|(?i:string|null|undefined|true|false|boolean|number|required|optional|bearer|basic))[\x60.,;]*$)`)
	// versionRangePattern matches the version of a dependency such as cookie-parser.
	versionRangePattern = regexp.MustCompile(`^[\^~v]?\d+\.\d+\.\d+(-[\w.]+)?$`)
	// expressionPattern matches a call, an index, a member access, or an identifier that punctuation ends.
	expressionPattern = regexp.MustCompile(`^[&*!]?([A-Za-z_][\w.]*[(\[{]|[A-Za-z_.]+[,;:)]+$|[A-Za-z_]+(\.[A-Za-z_]+)+$)`)
	identifierPattern = regexp.MustCompile(`^[A-Za-z_]+$`)
	wordPattern       = regexp.MustCompile(`^[A-Za-z][a-z.-]{0,18}$`)
)

// findCredentials returns the spans of the credentials in unstructured text.
func findCredentials(text []byte) []span {
	knownTokens := slices.DeleteFunc(findKnownTokens(text), func(s span) bool { return !isCredentialToken(text[:s.start], text[s.start:s.end]) })
	namedSecrets := slices.DeleteFunc(findNamedSecrets(text), func(s span) bool { return !isCredentialAssignment(text[:s.start], text[s.start:s.end]) })
	return slices.Concat(knownTokens, findGatewayTokens(text), namedSecrets)
}

// isCredentialToken rejects base64 JSON that is not a JWT, such as a cursor, and a word that follows "bearer" in prose.
func isCredentialToken(before, token []byte) bool {
	if hasPrefixFold(before[max(len(before)-len("bearer "), 0):], "bearer ") {
		return !wordPattern.Match(token)
	}
	return !hasPrefix(token, "eyJ") || bytes.Count(token, []byte(".")) >= 2
}

// isCredentialAssignment reports whether value, which follows a secret name at the end of before, is a literal credential.
func isCredentialAssignment(before, value []byte) bool {
	before = before[max(len(before)-2*maxNameLength, 0):]
	switch {
	case !isCredentialValue(value), paginationNamePattern.Match(scanTrailingName(bytes.TrimRight(before, ` "':=`))):
		return false
	case bytes.HasSuffix(before, []byte(`"`)), bytes.HasSuffix(before, []byte(`'`)):
		return true
	case value[0] == '{', value[0] == '[':
		return bytes.ContainsAny(value, `"'`)
	case bytes.HasSuffix(before, []byte(" = ")) && identifierPattern.Match(value):
		return false
	}
	return !bytes.HasSuffix(before, []byte(" ")) || !expressionPattern.Match(value)
}

func isCredentialValue(value []byte) bool {
	return len(value) >= minSecretBytes && !commonValuePattern.Match(value) && !placeholderPattern.Match(value) && !versionRangePattern.Match(value)
}

// isCredentialKey reports whether a JSON member with this name contains a credential.
func isCredentialKey(name []byte) bool {
	return isSecretName(name) && !paginationNamePattern.Match(name)
}

// isCredentialMember reports whether literal, the string or number of the member name, is a credential. A number of tokens is a count.
func isCredentialMember(name, literal []byte) bool {
	if hasPrefix(literal, `"`) {
		return isCredentialValue(bytes.Trim(literal, `"`))
	}
	return len(literal) >= minSecretBytes && !bytes.HasSuffix(bytes.ToLower(name), []byte("tokens"))
}
