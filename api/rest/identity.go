package rest

import (
	"toolgate/api/route"
	"toolgate/internal/access"
)

func listIdentityRoutes(s Services) []route.Route {
	const agent, group = "/api/agents/{agentId}", companyPath + "/groups/{groupId}"
	return []route.Route{
		route.Get("/api/me", access.User, "Get the authenticated user", s.Authenticator.GetCurrentUser),
		route.Create("/api/sign-in-links", access.User, "Create a one-time sign-in link for yourself", s.Authenticator.CreateSignInLink),
		route.Get("/api/board-api-keys", access.User, "List your API keys", s.Authenticator.ListBoardKeys),
		route.Create("/api/board-api-keys", access.User, "Mint a user's API key", s.Authenticator.CreateBoardKey),
		route.Delete("/api/board-api-keys/{keyId}", access.User, "Revoke a user's API key", s.Authenticator.RevokeBoardKey),
		route.Get("/api/instance/settings/experimental", access.User, "Get the feature flags", s.Companies.GetSettings),
		route.Patch("/api/instance/settings/experimental", access.InstanceAdmin, "Change the feature flags", s.Companies.UpdateSettings),

		route.Get("/api/companies", access.User, "List your companies", s.Companies.ListCompanies),
		route.Create("/api/companies", access.InstanceAdmin, "Create a company", s.Companies.CreateCompany),
		route.Get(companyPath, access.MemberOrCaller, "Get a company", s.Companies.GetCompany),
		route.Patch(companyPath, access.Admin, "Change a company", s.Companies.UpdateCompany),

		route.Get(companyPath+"/members", access.Member, "List members", s.Members.ListMembers),
		route.Create(companyPath+"/members", access.Admin, "Invite a member", s.Members.AddMember),
		route.Create(companyPath+"/members/{memberId}/invitation", access.Admin, "Replace the invitation of a member who has never signed in", s.Members.ReinviteMember),
		route.Create(companyPath+"/members/{memberId}/sign-in-reset", access.Admin, "Reset a member's credentials and create a one-time sign-in link", s.Members.ResetSignIn),
		route.Patch(companyPath+"/members/{memberId}", access.Admin, "Change a member's name, email address, role or status", s.Members.UpdateMember),
		route.Patch(companyPath+"/members/{memberId}/permissions", access.Admin, "Replace a member's permission grants", s.Members.SetPermissions),
		route.Delete(companyPath+"/members/{memberId}", access.Admin, "Archive a member, and end their tokens, clients and waiting calls", s.Members.RemoveMember),

		route.Get(companyPath+"/groups", access.Member, "List groups", s.Groups.ListGroups),
		route.Create(companyPath+"/groups", access.Admin, "Create a group", s.Groups.CreateGroup),
		route.Get(group, access.Member, "Get a group, with the rules that use it", s.Groups.GetGroup),
		route.Patch(group, access.Admin, "Change a group", s.Groups.UpdateGroup),
		route.Delete(group, access.Admin, "Delete a group that nothing uses", s.Groups.DeleteGroup),
		route.Post(group+"/members", access.Admin, "Add members to a group", s.Groups.AddGroupMembers),
		route.Delete(group+"/members/{userId}", access.Admin, "Remove a manually added member from a group", s.Groups.RemoveGroupMember),

		route.Get(companyPath+"/agents", access.Member, "List agents", s.Agents.ListAgents),
		route.Create(companyPath+"/agents", access.Admin, "Create an agent", s.Agents.CreateAgent),
		route.Get("/api/agents/me", access.Agent, "Get the calling agent", s.Agents.GetCurrentAgent),
		route.Get(agent, access.Member, "Get an agent", s.Agents.GetAgent),
		route.Patch(agent, access.Admin, "Change an agent", s.Agents.UpdateAgent),
		route.Get(agent+"/keys", access.Admin, "List an agent's keys", s.Agents.ListAgentKeys),
		route.Create(agent+"/keys", access.Admin, "Mint an agent key", s.Agents.CreateAgentKey),
		route.Delete(agent+"/keys/{keyId}", access.Admin, "Revoke an agent key", s.Agents.RevokeAgentKey),

		route.Create(agent+"/runs", access.Admin.AllowAgents(), "Start a run", s.Agents.StartRun),
		route.Post("/api/runs/{runId}/finish", access.Admin.AllowAgents(), "Finish a run", s.Agents.FinishRun),
		route.Get(companyPath+"/heartbeat-runs", access.Member, "List runs", s.Agents.ListRuns),
		route.Get("/api/heartbeat-runs/{runId}", access.Member.AllowAgents(), "Get a run", s.Agents.GetRun),
		route.Post("/api/heartbeat-runs/{runId}/cancel", access.Admin.AllowAgents(), "Cancel a run", s.Agents.CancelRun),
	}
}
