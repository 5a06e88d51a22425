package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/pflag"
	"go.temporal.io/sdk/client"

	"toolgate/internal/operations/rollback"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/temporalconn"
	"toolgate/migrations"
	"toolgate/worker"
)

// RegisterEmbeddedFlags binds the options that every server command has.
func RegisterEmbeddedFlags(flags *pflag.FlagSet, options *temporalconn.EmbeddedOptions) {
	RegisterDataDir(flags, &options.DataDir)
	flags.BoolVar(&options.DisableFastPaths, "disable-temporal-fast-paths", false,
		"run the embedded Temporal with its default store and gRPC transport, which is slower")
}

// BackendOptions select the embedded servers, or external ones if the flags give their addresses.
type BackendOptions struct {
	temporalconn.EmbeddedOptions
	// StartEmbedded is injected by the caller, so that this package does not link Temporal's server.
	StartEmbedded func(context.Context, temporalconn.EmbeddedOptions, *slog.Logger) (temporalconn.Servers, error)

	external     temporalconn.Endpoints
	minFreeBytes int64
}

func (o *BackendOptions) registerFlags(flags *pflag.FlagSet) {
	RegisterEmbeddedFlags(flags, &o.EmbeddedOptions)
	o.external.RegisterFlags(flags)
	flags.Int64Var(&o.minFreeBytes, "min-free-bytes", 0,
		"free disk space below which new calls are rejected (default an eighth of the file system, from 128 MiB to 1 GiB)")
}

// backend holds a process's clients of PostgreSQL and Temporal, embedded or external.
type backend struct {
	temporalconn.Servers
	Temporal client.Client
	// Breaker guards the workflow starts and signals that requests wait for.
	Breaker   *limits.CircuitBreaker
	Workflows *worker.WorkflowClient
	Disk      *diskspace.Monitor

	log *slog.Logger
}

// openBackend starts the embedded servers or resolves the external ones, and connects to Temporal. ctx bounds only the startup.
func openBackend(ctx context.Context, options BackendOptions, log *slog.Logger) (*backend, error) {
	b := &backend{log: log}
	var err error
	switch hasDatabase, hasTemporal := options.external.DatabaseURL != "", options.external.Temporal.Address != ""; {
	case hasDatabase && hasTemporal:
		b.Endpoints = options.external
		b.Addrs, err = resolveEndpoints(ctx, b.Endpoints)
	case hasDatabase || hasTemporal:
		err = errors.New("give both --database-url and --temporal-address to use your own servers, or neither to use the embedded ones")
	default:
		b.Servers, err = options.StartEmbedded(ctx, options.EmbeddedOptions, log)
	}
	if err == nil {
		b.Disk, err = diskspace.NewMonitor(b.Endpoints.DatabaseDir, options.minFreeBytes, log)
	}
	if err == nil {
		b.Temporal, err = b.Endpoints.Temporal.Dial(ctx, log, worker.EnableTracing, func(o *client.Options) { o.ConnectionOptions.DialOptions = b.DialOptions })
	}
	if err != nil {
		b.close()
		return nil, err
	}
	b.Breaker = limits.NewCircuitBreaker("Temporal", func(ctx context.Context) error { return temporalconn.Probe(ctx, b.Temporal) }, log)
	b.Workflows = worker.NewWorkflowClient(b.Temporal, b.Breaker)
	return b, nil
}

// resolveEndpoints returns all TCP addresses to which the endpoints' host names currently resolve.
func resolveEndpoints(ctx context.Context, endpoints temporalconn.Endpoints) ([]netip.AddrPort, error) {
	addrs, err := resolveAddress(ctx, endpoints.Temporal.Address)
	if err != nil {
		return nil, fmt.Errorf("--temporal-address: %w", err)
	}
	database, err := pgconn.ParseConfig(endpoints.DatabaseURL)
	if err != nil {
		return nil, db.ErrInvalidURL
	}
	for _, server := range append(database.Fallbacks, &pgconn.FallbackConfig{Host: database.Host, Port: database.Port}) {
		network, address := pgconn.NetworkAddress(server.Host, server.Port)
		if network != "tcp" {
			continue
		}
		resolved, err := resolveAddress(ctx, address)
		if err != nil {
			return nil, fmt.Errorf("--database-url: %w", err)
		}
		addrs = append(addrs, resolved...)
	}
	return addrs, nil
}

func resolveAddress(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, fmt.Errorf("%q is not a port number", portText)
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	addrs := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		addrs[i] = netip.AddrPortFrom(ip.Unmap(), uint16(port))
	}
	return addrs, err
}

// close also stops the embedded servers, so workers and database pools must be closed first.
func (b *backend) close() {
	if b.Temporal != nil {
		b.Temporal.Close()
	}
	b.Stop(b.log)
}

// databaseFlags are the operator's declarations about the database's durability.
type databaseFlags struct {
	allowFsyncOff       bool
	synchronousReplicas bool
}

func (f *databaseFlags) registerFlags(flags *pflag.FlagSet) {
	flags.BoolVar(&f.allowFsyncOff, "allow-fsync-off", false, "accept a database that has fsync=off, although a crash of its host can then cause a call to be sent twice")
	RegisterSynchronousReplicas(flags, &f.synchronousReplicas)
}

// RegisterSynchronousReplicas binds value to the --synchronous-replicas flag.
func RegisterSynchronousReplicas(flags *pflag.FlagSet, value *bool) {
	flags.BoolVar(value, "synchronous-replicas", false, "declare that a failover loses no commit, so that a new timeline is not treated as a restore")
}

func (f *databaseFlags) getPoolOptions() db.Options {
	return db.Options{RequireFsync: !f.allowFsyncOff, WaitForReplicas: f.synchronousReplicas}
}

// openPool migrates the database at url, and returns a pool whose new connections are checked by the returned detector.
// onError observes the server's errors on that pool.
func (f *databaseFlags) openPool(ctx context.Context, url string, onError func(error), log *slog.Logger) (*pgxpool.Pool, *rollback.Detector, error) {
	options := f.getPoolOptions()
	// The detector needs the current schema, so the migrations use a pool without it.
	migrationPool, err := db.OpenWithOptions(ctx, url, options)
	if err != nil {
		return nil, nil, err
	}
	defer migrationPool.Close()
	if err := db.CheckDedicatedSessions(ctx, migrationPool); err != nil {
		return nil, nil, err
	}
	if err := migrations.Apply(ctx, migrationPool); err != nil {
		return nil, nil, err
	}
	detector := &rollback.Detector{IgnoreTimeline: f.synchronousReplicas, Log: log}
	options.AfterConnect, options.OnError = detector.CheckConnection, onError
	pool, err := db.OpenWithOptions(ctx, url, options)
	return pool, detector, err
}
