package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.temporal.io/api/enums/v1"
	namespacepb "go.temporal.io/api/namespace/v1"
	"go.temporal.io/api/operatorservice/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"google.golang.org/protobuf/types/known/durationpb"

	"toolgate/internal/execution/invocation"
)

// The search attributes for filtering invocations in Temporal's UI. They are set in the start request, because an upsert costs a write.
var (
	agentAttribute = temporal.NewSearchAttributeKeyKeyword("ToolgateAgent")
	toolAttribute  = temporal.NewSearchAttributeKeyKeyword("ToolgateTool")
)

const (
	maxAttributeLength     = 255 // the size of Temporal's keyword column
	attributeRetryInterval = time.Second
)

// startWithSearchAttributes calls start with the search attributes of call. If the server rejects them, it omits them for attributeRetryInterval.
func (c *WorkflowClient) startWithSearchAttributes(call invocation.Ref, options client.StartWorkflowOptions, start func(client.StartWorkflowOptions) error) error {
	if time.Since(time.Unix(0, c.attributesRejectedAt.Load())) < attributeRetryInterval {
		return start(options)
	}
	attributes := []temporal.SearchAttributeUpdate{toolAttribute.ValueSet(fmt.Sprintf("%.*s", maxAttributeLength, call.Scope))}
	if call.AgentID != "" {
		attributes = append(attributes, agentAttribute.ValueSet(string(call.AgentID)))
	}
	withAttributes := options
	withAttributes.TypedSearchAttributes = temporal.NewSearchAttributes(attributes...)
	err := start(withAttributes)
	if _, isRejected := errors.AsType[*serviceerror.InvalidArgument](err); !isRejected {
		return err
	}
	c.attributesRejectedAt.Store(time.Now().UnixNano())
	return start(options)
}

// RegisterSearchAttributes adds the search attributes that the namespace lacks. Calls run without them if it fails.
func RegisterSearchAttributes(ctx context.Context, temporalClient client.Client, namespace string) error {
	registered, err := temporalClient.OperatorService().ListSearchAttributes(ctx, &operatorservice.ListSearchAttributesRequest{Namespace: namespace})
	if err != nil {
		return err
	}
	missing := map[string]enums.IndexedValueType{}
	for _, attribute := range []temporal.SearchAttributeKeyKeyword{agentAttribute, toolAttribute} {
		if _, ok := registered.CustomAttributes[attribute.GetName()]; !ok {
			missing[attribute.GetName()] = attribute.GetValueType()
		}
	}
	if len(missing) > 0 {
		_, err = temporalClient.OperatorService().AddSearchAttributes(ctx, &operatorservice.AddSearchAttributesRequest{Namespace: namespace, SearchAttributes: missing})
	}
	return err
}

// SetNamespaceRetention sets how long Temporal retains the history of a completed workflow.
func SetNamespaceRetention(ctx context.Context, temporalClient client.Client, namespace string, retentionPeriod time.Duration) error {
	_, err := temporalClient.WorkflowService().UpdateNamespace(ctx, &workflowservice.UpdateNamespaceRequest{
		Namespace: namespace, Config: &namespacepb.NamespaceConfig{WorkflowExecutionRetentionTtl: durationpb.New(retentionPeriod)},
	})
	return err
}
