package gateway

import (
	"context"
	"encoding/json/jsontext"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Values of TokenFields.AllowedActions.
const (
	ListAction = "tools/list"
	CallAction = "tools/call"
)

var allActions = []string{ListAction, CallAction}

// Values of Token.SubjectType: a client configured by an admin, a member's personal token, or a member's OAuth subject.
const (
	clientSubject   = "gateway_client"
	personalSubject = "member"
	oauthSubject    = "oauth_subject"
)

const actionTokenCreated = "tool_mcp_gateway_token.created"

const reasonRequiredMessage = "Non-expiring gateway tokens require an override reason"

var errReasonRequired = &apierror.Error{
	Kind: apierror.KindUnprocessable, Code: "expiry_override_required", Message: reasonRequiredMessage,
	Issues: []apierror.Issue{{Code: "required", Path: []string{"expiryOverrideReason"}, Message: reasonRequiredMessage}},
}

// TokenFields are the fields that are set when a token is created.
type TokenFields struct {
	Name                 string   `json:"name" validate:"name"`
	ClientLabel          string   `json:"clientLabel" validate:"name"`
	OwnerNote            string   `json:"ownerNote" validate:"notblank,max=1000"`
	SubjectID            *string  `json:"subjectId" validate:"omitnil,min=1,max=240"`
	AllowedActions       []string `json:"allowedActions" validate:"min=1,unique,dive,oneof=tools/list tools/call"`
	ExpiryOverrideReason *string  `json:"expiryOverrideReason" validate:"omitnil,max=1000"`
}

// NewToken is a request to create a gateway token.
type NewToken struct {
	GatewayID ids.UUID `json:"-" path:"gatewayId"`
	TokenFields
	SubjectType string `json:"subjectType" validate:"oneof=gateway_client"`
	// ExpiresAt is a timestamp, or null for no expiry. If it is omitted, the gateway's BearerConfig applies.
	ExpiresAt jsontext.Value `json:"expiresAt"`
}

// SetDefaults implements jsonapi.Defaulter.
func (t *NewToken) SetDefaults() {
	t.SubjectType, t.AllowedActions = clientSubject, []string{ListAction, CallAction}
}

// Token is a stored token, without its secret.
type Token struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	GatewayID ids.UUID `json:"gatewayId"`
	TokenFields
	SubjectType             string     `json:"subjectType" validate:"oneof=gateway_client member oauth_subject"`
	UserID                  ids.UUID   `json:"userId"` // the member that calls are attributed to, if any
	Issuer                  *string    `json:"issuer"` // the issuer of SubjectID, for an OAuth link
	TokenPrefix             string     `json:"tokenPrefix"`
	ExpiresAt               *time.Time `json:"expiresAt"`
	ExpiryOverrideByUserID  ids.UUID   `json:"expiryOverrideByUserId"`
	ExpiryOverrideByAgentID ids.UUID   `json:"expiryOverrideByAgentId" db:"-"`
	ExpiryOverrideAt        *time.Time `json:"expiryOverrideAt"`
	LastUsedAt              *time.Time `json:"lastUsedAt"`
	RevokedAt               *time.Time `json:"revokedAt"`
	CreatedByAgentID        ids.UUID   `json:"createdByAgentId" db:"-"`
	CreatedByUserID         ids.UUID   `json:"createdByUserId"`
	CreatedAt               time.Time  `json:"createdAt"`
	UpdatedAt               time.Time  `json:"updatedAt"`
}

// IsActive reports whether the token is neither revoked nor expired.
func (t Token) IsActive() bool {
	return t.RevokedAt == nil && (t.ExpiresAt == nil || t.ExpiresAt.After(time.Now()))
}

// MintedToken is a new token with its secret, which is returned only once, and with snippets that contain the secret.
type MintedToken struct {
	Token
	Secret         string    `json:"token"`
	EndpointURL    string    `json:"endpointUrl"`
	ClientSnippets []Snippet `json:"clientSnippets"`
}

var selectTokens = `
	SELECT ` + db.ListColumns[Token]("g", "name", "user_id", "expires_at", "last_used_at", "revoked_at", "created_at", "updated_at", "expiry_override_by_user_id", "expiry_override_at") + `,
		t.name, t.user_id, t.expires_at, t.last_used_at, t.revoked_at, t.created_at, coalesce(t.revoked_at, t.created_at) AS updated_at,
		CASE WHEN g.expiry_override_reason IS NOT NULL THEN g.created_by_user_id END AS expiry_override_by_user_id,
		CASE WHEN g.expiry_override_reason IS NOT NULL THEN t.created_at END AS expiry_override_at
	FROM gateway_tokens g JOIN tokens t USING (id) WHERE g.company_id = $1`

func findToken(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Token, error) {
	return db.QueryOne[Token](ctx, q, "Gateway token", selectTokens+` AND g.id = $2`, companyID, id)
}

// CreateToken creates a client token. It increments the config version, since snapshots contain tokens' allowed actions.
func (s *Service) CreateToken(ctx context.Context, actor access.Actor, in NewToken) (MintedToken, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, actionTokenCreated, func(tx pgx.Tx, entry *audit.Entry) (minted MintedToken, err error) {
		g, err := Find(ctx, tx, actor.CompanyID, in.GatewayID)
		if err != nil {
			return minted, err
		}
		bearer := g.AuthConfig.Bearer
		if g.Status == "archived" || !bearer.Enabled {
			return minted, apierror.Conflict("gateway_disabled", "The gateway is archived, or has bearer tokens disabled")
		}
		expiresAt, err := in.resolveExpiry(bearer)
		if err != nil {
			return minted, err
		}
		return s.insertToken(ctx, tx, actor, entry, g, Token{TokenFields: in.TokenFields, SubjectType: clientSubject, ExpiresAt: expiresAt})
	})
}

func (s *Service) insertToken(ctx context.Context, tx pgx.Tx, actor access.Actor, entry *audit.Entry, g Gateway, t Token) (minted MintedToken, err error) {
	prefix := g.AuthConfig.Bearer.TokenPrefix
	tokenActor := access.Actor{Kind: access.GatewayToken, CompanyID: actor.CompanyID, GatewayID: g.ID, UserID: t.UserID}
	if t.UserID == "" {
		tokenActor.CreatorID = actor.GetCreatorID()
	}
	key, err := identity.MintPrefixedToken(ctx, tx, prefix, tokenActor, t.Name, t.ExpiresAt)
	if err != nil {
		return minted, err
	}
	if _, err := tx.Exec(ctx, `
		INSERT INTO gateway_tokens (id, company_id, gateway_id, token_prefix, client_label, owner_note, subject_type, subject_id, issuer,
			allowed_actions, expiry_override_reason, created_by_user_id)
		VALUES (@id, @company_id, @gateway_id, @token_prefix, @client_label, @owner_note, @subject_type, @subject_id, @issuer,
			@allowed_actions, @override_reason, @user_id)`, pgx.StrictNamedArgs{
		"id": key.ID, "company_id": actor.CompanyID, "gateway_id": g.ID, "token_prefix": key.Token[:len(prefix)+len("_01234567")],
		"client_label": t.ClientLabel, "owner_note": t.OwnerNote, "subject_type": t.SubjectType, "subject_id": t.SubjectID, "issuer": t.Issuer,
		"allowed_actions": t.AllowedActions, "override_reason": t.ExpiryOverrideReason, "user_id": actor.UserID,
	}); err != nil {
		return minted, err
	}
	minted = MintedToken{Secret: key.Token, EndpointURL: s.getEndpointURL(g), ClientSnippets: buildSnippets(g, s.getEndpointURL(g), key.Token)}
	minted.Token, err = findToken(ctx, tx, actor.CompanyID, key.ID)
	*entry = audit.Entry{ID: key.ID, After: minted.Token}
	return minted, err
}

// resolveExpiry returns the token's expiry time, or nil for a non-expiring token.
func (t NewToken) resolveExpiry(bearer BearerConfig) (*time.Time, error) {
	switch {
	case len(t.ExpiresAt) == 0 && bearer.RequireFiniteExpiry:
		return new(time.Now().Add(bearer.getDefaultTTL())), nil
	case jsonapi.IsNull(t.ExpiresAt):
		hasReason := t.ExpiryOverrideReason != nil && strings.TrimSpace(*t.ExpiryOverrideReason) != ""
		if !hasReason && (bearer.RequireFiniteExpiry || bearer.LongLivedTokenRequiresOverride) {
			return nil, errReasonRequired
		}
		return nil, nil
	}
	if expiresAt := parseFutureTime(t.ExpiresAt); expiresAt != nil {
		return expiresAt, nil
	}
	return nil, apierror.InvalidField("expiresAt", "must be null, or a future date such as 2030-01-31 or 2030-01-31T12:00:00Z")
}

// parseFutureTime parses raw as an RFC 3339 timestamp or a date. It returns nil if raw is invalid or not in the future.
func parseFutureTime(raw jsontext.Value) *time.Time {
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if expiresAt, err := time.Parse(layout, jsonapi.GetString(raw)); err == nil && expiresAt.After(time.Now()) {
			return &expiresAt
		}
	}
	return nil
}

// RevokeToken revokes a token, which also stops its unsent calls. It is idempotent.
func (s *Service) RevokeToken(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Token, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "tool_mcp_gateway_token.revoked", func(tx pgx.Tx, entry *audit.Entry) (Token, error) {
		before, err := findToken(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return before, err
		}
		if _, err := identity.RevokeToken(ctx, tx, in.ID); err != nil {
			return before, err
		}
		after, err := findToken(ctx, tx, actor.CompanyID, in.ID)
		*entry = audit.Entry{ID: in.ID, Before: before, After: after}
		return after, err
	})
}

// RecordRejection writes an audit event for the rejection of one of a gateway's own tokens.
func (s *Service) RecordRejection(ctx context.Context, token access.Actor, reasonCode string) error {
	_, err := audit.RecordEvent(ctx, s.Pool, token, audit.Event{
		Action: "tool_gateway.session_rejected", Outcome: audit.Blocked, ReasonCode: reasonCode,
		EntityType: "tool_mcp_gateway", EntityID: string(token.GatewayID),
	})
	return err
}
