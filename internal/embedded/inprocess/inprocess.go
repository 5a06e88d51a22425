// Package inprocess replaces gRPC with function calls for the two requests that every tool call makes, StartWorkflowExecution
// and RespondWorkflowTaskCompleted: from the SDK to the embedded Temporal's frontend, and from there to its history service.
//
// Over gRPC, each would cross two TLS connections inside one process. Temporal's handlers still run; only the transport and its
// interceptors are bypassed. The interceptors count, rate-limit, route and retry requests, and mask errors. Toolgate's client
// needs none of that, because it limits its concurrent starts and the SDK retries.
package inprocess

import (
	"context"
	"slices"
	"sync/atomic"

	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/server/common/primitives"
	"go.temporal.io/server/temporal"
	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"toolgate/internal/platform/temporalconn"
)

// Server is a Temporal server that clients in this process can reach directly.
type Server struct {
	temporal.Server
	frontend atomic.Value // a workflowservice.WorkflowServiceServer, once it has served a request
}

// NewServer is temporal.NewServerFx for the four default services.
func NewServer(topLevelModule fx.Option, options ...temporal.ServerOption) (_ *Server, err error) {
	s, history := &Server{}, &historyService{}
	otherServices := slices.DeleteFunc(slices.Clone(temporal.DefaultServices), func(name string) bool { return name == string(primitives.HistoryService) })
	s.Server, err = temporal.NewServerFx(fx.Options(topLevelModule, fx.Provide(history.provideService)), append(options,
		temporal.ForServices(otherServices),
		temporal.WithClientFactoryProvider(history),
		temporal.WithChainedFrontendGrpcInterceptors(s.captureFrontend),
	)...)
	return s, err
}

func (s *Server) captureFrontend(ctx context.Context, request any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if frontend, ok := info.Server.(workflowservice.WorkflowServiceServer); ok {
		s.frontend.CompareAndSwap(nil, frontend)
	}
	return next(ctx, request)
}

// NewDialOption returns the option with which a client calls this server in process.
func (s *Server) NewDialOption() grpc.DialOption { return grpc.WithChainUnaryInterceptor(s.intercept) }

func (s *Server) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, grpcDelegate grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if frontend, isCaptured := s.frontend.Load().(workflowservice.WorkflowServiceServer); isCaptured {
		switch request := request.(type) {
		case *workflowservice.StartWorkflowExecutionRequest:
			return invokeHandler(ctx, frontend.StartWorkflowExecution, request, reply)
		case *workflowservice.RespondWorkflowTaskCompletedRequest:
			return invokeHandler(ctx, frontend.RespondWorkflowTaskCompleted, request, reply)
		}
	}
	return grpcDelegate(ctx, method, request, reply, conn, options...)
}

// invokeHandler calls handler with gRPC's semantics: messages are copied, an error is a status, and canceling ctx returns immediately.
func invokeHandler[In, Out proto.Message](ctx context.Context, handler func(context.Context, In) (Out, error), request In, reply any) error {
	headers, _ := metadata.FromOutgoingContext(ctx)
	request = proto.CloneOf(request)
	var response Out
	done := make(chan error, 1)
	go func() {
		temporalconn.GrowStack()
		var err error
		response, err = handler(metadata.NewIncomingContext(ctx, headers), request)
		done <- err
	}()
	select {
	case err := <-done:
		if err == nil {
			proto.Merge(reply.(proto.Message), response)
		}
		return serviceerror.ToStatus(err).Err()
	case <-ctx.Done():
		return serviceerror.ToStatus(ctx.Err()).Err()
	}
}
