package rest

import (
	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/management/sandboxedrun"
)

func listSandboxedRunRoutes(s *sandboxedrun.Service) []route.Route {
	const runs = toolsPath + "/sandboxed-runs"
	rule := access.NewPermissionRule(access.RunAgents, access.ToolsAdmin)
	return []route.Route{
		route.Create(runs, rule, "Start a run for `toolgate run`, with short-lived tokens", s.Start),
		route.Post(runs+"/{runId}/renew", rule, "Extend the tokens of a run that you started", s.Renew),
		route.Post(runs+"/{runId}/finish", rule, "Finish a run that you started, and revoke its tokens", s.Finish),
	}
}
