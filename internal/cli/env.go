package cli

import (
	"cmp"
	"context"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"toolgate/internal/auth/identity"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/platform/hostconfig"
	"toolgate/internal/platform/ids"
)

// Env holds the dependencies of a running command.
type Env struct {
	Client  apiclient.Client
	Term    *term.Terminal
	Company apiclient.Company // zero until selectCompany succeeds

	companyName string // value of --company
	dataDir     string // value of --data, or its default
}

// selectCompany sets env.Company to the company named by --company, or to the user's only company.
func selectCompany(ctx context.Context, env *Env) (err error) {
	env.Company.Client = env.Client
	if id, parseErr := ids.Parse(env.companyName); parseErr == nil {
		env.Company.Company, err = env.Client.Get[identity.Company](ctx, "/api/companies/"+string(id))
		return err
	}
	companies, err := env.Client.Get[[]identity.Company](ctx, "/api/companies")
	identify := func(c identity.Company) (ids.UUID, string) { return c.ID, c.Name }
	switch {
	case err != nil:
	case env.companyName != "":
		env.Company.Company, err = apiclient.FindUnique("company", env.companyName, companies, identify)
	case len(companies) == 1:
		env.Company.Company = companies[0]
	default:
		err = newExitError(exitUsage, "select a company with --company or TOOLGATE_COMPANY%s", apiclient.FormatChoices(companies, identify))
	}
	return err
}

// envLoader builds an Env from the flags that all client commands share.
type envLoader struct {
	host                      Host
	url, companyName, dataDir string
	printJSON                 bool
}

func (l *envLoader) registerFlags(flags *pflag.FlagSet) {
	flags.StringVar(&l.url, "url", "", "`URL` of the instance (default: $TOOLGATE_URL, or the local instance)")
	flags.StringVar(&l.companyName, "company", "", "`name` or ID of the company (default: $TOOLGATE_COMPANY, or your only company)")
	flags.StringVar(&l.dataDir, "data", "", "data `directory` of the local instance (default: $TOOLGATE_DATA, or "+l.host.DataDir+")")
	flags.BoolVar(&l.printJSON, "json", false, "print the result as JSON")
}

// load returns an Env without a company. It sends no request.
func (l *envLoader) load() (*Env, error) {
	getSetting := func(flag, value string) string { return cmp.Or(value, os.Getenv(hostconfig.GetVariableName(flag))) }
	host, dataDir := l.host, getSetting("data", l.dataDir)
	host.DataDir = cmp.Or(dataDir, host.DataDir)
	env := &Env{Term: term.New(l.printJSON), companyName: getSetting("company", l.companyName), dataDir: host.DataDir}
	target := login{URL: getSetting("url", l.url), Key: os.Getenv(keyVariable)}
	var err error
	if target.Key == "" && dataDir == "" {
		if target, err = applyStoredLogin(target); err != nil {
			return env, err
		}
	}
	env.Client, err = host.newClient(target.URL, target.Key)
	return env, err
}

// wrapCommand returns a cobra RunE function that loads the Env, selects the company and calls run.
func (l *envLoader) wrapCommand(run func(ctx context.Context, env *Env, args []string) error) func(*cobra.Command, []string) error {
	return l.wrapInstanceCommand(func(ctx context.Context, env *Env, args []string) error {
		if err := selectCompany(ctx, env); err != nil {
			return err
		}
		return run(ctx, env, args)
	})
}

// wrapInstanceCommand is wrapCommand without a company.
func (l *envLoader) wrapInstanceCommand(run func(ctx context.Context, env *Env, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		env, err := l.load()
		if err != nil {
			return err
		}
		return run(cmd.Context(), env, args)
	}
}

// Host locates the files in which a local instance stores its URL and its admin key.
type Host struct {
	DataDir              string // default for --data
	AddressFile, KeyFile string // relative to DataDir
	DefaultURL           string
	// FindPostgres returns the directory and major version of the PostgreSQL programs that an instance in dataDir would start.
	FindPostgres func(ctx context.Context, dataDir string) (dir string, major int, err error)
}

// keyVariable has no equivalent flag, because other OS users can read a process's command line.
const keyVariable = "TOOLGATE_KEY"

// newClient returns a client for instanceURL and key, and reads whichever is empty from the data directory.
// The key from the data directory is sent only to the URL stored in that directory, and never through a proxy.
func (h Host) newClient(instanceURL, key string) (apiclient.Client, error) {
	localURL, localURLErr := h.readFile(h.AddressFile)
	client := apiclient.Client{URL: strings.TrimRight(cmp.Or(instanceURL, localURL, h.DefaultURL), "/"), Key: trimSpaceAndBOM(key)}
	if parsed, err := url.Parse(client.URL); err != nil || parsed.Host == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return client, newExitError(exitUsage, "invalid instance URL %q; use a URL such as https://tools.example.com", client.URL)
	}
	switch {
	case client.Key != "":
		return client, nil
	case instanceURL != "" && client.URL != localURL:
		return client, newExitError(exitAuth, "set %s to an API key for %s, or run 'toolgate login'; the key in a data directory is sent only to that directory's instance", keyVariable, client.URL)
	case localURL == "":
		return client, newExitError(exitAuth, "no local instance found (%v); start one with 'toolgate serve', pass its --data, run 'toolgate login URL', or set TOOLGATE_URL and %s", localURLErr, keyVariable)
	}
	adminKey, err := h.readFile(h.KeyFile)
	if err != nil {
		return client, newExitError(exitAuth, "no key found (%v); set %s, or run 'toolgate login %s'", err, keyVariable, client.URL)
	}
	client.Key, client.Direct = adminKey, true
	client.CheckServer = func() error { return h.checkRunning(client.URL) }
	return client, nil
}

// checkRunning returns an error unless the data directory's instance is running at instanceURL.
// After that instance stops, another process could bind its port and receive the admin key.
func (h Host) checkRunning(instanceURL string) error {
	if h.readRunningURL() != instanceURL {
		return newExitError(exitUnavailable, "the instance in %s is not running at %s; start it with 'toolgate serve'", h.DataDir, instanceURL)
	}
	return nil
}

// readRunningURL returns the URL of the data directory's instance, or "" if it is not running.
func (h Host) readRunningURL() string {
	return trimSpaceAndBOM(hostconfig.ReadLockedFile(filepath.Join(h.DataDir, h.AddressFile)))
}

func (h Host) readFile(name string) (string, error) {
	text, err := os.ReadFile(filepath.Join(h.DataDir, name))
	return trimSpaceAndBOM(string(text)), err
}

func trimSpaceAndBOM(line string) string { return strings.Trim(line, "\ufeff \t\r\n") }
