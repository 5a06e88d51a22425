package console

import (
	"cmp"
	"slices"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// requestContext is the state of one console request. Templates can use its exported fields and methods.
type requestContext struct {
	*route.Request
	renderer      *Renderer
	choicesByKind map[string][]choice // cache for this request

	nameLookupContext *requestContext // see getNameLookupContext

	Company   identity.Company // zero on a page that belongs to no company
	Companies []identity.Company
}

// submitForm checks the user's permission, and calls handle with the request's path, query and form after applying edits.
func submitForm[In, Out any](rc *requestContext, handle route.Handler[In, Out], edits ...formEdit) (out Out, err error) {
	if err := rc.checkPermission(handle); err != nil {
		return out, err
	}
	in, err := bindRequest[In](rc, edits...)
	if err != nil {
		return out, err
	}
	return handle(rc.Context(), rc.Actor, in)
}

// callService checks the user's permission, validates in, and calls handle.
func callService[In, Out any](rc *requestContext, handle route.Handler[In, Out], in In) (Out, error) {
	return route.Call(rc.Context(), rc.renderer.API, rc.Actor, handle, in)
}

// callIfPermitted is callService for optional page content. It returns the zero value if the user lacks the permission.
func callIfPermitted[In, Out any](rc *requestContext, handle route.Handler[In, Out], in In) (out Out, err error) {
	if rc.checkPermission(handle) != nil {
		return out, nil
	}
	return callService(rc, handle, in)
}

// checkPermission returns the error that the REST route of a service method would return to the user, or nil.
// method is a method value or a method expression.
func (rc *requestContext) checkPermission(method any) error {
	return rc.renderer.API.CheckPermission(rc.Actor, route.GetOperationName(method))
}

// HasPermission reports whether the user is permitted the operation that permissionKey names in operationsByPermissionKey.
func (rc *requestContext) HasPermission(permissionKey string) (bool, error) {
	err := rc.renderer.API.CheckPermission(rc.Actor, operationsByPermissionKey[permissionKey])
	if apierror.From(err) != nil {
		return false, nil
	}
	return err == nil, err
}

// selectCompany sets Company and Actor. In order of precedence it uses the company of the object in the path, the query parameter
// company, and the cookie. console.js adds the parameter to each link and request, so that switching in one tab does not affect another.
func (rc *requestContext) selectCompany() (err error) {
	if rc.Companies, err = callService(rc, rc.renderer.companies.ListCompanies, jsonapi.None{}); err != nil {
		return err
	}
	requestedID, notFoundErr := ids.UUID(rc.Gin.Query("company")), error(access.ErrNotMember)
	if params := rc.Gin.Params; len(params) > 0 {
		if kind, hasOwner := identity.ResourceKinds[params[0].Key]; hasOwner {
			notFoundErr = apierror.NotFound(kind.Name)
			ownerID, err := rc.renderer.authenticator.FindOwningCompany(rc.Context(), kind, params[0].Value)
			if err != nil && !apierror.IsNotFound(err) {
				return err
			}
			requestedID = cmp.Or(ownerID, requestedID)
		}
	}
	cookieCompanyID := ids.UUID(rc.getCookie(companyCookie))
	index := slices.IndexFunc(rc.Companies, func(c identity.Company) bool { return c.ID == cmp.Or(requestedID, cookieCompanyID) })
	if index < 0 && requestedID != "" || len(rc.Companies) == 0 {
		return notFoundErr
	}
	company := rc.Companies[max(index, 0)]
	if rc.Actor, _, err = rc.renderer.authenticator.ResolveMembership(rc.Context(), rc.Actor, company.ID); err != nil {
		return err
	}
	if err := rc.checkPermission(rc.renderer.companies.GetCompany); err != nil {
		return err
	}
	if rc.Company = company; company.ID != cookieCompanyID && !rc.isScriptRequest() {
		rc.setCookie(companyCookie, string(company.ID), companyCookieLifetime)
	}
	return nil
}

// getPathID parses a path parameter as a UUID. An invalid value yields an ID that matches no object.
func (rc *requestContext) getPathID(param string) jsonapi.ByID {
	id, _ := ids.Parse(rc.Gin.Param(param))
	return jsonapi.ByID{ID: id}
}

func (rc *requestContext) GetQueryParam(name string) string { return rc.Gin.Query(name) }

// BuildURL returns the request URL without its cursor, and with the parameter name set to value.
func (rc *requestContext) BuildURL(name string, value any) string {
	query := rc.Gin.Request.URL.Query()
	query.Del("cursor")
	query.Set(name, toText(value))
	return rc.Gin.Request.URL.Path + "?" + query.Encode()
}
