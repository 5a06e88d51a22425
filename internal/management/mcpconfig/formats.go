package mcpconfig

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"toolgate/internal/platform/jsonapi"
)

// maxTOMLBytes bounds the depth of dotted keys, which the parser does not.
const maxTOMLBytes = 1 << 20

// tomlStartPattern matches text that starts with a TOML table header or key, after any comments.
var tomlStartPattern = regexp.MustCompile(`^(\s*#.*\n)*\s*(\[+\s*["']?[A-Za-z_]|["']?[\w.-]+["']?\s*=)`)

// convertTOML returns the JSON equivalent of the servers in Codex's config.toml.
func convertTOML(text []byte) ([]byte, error) {
	if len(text) > maxTOMLBytes {
		return nil, fmt.Errorf("the TOML file is larger than %d bytes", maxTOMLBytes)
	}
	var file struct {
		Servers map[string]any `toml:"mcp_servers" json:"mcp_servers"`
	}
	if err := toml.Unmarshal(text, &file); err != nil { // its message can quote the file, which may contain secrets
		if decodeErr, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, column := decodeErr.Position()
			return nil, fmt.Errorf("line %d, column %d: not valid TOML", line, column)
		}
		return nil, errors.New("not valid TOML")
	}
	converted, err := json.Marshal(file)
	if err != nil {
		return nil, errors.New("mcp_servers has a value that is not a finite number, or is nested too deeply")
	}
	return converted, nil
}

var (
	addCommandPattern = regexp.MustCompile(`^\s*claude\s+mcp\s+add\s`)
	shellPartPattern  = regexp.MustCompile(`(?s)'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s'"\\]+`)
	shellWordPattern  = regexp.MustCompile(`(?:` + shellPartPattern.String() + `)+`)
	// quotedEscapePattern matches the escapes that a shell removes between double quotes.
	quotedEscapePattern = regexp.MustCompile("\\\\([\"\\\\$`])")
)

// splitShellWords returns the words of a command line, without their quotes. It expands nothing.
func splitShellWords(command string) []string {
	words := shellWordPattern.FindAllString(command, -1)
	for i, word := range words {
		words[i] = shellPartPattern.ReplaceAllStringFunc(word, func(part string) string {
			switch part[0] {
			case '\'':
				return part[1 : len(part)-1]
			case '"':
				return quotedEscapePattern.ReplaceAllString(part[1:len(part)-1], "$1")
			}
			return strings.TrimPrefix(part, `\`)
		})
	}
	return words
}

// readAddCommand returns the entry that the command `claude mcp add` would write.
func readAddCommand(text string) (entryMap, error) {
	command := strings.TrimSpace(strings.ReplaceAll(text, "\\\n", " "))
	if strings.Contains(command, "\n") || strings.TrimSpace(shellWordPattern.ReplaceAllString(command, "")) != "" {
		return nil, errors.New("the text must be one `claude mcp add` command, with every quote closed")
	}
	entry := struct {
		URL     string            `json:"url"`
		Headers map[string]string `json:"headers"`
		Command []string          `json:"command"`
		Env     map[string]string `json:"env"`
	}{Headers: map[string]string{}, Env: map[string]string{}}
	var operands []string
	for words := splitShellWords(command)[3:]; len(words) > 0; words = words[1:] {
		if words[0] == "--" {
			operands = append(operands, words[1:]...)
			break
		}
		if !strings.HasPrefix(words[0], "-") {
			operands = append(operands, words[0])
			continue
		}
		flag, value, hasValue := strings.Cut(words[0], "=")
		if !hasValue && len(words) > 1 {
			value, words = words[1], words[1:]
		}
		switch flag {
		case "--header", "-H":
			name, headerValue, _ := strings.Cut(value, ":")
			entry.Headers[strings.TrimSpace(name)] = strings.TrimSpace(headerValue)
		case "--env", "-e":
			name, variableValue, _ := strings.Cut(value, "=")
			entry.Env[name] = variableValue
		case "--transport", "-t", "--scope", "-s":
		default:
			return nil, errors.New("the `claude mcp add` command has an option other than --transport, --scope, --header and --env")
		}
	}
	switch {
	case len(operands) < 2:
		return nil, errors.New("the `claude mcp add` command needs a name, and a URL or a command")
	case strings.Contains(operands[1], "://"):
		entry.URL = operands[1]
	default:
		entry.Command = operands[1:]
	}
	return map[string]jsontext.Value{operands[0]: jsonapi.MustMarshal(entry)}, nil
}
