package temporalconn

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"google.golang.org/grpc"

	"toolgate/internal/platform/hostconfig"
)

// EmbeddedLedgerName is the name of the ledger's database on the embedded PostgreSQL.
const EmbeddedLedgerName = "toolgate"

// ServicesFile is the file in the data directory that has the embedded servers' Endpoints while they run.
const ServicesFile = "services.env"

const (
	quote        = `'`
	escapedQuote = `'\''`
)

var assignmentPattern = regexp.MustCompile(`(?m)^export (\w+)='((?:[^']|'\\'')*)'$`)

// Endpoints are the connection settings of the database and Temporal.
type Endpoints struct {
	DatabaseURL string
	DatabaseDir string // on the database's file system; empty if that is not mounted on this machine
	Temporal    Settings
}

// RegisterDatabaseURL binds url to the --database-url flag.
func RegisterDatabaseURL(flags *pflag.FlagSet, url *string) {
	flags.StringVar(url, "database-url", "", "`URL` of your own PostgreSQL database; needs --temporal-address")
}

// RegisterFlags resets the endpoints to their defaults and binds each to its flag.
func (e *Endpoints) RegisterFlags(flags *pflag.FlagSet) {
	RegisterDatabaseURL(flags, &e.DatabaseURL)
	flags.StringVar(&e.DatabaseDir, "database-dir", "", "`directory` on your own database's file system, if this machine mounts it, so that its free space is monitored")
	e.Temporal.RegisterFlags(flags)
}

// ListVariables returns the NAME=value environment variables that configure a toolgate process to use these endpoints.
func (e Endpoints) ListVariables() []string {
	var bound Endpoints
	flags := bound.newFlagSet()
	bound = e

	var environ []string
	flags.VisitAll(func(flag *pflag.Flag) {
		if value := flag.Value.String(); value != "" {
			environ = append(environ, hostconfig.GetVariableName(flag.Name)+"="+value)
		}
	})
	return environ
}

// FormatShellExports returns the result of ListVariables as shell export statements, the format of ServicesFile.
func (e Endpoints) FormatShellExports() string {
	var text strings.Builder
	for _, variable := range e.ListVariables() {
		name, value, _ := strings.Cut(variable, "=")
		fmt.Fprintf(&text, "export %s='%s'\n", name, strings.ReplaceAll(value, quote, escapedQuote))
	}
	return text.String()
}

// ReadEndpoints reads the ServicesFile of the instance that is running in dataDir.
func ReadEndpoints(dataDir string) (Endpoints, error) {
	text, err := os.ReadFile(filepath.Join(dataDir, ServicesFile))
	if err != nil {
		return Endpoints{}, err
	}
	values := map[string]string{}
	for _, match := range assignmentPattern.FindAllStringSubmatch(string(text), -1) {
		values[match[1]] = strings.ReplaceAll(match[2], escapedQuote, quote)
	}
	var endpoints Endpoints
	err = hostconfig.ApplyEnvironment(endpoints.newFlagSet(), func(name string) string { return values[name] })
	return endpoints, err
}

// newFlagSet resets e to the defaults, and returns flags that are bound to it.
func (e *Endpoints) newFlagSet() *pflag.FlagSet {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	e.RegisterFlags(flags)
	return flags
}

// EmbeddedOptions configure the embedded servers.
type EmbeddedOptions struct {
	DataDir string
	// TemporalPort, if nonzero, makes Temporal's address and certificate persist across restarts. With 0, each start generates both.
	TemporalPort     uint16
	DisableFastPaths bool
}

// Servers are a running PostgreSQL and Temporal. For external servers, only Endpoints and Addrs are set.
type Servers struct {
	Endpoints Endpoints
	// Addrs are all the TCP addresses that the servers listen on, which egress must never dial.
	Addrs []netip.AddrPort
	// Console serves Temporal's web console under /temporal/, without authentication.
	Console http.Handler
	// DialOptions let a Temporal client in this process bypass the network, if the fast paths are on.
	DialOptions []grpc.DialOption
	Metrics     []prometheus.Collector
	// Cleanups stop the embedded servers, and remove ServicesFile and any temporary certificate. Stop calls them in reverse order.
	Cleanups []func() error
}

// Stop stops the embedded servers, if there are any, and logs each error.
func (s *Servers) Stop(log *slog.Logger) {
	for _, cleanup := range slices.Backward(s.Cleanups) {
		if err := cleanup(); err != nil {
			log.Error("the embedded servers did not stop cleanly", "error", err)
		}
	}
	s.Cleanups = nil
}
