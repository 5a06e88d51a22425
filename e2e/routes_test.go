package e2e

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"uuid"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/api"
	"toolgate/api/route"
)

var pathParameterPattern = regexp.MustCompile(`([^/]+)/\{(\w+)\}`)

func TestEveryRequiredRouteIsServed(t *testing.T) {
	c := newCompany(t)
	parameterPattern := regexp.MustCompile(`\{\w+\}`)
	servedRoutes := map[string]string{}
	for path, operations := range c.admin.withKey("").get("/openapi.json").requireOK().requireField("openapi", "3.1.0").getField("paths").Map() {
		for method, operation := range operations.Map() {
			servedRoutes[strings.ToUpper(method)+" "+parameterPattern.ReplaceAllString(path, "{}")] = operation.Get("x-permission").String()
		}
	}
	requiredRoutes, err := os.ReadFile("testdata/routes.txt")
	require.NoError(t, err)
	for line := range strings.Lines(string(requiredRoutes)) {
		if fields := strings.Fields(parameterPattern.ReplaceAllString(line, "{}")); fields[0] != "#" {
			permission, found := servedRoutes[fields[0]+" "+fields[1]]
			if assert.True(t, found, "not served: %s", line) && len(fields) > 2 {
				assert.Equal(t, strings.Join(fields[2:], " "), permission, line)
			}
		}
	}
}

// testPrincipal is one kind of caller. ruleNames lists the route rules that must permit it.
type testPrincipal struct {
	client
	kind           string
	ruleNames      []string
	isOtherCompany bool // belongs to a company other than the one in the request paths
	isReadOnly     bool
}

func createPrincipals(c, otherCompany *company, companyAgent agent) []testPrincipal {
	keys := []string{"tools:admin", "tools:manage_runtime", "tools:view_audit", "tools:manage_connections", "tools:use", "tools:run_agents"}
	member := []string{"person", "member"}
	viewer, suspended := c.createUser("viewer"), c.createUser("owner")
	c.setPermissions(viewer.memberID, `{"permissionKey": "%s"}`, strings.Join(keys, `"}, {"permissionKey": "`))
	c.admin.patch(c.path+"/members/"+suspended.memberID, `{"status": "suspended"}`).requireOK()
	caller := c.createUser("caller")
	c.setPermissions(caller.memberID, `{"permissionKey": "%s"}`, strings.Join(keys, `"}, {"permissionKey": "`))
	principals := []testPrincipal{
		{kind: "caller with every key", client: caller.client, ruleNames: []string{"person", "caller"}},
		{kind: "anonymous", client: c.admin.withKey("")},
		{kind: "agent", client: companyAgent.client, ruleNames: []string{"agent"}},
		{kind: "another company's agent", client: otherCompany.createAgent().client, ruleNames: []string{"agent"}, isOtherCompany: true},
		{kind: "viewer", client: c.createUser("viewer").client, ruleNames: member, isReadOnly: true},
		{kind: "viewer with every key", client: viewer.client, ruleNames: slices.Concat(member, keys), isReadOnly: true},
		{kind: "member with no key", client: c.createUser("operator").client, ruleNames: member},
		{kind: "suspended owner", client: suspended.client, ruleNames: []string{"person"}},
		{kind: "another company's owner", client: otherCompany.createUser("owner").client, ruleNames: slices.Concat(member, keys), isOtherCompany: true},
		{kind: "admin", client: c.createUser("admin").client, ruleNames: slices.Concat(member, keys)},
		{kind: "instance admin", client: c.admin, ruleNames: slices.Concat(member, keys, []string{"instance admin"})},
	}
	for _, key := range keys {
		permittedMember := c.createUser("operator")
		c.setPermissions(permittedMember.memberID, `{"permissionKey": %q}`, key)
		principals = append(principals, testPrincipal{kind: "member with " + key, client: permittedMember.client, ruleNames: slices.Concat(member, []string{key})})
	}
	return principals
}

// isPermitted derives the expected result from the rule name, which the OpenAPI document publishes, without running the rule.
func (principal testPrincipal) isPermitted(r route.Route) bool {
	if isCompanyScoped := !r.Rule.Instance; isCompanyScoped && (principal.isOtherCompany || principal.isReadOnly && r.Method != http.MethodGet) {
		return false
	}
	return slices.ContainsFunc(strings.Split(r.Rule.Name, " or "), func(name string) bool { return slices.Contains(principal.ruleNames, name) })
}

// needsConfigureAccess reports whether r is open to members, but requires tools:manage_connections for another user's object.
func (principal testPrincipal) needsConfigureAccess(r route.Route, response apiResponse) bool {
	const key = "tools:manage_connections"
	return slices.Contains([]string{"member", "member or caller"}, r.Rule.Name) && (principal.isReadOnly && strings.HasSuffix(r.Path, "/grants") ||
		!slices.Contains(principal.ruleNames, key) && response.getField("error").String() == "Missing permission: "+key)
}

// createRuntimeSlot creates a runtime slot whose process exits immediately, and returns its ID.
func createRuntimeSlot(c *company, companyAgent agent) string {
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "brief", "name": "Brief", "command": "false", "tools": [{"name": "get"}]}`)
	c.createConnection("brief", `"transport": "local_stdio", "config": {"templateId": "brief"}`)
	companyAgent.invoke("brief.get", `{}`).requireStatus(http.StatusAccepted)
	slotsPath := c.toolsPath + "/runtime-slots"
	waitUntil(c.t, "the slot is listed", func() bool { return c.admin.get(slotsPath).requireOK().getField("runtimeSlots.0").Exists() })
	return c.admin.get(slotsPath).requireString("runtimeSlots.0.id")
}

// seedRouteFixtures creates one object for each path parameter, and returns the IDs by parameter name or by preceding path segment.
func seedRouteFixtures(c *company, companyAgent agent) map[string]string {
	_, connectionID, path := c.connectFakeMCPServer("box", "send")
	profileID, policyID, member := c.allowAllTools(), c.createApprovalPolicy("send"), c.createUser("operator")
	session, tool := c.openSession(companyAgent, `{}`), c.getCatalogEntry(path, "send")
	invocationID, requestID := companyAgent.invoke("box.send", `{}`).requirePendingApproval()
	gatewayID := c.admin.createResource(c.toolsPath+"/gateways", `{"name": "Walked", "profileId": %q}`, profileID)
	return map[string]string{
		"companyId": c.id, "agentId": companyAgent.id, "keys": companyAgent.keyID, "memberId": member.memberID, "runId": session.runID, "sessionId": session.id,
		"connectionId": connectionID, "applicationId": tool.requireString("applicationId"), "catalogEntryId": tool.requireString("id"),
		"grantId": c.admin.get(path + "/grants").requireOK().requireString("grants.0.id"), "secretId": c.createSecret("unused"),
		"profileId": profileID, "policyId": policyID, "invocationId": invocationID, "action-requests": requestID,
		"entryId":        c.admin.createResource("/api/tool-profiles/"+profileID+"/entries", `{"selectorType": "tool_name", "toolName": "send"}`),
		"conversationId": c.admin.createResource(c.path+"/conversations", `{"kind": "direct", "agentId": %q, "userIds": [%q]}`, companyAgent.id, member.id),
		"channelId":      c.admin.createResource(c.path+"/notification-channels", `{"name": "Walked", "kind": "webhook", "url": %q}`, newFakeUpstream(c.t, nil).URL),
		"gatewayId":      gatewayID,
		"groupId":        c.admin.createResource(c.path+"/groups", `{"name": "Walked"}`),
		"userId":         member.id,
		"runtime-slots":  createRuntimeSlot(c, companyAgent),
		"tokenId": c.admin.createResource("/api/tool-gateway/gateways/"+gatewayID+"/tokens",
			`{"companyId": %q, "name": "a", "clientLabel": "b", "ownerNote": "c"}`, c.id),
	}
}

// formatRoutePath substitutes the IDs in objects into r's path. A parameter with no object gets a random UUID.
func formatRoutePath(r route.Route, objects map[string]string, companyID string) string {
	path := pathParameterPattern.ReplaceAllStringFunc(r.Path, func(segments string) string {
		match := pathParameterPattern.FindStringSubmatch(segments)
		if match[2] == "companyId" {
			return match[1] + "/" + companyID
		}
		return match[1] + "/" + cmp.Or(objects[match[2]], objects[match[1]], uuid.New().String())
	})
	if r.CompanyInRequest {
		path += "?companyId=" + companyID
	}
	return path
}

var permissionErrorPattern = regexp.MustCompile(`^(Missing permission: tools:.+|Viewer access is read-only|User does not have active company access|` +
	`The role caller has access only to .+|Board access required|Instance admin access required|An agent key or run token is required|An agent cannot act in another company)$`)

func (r apiResponse) isPermissionError() bool {
	return r.Status == http.StatusForbidden && permissionErrorPattern.MatchString(cmp.Or(r.getField("error.message").String(), r.getField("error").String()))
}

// This test uses a dedicated server, because it changes the instance setting enableSmokeLab.
func TestEveryRouteEnforcesItsPermission(t *testing.T) {
	t.Parallel()
	server := startServerOnDisk(t)
	c, otherCompany := server.createCompany(t), server.createCompany(t)
	c.admin.patch("/api/instance/settings/experimental", `{"enableSmokeLab": true}`).requireOK()
	companyAgent := c.createAgent()
	objects, principals, routes := seedRouteFixtures(c, companyAgent), createPrincipals(c, otherCompany, companyAgent), new(api.Server).ListRoutes()

	for _, r := range routes {
		require.NotEmpty(t, r.Rule.Name, "%s %s declares no permission", r.Method, r.Path)
		for _, principal := range principals {
			// Every route rejects this field, so a permitted request changes no state.
			response := principal.send(r.Method, formatRoutePath(r, objects, c.id), `{"notAField": true}`)
			description := fmt.Sprintf("%s %s (%s) as %s: %d %.300s", r.Method, r.Path, r.Rule.Name, principal.kind, response.Status, response)
			assert.NotEqual(t, http.StatusInternalServerError, response.Status, description)
			switch {
			case r.Rule.Name == "public", r.Rule.Name == "the lab's own": // the smoke lab's fixtures simulate external providers
			case r.Rule.Anonymous: // an API key cannot replace the route-specific token
				assert.Contains(t, []int{http.StatusUnauthorized, http.StatusMethodNotAllowed}, response.Status, description)
			case principal.Key == "":
				assert.Equal(t, http.StatusUnauthorized, response.Status, description)
			case principal.isPermitted(r):
				assert.False(t, response.Status == http.StatusUnauthorized || response.isPermissionError() && !principal.needsConfigureAccess(r, response), description)
			case principal.isOtherCompany:
				assert.True(t, response.isPermissionError() || response.Status == http.StatusNotFound, description)
			default:
				assert.True(t, response.isPermissionError(), "%s (for a 404, add the object to seedRouteFixtures)", description)
			}
		}
	}

	t.Run("objects of another company are inaccessible under the caller's company ID", func(t *testing.T) {
		otherCompanyOwner := otherCompany.createUser("owner")
		for _, r := range routes {
			hasCompanyID := r.CompanyInRequest || strings.Contains(r.Path, "{companyId}")
			if hasCompanyID && strings.Contains(strings.Replace(r.Path, "{companyId}", "", 1), "{") {
				response := otherCompanyOwner.send(r.Method, formatRoutePath(r, objects, otherCompany.id), `{}`)
				assert.Equal(t, 4, response.Status/100, "%s %s: %d %.300s", r.Method, r.Path, response.Status, response)
			}
		}
	})

	t.Run("responses conform to the OpenAPI document", func(t *testing.T) {
		owner, validateResponse := c.createUser("owner"), newResponseValidator(c)
		getSortRank := func(r route.Route) int { return strings.Count(r.Method, http.MethodDelete) }
		slices.SortStableFunc(routes, func(a, b route.Route) int { return getSortRank(a) - getSortRank(b) })
		for _, r := range routes {
			response := owner.send(r.Method, formatRoutePath(r, objects, c.id), `{}`)
			assert.NotEqual(t, http.StatusInternalServerError, response.Status, "%s %s: %.300s", r.Method, r.Path, response)
			if response.Status == r.Status && r.Out != nil {
				assert.NoError(t, validateResponse(r, response), "%s %s", r.Method, r.Path)
			}
		}
	})
}

// newResponseValidator returns a function that validates a successful response against the served OpenAPI document.
func newResponseValidator(c *company) func(route.Route, apiResponse) error {
	document, err := jsonschema.UnmarshalJSON(bytes.NewReader(c.admin.get("/openapi.json").requireOK().Body))
	require.NoError(c.t, err)
	compiler := jsonschema.NewCompiler()
	require.NoError(c.t, compiler.AddResource("urn:api", document))
	return func(r route.Route, response apiResponse) error {
		var pointer jsontext.Pointer
		for _, name := range []string{"paths", r.Path, strings.ToLower(r.Method), "responses", strconv.Itoa(r.Status), "content", "application/json", "schema"} {
			pointer = pointer.AppendToken(name)
		}
		schema, err := compiler.Compile("urn:api#" + (&url.URL{Fragment: string(pointer)}).EscapedFragment())
		if err != nil {
			return err
		}
		body, err := jsonschema.UnmarshalJSON(bytes.NewReader(response.Body))
		if err != nil {
			return err
		}
		return schema.Validate(body)
	}
}

func TestViewerErrorsNameMissingPermission(t *testing.T) {
	c := newCompany(t)
	viewer := c.createUser("viewer")
	for path, expectedError := range map[string]string{
		"/connections": "Viewer access is read-only", "/policies": "Viewer access is read-only",
		"/profiles": "Viewer access is read-only", "/gateways": "Missing permission: tools:admin",
	} {
		viewer.post(c.toolsPath+path, `{}`).requireStatus(http.StatusForbidden).requireField("error", expectedError)
	}
	c.setPermissions(viewer.memberID, `{"permissionKey": "tools:admin"}`)
	viewer.get(c.toolsPath + "/gateways").requireOK()
	viewer.post(c.toolsPath+"/gateways", `{}`).requireStatus(http.StatusForbidden).requireField("error", "Viewer access is read-only")
}
