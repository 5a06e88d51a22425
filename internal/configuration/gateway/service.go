package gateway

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// EndpointPrefix is the path under which each gateway is served, by its public ID.
const EndpointPrefix = "/mcp/gateways/"

// FormatPathByID returns the alternative endpoint path, which contains the gateway's ID instead of its public ID.
func FormatPathByID(id ids.UUID) string { return "/api/tool-gateway/gateways/" + string(id) + "/mcp" }

// Service manages gateways and their tokens.
type Service struct {
	Pool      db.Store
	PublicURL string
	Issuers   *issuer.Keyring
}

// WithTx returns a copy of s whose queries run in tx.
func (s *Service) WithTx(tx db.Store) *Service {
	clone := *s
	clone.Pool = tx
	return &clone
}

// Detail is a gateway with its tokens, endpoint and client configuration snippets.
type Detail struct {
	Gateway
	EndpointPath   string    `json:"endpointPath"`
	EndpointURL    string    `json:"endpointUrl"`
	Tokens         []Token   `json:"tokens"`
	ClientSnippets []Snippet `json:"clientSnippets"`
	SignInSnippets []Snippet `json:"signInSnippets"` // without a token; empty unless clients can sign in
}

type List struct {
	Gateways []Detail `json:"gateways"`
	jsonapi.Page
}

// List returns the gateways that are not archived.
func (s *Service) List(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list List, err error) {
	rows, err := db.QueryAll[Gateway](ctx, s.Pool, `
		SELECT `+gatewayColumns+` FROM gateways WHERE company_id = $1 AND status <> 'archived' AND id > $2 ORDER BY id LIMIT $3`, actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	if err != nil {
		return list, err
	}
	rows, list.Page = jsonapi.Paginate(in, rows, func(g Gateway) ids.UUID { return g.ID })
	list.Gateways, err = s.loadDetails(ctx, s.Pool, actor.CompanyID, rows)
	return list, err
}

// Get returns one gateway, archived or not.
func (s *Service) Get(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Detail, error) {
	g, err := Find(ctx, s.Pool, actor.CompanyID, in.ID)
	if err != nil {
		return Detail{}, err
	}
	return s.loadDetail(ctx, s.Pool, g)
}

func Find(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Gateway, error) {
	return db.QueryOne[Gateway](ctx, q, "Gateway", `SELECT `+gatewayColumns+` FROM gateways WHERE company_id = $1 AND id = $2`, companyID, id)
}

func (s *Service) Create(ctx context.Context, actor access.Actor, in Fields) (Detail, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_mcp_gateway.created", func(tx pgx.Tx, entry *audit.Entry) (Detail, error) {
		created, err := Save(ctx, tx, actor, Gateway{}, in)
		if err != nil {
			return Detail{}, err
		}
		*entry = audit.Entry{ID: created.ID, After: created.Fields}
		return s.loadDetail(ctx, tx, created)
	})
}

// Update applies a patch. Omitted fields retain their values, including those in nested objects.
func (s *Service) Update(ctx context.Context, actor access.Actor, in jsonapi.Patch[Fields]) (Detail, error) {
	if len(in.Fields) == 0 {
		return Detail{}, apierror.Invalid(apierror.Issue{Code: "invalid", Message: "At least one field must be present"})
	}
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, "tool_mcp_gateway.updated", func(tx pgx.Tx, entry *audit.Entry) (Detail, error) {
		current, err := Find(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return Detail{}, err
		}
		var next Fields
		if err := cmp.Or(jsonapi.Unmarshal(jsonapi.MustMarshal(current.Fields), &next), jsonapi.Decode(jsonapi.MustMarshal(in.Fields), &next)); err != nil {
			return Detail{}, err
		}
		if bytes.Equal(jsonapi.MustMarshal(current.Fields), jsonapi.MustMarshal(next)) {
			detail, err := s.loadDetail(ctx, tx, current)
			return detail, cmp.Or(err, audit.ErrUnchanged)
		}
		updated, err := Save(ctx, tx, actor, current, next)
		if err != nil {
			return Detail{}, err
		}
		*entry = audit.Entry{ID: in.ID, Before: current.Fields, After: updated.Fields}
		return s.loadDetail(ctx, tx, updated)
	})
}

// Save validates and stores a gateway. tx must belong to an audit.ChangeConfig. current is the zero value for a new gateway.
func Save(ctx context.Context, tx pgx.Tx, actor access.Actor, current Gateway, f Fields) (Gateway, error) {
	if err := f.validate(ctx, tx, actor, &current.Fields); err != nil {
		return Gateway{}, err
	}
	slug := cmp.Or(f.Slug, f.DisplaySlug, new(DeriveSlug(f.Name)))
	saved, err := db.QueryOne[Gateway](ctx, tx, "Gateway", `
		INSERT INTO gateways (id, company_id, public_id, created_by_user_id, name, slug, display_slug, description, status, profile_id,
			default_profile_mode, context_scope_type, context_scope_id, agent_id, project_id, issue_id, approval_issue_id, tool_naming,
			max_tool_name_length, approval_wait_seconds, auth_config, header_policy, metadata_policy, on_demand_tools_config, metadata, archived_at)
		VALUES (@id, @company_id, @public_id, @user_id, @name, @slug, @display_slug, @description, @status, @profile_id,
			@profile_mode, @scope_type, @scope_id, @agent_id, @project_id, @issue_id, @approval_issue_id, @tool_naming,
			@max_name_length, @wait_seconds, @auth_config, @header_policy, @metadata_policy, @on_demand_tools, @metadata,
			CASE WHEN @status = 'archived' THEN coalesce(@archived_at, now()) END)
		ON CONFLICT (id) DO UPDATE SET name = @name, slug = @slug, display_slug = @display_slug, description = @description, status = @status,
			profile_id = @profile_id, default_profile_mode = @profile_mode, context_scope_type = @scope_type, context_scope_id = @scope_id,
			agent_id = @agent_id, project_id = @project_id, issue_id = @issue_id, approval_issue_id = @approval_issue_id, tool_naming = @tool_naming,
			approval_wait_seconds = @wait_seconds, auth_config = @auth_config, header_policy = @header_policy, metadata_policy = @metadata_policy,
			on_demand_tools_config = @on_demand_tools, metadata = @metadata, max_tool_name_length = @max_name_length, archived_at = excluded.archived_at, updated_at = now(),
			requires_email_verified = gateways.requires_email_verified AND coalesce((excluded.auth_config #>> '{oauth,enabled}')::boolean
				AND excluded.auth_config #>> '{oauth,issuer}' = gateways.auth_config #>> '{oauth,issuer}', false)
		RETURNING `+gatewayColumns, pgx.StrictNamedArgs{
		"id": cmp.Or(current.ID, ids.New()), "company_id": actor.CompanyID, "public_id": newPublicID(), "user_id": actor.UserID,
		"name": f.Name, "slug": slug, "display_slug": cmp.Or(f.DisplaySlug, slug), "description": f.Description, "status": f.Status,
		"profile_id": f.ProfileID, "profile_mode": f.DefaultProfileMode, "scope_type": f.ContextScopeType, "scope_id": f.ContextScopeID,
		"agent_id": f.AgentID, "project_id": f.ProjectID, "issue_id": f.IssueID, "approval_issue_id": f.ApprovalIssueID, "tool_naming": f.ToolNaming,
		"wait_seconds": f.ApprovalWaitSeconds, "auth_config": f.AuthConfig, "header_policy": f.HeaderPolicy, "metadata_policy": f.MetadataPolicy,
		"on_demand_tools": f.OnDemandToolsConfig, "metadata": jsonapi.CoalesceObject(f.Metadata), "archived_at": current.ArchivedAt, "max_name_length": f.MaxToolNameLength,
	})
	if db.IsConstraintViolation(err, "gateway_name_taken") {
		return saved, apierror.NameConflict("A gateway named %q already exists", f.Name)
	}
	return saved, err
}

func newPublicID() string {
	random := make([]byte, 16)
	_, _ = rand.Read(random) // never fails
	return "gw_" + hex.EncodeToString(random)
}

func (s *Service) getEndpointURL(g Gateway) string { return s.PublicURL + EndpointPrefix + g.PublicID }

func (s *Service) loadDetail(ctx context.Context, q db.Querier, g Gateway) (Detail, error) {
	details, err := s.loadDetails(ctx, q, g.CompanyID, []Gateway{g})
	return details[0], err
}

func (s *Service) loadDetails(ctx context.Context, q db.Querier, companyID ids.UUID, gateways []Gateway) ([]Detail, error) {
	details, byID := make([]Detail, len(gateways)), map[ids.UUID]*Detail{}
	gatewayIDs := make([]ids.UUID, len(gateways))
	for i, g := range gateways {
		url := s.getEndpointURL(g)
		details[i] = Detail{Gateway: g, EndpointPath: EndpointPrefix + g.PublicID, EndpointURL: url, ClientSnippets: buildSnippets(g, url, tokenPlaceholder)}
		details[i].SignInSnippets = buildSignInSnippets(g, url)
		gatewayIDs[i], byID[g.ID] = g.ID, &details[i]
	}
	tokens, err := db.QueryAll[Token](ctx, q, selectTokens+` AND g.gateway_id = ANY ($2) ORDER BY g.id`, companyID, gatewayIDs)
	for _, token := range tokens {
		byID[token.GatewayID].Tokens = append(byID[token.GatewayID].Tokens, token)
	}
	return details, err
}

// ReassignProfile makes every gateway with the profile oldProfileID use newProfileID, within an audit.ChangeConfig.
func ReassignProfile(ctx context.Context, tx pgx.Tx, companyID, oldProfileID, newProfileID ids.UUID) error {
	_, err := tx.Exec(ctx, `UPDATE gateways SET profile_id = $3 WHERE company_id = $1 AND profile_id = $2`, companyID, oldProfileID, newProfileID)
	return err
}
