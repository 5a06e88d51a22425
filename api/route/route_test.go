package route_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestRequestBindingAndValidationErrors(t *testing.T) {
	pool := testdb.NewPool(t)
	companies := &identity.Companies{Pool: pool, SeedCompany: func(context.Context, pgx.Tx, ids.UUID) error { return nil }}
	authenticator, members, agents := &identity.Authenticator{Pool: pool}, &identity.Members{Pool: pool}, &identity.Agents{Pool: pool}
	var key string
	_, err := companies.Bootstrap(t.Context(), func(k string) error { key = k; return nil })
	require.NoError(t, err)
	owner := testdb.CreateCompany(t, pool)
	agent := testdb.CreateAgent(t, pool, owner.CompanyID)

	gin.SetMode(gin.ReleaseMode)
	engine := gin.New()
	testLimits := limits.NewDefault()
	testLimits.RequestBytes, testLimits.JSONDepth, testLimits.AuthFailures = 1000, 5, 3
	database := limits.NewCircuitBreaker("PostgreSQL", pool.Ping, slog.Default())
	(&route.Guard{Authenticator: authenticator, Database: database, Limits: testLimits, Log: slog.Default()}).Mount(engine, []route.Route{
		route.Create("/companies/{companyId}/agents", access.Admin, "", agents.CreateAgent),
		route.Get("/companies/{companyId}/members", access.Member, "", members.ListMembers),
		route.Patch("/companies/{companyId}/members/{memberId}/permissions", access.Admin, "", members.SetPermissions),
		route.Patch("/agents/{agentId}", access.Admin, "", agents.UpdateAgent),
		route.Post("/named", access.Member, "", companies.GetCompany).WithCompanyInRequest(),
		route.Get("/no-rule/{companyId}", access.Rule{}, "", companies.GetCompany),
	})
	company, agentPath := "/companies/"+string(owner.CompanyID), "/agents/"+string(agent.AgentID)

	for _, c := range []struct {
		method, path, body string
		status             int
		expected           string
	}{
		{"POST", company + "/agents", `{"name":"Writer"}`, 201, `"role":"general"`},
		{"POST", company + "/agents", "\ufeff{\r\n\"name\":\"Saved on Windows\"}\r\n", 201, `"Saved on Windows"`},
		{"POST", company + "/agents", `{"name":"W","companyId":"` + string(owner.CompanyID) + `"}`, 201, `"name":"W"`},
		{"POST", company + "/agents", `{"name":"W","companyId":"` + string(ids.New()) + `"}`, 400, "companyId is not the company"},
		{"POST", company + "/agents", ``, 400, `"path":["name"],"message":"name is required"`},
		{"POST", company + "/agents", `{"name":7}`, 400, "name must be a string"},
		{"POST", company + "/agents", `{"name":"W","Name":"X"}`, 400, "Name is not a known field"},
		{"POST", company + "/agents", `{"name":"W","name":"X"}`, 400, "duplicate"},
		{"POST", company + "/agents", `{"name":"a\u0000b"}`, 400, "NUL"},
		{"POST", company + "/agents", `[]`, 400, "the body must be an object"},
		{"POST", company + "/agents", `{"name":` + strings.Repeat("[", 9), 400, "--max-json-depth"},
		{"POST", company + "/agents", strings.Repeat(" ", 1001), 413, "--max-request-bytes"},
		{"PATCH", company + "/members/" + string(ids.New()) + "/permissions", `{"grants":[{"permissionKey":"x"}]}`, 400, `"path":["grants","0","permissionKey"]`},
		{"GET", company + "/members?limit=1", ``, 200, `"nextCursor":"`},
		{"GET", company + "/members?limit=many", ``, 400, "limit must be a whole number"},
		{"GET", company + "/members?limit=1001", ``, 400, "limit must be at most 1000"},
		{"PATCH", agentPath, `{"status":"paused"}`, 200, `"name":"Test agent","role":"general","adapterType":null,"status":"paused"`},
		{"PATCH", agentPath, `{}`, 400, "At least one field"},
		{"PATCH", agentPath, `{"status":"asleep"}`, 400, "status must be one of active, idle"},
		{"PATCH", agentPath, `{"id":"x"}`, 400, "id is not a known field"},
		{"PATCH", "/agents/nonsense", `{"name":"W"}`, 404, "Agent not found"},
		{"POST", "/named", `{}`, 400, `"error":"companyId is required"`},
		{"POST", "/named?companyId=" + string(owner.CompanyID), ``, 200, "Test company"},
		{"GET", "/no-rule/" + string(owner.CompanyID), ``, 403, "declares no access rule"},
	} {
		request := httptest.NewRequest(c.method, c.path, io.NopCloser(strings.NewReader(c.body)))
		request.Header.Set("Authorization", "Bearer "+key)
		recorder := httptest.NewRecorder()
		engine.ServeHTTP(recorder, request)
		assert.Equal(t, c.status, recorder.Code, "%s %s %s", c.method, c.path, c.body)
		assert.Contains(t, recorder.Body.String(), c.expected)
	}

	t.Run("failed attempts are throttled, and a valid key still works", func(t *testing.T) {
		getStatus := func(token string) int {
			request := httptest.NewRequest(http.MethodGet, company+"/members", nil)
			request.Header.Set("Authorization", "Bearer "+token)
			recorder := httptest.NewRecorder()
			engine.ServeHTTP(recorder, request)
			return recorder.Code
		}
		for range testLimits.AuthFailures {
			require.Equal(t, http.StatusUnauthorized, getStatus("wrong"))
		}
		assert.Equal(t, http.StatusTooManyRequests, getStatus("wrong"))
		assert.Equal(t, http.StatusOK, getStatus(key))
	})
}
