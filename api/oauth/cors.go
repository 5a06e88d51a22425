package oauth

import (
	"net/http"
	"strings"

	"github.com/gin-gonic/gin"

	"toolgate/internal/configuration/authserver"
	"toolgate/internal/configuration/gateway"
)

// AllowCrossOrigin is middleware that lets MCP clients in web pages sign in and call gateways. It responds to their preflight requests.
// It applies only to endpoints that ignore cookies. A gateway still rejects another origin unless it sends an access token.
func AllowCrossOrigin(c *gin.Context) {
	if c.GetHeader("Origin") == "" || !isClientPath(c.Request.URL.Path) {
		return
	}
	c.Header("Access-Control-Allow-Origin", "*")
	c.Header("Access-Control-Expose-Headers", "WWW-Authenticate, Mcp-Session-Id, Mcp-Protocol-Version, Retry-After")
	if c.Request.Method == http.MethodOptions {
		c.Header("Access-Control-Allow-Methods", "GET, POST, DELETE")
		c.Header("Access-Control-Allow-Headers", c.GetHeader("Access-Control-Request-Headers")) // Mcp-Param-* names depend on the tool
		c.Header("Access-Control-Max-Age", "7200")
		c.AbortWithStatus(http.StatusNoContent)
	}
}

func isClientPath(path string) bool {
	switch path {
	case authserver.TokenPath, authserver.RegistrationPath, authserver.RevocationPath:
		return true
	}
	return strings.HasPrefix(path, "/.well-known/") || gateway.ParseEndpointPath(path) != ""
}
