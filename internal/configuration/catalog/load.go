package catalog

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"toolgate/connectors"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// Loader opens and validates connections with their connectors, and compiles a company's Catalog.
type Loader struct{ kinds connectors.Registry }

// Catalog is an immutable index of a company's connections and tools at one config version.
type Catalog struct {
	Tools   []*Tool // includes disabled and removed entries; sorted by GatewayName
	Entries []*Tool // Tools, and the entries of the other kinds

	connections            map[ids.UUID]*CompiledConnection
	byEntry                map[ids.UUID]*Tool
	byScope, byGatewayName map[string]*Tool
	byBareName             map[string][]*Tool
	byKind                 map[connectors.EntryKind][]*Tool
	shortNames             sync.Map // a maximum length to *ShortNames
	viewToolsByName        func() map[string][]*Tool
	inventory              func() *policy.Inventory
}

// FindByEntryID returns the entry of any kind with this ID, or nil. The other Find methods return only tools.
func (c *Catalog) FindByEntryID(id ids.UUID) *Tool { return c.byEntry[id] }

// FindByScope returns the tool whose scope is "<connection key>.<tool name>", or nil.
func (c *Catalog) FindByScope(scope string) *Tool { return c.byScope[scope] }

// FindByGatewayName returns the tool with this exposed name, or nil.
func (c *Catalog) FindByGatewayName(name string) *Tool { return c.byGatewayName[name] }

// IsGatewayToolName reports whether name is the exposed name of a tool, or that of the wait tool.
func (c *Catalog) IsGatewayToolName(name string) bool {
	return c.byGatewayName[name] != nil || name == waitToolName
}

// FindByBareName returns the tools whose BareName is name.
func (c *Catalog) FindByBareName(name string) []*Tool { return c.byBareName[name] }

// GetInventory returns the tools of unarchived connections, indexed for computing profile coverage. It is built on first use.
func (c *Catalog) GetInventory() *policy.Inventory { return c.inventory() }

// FindConnection returns a connection, or nil.
func (c *Catalog) FindConnection(connectionID ids.UUID) *CompiledConnection {
	return c.connections[connectionID]
}

// ListConnections returns every connection, oldest first.
func (c *Catalog) ListConnections() []*CompiledConnection {
	return slices.SortedFunc(maps.Values(c.connections), func(a, b *CompiledConnection) int { return cmp.Compare(a.ID, b.ID) })
}

// CompiledConnection is a connection with its opened upstream, accounts and tools.
type CompiledConnection struct {
	ID, ApplicationID          ids.UUID
	Name, Key, ApplicationName string
	Kind                       connectors.Kind
	Upstream                   connectors.Upstream // nil if the stored config is invalid; the tools are then Disabled
	Timeout                    time.Duration       // the config's timeoutMs, or 0
	OAuth                      *OAuth              // nil unless Toolgate obtains OAuth tokens for the connection
	Disabled, Archived         bool
	Installs                   *policy.Installs
	Tools                      []*Tool
	Resources                  *Tool    // nil unless the upstream currently declares resources
	URISchemes                 []string // the schemes of Resources at the last refresh
	HasAppTools                bool     // a listed tool has AppMetadata.IsAppTool
	OmitsApps                  bool     // see connectors.Credential
	DataFlow                   policy.DataFlowMode

	accountIndex
	labelContext   labelContext
	applicationKey string
	toolFilter     connectors.ToolFilter
	configErr      error
}

// Tool is a compiled catalog entry. Its title, description and schema are those of the reviewed version.
type Tool struct {
	policy.Tool
	Connection *CompiledConnection
	EntryKind  connectors.EntryKind
	App        AppMetadata
	// BareName is GatewayName without the connection prefix. It is equally valid and stable, but unique only within the connection.
	BareName                string
	Title, Description      string
	Definition, InputSchema jsontext.Value

	compileOnce sync.Once
	schema      *toolschema.Schema

	labelsOnce     sync.Once
	labels         policy.Labels // see GetLabels
	labelsOverride *policy.Labels
}

// NewVirtualTool returns a tool without an upstream, so that policies can be evaluated for another use of the connection, such as minting a token.
func (c *CompiledConnection) NewVirtualTool(name string, risk policy.Risk) *Tool {
	withoutUpstream := *c
	withoutUpstream.Upstream = nil
	return &Tool{Connection: &withoutUpstream, EntryKind: connectors.ToolEntry, Tool: policy.Tool{
		ConnectionID: c.ID, ApplicationID: c.ApplicationID, ApplicationKey: c.applicationKey, ProviderType: c.Kind.ProviderType,
		Name: name, GatewayName: name, Scope: formatScope(c.Key, name), Risk: risk, Disabled: c.Disabled, Installs: c.Installs,
	}}
}

// NewHypotheticalTool returns the tool that the next refresh would add if the upstream listed name, or nil if name already exists.
func (c *CompiledConnection) NewHypotheticalTool(name string) *Tool {
	if slices.ContainsFunc(c.Tools, func(t *Tool) bool { return name == t.Name || name == t.Scope || name == t.GatewayName }) {
		return nil
	}
	t := c.NewVirtualTool(name, classifyRisk(name, riskHints{}))
	if len(c.Tools) > 0 { // a tool added after the baseline is pending review
		t.PendingReviewSince = time.Now()
	}
	return t
}

// PrepareArguments validates arguments and returns the normalized form that the policies, the approver and the upstream all receive.
func (t *Tool) PrepareArguments(arguments jsontext.Value) (_ jsontext.Value, err error) {
	arguments = jsonapi.CoalesceObject(arguments)
	if validator, ok := t.Connection.Upstream.(connectors.DestinationValidator); ok && arguments.Kind() == '{' {
		if arguments, err = validator.NormalizeArguments(t.Name, arguments); err != nil {
			return nil, err
		}
	}
	argumentValidator, hasValidator := t.Connection.Upstream.(connectors.ArgumentValidator)
	if hasValidator {
		arguments = argumentValidator.TrimArguments(t.Definition, arguments)
	}
	t.compileOnce.Do(func() { t.schema = toolschema.GetCompiled(t.InputSchema) })
	if err := t.schema.Validate(arguments); err != nil {
		return nil, err
	}
	if hasValidator {
		return arguments, argumentValidator.ValidateArguments(t.Definition, arguments)
	}
	return arguments, nil
}

// Load compiles a company's catalog. It runs several queries, so q should be a repeatable-read transaction.
func (l *Loader) Load(ctx context.Context, q db.Querier, companyID ids.UUID) (*Catalog, error) {
	connections, err := l.loadConnections(ctx, q, companyID, "")
	if err != nil {
		return nil, err
	}
	rows, _ := q.Query(ctx, `
		SELECT id, connection_id, name, gateway_name, bare_name, status, definition, upstream_version_hash, schema_hash, risk_level,
			pending_review_since, reviewed_at IS NOT NULL, kind, labels_override
		FROM catalog_entries WHERE company_id = $1 AND connection_id = ANY ($2) ORDER BY gateway_name`, companyID, slices.Collect(maps.Keys(connections)))
	tools, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (*Tool, error) { return scanTool(row, connections) })
	if err != nil {
		return nil, err
	}
	c := &Catalog{
		Entries: tools, connections: connections, byKind: map[connectors.EntryKind][]*Tool{}, byBareName: make(map[string][]*Tool, len(tools)),
		byEntry: make(map[ids.UUID]*Tool, len(tools)), byScope: make(map[string]*Tool, len(tools)), byGatewayName: make(map[string]*Tool, len(tools)),
	}
	policyTools := make([]*policy.Tool, 0, len(tools))
	c.inventory = sync.OnceValue(func() *policy.Inventory { return policy.NewInventory(policyTools) })
	c.viewToolsByName = sync.OnceValue(c.indexViewTools)
	for _, t := range tools {
		if !t.Connection.Archived {
			policyTools = append(policyTools, &t.Tool)
		}
		if c.byEntry[t.EntryID] = t; t.IsNonTool {
			c.addNonTool(t)
			continue
		}
		c.Tools, c.byScope[t.Scope] = append(c.Tools, t), t
		if !t.Connection.Kind.RunsInClient { // its name must not shadow a tool that a gateway serves
			c.byGatewayName[t.GatewayName], c.byBareName[t.BareName] = t, append(c.byBareName[t.BareName], t)
		}
		t.Connection.HasAppTools = t.Connection.HasAppTools || t.App.IsAppTool && !t.Removed
		t.Connection.Tools = append(t.Connection.Tools, t)
	}
	for _, compiled := range connections {
		compiled.passDefinitions()
	}
	return c, nil
}

func scanTool(row pgx.CollectableRow, connections map[ids.UUID]*CompiledConnection) (*Tool, error) {
	t := &Tool{}
	var status string
	var pendingReviewSince pgtype.Timestamptz
	if err := row.Scan(&t.EntryID, &t.ConnectionID, &t.Name, &t.GatewayName, &t.BareName, &status, (*[]byte)(&t.Definition),
		&t.VersionHash, &t.SchemaHash, (*string)(&t.Risk), &pendingReviewSince, &t.Reviewed, (*string)(&t.EntryKind), &t.labelsOverride); err != nil {
		return nil, err
	}
	compiled, d := connections[t.ConnectionID], parseDefinition(t.Definition)
	t.Connection, t.Scope = compiled, formatScope(compiled.Key, t.Name)
	t.ApplicationID, t.ApplicationKey, t.ProviderType = compiled.ApplicationID, compiled.applicationKey, compiled.Kind.ProviderType
	t.Disabled, t.AlwaysRequiresApproval, t.Installs = compiled.Disabled, compiled.Kind.ChargesCoins, compiled.Installs
	t.IsNonTool, t.App = t.EntryKind != connectors.ToolEntry, parseAppMetadata(t.Definition)
	t.Removed, t.Changed, t.PendingReviewSince = status == statusRemoved, status == statusQuarantined, pendingReviewSince.Time
	t.Removed = t.Removed || isFilteredOut(compiled.toolFilter, t.Name) // without waiting for the next refresh
	t.Title, t.Description, t.InputSchema = jsonapi.GetString(d.Title), jsonapi.GetString(d.Description), d.getInputSchema()
	return t, nil
}

// loadConnections compiles connectionID, or all of the company's connections if it is empty. It does not load their tools.
func (l *Loader) loadConnections(ctx context.Context, q db.Querier, companyID, connectionID ids.UUID) (map[ids.UUID]*CompiledConnection, error) {
	rows, err := db.QueryAll[connectionRow](ctx, q, `
		SELECT `+storedConnectionColumns+`, a.name AS application_name, a.application_key, a.status AS application_status,
			ARRAY(SELECT target_id FROM connection_installs WHERE connection_id = connections.id ORDER BY id) AS install_target_ids,
			baseline_predates_apps AND NOT EXISTS (
				SELECT FROM catalog_entries WHERE connection_id = connections.id AND name = '`+connectors.ResourcesEntryName+`' AND reviewed_at IS NOT NULL) AS omits_apps
		FROM connections JOIN applications a ON a.id = connections.application_id
		WHERE connections.company_id = $1 AND connections.id = coalesce($2, connections.id)`, companyID, connectionID)
	if err != nil {
		return nil, err
	}
	grants, err := listUnrevokedGrants(ctx, q, companyID, connectionID)
	if err != nil {
		return nil, err
	}
	activeMembers, err := listActiveMembers(ctx, q, companyID)
	if err != nil {
		return nil, err
	}
	templates, err := loadTemplates(ctx, q, companyID)
	if err != nil {
		return nil, err
	}
	members, grantsByConnection := map[ids.UUID]bool{}, map[ids.UUID][]Grant{}
	var secretRefs []secrets.Ref
	for _, user := range activeMembers {
		members[user.UserID] = true
	}
	for _, g := range grants {
		grantsByConnection[g.ConnectionID] = append(grantsByConnection[g.ConnectionID], g)
		secretRefs = appendSecretRefs(secretRefs, g.CredentialSecretRefs)
	}
	for _, row := range rows {
		secretRefs = append(secretRefs, row.listSecretRefs()...)
	}
	sealed, err := secrets.LoadSealed(ctx, q, companyID, secretRefs)
	connections := make(map[ids.UUID]*CompiledConnection, len(rows))
	for _, row := range rows {
		compiled := l.compileConnection(row, templates)
		compiled.OAuth = newOAuth(row.Connection, compiled.Upstream, sealed)
		compiled.accountIndex = indexAccounts(row.Connection, compiled, grantsByConnection[row.ID], members, sealed)
		connections[row.ID] = compiled
	}
	return connections, err
}

type connectionRow struct {
	Connection
	ApplicationName, ApplicationKey, ApplicationStatus string
	InstallTargetIDs                                   []ids.UUID
	OmitsApps                                          bool
}

func (l *Loader) compileConnection(row connectionRow, templates templatesByID) *CompiledConnection {
	var settings connectors.Settings
	_ = json.Unmarshal(row.Config, &settings) // openUpstream validates the config
	compiled := &CompiledConnection{
		ID: row.ID, ApplicationID: row.ApplicationID, Name: row.Name, Key: row.Key, ApplicationName: row.ApplicationName,
		Kind: l.kinds[row.Transport], Timeout: time.Duration(settings.TimeoutMs) * time.Millisecond,
		Installs:       &policy.Installs{Company: slices.Contains(row.InstallTargetIDs, row.CompanyID), Agents: subtractSlice(row.InstallTargetIDs, []ids.UUID{row.CompanyID})},
		applicationKey: row.ApplicationKey, toolFilter: settings.ToolFilter, OmitsApps: row.OmitsApps,
		DataFlow: row.DataFlow, labelContext: newLabelContext(row.Connection),
	}
	if compiled.Upstream, compiled.configErr = l.openUpstream(row.Connection, templates); compiled.configErr != nil {
		compiled.Upstream = nil
	}
	compiled.Archived = row.Status == statusArchived
	compiled.Disabled = compiled.configErr != nil || row.Status != statusActive || !row.Enabled || row.ApplicationStatus != statusActive
	return compiled
}

// ListConnectionsWithoutAccount returns the IDs of the connections for which HasUsableAccount is false.
func (c *Catalog) ListConnectionsWithoutAccount() (connectionIDs []ids.UUID) {
	for id, compiled := range c.connections {
		if !compiled.HasUsableAccount() {
			connectionIDs = append(connectionIDs, id)
		}
	}
	return connectionIDs
}

// HasUsableAccount reports whether the connection has a usable shared account, or a personal one that its credential policy allows.
func (c *CompiledConnection) HasUsableAccount() bool {
	isUsable := func(a *ProviderAccount) bool { return a != nil && a.unusableErr == nil }
	hasShared := c.credentialPolicy != policyPerUser && (isUsable(c.defaultAccount) || slices.ContainsFunc(c.otherSharedAccounts, isUsable))
	return hasShared || c.credentialPolicy != policyShared && len(c.personalByOwner) > 0
}

// GetConfigError returns the connector's error for the stored config, such as a disabled stdio template, or nil.
func (c *CompiledConnection) GetConfigError() error { return c.configErr }
