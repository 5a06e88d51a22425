package faststore

import (
	"time"

	commonpb "go.temporal.io/api/common/v1"
	persistencespb "go.temporal.io/server/api/persistence/v1"
	"go.temporal.io/server/common/persistence"
	"go.temporal.io/server/common/primitives"
	"go.temporal.io/server/service/history/tasks"
)

// These statements write Temporal's own schema. The tests compare their rows with those of the default store, and so detect
// an upgrade that changes either. If a condition fails, a division by zero aborts the transaction.
const (
	lockShard = `
		WITH locked AS (
			SELECT FROM unnest($1::int[], $2::bigint[]) r(shard_id, range_id) JOIN shards USING (shard_id, range_id) FOR SHARE OF shards
		) SELECT 1 / (count(*) = cardinality($1))::int FROM locked`

	currentRows    = `unnest($1::int[], $2::bytea[], $3::text[], $4::bytea[], $5::text[], $6::int[], $7::int[], $8::timestamp[], $9::bigint[], $10::bytea[], $11::text[])`
	currentColumns = `shard_id, namespace_id, workflow_id, run_id, create_request_id, state, status, start_time, last_write_version, data, data_encoding`

	insertCurrent = `INSERT INTO current_executions (` + currentColumns + `) SELECT * FROM ` + currentRows
	updateCurrent = `
		WITH updated AS (
			UPDATE current_executions c SET create_request_id = r.create_request_id, state = r.state, status = r.status,
				start_time = r.start_time, last_write_version = r.last_write_version, data = r.data, data_encoding = r.data_encoding
			FROM ` + currentRows + ` r(` + currentColumns + `)
			WHERE (c.shard_id, c.namespace_id, c.workflow_id, c.run_id) = (r.shard_id, r.namespace_id, r.workflow_id, r.run_id) RETURNING 1
		) SELECT 1 / (count(*) = cardinality($1))::int FROM updated`

	executionRows    = `unnest($1::int[], $2::bytea[], $3::text[], $4::bytea[], $5::bigint[], $6::bigint[], $7::bytea[], $8::text[], $9::bytea[], $10::text[], $11::bigint[])`
	executionColumns = `shard_id, namespace_id, workflow_id, run_id, next_event_id, last_write_version, data, data_encoding, state, state_encoding, db_record_version`

	insertExecution = `INSERT INTO executions (` + executionColumns + `) SELECT * FROM ` + executionRows
	updateExecution = `
		WITH updated AS (
			UPDATE executions e SET next_event_id = r.next_event_id, last_write_version = r.last_write_version, data = r.data,
				data_encoding = r.data_encoding, state = r.state, state_encoding = r.state_encoding, db_record_version = r.db_record_version
			FROM ` + executionRows + ` r(` + executionColumns + `)
			WHERE (e.shard_id, e.namespace_id, e.workflow_id, e.run_id) = (r.shard_id, r.namespace_id, r.workflow_id, r.run_id)
				AND e.db_record_version = r.db_record_version - 1 RETURNING 1
		) SELECT 1 / (count(*) = cardinality($1))::int FROM updated`

	insertTree = `INSERT INTO history_tree (shard_id, tree_id, branch_id, data, data_encoding)
		SELECT * FROM unnest($1::int[], $2::bytea[], $3::bytea[], $4::bytea[], $5::text[])`
	insertNode = `INSERT INTO history_node (shard_id, tree_id, branch_id, node_id, prev_txn_id, txn_id, data, data_encoding)
		SELECT * FROM unnest($1::int[], $2::bytea[], $3::bytea[], $4::bigint[], $5::bigint[], $6::bigint[], $7::bytea[], $8::text[])`

	immediateTasks       = `(shard_id, task_id, data, data_encoding) SELECT * FROM unnest($1::int[], $2::bigint[], $3::bytea[], $4::text[])`
	insertTransferTask   = `INSERT INTO transfer_tasks ` + immediateTasks
	insertVisibilityTask = `INSERT INTO visibility_tasks ` + immediateTasks
	insertTimerTask      = `INSERT INTO timer_tasks (shard_id, task_id, data, data_encoding, visibility_timestamp)
		SELECT * FROM unnest($1::int[], $2::bigint[], $3::bytea[], $4::text[], $5::timestamp[])`
	deleteTimerTask = `DELETE FROM timer_tasks t USING unnest($1::int[], $2::timestamp[], $3::bigint[]) r(shard_id, fire_time, task_id)
		WHERE (t.shard_id, t.visibility_timestamp, t.task_id) = (r.shard_id, r.fire_time, r.task_id)`
)

// executionWrite holds the fields that a create request and an update request share.
type executionWrite struct {
	shardID                                      int32
	rangeID                                      int64
	namespaceID, workflowID                      string
	state                                        *persistencespb.WorkflowExecutionState
	infoBlob, stateBlob                          *commonpb.DataBlob
	nextEventID, lastWriteVersion, recordVersion int64
	events                                       []*persistence.InternalAppendHistoryNodesRequest
	tasks                                        map[tasks.Category][]persistence.InternalHistoryTask
}

// insertTaskByCategory has a statement for each supported category of task.
var insertTaskByCategory = map[int]string{
	tasks.CategoryIDTransfer: insertTransferTask, tasks.CategoryIDVisibility: insertVisibilityTask, tasks.CategoryIDTimer: insertTimerTask,
}

func areTasksSupported(tasksByCategory map[tasks.Category][]persistence.InternalHistoryTask) bool {
	for category, list := range tasksByCategory {
		if len(list) > 0 && insertTaskByCategory[category.ID()] == "" {
			return false
		}
	}
	return true
}

// buildRows returns the write's rows, for the statements current and execution. Its tasks must satisfy areTasksSupported.
func (w executionWrite) buildRows(current, execution string) []row {
	namespaceID, runID := mustParseUUID(w.namespaceID), mustParseUUID(w.state.RunId)
	var startTime *time.Time
	if w.state.StartTime != nil {
		startTime = new(w.state.StartTime.AsTime())
	}
	rows := append(make([]row, 0, 10),
		row{lockShard, []any{w.shardID, w.rangeID}},
		row{current, []any{w.shardID, namespaceID, w.workflowID, runID, w.state.CreateRequestId, int32(w.state.State), int32(w.state.Status),
			startTime, w.lastWriteVersion, w.stateBlob.Data, getEncodingName(w.stateBlob)}},
		row{execution, []any{w.shardID, namespaceID, w.workflowID, runID, w.nextEventID, w.lastWriteVersion,
			w.infoBlob.Data, getEncodingName(w.infoBlob), w.stateBlob.Data, getEncodingName(w.stateBlob), w.recordVersion}},
	)
	for _, batch := range w.events {
		treeID, branchID, node := mustParseUUID(batch.BranchInfo.TreeId), mustParseUUID(batch.BranchInfo.BranchId), batch.Node
		// Temporal stores a transaction's ID negated, so that the latest sorts first.
		rows = append(rows, row{insertNode, []any{batch.ShardID, treeID, branchID, node.NodeID, node.PrevTransactionID, -node.TransactionID,
			node.Events.Data, getEncodingName(node.Events)}})
		if batch.IsNewBranch {
			rows = append(rows, row{insertTree, []any{batch.ShardID, treeID, branchID, batch.TreeInfo.Data, getEncodingName(batch.TreeInfo)}})
		}
	}
	for category, list := range w.tasks {
		for _, task := range list {
			values := []any{w.shardID, task.Key.TaskID, task.Blob.Data, getEncodingName(task.Blob)}
			if category.ID() == tasks.CategoryIDTimer {
				values = append(values, task.Key.FireTime.UTC())
			}
			rows = append(rows, row{insertTaskByCategory[category.ID()], values})
		}
	}
	return rows
}

func mustParseUUID(text string) []byte { return primitives.MustParseUUID(text) }

func getEncodingName(blob *commonpb.DataBlob) string { return blob.EncodingType.String() }
