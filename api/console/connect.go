package console

import (
	"cmp"
	"slices"
	"strings"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/apps"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// connectedPath is both a route pattern and the returnTo of a new connection, whose ID replaces the placeholder.
const connectedPath = "/apps/" + apps.ConnectionIDPlaceholder + "/connected"

type connectHandler struct {
	apps        *apps.Service
	connections *catalog.Connections
	templates   *catalog.Templates
}

func (h connectHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/apps/new", newResultRenderer("connect", "Connect an app", h.apps.ListGallery)),
		newPage("/apps/new/{galleryKey}", newResultRenderer("connect-app", "Connect an app", h.apps.GetPreflight)),
		newActionFunc("/apps/connect", h.apps.Connect, (*requestContext).redirectAfterConnect, completeConnectForm),
		newPage(connectedPath, h.redirectAfterAuthorization),
		newPost("/apps/import", h.importConfig),
	}
}

// completeConnectForm sets returnTo, and adds the credential whose header or variable name the user entered.
func completeConnectForm(rc *requestContext, form formFields) error {
	if name := strings.TrimSpace(rc.getFormValue("_name")); name != "" {
		form.set([]string{"credentialValues", rc.getFormValue("_location") + "." + name}, rc.getFormValue("_value"))
	}
	form["returnTo"] = connectedPath
	return nil
}

// redirectAfterConnect redirects to the OAuth provider if the app needs authorization, and otherwise to its Access page.
func (rc *requestContext) redirectAfterConnect(connected apps.ConnectResult) error {
	if connected.Auth != nil {
		return rc.redirect(connected.Auth.StartURL, "")
	}
	return rc.redirect("/apps/"+string(connected.ConnectionID)+"/access", "Connected, with "+formatCount(len(catalog.FilterTools(connected.Catalog)), "tool"))
}

// redirectAfterAuthorization redirects to the Access page of the app that was just authorized.
func (h connectHandler) redirectAfterAuthorization(rc *requestContext) error {
	connection, err := callService(rc, h.connections.Get, rc.getPathID("connectionId"))
	if err != nil {
		return err
	}
	return rc.redirect("/apps/"+string(connection.ID)+"/access", "Signed in to "+connection.Name)
}

// importedServer is one server of a pasted file. It contains no secrets; the browser resubmits the file to connect a server.
type importedServer struct {
	apps.Draft
	Placeholders []string
	AppName      string           // the name for the new app
	ConnectionID ids.UUID         // of the app with that name, if that app has this server's URL or command
	NameConflict bool             // an app with that name has another URL or command
	Command      *importedCommand // set if the user may approve the server's command
}

// importConfig previews a pasted file, after connecting the server that _server names, if it names one.
func (h connectHandler) importConfig(rc *requestContext) error {
	preview, err := submitForm(rc, h.apps.ImportJSON)
	if err != nil {
		return err
	}
	file := []byte(rc.getFormValue("mcpJson"))
	if name := rc.getFormValue("_server"); name != "" {
		connected, err := h.connectImported(rc, file, name)
		if err != nil {
			return err
		}
		if len(preview.Drafts) == 1 || connected.Auth != nil {
			return rc.redirectAfterConnect(connected)
		}
	}
	servers, err := mcpconfig.Parse(file, nil)
	if err != nil {
		return err
	}
	existing, err := callService(rc, h.connections.List, jsonapi.Paging{})
	if err != nil {
		return err
	}
	approved, err := callIfPermitted(rc, h.templates.List, jsonapi.None{})
	if err != nil {
		return err
	}
	imported := make([]importedServer, len(preview.Drafts))
	for i, draft := range preview.Drafts { // preview.Drafts and servers are both sorted by name
		server := importedServer{Draft: draft, AppName: rc.getImportName(draft.Name)}
		for _, unresolved := range servers[i].Unresolved {
			server.Placeholders = append(server.Placeholders, mcpconfig.GetPlaceholderName(unresolved))
		}
		for _, connection := range existing.Connections {
			if connection.Name == server.AppName && connection.Status != "archived" && server.ConnectionID == "" {
				if server.NameConflict = !isSameServer(servers[i], connection, approved.Templates); !server.NameConflict {
					server.ConnectionID = connection.ID
				}
			}
		}
		if server.Command, err = h.previewCommand(rc, servers[i]); err != nil {
			return err
		}
		imported[i] = server
	}
	return rc.renderPage("imported", "Servers in the file", imported)
}

// getImportName returns the app name that was entered for a server, or else the server's own name.
func (rc *requestContext) getImportName(serverName string) string {
	return cmp.Or(strings.TrimSpace(rc.getFormValue("_appName:"+serverName)), serverName)
}

// isSameServer reports whether the connection has the server's URL or command. A URL is compared up to its first placeholder.
func isSameServer(server mcpconfig.Server, connection catalog.Connection, templates []catalog.Template) bool {
	config := parseObjectMembers(connection.Config)
	if server.Transport != mcpconfig.TransportRemote {
		return slices.ContainsFunc(templates, func(t catalog.Template) bool {
			return t.TemplateID == jsonapi.GetString(config["templateId"]) && t.Command == server.Command && slices.Equal(t.Args, server.Args)
		})
	}
	serverURL, _ := mcpconfig.SplitURL(server.URL)
	prefix, _, hasPlaceholder := strings.Cut(serverURL, "${")
	connectionURL := jsonapi.GetString(config["url"])
	return connectionURL == serverURL || hasPlaceholder && prefix != "" && strings.HasPrefix(connectionURL, prefix)
}

func (h connectHandler) connectImported(rc *requestContext, file []byte, name string) (apps.ConnectResult, error) {
	servers, err := mcpconfig.Parse(file, func(placeholder string) (string, bool) {
		value := rc.getFormValue("_" + name + "/" + placeholder)
		return value, value != ""
	})
	if err != nil {
		return apps.ConnectResult{}, err
	}
	index, err := findIndex(servers, "Server", func(s mcpconfig.Server) bool { return s.Name == name && s.Transport != "" })
	if err != nil {
		return apps.ConnectResult{}, err
	}
	if missing := servers[index].Unresolved; len(missing) > 0 {
		return apps.ConnectResult{}, apierror.BadRequest("%s needs a value for %s", name, strings.Join(missing, ", "))
	}
	in := apps.ConnectRequest{Name: rc.getImportName(name), Link: servers[index].URL, LinkKind: apps.MCPLink, ReturnTo: connectedPath}
	in.CredentialValues, in.ConfigValues = servers[index].SplitValues()
	if servers[index].Transport == mcpconfig.TransportLocal {
		return h.connectCommand(rc, servers[index], in)
	}
	return callService(rc, h.apps.Connect, in)
}
