package console

import (
	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

type runtimeHandler struct {
	runtimes  *runtimes.Service
	templates *catalog.Templates
}

func (h runtimeHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/runtimes", h.showRuntimes),
		newAction("/runtimes/slots/{slotId}/stop", h.runtimes.StopSlot, "Process stopped"),
		newActionFunc("/runtimes/slots/{slotId}/restart", h.runtimes.RestartSlot, reportRestart),
		newPost("/runtimes/commands", h.approveCommand),
		newAction("/runtimes/commands/{templateId}/disable", h.templates.Disable, "Command withdrawn"),
	}
}

// reportRestart reports the state of the new process, which may have failed to start.
func reportRestart(rc *requestContext, slot runtimes.Slot) error {
	switch slot.Status {
	case connectors.SlotIdle, connectors.SlotRunning:
		return rc.redirect("", "Process restarted")
	case connectors.SlotStarting:
		return rc.redirect("", "The process is still starting")
	}
	cause := "Its status is " + slot.Status
	if slot.Status == connectors.SlotFailed && slot.LastError != nil {
		cause = *slot.LastError
	}
	return apierror.New(apierror.KindUpstream, connectors.CodeRuntimeUnavailable, "The process did not restart. %s", cause)
}

// approveCommand renders a template's sandbox grants if the form has _preview, and otherwise creates the template.
func (h runtimeHandler) approveCommand(rc *requestContext) error {
	form, err := rc.parseForm()
	if err != nil {
		return err
	}
	if form.Has("_preview") {
		return newResultRenderer("command-preview", "Approve a command", h.templates.Preview)(rc)
	}
	if _, err := submitForm(rc, h.templates.Create); err != nil {
		return err
	}
	return rc.redirect("", "Command approved")
}

type runtimesPage struct {
	Slots  []runtimes.Slot
	Health runtimes.Health
	catalog.TemplateList
}

func (h runtimeHandler) showRuntimes(rc *requestContext) (err error) {
	var page runtimesPage
	if page.Slots, err = callService(rc, h.runtimes.ListSlots, jsonapi.None{}); err != nil {
		return err
	}
	if page.Health, err = callService(rc, h.runtimes.GetHealth, jsonapi.None{}); err != nil {
		return err
	}
	if page.TemplateList, err = callIfPermitted(rc, h.templates.List, jsonapi.None{}); err != nil {
		return err
	}
	return rc.renderPage("runtimes", "Runtimes", page)
}
