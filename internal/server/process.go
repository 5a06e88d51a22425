// Package server wires the services of a gateway or worker process, and manages their startup and shutdown.
package server

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/activities"
	"toolgate/api"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/operations/retention"
	"toolgate/internal/platform/hostconfig"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/pubsub"
	"toolgate/worker"
	"toolgate/workflows"
)

// Process is a running gateway or worker: its services and its Temporal worker. It serves HTTP once Serve is called.
type Process struct {
	*api.Server
	site site

	cfg      *Config
	listener net.Listener
	hub      *pubsub.Hub
	closers  []func() // called in reverse order
	drainCtx context.Context

	workers   *worker.Supervisor
	schedules *worker.ScheduleMonitor
}

// Start opens the listener and the backend, builds the services and starts the worker. It then prints the address to out.
// ctx bounds only the startup.
func Start(ctx context.Context, cfg *Config, out io.Writer, log *slog.Logger) (_ *Process, err error) {
	p := &Process{cfg: cfg, hub: pubsub.NewHub(), drainCtx: ctx}
	defer func() {
		if err != nil {
			p.close()
		}
	}()
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	// The listener is opened first, so that a port conflict is reported before the slow steps.
	if p.listener, err = cfg.network.listen(cfg.ListenAddress, log); err != nil {
		return nil, err
	}
	p.addCloser(func() { _ = p.listener.Close() })
	if p.site, err = cfg.buildSite(p.listener); err != nil {
		return nil, err
	}

	if err := p.startTracing(ctx, log); err != nil {
		return nil, err
	}
	worker.SetWorkflowCacheSize(cfg.Limits)
	b, err := openBackend(ctx, cfg.Backend, log)
	if err != nil {
		return nil, err
	}
	p.addCloser(b.close)
	pool, rollbackDetector, err := cfg.database.openPool(ctx, b.Endpoints.DatabaseURL, b.Disk.ObserveError, log)
	if err != nil {
		return nil, err
	}
	p.addCloser(pool.Close)
	keys, err := openKeys(ctx, pool, cfg.Backend.DataDir)
	if err != nil {
		return nil, err
	}
	if err := p.syncSite(ctx, pool); err != nil {
		return nil, err
	}
	policy, err := cfg.operations.retention.Save(ctx, pool)
	if err != nil {
		return nil, err
	}
	log.Info("retention", "results", policy.Results.String(), "audit", policy.Audit.String())
	p.configureNamespace(ctx, b, log)

	stdioSandbox, err := configureSandbox(ctx, cfg)
	if err != nil {
		return nil, err
	}
	p.Server = buildAPIServer(cfg, p.site, b, pool, keys, p.hub, stdioSandbox, log)
	rollbackDetector.SetAfterRollback(p.Invocations.Executor.ReinsertClaimedCalls)
	if err := p.Catalog.Connections.MigrateURLCredentials(ctx, p.Invocations.Authorizer.UpdateTargetFingerprints); err != nil {
		log.Error("a credential in a connection's URL was not moved to a secret; remove it from the URL", "error", err)
	}
	p.workers = &worker.Supervisor{Log: log}
	p.schedules = &worker.ScheduleMonitor{Temporal: b.Temporal, Log: log, OnRecreate: func(ctx context.Context) { p.configureNamespace(ctx, b, log) }}
	p.HealthChecks = p.listHealthChecks(pool, b)
	p.addCloser(p.Catalog.Config.Kinds.Close)
	changeWatcher := catalog.NewChangeWatcher(p.Catalog, log)
	p.Snapshots.OnLoad = changeWatcher.SyncListeners
	p.addCloser(changeWatcher.Close)
	if err := p.serveMetrics(pool, b); err != nil {
		return nil, err
	}
	if err := p.startWorker(pool, b); err != nil {
		return nil, err
	}
	if cfg.IsWorker {
		_, _ = fmt.Fprintf(out, "Toolgate's worker is listening on %s\n", p.site.address)
		return p, nil
	}
	return p, p.bootstrapGateway(ctx, out)
}

// bootstrapGateway creates the first admin if the database has no user, and publishes the address in AddressFile and on out.
func (p *Process) bootstrapGateway(ctx context.Context, out io.Writer) error {
	keyPath, addressPath := filepath.Join(p.cfg.Backend.DataDir, AdminKeyFile), filepath.Join(p.cfg.Backend.DataDir, AddressFile)
	link, err := p.Companies.Bootstrap(ctx, func(key string) error { return hostconfig.WritePrivateFile(keyPath, key+"\n") })
	if err == nil {
		err = hostconfig.WritePrivateFile(addressPath, p.site.address+"\n")
	}
	if err == nil {
		err = hostconfig.LockFile(ctx, addressPath)
	}
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(out, "Toolgate is listening on %s\n", p.site.address)
	if link != "" {
		_, _ = fmt.Fprintf(out, "The admin's API key is in %s\nSign a browser in with this link, once and within an hour:\n\n  %s\n\n", keyPath, link)
	}
	return nil
}

// GetURL returns the base URL at which this machine reaches the process.
func (p *Process) GetURL() string { return p.site.address }

func (p *Process) startWorker(pool *pgxpool.Pool, b *backend) error {
	ctx, cancel := context.WithCancel(context.Background())
	var backgroundTasks sync.WaitGroup
	p.addCloser(func() { cancel(); backgroundTasks.Wait() })
	backgroundTasks.Go(func() { p.hub.RunBridge(ctx, pool, p.Log) })
	backgroundTasks.Go(func() { p.Invocations.Executor.RenewLeases(ctx) })
	backgroundTasks.Go(func() { p.Invocations.Approvals.WatchRevocations(ctx) })
	backgroundTasks.Go(func() { p.Monitor.Run(ctx) })
	backgroundTasks.Go(func() { p.LogLevels.ReceiveUpdates(ctx) })
	backgroundTasks.Go(func() { p.Notifier.ListenToSlack(ctx, p.hub.Watch(discovery.ConfigChangesKey)) })
	backgroundTasks.Go(func() { p.schedules.Run(ctx) })
	backgroundTasks.Go(func() {
		b.Disk.Run(ctx, pool, func() {
			backgroundTasks.Go(func() { p.schedules.Trigger(ctx, workflows.AlertsSchedule, workflows.RetentionSchedule) })
		})
	})
	backgroundTasks.Go(func() { p.Runtimes.Supervise(ctx) })

	activitySet := &activities.Activities{
		Pool: pool, Hub: p.hub, Log: p.Log, Disk: b.Disk, Workflows: b.Workflows, Invocations: p.Invocations.Store, Executor: p.Invocations.Executor,
		Deliveries: p.Deliveries, Notifier: p.Notifier, Alerts: p.Alerts, Catalog: p.Catalog, Runtimes: p.Runtimes,
		Retention: &retention.Job{Pool: pool, Agents: p.Agents, Chain: p.Chain},
	}
	stop, err := p.workers.Start(b.Temporal, activitySet, p.Limits, p.cfg.DrainTimeout)
	if err != nil {
		return err
	}
	p.addCloser(func() {
		stopped := make(chan struct{})
		go func() { stop(); close(stopped) }()
		select {
		case <-stopped:
		case <-p.drainCtx.Done():
		}
		p.Invocations.Executor.Drain(p.drainCtx)
	})
	return p.Runtimes.SendHeartbeat(ctx)
}

// Serve handles HTTP requests until ctx is canceled. It then waits up to DrainTimeout for open requests,
// and as long again for calls in flight, and closes the process.
func (p *Process) Serve(ctx context.Context) (err error) {
	newHandler := p.NewHandler
	if p.cfg.IsWorker {
		newHandler = p.NewHealthHandler
	}
	server := &http.Server{
		Handler: newHandler(), ErrorLog: slog.NewLogLogger(p.Log.Handler(), slog.LevelWarn),
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: 2 * time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ConnState: limits.NewIdleConnectionLimiter(limits.MaxIdleConnections),
	}
	serveErr := make(chan error, 1)
	go func() { serveErr <- server.Serve(p.listener) }()
	select {
	case err = <-serveErr:
	case <-ctx.Done():
	}

	p.Log.Info("shutting down", "drain", p.cfg.DrainTimeout)
	shutdownCtx, cancel := context.WithTimeout(context.Background(), p.cfg.DrainTimeout)
	defer cancel()
	p.hub.Close()
	if server.Shutdown(shutdownCtx) != nil {
		_ = server.Close()
	}
	// The worker accepted calls until this point, so its drain timeout starts now.
	p.drainCtx, cancel = context.WithTimeout(context.Background(), p.cfg.DrainTimeout)
	defer cancel()
	p.close()
	return err
}

func (p *Process) addCloser(closer func()) { p.closers = append(p.closers, closer) }

func (p *Process) close() {
	for _, closer := range slices.Backward(p.closers) {
		closer()
	}
}
