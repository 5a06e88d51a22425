package console

import (
	"slices"
	"strings"

	"toolgate/internal/execution/dataflow"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

type dataFlowHandler struct {
	labels  *dataflow.Service
	reports *reporting.Service
}

func (h dataFlowHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/data-flow", h.showDataFlow),
		newAction("/data-flow/holders/{id}/clear", h.labels.ClearLabels, "Labels cleared"),
	}
}

type dataFlowPage struct {
	dataflow.HolderList
	ShadowReport reporting.DataFlowShadowReport
}

func (h dataFlowHandler) showDataFlow(rc *requestContext) (err error) {
	var page dataFlowPage
	if page.HolderList, err = callService(rc, h.labels.ListHolders, rc.getPaging()); err != nil {
		return err
	}
	if page.ShadowReport, err = callService(rc, h.reports.GetDataFlowShadowReport, jsonapi.Paging{}); err != nil {
		return err
	}
	return rc.renderPage("data-flow", "Data flow", page)
}

// labelOption is one value of the control that overrides a tool's labels.
type labelOption struct {
	JSON, Text string
	IsSelected bool
}

// ListLabelOptions returns an option for each set of labels. override is a catalog.Entry's LabelsOverride.
func (*requestContext) ListLabelOptions(override []string) (options []labelOption) {
	for labels := range (policy.ResultLabels | policy.SendsOut) + 1 {
		names := labels.ListNames()
		if labels == 0 {
			names = []string{"none"}
		}
		text := humanizeIdentifier(strings.Join(names, ", "))
		options = append(options, labelOption{JSON: string(jsonapi.MustMarshal(names)), Text: text, IsSelected: slices.Equal(names, override)})
	}
	return options
}
