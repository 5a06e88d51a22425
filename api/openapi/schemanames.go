package openapi

import (
	"cmp"
	"reflect"
)

// getSchemaName returns the component name for t: its entry in publishedSchemaNames, or else its package and type name.
func getSchemaName(t reflect.Type) string {
	goName := importPathPattern.ReplaceAllString(t.String(), "")
	return cmp.Or(publishedSchemaNames[goName], toPascalCase(goName))
}

// publishedSchemaNames maps each Go type that was renamed or moved after a release to the schema name that generated clients use.
var publishedSchemaNames = map[string]string{
	"alerts.Alert":                       "AppsConcern",
	"alerts.ConnectionAlerts":            "AppsAppAttention",
	"alerts.ExpiringToken":               "AppsExpiringToken",
	"alerts.InstanceAlert":               "AppsInstanceAlert",
	"alerts.PendingProfile":              "AppsPendingProfile",
	"alerts.Report":                      "AppsAttention",
	"alerts.Totals":                      "AppsTotals",
	"approval.RevealedArguments":         "ApprovalRevealed",
	"approval.TrustScope":                "RulesTrustScope",
	"apps.AuthMethod":                    "AppsMethod",
	"apps.ConnectResult":                 "AppsConnected",
	"apps.FinishResult":                  "AppsFinished",
	"apps.ImportPreview":                 "AppsImported",
	"apps.PendingAuthorization":          "AppsAuth",
	"apps.SmokeCheck":                    "AppsCheck",
	"apps.SmokeResult":                   "AppsSmoked",
	"catalog.GrantMember":                "CatalogPerson",
	"catalog.RefreshResult":              "CatalogRefreshed",
	"catalog.Template":                   "RuntimesTemplate",
	"catalog.TemplateList":               "RuntimesTemplateList",
	"catalog.TemplatePreview":            "RuntimesTemplatePreview",
	"catalog.TemplateTool":               "RuntimesTemplateTool",
	"chain.Violation":                    "ChainProblem",
	"delivery.AckResponse":               "DeliveryReceipt",
	"delivery.PostedMessage":             "DeliveryPosted",
	"delivery.RemovedWebhook":            "DeliveryRemoved",
	"dryrun.AuditEventAliases":           "DryrunRecorded",
	"dryrun.ToolRequest":                 "DryrunRequest",
	"gateway.MemberGateway":              "GatewayOffer",
	"gateway.MemberGatewayList":          "GatewayOffers",
	"invocation.EditRecord":              "InvocationCorrection",
	"invocation.ResolutionResponse":      "InvocationResolved",
	"notify.NotificationList":            "NotifyList",
	"notify.TestResult":                  "NotifyTrial",
	"oauthclient.AuthorizationLink":      "OauthInvitation",
	"oauthclient.CompletedAuthorization": "OauthCompleted",
	"oauthclient.Handoff":                "OauthHandoff",
	"oauthclient.MintedToken":            "OauthMinted",
	"oauthclient.StartedAuthorization":   "OauthStarted",
	"profiles.DeleteResult":              "ProfilesDeleted",
	"profiles.EffectiveAccess":           "ProfilesEffective",
	"profiles.ReviewDecision":            "ProfilesVerdict",
	"profiles.ReviewResult":              "ProfilesReviewed",
	"profiles.UnbindResult":              "ProfilesUnbound",
	"reporting.ActionRequest":            "FeedActionRequest",
	"reporting.Activity":                 "FeedActivity",
	"reporting.Bucket":                   "FeedBucket",
	"reporting.Connection":               "FeedConnection",
	"reporting.Decision":                 "FeedDecision",
	"reporting.Event":                    "FeedEvent",
	"reporting.Invocation":               "FeedInvocation",
	"reporting.Issue":                    "FeedIssue",
	"reporting.Page":                     "FeedPage",
	"reporting.RunDecisions":             "FeedRunDecisions",
	"reporting.ShadowExample":            "RulesShadowExample",
	"reporting.ShadowOutcome":            "RulesShadowOutcome",
	"reporting.ShadowReport":             "RulesShadowReport",
	"reporting.Usage":                    "FeedUsage",
	"runtimes.HealthCheckResult":         "RuntimesChecked",
	"smokelab.InstallResult":             "SmokelabInstalled",
	"smokelab.ResetResult":               "SmokelabReset",
	"smokelab.RunDetail":                 "SmokelabRecord",
	"smokelab.ServiceList":               "SmokelabStatuses",
	"smokelab.ServiceStatus":             "SmokelabStatus",
	"testcall.AccessResponse":            "TestcallAccess",
	"testcall.AccessSummary":             "TestcallSummary",
	"testcall.AgentList":                 "TestcallAgents",
}
