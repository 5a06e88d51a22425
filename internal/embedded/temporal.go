package embedded

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/server/common/cluster"
	"go.temporal.io/server/common/config"
	"go.temporal.io/server/common/membership/static"
	"go.temporal.io/server/common/metrics"
	"go.temporal.io/server/common/primitives"
	"go.temporal.io/server/common/testing/freeport"
	"go.temporal.io/server/temporal"
	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"toolgate/internal/embedded/faststore"
	"toolgate/internal/embedded/inprocess"
	"toolgate/internal/embedded/postgres"
	"toolgate/internal/platform/temporalconn"
)

const (
	clusterName = "toolgate"
	// historyRetention is short because the ledger is the system of record, and a history is needed only for debugging.
	historyRetention = 24 * time.Hour
)

var loopback = netip.MustParseAddr("127.0.0.1")

// topLevelModule replaces Temporal's span exporters with none. Their constructor, which then never runs,
// would read the OTEL_* variables that are meant for Toolgate, and replace OpenTelemetry's global error handler.
var topLevelModule = fx.Options(temporal.TopLevelModule, fx.Replace([]sdktrace.SpanExporter{}))

// startTemporal starts Temporal's four services in this process, adds them to s, and returns the frontend's address.
func startTemporal(s *temporalconn.Servers, db *postgres.Server, frontendPort uint16, useFastPaths bool, cert *certificate, log *serverLogger) (frontend string, err error) {
	persistence, err := buildPersistenceConfig(db, useFastPaths)
	if err != nil {
		return "", err
	}
	services := map[string]config.Service{}
	hosts := map[primitives.ServiceName]static.Hosts{}
	for _, name := range temporal.DefaultServices {
		port := freeport.MustGetFreePort() // the port stays in TIME_WAIT, so the kernel does not assign it to another process
		if primitives.ServiceName(name) == primitives.FrontendService && frontendPort != 0 {
			port = int(frontendPort)
		}
		addr := netip.AddrPortFrom(loopback, uint16(port))
		services[name] = config.Service{RPC: config.RPC{BindOnIP: loopback.String(), GRPCPort: port}}
		hosts[primitives.ServiceName(name)] = static.SingleLocalHost(addr.String())
		s.Addrs = append(s.Addrs, addr)
	}
	frontend = hosts[primitives.FrontendService].Self

	options := []temporal.ServerOption{
		temporal.WithConfig(&config.Config{
			Persistence:  persistence,
			Services:     services,
			PublicClient: config.PublicClient{HostPort: frontend},
			ClusterMetadata: &cluster.Config{
				FailoverVersionIncrement: 10,
				MasterClusterName:        clusterName,
				CurrentClusterName:       clusterName,
				ClusterInformation: map[string]cluster.ClusterInformation{
					clusterName: {Enabled: true, InitialFailoverVersion: 1, RPCAddress: frontend},
				},
			},
		}),
		temporal.WithStaticHosts(hosts),
		temporal.WithTLSConfigFactory(cert),
		temporal.WithDynamicConfigClient(buildDynamicConfig(useFastPaths)),
		temporal.WithCustomMetricsHandler(metrics.NoopMetricsHandler),
		temporal.WithLogger(log),
	}
	var server temporal.Server
	if useFastPaths {
		var fastServer *inprocess.Server
		fastServer, err = inprocess.NewServer(topLevelModule,
			append(options, temporal.WithPersistenceFactoryProvider(faststore.NewFactoryProvider(db.GetURL(mainStore.database))))...)
		server, s.DialOptions = fastServer, []grpc.DialOption{fastServer.NewDialOption()}
	} else {
		server, err = temporal.NewServerFx(topLevelModule, append(options, temporal.ForServices(temporal.DefaultServices))...)
	}
	if err != nil {
		return "", err
	}
	if err := server.Start(); err != nil {
		return "", err
	}
	s.Cleanups = append(s.Cleanups, func() error {
		log.stopping.Store(true)
		return server.Stop()
	})
	return frontend, nil
}

func buildPersistenceConfig(db *postgres.Server, useFastPaths bool) (config.Persistence, error) {
	mainSQL, mainErr := mainStore.buildSQLConfig(db)
	visibilitySQL, visibilityErr := visibilityStore.buildSQLConfig(db)
	if err := errors.Join(mainErr, visibilityErr); err != nil {
		return config.Persistence{}, err
	}
	if useFastPaths {
		visibilitySQL.PluginName = faststore.VisibilityPlugin
	}
	return config.Persistence{
		NumHistoryShards: historyShards,
		DefaultStore:     mainStore.database,
		VisibilityStore:  visibilityStore.database,
		DataStores: map[string]config.DataStore{
			mainStore.database:       {SQL: mainSQL},
			visibilityStore.database: {SQL: visibilitySQL},
		},
	}, nil
}

func ensureNamespace(ctx context.Context, settings temporalconn.Settings, log *slog.Logger) error {
	options, err := settings.BuildClientOptions(log)
	if err != nil {
		return err
	}
	namespaces, err := client.NewNamespaceClient(options)
	if err != nil {
		return err
	}
	defer namespaces.Close()

	err = namespaces.Register(ctx, &workflowservice.RegisterNamespaceRequest{
		Namespace:                        settings.Namespace,
		WorkflowExecutionRetentionPeriod: durationpb.New(historyRetention),
	})
	if _, exists := errors.AsType[*serviceerror.NamespaceAlreadyExists](err); exists {
		return nil
	}
	if err != nil {
		return err
	}
	verifiedClient, err := settings.Dial(ctx, log)
	if err == nil {
		verifiedClient.Close()
	}
	return err
}
