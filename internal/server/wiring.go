package server

import (
	"log/slog"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/api"
	"toolgate/api/rest"
	"toolgate/connectors"
	"toolgate/connectors/codingagent"
	"toolgate/connectors/httpapi"
	"toolgate/connectors/mcphttp"
	"toolgate/connectors/mcpstdio"
	"toolgate/connectors/openapi"
	"toolgate/connectors/sheets"
	treasuryconnector "toolgate/connectors/treasury"
	"toolgate/internal/audit/chain"
	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/auth/signin"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/execution/delivery"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/notify"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/execution/session"
	"toolgate/internal/execution/treasury"
	"toolgate/internal/management/alerts"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/dryrun"
	"toolgate/internal/management/manifest"
	"toolgate/internal/management/reporting"
	"toolgate/internal/management/sandboxedrun"
	"toolgate/internal/management/smokelab"
	"toolgate/internal/management/testcall"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/vault"
)

// buildAPIServer constructs every service, and injects its dependencies.
func buildAPIServer(cfg *Config, site site, b *backend, pool *pgxpool.Pool, keys *vault.Keys, hub *pubsub.Hub, stdioSandbox mcpstdio.Sandbox, log *slog.Logger) *api.Server {
	site.egress.InternalServices = b.Addrs
	egressClient := egress.NewClient(site.egress)
	egressClient.RegisterInProcessHandler(apps.ExampleHost, apps.NewExampleHandler(keys))

	runtimeWorker := runtimes.NewWorker(pool, cfg.taskQueues)
	runtimeClient := &runtimes.Client{Pool: pool, Keys: keys, Workflows: b.Workflows, Log: log}
	processes := &mcpstdio.Pool{
		Limits: cfg.Limits, TaskQueues: cfg.taskQueues, Sandbox: stdioSandbox, Log: log,
		RecordLease: runtimeWorker.AuditProcessStart, OnChange: runtimeWorker.NotifySlotsChanged,
	}
	tokens := &oauthclient.TokenStore{Pool: pool, Keys: keys, Provider: oauthclient.NewProviderClient(egressClient, site.redirectBase), Hub: hub, Log: log}
	tokens.Provider.IsInternetReachable = cfg.isInternetReachable
	kinds := connectors.NewRegistry(
		codingagent.NewKind(),
		httpapi.NewKind(egressClient, cfg.Limits),
		mcphttp.NewKind(egressClient, cfg.Limits),
		mcpstdio.NewKind(processes),
		openapi.NewKind(egressClient, cfg.Limits),
		sheets.NewKind(egressClient, cfg.Limits),
		treasuryconnector.NewKind(treasury.Charge),
	)
	catalogService := catalog.New(catalog.Config{
		Pool: pool, Keys: keys, Kinds: kinds, Tokens: tokens, Limits: cfg.Limits,
		ListRemoteTools: runtimeClient.ListRemoteTools, RenameProfile: profiles.RenameAppProfile, BuildSandboxPolicy: stdioSandbox.BuildPolicy,
	})
	runtimeService := &runtimes.Service{
		Client: runtimeClient, Worker: runtimeWorker, Processes: processes, Syncer: catalogService.Syncer, CountDeferredCalls: invocation.CountDeferred,
	}
	snapshots := &snapshot.Cache{Pool: pool, Loader: catalogService.Loader}
	authenticator := &identity.Authenticator{Pool: pool, PublicURL: site.publicURL}
	companies := &identity.Companies{Pool: pool, PublicURL: site.publicURL, SeedCompany: catalogService.Connections.SeedBuiltInApplications}
	agents := &identity.Agents{Pool: pool, Limits: cfg.Limits}
	oauthService := &oauthclient.Service{TokenStore: tokens, Grants: catalogService.Grants, Syncer: catalogService.Syncer, Authenticator: authenticator, Snapshots: snapshots}
	invocations := invocation.New(invocation.Config{
		Pool: pool, Disk: b.Disk, Keys: keys, Snapshots: snapshots, Catalog: catalogService, Workflows: b.Workflows, Hub: hub, Limits: cfg.Limits, Log: log,
		WorkerQueue: runtimeWorker.GetQueue(),
	})
	profileService := &profiles.Service{Pool: pool, Snapshots: snapshots, Catalog: catalogService}
	ruleService := &rules.Service{Pool: pool, LoadTools: snapshots.LoadTools}
	approvals := &approval.Service{Pool: pool, Keys: keys, Hub: hub, Snapshots: snapshots, Invocations: invocations, Catalog: catalogService, Rules: ruleService}
	testCalls := &testcall.Service{Pool: pool, Snapshots: snapshots, Invocations: invocations.Submitter, Approvals: approvals}
	discoveryService := discovery.NewService(pool, snapshots, cfg.Limits.Listings)
	appService := &apps.Service{Pool: pool, Catalog: catalogService, Egress: egressClient, OAuth: oauthService, Agents: agents, TestCalls: testCalls}
	notifier := &notify.Service{Pool: pool, Keys: keys, Egress: egressClient, Signaler: b.Workflows, PublicURL: site.publicURL, Log: log}
	notifier.SlackAPIURL, notifier.Approvals, notifier.Authenticator = cfg.slackAPIURL, approvals, authenticator
	members := &identity.Members{Pool: pool, PublicURL: site.publicURL, QueueDeleteCredentials: signin.QueueDeleteCredentials, RevokePersonalGrants: catalogService.Grants.RevokePersonalGrants}
	members.CancelWaitingCalls = invocations.Approvals.CancelMemberCalls
	groups := &identity.Groups{Pool: pool, FindUses: rules.FindGroupUses}
	secretService := &secrets.Service{Pool: pool, Keys: keys}
	gateways := &gateway.Service{Pool: pool, PublicURL: site.publicURL, Issuers: &issuer.Keyring{Fetch: oauthService.Provider.FetchKeys, Log: log}}
	dryRuns := &dryrun.Service{Pool: pool, Keys: keys, Snapshots: snapshots}
	manifests := &manifest.Service{
		Pool: pool, PublicURL: site.publicURL, Companies: companies, Agents: agents, Members: members, Groups: groups, Secrets: secretService, Catalog: catalogService,
		Profiles: profileService, Gateways: gateways, Rules: ruleService, DryRun: dryRuns, Notifier: notifier,
	}

	return &api.Server{
		Snapshots: snapshots, Discovery: discoveryService, TemporalConsole: b.Console, Limits: cfg.Limits, Version: cfg.Version, Log: log,
		Monitor: discovery.NewMonitor(authenticator, hub, log), LogLevels: gateway.NewLogLevels(hub),
		Database: limits.NewCircuitBreaker("PostgreSQL", pool.Ping, log),
		Sessions: &session.Service{Pool: pool, Snapshots: snapshots, Discovery: discoveryService, Invocations: invocations.Submitter},
		SignIn:   &signin.Service{Pool: pool, Keys: keys, Egress: egressClient, Groups: groups, Provider: cfg.sso, PublicURL: site.publicURL},
		Services: rest.Services{
			Authenticator: authenticator,
			Companies:     companies,
			Members:       members,
			Groups:        groups,
			Agents:        agents,
			SandboxedRuns: &sandboxedrun.Service{Pool: pool, Agents: agents, Snapshots: snapshots, Protection: stdioSandbox.Protection},
			Secrets:       secretService,
			Catalog:       catalogService,
			Apps:          appService,
			Runtimes:      runtimeService,
			OAuth:         oauthService,
			SmokeLab:      &smokelab.Service{Pool: pool, Companies: companies, Catalog: catalogService, Profiles: profileService, PublicURL: site.publicURL, Local: site.egress.Local},
			Audit:         &reporting.Service{Pool: pool, Keys: keys, Snapshots: snapshots, Rules: ruleService},
			Chain:         &chain.Service{Pool: pool, Keys: keys},
			Profiles:      profileService,
			Gateways:      gateways,
			AuthServer:    authserver.NewService(authserver.Config{Pool: pool, Keys: keys, Egress: egressClient, Snapshots: snapshots, Authenticator: authenticator, PublicURL: site.publicURL}),
			Manifest:      manifests,
			DryRun:        dryRuns,
			Rules:         ruleService,
			Invocations:   invocations,
			Approvals:     approvals,
			DataFlow:      &dataflow.Service{Pool: pool},
			TestCalls:     testCalls,
			Deliveries:    &delivery.Service{Pool: pool, Keys: keys, Invocations: invocations.Store, Egress: egressClient, Workflows: b.Workflows, Hub: hub, Limits: cfg.Limits, Log: log},
			Notifier:      notifier,
			Alerts:        &alerts.Service{Pool: pool, Snapshots: snapshots, Disk: b.Disk, Notifier: notifier},
			Treasury:      &treasury.Service{Pool: pool},
		},
	}
}
