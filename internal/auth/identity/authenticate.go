package identity

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// rejectionReasonSQL is the key in tokenErrorMessages for the token with the alias t, whose company has the alias c. It is empty for a usable token.
const rejectionReasonSQL = `CASE
	WHEN t.agent_id IS NOT NULL AND (SELECT status IN ('terminated', 'pending_approval') FROM agents WHERE id = t.agent_id) THEN 'agent_inactive'
	WHEN t.revoked_at IS NOT NULL THEN 'revoked'
	WHEN t.root_id IS NOT NULL AND (SELECT revoked_at IS NOT NULL FROM tokens WHERE id = t.root_id) THEN 'revoked'
	WHEN t.expires_at <= now() THEN 'expired'
	WHEN c.status = 'archived' THEN 'company_archived'
	WHEN t.creator_id IS NOT NULL AND (
		SELECT status <> 'active' AND NOT (SELECT instance_admin FROM users WHERE id = principal_id)
		FROM memberships WHERE company_id = t.company_id AND principal_id = t.creator_id) THEN 'creator_inactive'
	WHEN t.run_id IS NOT NULL AND (SELECT status <> 'running' FROM runs WHERE id = t.run_id) THEN 'run_inactive'
	ELSE ''
END`

// selectActorSQL must be followed by a condition on the token t.
const selectActorSQL = `
	SELECT t.id, t.kind, t.root_id, t.creator_id, t.company_id, t.user_id, t.agent_id, t.run_id, t.gateway_id,
		t.issue_id, t.project_id, t.routine_id, coalesce(c.config_version, 0),
		CASE WHEN t.kind IN ('board', 'browser') THEN (SELECT instance_admin FROM users WHERE id = t.user_id) ELSE false END,
		` + rejectionReasonSQL + `,
		t.last_used_at IS NULL OR t.last_used_at < now() - interval '1 minute'
	FROM tokens t LEFT JOIN companies c ON c.id = t.company_id WHERE `

// Authenticate returns the actor for secret, which must be a token of one of kinds. It queries the ledger on every call,
// so a revocation takes effect immediately. For a known but unusable token, it returns the actor with the error, for auditing.
func (s *Authenticator) Authenticate(ctx context.Context, secret string, kinds ...access.TokenKind) (access.Actor, error) {
	return s.queryActor(ctx, selectActorSQL+`t.hash = $1`, hashToken(secret), kinds)
}

func (s *Authenticator) queryActor(ctx context.Context, sql string, key any, kinds []access.TokenKind) (access.Actor, error) {
	var a access.Actor
	var reason string
	var markUsed bool
	err := s.Pool.QueryRow(ctx, sql, key).
		Scan(&a.TokenID, (*string)(&a.Kind), &a.RootID, &a.CreatorID, &a.CompanyID, &a.UserID, &a.AgentID, &a.RunID, &a.GatewayID,
			&a.IssueID, &a.ProjectID, &a.RoutineID, &a.ConfigVersion, &a.InstanceAdmin, &reason, &markUsed)
	switch {
	case errors.Is(err, pgx.ErrNoRows), err == nil && !slices.Contains(kinds, a.Kind):
		return access.Actor{}, newTokenError(kinds[0], "invalid")
	case err != nil:
		return access.Actor{}, err
	case reason != "":
		return a, newTokenError(a.Kind, reason)
	case a.Kind == access.AgentKey:
		a.RootID = a.TokenID
	}
	if markUsed {
		err = MarkTokenUsed(ctx, s.Pool, a.TokenID)
	}
	return a, err
}

// TokenState is the current state of a token that has been authenticated before.
type TokenState struct {
	TokenID       ids.UUID
	ConfigVersion int64
	Err           error // what Authenticate would return
}

// CheckTokens returns the state of each of tokenIDs, which are tokens of kind, in one query.
func (s *Authenticator) CheckTokens(ctx context.Context, kind access.TokenKind, tokenIDs []ids.UUID) ([]TokenState, error) {
	rows, _ := s.Pool.Query(ctx, `
		SELECT requested.id, coalesce(c.config_version, 0), CASE WHEN t.id IS NULL THEN 'invalid' ELSE `+rejectionReasonSQL+` END
		FROM unnest($1::uuid[]) AS requested (id) LEFT JOIN tokens t ON t.id = requested.id LEFT JOIN companies c ON c.id = t.company_id`, tokenIDs)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (state TokenState, err error) {
		var reason string
		if err = row.Scan(&state.TokenID, &state.ConfigVersion, &reason); reason != "" {
			state.Err = newTokenError(kind, reason)
		}
		return state, err
	})
}

var (
	errorCodePrefixes  = map[access.TokenKind]string{access.SessionToken: "session", access.GatewayToken: "gateway_token"}
	tokenErrorMessages = map[string]string{
		"invalid":          "The token is not valid here",
		"revoked":          "The token has been revoked",
		"expired":          "The token has expired",
		"company_archived": "The token's company is archived",
		"agent_inactive":   "The token's agent is not active",
		"creator_inactive": "The member who created the token is not active",
		"run_inactive":     "The token's run has ended",
	}
)

func newTokenError(kind access.TokenKind, reason string) error {
	return apierror.New(apierror.KindUnauthenticated, cmp.Or(errorCodePrefixes[kind], "token")+"_"+reason, "%s", tokenErrorMessages[reason])
}

// ResolveMembership returns the actor with its role and permissions in companyID, and whether it belongs to that company.
// A suspended member belongs to it, but has no role.
func (s *Authenticator) ResolveMembership(ctx context.Context, a access.Actor, companyID ids.UUID) (access.Actor, bool, error) {
	if !a.IsUser() {
		return a, a.CompanyID == companyID, nil
	}
	row, err := db.QueryOne[struct {
		ConfigVersion  int64
		MembershipRole access.Role
		Status         string
		Grants         []Grant
		GroupIDs       []ids.UUID
	}](ctx, s.Pool, "Company", `
		SELECT c.config_version, coalesce(m.membership_role, '') AS membership_role, coalesce(m.status, '') AS status, m.grants,
			ARRAY(SELECT DISTINCT group_id FROM group_members WHERE company_id = $1 AND user_id = $2) AS group_ids
		FROM companies c LEFT JOIN memberships m ON m.company_id = c.id AND m.principal_id = $2
		WHERE c.id = $1`, companyID, a.UserID)
	if apierror.IsNotFound(err) && !a.InstanceAdmin {
		return a, false, nil
	} else if err != nil {
		return a, false, err
	}
	a.CompanyID, a.ConfigVersion = companyID, row.ConfigVersion
	if row.Status == "active" {
		a.Role, a.GroupIDs = row.MembershipRole, row.GroupIDs
	}
	if a.Role != "" && a.Role != access.CallerRole {
		for _, grant := range row.Grants {
			a.Permissions = append(a.Permissions, grant.PermissionKey)
		}
	}
	return a, row.Status != "" || a.InstanceAdmin, nil
}

// ResourceKind is a type of object whose routes have its ID but no company ID.
type ResourceKind struct {
	Name  string
	table string
}

// ResourceKinds maps the name of a path parameter to the kind that it identifies.
var ResourceKinds = map[string]ResourceKind{
	"actionRequestId": {"Action request", "action_requests"},
	"agentId":         {"Agent", "agents"},
	"applicationId":   {"Application", "applications"},
	"catalogEntryId":  {"Catalog entry", "catalog_entries"},
	"channelId":       {"Channel", "notification_channels"},
	"connectionId":    {"Connection", "connections"},
	"conversationId":  {"Conversation", "conversations"},
	"entryId":         {"Profile entry", "profile_entries"},
	"gatewayId":       {"Gateway", "gateways"},
	"groupId":         {"Group", "groups"},
	"invocationId":    {"Invocation", "invocations"},
	"profileId":       {"Profile", "profiles"},
	"runId":           {"Run", "runs"},
	"secretId":        {"Secret", "secrets"},
	"sessionId":       {"Session", "tokens"},
	"slotId":          {"Runtime slot", "runtime_slots"},
}

// FindOwningCompany returns the company that an object belongs to.
func (s *Authenticator) FindOwningCompany(ctx context.Context, kind ResourceKind, id string) (ids.UUID, error) {
	if _, err := ids.Parse(id); err != nil && kind.table != "invocations" {
		return "", apierror.NotFound(kind.Name)
	}
	owner, err := db.QueryOne[struct{ CompanyID ids.UUID }](ctx, s.Pool, kind.Name,
		`SELECT company_id FROM `+kind.table+` WHERE id = $1 AND company_id IS NOT NULL`, id)
	return owner.CompanyID, err
}
