package redact

import (
	"encoding/base64"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// minCredentialBytes is the length below which a value with an ordinary name is not treated as a credential.
const minCredentialBytes = 4

var (
	userinfoPattern    = regexp.MustCompile(`^([A-Za-z][\w+.:-]*://)([^/?#]*)@`)
	idNamePattern      = regexp.MustCompile(`(?i)(id|ref)$`)
	randomTokenPattern = regexp.MustCompile(`[A-Za-z0-9+=%]{16,}|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}`)
	// secretNamePattern adds names that denote a secret in a query or on a command line, but not in JSON.
	secretNamePattern = regexp.MustCompile(`(?i)(^|[-_.])(key|pat|sig|signature)$`)
	// credentialNamePattern adds short names of passwords and account names.
	credentialNamePattern = regexp.MustCompile(`(?i)(^|[-_.])(pw|pin|cvv|code|passcode|salt|seed|user|username|login)$`)
	// settingNamePattern matches the last word of a variable or header that configures a server.
	settingNamePattern = regexp.MustCompile(`(?i)(^|[-_.])(url|uri|host|port|endpoint|path|dir|directory|root|file|env|region|mode|level|debug|timeout|version|toolsets|tz|lang|` +
		`verbosity|format|color|colour|theme|locale|language|timezone|encoding|transport|environment|stage|schema|branch|model|limit|size)$`)
	// commonValuePattern matches values that are too common to be a credential.
	commonValuePattern = regexp.MustCompile(`^(?i:[01]|on|off|yes|no|true|false|none|auto|default|enabled|disabled|trace|debug|verbose|info|notice|warn|warning|error|fatal|quiet|silent|` +
		`json|text|yaml|utf-8|stdio|http|https|local|localhost|development|staging|production|readonly|read-only)$`)
	// plainSettingPattern excludes a URL with a long path, since a URL such as a webhook's may itself be a secret.
	plainSettingPattern = regexp.MustCompile(`^(https?://[\w.:-]+(/[a-z]+\d?){0,2}/?|[\w .,~\\/-]+|[A-Za-z]:[\w .\\/-]+)$`)
	// urlWithPathPattern matches a URL that may be a credential even with a short path, such as that of a notification topic.
	urlWithPathPattern = regexp.MustCompile(`^https?://[^/]+/.`)
)

// IsSecretName reports whether a query parameter or command-line flag with this name contains a secret.
func IsSecretName(name string) bool {
	return IsSecretKey(name) || secretNamePattern.MatchString(name)
}

// ContainsRandomToken reports whether text contains a substring that appears to be randomly generated.
func ContainsRandomToken(text string) bool {
	return RedactText(text) != text || slices.ContainsFunc(randomTokenPattern.FindAllString(text, -1), func(token string) bool {
		return strings.ContainsAny(token, "0123456789") || len(token) >= 24
	})
}

// URLCredential is a credential that SplitURL removed from a URL.
type URLCredential struct {
	Key   string // "headers.Authorization" for userinfo, or "query.<name>"
	Value string
}

// SplitURL removes the credentials from rawURL: the userinfo, and query parameters whose name or value indicates a secret.
func SplitURL(rawURL string) (strippedURL string, credentials []URLCredential) {
	if parts := userinfoPattern.FindStringSubmatch(rawURL); parts != nil {
		user, password, _ := strings.Cut(parts[2], ":")
		pair := unescapeOrRaw(url.PathUnescape, user) + ":" + unescapeOrRaw(url.PathUnescape, password)
		credentials = append(credentials, URLCredential{"headers.Authorization", "Basic " + base64.StdEncoding.EncodeToString([]byte(pair))})
		rawURL = parts[1] + rawURL[len(parts[0]):]
	}
	rawURL, _, _ = strings.Cut(rawURL, "#")
	rawURL, query, _ := strings.Cut(rawURL, "?")
	var remainingPairs []string
	for pair := range strings.SplitSeq(query, "&") {
		name, value, _ := strings.Cut(pair, "=")
		name, value = unescapeOrRaw(url.QueryUnescape, name), unescapeOrRaw(url.QueryUnescape, value)
		if value != "" && (IsSecretName(name) || ContainsRandomToken(value) && !idNamePattern.MatchString(name)) {
			credentials = append(credentials, URLCredential{"query." + name, value})
		} else {
			remainingPairs = append(remainingPairs, pair)
		}
	}
	return strings.TrimSuffix(rawURL+"?"+strings.Join(remainingPairs, "&"), "?"), credentials
}

func unescapeOrRaw(unescape func(string) (string, error), text string) string {
	if decoded, err := unescape(text); err == nil {
		return decoded
	}
	return text
}

func isCredentialName(name string) bool {
	return IsSecretName(name) || credentialNamePattern.MatchString(name)
}

// IsPublicSetting reports whether value is certainly not a credential, so that every member may read it.
func IsPublicSetting(name, value string) bool {
	return !isCredentialName(name) &&
		(commonValuePattern.MatchString(value) || settingNamePattern.MatchString(name) && plainSettingPattern.MatchString(value) && !ContainsRandomToken(value))
}

// IsPlainSetting reports whether a variable, header or query parameter with this name and value may stay unscrubbed in results.
func IsPlainSetting(name, value string) bool {
	return IsPublicSetting(name, value) && !urlWithPathPattern.MatchString(value) || len(value) < minCredentialBytes && !isCredentialName(name)
}

var queryParameterPattern = regexp.MustCompile(`([?&][^=?&#\s]*=)[^&#\s]+`)

// MaskQueryCredentials masks each query value in text that SplitURL classifies as a credential.
func MaskQueryCredentials(text string) string {
	return queryParameterPattern.ReplaceAllStringFunc(text, func(parameter string) string {
		if _, credentials := SplitURL("?" + parameter[1:]); credentials != nil {
			return queryParameterPattern.ReplaceAllString(parameter, "${1}"+redactionMarker)
		}
		return parameter
	})
}
