package console

import (
	"io"

	"toolgate/internal/management/reporting"
)

type callsPage struct {
	reporting.CallPage
	Filter    reporting.CallQuery
	ExportURL string
}

// ListClientNames returns the clients on this page, as suggestions for the filter.
func (p callsPage) ListClientNames() []string {
	return listDistinctNames(p.Calls, func(c reporting.Call) string { return c.Client.Name })
}

func (h auditHandler) showCalls(rc *requestContext) error {
	query, err := bindRequest[reporting.CallQuery](rc)
	if err != nil {
		return err
	}
	query.Limit = rowsPerPage
	page, err := callService(rc, h.reporting.ListCalls, query)
	if err != nil {
		return err
	}
	return rc.renderPage("audit-calls", "Audit", callsPage{page, query, rc.buildExportURL()})
}

func (h auditHandler) exportCalls(rc *requestContext) error {
	query, err := bindRequest[reporting.CallQuery](rc)
	if err != nil {
		return err
	}
	return rc.StreamCSV("toolgate-calls", func(w io.Writer) error {
		return reporting.WriteCallsCSV(w, query, func(query reporting.CallQuery) (reporting.CallPage, error) {
			return callService(rc, h.reporting.ListCalls, query)
		})
	})
}
