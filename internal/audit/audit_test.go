package audit_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

type eventRow struct {
	Action, Outcome, ActorType, EntityType, EntityID, Details string
	ActorID, AgentID, TokenID, OwnerID                        ids.UUID
	Seq                                                       int64
	AgentKey, ToolKey                                         *int64
}

func listEvents(t *testing.T, pool *pgxpool.Pool, actor access.Actor) []eventRow {
	t.Helper()
	rows, err := db.QueryAll[eventRow](t.Context(), pool, `
		SELECT action, outcome, actor_type, entity_type, entity_id, details::text, actor_id, agent_id, token_id, owner_id, seq, agent_key, tool_key
		FROM audit_events WHERE company_id = $1 ORDER BY seq`, actor.CompanyID)
	require.NoError(t, err)
	return rows
}

func TestChangeCommitsWriteEventAndVersionAtomically(t *testing.T) {
	pool, errCallback := testdb.NewPool(t), errors.New("callback failed")
	for name, c := range map[string]struct {
		run                      func(context.Context, db.Store, access.Actor, string, func(pgx.Tx, *audit.Entry) (any, error)) (any, error)
		callbackErr, expectedErr error
		eventCount               int
		versionIncrement         int64
	}{
		"ChangeConfig":                     {run: audit.ChangeConfig[any], eventCount: 1, versionIncrement: 1},
		"ChangeConfig fails":               {run: audit.ChangeConfig[any], callbackErr: errCallback, expectedErr: errCallback},
		"ChangeState":                      {run: audit.ChangeState[any], eventCount: 1},
		"ChangeConfigIfModified":           {run: audit.ChangeConfigIfModified[any], eventCount: 1, versionIncrement: 1},
		"ChangeConfigIfModified unchanged": {run: audit.ChangeConfigIfModified[any], callbackErr: audit.ErrUnchanged},
		"ChangeConfigIfModified fails":     {run: audit.ChangeConfigIfModified[any], callbackErr: errCallback, expectedErr: errCallback},
	} {
		owner := testdb.CreateCompany(t, pool)
		_, err := c.run(t.Context(), pool, owner, "company.updated", func(tx pgx.Tx, _ *audit.Entry) (any, error) {
			_, err := tx.Exec(t.Context(), `UPDATE companies SET name = 'Renamed' WHERE id = $1`, owner.CompanyID)
			require.NoError(t, err)
			return nil, c.callbackErr
		})
		require.ErrorIs(t, err, c.expectedErr, name)
		isRenamed, err := db.QueryValue[bool](t.Context(), pool, `SELECT name = 'Renamed' FROM companies WHERE id = $1`, owner.CompanyID)
		require.NoError(t, err)
		assert.Equal(t, c.callbackErr == nil, isRenamed, name)
		assert.Len(t, listEvents(t, pool, owner), c.eventCount, name)
		assert.Equal(t, owner.ConfigVersion+c.versionIncrement, testdb.RefreshActor(t, pool, owner).ConfigVersion, name)
	}
}

func TestChangeRecordsOnlyChangedFieldsRedacted(t *testing.T) {
	pool := testdb.NewPool(t)
	owner, id := testdb.CreateCompany(t, pool), ids.New()
	_, err := audit.ChangeConfig(t.Context(), pool, owner, "tool_connection.updated", func(_ pgx.Tx, entry *audit.Entry) (any, error) {
		*entry = audit.Entry{
			ID: id, OwnerID: owner.UserID,
			Before: map[string]any{"name": "Old", "enabled": true, "updatedAt": 1, "password": "first-secret"},
			After:  map[string]any{"name": "New", "enabled": true, "updatedAt": 2, "password": "second-secret"},
		}
		return nil, nil
	})
	require.NoError(t, err)

	events := listEvents(t, pool, owner)
	require.Len(t, events, 1)
	event := events[0]
	assert.Equal(t, []string{"tool_connection.updated", "unknown", "user", "tool_connection", string(id)},
		[]string{event.Action, event.Outcome, event.ActorType, event.EntityType, event.EntityID})
	assert.Equal(t, []ids.UUID{owner.UserID, owner.UserID}, []ids.UUID{event.ActorID, event.OwnerID})
	assert.Equal(t, `["Old","New"]`, gjson.Get(event.Details, "[before.name,after.name]").Raw)
	assert.True(t, gjson.Get(event.Details, "after.password").Exists())
	for _, omitted := range []string{"enabled", "updatedAt", "-secret"} {
		assert.NotContains(t, event.Details, omitted)
	}
}

func TestRecordEventDefaultsToActorAndRollsBackWithTransaction(t *testing.T) {
	ctx, pool := t.Context(), testdb.NewPool(t)
	agent := testdb.CreateAgent(t, pool, testdb.CreateCompany(t, pool).CompanyID)

	tx, err := pool.Begin(ctx)
	require.NoError(t, err)
	_, err = audit.RecordEvent(ctx, tx, agent, audit.Event{Action: "tool_gateway.call_denied"})
	require.NoError(t, errors.Join(err, tx.Rollback(ctx)))
	_, err = audit.RecordEvent(ctx, pool, agent, audit.Event{Action: "tool_gateway.call_allowed", Outcome: audit.Allowed})
	require.NoError(t, err)

	events := listEvents(t, pool, agent)
	require.Len(t, events, 1)
	assert.WithinDuration(t, time.Now(), audit.GetSeqTime(events[0].Seq), time.Minute)
	assert.Equal(t, eventRow{
		Action: "tool_gateway.call_allowed", Outcome: "allowed", ActorType: "agent", Details: "{}", Seq: events[0].Seq,
		ActorID: agent.AgentID, AgentID: agent.AgentID, TokenID: agent.TokenID, AgentKey: new(audit.HashIndexKey(agent.CompanyID, agent.AgentID)),
	}, events[0])
}

// Index keys are stored and hashed into the audit chain, so their values must never change.
func TestIndexKeysAreStable(t *testing.T) {
	const companyID = "abcdef00-0000-7000-8000-000000000001"
	assert.Equal(t, int64(7648095879386775143), audit.HashIndexKey(companyID, "wiki.search"))
	assert.Equal(t, int64(4283544361838305073), audit.HashKindKey(companyID, "tool_gateway.call_failed", audit.Failed, "tool_timeout"))
}

func TestCanSeeSQLMatchesCanSee(t *testing.T) {
	pool, userID := testdb.NewPool(t), ids.New()
	for _, actor := range []access.Actor{{}, {UserID: userID, Role: access.Operator}, {UserID: userID, Role: access.AdminRole}} {
		for _, ownerID := range []ids.UUID{"", userID, ids.New()} {
			isVisible, err := db.QueryValue[bool](t.Context(), pool,
				`SELECT `+access.BuildCanSeeSQL("$1::uuid", "$2::uuid", "$3::bool")+` IS TRUE`, ownerID, actor.UserID, actor.IsAdmin())
			require.NoError(t, err)
			assert.Equal(t, actor.CanSee(ownerID), isVisible, "actor %+v, owner %q", actor, ownerID)
		}
	}
}
