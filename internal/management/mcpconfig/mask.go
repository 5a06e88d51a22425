package mcpconfig

import (
	"regexp"
	"slices"
	"strings"

	"toolgate/internal/platform/redact"
)

const redactionMarker = "[REDACTED]"

var (
	// A password may contain an unencoded slash, so looseUserinfoPattern matches up to the last @.
	looseUserinfoPattern = regexp.MustCompile(`://[^/]*:.*@|://[^/]*@`)
	// possibleSecretNamePattern matches flag and parameter names whose value is often a secret.
	possibleSecretNamePattern = regexp.MustCompile(`(?i)(^|[-_.])(code|header|dsn|config|user|[pktHu])$`)
	// nonSecretValuePattern matches values that are not secret under any name: a transport, a port mapping or a file name.
	nonSecretValuePattern = regexp.MustCompile(`^(stdio|sse|http|\d{2,5}:\d{2,5}|[\w./~-]+\.(json|ya?ml|toml|py|js|mjs|ts|jar|pem|db))$`)
	flagPattern           = regexp.MustCompile(`^(--[a-z][\w.-]*|-[A-Za-z]{1,3}|--|/[a-z])$`)
	windowsProgramPattern = regexp.MustCompile(`^[A-Za-z]:[/\\][\w ()/\\.]*\.(exe|cmd|bat)$`)
	// plainArgumentPattern matches a word, a port, a variable name, a package name or a path.
	plainArgumentPattern = regexp.MustCompile(`^([a-z]{1,15}\d?|\d{1,5}|[A-Z]+(_[A-Z]+)+|[a-z@][a-z0-9]*([-_./@]+[a-z0-9]+)+(:[a-z0-9.-]+)?|([~./\\]|[A-Za-z]:[/\\]|\$\{)[^=]*)$`)
)

func isPossibleSecretName(name string) bool {
	return redact.IsSecretName(name) || possibleSecretNamePattern.MatchString(name)
}

// SplitURL is redact.SplitURL with its results converted to Credentials.
func SplitURL(rawURL string) (strippedURL string, credentials []Credential) {
	strippedURL, found := redact.SplitURL(rawURL)
	for _, credential := range found {
		credentials = append(credentials, Credential(credential))
	}
	return strippedURL, credentials
}

// MaskSecrets returns a copy of s that is safe to display: credential values are cleared, and possible secrets in the URL and command line are masked.
func (s Server) MaskSecrets() Server {
	s.URL = maskURL(s.URL)
	if !windowsProgramPattern.MatchString(s.Command) { // any other command with spaces may include arguments
		s.Command = strings.Join(maskArguments(strings.Fields(s.Command)), " ")
	}
	s.Args, s.Credentials = maskArguments(s.Args), slices.Clone(s.Credentials)
	for i := range s.Credentials {
		s.Credentials[i].Value = ""
	}
	return s
}

var (
	urlSegmentPattern = regexp.MustCompile(`[^/?&;#]+`)
	gatewayIDPattern  = regexp.MustCompile(`^gw_[0-9a-f]{32}$`) // the public ID in a Toolgate gateway's URL, which is not a secret
)

func maskURL(rawURL string) string {
	rawURL = looseUserinfoPattern.ReplaceAllString(rawURL, "://"+redactionMarker+"@")
	return urlSegmentPattern.ReplaceAllStringFunc(rawURL, func(part string) string {
		if name, value, ok := strings.Cut(part, "="); ok && !redact.ContainsRandomToken(name) && (isPossibleSecretName(name) || redact.ContainsRandomToken(value)) {
			return name + "=" + redactionMarker
		} else if redact.ContainsRandomToken(part) && !gatewayIDPattern.MatchString(part) {
			return redactionMarker
		}
		return part
	})
}

// maskArguments masks every argument that does not match a known non-secret pattern, because a command line does not mark its secrets.
func maskArguments(args []string) []string {
	masked := slices.Clone(args)
	for i, arg := range args {
		name, value, isAssignment := strings.Cut(arg, "=")
		switch {
		case nonSecretValuePattern.MatchString(arg) && !redact.ContainsRandomToken(arg):
		case i > 0 && strings.HasPrefix(args[i-1], "-") && flagPattern.MatchString(args[i-1]) && isPossibleSecretName(args[i-1]):
			masked[i] = redactionMarker
		case flagPattern.MatchString(arg) && !redact.ContainsRandomToken(arg):
		case isAssignment && flagPattern.MatchString(name) && (!isPossibleSecretName(name) || nonSecretValuePattern.MatchString(value)):
			masked[i] = name + "=" + maskValue(value)
		case isAssignment && (flagPattern.MatchString(name) || plainArgumentPattern.MatchString(name) && !strings.ContainsAny(name, ":/")) && !redact.ContainsRandomToken(name):
			masked[i] = name + "=" + redactionMarker
		default:
			masked[i] = maskValue(arg)
		}
	}
	return masked
}

func maskValue(value string) string {
	switch {
	case strings.Contains(value, "://") && !strings.ContainsAny(value, " \t\n{"):
		return maskURL(value)
	case (plainArgumentPattern.MatchString(value) || nonSecretValuePattern.MatchString(value)) && !redact.ContainsRandomToken(value):
		return value
	}
	return redactionMarker
}
