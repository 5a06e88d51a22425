package worker

import (
	"context"
	"log/slog"
	"net"
	"sync/atomic"
	"testing"
	"time"
	_ "unsafe" // for go:linkname

	"github.com/stretchr/testify/require"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"google.golang.org/grpc"

	"toolgate/activities"
)

// The SDK has no public option for the two minutes during which it retries a fatal poll error.
//
//go:linkname setRetryLongPollGracePeriod go.temporal.io/sdk/internal.SetRetryLongPollGracePeriod
func setRetryLongPollGracePeriod(time.Duration)

// fakeFrontend responds to a worker's polls, with NamespaceNotFound while isDeleted is set.
type fakeFrontend struct {
	workflowservice.UnimplementedWorkflowServiceServer
	isDeleted atomic.Bool
	pollCount atomic.Int64
}

func (f *fakeFrontend) DescribeNamespace(context.Context, *workflowservice.DescribeNamespaceRequest) (*workflowservice.DescribeNamespaceResponse, error) {
	return &workflowservice.DescribeNamespaceResponse{}, nil
}

func (f *fakeFrontend) PollActivityTaskQueue(context.Context, *workflowservice.PollActivityTaskQueueRequest) (*workflowservice.PollActivityTaskQueueResponse, error) {
	time.Sleep(10 * time.Millisecond)
	if f.isDeleted.Load() {
		return nil, serviceerror.ToStatus(serviceerror.NewNamespaceNotFound("default")).Err()
	}
	f.pollCount.Add(1)
	return &workflowservice.PollActivityTaskQueueResponse{}, nil
}

func TestWorkerRestartsAfterFatalPollError(t *testing.T) {
	setRetryLongPollGracePeriod(0)
	frontend, server := &fakeFrontend{}, grpc.NewServer()
	workflowservice.RegisterWorkflowServiceServer(server, frontend)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	log := slog.New(slog.DiscardHandler)
	temporal, err := client.Dial(client.Options{HostPort: listener.Addr().String(), Logger: log})
	require.NoError(t, err)
	t.Cleanup(temporal.Close)

	supervisor := &Supervisor{Log: log}
	config := workerConfig{taskQueue: "queue", options: worker.Options{DisableWorkflowWorker: true}}
	require.NoError(t, supervisor.superviseWorker(t.Context(), config.taskQueue, config.newFactory(temporal, &activities.Activities{})))
	t.Cleanup(supervisor.goroutines.Wait)
	require.NoError(t, supervisor.Check(t.Context()))

	for range 2 {
		frontend.isDeleted.Store(true)
		require.Eventually(t, func() bool { return supervisor.Check(t.Context()) != nil }, time.Minute, time.Millisecond)
		frontend.isDeleted.Store(false)
		require.Eventually(t, func() bool { return supervisor.Check(t.Context()) == nil }, time.Minute, time.Millisecond)
		countAtRestart := frontend.pollCount.Load()
		require.Eventually(t, func() bool { return frontend.pollCount.Load() > countAtRestart+5 }, time.Minute, time.Millisecond)
	}
}
