package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/management/mcpconfig"
)

var gatewayPathPattern = regexp.MustCompile("^(" + gateway.EndpointPrefix + "[^/]+|" + gateway.FormatPathByID("[^/]+") + ")$")

// listClientConfigPaths returns the paths at which MCP clients store their servers, for the user and for the working directory.
func listClientConfigPaths() []string {
	home, _ := os.UserHomeDir() // an unknown directory yields paths that do not exist
	configDir, _ := getConfigDir()
	applicationDir, _ := os.UserConfigDir()
	workingDir, _ := os.Getwd()
	paths := []string{
		filepath.Join(cmp.Or(os.Getenv("CLAUDE_CONFIG_DIR"), home), ".claude.json"),
		filepath.Join(cmp.Or(os.Getenv("CODEX_HOME"), filepath.Join(home, ".codex")), "config.toml"),
	}
	for dir, names := range map[*string][]string{
		&home:           {".gemini/settings.json", ".cursor/mcp.json", ".codeium/windsurf/mcp_config.json"},
		&configDir:      {"zed/settings.json", "opencode/opencode.json"},
		&applicationDir: {"Claude/claude_desktop_config.json", "Code/User/mcp.json"},
		&workingDir:     {".mcp.json", ".codex/config.toml", ".gemini/settings.json", ".cursor/mcp.json", ".vscode/mcp.json", ".zed/settings.json", "opencode.json"},
	} {
		for _, name := range names {
			paths = append(paths, filepath.Join(*dir, name))
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

func (d *doctor) checkClients(ctx context.Context) {
	previousCount := len(d.results)
	for _, path := range listClientConfigPaths() {
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			d.checkClientConfig(ctx, path)
		}
	}
	if len(d.results) == previousCount {
		d.addResult("client", checkOK, "no MCP client has a server configured; 'toolgate run' needs none", "")
	}
}

// checkClientConfig reports each server in the file at path. Of the file's contents, it prints only the names of servers and placeholders.
func (d *doctor) checkClientConfig(ctx context.Context, path string) {
	text, err := os.ReadFile(path)
	var servers []mcpconfig.Server
	if err == nil && len(bytes.TrimSpace(text)) > 0 {
		servers, err = mcpconfig.ParseFile(path, text, os.LookupEnv)
	}
	if err != nil && !errors.Is(err, mcpconfig.ErrNoServers) {
		d.addResult("client", checkProblem, path+": "+err.Error(), "correct the file")
	}
	var directNames []string
	for _, server := range servers {
		endpoint, err := url.Parse(server.URL)
		switch {
		case server.Disabled:
		case err == nil && gatewayPathPattern.MatchString(endpoint.Path):
			status, message, fix := d.checkGatewayEntry(ctx, server, endpoint.EscapedPath())
			d.addResult("client", status, fmt.Sprintf("%s: %s %s", path, server.Name, message), fix)
		default:
			directNames = append(directNames, server.Name)
		}
	}
	if len(directNames) > 0 {
		d.addResult("client", checkWarning, path+": these servers bypass the gateway: "+strings.Join(directNames, ", "),
			fmt.Sprintf("run 'toolgate connect %s', and replace them with the entry that it prints", path))
	}
}

// isSelectedInstance reports whether rawURL has the origin of the instance's URL or of its public URL.
func (d *doctor) isSelectedInstance(rawURL string) bool {
	normalizeOrigin := func(u string) string { return strings.Replace(formatOrigin(u), "//localhost:", "//127.0.0.1:", 1) }
	return slices.Contains([]string{normalizeOrigin(d.client.URL), normalizeOrigin(d.publicURL)}, normalizeOrigin(rawURL))
}

// checkGatewayEntry sends an MCP ping with the token of server. It contacts only the selected instance,
// because a project's file could otherwise send any environment variable to any host.
func (d *doctor) checkGatewayEntry(ctx context.Context, server mcpconfig.Server, path string) (status checkStatus, message, fix string) {
	const snippetFix = "replace the entry with the output of 'toolgate gateways token GATEWAY'"
	origin := formatOrigin(server.URL)
	switch {
	case !d.isSelectedInstance(server.URL):
		return checkWarning, "names another instance, so it was not checked", "run 'toolgate doctor --url URL' for that instance, or " + snippetFix
	case !d.isResponding:
		return checkWarning, "was not checked, because the instance does not respond", "start the instance"
	case len(server.Unresolved) > 0:
		return checkWarning, "was not checked, because it has no value for " + strings.Join(server.Unresolved, ", "), "set it in the environment"
	}
	ctx, cancel := context.WithTimeout(ctx, doctorRequestTimeout)
	defer cancel()
	client := apiclient.Client{URL: origin}.WithHeader("Accept", "application/json, text/event-stream")
	var response apiclient.Response
	var err error
	if index := slices.IndexFunc(server.Credentials, func(c mcpconfig.Credential) bool { return c.Key == mcpconfig.BearerKey }); index >= 0 {
		message = "reaches its gateway, which accepts its token"
		response, err = client.WithKey(server.Credentials[index].Value).Send(ctx, http.MethodPost, path, `{"jsonrpc": "2.0", "id": 1, "method": "ping"}`)
	} else {
		message = "reaches the instance, and has no token, so the client signs in"
		response, err = client.Send(ctx, http.MethodGet, gateway.MetadataPrefix+path, nil)
	}
	switch {
	case err != nil:
		return checkProblem, "cannot send a request to " + origin, snippetFix
	case response.Status == http.StatusUnauthorized:
		return checkProblem, "has a token that is invalid, expired or revoked", snippetFix
	case response.Status != http.StatusOK:
		return checkProblem, fmt.Sprintf("receives HTTP %d from its gateway", response.Status), "check the gateway with 'toolgate gateways list', or " + snippetFix
	}
	return checkOK, message, ""
}
