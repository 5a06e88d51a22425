package hooks

import (
	"net/http"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/execution/clienthook"
	"toolgate/internal/platform/apierror"
)

// outputHeader marks a response as the output of a hook, so that `toolgate hook` never passes a call because another server returned 200.
const outputHeader = "Toolgate-Hook-Output"

// ClientEvent is a coding agent's hook event, with the settings of `toolgate hook` in the query.
type ClientEvent struct {
	clienthook.Options
	clienthook.Event
}

func (h *Handler) newClientEventRoute() route.Route {
	return route.WithBodyTypes[ClientEvent, clienthook.Output](
		route.Raw(http.MethodPost, "/hooks/v1/client-events", access.Agent, "Authorize a coding agent's own tool call, or record its outcome", h.handleClientEvent))
}

// handleClientEvent decodes the body itself, because a client's event has members that Toolgate does not know.
func (h *Handler) handleClientEvent(r *route.Request) error {
	body, err := r.GetBody()
	if err != nil {
		return err
	}
	event, err := clienthook.ParseEvent(body)
	if err != nil {
		return apierror.BadRequest("The hook's input is not a valid event")
	}
	options, err := route.BindFrom[clienthook.Options](r, []byte("{}"))
	if err != nil {
		return err
	}
	service := clienthook.Service{Snapshots: h.Snapshots, Invocations: h.Invocations}
	output, err := service.HandleEvent(r.Context(), r.Actor, options, event)
	if err != nil {
		return err
	}
	r.Gin.Header(outputHeader, "1")
	return r.WriteJSON(http.StatusOK, output)
}
