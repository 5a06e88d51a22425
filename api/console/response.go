package console

import (
	"bytes"
	"cmp"
	"html/template"
	"net/http"
	"net/url"
	"strings"
	"time"

	"toolgate/api/route"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

const (
	companyCookie         = "toolgate_company"
	noticeCookie          = "toolgate_notice"
	themeCookie           = "toolgate_theme"
	companyCookieLifetime = 365 * 24 * time.Hour

	contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

// pageData is the data of a page template.
type pageData struct {
	*requestContext
	Title string
	Data  any
}

// layoutData is the data of the "layout" template.
type layoutData struct {
	pageData
	Body                   template.HTML
	User                   identity.User
	PendingCount           int
	Notice, Theme, Section string
}

// HasTemporal reports whether Temporal is embedded and the user may open its console.
func (rc *requestContext) HasTemporal() bool {
	return rc.renderer.Temporal != nil && rc.Actor.InstanceAdmin
}

// isScriptRequest reports whether console.js sent the request, and so expects an HTML fragment or a JSON error.
func (rc *requestContext) isScriptRequest() bool { return rc.Gin.GetHeader("Toolgate-Script") != "" }

// renderPage renders the template name: as a fragment for a script request, and otherwise inside the layout.
func (rc *requestContext) renderPage(name, title string, data any) error {
	return rc.renderPageWithStatus(http.StatusOK, name, title, data)
}

func (rc *requestContext) renderPageWithStatus(status int, name, title string, data any) error {
	page := pageData{rc, title, data}
	html, err := executeTemplate(name, page)
	if err == nil && !rc.isScriptRequest() {
		html, err = rc.renderLayout(page, html)
	}
	if err != nil {
		return err
	}
	rc.Gin.Header("Content-Security-Policy", contentSecurityPolicy)
	rc.Gin.Header("Referrer-Policy", "same-origin")
	rc.Gin.Data(status, "text/html; charset=utf-8", html)
	return nil
}

func (rc *requestContext) renderLayout(page pageData, body []byte) (_ []byte, err error) {
	section := rc.getSection()
	if section == "invocations" {
		section = "audit"
	}
	layout := layoutData{pageData: page, Body: template.HTML(body), Theme: rc.getCookie(themeCookie), Section: cmp.Or(section, "approvals")}
	if layout.Notice = rc.getCookie(noticeCookie); layout.Notice != "" {
		rc.setCookie(noticeCookie, "", -time.Second)
	}
	if rc.Company.ID != "" {
		if layout.User, err = callService(rc, rc.renderer.authenticator.GetCurrentUser, jsonapi.None{}); err != nil {
			return nil, err
		}
		if layout.PendingCount, err = rc.renderer.approvals.CountPending(rc.Context(), rc.Actor); err != nil {
			return nil, err
		}
	}
	return executeTemplate("layout", layout)
}

func executeTemplate(name string, data any) ([]byte, error) {
	var html bytes.Buffer
	err := loadTemplates().ExecuteTemplate(&html, name, data)
	return html.Bytes(), err
}

// redirect redirects to targetURL and shows notice there. An empty targetURL means the referring page.
func (rc *requestContext) redirect(targetURL, notice string) error {
	if notice != "" {
		rc.setCookie(noticeCookie, notice, time.Minute)
	}
	if rc.isScriptRequest() {
		rc.Gin.Header("Location", targetURL)
		rc.Gin.Status(http.StatusNoContent)
		return nil
	}
	if from, err := url.Parse(rc.Gin.Request.Referer()); targetURL == "" && err == nil {
		targetURL = sanitizeLocalURL(from.RequestURI())
	}
	if targetURL = cmp.Or(targetURL, "/"); rc.HasBoundSession() && !strings.HasPrefix(targetURL, "/") && !strings.Contains(targetURL, "#") {
		targetURL += "#" // otherwise the browser would pass the fragment of a sign-in, which has the session's key, to another origin
	}
	rc.Gin.Redirect(http.StatusSeeOther, targetURL)
	return nil
}

// sanitizeLocalURL returns targetURL if it is a path on this origin, and "/" otherwise. It prevents open redirects.
func sanitizeLocalURL(targetURL string) string {
	if _, err := url.Parse(targetURL); err != nil || !strings.HasPrefix(targetURL, "/") || strings.HasPrefix(targetURL, "//") || strings.Contains(targetURL, `\`) {
		return "/"
	}
	return targetURL
}

// writeError writes apiErr as JSON for a script request, and otherwise as the sign-in form or an error page.
func (rc *requestContext) writeError(apiErr *apierror.Error) {
	var err error
	route.SetRetryAfter(rc.Gin, apiErr.RetryAfter)
	switch {
	case rc.Gin.Writer.Written():
	case rc.isScriptRequest():
		route.WriteRESTError(rc.Gin, apiErr)
	case apiErr.Kind == apierror.KindUnauthenticated:
		err = rc.renderSignInForm(apiErr)
	default:
		if apiErr.Kind.IsServerError() {
			rc.Company = identity.Company{} // skip the layout's queries, which may fail for the same reason
		}
		err = rc.renderPageWithStatus(route.GetHTTPStatus(apiErr), "error", http.StatusText(route.GetHTTPStatus(apiErr)), apiErr)
	}
	if err != nil {
		route.WriteRESTError(rc.Gin, route.ToAPIError(rc.renderer.Log, rc.Gin.FullPath(), err))
	}
}

func (rc *requestContext) getCookie(name string) string {
	value, _ := rc.Gin.Cookie(name)
	return value
}

func (rc *requestContext) setCookie(name, value string, lifetime time.Duration) {
	http.SetCookie(rc.Gin.Writer, &http.Cookie{
		Name: name, Value: url.QueryEscape(value), Path: "/", MaxAge: int(lifetime.Seconds()),
		HttpOnly: true, SameSite: http.SameSiteLaxMode, Secure: strings.HasPrefix(rc.renderer.authenticator.PublicURL, "https:"),
	})
}

type secretPage struct{ Instructions, Value string }

// renderSecret shows a secret that Toolgate will not show again.
func (rc *requestContext) renderSecret(title, instructions, value string) error {
	return rc.renderPage("secret", title, secretPage{instructions, value})
}

// newResultRenderer returns a function that calls handle with the request's path, query and form, and renders the result.
func newResultRenderer[In, Out any](name, title string, handle route.Handler[In, Out]) serveFunc {
	return func(rc *requestContext) error {
		out, err := submitForm(rc, handle)
		if err != nil {
			return err
		}
		return rc.renderPage(name, title, out)
	}
}
