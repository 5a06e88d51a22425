package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMetricsReportUncommittedResultsAndPermanentErrors(t *testing.T) {
	t.Parallel()
	s := startServer(t, "--metrics-listen", "127.0.0.1:0")
	agent, wiki := s.createCompany(t).setUpWiki(nil)
	ledger := s.openLedger(t)
	rejectResults := func(sqlState string) {
		_, err := ledger.Exec(t.Context(), `
			CREATE OR REPLACE FUNCTION reject_result() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'injected' USING ERRCODE = '`+sqlState+`'; END $$;
			CREATE OR REPLACE TRIGGER reject_result BEFORE UPDATE ON invocations FOR EACH ROW WHEN (NEW.status = 'succeeded') EXECUTE FUNCTION reject_result()`)
		require.NoError(t, err)
	}
	waitForMetric := func(line string) {
		waitUntil(t, "the metrics contained "+line, func() bool { return strings.Contains(s.getMetrics(t), line+"\n") })
	}

	rejectResults("58030") // io_error, which is transient
	id := agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	waitForMetric("toolgate_results_uncommitted 1")
	assert.Contains(t, s.getMetrics(t), `toolgate_permanent_errors_total{operation="result"} 0`)

	rejectResults("22000") // data_exception, which is permanent
	agent.waitForSingleResult(id).requireField("error.code", "outcome_unknown")
	waitForMetric("toolgate_results_uncommitted 0")
	waitForMetric(`toolgate_permanent_errors_total{operation="result"} 1`)
}
