package apps

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"toolgate/connectors/openapi"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// ConnectionIDPlaceholder in ConnectRequest.ReturnTo is replaced with the new connection's ID.
const ConnectionIDPlaceholder = "{connectionId}"

// MCPLink is the ConnectRequest.LinkKind of a link that is known to be an MCP server, as in a client's config file.
const MCPLink = "mcp"

// ConnectRequest is the input of Connect. It identifies the app by GalleryKey, by Link, or by both.
type ConnectRequest struct {
	GalleryKey    string   `json:"galleryKey"`
	Link          string   `json:"link" validate:"required_without=GalleryKey,omitempty,max=8000,http_url"`
	LinkKind      string   `json:"linkKind" validate:"omitempty,oneof=auto mcp"` // mcp skips the detection of other kinds of server
	Name          string   `json:"name" validate:"omitempty,name"`
	ApplicationID ids.UUID `json:"applicationId"`
	MethodKey     string   `json:"connectionMethodKey"`
	AuthMode      string   `json:"authMode" validate:"omitempty,oneof=auto none bearer custom_headers oauth"`
	// CredentialValues are keyed by location: credentials.authorization (a bearer token), headers.<Name>, query.<name> or env.<KEY>.
	CredentialValues map[string]string         `json:"credentialValues" validate:"max=50,dive,notblank,max=65536"`
	ConfigValues     map[string]jsontext.Value `json:"configValues"`
	OAuthClient      *OAuthClient              `json:"oauthClient"`
	ReturnTo         string                    `json:"returnTo"` // local URL to redirect to after OAuth authorization; may contain ConnectionIDPlaceholder
	// GrantKind selects the grant that OAuth authorization creates: organization (the default) or user.
	GrantKind string `json:"grantKind" validate:"omitempty,oneof=organization user"`

	linkHadSecret bool
}

// OAuthClient is a client that was registered with the provider manually.
type OAuthClient struct {
	ClientID     string `json:"clientId" validate:"notblank,max=2000"`
	ClientSecret string `json:"clientSecret" validate:"max=65536"`
}

// ConnectResult is a new connection. Agents cannot use it until Finish is called.
type ConnectResult struct {
	ConnectionID ids.UUID `json:"connectionId"`
	catalog.SetupResult
	Actions           Actions               `json:"actions"`
	SuggestedDefaults Defaults              `json:"suggestedDefaults"`
	Auth              *PendingAuthorization `json:"auth"`
}

// PendingAuthorization is the URL at which a user must authorize the connection before it can be used.
type PendingAuthorization struct {
	Kind     string `json:"kind"`
	StartURL string `json:"startUrl"`
}

// Actions partitions a connection's tools into read-only tools and the rest.
type Actions struct {
	ReadOnly       []Action `json:"readOnly"`
	CanMakeChanges []Action `json:"canMakeChanges"`
}

// Action is the summary of a tool.
type Action struct {
	CatalogEntryID ids.UUID `json:"catalogEntryId"`
	ToolName       string   `json:"toolName"`
	RiskLevel      string   `json:"riskLevel"`
}

// Connect lists the upstream's tools, and then stores the secrets, application, connection and catalog in one transaction.
// If the tools can be listed only after the connection is saved, it saves first, and discards the connection on failure.
func (s *Service) Connect(ctx context.Context, actor access.Actor, in ConnectRequest) (out ConnectResult, err error) {
	if err := RequireEnabled(ctx, s.Pool); err != nil {
		return out, err
	}
	in = in.extractSecrets()
	var plan connectionPlan
	switch in.GalleryKey {
	case "":
		plan, err = s.detectAndPlan(ctx, actor, in)
	case "mcp":
		plan, err = s.planMCPServer(ctx, actor, in)
	default:
		plan, err = s.planConnection(ctx, actor, in, nil)
	}
	if err != nil {
		return out, err
	}
	if out.SetupResult, err = s.Catalog.Connections.SaveSetup(ctx, actor, plan.Setup); err != nil {
		return out, err
	}
	if c := out.Connection; !plan.CanTestBeforeSave() {
		if err := s.initializeConnection(ctx, actor, plan, in.ReturnTo, &out); err != nil {
			return ConnectResult{}, errors.Join(err, s.Catalog.Connections.DiscardSetup(context.WithoutCancel(ctx), actor, plan.Setup, c))
		}
	}
	out.ConnectionID, out.Actions, out.SuggestedDefaults = out.Connection.ID, groupActions(catalog.FilterTools(out.Catalog)), defaults
	return out, nil
}

// connectionPlan is a validated connection that has not been saved.
type connectionPlan struct {
	catalog.Setup
	needsConsent  bool
	oauthEvidence oauthEvidence
}

// initializeConnection starts the OAuth authorization of a saved connection, or lists its tools if it needs no consent.
func (s *Service) initializeConnection(ctx context.Context, actor access.Actor, plan connectionPlan, returnTo string, out *ConnectResult) (err error) {
	id := jsonapi.ByID{ID: out.Connection.ID}
	if plan.needsConsent {
		returnTo = strings.ReplaceAll(returnTo, ConnectionIDPlaceholder, string(id.ID))
		started, err := s.OAuth.Start(ctx, actor, oauthclient.NewAuthorization{ByID: id, AuthorizationOptions: oauthclient.AuthorizationOptions{ReturnTo: returnTo}})
		out.Auth = &PendingAuthorization{Kind: authOAuth, StartURL: started.AuthorizationURL}
		return plan.oauthEvidence.explainError(err)
	}
	refreshed, err := s.Catalog.Syncer.Refresh(ctx, actor, id)
	out.Connection, out.Catalog = refreshed.Connection, refreshed.Catalog
	return err
}

// planConnection builds the plan for a gallery app, and lists its tools if that is possible before saving.
// fetchedBody is the response body of in.Link, or nil if it has not been fetched.
func (s *Service) planConnection(ctx context.Context, actor access.Actor, in ConnectRequest, fetchedBody []byte) (plan connectionPlan, err error) {
	app, err := findApp(in.GalleryKey)
	if err != nil {
		return plan, err
	}
	method, err := in.selectAuthMethod(app)
	if err != nil {
		return plan, err
	}
	if plan.Setup, err = in.newSetup(app.Transport); err != nil {
		return plan, err
	}
	config, err := in.buildConfig(app)
	if err != nil {
		return plan, err
	}
	if app.Transport == openapi.Transport {
		if in.Link, err = s.resolveBaseURL(ctx, in, config, fetchedBody, method); err != nil { // the default name derives from the API's host
			return plan, err
		}
		config["baseUrl"] = jsonapi.MustMarshal(in.Link)
	}
	if method.AuthKind == authOAuth {
		if config["oauth"], err = s.configureOAuth(ctx, in, &plan, method, config); err != nil {
			return plan, err
		}
	}
	if plan.Name == "" {
		if plan.Name, err = s.findUnusedName(ctx, actor, in.getDefaultName(app)); err != nil {
			return plan, err
		}
	}
	plan.Config = jsonapi.MustMarshal(config)
	if plan.ExtractURLCredentials(); app.Transport == openapi.Transport {
		err = s.locateToken(ctx, in, &plan)
	}
	if err == nil && plan.CanTestBeforeSave() {
		err = s.Catalog.Syncer.TestSetup(ctx, actor, &plan.Setup)
	}
	return plan, err
}

func groupActions(entries []catalog.Entry) (actions Actions) {
	for _, e := range entries {
		action := Action{e.ID, e.Name, string(e.RiskLevel)}
		if e.IsReadOnly {
			actions.ReadOnly = append(actions.ReadOnly, action)
		} else {
			actions.CanMakeChanges = append(actions.CanMakeChanges, action)
		}
	}
	return actions
}

// buildConfig merges in.Link, in.ConfigValues and app.Config, whose keys the request cannot override.
func (in ConnectRequest) buildConfig(app App) (map[string]jsontext.Value, error) {
	config := map[string]jsontext.Value{}
	if index := slices.IndexFunc(app.ConfigFields, func(f ConfigField) bool { return f.Link }); in.Link != "" && index < 0 {
		return nil, apierror.InvalidField("link", "cannot be used with "+app.Name)
	} else if in.Link != "" {
		config[app.ConfigFields[index].Key] = jsonapi.MustMarshal(in.Link)
	}
	for key, value := range in.ConfigValues {
		if app.Config[key] != nil {
			return nil, apierror.InvalidField("configValues."+key, "is fixed for "+app.Name)
		}
		if !jsonapi.IsNull(value) && string(value) != `""` { // a form submits an empty field as ""
			config[key] = value
		}
	}
	maps.Copy(config, app.Config)
	for _, field := range app.ConfigFields {
		switch value := config[field.Key]; {
		case value == nil && field.Required:
			return nil, apierror.InvalidField("configValues."+field.Key, "is required")
		case field.Type == "list" && value.Kind() == '"':
			config[field.Key] = jsonapi.MustMarshal(strings.Fields(jsonapi.GetString(value)))
		}
	}
	return config, nil
}

// getDefaultName returns app.Name or, for a generic app, the first distinctive label of the host: linear for mcp.linear.app.
func (in ConnectRequest) getDefaultName(app App) string {
	link, err := url.Parse(in.Link)
	if err != nil || !app.Generic || app.Key == "sheets" {
		return app.Name
	}
	if _, err := netip.ParseAddr(link.Hostname()); err == nil {
		return app.Name
	}
	labels := strings.Split(link.Hostname(), ".")
	index := slices.IndexFunc(labels, func(label string) bool { return !slices.Contains([]string{"www", "api", "mcp", "localhost"}, label) })
	if index < 0 {
		return app.Name
	}
	return cmp.Or(labels[index], app.Name)
}

// findUnusedName returns base, with a numeric suffix if an unarchived application has that name.
func (s *Service) findUnusedName(ctx context.Context, actor access.Actor, base string) (string, error) {
	return db.FindUnusedName(ctx, s.Pool, actor.CompanyID, base, " ", `SELECT name FROM applications WHERE company_id = $1 AND status <> 'archived'`)
}
