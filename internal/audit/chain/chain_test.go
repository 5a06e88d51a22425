package chain

import (
	"bytes"
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// chainFixture is one company's audit chain.
type chainFixture struct {
	*Service
	t        *testing.T
	admin    access.Actor
	eventIDs []ids.UUID
}

func newService(t *testing.T) *Service {
	pool := testdb.NewPool(t)
	return &Service{Pool: pool, Keys: testdb.OpenKeys(t, pool)}
}

func newChainFixture(t *testing.T, s *Service, eventCount int) *chainFixture {
	f := &chainFixture{Service: s, t: t, admin: testdb.CreateCompany(t, s.Pool)}
	f.writeEvents(s.Pool, eventCount)
	return f
}

func (f *chainFixture) writeEvents(q db.Querier, eventCount int) {
	batch := &pgx.Batch{}
	for range eventCount {
		f.eventIDs = append(f.eventIDs, audit.QueueEvent(batch, f.admin, audit.Event{Action: "agent.updated", Details: Head{"é \"\n"}}))
	}
	require.NoError(f.t, db.SendBatch(f.t.Context(), q, batch))
}

func (f *chainFixture) getHead() string {
	head, err := f.GetHead(f.t.Context(), f.admin, jsonapi.None{})
	require.NoError(f.t, err)
	return head.Head
}

func (f *chainFixture) verifyChain(head string) Report {
	report, err := f.Verify(f.t.Context(), f.admin, VerifyRequest{Head: head})
	require.NoError(f.t, err)
	return report
}

// modifyRows runs sql, in which %[1]s is the condition on the company and %[2]s is the third event's ID.
func (f *chainFixture) modifyRows(sql string) {
	_, err := f.Pool.Exec(f.t.Context(), fmt.Sprintf(sql, "company_id = '"+f.admin.CompanyID+"'", "'"+f.eventIDs[2]+"'"))
	require.NoError(f.t, err)
}

func TestVerifyReportsFirstViolation(t *testing.T) {
	s := newService(t)
	const whereThirdEvent = ` WHERE %[1]s AND id = %[2]s;`
	for name, c := range map[string]struct {
		sql, kind      string
		position       int64
		expectsEventID bool
	}{
		"details changed":   {`UPDATE audit_events SET details = '{"a":1,"a":2}' WHERE %[1]s AND id >= %[2]s`, "changed", 3, true},
		"index key changed": {`UPDATE audit_events SET user_key = NULL` + whereThirdEvent, "changed", 3, true},
		"owner changed":     {`UPDATE audit_events SET owner_id = id` + whereThirdEvent, "changed", 3, true},
		"backdated":         {`UPDATE audit_events SET seq = seq - (1::bigint << 45)` + whereThirdEvent, "missing", 3, true},
		"removed":           {`DELETE FROM audit_events` + whereThirdEvent, "missing", 3, true},
		"removed with link": {`DELETE FROM audit_links WHERE event_id = %[2]s; DELETE FROM audit_events` + whereThirdEvent, "missing", 3, false},
		"tail removed":      {`DELETE FROM audit_links WHERE %[1]s AND position > 2; DELETE FROM audit_events WHERE %[1]s AND id >= %[2]s`, "missing", 3, false},
		"head position decreased": {`DELETE FROM audit_links WHERE %[1]s AND position > 2; DELETE FROM audit_events WHERE %[1]s AND id >= %[2]s;
			UPDATE audit_chains SET head_position = 2, head_hash = (SELECT encode(hash, 'hex') FROM audit_links WHERE %[1]s AND position = 2) WHERE %[1]s`, "rewritten", 0, false},
		"start position increased": {`UPDATE audit_chains SET start_position = 3, start_hash = (SELECT encode(hash, 'hex') FROM audit_links WHERE event_id = %[2]s) WHERE %[1]s;
			DELETE FROM audit_links WHERE %[1]s AND position <= 3; DELETE FROM audit_events WHERE %[1]s AND id <= %[2]s`, "rewritten", 0, false},
		"chain state removed": {`DELETE FROM audit_chains WHERE %[1]s`, "rewritten", 0, false},
		"event inserted":      {`INSERT INTO audit_events (seq, ` + audit.Columns + `) SELECT 1, ` + audit.Columns + ` FROM audit_events` + whereThirdEvent, "inserted", 0, true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newChainFixture(t, s, 5)
			require.Equal(t, Report{Intact: true, EventCount: 5, Head: f.getHead()}, f.verifyChain(""))
			f.modifyRows(c.sql)
			f.writeEvents(s.Pool, 1)
			_, _ = s.SealAll(t.Context()) // sealing must not hide the modification
			report := f.verifyChain("")
			require.False(t, report.Intact)
			assert.Equal(t, c.kind, report.Violation.Kind)
			assert.Equal(t, c.position, report.Violation.Position)
			if c.expectsEventID {
				assert.Equal(t, f.eventIDs[2], report.Violation.EventID)
				assert.Contains(t, report.Violation.Message, f.eventIDs[2])
			}
		})
	}
}

func TestVerifyWithSavedHeadDetectsRebuiltChain(t *testing.T) {
	s := newService(t)
	for kind, sql := range map[string]string{
		"rewritten": `UPDATE audit_events SET action = 'agent.created' WHERE id = %[2]s`, "missing": `DELETE FROM audit_events WHERE id = %[2]s`,
	} {
		f := newChainFixture(t, s, 5)
		head := f.getHead()
		f.modifyRows(sql + `; DELETE FROM audit_links WHERE %[1]s; DELETE FROM audit_chains WHERE %[1]s`)
		assert.True(t, f.verifyChain("").Intact)
		assert.Equal(t, kind, f.verifyChain(head).Violation.Kind)
	}
}

func TestSealLinksEventCommittedOutOfOrder(t *testing.T) {
	f := newChainFixture(t, newService(t), 1)
	openTx, err := f.Pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = openTx.Rollback(t.Context()) }()
	f.writeEvents(openTx, 1)
	f.writeEvents(f.Pool, 1)
	head := f.getHead()

	txStart, err := db.QueryValue[time.Time](t.Context(), openTx, `SELECT now()`)
	require.NoError(t, err)
	state, err := db.QueryOne[chainState](t.Context(), f.Pool, "Chain", selectChainStateSQL, f.admin.CompanyID)
	require.NoError(t, err)
	assert.LessOrEqual(t, state.SettledSeq, audit.GetMinSeq(txStart.Add(-clockSkewTolerance)), "SettledSeq must not pass an open transaction")

	require.NoError(t, openTx.Commit(t.Context()))
	report := f.verifyChain(head)
	assert.True(t, report.Intact)
	assert.EqualValues(t, 3, report.EventCount)
}

func retainNone(context.Context, db.Querier, []string) ([]string, error) { return nil, nil }

func TestExportAndPruneAcrossBatches(t *testing.T) {
	f := newChainFixture(t, newService(t), 5)
	expiredHead := f.getHead()
	f.writeEvents(f.Pool, batchSize+195)
	cutoff := time.Now()
	savedHead := f.getHead()
	f.writeEvents(f.Pool, batchSize+1)
	for _, expected := range []int{batchSize, 200, 0} {
		deletedCount, err := f.Prune(t.Context(), cutoff, retainNone)
		require.NoError(t, err)
		assert.Equal(t, expected, deletedCount)
	}

	var exported []ids.UUID
	checkpoint, err := parseCheckpoint(savedHead)
	require.NoError(t, err)
	for page := (ExportRequest{}); ; page.After = int(checkpoint.position) {
		lines, err := f.Export(t.Context(), f.admin, page)
		require.NoError(t, err)
		if len(lines) == 0 {
			break
		}
		for line := range bytes.Lines(lines) {
			fields := gjson.GetManyBytes(line, "position", "previous", "hash", "event", "event.id")
			require.Equal(t, checkpoint.hash, fields[1].Str)
			require.Nil(t, checkpoint.advance(link{Position: fields[0].Int(), Hash: fields[2].Str, Event: fields[3].Raw}))
			exported = append(exported, ids.UUID(fields[4].Str))
		}
	}
	assert.ElementsMatch(t, f.eventIDs[batchSize+200:], exported)
	_, err = f.Export(t.Context(), f.admin, ExportRequest{After: int(checkpoint.position) + 1})
	assert.ErrorContains(t, err, fmt.Sprint("ends at position ", checkpoint.position))
	assert.Equal(t, Report{Intact: true, EventCount: batchSize + 1, Head: checkpoint.String()}, f.verifyChain(savedHead))
	assert.Equal(t, "head_expired", f.verifyChain(expiredHead).Violation.Kind)
}

func TestPruneStopsAtBrokenLink(t *testing.T) {
	f := newChainFixture(t, newService(t), 5)
	f.getHead()
	f.modifyRows(`UPDATE audit_events SET action = 'agent.created' WHERE %[1]s AND id = %[2]s`)
	deletedCount, err := f.Prune(t.Context(), time.Now(), retainNone)
	require.NoError(t, err)
	assert.Equal(t, 2, deletedCount)
	_, err = f.Prune(t.Context(), time.Now(), retainNone)
	assert.ErrorContains(t, err, string(f.eventIDs[2]))
	assert.Equal(t, f.eventIDs[2], f.verifyChain("").Violation.EventID)
}
