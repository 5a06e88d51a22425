package console

import (
	"encoding/json/v2"
	"time"

	"toolgate/internal/execution/invocation"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/temporalconn"
)

type invocationHandler struct {
	invocations *invocation.Store
	reporting   *reporting.Service
}

func (h invocationHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/my-calls", newResultRenderer("my-calls", "My calls", h.reporting.ListOwnCalls)),
		newPage("/invocations/{invocationId}", h.showTimeline),
		newAction("/invocations/{invocationId}/resolve", h.invocations.ResolveOutcome, "Outcome recorded"),
	}
}

// timelineEvent is one event of a call, with the details that a timeline shows.
type timelineEvent struct {
	reporting.Event
	Elapsed      time.Duration // since the call was admitted
	DetailFields struct {
		Explanation  string          `json:"explanation"`
		ErrorMessage string          `json:"errorMessage"`
		LatencyMs    *int            `json:"latencyMs"`
		Resolution   string          `json:"finding"`
		Note         string          `json:"note"`
		Changes      []redact.Change `json:"changes"`
		EntryPoint   string          `json:"door"`
		RiskLevel    string          `json:"riskLevel"`

		FilterReport invocation.FilterReport `json:"resultFilters"`
	}
}

type timelinePage struct {
	reporting.Timeline
	EventViews   []timelineEvent
	IsUnresolved bool
	WorkflowURL  string
}

// showTimeline requires the same permission as the list of the user's own calls. GetTimeline decides which calls the user can see.
func (h invocationHandler) showTimeline(rc *requestContext) error {
	if err := rc.checkPermission(h.reporting.ListOwnCalls); err != nil {
		return err
	}
	timeline, err := h.reporting.GetTimeline(rc.Context(), rc.Actor, rc.Gin.Param("invocationId"))
	if err != nil {
		return err
	}
	page := timelinePage{Timeline: timeline, WorkflowURL: "/temporal/namespaces/" + temporalconn.DefaultNamespace + "/workflows/" + timeline.ID}
	for _, event := range timeline.Events {
		view := timelineEvent{Event: event, Elapsed: max(event.CreatedAt.Sub(timeline.CreatedAt), 0)}
		if err := json.Unmarshal(event.Details, &view.DetailFields); err != nil {
			return err
		}
		page.EventViews = append(page.EventViews, view)
	}
	page.IsUnresolved = timeline.GetDisplayStatus() == invocation.CodeOutcomeUnknown
	return rc.renderPage("invocation", "Call to "+timeline.ToolName, page)
}
