// Package sessions serves the session entry point: an agent with a session token lists tools and calls them synchronously.
package sessions

import (
	"errors"
	"net/http"
	"slices"

	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/execution/session"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

var errNoToken = apierror.New(apierror.KindUnauthenticated, "session_token_required", "Tool gateway session token is required")

// Handler serves the session routes.
type Handler struct{ Sessions *session.Service }

// ListRoutes returns the routes that create, revoke and use a session.
func (h *Handler) ListRoutes() []route.Route {
	const sessionsPath = "/api/tool-gateway/sessions"
	ownerRule, sessionRule := access.Admin.AllowAgents(), access.Session
	call := route.Raw(http.MethodPost, session.CallPath, sessionRule, "Call a tool", h.callTool).WithErrorWriter(writeCallError)
	list := route.Raw(http.MethodGet, session.ToolsPath, sessionRule, "List the tools that a session may call", h.listTools)
	return []route.Route{
		route.Custom[session.NewSession, session.Created](http.MethodPost, sessionsPath, ownerRule, "Open a session for a run", http.StatusCreated, h.createSession).
			WithCompanyInRequest().WithErrorWriter(writeCreateError),
		route.Post(sessionsPath+"/{sessionId}/revoke", ownerRule, "Revoke a session", h.Sessions.Revoke),
		route.WithBodyTypes[struct{}, []session.Tool](list),
		route.WithBodyTypes[session.Call, Completed](call),
	}
}

func (h *Handler) createSession(r *route.Request, in session.NewSession) (err error) {
	if runHeader := r.Gin.GetHeader(route.RunHeader); runHeader != "" && in.RunID == "" {
		if in.RunID, err = ids.Parse(runHeader); err != nil {
			return apierror.InvalidField(route.RunHeader, err.Error())
		}
	}
	created, err := h.Sessions.Create(r.Context(), r.Actor, in)
	if err != nil {
		return err
	}
	return r.WriteJSON(http.StatusCreated, created)
}

func writeCreateError(c *gin.Context, apiErr *apierror.Error) {
	if apiErr == route.ErrNoCompany {
		apiErr = session.ErrIDsRequired
	}
	route.WriteRESTError(c, apiErr)
}

// authenticate verifies the session token, and audits the rejection of an expired or revoked one. --max-auth-failures bounds those events.
func (h *Handler) authenticate(r *route.Request) error {
	token := r.Gin.GetHeader(route.SessionHeader)
	if token == "" {
		return errNoToken
	}
	err := r.Authenticate(token, access.SessionToken)
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Kind == apierror.KindUnauthenticated && r.Actor.CompanyID != "" {
		return errors.Join(err, h.Sessions.RecordRejection(r.Context(), r.Actor, apiErr.Code))
	}
	return err
}

func (h *Handler) listTools(r *route.Request) error {
	if err := h.authenticate(r); err != nil {
		return err
	}
	tools, err := h.Sessions.ListTools(r.Context(), r.Actor)
	if err != nil {
		return err
	}
	return r.WriteJSON(http.StatusOK, tools)
}

func (h *Handler) callTool(r *route.Request) error {
	if err := h.authenticate(r); err != nil {
		return err
	}
	in, err := route.Bind[session.Call](r)
	if invalid := apierror.From(err); invalid != nil && slices.ContainsFunc(invalid.Issues, isMissingToolIssue) {
		return session.ErrToolRequired
	} else if err != nil {
		return err
	}
	if in.IdempotencyKey, err = r.GetIdempotencyKey(in.IdempotencyKey); err != nil {
		return err
	}
	handle, tool, err := h.Sessions.Call(r.Context(), r.Actor, in)
	if err != nil {
		return err
	}
	defer handle.Close()
	if result := session.BuildResult(handle, tool.Connection.Kind); result != nil {
		return r.WriteCallResult(handle, http.StatusOK, newCompletedResponse(handle, in.Tool, result))
	}
	status, retryAfter, body := newCallErrorResponse(handle, in.Tool)
	route.SetRetryAfter(r.Gin, retryAfter)
	return r.WriteCallResult(handle, status, body)
}

func isMissingToolIssue(issue apierror.Issue) bool {
	return slices.Equal(issue.Path, []string{"tool"}) && issue.Code != "max"
}
