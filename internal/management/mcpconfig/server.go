package mcpconfig

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

type serverEntry struct {
	URL         string            `json:"url"`
	ServerURL   string            `json:"serverUrl"` // Windsurf
	HTTPURL     string            `json:"httpUrl"`   // Gemini
	Headers     map[string]scalar `json:"headers"`
	Command     command           `json:"command"`
	Args        []scalar          `json:"args"`
	Cwd         string            `json:"cwd"`
	Env         map[string]scalar `json:"env"`
	Environment map[string]scalar `json:"environment"` // OpenCode
	EnvFile     string            `json:"envFile"`
	Disabled    bool              `json:"disabled"`
	Enabled     *bool             `json:"enabled"`  // Codex, OpenCode, Zed
	Settings    jsontext.Value    `json:"settings"` // of a Zed extension
	toolLists

	// Codex names its variables in these members, and has no placeholders.
	HTTPHeaders         map[string]scalar `json:"http_headers"`
	HeaderVariables     map[string]string `json:"env_http_headers"`
	BearerTokenVariable string            `json:"bearer_token_env_var"`
	ForwardedVariables  []variableName    `json:"env_vars"`
}

// command is a string, OpenCode's array of a program and its arguments, or the object of older Zed versions.
type command struct {
	Path string            `json:"path"`
	Args []scalar          `json:"args"`
	Env  map[string]scalar `json:"env"`
}

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (c *command) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	type commandObject command
	switch dec.PeekKind() {
	case '{':
		return json.UnmarshalDecode(dec, (*commandObject)(c))
	case '[':
		err := json.UnmarshalDecode(dec, &c.Args)
		if len(c.Args) > 0 {
			c.Path, c.Args = string(c.Args[0]), c.Args[1:]
		}
		return err
	}
	return json.UnmarshalDecode(dec, &c.Path)
}

// variableName is a string, or an object with the member name.
type variableName struct {
	Name string `json:"name"`
}

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (v *variableName) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	type variableObject variableName
	if dec.PeekKind() == '{' {
		return json.UnmarshalDecode(dec, (*variableObject)(v))
	}
	return json.UnmarshalDecode(dec, &v.Name)
}

func (e serverEntry) getURL() string { return strings.TrimSpace(cmp.Or(e.HTTPURL, e.URL, e.ServerURL)) }

// scalar is a JSON string, or the literal text of a number or boolean.
type scalar string

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (s *scalar) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if kind := dec.PeekKind(); kind != '0' && kind != 't' && kind != 'f' {
		return json.UnmarshalDecode(dec, (*string)(s))
	}
	raw, err := dec.ReadValue()
	*s = scalar(raw)
	return err
}

func readServer(name string, entry fileEntry, settings fileSettings, lookup LookupFunc) Server {
	s := Server{Name: name}
	var e serverEntry
	if err := json.Unmarshal(entry.raw, &e, allowDuplicateNames); err != nil {
		s.addWarning("It cannot be imported: %s.", describeTypeError(err, "the entry"))
		return s
	}
	if s.Disabled = e.Disabled || e.Enabled != nil && !*e.Enabled || entry.isDisabled || settings.disablesServer(entry.name); s.Disabled {
		s.addWarning("It is disabled in the file.")
	}
	e.Args, e.Env, e.Headers = slices.Concat(e.Command.Args, e.Args), mergeMaps(e.Command.Env, e.Environment, e.Env), mergeMaps(e.HTTPHeaders, e.Headers)
	e.unwrapMCPRemote()
	x := &expander{dialect: entry.dialect, lookup: lookup}
	switch {
	case e.getURL() != "":
		s.readRemote(e, x)
	case e.Command.Path != "":
		s.readLocal(e, x)
	case e.Settings != nil:
		s.addWarning("It cannot be imported: a Zed extension provides its command.")
	default:
		s.addWarning("It cannot be imported: it has neither a url nor a command.")
	}
	if s.Unresolved = slices.Compact(slices.Sorted(slices.Values(x.unresolved))); s.Unresolved != nil {
		s.addWarning("It needs a value for %s.", strings.Join(s.Unresolved, ", "))
	}
	settings.restrictTools(&s.ToolFilter, entry.name, entry.dialect)
	if s.ToolFilter = normalizeFilter(s.ToolFilter).Intersect(normalizeFilter(e.toFilter())); !s.ToolFilter.IsEmpty() {
		s.addWarning("The file disables some of its tools. The connection omits them, through includeTools and excludeTools in its config.")
	}
	return s
}

func mergeMaps(sources ...map[string]scalar) map[string]scalar {
	merged := map[string]scalar{}
	for _, source := range sources {
		maps.Copy(merged, source)
	}
	return merged
}

func (s *Server) addWarning(format string, args ...any) {
	s.Warnings = append(s.Warnings, fmt.Sprintf(format, args...))
}

func (s *Server) readRemote(e serverEntry, x *expander) {
	s.Transport = TransportRemote
	s.URL, s.Credentials = SplitURL(x.expand(e.getURL()))
	headers := expandValues(e.Headers, x)
	replaceHeader := func(name, value string) {
		if value != "" {
			maps.DeleteFunc(headers, func(existing, _ string) bool { return strings.EqualFold(existing, name) })
			headers[name] = value
		}
	}
	for name, variable := range e.HeaderVariables {
		replaceHeader(name, x.readVariable(variable, false))
	}
	if e.BearerTokenVariable != "" {
		replaceHeader("Authorization", "Bearer "+x.readVariable(e.BearerTokenVariable, true))
	}
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		credential := Credential{"headers." + name, headers[name]}
		if token := TrimBearerScheme(credential.Value); strings.EqualFold(name, "Authorization") && token != credential.Value {
			credential = Credential{BearerKey, token}
		}
		s.addCredential(credential)
	}
	if maskURL(s.URL) != s.URL {
		s.addWarning("Its URL appears to contain a secret. Every member can read a connection's URL, so send the secret in a header if the server allows it.")
	}
}

func expandValues(values map[string]scalar, x *expander) map[string]string {
	expanded := map[string]string{}
	for name, value := range values {
		expanded[name] = x.expand(string(value))
	}
	return expanded
}

func (s *Server) readLocal(e serverEntry, x *expander) {
	s.Transport, s.Command, s.Cwd = TransportLocal, x.expand(strings.TrimSpace(e.Command.Path)), x.expand(e.Cwd)
	for _, arg := range e.Args {
		s.Args = append(s.Args, x.expand(string(arg)))
	}
	variables := expandValues(e.Env, x)
	for _, forwarded := range e.ForwardedVariables {
		if _, isSet := variables[forwarded.Name]; !isSet {
			variables[forwarded.Name] = x.readVariable(forwarded.Name, false)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(variables)) {
		s.addCredential(Credential{"env." + key, variables[key]})
	}
	s.addWarning("It runs a command, which an instance admin must approve as a stdio template.")
	if e.EnvFile != "" {
		s.addWarning("Its envFile is not read.")
	}
}

func (s *Server) addCredential(credential Credential) {
	if strings.TrimSpace(credential.Value) != "" {
		s.Credentials = append(s.Credentials, credential)
	}
}

var mcpRemotePattern = regexp.MustCompile(`^mcp-remote(@.*)?$`)

// unwrapMCPRemote replaces the command `npx mcp-remote URL`, a stdio-to-HTTP proxy, with the remote server's URL and headers.
func (e *serverEntry) unwrapMCPRemote() {
	args := append([]scalar{scalar(e.Command.Path)}, e.Args...)
	index := slices.IndexFunc(args, func(arg scalar) bool { return mcpRemotePattern.MatchString(string(arg)) })
	if index < 0 || index+1 == len(args) || !strings.Contains(string(args[index+1]), "://") {
		return
	}
	e.URL, e.Headers = string(args[index+1]), map[string]scalar{}
	for i := index + 2; i+1 < len(args); i++ {
		if args[i] == "--ignore-tool" {
			e.ExcludeTools = append(e.ExcludeTools, string(args[i+1]))
		}
		if args[i] != "--header" {
			continue
		}
		// mcp-remote expands the placeholders in a header from the entry's env.
		header := bracedPattern.ReplaceAllStringFunc(string(args[i+1]), func(match string) string {
			return cmp.Or(string(e.Env[match[2:len(match)-1]]), match)
		})
		if name, value, ok := strings.Cut(header, ":"); ok {
			e.Headers[strings.TrimSpace(name)] = scalar(strings.TrimSpace(value))
		}
	}
}
