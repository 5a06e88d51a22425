package console

import (
	"html/template"
	"net"
	"net/http"
	"net/url"
	"time"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

// maxConsentTools limits the tools that the consent page names.
const maxConsentTools = 1000

// consentHandler serves the authorization endpoint. A user without a session gets the sign-in form, and then returns to it.
type consentHandler struct{ server *authserver.Service }

func (h consentHandler) listEndpoints() []endpoint {
	return []endpoint{
		{http.MethodGet, authserver.AuthorizationPath, access.User, h.showConsent},
		{http.MethodPost, authserver.AuthorizationPath, access.User, h.submitConsent},
		{http.MethodGet, authserver.CursorCallbackPath, access.Public, h.forwardCallback},
	}
}

type consentPage struct {
	authserver.Consent
	User             identity.User
	Tools            []discovery.Tool
	OmittedToolCount int
	ErrorURL         template.URL // the redirect URI has been validated, and may have a private-use scheme
}

func (h consentHandler) showConsent(rc *requestContext) error {
	if rc.IsLoopbackBrowser() && !rc.HasBoundSession() { // the session is from an earlier release, and the client's callback would receive its cookie
		return route.ErrNoBearer
	}
	consent, err := h.server.PrepareConsent(rc.Context(), rc.Actor.UserID, rc.Gin.Request.URL.Query())
	if err != nil {
		return err
	}
	page := consentPage{Consent: consent, ErrorURL: template.URL(consent.BuildErrorURL())}
	if page.User, err = callService(rc, rc.renderer.authenticator.GetCurrentUser, jsonapi.None{}); err != nil {
		return err
	}
	switch rejection := consent.Rejection; {
	case rejection != nil && rejection.Code == "access_denied":
		return rc.renderPageWithStatus(http.StatusForbidden, "consent-rejected", "No access", page)
	case rejection != nil && consent.HasLoopbackRedirect(): // anyone can register a web address, so a redirect to one requires a click
		return rc.redirect(consent.BuildErrorURL(), "")
	case rejection != nil:
		return rc.renderPageWithStatus(http.StatusBadRequest, "consent-rejected", "The client cannot sign in", page)
	case consent.Gateway == nil:
		return rc.renderPage("consent-gateways", "Choose a gateway", page)
	}
	tools := discovery.ListVisible(consent.Snapshot, consent.Snapshot.BuildCaller(consent.Caller), time.Now())
	page.Tools, page.OmittedToolCount = tools[:min(len(tools), maxConsentTools)], max(len(tools)-maxConsentTools, 0)
	return rc.renderPage("consent", "Authorize a client", page)
}

func (h consentHandler) submitConsent(rc *requestContext) error {
	form, err := rc.parseForm()
	if err != nil {
		return err
	}
	consent, err := h.server.PrepareConsent(rc.Context(), rc.Actor.UserID, rc.Gin.Request.URL.Query())
	switch {
	case err != nil:
		return err
	case form.Get("decision") != "allow":
		return rc.redirect(consent.BuildErrorURL(), "")
	case consent.Rejection != nil:
		return consent.Rejection
	case consent.Gateway == nil:
		return apierror.BadRequest("The request has no resource")
	}
	responseURL, err := h.server.GrantConsent(rc.Context(), rc.Actor.TokenID, consent)
	if err != nil {
		return err
	}
	return rc.redirect(responseURL, "")
}

// callbackPage has the addresses at which a client may receive a response that reached Toolgate instead.
type callbackPage struct {
	CursorURL, IPv6URL template.URL
	Port, Error        string
}

// forwardCallback handles an authorization response for a client whose loopback redirect URI has Toolgate's own port, as Cursor's has by default.
func (h consentHandler) forwardCallback(rc *requestContext) error {
	query, address := rc.Gin.Request.URL.Query(), url.URL{Host: rc.Gin.Request.Host}
	if !egress.IsLoopbackName(address.Hostname()) || !query.Has("state") && !query.Has("iss") {
		return apierror.NotFound("Page")
	}
	cursorURL := authserver.CursorAppURI + "?" + query.Encode()
	if isCursor, err := h.server.HasCursorAppURI(rc.Context(), query.Get("code")); err != nil {
		return err
	} else if isCursor {
		return rc.redirect(cursorURL, "")
	}
	ipv6URL := url.URL{Scheme: "http", Host: net.JoinHostPort("::1", address.Port()), Path: authserver.CursorCallbackPath, RawQuery: query.Encode()}
	return rc.renderPage("consent-callback", "Return to your client", callbackPage{
		CursorURL: template.URL(cursorURL), IPv6URL: template.URL(ipv6URL.String()), Port: address.Port(), Error: query.Get("error"),
	})
}
