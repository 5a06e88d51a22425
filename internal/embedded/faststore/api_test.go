package faststore

import (
	"reflect"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	clientmodel "github.com/prometheus/client_model/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	commonpb "go.temporal.io/api/common/v1"
	"go.temporal.io/server/common/persistence"
	"go.temporal.io/server/common/persistence/sql/sqlplugin"
	"go.temporal.io/server/service/history/tasks"
	"google.golang.org/protobuf/types/known/timestamppb"

	"toolgate/internal/embedded/apitest"
)

// A new method could modify a run without evicting it from newRunCache, and a new field could be dropped without an error.
func TestWrappedInterfacesAndRequestsAreUnchanged(t *testing.T) {
	_, delegate := newDefaultStore(t)
	apitest.RequireUnchanged(t,
		reflect.TypeFor[persistence.DataStoreFactory](),
		reflect.TypeFor[persistence.ExecutionStore](),
		reflect.TypeOf(delegate), // the wrapper hides any optional interface that it implements
		reflect.TypeFor[persistence.InternalCreateWorkflowExecutionRequest](),
		reflect.TypeFor[persistence.InternalCreateWorkflowExecutionResponse](),
		reflect.TypeFor[persistence.InternalUpdateWorkflowExecutionRequest](),
		reflect.TypeFor[persistence.InternalConflictResolveWorkflowExecutionRequest](),
		reflect.TypeFor[persistence.InternalSetWorkflowExecutionRequest](),
		reflect.TypeFor[persistence.DeleteWorkflowExecutionRequest](),
		reflect.TypeFor[persistence.GetWorkflowExecutionRequest](),
		reflect.TypeFor[persistence.InternalGetWorkflowExecutionResponse](),
		reflect.TypeFor[persistence.InternalWorkflowMutableState](),
		reflect.TypeFor[persistence.InternalWorkflowSnapshot](),
		reflect.TypeFor[persistence.InternalWorkflowMutation](),
		reflect.TypeFor[persistence.InternalAppendHistoryNodesRequest](),
		reflect.TypeFor[persistence.InternalHistoryNode](),
		reflect.TypeFor[persistence.InternalHistoryTask](),
		reflect.TypeFor[sqlplugin.Plugin](),
		reflect.TypeFor[delegateDB](),
		reflect.TypeFor[sqlplugin.VisibilityRow](),
	)
}

// listOptionalFields returns the fields of a snapshot or mutation that a plain workflow leaves unset.
func listOptionalFields(plain any) (names []string) {
	for field, value := range reflect.ValueOf(plain).Fields() {
		if value.IsZero() && field.Name != "ExecutionInfo" {
			names = append(names, field.Name)
		}
	}
	return names
}

// newSampleValue returns a nonzero value, which is the same in each call. So a Delete map removes what its Upsert map added.
func newSampleValue(t *testing.T, typ reflect.Type) reflect.Value {
	if typ.Kind() == reflect.Map {
		sample := reflect.MakeMap(typ)
		sample.SetMapIndex(newSampleValue(t, typ.Key()), newSampleValue(t, typ.Elem()))
		return sample
	}
	data := newBlob(timestamppb.New(epoch))
	sample, isKnown := map[reflect.Type]any{
		reflect.TypeFor[bool]():                          true,
		reflect.TypeFor[int64]():                         int64(5),
		reflect.TypeFor[string]():                        "key",
		reflect.TypeFor[struct{}]():                      struct{}{},
		reflect.TypeFor[*commonpb.DataBlob]():            data,
		reflect.TypeFor[persistence.InternalChasmNode](): persistence.InternalChasmNode{Metadata: data, Data: data},
	}[typ]
	require.True(t, isKnown, "no sample value of type %s", typ)
	return reflect.ValueOf(sample)
}

func setSampleValue(t *testing.T, structPointer any, fieldName string) {
	field := reflect.ValueOf(structPointer).Elem().FieldByName(fieldName)
	field.Set(newSampleValue(t, field.Type()))
}

func TestEachOptionalFieldWritesSameRowsAsDefaultStore(t *testing.T) {
	defaultPool, delegate := newDefaultStore(t)
	fastPool, fallback := newDefaultStore(t)
	stores := []persistence.ExecutionStore{delegate, newFastStore(t, fastPool, fallback)}

	for index, name := range listOptionalFields(testRun(0).newCreateRequest(0).NewWorkflowSnapshot) {
		request := testRun(index).newCreateRequest(0)
		setSampleValue(t, &request.NewWorkflowSnapshot, name)
		for _, store := range stores {
			_, err := store.CreateWorkflowExecution(t.Context(), request)
			require.NoError(t, err, name)
		}
		require.Equal(t, dumpTables(t, defaultPool, "executions"), dumpTables(t, fastPool, "executions"), name)
	}
	for index, name := range listOptionalFields(testRun(0).newCloseRequest().UpdateWorkflowMutation) {
		request := testRun(0).newCloseRequest()
		request.UpdateWorkflowNewEvents, request.UpdateWorkflowMutation.Tasks = nil, nil
		request.UpdateWorkflowMutation.DBRecordVersion += int64(index)
		setSampleValue(t, &request.UpdateWorkflowMutation, name)
		for _, store := range stores {
			require.NoError(t, store.UpdateWorkflowExecution(t.Context(), request), name)
		}
		require.Equal(t, dumpTables(t, defaultPool, "executions"), dumpTables(t, fastPool, "executions"), name)
	}
}

func TestFallbacksAreCountedByReason(t *testing.T) {
	pool, delegate := newDefaultStore(t)
	fast := newFastStore(t, pool, writeRejectingStore{delegate})
	counters := []prometheus.Counter{unsupportedCreates, rolledBackCreates, unsupportedUpdates, rolledBackUpdates}
	readCounts := func() (counts [4]float64) {
		for index, counter := range counters {
			var metric clientmodel.Metric
			require.NoError(t, counter.Write(&metric))
			counts[index] = metric.GetCounter().GetValue()
		}
		return counts
	}
	expected := readCounts()
	_, err := fast.CreateWorkflowExecution(t.Context(), testRun(1).newCreateRequest(0))
	require.NoError(t, err)
	require.Equal(t, expected, readCounts())

	unsupportedCreate, unsupportedUpdate := testRun(2).newCreateRequest(0), testRun(1).newCloseRequest()
	unsupportedCreate.NewWorkflowSnapshot.Tasks[tasks.CategoryReplication] = unsupportedCreate.NewWorkflowSnapshot.Tasks[tasks.CategoryTransfer]
	unsupportedUpdate.UpdateWorkflowMutation.ClearBufferedEvents = true
	for index, request := range []*persistence.InternalCreateWorkflowExecutionRequest{unsupportedCreate, testRun(1).newCreateRequest(0)} {
		_, err := fast.CreateWorkflowExecution(t.Context(), request)
		assert.ErrorIs(t, err, errDelegated)
		expected[index]++
		assert.Equal(t, expected, readCounts())
	}
	for index, request := range []*persistence.InternalUpdateWorkflowExecutionRequest{unsupportedUpdate, testRun(3).newCloseRequest()} {
		assert.ErrorIs(t, fast.UpdateWorkflowExecution(t.Context(), request), errDelegated)
		expected[2+index]++
		assert.Equal(t, expected, readCounts())
	}
}
