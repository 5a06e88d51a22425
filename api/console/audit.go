package console

import (
	"io"
	"strings"

	"toolgate/internal/management/reporting"
)

const eventsPerPage = 50

type auditHandler struct{ reporting *reporting.Service }

func (h auditHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/audit", h.showAudit), newPage("/audit.csv", h.exportAudit),
		newPage("/audit/calls", h.showCalls), newPage("/audit/calls.csv", h.exportCalls),
	}
}

type auditPage struct {
	reporting.Page
	Filter    reporting.Query
	ExportURL string
}

func (h auditHandler) showAudit(rc *requestContext) error {
	query, err := bindRequest[reporting.Query](rc)
	if err != nil {
		return err
	}
	query.Limit = eventsPerPage
	page, err := callService(rc, h.reporting.ListEvents, query)
	if err != nil {
		return err
	}
	return rc.renderPage("audit", "Audit", auditPage{page, query, rc.buildExportURL()})
}

// buildExportURL returns the URL of the current page's CSV export, with the same filters.
func (rc *requestContext) buildExportURL() string {
	return strings.Replace(rc.BuildURL("company", rc.Company.ID), "?", ".csv?", 1)
}

func (h auditHandler) exportAudit(rc *requestContext) error {
	query, err := bindRequest[reporting.Query](rc)
	if err != nil {
		return err
	}
	return rc.StreamCSV("toolgate-audit", func(w io.Writer) error {
		return reporting.WriteEventsCSV(w, query, func(query reporting.Query) (reporting.Page, error) {
			return callService(rc, h.reporting.ListEvents, query)
		})
	})
}
