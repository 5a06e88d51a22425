package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBrowserGetsErrorPages(t *testing.T) {
	c := newCompany(t)
	browserClient := c.admin.withHeader("Accept", "text/html")
	for _, path := range []string{"/nope", "/policies/x/y"} {
		assert.Contains(t, browserClient.get(path).requireStatus(http.StatusNotFound).String(), "<h1>Not Found</h1>")
		c.admin.get(path).requireError(http.StatusNotFound, "route_not_found")
	}

	oauthServer := c.newOAuthFixture()
	denyConsent := func(started apiResponse) string {
		callbackURL := c.admin.postForm(started.requireSubmitted().Header.Get("Location"), "decision=deny").Header.Get("Location")
		return browserClient.get(strings.TrimPrefix(callbackURL, c.server.URL)).requireStatus(http.StatusBadRequest).String()
	}
	startConnect := func() apiResponse {
		return c.admin.submitForm("/apps/connect?company="+c.id, "link", oauthServer.ProtectedURL, "name", "lab")
	}
	page := denyConsent(startConnect())
	appPath := "/apps/" + c.admin.get(c.toolsPath+"/connections").requireString(`connections.#(name=="lab").id`)
	for _, expected := range []string{"did not authorize", appPath + "/authorize", appPath + "/archive"} {
		assert.Contains(t, page, expected)
	}
	var retryFields []string
	for _, match := range regexp.MustCompile(`type="hidden" name="([^"]+)" value="([^"]*)"`).FindAllStringSubmatch(page, -1) {
		retryFields = append(retryFields, match[1], match[2])
	}
	assert.Contains(t, denyConsent(c.admin.submitForm(appPath+"/authorize", retryFields...)), "Discard")
	c.admin.submitForm(appPath + "/archive").requireSubmitted()
	startConnect().requireSubmitted()
}

func TestConsoleApprovesImportedCommand(t *testing.T) {
	c := newCompany(t)
	importPath, dir := "/apps/import?company="+c.id, t.TempDir()
	formatFile := func(command string) string {
		return fmt.Sprintf(`{"mcpServers": {"local": {"command": %q, "args": [%q, %q], "env": {"TOKEN": "stdio-token-value"}}}}`, command, stdioServerArg, dir)
	}
	previewCommand := func(file string) (hash string) {
		page := c.admin.submitForm(importPath, "mcpJson", file).requireOK().String()
		assert.Contains(t, page, "Read and write")
		assert.NotContains(t, page, "stdio-token-value")
		match := regexp.MustCompile(`name="_command:local" value="([^"]+)"`).FindStringSubmatch(page)
		require.NotNil(t, match, page)
		return match[1]
	}
	approveCommand := func(actor client, file, hash string) apiResponse {
		return actor.submitForm(importPath, "mcpJson", file, "_server", "local", "_command:local", hash)
	}
	file, missingCommandFile := formatFile(testBinaryPath), formatFile(dir+"/missing")
	hash, admin := previewCommand(file), c.createUser("admin")
	assert.NotContains(t, admin.submitForm(importPath, "mcpJson", file).requireOK().String(), "Approve and connect")
	approveCommand(admin.client, file, hash).requireStatus(http.StatusForbidden)
	approveCommand(c.admin, missingCommandFile, hash).requireError(http.StatusConflict, "command_changed")
	assert.GreaterOrEqual(t, approveCommand(c.admin, missingCommandFile, previewCommand(missingCommandFile)).Status, http.StatusBadRequest)
	c.admin.get(c.toolsPath+"/stdio-templates").requireField("templates.#", "0")
	assert.Contains(t, approveCommand(c.admin, file, hash).requireSubmitted().Header.Get("Location"), "/access")
	c.admin.get(c.toolsPath+"/stdio-templates").requireField("templates.0.envKeys", `["TOKEN"]`)
}
