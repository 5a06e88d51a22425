package console

import (
	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/platform/apierror"
)

// WriteError writes apiErr as the console's error page. It also serves routes outside the console that a browser navigates to.
func (r *Renderer) WriteError(c *gin.Context, apiErr *apierror.Error) {
	(&requestContext{Request: &route.Request{Gin: c}, renderer: r}).writeError(apiErr)
}

// GetFailedAuthorization returns the details of a failed OAuth callback, or nil for any other error.
func (rc *requestContext) GetFailedAuthorization(apiErr *apierror.Error) *oauthclient.FailedAuthorization {
	failed, _ := apiErr.Details.(*oauthclient.FailedAuthorization)
	return failed
}
