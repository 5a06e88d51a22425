package console

import (
	"cmp"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/signin"
	"toolgate/internal/platform/apierror"
)

const ssoStateCookie = "toolgate_sso"

var (
	selfAuthenticatedRule = access.NewSelfAuthenticatedRule("sign-in")
	crossOriginProtection = http.NewCrossOriginProtection()
)

type signInHandler struct {
	signIn        *signin.Service
	authenticator *identity.Authenticator
	log           *slog.Logger
}

func (h signInHandler) listEndpoints() []endpoint {
	return []endpoint{
		{http.MethodGet, "/sign-in", selfAuthenticatedRule, func(rc *requestContext) error { return rc.renderPage("sign-in", "Sign in", rc.newSignInForm("", "/")) }},
		{http.MethodPost, "/sign-in", selfAuthenticatedRule, requireSameOrigin(h.signInWithPassword)},
		{http.MethodGet, identity.SignInPath + "{token}", selfAuthenticatedRule, h.openSignInLink},
		{http.MethodPost, identity.SignInPath + "{token}", selfAuthenticatedRule, requireSameOrigin(h.signInWithLink)},
		{http.MethodGet, "/sso", selfAuthenticatedRule, h.startSSO},
		{http.MethodGet, "/account/sso", access.User, h.linkSSOAccount},
		{http.MethodPost, "/account/sso", access.User, h.linkSSOAccount},
		{http.MethodGet, signin.CallbackPath, selfAuthenticatedRule, h.completeSSO},
		{http.MethodGet, "/welcome", access.User, h.showWelcome},
		{http.MethodPost, "/account/password", access.User, h.setPassword},
		{http.MethodPost, "/sign-out", access.User, h.signOut},
	}
}

type signInForm struct {
	ErrorMessage, Next string
	SSO                bool
}

func (rc *requestContext) newSignInForm(errorMessage, next string) signInForm {
	return signInForm{ErrorMessage: errorMessage, Next: sanitizeLocalURL(next), SSO: rc.renderer.SignIn.Provider.Issuer != ""}
}

// renderSignInForm renders the sign-in form instead of the requested page, to which the form redirects afterwards.
func (rc *requestContext) renderSignInForm(apiErr *apierror.Error) error {
	form := rc.newSignInForm(apiErr.Message, rc.getFormValue("_next"))
	if apiErr == route.ErrNoBearer || strings.HasPrefix(apiErr.Code, "token_") {
		form.ErrorMessage = ""
		if rc.Gin.Request.Method == http.MethodGet {
			form.Next = sanitizeLocalURL(rc.Gin.Request.URL.RequestURI())
		}
	}
	return rc.renderPageWithStatus(route.GetHTTPStatus(apiErr), "sign-in", "Sign in", form)
}

// completeSignIn sets the session cookie and redirects to next. On a loopback host, it binds the session to a key, which console.js
// reads from a response header or, after a navigation, from the URL's fragment.
func (rc *requestContext) completeSignIn(session identity.MintedKey, next string) (err error) {
	next, _, _ = strings.Cut(sanitizeLocalURL(next), "#")
	if rc.IsLoopbackBrowser() {
		var sessionKey string
		if session.Token, sessionKey, err = rc.renderer.authenticator.BindSession(rc.Context(), session.ID); err != nil {
			return err
		}
		if rc.isScriptRequest() {
			rc.Gin.Header(route.SessionKeyHeader, sessionKey)
		} else {
			next += "#session-key=" + sessionKey
		}
	}
	rc.setCookie(route.CookieName, session.Token, time.Until(*session.ExpiresAt))
	return rc.redirect(next, "")
}

func requireSameOrigin(serve serveFunc) serveFunc {
	return func(rc *requestContext) error {
		if crossOriginProtection.Check(rc.Gin.Request) != nil {
			return apierror.Forbidden("Cross-origin sign-in requests are not allowed")
		}
		return serve(rc)
	}
}

func (h signInHandler) signInWithPassword(rc *requestContext) error {
	in, err := bindRequest[signin.Login](rc)
	if err != nil {
		return err
	}
	session, err := h.signIn.SignInWithPassword(rc.Context(), rc.Gin.RemoteIP(), in)
	if err != nil {
		return err
	}
	return rc.completeSignIn(session, rc.getFormValue("_next"))
}

// openSignInLink redeems a sign-in link. For an invitation it renders a confirmation form instead, because chat and mail
// clients fetch links for previews, which would consume the token.
func (h signInHandler) openSignInLink(rc *requestContext) error {
	isInvitation, err := h.authenticator.IsInvitation(rc.Context(), rc.Gin.Param("token"))
	if err != nil {
		return err
	} else if isInvitation {
		return rc.renderPage("invitation", "Invitation", rc.Gin.Request.URL.Path)
	}
	return h.signInWithLink(rc)
}

func (h signInHandler) signInWithLink(rc *requestContext) error {
	session, err := h.authenticator.RedeemSignInLink(rc.Context(), rc.Gin.Param("token"))
	if err != nil {
		return err
	}
	return rc.completeSignIn(session, "/welcome")
}

// linkSSOAccount requires a bound session's key even for a GET, because a linked account is a new credential.
func (h signInHandler) linkSSOAccount(rc *requestContext) error {
	if err := rc.CheckSessionKey(); err != nil {
		return err
	}
	return h.startSSO(rc)
}

func (h signInHandler) startSSO(rc *requestContext) error {
	targetURL, flowState, err := h.signIn.StartSSO(rc.Context(), rc.Actor, sanitizeLocalURL(rc.GetQueryParam("next")))
	if err != nil {
		return h.logProviderError(err)
	}
	rc.setCookie(ssoStateCookie, flowState, signin.SSOStateLifetime)
	return rc.redirect(targetURL, "")
}

func (h signInHandler) completeSSO(rc *requestContext) error {
	rc.setCookie(ssoStateCookie, "", -time.Second)
	session, next, err := h.signIn.CompleteSSO(rc.Context(), rc.getCookie(ssoStateCookie), rc.GetQueryParam("state"), rc.GetQueryParam("code"))
	if err != nil {
		return h.logProviderError(err)
	}
	return rc.completeSignIn(session, next)
}

func (h signInHandler) logProviderError(err error) error {
	if errors.Is(err, signin.ErrProvider) {
		h.log.Warn("single sign-on failed", "error", err)
	}
	return err
}

type accountView struct {
	signin.Account
	SSO bool
}

func (rc *requestContext) loadAccount() (accountView, error) {
	account, err := rc.renderer.SignIn.GetAccount(rc.Context(), rc.Actor)
	return accountView{account, rc.renderer.SignIn.Provider.Issuer != ""}, err
}

// showWelcome follows sign-in by a one-time link. It prompts for a password, because the user has none or may have forgotten it.
func (h signInHandler) showWelcome(rc *requestContext) error {
	account, err := rc.loadAccount()
	if err != nil {
		return err
	}
	return rc.renderPage("welcome", "Welcome", account)
}

func (h signInHandler) setPassword(rc *requestContext) error {
	in, err := bindRequest[signin.NewPassword](rc)
	if err == nil {
		err = h.signIn.SetPassword(rc.Context(), rc.Actor, rc.Gin.RemoteIP(), in)
	}
	if err != nil {
		return err
	}
	return rc.redirect(sanitizeLocalURL(rc.getFormValue("_next")), "Password saved")
}

func (h signInHandler) signOut(rc *requestContext) error {
	if err := h.signIn.SignOut(rc.Context(), rc.Actor); err != nil {
		return err
	}
	rc.setCookie(route.CookieName, "", -time.Second)
	return rc.redirect(sanitizeLocalURL(cmp.Or(rc.Gin.PostForm("_next"), "/sign-in")), "You are signed out")
}
