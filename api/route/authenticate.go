package route

import (
	"context"
	"net/http"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
)

// The cookie and headers, other than Authorization, that identify the caller.
const (
	CookieName    = "toolgate_session"               // a browser session token
	SessionHeader = "X-Paperclip-Tool-Gateway-Token" // an agent session token
	RunHeader     = "X-Paperclip-Run-Id"             // the ID of an agent's run
)

// ErrNoBearer is returned for a request without a token.
var ErrNoBearer = apierror.New(apierror.KindUnauthenticated, "bearer_token_required", "Bearer token is required")

var crossOriginProtection = http.NewCrossOriginProtection()

func (r *Request) authenticateAPI() error {
	if token := r.GetBearerToken(); token != "" {
		return r.Authenticate(token, access.BoardKey, access.AgentKey, access.RunToken)
	}
	cookie, err := r.Gin.Cookie(CookieName)
	if err != nil {
		return ErrNoBearer
	}
	if crossOriginProtection.Check(r.Gin.Request) != nil {
		return apierror.Forbidden("A cross-origin request cannot use the session cookie")
	}
	if err := r.Authenticate(cookie, access.Browser); err != nil || !r.needsSessionKey() {
		return err
	}
	return r.CheckSessionKey()
}

// GetBearerToken returns the token in the Authorization header, if there is one.
func (r *Request) GetBearerToken() string {
	scheme, token, _ := strings.Cut(r.Gin.GetHeader("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}

// Authenticate sets Actor from a token of one of the given kinds.
func (r *Request) Authenticate(token string, kinds ...access.TokenKind) error {
	return r.AuthenticateWith(func(ctx context.Context) (access.Actor, error) {
		return r.guard.Authenticator.Authenticate(ctx, token, kinds...)
	})
}

// AuthenticateWith sets Actor to the result of identify. A remote address that exceeds --max-auth-failures
// gets errThrottled instead of the authentication error. A valid token from that address is still accepted.
func (r *Request) AuthenticateWith(identify func(context.Context) (access.Actor, error)) error {
	token := r.GetBearerToken() + r.Gin.GetHeader(SessionHeader) + r.Gin.GetHeader("Cookie")
	err := r.guard.Database.Execute(r.Context(), func(ctx context.Context) error {
		return r.guard.authLimiter.withPermit(ctx, token, r.prefetchBody, func() (err error) {
			r.Actor, err = identify(ctx)
			return err
		})
	})
	if apiErr := apierror.From(err); apiErr != nil && apiErr != errIncompleteBody && apiErr.RetryAfter == 0 && r.guard.authFailures.recordFailure(r.Gin.RemoteIP()) > r.guard.Limits.AuthFailures {
		return errThrottled
	}
	if err == nil {
		err = r.ReserveRequests(1)
	}
	r.authenticated = err == nil
	return err
}
