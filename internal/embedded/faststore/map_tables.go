package faststore

import (
	"fmt"
	"slices"

	commonpb "go.temporal.io/api/common/v1"
	"go.temporal.io/server/common/persistence"
)

// mapTable has the statements for one of Temporal's *_info_maps tables, whose primary key is the run's key and a map key.
type mapTable struct{ upsert, remove string }

var (
	timerMapTable    = newMapTable("timer_info_maps", "timer_id", "text")
	activityMapTable = newMapTable("activity_info_maps", "schedule_id", "bigint")
)

const (
	runKey     = `shard_id, namespace_id, workflow_id, run_id`
	runKeyRows = `$1::int[], $2::bytea[], $3::text[], $4::bytea[]`

	insertSignalID = `INSERT INTO signals_requested_sets (` + runKey + `, signal_id) SELECT * FROM unnest(` + runKeyRows + `, $5::text[]) ON CONFLICT DO NOTHING`
)

func newMapTable(name, key, keyType string) mapTable {
	return mapTable{
		upsert: fmt.Sprintf(`INSERT INTO %s (%s, %s, data, data_encoding) SELECT * FROM unnest(%s, $5::%s[], $6::bytea[], $7::text[])
			ON CONFLICT (%[2]s, %[3]s) DO UPDATE SET data = excluded.data, data_encoding = excluded.data_encoding`, name, runKey, key, runKeyRows, keyType),
		remove: fmt.Sprintf(`DELETE FROM %s t USING unnest(%s, $5::%s[]) r(shard_id, namespace_id, workflow_id, run_id, key)
			WHERE (t.shard_id, t.namespace_id, t.workflow_id, t.run_id, t.%s) = (r.shard_id, r.namespace_id, r.workflow_id, r.run_id, r.key)`, name, runKeyRows, keyType, key),
	}
}

// buildMapRows returns the changes to a run's timers, activities and signal IDs.
func buildMapRows(shardID int32, w *persistence.InternalWorkflowMutation) []row {
	run := []any{shardID, mustParseUUID(w.NamespaceID), w.WorkflowID, mustParseUUID(w.RunID)}
	rows := slices.Concat(
		buildMapChanges(timerMapTable, run, w.UpsertTimerInfos, w.DeleteTimerInfos),
		buildMapChanges(activityMapTable, run, w.UpsertActivityInfos, w.DeleteActivityInfos),
	)
	for id := range w.UpsertSignalRequestedIDs {
		rows = append(rows, row{insertSignalID, slices.Concat(run, []any{id})})
	}
	return rows
}

func buildMapChanges[K comparable](table mapTable, run []any, upserts map[K]*commonpb.DataBlob, removals map[K]struct{}) (rows []row) {
	for key, blob := range upserts {
		if _, removed := removals[key]; !removed { // the default store applies removals after upserts
			rows = append(rows, row{table.upsert, slices.Concat(run, []any{key, blob.Data, getEncodingName(blob)})})
		}
	}
	for key := range removals {
		rows = append(rows, row{table.remove, slices.Concat(run, []any{key})})
	}
	return rows
}
