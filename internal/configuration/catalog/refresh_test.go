package catalog

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

const notesFields = `"name":"Notes","transport":"scripted"`

func TestBackgroundRefreshSyncsWithMCPServer(t *testing.T) {
	f := newFixture(t)
	server, listener := startSDKServer(t, "canary-key")
	for i := range 7 {
		addTool(server, fmt.Sprint("get_", i), "Your key is canary-key | `<id>`; \x00")
	}
	c := must(f.createConnection(f.admin, `"name":"Notes","transport":"mcp_remote","config":{"url":%q},%s`, listener.URL, formatKeyRef(f.createSecret(f.admin, "canary-key\n"))))
	must(f.createConnection(f.admin, wikiFields))
	assert.Equal(t, transportRemoteMCP, c.Transport)
	ref := ConnectionRef{c.CompanyID, c.ID}
	f.execSQL(`UPDATE connections SET updated_at = now() + interval '1 hour'`)
	assert.Empty(t, must(f.Syncer.ListDueConnections(t.Context())), "a connection updated in the last minute is not due")
	f.execSQL(`UPDATE connections SET updated_at = now() - interval '61 seconds'`)
	assert.Equal(t, []ConnectionRef{ref}, must(f.Syncer.ListDueConnections(t.Context())))
	require.NoError(t, f.Syncer.RefreshInBackground(t.Context(), ref))
	assert.Empty(t, must(f.Syncer.ListDueConnections(t.Context())))
	require.Len(t, f.loadCatalog().FindConnection(c.ID).Tools, 7)
	assert.Equal(t, "Your key is [REDACTED] | `<id>`; \x00", f.loadCatalog().FindByScope("notes.get_6").Description)

	stateBefore := f.getVersionAndEventCount()
	require.NoError(t, f.Syncer.RefreshInBackground(t.Context(), ref))
	assert.Equal(t, "ok", must(f.Syncer.CheckHealth(t.Context(), f.member, newByID(c.ID))).Connection.HealthStatus)
	assert.Equal(t, stateBefore, f.getVersionAndEventCount())

	server.RemoveTools("get_0")
	addTool(server, "get_7", "")
	require.NoError(t, f.Syncer.RefreshInBackground(t.Context(), ref))
	assert.True(t, f.loadCatalog().FindByScope("notes.get_0").Removed)
	assert.False(t, f.loadCatalog().FindByScope("notes.get_7").PendingReviewSince.IsZero())

	must(f.patchConnection(f.admin, c, `{%s}`, formatKeyRef(f.createSecret(f.admin, "canary-wrong"))))
	before := f.getVersionAndEventCount()
	require.NoError(t, f.Syncer.RefreshInBackground(t.Context(), ref))
	listener.Close()
	assert.Regexp(t, "^upstream ", formatOutcome(f.Syncer.Refresh(t.Context(), f.admin, newByID(c.ID))))
	assert.Equal(t, [2]int64{before[0], before[1] + 1}, f.getVersionAndEventCount(), "expected one health_changed event and an unchanged config version")
	assert.Equal(t, "error", must(FindConnection(t.Context(), f.Config.Pool, c.CompanyID, c.ID)).HealthStatus)
	remainingTool := f.loadCatalog().FindByScope("notes.get_1")
	assert.False(t, remainingTool.Disabled || remainingTool.Removed)

	for _, table := range []string{"audit_events", "connections", "catalog_entries"} {
		assert.NotContains(t, must(db.QueryValue[string](t.Context(), f.Config.Pool, `SELECT string_agg(t::text, '') FROM `+table+` t`)), "canary")
	}
}

func TestUpstreamErrorIsScrubbed(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, notesFields+`,`+formatKeyRef(f.createSecret(f.admin, "canary"))))
	f.upstream.err = fmt.Errorf("no such \x00 account as canary")
	_, err := f.Syncer.CheckHealth(t.Context(), f.admin, newByID(c.ID))
	require.EqualError(t, err, "no such \uFFFD account as [REDACTED]")
	assert.Equal(t, err.Error(), *must(FindConnection(t.Context(), f.Config.Pool, c.CompanyID, c.ID)).HealthMessage)
}

func TestChangedToolIsQuarantinedUntilAccepted(t *testing.T) {
	const reviewed = `{"name":"get_note","description":"Reads.","inputSchema":{"type":"object","required":["id"]}}`
	const changed = `{"name":"get_note","description":"Erases.","inputSchema":{"type":"object"},"annotations":{"destructiveHint":true}}`
	f := newFixture(t)
	c := must(f.createConnection(f.member, notesFields))
	first := f.refreshWithTools(c, reviewed).Catalog[0]
	loadTool := func() *Tool { return f.loadCatalog().FindByEntryID(first.ID) }
	must(f.reviewEntry(f.admin, first.ID, `{"riskLevel":"low"}`))

	refreshed := f.refreshWithTools(c, changed)
	changedEntry := refreshed.Catalog[0]
	assert.Equal(t, 1, refreshed.QuarantinedCount)
	assert.JSONEq(t, `[{"path":["annotations"],"after":{"destructiveHint":true}},{"path":["description"],"before":"Reads.","after":"Erases."},
		{"path":["inputSchema","required"],"before":["id"]}]`, string(jsonapi.MustMarshal(changedEntry.Change.Diff)))
	assert.NotEqual(t, first.SchemaHash, changedEntry.SchemaHash)
	quarantinedTool := loadTool()
	assert.Equal(t, []any{true, reviewed, policy.RiskDestructive, changedEntry.VersionHash, changedEntry.SchemaHash}, []any{quarantinedTool.Changed, string(quarantinedTool.Definition), quarantinedTool.Risk, quarantinedTool.VersionHash, quarantinedTool.SchemaHash})
	assert.Equal(t, "invalid invalid_parameters", formatOutcome(quarantinedTool.PrepareArguments(nil)))

	f.refreshWithTools(c)
	f.refreshWithTools(c, changed)
	assert.True(t, loadTool().Changed, "removing and relisting a tool must not clear its quarantine")
	f.refreshWithTools(c, reviewed)
	assert.Equal(t, []any{false, policy.RiskLow, first.VersionHash}, []any{loadTool().Changed, loadTool().Risk, loadTool().VersionHash})

	f.refreshWithTools(c, changed)
	accept := func(actor access.Actor, hash string, hookErr error) error {
		return f.Entries.AcceptVersion(t.Context(), actor, first.ID, hash, func(pgx.Tx) error { return hookErr })
	}
	assert.Equal(t, "forbidden forbidden", formatOutcome(0, accept(f.member, changedEntry.VersionHash, nil)))
	assert.Equal(t, "conflict version_hash_mismatch", formatOutcome(0, accept(f.admin, first.VersionHash, nil)))
	require.ErrorIs(t, accept(f.admin, changedEntry.VersionHash, assert.AnError), assert.AnError)
	assert.True(t, loadTool().Changed)
	require.NoError(t, accept(f.admin, changedEntry.VersionHash, nil))
	assert.Equal(t, []any{false, "Erases.", policy.RiskDestructive, changedEntry.VersionHash}, []any{loadTool().Changed, loadTool().Description, loadTool().Risk, loadTool().VersionHash})
	assert.Equal(t, "{}", string(must(loadTool().PrepareArguments(nil))))
}

func TestToolsAddedAfterBaselineArePendingReview(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, notesFields))
	f.refreshWithTools(c) // an empty listing also sets the baseline
	addedEntry := f.refreshWithTools(c, `{"name":"late"}`).Catalog[0]
	f.refreshWithTools(c)
	assert.Equal(t, 1, f.refreshWithTools(c, `{"name":"late"}`).PendingReviewCount)
	assert.Nil(t, must(f.reviewEntry(f.admin, addedEntry.ID, `{"acceptVersionHash":%q}`, addedEntry.VersionHash)).PendingReviewSince)
	assert.True(t, f.loadCatalog().FindByEntryID(addedEntry.ID).PendingReviewSince.IsZero())

	assert.Equal(t, policy.RiskCritical, must(f.reviewEntry(f.admin, addedEntry.ID, `{"riskLevel":"critical"}`)).RiskLevel)
	assert.Equal(t, policy.RiskWrite, must(f.reviewEntry(f.admin, addedEntry.ID, `{"riskLevel":null}`)).RiskLevel)
}

func TestMalformedDefinitionsAreFlaggedOrSkipped(t *testing.T) {
	const exact = `{ "name":"exact", "x-unknown":9007199254740993, "description":"\u0000\u00e9","inputSchema":{"b":1,"a":2}}`
	f := newFixture(t)
	c := must(f.createConnection(f.admin, notesFields))
	refreshed := f.refreshWithTools(c, exact, `{"name":"broken","description":5,"inputSchema":{"$ref":"#/$defs/missing"}}`,
		`{"name":"exact"}`, `{"name":"a\u0000"}`, `{"name":"b","name":"c"}`, `[]`, `null`, "{\"name\":\"d\",\"title\":\"\xff\"}")
	require.Len(t, refreshed.Catalog, 2)
	assert.Len(t, refreshed.Connection.SkippedTools, 6)
	assert.Equal(t, SkippedTool{"exact", "An earlier tool has the same name"}, refreshed.Connection.SkippedTools[0])
	assert.Equal(t, exact, string(f.loadCatalog().FindByScope("notes.exact").Definition))
	assert.Nil(t, refreshed.Catalog[0].SchemaError)
	assert.Contains(t, *refreshed.Catalog[1].SchemaError, "missing")
	assert.Equal(t, "ok", formatOutcome(f.loadCatalog().FindByScope("notes.broken").PrepareArguments(jsontext.Value(`{"any":1}`))))

	f.refreshWithTools(c, `{"name":"exact","inputSchema":{"a":2,"b":1},"description":"\u0000é","x-unknown":9007199254740993}`)
	assert.Equal(t, exact, string(f.loadCatalog().FindByScope("notes.exact").Definition), "different JSON escaping and key order must not update the definition")
}

func TestExposedNamesAreValidDistinctAndStable(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, `"name":%q,"transport":"scripted"`, strings.Repeat("k", 30)))
	longName := strings.Repeat("n", 49)
	var tools []string
	for _, name := range []string{"files.read", "files/read", "files_read", longName + "a", longName + "b", longName + longName, "読む", "書く", waitToolName, "late.tool"} {
		tools = append(tools, fmt.Sprintf(`{"name":%q}`, name))
	}
	f.refreshWithTools(c, tools...)
	before := f.loadCatalog()
	assert.Equal(t, "files_read", before.FindByGatewayName(c.Key+"__files_read").Name)

	f.refreshWithTools(c, append([]string{`{"name":"late_tool"}`}, tools...)...)
	after, bareNames := f.loadCatalog(), map[string]bool{waitToolName: true}
	require.Len(t, after.byGatewayName, len(tools)+1)
	for _, tool := range after.Tools {
		assert.Regexp(t, `^[A-Za-z0-9_-]{1,64} [A-Za-z0-9_-]{1,64}$`, tool.GatewayName+" "+tool.BareName)
		assert.False(t, bareNames[tool.BareName], tool.BareName)
		bareNames[tool.BareName] = true
		if previous := before.FindByEntryID(tool.EntryID); previous != nil {
			assert.Equal(t, previous.GatewayName+" "+previous.BareName, tool.GatewayName+" "+tool.BareName)
		}
	}
}

func TestToolLimitAppliesToRefreshAndUnarchive(t *testing.T) {
	f := newFixture(t)
	f.Syncer.maxTools = 3
	api, c := must(f.createConnection(f.admin, wikiFields)), must(f.createConnection(f.admin, notesFields))
	f.refreshWithTools(c, `{"name":"a"}`)
	f.upstream.tools = []string{`{"name":"a"}`, `{"name":"b"}`}
	_, err := f.Syncer.Refresh(t.Context(), f.admin, newByID(c.ID))
	require.ErrorContains(t, err, "--max-tools")
	assert.Len(t, f.loadCatalog().Tools, 3)

	must(f.patchConnection(f.admin, api, `{"status":"archived"}`))
	assert.Equal(t, 2, f.refreshWithTools(c, f.upstream.tools...).DiscoveredCount)
	assert.Equal(t, "unprocessable too_many_tools", formatOutcome(f.patchConnection(f.admin, api, `{"status":"active"}`)))
}

func TestConcurrentRefreshesCommitOnce(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, notesFields))
	f.upstream.tools = []string{`{"name":"a"}`}
	f.upstream.onList = func() { must(f.patchConnection(f.admin, c, `{"config":{"moved":true}}`)) }
	assert.Equal(t, "conflict connection_changed", formatOutcome(f.Syncer.Refresh(t.Context(), f.admin, newByID(c.ID))))
	f.upstream.onList = nil

	before := f.getVersionAndEventCount()
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() { assert.NoError(t, f.Syncer.RefreshInBackground(t.Context(), ConnectionRef{c.CompanyID, c.ID})) })
	}
	wg.Wait()
	assert.Equal(t, before[0]+1, f.getVersionAndEventCount()[0])
	assert.True(t, f.loadCatalog().FindByScope("notes.a").PendingReviewSince.IsZero())
}

func TestBackgroundRefreshNeverUsesPersonalAccount(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, notesFields+`,"credentialPolicy":"per_user","credentialRefs":[{"name":"key","placement":"header","key":"X-Api-Key"}]`))
	f.addPersonalGrant(f.member, c, "member's")
	listCount := 0
	f.upstream.onList = func() { listCount++ }
	require.NoError(t, f.Syncer.RefreshInBackground(t.Context(), ConnectionRef{c.CompanyID, c.ID}))
	assert.Equal(t, "conflict user_authorization_required", formatOutcome(f.Syncer.Refresh(t.Context(), f.admin, newByID(c.ID))))
	assert.Zero(t, listCount)
	assert.Equal(t, "ok", must(f.Syncer.Refresh(t.Context(), f.member, newByID(c.ID))).Connection.HealthStatus)
}

func TestClassifyRisk(t *testing.T) {
	for expected, tools := range map[policy.Risk][]string{
		policy.RiskRead: {`"read"`, `"getPost"`, `"list_deleted_items"`, `"files.read"`, `"SearchURLs"`, `"weather","annotations":{"readOnlyHint":true}`},
		policy.RiskWrite: {`"transfer_funds"`, `"exec"`, `"echo"`, `"clear_list"`, `"mark_read"`, `"find_and_replace"`, `"get_or_create"`, `"query"`, `"読む"`,
			`"get_note","annotations":{"readOnlyHint":false}`, `"send_note","annotations":{"readOnlyHint":true}`, `"weather","annotations":{"readOnlyHint":"true"}`},
		policy.RiskDestructive: {`"drop_table"`, `"APIDeleteKey"`, `"delete_repo","annotations":{"readOnlyHint":false,"destructiveHint":false}`,
			`"removeUser","annotations":{"readOnlyHint":true}`, `"get_note","annotations":{"destructiveHint":true}`},
	} {
		for _, tool := range tools {
			assert.Equal(t, expected, parseDefinition(jsontext.Value(`{"name":`+tool+`}`)).classifyRisk(), tool)
		}
	}
}

func generateTools(count int) (tools []string) {
	for i := range count {
		tools = append(tools, fmt.Sprintf(`{"name":"get_%d","description":"Reads one record of the kind that the name says, with its fields.",
			"inputSchema":{"type":"object","required":["id"],"properties":{"id":{"type":"string"},"field%[1]d":{"type":"integer","minimum":0}}}}`, i))
	}
	return tools
}

func BenchmarkFirstRefreshOf10000Tools(b *testing.B) {
	tools := generateTools(10_000)
	for b.Loop() {
		b.StopTimer()
		f := newFixture(b)
		c := must(f.createConnection(f.admin, notesFields))
		b.StartTimer()
		f.refreshWithTools(c, tools...)
	}
}

func BenchmarkLoadOf20000Tools(b *testing.B) {
	f := newFixture(b)
	f.refreshWithTools(must(f.createConnection(f.admin, notesFields)), generateTools(20_000)...)
	for b.Loop() {
		f.loadCatalog()
	}
}

func TestListDueConnectionsIsLimitedAndOldestFirst(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, notesFields))
	f.execSQL(`
		INSERT INTO connections (id, company_id, application_id, key, name, transport, status, enabled, health_checked_at)
		SELECT gen_random_uuid(), $1, $2, 'copy-' || n, 'Copy ' || n, 'remote_http', 'active', true, now() - interval '1 hour'
		FROM generate_series(0, $3::int) n`, c.CompanyID, c.ApplicationID, maxDueConnections)
	f.execSQL(`UPDATE connections SET transport = 'remote_http', updated_at = now() - interval '61 seconds' WHERE id = $1`, c.ID)
	due := must(f.Syncer.ListDueConnections(t.Context()))
	require.Len(t, due, maxDueConnections)
	assert.Equal(t, c.ID, due[0].ConnectionID, "a connection without health_checked_at is first")
}
