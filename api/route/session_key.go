package route

import (
	"net/http"
	"net/url"
	"strings"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
)

// SessionKeyHeader carries the key of a bound session. A browser sends a loopback host's cookies to each of its ports, and so to
// an MCP client's callback. It isolates localStorage by port, so console.js stores the key there and sends it with each request.
const SessionKeyHeader = "Toolgate-Session-Key"

var errNoSessionKey = apierror.New(apierror.KindForbidden, "session_key_required", "This browser does not have the key of its session. Open /sign-in, and sign in again")

// IsLoopbackBrowser reports whether a browser sent the request to a loopback host name.
func (r *Request) IsLoopbackBrowser() bool {
	return r.Gin.GetHeader("Sec-Fetch-Dest") != "" && egress.IsLoopbackName((&url.URL{Host: r.Gin.Request.Host}).Hostname())
}

// HasBoundSession reports whether the request's cookie is that of a bound session.
func (r *Request) HasBoundSession() bool {
	token, _ := r.Gin.Cookie(CookieName) // empty if there is none
	return identity.IsBoundSession(token)
}

// CheckSessionKey returns an error if the request has the cookie of a bound session without its key.
func (r *Request) CheckSessionKey() error {
	if token, _ := r.Gin.Cookie(CookieName); identity.IsBoundSession(token) && !identity.MatchesSessionKey(token, r.Gin.GetHeader(SessionKeyHeader)) {
		return errNoSessionKey
	}
	return nil
}

// needsSessionKey reports whether the request can change data. Temporal's console cannot send the key, and cannot approve or repeat a call.
func (r *Request) needsSessionKey() bool {
	return r.Gin.Request.Method != http.MethodGet && !strings.HasPrefix(r.Gin.FullPath(), "/temporal/")
}
