package server

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/pflag"

	"toolgate/internal/auth/issuer"
	"toolgate/internal/auth/signin"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/slack"
	"toolgate/internal/platform/temporalconn"
)

// Config configures a gateway or a worker process.
type Config struct {
	// IsWorker selects a process that runs workflows, and serves only /api/health.
	IsWorker      bool
	Version       string
	Backend       BackendOptions
	ListenAddress string
	DrainTimeout  time.Duration
	Limits        limits.Limits

	database            databaseFlags
	network             networkFlags
	operations          operationsFlags
	publicURL           string
	slackAPIURL         string
	isInternetReachable bool
	allowPrivate        []string
	taskQueues          []string
	sso                 signin.Provider

	maxLandlockABI int // negative for no limit
}

// NewConfig returns a Config with the default of every setting, whether or not its flags are registered later.
func NewConfig(listenAddress string) *Config {
	c := &Config{ListenAddress: listenAddress, DrainTimeout: 30 * time.Second, Limits: limits.NewDefault(), maxLandlockABI: -1, slackAPIURL: slack.DefaultAPIURL}
	c.Backend.DataDir, c.Backend.external.Temporal.Namespace = GetDefaultDataDir(), temporalconn.DefaultNamespace
	c.sso.EmailClaim, c.sso.GroupsClaim = issuer.StandardEmailClaim, signin.DefaultGroupsClaim
	return c
}

// RegisterFlags binds c, which must come from NewConfig, to the flags and environment variables of `serve` and `worker`.
func (c *Config) RegisterFlags(flags *pflag.FlagSet) {
	c.Backend.registerFlags(flags)
	c.database.registerFlags(flags)
	c.network.registerFlags(flags)
	c.operations.registerFlags(flags)
	flags.StringVar(&c.ListenAddress, "listen", c.ListenAddress, "`address` to serve on")
	flags.StringVar(&c.publicURL, "public-url", os.Getenv("PAPERCLIP_PUBLIC_URL"), "`URL` at which users and providers reach this instance")
	flags.BoolVar(&c.isInternetReachable, "internet-reachable", false, "OAuth providers can fetch --public-url, so prefer a client ID metadata document to dynamic registration")
	flags.StringVar(&c.slackAPIURL, "slack-api-url", c.slackAPIURL, "base `URL` of Slack's Web API, such as https://slack-gov.com/api for GovSlack")
	flags.StringSliceVar(&c.allowPrivate, "allow-private", nil, "private `CIDR` ranges that a public instance may call")
	flags.StringSliceVar(&c.taskQueues, "task-queue", nil, "`names` of the task queues whose pinned stdio connections run in this process")
	flags.DurationVar(&c.DrainTimeout, "drain", c.DrainTimeout, "timeout for calls in flight to finish at shutdown")

	flags.IntVar(&c.maxLandlockABI, "max-landlock-abi", c.maxLandlockABI, "for testing: limit the stdio sandbox to the Landlock ABI `version` of an older kernel")

	flags.StringVar(&c.sso.Issuer, "oidc-issuer", "", "`URL` of an OpenID Connect provider that users can sign in with")
	flags.StringVar(&c.sso.ClientID, "oidc-client-id", "", "this instance's client `ID` at --oidc-issuer; its secret is read from TOOLGATE_OIDC_CLIENT_SECRET")
	flags.StringVar(&c.sso.EmailClaim, "oidc-email-claim", c.sso.EmailClaim, "`claim` with a user's email address; any other than email is trusted without verification, and needs a single-tenant issuer")
	flags.StringVar(&c.sso.GroupsClaim, "oidc-groups-claim", c.sso.GroupsClaim, "`claim` that lists a user's groups, or none; it is ignored for a multi-tenant issuer")
	c.sso.ClientSecret = os.Getenv("TOOLGATE_OIDC_CLIENT_SECRET")
	l := &c.Limits
	for _, f := range listUsageFlags(l) {
		flags.Int64Var(&f.bound.PerCompany, f.name, f.bound.PerCompany, "per-company limit on "+f.description)
		flags.Int64Var(&f.bound.PerCaller, f.name+"-per-caller", f.bound.PerCaller, "per-caller limit on "+f.description)
	}
	flags.DurationVar(&l.RunIdle, "run-idle", l.RunIdle, "how long a run stays open without a request or an open call")
	flags.DurationVar(&l.LabelTTL, "label-ttl", l.LabelTTL, "how long a run or a token holds a data-flow label after it last received it")
	flags.Int64Var(&l.RequestBytes, "max-request-bytes", l.RequestBytes, "maximum size of a request body")
	flags.Int64Var(&l.ResultBytes, "max-result-bytes", l.ResultBytes, "maximum size of a result, after decoding")
	flags.IntVar(&l.JSONDepth, "max-json-depth", l.JSONDepth, "maximum nesting depth of JSON")
	flags.IntVar(&l.ToolsPerCompany, "max-tools", l.ToolsPerCompany, "maximum number of tools in a company")
	flags.IntVar(&l.CallsPerProcess, "max-calls", l.CallsPerProcess, "maximum number of calls in flight in this process")
	flags.IntVar(&l.CallsPerCaller, "max-calls-per-caller", l.CallsPerCaller, "maximum number of calls in flight from one agent or gateway token")
	flags.Int64Var(&l.OpenRequests, "max-requests", l.OpenRequests, "maximum open requests in this process, including long polls; one caller may use a quarter")
	flags.Int64Var(&l.OpenStreams, "max-streams", l.OpenStreams, "maximum open MCP notification streams in this process; one caller may use a quarter")
	flags.Int64Var(&l.BufferedBytes, "max-held-bytes", l.BufferedBytes, "maximum bytes of large requests in memory, and separately of arguments, upstream responses and webhook payloads; one caller may use half")
	flags.IntVar(&l.Runtimes, "max-runtimes", l.Runtimes, "maximum number of stdio processes in this process")
	flags.DurationVar(&l.RuntimeIdle, "runtime-idle", l.RuntimeIdle, "idle timeout of a stdio process")
	flags.IntVar(&l.UpstreamSessions, "max-upstream-sessions", l.UpstreamSessions, "maximum number of sessions with MCP servers over HTTP in this process")
	flags.DurationVar(&l.UpstreamSessionIdle, "upstream-session-idle", l.UpstreamSessionIdle, "idle timeout of a session with an MCP server over HTTP")
	flags.IntVar(&l.Listings, "max-listings", l.Listings, "maximum number of tool listings running or waiting in this process")
	flags.IntVar(&l.AuthFailures, "max-auth-failures", l.AuthFailures, "maximum rejected tokens from one address in a minute, after which it receives status 429")
}

// validate returns an error that names a flag with an invalid value.
func (c *Config) validate() error {
	switch l := c.Limits; {
	case c.IsWorker && c.Backend.external.DatabaseURL == "":
		return errors.New("a worker needs --database-url and --temporal-address; 'toolgate services' prints them")
	case min(l.RequestBytes, l.ResultBytes, l.OpenRequests, l.OpenStreams, l.BufferedBytes) <= 0,
		min(l.JSONDepth, l.ToolsPerCompany, l.CallsPerProcess, l.CallsPerCaller, l.Listings, l.AuthFailures, l.Runtimes, l.UpstreamSessions) <= 0:
		return errors.New("each --max-* limit must be at least 1")
	case l.RunIdle < time.Hour:
		return errors.New("--run-idle must be at least 1h, such as 168h")
	case l.LabelTTL < 5*time.Minute:
		return errors.New("--label-ttl must be at least 5m, such as 8h")
	case c.Backend.minFreeBytes < 0:
		return errors.New("--min-free-bytes must not be negative")
	case c.DrainTimeout < 0:
		return errors.New("--drain must not be negative")
	case l.RuntimeIdle <= 0:
		return errors.New("--runtime-idle must be a positive duration, such as 10m")
	case l.UpstreamSessionIdle <= 0:
		return errors.New("--upstream-session-idle must be a positive duration, such as 1h")
	}
	for _, f := range listUsageFlags(&c.Limits) {
		if min(f.bound.PerCompany, f.bound.PerCaller) < 1 {
			return fmt.Errorf("--%s and --%[1]s-per-caller must each be at least 1", f.name)
		}
	}
	for _, name := range c.taskQueues {
		if !runtimes.IsQueueName(name) {
			return fmt.Errorf("--task-queue is %q; give up to 100 letters, digits and . _ : -", name)
		}
	}
	return c.sso.Validate()
}

// usageFlag describes a limit that has a per-company flag and a per-caller flag.
type usageFlag struct {
	name, description string
	bound             *limits.UsageBound
}

func listUsageFlags(l *limits.Limits) []usageFlag {
	return []usageFlag{
		{"max-waiting-calls", "calls that await an approval or a runtime", &l.WaitingCalls},
		{"max-waiting-bytes", "bytes of arguments in waiting calls, and separately of unacknowledged messages", &l.WaitingBytes},
		{"max-open-runs", "runs that have not finished", &l.OpenRuns},
		{"max-conversations", "conversations", &l.Conversations},
		{"max-deliveries", "unacknowledged messages, and separately of webhook requests being retried", &l.Deliveries},
	}
}
