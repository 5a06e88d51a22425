package inprocess

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

type (
	request  = workflowservice.StartWorkflowExecutionRequest
	response = workflowservice.StartWorkflowExecutionResponse
)

func TestInvokeHandlerForwardsMetadataAndClonesMessages(t *testing.T) {
	sent, cached, reply := &request{WorkflowId: "sent"}, &response{EagerWorkflowTask: &workflowservice.PollWorkflowTaskQueueResponse{Attempt: 1}}, &response{}
	ctx := metadata.AppendToOutgoingContext(t.Context(), "client-name", "sdk")
	require.NoError(t, invokeHandler(ctx, func(ctx context.Context, received *request) (*response, error) {
		assert.Equal(t, []string{"sdk"}, metadata.ValueFromIncomingContext(ctx, "client-name"))
		assert.Equal(t, "sent", received.WorkflowId)
		received.WorkflowId = "changed"
		return cached, nil
	}, sent, reply))
	cached.EagerWorkflowTask.Attempt++

	assert.Equal(t, "sent", sent.WorkflowId)
	assert.EqualValues(t, 1, reply.EagerWorkflowTask.Attempt)
}

func TestInvokeHandlerPreservesErrorDetails(t *testing.T) {
	err := invokeHandler(t.Context(), func(context.Context, *request) (*response, error) {
		return nil, serviceerror.NewWorkflowExecutionAlreadyStarted("taken", "request", "run")
	}, &request{}, &response{})

	var alreadyStarted *serviceerror.WorkflowExecutionAlreadyStarted
	require.ErrorAs(t, serviceerror.FromStatus(status.Convert(err)), &alreadyStarted)
	assert.Equal(t, "run", alreadyStarted.RunId)
}

func TestInvokeHandlerReturnsOnContextCancellation(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	err := invokeHandler(ctx, func(context.Context, *request) (*response, error) {
		cancel()
		<-t.Context().Done()
		return &response{}, nil
	}, &request{}, &response{})
	assert.Equal(t, codes.Canceled, status.Code(err))
}
