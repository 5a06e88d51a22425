package rest

import (
	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/management/reporting"
)

func listDataFlowRoutes(s *dataflow.Service, reports *reporting.Service) []route.Route {
	auditor := access.NewPermissionRule(access.ViewAudit)
	return []route.Route{
		route.Get(toolsPath+"/label-holders", auditor, "List the runs and tokens that hold data-flow labels", s.ListHolders),
		route.Post(toolsPath+"/label-holders/{id}/clear", access.Admin, "Clear the data-flow labels of a run or a token", s.ClearLabels),
		route.Get(toolsPath+"/data-flow/shadow", auditor, "Report the calls for which the data-flow rules of connections in shadow mode would have required approval", reports.GetDataFlowShadowReport),
	}
}
