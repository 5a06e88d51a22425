// Package rest defines the management API: a table of routes, each with its access rule and service method.
package rest

import (
	"slices"

	"toolgate/api/route"
	"toolgate/internal/audit/chain"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/execution/delivery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/notify"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/execution/treasury"
	"toolgate/internal/management/alerts"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/dryrun"
	"toolgate/internal/management/manifest"
	"toolgate/internal/management/reporting"
	"toolgate/internal/management/sandboxedrun"
	"toolgate/internal/management/smokelab"
	"toolgate/internal/management/testcall"
)

// The prefixes that most paths share.
const (
	companyPath     = "/api/companies/{companyId}"
	connectionPath  = "/api/tool-connections/{connectionId}"
	toolsPath       = companyPath + "/tools"
	toolGatewayPath = "/api/tool-gateway"
)

// Services holds the services that the routes call.
type Services struct {
	Authenticator *identity.Authenticator
	Companies     *identity.Companies
	Members       *identity.Members
	Groups        *identity.Groups
	Agents        *identity.Agents
	SandboxedRuns *sandboxedrun.Service
	Secrets       *secrets.Service
	Catalog       catalog.Services
	Apps          *apps.Service
	Alerts        *alerts.Service
	Runtimes      *runtimes.Service
	OAuth         *oauthclient.Service
	SmokeLab      *smokelab.Service
	Audit         *reporting.Service
	Chain         *chain.Service
	Rules         *rules.Service
	Profiles      *profiles.Service
	Gateways      *gateway.Service
	AuthServer    *authserver.Service
	Manifest      *manifest.Service
	DryRun        *dryrun.Service
	TestCalls     *testcall.Service
	Invocations   invocation.Components
	Approvals     *approval.Service
	DataFlow      *dataflow.Service
	Deliveries    *delivery.Service
	Notifier      *notify.Service
	Treasury      *treasury.Service
}

// ListRoutes returns all routes of the management API.
func ListRoutes(s Services) []route.Route {
	return slices.Concat(
		listIdentityRoutes(s),
		listSandboxedRunRoutes(s.SandboxedRuns),
		listSecretRoutes(s.Secrets),
		listCatalogRoutes(s.Catalog),
		listAppRoutes(s.Apps, s.Alerts),
		listRuntimeRoutes(s.Runtimes),
		listOAuthRoutes(s.OAuth),
		listSmokeLabRoutes(s.SmokeLab),
		listAuditRoutes(s.Audit, s.Chain),
		listPolicyRoutes(s.Rules, s.Audit, s.Approvals),
		listProfileRoutes(s.Profiles),
		listGatewayRoutes(s.Gateways),
		listSignedInClientRoutes(s.AuthServer),
		listManifestRoutes(s.Manifest),
		listTestCallRoutes(s.TestCalls, s.DryRun),
		listApprovalRoutes(s.Approvals, s.Invocations.Store),
		listDataFlowRoutes(s.DataFlow, s.Audit),
		listDeliveryRoutes(s.Deliveries),
		listNotificationRoutes(s.Notifier),
		listTreasuryRoutes(s.Treasury),
	)
}
