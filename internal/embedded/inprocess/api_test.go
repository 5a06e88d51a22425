package inprocess

import (
	"reflect"
	"testing"

	"go.temporal.io/server/api/historyservice/v1"
	"go.temporal.io/server/client"
	"go.temporal.io/server/service"
	"go.temporal.io/server/service/frontend"
	"go.temporal.io/server/service/history"
	"go.temporal.io/server/temporal"

	"toolgate/internal/embedded/apitest"
)

func TestWrappedInterfacesAndBypassedInterceptorsAreUnchanged(t *testing.T) {
	apitest.RequireUnchanged(t,
		reflect.TypeFor[temporal.Server](),
		reflect.TypeFor[client.FactoryProvider](),
		reflect.TypeFor[client.Factory](),
		reflect.TypeFor[historyservice.HistoryServiceClient](),
		reflect.TypeFor[historyservice.StartWorkflowExecutionRequest](),
		reflect.TypeFor[historyservice.RespondWorkflowTaskCompletedRequest](),
		// A service's interceptors are among these parameters.
		reflect.TypeOf(frontend.GrpcServerOptionsProvider),
		reflect.TypeOf(history.HistoryAdditionalInterceptorsProvider),
		reflect.TypeFor[service.GrpcServerOptionsParams](),
	)
}
