package cli

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/sandbox"
)

const doctorRequestTimeout = 20 * time.Second

// checkStatus is the outcome of one check. Only checkProblem changes the exit code.
type checkStatus string

const (
	checkOK      checkStatus = "ok"
	checkWarning checkStatus = "warning"
	checkProblem checkStatus = "problem"
)

type checkResult struct {
	Check   string      `json:"check"`
	Status  checkStatus `json:"status"`
	Message string      `json:"message"`
	Fix     string      `json:"fix,omitzero"`
}

type doctorReport struct {
	OK     bool          `json:"ok"`
	Checks []checkResult `json:"checks"`
}

// doctor holds what the checks have learned about the instance.
type doctor struct {
	host                    Host             // with the selected data directory
	client                  apiclient.Client // without a key
	isResponding, isDiskLow bool
	failureCode             string // of /api/health; empty if the instance can accept calls
	publicURL               string // empty if it is unknown
	results                 []checkResult
}

func (d *doctor) addResult(check string, status checkStatus, message, fix string) {
	d.results = append(d.results, checkResult{check, status, message, fix})
}

func newDoctorCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "doctor", Short: "Check the installation, and show how to fix each problem", Args: cobra.NoArgs,
		Long: "Checks the instance, your key, PostgreSQL, disk space, the sandbox, the public URL and the MCP servers and hooks in your clients' config files.\nIt changes nothing, and exits with 1 if it finds a problem.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			env, keyErr := loader.load()
			if env.Client.URL == "" || getExitCode(keyErr) == exitUsage {
				return keyErr
			}
			d := &doctor{host: loader.host, client: apiclient.Client{URL: env.Client.URL, Direct: env.Client.Direct}}
			d.host.DataDir = env.dataDir
			d.checkInstance(ctx)
			if d.isResponding {
				d.checkKey(ctx, env.Client, keyErr)
				d.checkPublicURL(ctx)
			}
			d.checkPostgres(ctx)
			d.checkDiskSpace()
			d.checkSandbox()
			d.checkClients(ctx)
			d.checkHooks(ctx)
			report := doctorReport{!slices.ContainsFunc(d.results, func(r checkResult) bool { return r.Status == checkProblem }), d.results}
			err := env.Term.PrintResult(report, ctx.Err(), func() { printCheckResults(env.Term.Out, d.results) })
			if err == nil && !report.OK {
				return newSilentExitError(exitError)
			}
			return err
		},
	}
}

func printCheckResults(out *term.Writer, results []checkResult) {
	styles := map[checkStatus]term.Style{checkOK: term.Green, checkWarning: term.Yellow, checkProblem: term.Red}
	var rows []term.Row
	for _, result := range results {
		rows = append(rows, term.Row{styles[result.Status].Apply(string(result.Status)), term.Bold.Apply(result.Check), result.Message})
		if result.Fix != "" {
			rows = append(rows, term.Row{"", "", "Fix: " + result.Fix})
		}
	}
	out.PrintFields(rows)
}

// checkInstance reads the instance's health, which the other checks use.
func (d *doctor) checkInstance(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, doctorRequestTimeout)
	defer cancel()
	response, err := d.client.Send(ctx, http.MethodGet, "/api/health", nil)
	var health struct {
		Status   string          `json:"status"`
		Code     string          `json:"code"`
		Reason   string          `json:"reason"`
		Warnings []healthWarning `json:"warnings"`
	}
	if err != nil || json.Unmarshal(response.Body, &health) != nil || health.Status == "" {
		d.addResult("instance", checkProblem, "no instance responds at "+formatOrigin(d.client.URL),
			"run 'toolgate service status', 'toolgate service install' or 'toolgate serve'; for a remote instance, check its URL and run 'toolgate login URL'")
		return
	}
	d.isResponding, d.failureCode = true, health.Code
	if health.Status == "ok" {
		d.addResult("instance", checkOK, "running at "+formatOrigin(d.client.URL), "")
	} else {
		d.addResult("instance", checkProblem, "cannot accept calls: "+health.Reason, readLogFix)
	}
	for _, warning := range health.Warnings {
		if warning.Code == "disk_space_low" {
			d.isDiskLow = true
		} else {
			d.addResult("instance", checkWarning, warning.Reason, readLogFix)
		}
	}
}

const readLogFix = "read the instance's log, which 'toolgate service status' locates"

// formatOrigin returns the scheme and host of a valid URL, whose other parts may contain a secret.
func formatOrigin(rawURL string) string {
	parsed, err := url.Parse(rawURL)
	if err != nil {
		return ""
	}
	return parsed.Scheme + "://" + parsed.Host
}

func isLoopbackURL(rawURL string) bool {
	parsed, err := url.Parse(rawURL)
	return err == nil && egress.IsLoopbackName(parsed.Hostname())
}

// checkKey checks the key of client. loadErr is the error from looking for one.
func (d *doctor) checkKey(ctx context.Context, client apiclient.Client, loadErr error) {
	ctx, cancel := context.WithTimeout(ctx, doctorRequestTimeout)
	defer cancel()
	fix := fmt.Sprintf("run 'toolgate login %s' with a key from the console or from the instance's %s", formatOrigin(client.URL), d.host.KeyFile)
	if loadErr != nil {
		d.addResult("key", checkProblem, "no API key was found for this instance", fix)
	} else if _, err := client.Get[jsontext.Value](ctx, "/api/me"); err != nil {
		d.addResult("key", checkProblem, "your API key could not be verified: "+err.Error(), fix)
	} else {
		d.addResult("key", checkOK, "the instance accepts your API key", "")
	}
}

// fetchPublicURL returns the --public-url of the instance at client.URL, which is its OAuth issuer.
func fetchPublicURL(ctx context.Context, client apiclient.Client) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, doctorRequestTimeout)
	defer cancel()
	metadata, err := client.Get[authserver.ServerMetadata](ctx, authserver.MetadataPath)
	return metadata.Issuer, err
}

func (d *doctor) checkPublicURL(ctx context.Context) {
	const check, fix = "public-url", "set TOOLGATE_PUBLIC_URL to the URL at which users reach the instance, and check its DNS record, certificate and proxy"
	var err error
	if d.publicURL, err = fetchPublicURL(ctx, d.client); err != nil {
		d.addResult(check, checkProblem, "the instance does not publish its OAuth metadata: "+err.Error(), "make the reverse proxy forward /.well-known/")
		return
	}
	isLoopback := isLoopbackURL(d.publicURL)
	if isLoopback && !isLoopbackURL(d.client.URL) {
		d.addResult(check, checkProblem, d.publicURL+" is reachable only on the instance's host", fix)
		return
	}
	switch reportedURL, err := fetchPublicURL(ctx, apiclient.Client{URL: d.publicURL}); {
	case err != nil:
		d.addResult(check, checkProblem, d.publicURL+" does not reach the instance: "+err.Error(), fix)
	case reportedURL != d.publicURL:
		d.addResult(check, checkProblem, d.publicURL+" reaches an instance with another public URL", fix)
	case !isLoopback && !strings.HasPrefix(d.publicURL, "https:"):
		d.addResult(check, checkWarning, d.publicURL+" is not encrypted", "set TOOLGATE_TLS_CERT and TOOLGATE_TLS_KEY, or add a TLS-terminating proxy")
	default:
		d.addResult(check, checkOK, d.publicURL+" reaches the instance", "")
	}
}

// checkPostgres checks the instance's database, and the programs that the next start on this host needs.
func (d *doctor) checkPostgres(ctx context.Context) {
	const check = "postgresql"
	_, statErr := os.Stat(filepath.Join(d.host.DataDir, "postgres"))
	switch {
	case d.failureCode == "database_unavailable":
		d.addResult(check, checkProblem, "the instance cannot write to its database", "read postgres.log in the data directory, or check the server at TOOLGATE_DATABASE_URL")
	case isLoopbackURL(d.client.URL) && (statErr == nil || !d.isResponding):
		if dir, major, err := d.host.FindPostgres(ctx, d.host.DataDir); err != nil {
			problem, fix, _ := strings.Cut(err.Error(), ": ")
			d.addResult(check, checkProblem, problem, fix)
		} else {
			d.addResult(check, checkOK, fmt.Sprintf("version %d in %s", major, dir), "")
		}
	case d.isResponding && d.failureCode == "":
		d.addResult(check, checkOK, "the instance's database accepts writes", "")
	}
}

// checkDiskSpace uses the level that the instance reports, or measures the data directory if the local instance is not running.
func (d *doctor) checkDiskSpace() {
	const check, fix = "disk", "free space on the database's file system, or shorten TOOLGATE_KEEP_RESULTS and TOOLGATE_KEEP_AUDIT"
	isFull, isLow, message := d.failureCode == "disk_full", d.isDiskLow, "the instance reports no shortage of space"
	if !d.isResponding {
		if !isLoopbackURL(d.client.URL) {
			return
		}
		dir, _ := filepath.Abs(d.host.DataDir) // NewMonitor reports an unusable path
		monitor, err := diskspace.NewMonitor(dir, 0, slog.Default())
		for ; err != nil && dir != filepath.Dir(dir); monitor, err = diskspace.NewMonitor(dir, 0, slog.Default()) {
			dir = filepath.Dir(dir) // the first start creates the data directory
		}
		isFull, isLow, message = monitor.GetLevel() == diskspace.Full, monitor.GetLevel() == diskspace.Low, dir+" has enough free space"
	}
	switch {
	case isFull:
		d.addResult(check, checkProblem, "the database's disk is full, so calls are rejected", fix)
	case isLow:
		d.addResult(check, checkWarning, "the database's disk is nearly full", fix)
	default:
		d.addResult(check, checkOK, message, "")
	}
}

// checkSandbox starts a shell in the sandbox of this host.
func (d *doctor) checkSandbox() {
	const check = "sandbox"
	cmd, err := sandbox.Command(sandbox.Policy{}, "/bin/sh", []string{"-c", ":"}, nil)
	var output []byte
	if err == nil {
		cmd.Dir = "/"
		output, err = cmd.CombinedOutput()
	}
	if err != nil {
		d.addResult(check, checkProblem, "stdio servers and 'toolgate run' cannot start: "+cmp.Or(strings.TrimSpace(string(output)), err.Error()),
			"use macOS, or Linux 5.13 or later with Landlock and seccomp enabled")
	} else if err := sandbox.CheckMountNamespace(sandbox.Policy{}); err != nil {
		d.addResult(check, checkWarning, "under 'toolgate run', an agent cannot create files directly in its working directory: "+err.Error(),
			"allow unprivileged user namespaces; on Ubuntu, install the .deb package, which has an AppArmor profile for that")
	} else {
		d.addResult(check, checkOK, "stdio servers and 'toolgate run' can be sandboxed on this host", "")
	}
}
