package console

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"toolgate/api/route"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// importedCommand is what an instance admin reviews before approving the command of a pasted file.
type importedCommand struct {
	catalog.TemplatePreview
	Hash    string // of the template, so that the approval applies only to the command that was shown
	Problem string // set if the command cannot be approved
}

// previewCommand returns nil if server has no command, or if the user may not approve one.
func (h connectHandler) previewCommand(rc *requestContext, server mcpconfig.Server) (*importedCommand, error) {
	if server.Transport != mcpconfig.TransportLocal || rc.checkPermission(h.templates.Create) != nil {
		return nil, nil
	}
	template := apps.BuildTemplate(server)
	preview, err := callService(rc, h.templates.Preview, template)
	if apiErr := apierror.From(err); apiErr != nil {
		return &importedCommand{Problem: apiErr.Error()}, nil
	}
	return &importedCommand{TemplatePreview: preview, Hash: jsonapi.HashContent(template)}, err
}

// connectCommand approves server's command as a new template, and connects it with request. If that fails, it deletes the template.
func (h connectHandler) connectCommand(rc *requestContext, server mcpconfig.Server, request apps.ConnectRequest) (apps.ConnectResult, error) {
	template := apps.BuildTemplate(server)
	if jsonapi.HashContent(template) != rc.getFormValue("_command:"+server.Name) {
		return apps.ConnectResult{}, apierror.Conflict("command_changed",
			"The command differs from the one that was shown. Replace any placeholder in command, args and cwd with its value, and press Find servers again")
	}
	existing, err := callService(rc, h.templates.List, jsonapi.None{})
	if err != nil {
		return apps.ConnectResult{}, err
	}
	// Reusing an ID would change the command of other connections.
	isTaken := func(t catalog.Template) bool { return t.TemplateID == template.TemplateID }
	for baseID, suffix := template.TemplateID, 2; slices.ContainsFunc(existing.Templates, isTaken); suffix++ {
		template.TemplateID = fmt.Sprintf("%s-%d", baseID, suffix)
	}
	if _, err := callService(rc, h.templates.Create, catalog.NewTemplate{TemplateFields: template}); err != nil {
		return apps.ConnectResult{}, err
	}
	request.GalleryKey, request.ConfigValues["templateId"] = apps.StdioGalleryKey, jsonapi.MustMarshal(template.TemplateID)
	connected, err := callService(rc, h.apps.Connect, request)
	if err != nil {
		_, deleteErr := route.Call(context.WithoutCancel(rc.Context()), rc.renderer.API, rc.Actor, h.templates.Delete, catalog.TemplateRef{TemplateID: template.TemplateID})
		return connected, errors.Join(err, deleteErr)
	}
	return connected, nil
}
