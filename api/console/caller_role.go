package console

import (
	"net/http"
	"slices"
	"strings"

	"toolgate/api/route"
	"toolgate/internal/access"
)

// callerRoleSections are the first path segments of the pages that access.CallerRole can open.
var callerRoleSections = []string{"", "approvals", "news", "invocations", "my-gateways", "my-calls", "my-accounts", "clients", "account"}

// getSection returns the first segment of the request's path.
func (rc *requestContext) getSection() string {
	section, _, _ := strings.Cut(strings.TrimPrefix(rc.Gin.Request.URL.Path, "/"), "/")
	return section
}

// serveForRole calls serve, unless the user has access.CallerRole and requests another page than those in callerRoleSections.
// It does not restrict forms, because each one applies the rule of its service method.
func (rc *requestContext) serveForRole(serve serveFunc) error {
	switch section := rc.getSection(); {
	case !rc.Actor.HasCallerRole() || rc.Gin.Request.Method != http.MethodGet || slices.Contains(callerRoleSections, section):
		return serve(rc)
	case section == "apps": // a call's pages link to its app
		return rc.redirect("/my-accounts?company="+string(rc.Company.ID), "")
	}
	return access.ErrCallerRole
}

// getNameLookupContext returns rc, or for access.CallerRole a copy with a viewer's access, which resolves the IDs on that user's pages to names.
func (rc *requestContext) getNameLookupContext() *requestContext {
	if !rc.Actor.HasCallerRole() {
		return rc
	}
	if rc.nameLookupContext == nil {
		viewer := &route.Request{Gin: rc.Gin, Actor: rc.Actor}
		viewer.Actor.Role = access.Viewer
		rc.nameLookupContext = &requestContext{Request: viewer, renderer: rc.renderer, choicesByKind: map[string][]choice{}, Company: rc.Company}
	}
	return rc.nameLookupContext
}
