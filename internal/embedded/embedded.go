// Package embedded runs a private PostgreSQL and, on it, the Temporal server and its web console.
//
// It takes minutes to compile and seconds to link, so only cmd/toolgate imports it.
package embedded

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"toolgate/internal/embedded/postgres"
	"toolgate/internal/platform/hostconfig"
	"toolgate/internal/platform/temporalconn"
)

// Start starts the servers, and returns once a workflow can run. ctx bounds only the startup.
func Start(ctx context.Context, options temporalconn.EmbeddedOptions, log *slog.Logger) (servers temporalconn.Servers, err error) {
	if err = startServers(ctx, &servers, options, log); err != nil {
		servers.Stop(log)
	}
	return servers, err
}

// startServers fills in s. After an error, s.Cleanups cover the steps that succeeded.
func startServers(ctx context.Context, s *temporalconn.Servers, options temporalconn.EmbeddedOptions, log *slog.Logger) error {
	dataDir, err := filepath.Abs(options.DataDir)
	if err != nil {
		return err
	}
	useFastPaths := shouldUseFastPaths(options.DisableFastPaths, log)
	db, err := postgres.Start(ctx, dataDir, log)
	if err != nil {
		return err
	}
	s.Cleanups = append(s.Cleanups, db.Stop)
	servicesFile := filepath.Join(dataDir, temporalconn.ServicesFile)
	if err := os.RemoveAll(servicesFile); err != nil { // a crash leaves a stale file
		return err
	}

	serverLog := &serverLogger{log: log.With("component", "temporal")}
	if err := db.EnsureDatabase(ctx, temporalconn.EmbeddedLedgerName); err != nil {
		return err
	}
	if err := checkServerVersion(ctx, db); err != nil {
		return err
	}
	if err := prepareStores(ctx, db, serverLog); err != nil {
		return err
	}
	certFile, keyFile := filepath.Join(dataDir, "temporal-cert.pem"), filepath.Join(dataDir, "temporal-key.pem")
	if options.TemporalPort == 0 {
		removeCertificate := func() error { return errors.Join(os.RemoveAll(certFile), os.RemoveAll(keyFile)) }
		if err := removeCertificate(); err != nil {
			return err
		}
		s.Cleanups = append(s.Cleanups, removeCertificate)
	}
	cert, err := loadOrCreateCertificate(certFile, keyFile)
	if err != nil {
		return fmt.Errorf("create Temporal's certificate: %w", err)
	}
	frontend, err := startTemporal(s, db, options.TemporalPort, useFastPaths, cert, serverLog)
	if err != nil {
		return fmt.Errorf("start Temporal: %w", err)
	}
	s.Metrics = listFastPathMetrics(useFastPaths)

	if err := errors.Join(hostconfig.WritePrivateFile(certFile, string(cert.certPEM)), hostconfig.WritePrivateFile(keyFile, string(cert.keyPEM))); err != nil {
		return err
	}
	s.Endpoints = temporalconn.Endpoints{
		DatabaseURL: db.GetURL(temporalconn.EmbeddedLedgerName),
		DatabaseDir: filepath.Join(dataDir, "postgres"),
		Temporal: temporalconn.Settings{
			Address: frontend, Namespace: temporalconn.DefaultNamespace,
			TLS: true, CAFile: certFile, CertFile: certFile, KeyFile: keyFile,
		},
	}
	if err := ensureNamespace(ctx, s.Endpoints.Temporal, log); err != nil {
		return fmt.Errorf("create Temporal's namespace: %w", err)
	}
	if err := recordServerVersion(ctx, db); err != nil {
		return fmt.Errorf("record Temporal's version: %w", err)
	}
	if s.Console, err = newConsole(frontend, cert); err != nil {
		return fmt.Errorf("set up Temporal's console: %w", err)
	}
	s.Cleanups = append(s.Cleanups, func() error { return os.RemoveAll(servicesFile) })
	return hostconfig.WritePrivateFile(servicesFile, s.Endpoints.FormatShellExports())
}
