package rest

import (
	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/execution/approval"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/apierror"
)

func listSecretRoutes(s *secrets.Service) []route.Route {
	const secret = "/api/secrets/{secretId}"
	return []route.Route{
		route.Get(companyPath+"/secrets", access.Member, "List secrets, without their values", s.List),
		route.Create(companyPath+"/secrets", access.MemberOrCaller, "Store a secret", s.Create),
		route.Post(secret+"/rotate", access.Member, "Rotate a secret's value", s.Rotate),
		route.Patch(secret, access.Member, "Rename or describe a secret", s.Update),
		route.Delete(secret, access.MemberOrCaller, "Erase a secret that is not in use", s.Delete),
	}
}

// listCatalogRoutes returns routes that mostly accept any member. The service then checks configure access to the object.
func listCatalogRoutes(s catalog.Services) []route.Route {
	const (
		application = "/api/tool-applications/{applicationId}"
		grant       = connectionPath + "/grants/{grantId}"
	)
	toolsAdmin := access.NewPermissionRule(access.ToolsAdmin)
	return []route.Route{
		route.Get(toolsPath+"/applications", access.Member, "List applications", s.Applications.List),
		route.Create(toolsPath+"/applications", access.Member, "Create an application", s.Applications.Create),
		route.Patch(application, access.Member, "Change an application", s.Applications.Update),
		route.Delete(application, access.Member, "Delete an application that has no connections", s.Applications.Delete),

		route.Get(toolsPath+"/connections", access.Member, "List connections", s.Connections.List),
		route.Create(toolsPath+"/connections", access.Member, "Create a connection", s.Connections.Create),
		route.Get(connectionPath, access.Member, "Get a connection", s.Connections.Get),
		route.Patch(connectionPath, access.Member, "Change a connection", s.Connections.Update),
		route.Delete(connectionPath, access.Member, "Archive a connection", s.Connections.Archive),
		route.Get(connectionPath+"/dependents", access.Member, "List what archiving a connection affects", s.Connections.ListDependents),
		route.Get(connectionPath+"/installs", access.Member, "List who can see a connection", s.Connections.ListInstalls),
		route.Put(connectionPath+"/installs", access.NewPermissionRule(access.ManageConnections), "Replace who can see a connection", s.Connections.SetInstalls),

		route.Post(connectionPath+"/reconnect", access.Member, "Renew a connection's credential and refresh it", s.Syncer.Reconnect),
		route.Get(connectionPath+"/catalog", access.Member, "List a connection's tools", s.Entries.List),
		route.Post(connectionPath+"/catalog/refresh", access.Member, "Discover a connection's tools", s.Syncer.Refresh),
		route.Patch("/api/tool-catalog-entries/{catalogEntryId}", access.Admin, "Override a tool's risk, or accept a new or changed tool", s.Entries.Review),

		route.Get(connectionPath+"/grants", access.Member, "List a connection's identities", s.Grants.List),
		route.Create(connectionPath+"/grants/installations", access.MemberOrCaller, "Add a shared identity, or your own", s.Grants.Add),
		route.Delete(grant, access.MemberOrCaller, "Revoke an identity", s.Grants.Revoke),
		route.Put(grant+"/members", access.Member, "Replace a shared identity's audience", s.Grants.SetAudience),
		route.Create(grant+"/delegations", access.Member, "Delegate your identity to an agent", s.Grants.CreateDelegation),
		route.Delete(grant+"/delegations/{delegationId}", access.Member, "Revoke a delegation", s.Grants.DeleteDelegation),

		route.Get(toolsPath+"/stdio-templates", toolsAdmin, "List approved stdio commands", s.Templates.List),
		route.Create(toolsPath+"/stdio-templates", access.InstanceAdminInCompany, "Approve a stdio command", s.Templates.Create),
		route.Post(toolsPath+"/stdio-templates/preview", access.InstanceAdminInCompany, "Get the sandbox grants that a stdio command would get", s.Templates.Preview),
		route.Delete(toolsPath+"/stdio-templates/{templateId}", toolsAdmin, "Delete an unused stdio command", s.Templates.Delete),
		route.Post(toolsPath+"/stdio-templates/{templateId}/disable", toolsAdmin, "Withdraw a stdio command", s.Templates.Disable),
	}
}

func listPolicyRoutes(s *rules.Service, reports *reporting.Service, approvals *approval.Service) []route.Route {
	const policies = toolsPath + "/policies"
	return []route.Route{
		route.Get(policies, access.Member, "List policies, in the order of evaluation", s.ListPolicies),
		route.Create(policies, access.Admin, "Create a policy", s.CreatePolicy),
		route.Get(policies+"/warnings", access.Member, "List the warnings of all policies", s.ListWarnings),
		route.Get(policies+"/templates", access.Member, "List policy templates", s.ListTemplates),
		route.Post(policies+"/preview", access.Member, "Check an unsaved policy, and list the recent calls that it selects", reports.PreviewPolicy),
		route.Post(policies+"/reorder", access.Admin, "Reorder all policies", s.ReorderPolicies),
		route.Patch(policies+"/{policyId}", access.Admin, "Change a policy", s.UpdatePolicy),
		route.Delete(policies+"/{policyId}", access.Admin, "Delete a policy", s.DeletePolicy),
		route.Create(policies+"/{policyId}/duplicate", access.Admin, "Make a disabled copy of a policy", s.DuplicatePolicy),
		route.Get(toolsPath+"/budgets", access.Member, "List budgets, with the amounts used in their current windows", s.ListBudgetUsage),
		route.Get(policies+"/{policyId}/shadow", access.NewPermissionRule(access.ViewAudit), "Report what a policy in shadow mode would have done", reports.GetShadowReport),

		route.Get(toolsPath+"/trust-rules", access.Member, "List trust rules", s.ListTrustRules),
		route.Create(toolsPath+"/action-requests/{actionRequestId}/trust-rule", access.Admin, "Promote an approved call to a trust rule", approvals.Promote),
		route.Post(toolsPath+"/trust-rules/{policyId}/revoke", access.Member, "Revoke a trust rule; only an admin can revoke one that another user created", s.RevokeTrustRule),
	}
}

func listProfileRoutes(s *profiles.Service) []route.Route {
	const (
		all     = toolsPath + "/profiles"
		profile = "/api/tool-profiles/{profileId}"
		entry   = "/api/tool-profile-entries/{entryId}"
	)
	return []route.Route{
		route.Get(all, access.Member, "List profiles", s.ListProfiles),
		route.Create(all, access.Admin, "Create a profile", s.Create),
		route.Get(profile, access.Member, "Get a profile", s.GetProfile),
		route.Patch(profile, access.Admin, "Change a profile", s.Update),
		route.Delete(profile, access.Admin, "Delete a profile", s.Delete),
		route.Create(profile+"/duplicate", access.Admin, "Copy a profile", s.Duplicate),

		route.Create(profile+"/entries", access.Admin, "Add an entry to a profile", s.AddEntry),
		route.Patch(entry, access.Admin, "Change a profile's entry", s.UpdateEntry),
		route.Delete(entry, access.Admin, "Delete a profile's entry", s.DeleteEntry),

		route.Create(all+"/{profileId}/bind", access.Admin, "Bind a profile to a target", s.Bind),
		route.Post(all+"/{profileId}/unbind", access.Admin, "Unbind a profile from a target", s.Unbind),
		route.Get(all+"/effective/agents/{agentId}", access.Member, "Show what an agent's profiles permit", s.GetEffectiveAccess),

		route.Get(profile+"/new-tools", access.Member, "List a profile's new tools that are pending review", s.ListNewTools),
		route.Post(profile+"/new-tools/review", access.Admin, "Allow or block each new tool", s.ReviewNewTools),
	}
}

func listGatewayRoutes(s *gateway.Service) []route.Route {
	const gatewayPath = toolGatewayPath + "/gateways/{gatewayId}"
	invalidGateway, invalidToken := newPayloadErrorWriter("Invalid gateway payload"), newPayloadErrorWriter("Invalid gateway token payload")
	admin := access.NewPermissionRule(access.ToolsAdmin)
	return []route.Route{
		route.Get(toolsPath+"/gateways", admin, "List gateways", s.List),
		route.Create(toolsPath+"/gateways", admin, "Create a gateway", s.Create).WithErrorWriter(invalidGateway),
		route.Get(gatewayPath, admin, "Get a gateway", s.Get),
		route.Patch(gatewayPath, admin, "Change a gateway", s.Update).WithCompanyInRequest().WithErrorWriter(invalidGateway),
		route.Create(gatewayPath+"/tokens", admin, "Mint a gateway token", s.CreateToken).WithCompanyInRequest().WithErrorWriter(invalidToken),
		route.Post(toolGatewayPath+"/gateway-tokens/{tokenId}/revoke", admin, "Revoke a gateway token", s.RevokeToken).WithCompanyInRequest(),

		route.Get(toolsPath+"/my-gateways", access.MemberOrCaller, "List the gateways that accept your personal tokens, with those tokens", s.ListMemberGateways),
		route.Create(gatewayPath+"/my-tokens", access.MemberOrCaller, "Mint a personal gateway token", s.CreatePersonalToken).WithErrorWriter(invalidToken),
		route.Post(toolsPath+"/my-gateway-tokens/{tokenId}/revoke", access.MemberOrCaller, "Revoke a personal gateway token or sign-in of your own", s.RevokePersonalToken),
	}
}

type invalidPayload struct {
	route.ErrorBody
	Issues []apierror.Issue `json:"issues"`
}

// newPayloadErrorWriter returns an error writer that reports validation errors as 422, with message and a top-level "issues" field.
func newPayloadErrorWriter(message string) func(*gin.Context, *apierror.Error) {
	return func(c *gin.Context, apiErr *apierror.Error) {
		if apiErr.Issues == nil {
			route.WriteRESTError(c, apiErr)
			return
		}
		body := route.NewErrorBody(apiErr)
		body.Details = apiErr.Issues
		if apiErr.Kind == apierror.KindInvalid {
			body.Error = message
		}
		route.WriteError(c, &apierror.Error{Kind: apierror.KindUnprocessable}, invalidPayload{body, apiErr.Issues})
	}
}
