package console

import (
	"toolgate/api/route"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/notify"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/execution/treasury"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/dryrun"
	"toolgate/internal/management/manifest"
	"toolgate/internal/management/reporting"
)

// operationsByPermissionKey maps each key that templates pass to HasPermission to the service method whose route defines the permission.
var operationsByPermissionKey = map[string]string{
	"ApproveRequest":       route.GetOperationName((*approval.Service).Approve),
	"ConnectApp":           route.GetOperationName((*apps.Service).Connect),
	"EnableCodingAgent":    route.GetOperationName((*apps.Service).EnableCodingAgent),
	"SaveAppAccess":        route.GetOperationName((*apps.Service).Finish),
	"CreateConnection":     route.GetOperationName((*catalog.Connections).Create),
	"DelegateGrant":        route.GetOperationName((*catalog.Grants).CreateDelegation),
	"ReviewTool":           route.GetOperationName((*catalog.Entries).Review),
	"ClearLabels":          route.GetOperationName((*dataflow.Service).ClearLabels),
	"ListLabelHolders":     route.GetOperationName((*dataflow.Service).ListHolders),
	"DryRun":               route.GetOperationName((*dryrun.Service).Evaluate),
	"ListAuditEvents":      route.GetOperationName((*reporting.Service).ListEvents),
	"CreateGateway":        route.GetOperationName((*gateway.Service).Create),
	"GetGateway":           route.GetOperationName((*gateway.Service).Get),
	"ListGateways":         route.GetOperationName((*gateway.Service).List),
	"CreatePersonalToken":  route.GetOperationName((*gateway.Service).CreatePersonalToken),
	"UpdateGateway":        route.GetOperationName((*gateway.Service).Update),
	"ListAgentKeys":        route.GetOperationName((*identity.Agents).ListAgentKeys),
	"CreateAgent":          route.GetOperationName((*identity.Agents).CreateAgent),
	"CreateAgentKey":       route.GetOperationName((*identity.Agents).CreateAgentKey),
	"CreateCompany":        route.GetOperationName((*identity.Companies).CreateCompany),
	"UpdateAgent":          route.GetOperationName((*identity.Agents).UpdateAgent),
	"UpdateCompany":        route.GetOperationName((*identity.Companies).UpdateCompany),
	"UpdateGroup":          route.GetOperationName((*identity.Groups).UpdateGroup),
	"UpdateMember":         route.GetOperationName((*identity.Members).UpdateMember),
	"ResolveInvocation":    route.GetOperationName((*invocation.Store).ResolveOutcome),
	"ExportConfiguration":  route.GetOperationName((*manifest.Service).Export),
	"ListChannels":         route.GetOperationName((*notify.Service).ListChannels),
	"CreateProfile":        route.GetOperationName((*profiles.Service).Create),
	"UpdateProfile":        route.GetOperationName((*profiles.Service).Update),
	"ReorderPolicies":      route.GetOperationName((*rules.Service).ReorderPolicies),
	"RevokeTrustRule":      route.GetOperationName((*rules.Service).RevokeTrustRule),
	"UpdatePolicy":         route.GetOperationName((*rules.Service).UpdatePolicy),
	"CreateTemplate":       route.GetOperationName((*catalog.Templates).Create),
	"DisableTemplate":      route.GetOperationName((*catalog.Templates).Disable),
	"ListSlots":            route.GetOperationName((*runtimes.Service).ListSlots),
	"RevokeSignedInClient": route.GetOperationName((*authserver.Service).RevokeSignedInClient),
	"StopSlot":             route.GetOperationName((*runtimes.Service).StopSlot),
	"ListTemplates":        route.GetOperationName((*catalog.Templates).List),
	"CreateSecret":         route.GetOperationName((*secrets.Service).Create),
	"CreditWallet":         route.GetOperationName((*treasury.Service).Credit),
}
