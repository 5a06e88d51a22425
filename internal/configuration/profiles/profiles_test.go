package profiles_test

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/testdb"
)

// fixture is a company with one connection and no tools.
type fixture struct {
	*profiles.Service
	t                           *testing.T
	pool                        *pgxpool.Pool
	owner                       access.Actor
	applicationID, connectionID ids.UUID
}

func newFixture(t *testing.T) *fixture {
	pool := testdb.NewPool(t)
	f := &fixture{t: t, pool: pool, owner: testdb.CreateCompany(t, pool), applicationID: ids.New(), connectionID: ids.New()}
	catalogServices := catalog.New(catalog.Config{Pool: pool, Keys: testdb.OpenKeys(t, pool)})
	f.Service = &profiles.Service{Pool: pool, Snapshots: &snapshot.Cache{Pool: pool, Loader: catalogServices.Loader}, Catalog: catalogServices}
	f.execSQL(`INSERT INTO applications (id, company_id, application_key, name, type, status) VALUES ($1, $2, 'wiki', 'Wiki', 'mcp_http', 'active')`,
		f.applicationID, f.owner.CompanyID)
	f.execSQL(`INSERT INTO connections (id, company_id, application_id, key, name, transport, status, enabled)
		VALUES ($1, $2, $3, 'wiki', 'Wiki', 'remote_http', 'disabled', false)`, f.connectionID, f.owner.CompanyID, f.applicationID)
	return f
}

func (f *fixture) execSQL(sql string, args ...any) {
	f.t.Helper()
	_, err := f.pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

// getOwner returns the owner with the company's current config version.
func (f *fixture) getOwner() access.Actor { return testdb.RefreshActor(f.t, f.pool, f.owner) }

func (f *fixture) insertTool(name string, isPendingReview bool) ids.UUID {
	id := ids.New()
	f.execSQL(`
		INSERT INTO catalog_entries (id, company_id, application_id, connection_id, name, gateway_name, bare_name, status,
			definition, version_hash, upstream_version_hash, schema_hash, risk_level, pending_review_since)
		VALUES ($1, $2, $3, $4, $5::text, 'wiki__' || $5, $5, 'active', '{}', 'v1', 'v1', 's1', 'read', CASE WHEN $6 THEN now() END)`,
		id, f.owner.CompanyID, f.applicationID, f.connectionID, name, isPendingReview)
	f.execSQL(`UPDATE companies SET config_version = config_version + 1`)
	return id
}

func (f *fixture) createProfile(key, defaultAction string, entries ...profiles.EntryFields) profiles.Detail {
	f.t.Helper()
	detail, err := f.Create(f.t.Context(), f.getOwner(), newSpec(key, defaultAction, entries...))
	require.NoError(f.t, err)
	return detail
}

func (f *fixture) getProfile(id ids.UUID) profiles.Detail {
	f.t.Helper()
	detail, err := f.GetProfile(f.t.Context(), f.getOwner(), jsonapi.ByID{ID: id})
	require.NoError(f.t, err)
	return detail
}

func (f *fixture) bindProfile(id ids.UUID, targetType string, targetID ids.UUID, priority int) (profiles.Binding, error) {
	fields := profiles.BindingFields{Target: profiles.Target{TargetType: targetType, TargetID: targetID}, Priority: priority}
	return f.Bind(f.t.Context(), f.owner, profiles.BindRequest{ByID: jsonapi.ByID{ID: id}, BindingFields: fields})
}

func newSpec(key, defaultAction string, entries ...profiles.EntryFields) profiles.Spec {
	return profiles.Spec{Fields: profiles.Fields{ProfileKey: key, Name: key, Status: "active", DefaultAction: defaultAction}, Entries: entries}
}

func newToolNameEntry(name string) profiles.EntryFields {
	return profiles.EntryFields{SelectorType: "tool_name", ToolName: &name}
}

func requireAPIError(t *testing.T, err error, kind apierror.Kind, message string) {
	t.Helper()
	require.ErrorContains(t, err, message)
	require.Equal(t, kind, apierror.From(err).Kind)
}

func TestProfileLifecycle(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.insertTool("search", false)
	f.insertTool("edit", false)
	created := f.createProfile("readers", "deny", newToolNameEntry("search"), newToolNameEntry("missing"))
	assert.Equal(t, profiles.Summary{AccessMode: "selected", AllowedToolCount: 1, AllowedApplicationCount: 1, ExcludedToolCount: 1, TotalToolCount: 2}, created.Summary)
	require.Len(t, created.Warnings, 1)
	assert.Equal(t, "unknown_tool", created.Warnings[0].Code)

	update := func(body string) profiles.Detail {
		var patch jsonapi.Patch[profiles.Spec]
		require.NoError(t, jsonapi.Unmarshal([]byte(body), &patch))
		patch.ID = created.ID
		detail, err := f.Update(ctx, f.getOwner(), patch)
		require.NoError(t, err)
		return detail
	}
	assert.Equal(t, created.UpdatedAt, update(`{"name":"readers"}`).UpdatedAt, "an identical value writes nothing")
	assert.Len(t, update(`{"name":"Readers"}`).Entries, 2, "a patch without entries preserves them")
	assert.Zero(t, update(`{"entries":[]}`).Summary.AllowedToolCount)

	request := profiles.DeleteRequest{ByID: jsonapi.ByID{ID: created.ID}}
	_, err := f.Delete(ctx, testdb.CreateCompany(t, f.pool), request)
	requireAPIError(t, err, apierror.KindNotFound, "Profile not found")
	_, err = f.Delete(ctx, f.owner, request)
	require.NoError(t, err)

	actions, err := db.QueryValues[string](ctx, f.pool, `SELECT action FROM audit_events WHERE entity_id = $1 ORDER BY seq`, string(created.ID))
	require.NoError(t, err)
	assert.Equal(t, []string{"tool_profile.created", "tool_profile.updated", "tool_profile.updated", "tool_profile.deleted"}, actions)
}

func TestCreateRejectsInvalidSpecAndStoresNothing(t *testing.T) {
	f := newFixture(t)
	f.createProfile("existing", "deny")
	for message, spec := range map[string]profiles.Spec{
		"already exists":                  newSpec("existing", "deny"),
		"is compared exactly":             newSpec("new", "deny", newToolNameEntry("delete_*")),
		"is not narrowed by connectionId": newSpec("new", "deny", profiles.EntryFields{SelectorType: "tool_name", ToolName: new("edit"), ConnectionID: f.connectionID}),
		"does not belong to this company": newSpec("new", "deny", profiles.EntryFields{SelectorType: "connection", ConnectionID: ids.New()}),
		"is not a known field":            newSpec("new", "deny", profiles.EntryFields{SelectorType: "risk_level", RiskLevel: new("read"), Conditions: []byte(`{"x":1}`)}),
	} {
		_, err := f.Create(t.Context(), f.owner, spec)
		assert.ErrorContains(t, err, message)
	}
	list, err := f.ListProfiles(t.Context(), f.owner, jsonapi.Paging{})
	require.NoError(t, err)
	assert.Len(t, list.Profiles, 1)
}

func TestAgentBindingOverridesCompanyBinding(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	agent := testdb.CreateAgent(t, f.pool, f.owner.CompanyID)
	testdb.CreateAgent(t, f.pool, f.owner.CompanyID)
	companyProfile, agentProfile := f.createProfile("company", "allow"), f.createProfile("agent", "deny")
	requireEffective := func(expectedID ids.UUID, companyAgentCount int) {
		t.Helper()
		effective, err := f.GetEffectiveAccess(ctx, f.getOwner(), jsonapi.ByID{ID: agent.AgentID})
		require.NoError(t, err)
		require.Len(t, effective.Profiles, 1)
		assert.Equal(t, expectedID, effective.Profiles[0].ID)
		assert.Equal(t, companyAgentCount, f.getProfile(companyProfile.ID).Summary.AppliesToAgentCount)
	}

	_, err := f.bindProfile(companyProfile.ID, "company", f.owner.CompanyID, 100)
	require.NoError(t, err)
	requireEffective(companyProfile.ID, 2)

	first, err := f.bindProfile(agentProfile.ID, "agent", agent.AgentID, 100)
	require.NoError(t, err)
	second, err := f.bindProfile(agentProfile.ID, "agent", agent.AgentID, 5)
	require.NoError(t, err)
	assert.Equal(t, []any{first.ID, 5}, []any{second.ID, second.Priority}, "binding again updates the existing binding")
	requireEffective(agentProfile.ID, 1)

	for _, expectedCount := range []int64{1, 0} {
		result, err := f.Unbind(ctx, f.owner, profiles.UnbindRequest{ByID: jsonapi.ByID{ID: agentProfile.ID}, Target: first.Target})
		require.NoError(t, err)
		assert.Equal(t, expectedCount, result.Unbound)
	}
	requireEffective(companyProfile.ID, 2)

	_, err = f.bindProfile(agentProfile.ID, "agent", testdb.CreateAgent(t, f.pool, testdb.CreateCompany(t, f.pool).CompanyID).AgentID, 100)
	requireAPIError(t, err, apierror.KindUnprocessable, "does not belong to this company")
}

func TestDeleteRequiresReassignmentOfProfileInUse(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	original, replacement := f.createProfile("original", "deny"), f.createProfile("replacement", "deny")
	deleteOriginal := func(force bool, reassignToID ids.UUID) (profiles.DeleteResult, error) {
		return f.Delete(ctx, f.owner, profiles.DeleteRequest{ByID: jsonapi.ByID{ID: original.ID}, Force: force, ReassignToProfileID: reassignToID})
	}
	_, err := f.bindProfile(original.ID, "company", f.owner.CompanyID, 100)
	require.NoError(t, err)
	_, err = deleteOriginal(false, "")
	requireAPIError(t, err, apierror.KindUnprocessable, "bound to the whole company")

	f.execSQL(`
		INSERT INTO gateways (id, company_id, public_id, name, slug, display_slug, status, profile_id, default_profile_mode, context_scope_type,
			tool_naming, approval_wait_seconds, auth_config, header_policy, metadata_policy, on_demand_tools_config, metadata)
		VALUES ($1, $2, 'g', 'g', 'g', 'g', 'active', $3, 'gateway_only', 'none', '', 0, '{}', '{}', '{}', '{}', '{}')`, ids.New(), f.owner.CompanyID, original.ID)
	_, err = deleteOriginal(true, "")
	requireAPIError(t, err, apierror.KindConflict, "A gateway uses this profile")
	for _, invalidID := range []ids.UUID{original.ID, ids.New()} {
		_, err = deleteOriginal(false, invalidID)
		requireAPIError(t, err, apierror.KindUnprocessable, "must be another active profile")
	}

	result, err := deleteOriginal(false, replacement.ID)
	require.NoError(t, err)
	assert.Equal(t, 1, result.ReassignedBindingCount)
	assert.True(t, f.getProfile(replacement.ID).Summary.IsCompanyDefault)
	gatewayProfileID, err := db.QueryValue[ids.UUID](ctx, f.pool, `SELECT profile_id FROM gateways`)
	require.NoError(t, err)
	assert.Equal(t, replacement.ID, gatewayProfileID)
}

func TestReviewAndDuplicateAllowOnlyReviewedTools(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	reviewed, unreviewed := f.createProfile("reviewed", "allow"), f.createProfile("unreviewed", "allow")
	allowedID, blockedID := f.insertTool("search", true), f.insertTool("edit", true)
	assert.Equal(t, 2, f.getProfile(reviewed.ID).NewToolsPendingCount)

	request := profiles.ReviewRequest{ByID: jsonapi.ByID{ID: reviewed.ID}, Decisions: []profiles.ReviewDecision{{CatalogEntryID: allowedID, Decision: "allow"}}}
	_, err := f.ReviewNewTools(ctx, f.getOwner(), request)
	assert.ErrorContains(t, err, "each of the 2 pending tools")
	request.Decisions = append(request.Decisions, profiles.ReviewDecision{CatalogEntryID: blockedID, Decision: "keep_blocked"})
	_, err = f.ReviewNewTools(ctx, f.getOwner(), request)
	require.NoError(t, err)

	detail := f.getProfile(reviewed.ID)
	assert.Equal(t, []int{1, 0}, []int{detail.Summary.AllowedToolCount, detail.NewToolsPendingCount})
	markedIDs, err := db.QueryValues[ids.UUID](ctx, f.pool, `SELECT id FROM catalog_entries WHERE reviewed_by_user_id = $1`, f.owner.UserID)
	require.NoError(t, err)
	assert.Equal(t, []ids.UUID{allowedID}, markedIDs)

	_, err = f.bindProfile(unreviewed.ID, "company", f.owner.CompanyID, 100)
	require.NoError(t, err)
	for bindingCount, suffix := range []string{"copy", "copy-2"} {
		duplicate, err := f.Duplicate(ctx, f.getOwner(), profiles.DuplicateRequest{ByID: jsonapi.ByID{ID: unreviewed.ID}, Name: suffix, IncludeAssignments: bindingCount == 1})
		require.NoError(t, err)
		assert.Equal(t, "unreviewed-"+suffix, duplicate.ProfileKey)
		assert.Len(t, duplicate.Bindings, bindingCount)
		assert.Zero(t, duplicate.Summary.AllowedToolCount, "the original has not reviewed either tool")
	}
}
