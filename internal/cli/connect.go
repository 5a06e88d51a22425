package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/management/alerts"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/policy"
)

type connectOptions struct {
	name, header, gateway, client string
	settings                      []string
	token                         secretSource
	gatewayOnly, allowCommands    bool
	sandbox                       sandboxFlags
	oauth                         oauthFlags
}

// connectResult is the JSON output of connect. Connections includes those that already existed.
type connectResult struct {
	Connections []connectionWithTools `json:"connections"`
	Skipped     []skippedUpstream     `json:"skipped"`
	Token       *gateway.MintedToken  `json:"token"`
}

type connectionWithTools struct {
	catalog.Connection
	Tools []catalog.Entry `json:"tools"`
}

type skippedUpstream struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

func newConnectCommand(loader *envLoader) *cobra.Command {
	var opts connectOptions
	cmd := &cobra.Command{
		Use: "connect URL | FILE | APP", Short: "Add an upstream to a gateway, and print the client configuration",
		Long: "Connects an MCP server, an OpenAPI document or an HTTP API by its URL; each server in an MCP client's config file;\n" +
			"or an app from the gallery. Reads are allowed, and writes require approval. The credential is read from a variable, a file or a prompt.",
		Example: "  toolgate connect https://mcp.example.com/mcp --token-env EXAMPLE_TOKEN\n  toolgate connect ~/.cursor/mcp.json --client cursor",
		Args:    cobra.ExactArgs(1), ValidArgsFunction: cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault),
		RunE: loader.wrapCommand(func(ctx context.Context, env *Env, args []string) error { return runConnect(ctx, env, args[0], opts) }),
	}
	flags := cmd.Flags()
	flags.StringVarP(&opts.name, "name", "n", "", "`name` of the connection, which determines its tools' prefix; with a file, the only server to connect")
	flags.StringVarP(&opts.gateway, "gateway", "g", "toolgate", "`name` of the gateway to add the connection to; created if it does not exist")
	flags.StringVar(&opts.header, "header", "", "send the credential in the header with this `name`, instead of as a bearer token or as an OpenAPI document declares")
	flags.StringArrayVar(&opts.settings, "set", nil, "a connection setting, as `name=text` or name:=JSON")
	flags.BoolVar(&opts.gatewayOnly, "gateway-only", false, "do not grant access to the company's agents")
	flags.BoolVar(&opts.allowCommands, "allow-commands", false, "approve the file's commands without a prompt; they run on Toolgate's host (instance admins only)")
	opts.sandbox.registerFlags(cmd)
	opts.oauth.registerFlags(cmd)
	opts.token.registerFlags(flags, "token", "the credential")
	addClientFlag(cmd, &opts.client)
	cmd.MarkFlagsMutuallyExclusive("token-env", "token-file")
	completeFlag(cmd, "gateway", completeNames(loader, apiclient.Gateways))
	return cmd
}

func runConnect(ctx context.Context, env *Env, target string, opts connectOptions) error {
	// Listing gateways requires the admin role, so other users fail here, before anything is created.
	gateways, err := apiclient.Gateways.List(ctx, env.Company)
	if err != nil {
		return err
	}
	upstreams, err := resolveUpstreams(ctx, env, target, opts)
	if err == nil {
		err = opts.sandbox.applyTo(upstreams)
	}
	if err != nil {
		return err
	}
	var result connectResult
	var exitCode int
	for _, u := range upstreams {
		var c connectionWithTools
		if err = u.err; err == nil {
			c, err = connectUpstream(ctx, env, u, opts)
		}
		if err == nil {
			err = checkCallable(ctx, env, c.Connection)
		}
		switch {
		case err == nil:
			result.Connections = append(result.Connections, c)
		case len(upstreams) == 1 || errors.Is(err, context.Canceled):
			return err
		default:
			env.Term.Err.Printf("%s Skipped %s: %v\n", term.Red.Apply("✗"), term.Bold.Apply(u.Name), err)
			result.Skipped, exitCode = append(result.Skipped, skippedUpstream{u.Name, err.Error()}), exitError
		}
	}
	if len(result.Connections) == 0 {
		return newExitError(exitError, "nothing was connected")
	}
	g, err := addToGateway(ctx, env, result.Connections, opts.gateway, gateways)
	if err != nil {
		return err
	}
	token, err := createGatewayToken(ctx, env, g, opts.client)
	result.Token = &token
	return cmp.Or(env.Term.PrintResult(result, err, func() {
		printSnippet(env.Term, token, opts.client)
		env.Term.Err.Printf("Review the calls that require approval in the console, or with: toolgate approvals watch\n")
	}), newSilentExitError(exitCode))
}

// connectUpstream creates and activates the connection for u. It is idempotent: it resumes a connection that an earlier run created.
func connectUpstream(ctx context.Context, env *Env, u upstream, opts connectOptions) (c connectionWithTools, err error) {
	if c.Connection, err = findExistingConnection(ctx, env, u); err != nil {
		return c, err
	}
	if c.ID != "" {
		if err := updateToolFilter(ctx, env, u, c.Connection); err != nil {
			return c, err
		}
	}
	err = runWithTemplate(ctx, env, u, c.ID, opts.allowCommands, func(templateChanged bool) (err error) {
		switch {
		case c.ID == "":
			c.Connection, err = createConnection(ctx, env, u)
		case templateChanged:
			c.Connection, err = refreshConnection(ctx, env, c.Connection)
		default:
			env.Term.Err.Printf("%s is connected already; its credential is unchanged.\n", term.Bold.Apply(c.Name))
			if c.LastCatalogRefreshAt == nil && c.AuthKind == "oauth" {
				err = restartOAuth(ctx, env, c.Connection)
			}
		}
		return err
	})
	if err == nil && c.Status == "draft" {
		c.Connection, err = reactivateApp(ctx, env, c.Connection, opts.gatewayOnly)
	}
	if err != nil {
		return c, err
	}
	if c.Status == "draft" {
		var body apps.FinishRequest
		if opts.gatewayOnly {
			body.Access = []byte(`{"agentIds":[]}`)
		}
		finished, err := env.Client.Post[apps.FinishResult](ctx, env.Company.BuildPath("/tools/apps/"+string(c.ID)+"/finish"), body)
		if err != nil {
			return c, err
		}
		c.Connection = finished.Connection
		defer func() { printConnectionSummary(env.Term.Err, c, opts.gatewayOnly) }()
	}
	if c.Sandbox == "off" {
		env.Term.Err.PrintWarning("%s runs with the sandbox off, and can read Toolgate's keys.", term.Bold.Apply(c.Name))
	}
	c.Tools, err = env.Company.ListTools(ctx, c.Connection)
	return c, err
}

// findExistingConnection returns the draft or app connection that matches u, or a zero Connection.
// It ignores an active connection without an app profile, because that one may have no policy that requires approval for writes.
func findExistingConnection(ctx context.Context, env *Env, u upstream) (catalog.Connection, error) {
	connections, err := apiclient.Connections.List(ctx, env.Company)
	if connections = slices.DeleteFunc(connections, func(c catalog.Connection) bool { return !u.matchesConnection(c) }); err != nil || len(connections) == 0 {
		return catalog.Connection{}, err
	}
	companyProfiles, err := apiclient.Profiles.List(ctx, env.Company)
	for _, c := range connections {
		if c.Status == "draft" || findProfile(companyProfiles, "app:"+string(c.ID)) != nil {
			return c, err
		}
	}
	return catalog.Connection{}, err
}

func findProfile(candidates []profiles.Detail, key string) *profiles.Detail {
	if index := slices.IndexFunc(candidates, func(p profiles.Detail) bool { return p.ProfileKey == key }); index >= 0 {
		return &candidates[index]
	}
	return nil
}

func createConnection(ctx context.Context, env *Env, u upstream) (catalog.Connection, error) {
	sendRequest := func() (apps.ConnectResult, error) {
		defer env.Term.Err.StartSpinner("Connecting to " + cmp.Or(u.Name, u.GalleryKey, u.Link))()
		return env.Client.Post[apps.ConnectResult](ctx, env.Company.BuildPath("/tools/apps/connect"), u.ConnectRequest)
	}
	created, err := sendRequest()
	if apiclient.GetError(err).Code == "credential_required" {
		if !env.Term.IsInteractive() {
			return created.Connection, newExitError(exitError, "the server requires a credential: pass it with --token-env or --token-file, and add --header unless it is a bearer token")
		}
		if u.CredentialValues[mcpconfig.BearerKey], err = env.Term.PromptSecret(ctx, "The server requires a bearer token"); err == nil {
			created, err = sendRequest()
		}
	}
	if err == nil && created.Auth != nil {
		err = waitForOAuth(ctx, env, created.Connection, created.Auth.StartURL)
	}
	return created.Connection, err
}

// refreshConnection starts the changed command of c, and refreshes its tools. On error it returns c unchanged.
func refreshConnection(ctx context.Context, env *Env, c catalog.Connection) (catalog.Connection, error) {
	stopSpinner := env.Term.Err.StartSpinner("Connecting to " + c.Name)
	refreshed, err := env.Client.Post[catalog.RefreshResult](ctx, apiclient.BuildConnectionPath(c.ID, "/catalog/refresh"), nil)
	if stopSpinner(); err == nil {
		c = refreshed.Connection
		env.Term.Err.PrintSuccess("Updated the command of %s; its credential is unchanged.", term.Bold.Apply(c.Name))
	}
	return c, err
}

// reactivateApp activates a draft whose setup was finished earlier, because finishing it again would reset its access to the defaults.
// If gatewayOnly is true, it first unbinds the company and every agent. It returns c unchanged if c was never finished.
func reactivateApp(ctx context.Context, env *Env, c catalog.Connection, gatewayOnly bool) (catalog.Connection, error) {
	companyProfiles, err := apiclient.Profiles.List(ctx, env.Company)
	profile := findProfile(companyProfiles, "app:"+string(c.ID))
	if err != nil || profile == nil {
		return c, err
	}
	for _, b := range profile.Bindings {
		if gatewayOnly && (b.TargetType == policy.TargetCompany || b.TargetType == policy.TargetAgent) {
			if _, err := env.Client.Fetch(ctx, http.MethodPost, env.Company.BuildPath("/tools/profiles/"+string(b.ProfileID)+"/unbind"), b.Target); err != nil {
				return c, err
			}
		}
	}
	return env.Client.FetchJSON[catalog.Connection](ctx, http.MethodPatch, apiclient.BuildConnectionPath(c.ID, ""), apiclient.Fields{"status": "active"})
}

// checkCallable returns an error if c is disabled, has no usable credential, or has an invalid config.
// connect does not repair these states, because they may be intentional.
func checkCallable(ctx context.Context, env *Env, c catalog.Connection) error {
	const message = "%s exists, but its calls are denied. %s. Repair it in the console, at /apps/%s/settings"
	if c.Status != "active" || !c.Enabled {
		return newExitError(exitError, message, c.Name, "It is disabled", c.ID)
	}
	report, err := env.Client.Get[alerts.Report](ctx, env.Company.BuildPath("/tools/apps/attention"))
	if err != nil {
		return err
	}
	for _, app := range report.Apps {
		for _, alert := range app.Alerts {
			if alert.ConnectionID == c.ID && (alert.Reason == alerts.MissingCredential || alert.Reason == alerts.InvalidConfig) {
				return newExitError(exitError, message, c.Name, alert.Message, c.ID)
			}
		}
	}
	return nil
}

func restartOAuth(ctx context.Context, env *Env, c catalog.Connection) error {
	started, err := env.Client.Post[oauthclient.StartedAuthorization](ctx, "/api/tools/oauth/"+string(c.ID)+"/start", nil)
	if err != nil {
		return err
	}
	return waitForOAuth(ctx, env, c, started.AuthorizationURL)
}

// waitForOAuth prints authorizationURL, and polls c until the tool discovery that follows the user's consent completes.
func waitForOAuth(ctx context.Context, env *Env, c catalog.Connection, authorizationURL string) error {
	env.Term.Err.Printf("%s %s requires you to sign in. Open this URL in a browser that is signed in to your Toolgate account:\n\n  %s\n\n",
		term.Yellow.Apply("?"), term.Bold.Apply(c.Name), authorizationURL)
	if env.Term.IsInteractive() { // a sign-in link is a credential, and must not be written to a log
		if link, err := env.Client.Post[identity.Link](ctx, "/api/sign-in-links", nil); err == nil {
			env.Term.Err.Printf("If no browser is signed in, open this one-time link first:\n\n  %s\n\n", link.URL)
		}
	}
	defer env.Term.Err.StartSpinner("Waiting for the sign-in")()
	return pollUntil(ctx, env, func() (bool, error) {
		latest, err := env.Client.Get[catalog.Connection](ctx, apiclient.BuildConnectionPath(c.ID, ""))
		if err == nil && latest.HealthStatus == "error" && latest.HealthCheckedAt.After(*cmp.Or(c.HealthCheckedAt, &c.CreatedAt)) {
			err = newExitError(exitError, "tool discovery failed for %s: %s", c.Name, derefString(latest.HealthMessage))
		}
		return latest.LastCatalogRefreshAt != nil, err
	})
}

// maxListedTools limits each of the two lists of tool names in the connection summary.
const maxListedTools = 8

func printConnectionSummary(out *term.Writer, c connectionWithTools, gatewayOnly bool) {
	var readTools, writeTools []string
	for _, tool := range c.Tools {
		if tool.IsReadOnly {
			readTools = append(readTools, tool.Name)
		} else {
			writeTools = append(writeTools, tool.Name)
		}
	}
	formatNames := func(names []string) string {
		if omittedCount := len(names) - maxListedTools; omittedCount > 0 {
			names = append(names[:maxListedTools], fmt.Sprintf("and %d more", omittedCount))
		}
		return cmp.Or(strings.Join(names, ", "), "none")
	}
	grantees := "the gateway and every agent"
	if gatewayOnly {
		grantees = "the gateway"
	}
	out.PrintSuccess("Connected %s, with %s for %s", term.Bold.Apply(c.Key), term.FormatCount(len(c.Tools), "tool"), grantees)
	out.PrintFields([]term.Row{{term.Green.Apply("  Allowed"), formatNames(readTools)}, {term.Yellow.Apply("  Ask first"), formatNames(writeTools)}})
	for _, skipped := range c.SkippedTools[:min(len(c.SkippedTools), maxListedTools)] {
		out.PrintWarning("Skipped %s. %s", skipped.Name, skipped.Reason)
	}
	if len(c.SkippedTools) > maxListedTools {
		out.PrintWarning("More tools were skipped. The console lists them at /apps/%s", c.ID)
	}
}
