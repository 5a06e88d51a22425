package reporting_test

import (
	"encoding/json/v2"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"toolgate/api/rest"
	"toolgate/api/route"
	"toolgate/bench/fill"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/limits"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// The subtests share one ledger, because populating it takes longer than any of them.
func TestPopulatedLedger(t *testing.T) {
	f := newPopulatedFixture(t, 8000)
	t.Run("ListEventsMatchesReferenceQuery", f.testListEventsMatchesReferenceQuery)
	t.Run("ListCallsMatchesInvocations", f.testListCallsMatchesInvocations)
	t.Run("CallScanResumesAfterDeadline", f.testCallScanResumesAfterDeadline)
	t.Run("UsageCountsCallsPerDay", f.testUsageCountsCallsPerDay)
	t.Run("CallStatsCountEachCallOnce", f.testCallStatsCountEachCallOnce)
}

// fixture is a company with the real REST routes. auditor is an operator with tools:view_audit.
type fixture struct {
	pool                 *pgxpool.Pool
	engine               *gin.Engine
	admin, auditor       access.Actor
	adminKey, auditorKey string
	placeholders         *strings.Replacer // replaces names such as frequentAgent with IDs
}

func newFixture(t testing.TB) *fixture {
	gin.SetMode(gin.ReleaseMode)
	f := &fixture{pool: testdb.NewPool(t), engine: gin.New()}
	f.admin = testdb.CreateCompany(t, f.pool)
	f.auditor = testdb.CreateMember(t, f.pool, f.admin.CompanyID, access.Operator)
	f.execSQL(t, `UPDATE memberships SET grants = '[{"permissionKey":"tools:view_audit"}]' WHERE principal_id = $1`, f.auditor.UserID)
	f.adminKey, f.auditorKey = f.createAPIKey(t, f.admin), f.createAPIKey(t, f.auditor)
	guard := &route.Guard{Authenticator: &identity.Authenticator{Pool: f.pool}, Database: limits.NewCircuitBreaker("PostgreSQL", f.pool.Ping, slog.Default()), Limits: limits.NewDefault(), Log: slog.Default()}
	guard.Mount(f.engine, rest.ListRoutes(rest.Services{Catalog: catalog.New(catalog.Config{}), Audit: &reporting.Service{Pool: f.pool, Keys: testdb.OpenKeys(t, f.pool)}}))
	return f
}

func newPopulatedFixture(t testing.TB, eventCount int) *fixture {
	f := newFixture(t)
	require.NoError(t, fill.InsertAuditEvents(t.Context(), f.pool, f.admin.CompanyID, eventCount))
	var pairs []string
	for name, sql := range map[string]string{
		"frequentAgent":      `id FROM agents WHERE name = 'Agent 000'`,
		"rareAgent":          `id FROM agents WHERE name = 'Agent 099'`,
		"frequentApp":        `application_id FROM connections WHERE key = 'service-00'`,
		"rareApp":            `application_id FROM connections WHERE key = 'service-49'`,
		"personalApp":        `application_id FROM connections WHERE key = 'service-02'`,
		"frequentConnection": `id FROM connections WHERE key = 'service-00'`,
		"personalConnection": `id FROM connections WHERE key = 'service-02'`,
		"frequentUser":       `id FROM users WHERE name = 'Member 00'`,
		"frequentToken":      `token_id FROM invocations WHERE agent_id = (SELECT id FROM agents WHERE name = 'Agent 000') LIMIT 1`,
		"oldCall":            `min(id) FROM invocations`,
	} {
		id, err := db.QueryValue[string](t.Context(), f.pool, `SELECT (SELECT `+sql+`)::text`)
		require.NoError(t, err)
		pairs = append(pairs, name, id)
	}
	f.placeholders = strings.NewReplacer(pairs...)
	return f
}

func (f *fixture) createAPIKey(t testing.TB, user access.Actor) string {
	minted, err := identity.MintToken(t.Context(), f.pool, access.Actor{Kind: access.BoardKey, UserID: user.UserID}, "test", nil)
	require.NoError(t, err)
	return minted.Token
}

func (f *fixture) execSQL(t testing.TB, sql string, args ...any) {
	t.Helper()
	_, err := f.pool.Exec(t.Context(), sql, args...)
	require.NoError(t, err)
}

func (f *fixture) buildFeedPath(query string) string {
	return "/api/tool-gateway/audit?companyId=" + string(f.admin.CompanyID) + "&" + query
}

func (f *fixture) sendGet(key, path string) *httptest.ResponseRecorder {
	request := httptest.NewRequest(http.MethodGet, path, nil)
	request.Header.Set("Authorization", "Bearer "+key)
	response := httptest.NewRecorder()
	f.engine.ServeHTTP(response, request)
	return response
}

// getJSON requires status 200, and decodes the body into out unless it is nil.
func (f *fixture) getJSON(t testing.TB, key, path string, out any) {
	t.Helper()
	response := f.sendGet(key, path)
	require.Equal(t, http.StatusOK, response.Code, "%s: %s", path, response.Body)
	if out != nil {
		require.NoError(t, json.Unmarshal(response.Body.Bytes(), out))
	}
}
