package console

import (
	"html/template"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/api/rest"
	"toolgate/api/route"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
)

// getResultType returns the type of a service method's first result.
func getResultType(method any) reflect.Type { return reflect.TypeOf(method).Out(0) }

// checkAllTemplates checks the layout and each page template against the type that its handler stores in pageData.Data.
func checkAllTemplates() *templateChecker {
	var services rest.Services
	dataTypesByPage := map[string]reflect.Type{
		"account":         reflect.TypeFor[accountPage](),
		"agent":           reflect.TypeFor[agentPage](),
		"agents":          reflect.TypeFor[rowPage[identity.Agent]](),
		"approval":        reflect.TypeFor[requestCard](),
		"approvals":       reflect.TypeFor[approvalList](),
		"apps":            reflect.TypeFor[rowPage[appView]](),
		"audit":           reflect.TypeFor[auditPage](),
		"audit-calls":     reflect.TypeFor[callsPage](),
		"bulk-result":     getResultType(services.Approvals.DecideMany),
		"card-fragment":   reflect.TypeFor[requestCard](),
		"channel":         reflect.TypeFor[channelPage](),
		"command-preview": getResultType(services.Catalog.Templates.Preview),
		"configuration":   getResultType(services.Manifest.Export),
		"connect":         getResultType(services.Apps.ListGallery),
		"connect-app":     getResultType(services.Apps.GetPreflight),
		"data-flow":       reflect.TypeFor[dataFlowPage](),
		"error":           reflect.TypeFor[*apierror.Error](),
		"gateway":         getResultType(services.Gateways.Get),
		"gateway-token":   getResultType(services.Gateways.CreateToken),
		"gateways":        getResultType(services.Gateways.List),
		"group":           reflect.TypeFor[groupPage](),
		"groups":          reflect.TypeFor[rowPage[identity.Group]](),
		"member-removed":  reflect.TypeFor[identity.Member](),
		"imported":        reflect.TypeFor[[]importedServer](),
		"invitation":      reflect.TypeFor[string](),
		"invocation":      reflect.TypeFor[timelinePage](),
		"members":         reflect.TypeFor[rowPage[memberView]](),
		"my-accounts":     getResultType(services.Audit.ListOwnAccounts),
		"my-calls":        getResultType(services.Audit.ListOwnCalls),
		"my-gateways":     getResultType(services.Gateways.ListMemberGateways),
		"notifications":   getResultType(services.Notifier.ListChannels),
		"overview":        reflect.TypeFor[overviewPage](),
		"plan":            reflect.TypeFor[planPage](),
		"policies":        reflect.TypeFor[policyList](),
		"policy":          reflect.TypeFor[policyForm](),
		"policy-preview":  getResultType(services.Audit.PreviewPolicy),
		"profile":         reflect.TypeFor[profilePage](),
		"profiles":        getResultType(services.Profiles.ListProfiles),
		"runtimes":        reflect.TypeFor[runtimesPage](),
		"secret":          reflect.TypeFor[secretPage](),
		"secrets":         reflect.TypeFor[secretsPage](),
		"settings":        nil,
		"sign-in":         reflect.TypeFor[signInForm](),
		"trace":           getResultType(services.DryRun.Evaluate),
		"trust":           reflect.TypeFor[trustPage](),
		"updates":         reflect.TypeFor[approvalList](),
		"wallets":         getResultType(services.Treasury.ListWallets),
		"welcome":         reflect.TypeFor[accountView](),
	}
	maps.Copy(dataTypesByPage, map[string]reflect.Type{
		"clients":          getResultType(services.AuthServer.ListSignedInClients),
		"consent":          reflect.TypeFor[consentPage](),
		"consent-callback": reflect.TypeFor[callbackPage](),
		"consent-gateways": reflect.TypeFor[consentPage](),
		"consent-rejected": reflect.TypeFor[consentPage](),
	})
	dataTypesByAppTab := map[string]reflect.Type{
		"app-access":     reflect.TypeFor[accessTab](),
		"app-identities": nil,
		"app-settings":   getResultType(services.Catalog.Connections.ListDependents),
		"app-tools":      reflect.TypeFor[toolsTab](),
	}
	checker := newTemplateChecker(loadTemplates())
	checker.checkTemplate("layout", newStaticValue[layoutData]())
	for name, dataType := range dataTypesByPage {
		checker.dynamicTypes = map[string]reflect.Type{"Data": dataType}
		checker.checkTemplate(name, newStaticValue[pageData]())
	}
	for name, dataType := range dataTypesByAppTab {
		checker.dynamicTypes = map[string]reflect.Type{"Data": reflect.TypeFor[appView](), "TabData": dataType}
		checker.checkTemplate(name, newStaticValue[pageData]())
	}
	return checker
}

func TestTemplatesMatchTheirDataTypes(t *testing.T) {
	checker := checkAllTemplates()
	for _, message := range toSortedSet(checker.errors) {
		t.Error(message)
	}
	for _, defined := range loadTemplates().Templates() {
		if name := defined.Name(); name != "" && !strings.HasSuffix(name, ".html") {
			assert.True(t, checker.visited[name], "template %q is unused, or is missing from checkAllTemplates", name)
		}
	}
}

func TestPermissionKeysInTemplatesHaveRoutes(t *testing.T) {
	assert.ElementsMatch(t, slices.Collect(maps.Keys(operationsByPermissionKey)), slices.Collect(maps.Keys(checkAllTemplates().permissionKeys)))
	routes := route.NewTable(rest.ListRoutes(rest.Services{}))
	for key, operation := range operationsByPermissionKey {
		_, found := routes[operation]
		assert.True(t, found, "permission key %s names %s, which has no route", key, operation)
	}
}

func TestTemplateCheckerReportsErrorsInEveryBranch(t *testing.T) {
	for source, expected := range map[string]string{
		`{{if .Title}}{{else}}{{.Missing}}{{end}}`:               "no field or method Missing",
		`{{range .Companies}}{{.Title}}{{end}}`:                  "no field or method Title",
		`{{$items := list . 1}}{{(index $items 0).Missing}}`:     "no field or method Missing",
		`{{template "a" .Company}}{{define "a"}}{{.Key}}{{end}}`: "no field or method Key",
		`{{template "missing"}}`:                                 "is not defined",
		`{{.Data.Name}}`:                                         "unknown type",
		`{{formatDuration .Title}}`:                              "expects time.Duration",
		`{{.GetName "agent"}}`:                                   "wrong number of arguments",
		`{{eq .Title 1}}`:                                        "cannot compare",
	} {
		checker := newTemplateChecker(template.Must(template.New("page").Funcs(templateFuncs).Parse(source)))
		checker.checkTemplate("page", newStaticValue[pageData]())
		require.Len(t, checker.errors, 1, source)
		assert.Contains(t, checker.errors[0], expected, source)
	}
}
