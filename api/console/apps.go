package console

import (
	"encoding/json/v2"
	"slices"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/alerts"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const appPath = "/apps/{connectionId}"

type appHandler struct {
	catalog catalog.Services
	alerts  *alerts.Service
}

func (h appHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/apps", h.showApps),
		newAppTab(h.catalog, "", "app-tools", h.loadToolsTab),
		newAppTab(h.catalog, "/settings", "app-settings", func(rc *requestContext, view appView) (any, error) {
			return callService(rc, h.catalog.Connections.ListDependents, jsonapi.ByID{ID: view.ID})
		}),
		newAction(appPath+"/settings", h.catalog.Connections.Update, "App saved", setBlankConfig),
		newAction(appPath+"/reconnect", h.catalog.Syncer.Reconnect, "Reconnected"),
		newActionFunc(appPath+"/refresh", h.catalog.Syncer.Refresh, func(rc *requestContext, out catalog.RefreshResult) error {
			return rc.redirect("", "Found "+formatCount(out.DiscoveredCount, "tool")+": "+formatNumber(out.PendingReviewCount)+" new, "+formatNumber(out.QuarantinedCount)+" changed")
		}),
		newRedirectAction(appPath+"/archive", h.catalog.Connections.Archive, "/apps", "App archived"),
		newAction("/tools/{catalogEntryId}/review", h.catalog.Entries.Review, "Review saved"),
	}
}

// appView is a connection and the data that all of its tabs share. TabData is specific to Tab.
type appView struct {
	catalog.Connection
	appState
	ToolCount  int
	Alerts     []alertView
	Identities catalog.GrantList
	Tab        string
	TabData    any
}

// GetSessionScope returns the sessionScope of an MCP connection, or "" for a transport that has no sessions.
func (view appView) GetSessionScope() string {
	if view.Transport != "remote_http" && view.Transport != "local_stdio" {
		return ""
	}
	var settings connectors.SessionSettings
	_ = json.Unmarshal(view.Config, &settings) // the config was validated when it was saved
	return settings.GetScope()
}

func (h appHandler) showApps(rc *requestContext) error {
	list, err := callService(rc, h.catalog.Connections.List, jsonapi.Paging{})
	if err != nil {
		return err
	}
	alerts, err := listAlerts(rc, h.alerts)
	if err != nil {
		return err
	}
	snap, err := rc.loadSnapshot()
	if err != nil {
		return err
	}
	var views []appView
	for _, connection := range list.Connections {
		if source := snap.Catalog.FindConnection(connection.ID); source != nil && connection.Status != "archived" {
			views = append(views, appView{
				Connection: connection, appState: getAppState(connection, source), ToolCount: len(omitRemovedTools(source.Tools)),
				Alerts: slices.DeleteFunc(slices.Clone(alerts), func(alert alertView) bool { return alert.ConnectionID != connection.ID }),
			})
		}
	}
	return rc.renderPage("apps", "Apps", paginate(rc, views, func(view appView) ids.UUID { return view.ID }))
}

// setBlankConfig submits a blank configuration as an empty object, because an omitted field would retain the stored value.
func setBlankConfig(rc *requestContext, form formFields) error {
	if rc.hasFormValue("config:json") && form["config"] == nil {
		form["config"] = formFields{}
	}
	return nil
}

func omitRemovedTools(tools []*catalog.Tool) []*catalog.Tool {
	return slices.DeleteFunc(slices.Clone(tools), func(t *catalog.Tool) bool { return t.Removed })
}

// newAppTab returns the endpoint of one tab of an app. loadTabData supplies appView.TabData, and templateName renders it.
func newAppTab(services catalog.Services, tab, templateName string, loadTabData func(*requestContext, appView) (any, error)) endpoint {
	return newPage(appPath+tab, func(rc *requestContext) error {
		found, err := callService(rc, services.Connections.Get, rc.getPathID("connectionId"))
		if err != nil {
			return err
		}
		snap, err := rc.loadSnapshot()
		if err != nil {
			return err
		}
		view := appView{Connection: found.Connection, appState: getAppState(found.Connection, snap.Catalog.FindConnection(found.ID)), Tab: tab}
		// If the user may not list grants, view.Identities is empty and all of its capabilities are false.
		view.Identities, err = callService(rc, services.Grants.List, catalog.ConnectionPageRequest{ByID: rc.getPathID("connectionId")})
		if err != nil && (apierror.From(err) == nil || tab == "/identities") {
			return err
		}
		if view.TabData, err = loadTabData(rc, view); err != nil {
			return err
		}
		return rc.renderPage(templateName, view.Name, view)
	})
}

type toolsTab struct {
	rowPage[catalog.Entry]
	ToReview         []catalog.Entry // up to rowsPerPage new or changed tools
	ReviewCount      int
	NonToolCount     int
	HasNonToolReview bool
	NonTools         []catalog.Entry // up to rowsPerPage instructions, resources and prompts, those that await review first
}

func (h appHandler) loadToolsTab(rc *requestContext, _ appView) (any, error) {
	list, err := callService(rc, h.catalog.Entries.List, catalog.ConnectionPageRequest{ByID: rc.getPathID("connectionId")})
	var tab toolsTab
	var found, reviewedNonTools []catalog.Entry
	for _, entry := range list.Catalog {
		if entry.RemovedAt != nil || !rc.matchesSearch(entry.Name, entry.Description) {
			continue
		}
		switch needsReview := entry.Change != nil || entry.PendingReviewSince != nil; {
		case entry.IsTool() && needsReview:
			found, tab.ToReview = append(found, entry), append(tab.ToReview, entry)
		case entry.IsTool():
			found = append(found, entry)
		case needsReview:
			tab.NonTools, tab.HasNonToolReview = append(tab.NonTools, entry), true
		default:
			reviewedNonTools = append(reviewedNonTools, entry)
		}
	}
	tab.NonTools = append(tab.NonTools, reviewedNonTools...)
	tab.NonToolCount, tab.NonTools = len(tab.NonTools), tab.NonTools[:min(len(tab.NonTools), rowsPerPage)]
	tab.ReviewCount, tab.ToReview = len(tab.ToReview), tab.ToReview[:min(len(tab.ToReview), rowsPerPage)]
	tab.rowPage = paginate(rc, found, func(e catalog.Entry) ids.UUID { return e.ID })
	return tab, err
}

// appState is the displayed status of an app. Explanation is set if calls are denied for a reason other than the connection's own status.
type appState struct{ State, Explanation string }

// getAppState derives the state from source, the compiled connection that calls use. source may be nil.
func getAppState(c catalog.Connection, source *catalog.CompiledConnection) appState {
	switch {
	case c.Status != "active":
		return appState{State: c.Status}
	case !c.Enabled || source == nil:
		return appState{State: "disabled"}
	case source.GetConfigError() != nil:
		state := appState{"invalid_config", "Every call is denied. " + source.GetConfigError().Error() + "."}
		if cause := apierror.From(source.GetConfigError()); cause != nil && cause.Code == "local_stdio_template_invalid" {
			state.State, state.Explanation = "command_withdrawn", state.Explanation+" An instance admin can approve it again under Runtimes."
		}
		return state
	case source.Disabled:
		return appState{"disabled", "Every call is denied, because the app's application is not active."}
	case !source.HasUsableAccount():
		return appState{"no_identity", "Every call is denied, because the app has no usable identity. Add one under Identities, or reconnect under Settings."}
	case getColorClass(c.HealthStatus) == "negative":
		return appState{State: c.HealthStatus}
	default:
		return appState{State: "active"}
	}
}

func (rc *requestContext) IsArchivedApp(connectionID ids.UUID) (bool, error) {
	apps, err := rc.ListAllChoices("connection")
	return slices.ContainsFunc(apps, func(app choice) bool { return app.ID == connectionID && app.IsInactive }), err
}

// IsEmptyProfile reports whether the profile is inactive, or allows no tool of an unarchived app.
func (rc *requestContext) IsEmptyProfile(profileID ids.UUID) (bool, error) {
	profiles, err := rc.ListAllChoices("profile")
	return slices.ContainsFunc(profiles, func(profile choice) bool { return profile.ID == profileID && profile.IsEmpty }), err
}
