package apps

import (
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/management/mcpconfig"
)

// StdioGalleryKey is the ConnectRequest.GalleryKey of an approved stdio command.
const StdioGalleryKey = "stdio"

// BuildTemplate returns the stdio template that runs a config file's local server.
func BuildTemplate(server mcpconfig.Server) catalog.TemplateFields {
	template := catalog.TemplateFields{TemplateID: gateway.DeriveSlug(server.Name), Name: server.Name, Command: server.Command, Args: server.Args, Cwd: server.Cwd}
	for _, variable := range server.Credentials {
		template.EnvKeys = append(template.EnvKeys, variable.GetLabel())
	}
	return template
}
