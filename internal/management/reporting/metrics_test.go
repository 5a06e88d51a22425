package reporting_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/telemetry"
	"toolgate/internal/testdb"
)

func TestSealAgeOfUnsealedChainCountsFromCompanyCreation(t *testing.T) {
	pool := testdb.NewPool(t)
	testdb.CreateCompany(t, pool)
	_, err := pool.Exec(t.Context(), `UPDATE companies SET created_at = now() - interval '1000 seconds'`)
	require.NoError(t, err)
	scrape := httptest.NewRecorder()
	telemetry.EnableMetrics(reporting.LedgerCollector{Pool: pool}).ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	assert.Regexp(t, `toolgate_audit_seal_age_seconds 1\d{3}`, scrape.Body.String())
}
