package cli

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// upstream is a server or API to connect.
type upstream struct {
	apps.ConnectRequest
	template   *catalog.TemplateFields // nil unless it is a stdio server
	maskedArgs []string                // template.Args with possible secrets masked
	err        error                   // set if it cannot be connected
}

// matchesConnection reports whether c has u's URL or template, and also u's name if that is set.
func (u upstream) matchesConnection(c catalog.Connection) bool {
	var config struct {
		URL         string   `json:"url"`
		DocumentURL string   `json:"documentUrl"`
		TemplateID  string   `json:"templateId"`
		Allow       []string `json:"allow"`
	}
	_ = json.Unmarshal(c.Config, &config) // each transport uses a subset of these fields
	switch {
	case u.Name != "" && u.Name != c.Name:
		return false
	case u.template != nil:
		return config.TemplateID == u.template.TemplateID
	case u.LinkKind == apps.MCPLink:
		return u.Link == config.URL
	case u.Link == "":
		return u.Name != ""
	}
	return u.Link == config.URL || u.Link == config.DocumentURL || slices.Equal(config.Allow, []string{u.Link})
}

// resolveUpstreams interprets target as a URL, a config file or a gallery app, in that order.
func resolveUpstreams(ctx context.Context, env *Env, target string, opts connectOptions) ([]upstream, error) {
	u := upstream{ConnectRequest: apps.ConnectRequest{Name: opts.name, CredentialValues: map[string]string{}, ConfigValues: map[string]jsontext.Value{}}}
	if err := addPairs(u.ConfigValues, opts.settings); err != nil {
		return nil, err
	}
	if strings.Contains(target, "://") {
		strippedURL, credentials := mcpconfig.SplitURL(target)
		u.Link = strippedURL
		for _, credential := range credentials {
			u.CredentialValues[credential.Key] = credential.Value
		}
		err := addCredential(ctx, env, &u, opts, nil)
		return []upstream{u}, err
	}
	if info, err := os.Stat(target); target == "-" || err == nil && !info.IsDir() || errors.Is(err, fs.ErrPermission) {
		if opts.header != "" || opts.settings != nil || opts.token != (secretSource{}) || opts.oauth.hasClient() {
			return nil, newExitError(exitUsage, "--token-env, --token-file, --header, --set and --oauth-* do not apply to a config file, which contains its own credentials and settings")
		}
		upstreams, err := readConfigFile(ctx, env, target, opts.name)
		for i, imported := range upstreams {
			if imported.template == nil && len(imported.CredentialValues) == 0 {
				upstreams[i].AuthMode = opts.oauth.authMode
			}
		}
		return upstreams, err
	}
	if strings.ContainsAny(target, `/\:`) {
		path, _, _ := strings.Cut(target, "?") // the query string may contain a credential
		return nil, newExitError(exitError, "there is no file %q; a URL starts with https:// or http://", path)
	}
	gallery, err := env.Client.Get[apps.Gallery](ctx, env.Company.BuildPath("/tools/gallery"))
	if err != nil {
		return nil, err
	}
	app, err := apiclient.FindUnique("file or app", target, gallery.Apps, func(app apps.App) (ids.UUID, string) { return "", app.Key })
	if err != nil {
		return nil, newExitError(exitError, "%v; a URL starts with https:// or http://", err)
	}
	if u.GalleryKey = app.Key; !app.Generic {
		u.Name = cmp.Or(u.Name, app.Name)
	}
	err = addCredential(ctx, env, &u, opts, app.Methods)
	return []upstream{u}, err
}

// addCredential reads the credential from opts.token into u. If there is none and opts.header or methods require one, it prompts for it.
func addCredential(ctx context.Context, env *Env, u *upstream, opts connectOptions, methods []apps.AuthMethod) error {
	if err := opts.oauth.applyTo(ctx, env, &u.ConnectRequest); err != nil {
		return err
	}
	key, label, isRequired := mcpconfig.BearerKey, "Token", false
	if index := slices.IndexFunc(methods, func(m apps.AuthMethod) bool { return len(m.CredentialFields) > 0 }); index >= 0 {
		field := methods[index].CredentialFields[0]
		key, label, isRequired = field.Key, field.Label, !slices.ContainsFunc(methods, func(m apps.AuthMethod) bool { return len(m.CredentialFields) == 0 })
	}
	if opts.header != "" {
		if strings.ContainsAny(opts.header, ": ") {
			return newExitError(exitUsage, "--header takes only the header's name; its value is read from --token-env, --token-file or a prompt")
		}
		key, label, isRequired = "headers."+opts.header, opts.header, true
	}
	value, err := readOptionalSecret(ctx, env, opts.token)
	if err == nil && value == "" && isRequired && !opts.oauth.hasClient() {
		if !env.Term.IsInteractive() {
			return newExitError(exitUsage, "pass the %s with --token-env or --token-file", label)
		}
		value, err = env.Term.PromptSecret(ctx, label)
	}
	if value != "" {
		u.CredentialValues[key] = value
	}
	return err
}

// readConfigFile returns the servers in an MCP client's config file, or only serverName if that is set.
// Placeholder values come from the environment or from a prompt.
func readConfigFile(ctx context.Context, env *Env, path, serverName string) (upstreams []upstream, err error) {
	text, err := env.Term.ReadFile(ctx, path)
	if err != nil {
		return nil, err
	}
	absolutePath, err := filepath.Abs(path) // for stdin ("-"), this resolves inside the working directory
	if err != nil {
		return nil, err
	}
	projectDir := mcpconfig.GetProjectDir(absolutePath)
	homeDir, _ := os.UserHomeDir() // if it is unknown, ~ and ${userHome} are not expanded
	placeholderValues := map[string]string{"workspaceFolder": projectDir, "userHome": homeDir, "workspaceFolderBasename": filepath.Base(projectDir), "pathSeparator": "/", "/": "/"}
	if path == "-" {
		absolutePath = ""
	}
	parseServers := func() ([]mcpconfig.Server, error) {
		servers, err := mcpconfig.ParseFile(absolutePath, []byte(text), func(name string) (string, bool) {
			if value := placeholderValues[name]; value != "" {
				return value, true
			}
			if referencedPath, isFile := strings.CutPrefix(name, mcpconfig.FilePrefix); isFile {
				return readReferencedFile(referencedPath, filepath.Dir(absolutePath), homeDir)
			}
			return os.LookupEnv(name)
		})
		if err != nil {
			return nil, newExitError(exitInvalid, "%s: %v", path, err)
		}
		return slices.DeleteFunc(servers, func(s mcpconfig.Server) bool {
			// After the user pastes the snippet from connect, the file also lists the Toolgate gateway.
			return serverName != s.Name && (serverName != "" || s.Disabled || strings.Contains(s.URL, gateway.EndpointPrefix))
		}), nil
	}
	servers, err := parseServers()
	if err == nil && env.Term.IsInteractive() {
		if err = promptPlaceholders(ctx, env, servers, placeholderValues); err == nil {
			servers, err = parseServers()
		}
	}
	if err == nil && len(servers) == 0 {
		err = newExitError(exitError, "%s has no server to connect%s", path, map[bool]string{true: " with that name"}[serverName != ""])
	}
	for _, server := range servers {
		u := newUpstream(server.ResolvePaths(projectDir, homeDir))
		if upstreams = append(upstreams, u); u.err == nil {
			for _, warning := range server.Warnings {
				env.Term.Err.PrintWarning("%s: %s", server.Name, warning)
			}
		}
	}
	return upstreams, err
}

// readReferencedFile returns the trimmed content of the file that a placeholder names. A relative path is resolved against configDir.
func readReferencedFile(path, configDir, homeDir string) (content string, isReadable bool) {
	if rest, isInHome := strings.CutPrefix(path, "~/"); isInHome {
		path = filepath.Join(homeDir, rest)
	} else if !filepath.IsAbs(path) {
		path = filepath.Join(configDir, path)
	}
	data, err := os.ReadFile(path)
	return strings.TrimSpace(string(data)), err == nil
}

func promptPlaceholders(ctx context.Context, env *Env, servers []mcpconfig.Server, values map[string]string) (err error) {
	for _, server := range servers {
		for _, placeholder := range server.Unresolved {
			if name := mcpconfig.GetPlaceholderName(placeholder); values[name] == "" {
				if values[name], err = env.Term.PromptSecret(ctx, placeholder+" for "+server.Name); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func newUpstream(server mcpconfig.Server) upstream {
	u := upstream{ConnectRequest: apps.ConnectRequest{Name: server.Name, Link: server.URL, LinkKind: apps.MCPLink}}
	u.CredentialValues, u.ConfigValues = server.SplitValues()
	switch {
	case server.Transport == "":
		u.err = newExitError(exitInvalid, "%s", strings.Join(server.Warnings, "; "))
	case len(server.Unresolved) > 0:
		u.err = newExitError(exitError, "%s has no value: set the variable, or run this command in a terminal to enter it", strings.Join(server.Unresolved, ", "))
	case server.Transport == mcpconfig.TransportLocal:
		u.template = new(apps.BuildTemplate(server))
		u.maskedArgs = server.MaskSecrets().Args
		u.GalleryKey, u.ConfigValues["templateId"] = apps.StdioGalleryKey, jsonapi.MustMarshal(u.template.TemplateID)
	}
	return u
}
