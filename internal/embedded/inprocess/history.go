package inprocess

import (
	"context"
	"time"

	"go.temporal.io/server/api/historyservice/v1"
	"go.temporal.io/server/chasm"
	"go.temporal.io/server/client"
	"go.temporal.io/server/common"
	"go.temporal.io/server/common/dynamicconfig"
	"go.temporal.io/server/common/log"
	"go.temporal.io/server/common/membership"
	"go.temporal.io/server/common/metrics"
	"go.temporal.io/server/common/primitives"
	"go.temporal.io/server/common/rpc/interceptor"
	"go.temporal.io/server/common/testing/testhooks"
	"go.temporal.io/server/service/history"
	"go.temporal.io/server/service/history/replication"
	"go.temporal.io/server/temporal"
	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// historyService is the only history service, which owns every shard.
type historyService struct {
	handler *history.Handler
	engine  chasm.Engine
}

// provideService is temporal.HistoryServiceProvider, except that it also stores the handler and the engine in h.
func (h *historyService) provideService(params temporal.ServiceProviderParamsCommon) (temporal.ServicesGroupOut, error) {
	app := fx.New(params.GetCommonServiceOptions(primitives.HistoryService), history.QueueModule, history.Module, replication.Module,
		fx.Populate(&h.handler, &h.engine))
	return temporal.NewService(app, primitives.HistoryService, params.Logger), app.Err()
}

// newHandlerContext adds the context values that the handler normally receives from its interceptors.
func (h *historyService) newHandlerContext(ctx context.Context) context.Context {
	return interceptor.AddTelemetryContext(chasm.NewEngineContext(ctx, h.engine), metrics.NoopMetricsHandler)
}

// NewFactory implements client.FactoryProvider.
func (h *historyService) NewFactory(rpc common.RPCFactory, monitor membership.Monitor, meter metrics.Handler, config *dynamicconfig.Collection,
	hooks testhooks.TestHooks, shards int32, logger, throttled log.Logger) client.Factory {
	return clientFactory{client.NewFactoryProvider().NewFactory(rpc, monitor, meter, config, hooks, shards, logger, throttled), h}
}

type clientFactory struct {
	client.Factory
	service *historyService
}

func (f clientFactory) NewHistoryClientWithTimeout(timeout time.Duration) (historyservice.HistoryServiceClient, error) {
	grpcDelegate, err := f.Factory.NewHistoryClientWithTimeout(timeout)
	return historyClient{grpcDelegate, f.service}, err
}

type historyClient struct {
	historyservice.HistoryServiceClient
	*historyService
}

// Stop forwards the call with which Temporal closes a client's connections.
func (c historyClient) Stop() { c.HistoryServiceClient.(interface{ Stop() }).Stop() }

func (c historyClient) StartWorkflowExecution(ctx context.Context, request *historyservice.StartWorkflowExecutionRequest, _ ...grpc.CallOption) (*historyservice.StartWorkflowExecutionResponse, error) {
	return cloneResponse(c.handler.StartWorkflowExecution(c.newHandlerContext(ctx), request))
}

func (c historyClient) RespondWorkflowTaskCompleted(ctx context.Context, request *historyservice.RespondWorkflowTaskCompletedRequest, _ ...grpc.CallOption) (*historyservice.RespondWorkflowTaskCompletedResponse, error) {
	return cloneResponse(c.handler.RespondWorkflowTaskCompleted(c.newHandlerContext(ctx), request))
}

// cloneResponse prevents the frontend, which modifies a response's events, from modifying those in the history service's cache.
func cloneResponse[M proto.Message](response M, err error) (M, error) {
	return proto.CloneOf(response), err
}
