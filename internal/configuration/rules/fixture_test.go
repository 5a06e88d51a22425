package rules_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

type fixture struct {
	*rules.Service
	t            *testing.T
	pool         *pgxpool.Pool
	owner, agent access.Actor
	tool         policy.Tool
}

func newFixture(t *testing.T) *fixture {
	pool := testdb.NewPool(t)
	owner := testdb.CreateCompany(t, pool)
	f := &fixture{
		Service: &rules.Service{Pool: pool}, t: t, pool: pool, owner: owner, agent: testdb.CreateAgent(t, pool, owner.CompanyID),
		tool: policy.Tool{
			EntryID: ids.New(), ConnectionID: ids.New(), ApplicationID: ids.New(), Name: "send", Risk: policy.RiskWrite,
			VersionHash: "v1", SchemaHash: "s1", Installs: &policy.Installs{Company: true},
		},
	}
	f.LoadTools = func(context.Context, access.Actor) ([]*catalog.Tool, error) {
		return []*catalog.Tool{{Tool: f.tool}}, nil
	}
	return f
}

// decodeBody decodes a request body as a route does, with defaults.
func decodeBody[T any](t *testing.T, format string, args ...any) (in T) {
	t.Helper()
	if defaulter, ok := any(&in).(jsonapi.Defaulter); ok {
		defaulter.SetDefaults()
	}
	require.NoError(t, jsonapi.Decode(fmt.Appendf(nil, format, args...), &in))
	return in
}

func (f *fixture) createPolicy(format string, args ...any) rules.SavedPolicy {
	f.t.Helper()
	saved, err := f.CreatePolicy(f.t.Context(), f.owner, decodeBody[rules.CreateRequest](f.t, format, args...))
	require.NoError(f.t, err)
	return saved
}

func (f *fixture) patchPolicy(id ids.UUID, format string, args ...any) (rules.SavedPolicy, error) {
	in := decodeBody[jsonapi.Patch[rules.PolicyFields]](f.t, format, args...)
	in.ID = id
	return f.UpdatePolicy(f.t.Context(), f.owner, in)
}

func (f *fixture) execSQL(sql string, args ...any) {
	f.t.Helper()
	_, err := f.pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

// decideCall returns the decision for the agent's call to the tool under the currently stored rules.
func (f *fixture) decideCall(modifiers ...func(*policy.Call)) policy.Decision {
	f.t.Helper()
	loaded, err := rules.LoadRules(f.t.Context(), f.pool, f.owner.CompanyID)
	require.NoError(f.t, err)
	call := policy.Call{Tool: new(f.tool), Caller: policy.Caller{ActorType: "agent", AgentID: f.agent.AgentID}, ArgumentsHash: "h1"}
	for _, change := range modifiers {
		change(&call)
	}
	return policy.Compile(loaded).Decide(call, time.Now())
}

func requireAPIError(t *testing.T, err error, kind apierror.Kind, message string) {
	t.Helper()
	require.ErrorContains(t, err, message)
	require.Equal(t, kind, apierror.From(err).Kind)
}
