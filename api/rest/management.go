package rest

import (
	"encoding/json/jsontext"
	"io"
	"net/http"
	"sync"

	"toolgate/api/openapi"
	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/audit/chain"
	"toolgate/internal/management/alerts"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/dryrun"
	"toolgate/internal/management/manifest"
	"toolgate/internal/management/reporting"
	"toolgate/internal/management/smokelab"
	"toolgate/internal/management/testcall"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

func listAppRoutes(s *apps.Service, alertService *alerts.Service) []route.Route {
	return []route.Route{
		route.Get(toolsPath+"/gallery", access.Member, "List the apps that can be connected", s.ListGallery),
		route.Get(toolsPath+"/apps/{galleryKey}/preflight", access.Member, "Get the requirements for connecting an app", s.GetPreflight),
		route.Create(toolsPath+"/apps/connect", access.Member, "Connect an app from the gallery, or by its URL", s.Connect),
		route.Post(toolsPath+"/apps/{connectionId}/finish", access.Admin, "Set who can use an app and which tools require approval", s.Finish),
		route.Post("/api/tool-catalog-entries/{catalogEntryId}/reject", access.Admin, "Reject a new or changed tool, which blocks it", s.RejectTool),
		route.Get(toolsPath+"/apps/attention", access.Member, "List the apps that have alerts", alertService.GetReport),
		route.Post(toolsPath+"/mcp/import-json", access.Member, "Preview an MCP config file as connections", s.ImportJSON),
		route.Post(toolsPath+"/coding-agent/enable", access.Admin, "Create the application for coding agents' own tools, and its default rules", s.EnableCodingAgent),

		route.Get(toolsPath+"/examples", access.Member, "List the examples", s.ListExamples),
		route.Create(toolsPath+"/examples/{exampleId}/install", access.Admin, "Install an example", s.InstallExample),
		route.Post(toolsPath+"/examples/{exampleId}/smoke", access.Admin, "Check an installed example with a real call", s.RunExampleSmokeTest),
	}
}

func listAuditRoutes(s *reporting.Service, chains *chain.Service) []route.Route {
	export := route.Custom[chain.ExportRequest, struct{}](http.MethodGet, companyPath+"/audit/export", access.Admin, "Export the next audit events as JSON Lines", http.StatusOK,
		func(r *route.Request, in chain.ExportRequest) error {
			lines, err := chains.Export(r.Context(), r.Actor, in)
			if err == nil {
				r.Gin.Data(http.StatusOK, "application/jsonl", lines)
			}
			return err
		})
	auditor := access.NewPermissionRule(access.ViewAudit)
	exportCalls := route.Custom[reporting.CallQuery, struct{}](http.MethodGet, companyPath+"/audit/calls.csv", auditor, "Export every matching call as CSV", http.StatusOK,
		func(r *route.Request, in reporting.CallQuery) error {
			listCalls := func(query reporting.CallQuery) (reporting.CallPage, error) {
				return s.ListCalls(r.Context(), r.Actor, query)
			}
			return r.StreamCSV("toolgate-calls", func(w io.Writer) error { return reporting.WriteCallsCSV(w, in, listCalls) })
		})
	export.Out, exportCalls.Out = nil, nil
	return []route.Route{
		route.Get(toolGatewayPath+"/audit", access.NewPermissionRule(access.ViewAudit), "Read the audit feed", s.ListEvents).WithCompanyInRequest(),
		route.Get(companyPath+"/audit/calls", auditor, "List calls with their approvers, one row for each", s.ListCalls),
		exportCalls,
		route.Get(toolsPath+"/my-calls", access.MemberOrCaller, "List the calls that were made for you", s.ListOwnCalls),
		route.Get(toolsPath+"/my-accounts", access.MemberOrCaller, "List the connections that can use your own account", s.ListOwnAccounts),
		route.Get(connectionPath+"/activity", access.Member, "Get a connection's recent calls and changes", s.GetActivity),
		route.Get(connectionPath+"/usage", access.Member, "Count a connection's calls by day", s.GetUsage),
		route.Get(toolsPath+"/runs/{runId}/decisions", access.Member, "List the policy decisions for a run's calls", s.ListRunDecisions),

		route.Get(companyPath+"/audit/head", access.NewPermissionRule(access.ViewAudit), "Get the audit chain's head, for external storage", chains.GetHead),
		route.Get(companyPath+"/audit/verify", access.NewPermissionRule(access.ViewAudit), "Check that no audit event was changed or removed", chains.Verify),
		export,
	}
}

func listManifestRoutes(s *manifest.Service) []route.Route {
	const configuration = toolsPath + "/configuration"
	schema := sync.OnceValue(func() jsontext.Value { return manifest.BuildSchema(openapi.BuildSchema) })
	return []route.Route{
		route.Get(configuration, access.Admin, "Export the configuration as YAML", s.Export),
		route.Post(configuration+"/plan", access.Admin, "Show what a configuration file would change, and run its tests", s.Plan),
		route.Post(configuration+"/apply", access.Admin, "Apply a configuration file atomically", s.Apply),
		route.Raw(http.MethodGet, manifest.SchemaPath, access.Public, "Describe the configuration file in JSON Schema", func(r *route.Request) error {
			return r.WriteJSON(http.StatusOK, schema())
		}),
	}
}

func listTestCallRoutes(s *testcall.Service, dryRuns *dryrun.Service) []route.Route {
	testerRule := access.NewPermissionRule(access.UseTools, access.ManageConnections)
	call := func(r *route.Request, in testcall.CallRequest) (err error) {
		if in.IdempotencyKey, err = r.GetIdempotencyKey(in.IdempotencyKey); err != nil {
			return err
		}
		outcome, callHandle, err := s.CallTool(r.Context(), r.Actor, in)
		if err != nil {
			return err
		}
		defer callHandle.Close()
		return r.WriteCallResult(callHandle, http.StatusOK, outcome)
	}
	poll := func(r *route.Request, in testcall.RequestRef) error {
		progress, callHandle, err := s.GetProgress(r.Context(), r.Actor, in)
		if err != nil {
			return err
		}
		defer callHandle.Close()
		if progress.ResolvedAt == nil || callHandle.UserID != r.Actor.UserID { // this response does not return the result to the user who made the call
			return r.WriteJSON(http.StatusOK, progress)
		}
		return r.WriteCallResult(callHandle, http.StatusOK, progress)
	}
	return []route.Route{
		route.Post(toolsPath+"/policy/test", access.Member, "Evaluate policy for a call without running it", dryRuns.Evaluate),
		route.Get(connectionPath+"/test-agents", testerRule, "List the agents that you can test as", s.ListAgents),
		route.Get(connectionPath+"/test-agents/{agentId}/access", testerRule, "Show what an agent can do with each of a connection's tools", s.GetAccess),
		route.Custom[testcall.CallRequest, testcall.Outcome](http.MethodPost, connectionPath+"/test-calls", testerRule, "Make a real tool call as an agent", http.StatusOK, call),
		route.Custom[testcall.RequestRef, testcall.Progress](http.MethodGet, connectionPath+"/test-calls/{actionRequestId}", testerRule,
			"Show a test call that required approval", http.StatusOK, poll),
	}
}

func listSmokeLabRoutes(s *smokelab.Service) []route.Route {
	const lab = companyPath + "/smoke-lab"
	memberOrAgent := access.Member.AllowAgents()
	newFixtureRoute := func(method, path, summary string) route.Route {
		return route.Raw(method, lab+path, access.NewSelfAuthenticatedRule("the lab's own"), summary, func(r *route.Request) error {
			companyID, err := ids.Parse(r.Gin.Param("companyId"))
			if err != nil {
				return apierror.NotFound("Company")
			}
			fixtures, err := s.GetFixtureHandler(companyID)
			if err == nil {
				fixtures.ServeHTTP(r.Gin.Writer, r.Gin.Request)
			}
			return err
		})
	}
	routes := []route.Route{
		route.Get(lab+"/services", memberOrAgent, "List the Smoke Lab's services", s.ListServices),
		route.Post(lab+"/services/start", access.Member, "Start the Smoke Lab's services", s.Start),
		route.Post(lab+"/services/stop", access.Member, "Stop the Smoke Lab's services", s.Stop),
		route.Create(lab+"/install-fixtures", access.Admin, "Install the Smoke Lab's fixture connections", s.Install),
		route.Post(lab+"/reset", access.Admin, "Reset the Smoke Lab", s.Reset),

		route.Get(lab+"/runs", memberOrAgent, "List smoke runs", s.ListRuns),
		route.Create(lab+"/runs", memberOrAgent, "Create a smoke run", s.StartRun),
		route.Get(lab+"/runs/{runId}", memberOrAgent, "Get a smoke run and its steps", s.GetRun),
		route.Patch(lab+"/runs/{runId}", memberOrAgent, "Update or finish a smoke run", s.UpdateRun),
		route.Create(lab+"/runs/{runId}/steps", memberOrAgent, "Add a step to a smoke run", s.AddStep),

		newFixtureRoute(http.MethodGet, "/oauth/authorize", "Show the lab's consent page"),
		newFixtureRoute(http.MethodPost, "/oauth/authorize", "Submit the lab's consent form"),
		newFixtureRoute(http.MethodPost, "/oauth/token", "Get tokens from the lab's provider"),
		newFixtureRoute(http.MethodGet, "/oauth/userinfo", "Get the user info for a lab token"),
		newFixtureRoute(http.MethodPost, "/oauth/revoke", "Revoke a lab token"),
		newFixtureRoute(http.MethodPost, "/oauth/register", "Register a client with the lab's provider"),
		newFixtureRoute(http.MethodGet, "/oauth/.well-known/openid-configuration", "Get the lab provider's OpenID configuration"),
		newFixtureRoute(http.MethodGet, "/oauth/resource", "Get the lab's protected resource metadata"),
		newFixtureRoute(http.MethodPost, "/mcp", "Send an MCP request to the lab's open server"),
		newFixtureRoute(http.MethodPost, "/protected/mcp", "Send an MCP request to the lab's OAuth-protected server"),
	}
	for i := range routes {
		routes[i] = routes[i].WithPrecondition(s.RequireAvailable)
	}
	return routes
}
