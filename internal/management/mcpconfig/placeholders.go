package mcpconfig

import (
	"path/filepath"
	"regexp"
	"strings"
)

// dialect is the placeholder syntax of a client.
type dialect int

const (
	bracedDialect   dialect = iota // Claude, Cursor, VS Code, Windsurf: ${NAME}, ${NAME:-default}, ${env:NAME}, ${input:id}
	shellDialect                   // Gemini CLI, and a shell: also $NAME
	unknownDialect                 // pasted text: also $NAME if it is the whole value or bearer token
	openCodeDialect                // {env:NAME}, {file:path}
	literalDialect                 // Codex and Zed expand nothing
)

// FilePrefix starts the name that a LookupFunc receives for a placeholder whose value is the content of a file. The file's path follows.
const FilePrefix = "file:"

const (
	bracedSyntax   = `\$\{(?:env:)?((?:input:|config:)?[\w./-]+?|file:[^}]+?)(:-[^}]*)?\}`
	bareSyntax     = `\$([A-Za-z_]\w*)`
	openCodeSyntax = `\{(?:env:([^}]+)|(file:[^}]+))\}`
)

var (
	bracedPattern = regexp.MustCompile(bracedSyntax)
	// placeholderPattern has the name in group 1, 3, 4 or 5, and a default in group 2.
	placeholderPattern = regexp.MustCompile(bracedSyntax + "|" + bareSyntax + "|" + openCodeSyntax)
	// variableReferencePattern finds a $NAME that is certainly a reference, unlike the $ in a password.
	variableReferencePattern = regexp.MustCompile(`(^|[\s/=:])\$[A-Z_][A-Z0-9_]+\b`)
	wholeReferencePattern    = regexp.MustCompile(`^((?i:bearer|basic|token) +)?\$[A-Z_][A-Z0-9_]+$`)
)

// detectDialect returns the dialect of the servers under mcpServers, a key that several clients share. path is empty for pasted text.
func detectDialect(path string, hasGeminiKeys bool) dialect {
	dir, name := filepath.Base(filepath.Dir(path)), filepath.Base(path)
	switch {
	case hasGeminiKeys, dir == ".gemini", strings.HasPrefix(name, "gemini"), name == "settings.json" && dir != ".claude":
		return shellDialect
	case path == "":
		return unknownDialect
	}
	return bracedDialect
}

// GetPlaceholderName returns the name that a LookupFunc receives for an element of Server.Unresolved.
func GetPlaceholderName(unresolved string) string {
	return placeholderPattern.ReplaceAllString(unresolved, "$1$3$4$5")
}

// expander expands the placeholders of one entry.
type expander struct {
	dialect    dialect
	lookup     LookupFunc // nil if no values are available yet
	unresolved []string
}

func (x *expander) recognizes(placeholder, text string) bool {
	switch {
	case strings.HasPrefix(placeholder, "{"):
		return x.dialect == openCodeDialect
	case strings.HasPrefix(placeholder, "${"):
		return x.dialect != openCodeDialect && x.dialect != literalDialect
	}
	return x.dialect == shellDialect || x.dialect == unknownDialect && wholeReferencePattern.MatchString(text)
}

func (x *expander) expand(text string) string {
	return placeholderPattern.ReplaceAllStringFunc(text, func(placeholder string) string {
		if !x.recognizes(placeholder, text) {
			return placeholder
		}
		fallback, hasFallback := strings.CutPrefix(placeholderPattern.FindStringSubmatch(placeholder)[2], ":-")
		value, isSet := x.lookupValue(GetPlaceholderName(placeholder))
		switch isBare := !strings.Contains(placeholder, "{"); {
		case isSet && (value != "" || !hasFallback):
			return value
		case hasFallback:
			return fallback
		case !isBare || variableReferencePattern.MatchString(text) && placeholder == strings.ToUpper(placeholder):
			x.unresolved = append(x.unresolved, placeholder)
		}
		return placeholder
	})
}

func (x *expander) lookupValue(name string) (string, bool) {
	if x.lookup != nil {
		if value, isSet := x.lookup(name); isSet {
			return value, true
		}
	}
	return "", false
}

// readVariable returns the variable that a Codex entry names. An unset variable that is not required has the value "".
func (x *expander) readVariable(name string, isRequired bool) string {
	value, isSet := x.lookupValue(name)
	if !isSet && (isRequired || x.lookup == nil) {
		value = "${" + name + "}"
		x.unresolved = append(x.unresolved, value)
	}
	return value
}
