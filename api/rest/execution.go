package rest

import (
	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/delivery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/notify"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/execution/treasury"
)

func listApprovalRoutes(s *approval.Service, invocations *invocation.Store) []route.Route {
	const request = toolGatewayPath + "/action-requests/{id}"
	return []route.Route{
		route.Get(toolsPath+"/action-requests", access.MemberOrCaller, "List action requests", s.List),
		route.Get(toolsPath+"/action-requests/groups", access.MemberOrCaller, "Count the pending action requests by tool and caller", s.ListGroups),
		route.Post(toolsPath+"/action-requests/decisions", access.MemberOrCaller, "Approve or decline several calls, with a result for each", s.DecideMany),
		route.Get(request, access.MemberOrCaller, "Get an action request with its complete arguments", s.Get).WithCompanyInRequest(),
		route.Post(request+"/reveal", access.MemberOrCaller, "Get an action request's arguments unmasked", s.RevealArguments).WithCompanyInRequest(),
		route.Post(request+"/approve", access.MemberOrCaller, "Approve a call, optionally with edited arguments; it runs when its quorum is met", s.Approve).WithCompanyInRequest(),
		route.Post(request+"/decline", access.MemberOrCaller, "Decline a call", s.Decline).WithCompanyInRequest(),
		route.Post(toolGatewayPath+"/invocations/{invocationId}/resolve", access.Member, "Resolve a call whose outcome is unknown", invocations.ResolveOutcome),
	}
}

func listDeliveryRoutes(s *delivery.Service) []route.Route {
	return []route.Route{
		route.Create(companyPath+"/conversations", access.Member, "Open a conversation with an agent", s.CreateConversation),
		route.Create("/api/conversations/{conversationId}/messages", access.Member, "Post a message to a conversation's agent", s.PostMessage),
		route.Put("/api/agents/{agentId}/webhook", access.Admin, "Set an agent's webhook", s.SetWebhook),
		route.Delete("/api/agents/{agentId}/webhook", access.Admin, "Remove an agent's webhook", s.RemoveWebhook),
	}
}

func listTreasuryRoutes(s *treasury.Service) []route.Route {
	return []route.Route{
		route.Create(companyPath+"/treasury/credits", access.Admin, "Credit coins to a wallet", s.Credit),
		route.Get(companyPath+"/treasury/wallets", access.Member.AllowAgents(), "List wallets", s.ListWallets),
	}
}

func listRuntimeRoutes(s *runtimes.Service) []route.Route {
	const (
		stop    = "Stop a slot's process"
		restart = "Restart a slot's process"
	)
	manager := access.NewPermissionRule(access.ManageRuntime)
	return []route.Route{
		route.Get(toolsPath+"/runtime-health", manager, "Get a health summary of the company's stdio runtimes", s.GetHealth),
		route.Get(toolsPath+"/runtime-slots", manager, "List runtime slots", s.GetSlotList),
		route.Post(toolsPath+"/runtime-slots/{id}/stop", manager, stop, s.StopSlot),
		route.Post(toolsPath+"/runtime-slots/{id}/restart", manager, restart, s.RestartSlot),

		route.Get(toolGatewayPath+"/runtime-slots", manager, "List runtime slots, as a bare array", s.ListSlots).WithCompanyInRequest(),
		route.Post(toolGatewayPath+"/runtime-slots/{slotId}/stop", manager, stop, s.StopSlot),
		route.Post(toolGatewayPath+"/runtime-slots/{slotId}/restart", manager, restart, s.RestartSlot),

		route.Post(connectionPath+"/health-check", access.Member, "Run a health check on a connection's upstream", s.CheckHealth),
	}
}

func listNotificationRoutes(s *notify.Service) []route.Route {
	const channels, channel = companyPath + "/notification-channels", "/api/notification-channels/{channelId}"
	return []route.Route{
		route.Get(channels, access.Admin, "List notification channels, with their failures", s.ListChannels),
		route.Create(channels, access.Admin, "Add a webhook or Slack channel", s.CreateChannel),
		route.Patch(channel, access.Admin, "Change a channel", s.UpdateChannel),
		route.Delete(channel, access.Admin, "Remove a channel", s.DeleteChannel),
		route.Get(channel+"/notifications", access.Admin, "List a channel's notifications, newest first", s.ListNotifications),
		route.Post(channel+"/test", access.Admin, "Send a test message to a channel and return the result", s.TestChannel),
		route.Post(channel+"/rotate-secret", access.Admin, "Replace a webhook channel's signing secret", s.RotateSecret),
		route.Post(channel+"/retry", access.Admin, "Send a channel's failed and waiting notifications now", s.RetryChannel),
		route.Post(channel+"/dismiss", access.Admin, "Dismiss a channel's failed notifications", s.DismissFailures),
	}
}
