package gateway

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// maxPersonalTokens is the limit of active tokens per member and gateway.
const maxPersonalTokens = 20

// MemberGateway contains the fields of a gateway that are visible to any member.
type MemberGateway struct {
	ID             ids.UUID  `json:"id"`
	Name           string    `json:"name"`
	Description    *string   `json:"description"`
	EndpointURL    string    `json:"endpointUrl"`
	PersonalTokens bool      `json:"personalTokens"` // the member can create a personal token
	OAuth          bool      `json:"oauth"`          // a client can sign in with only EndpointURL
	Tokens         []Token   `json:"tokens"`         // the member's own tokens
	SignInSnippets []Snippet `json:"signInSnippets"` // empty unless OAuth is true
}

// MemberGatewayList contains the gateways that accept a member's own credentials, or for which the member has an active token.
type MemberGatewayList struct {
	Gateways []MemberGateway `json:"gateways"`
}

// ListMemberGateways lists the caller's gateways and tokens.
func (s *Service) ListMemberGateways(ctx context.Context, actor access.Actor, _ jsonapi.None) (list MemberGatewayList, err error) {
	gateways, err := db.QueryAll[Gateway](ctx, s.Pool, `SELECT `+gatewayColumns+` FROM gateways WHERE company_id = $1 AND status <> 'archived' ORDER BY name`, actor.CompanyID)
	if err != nil {
		return list, err
	}
	signInUsers, err := loadSignInUsers(ctx, s.Pool, actor.CompanyID, gateways)
	if err != nil {
		return list, err
	}
	tokens, err := db.QueryAll[Token](ctx, s.Pool, selectTokens+` AND t.user_id = $2 ORDER BY g.id`, actor.CompanyID, actor.UserID)
	byGateway := map[ids.UUID][]Token{}
	for _, token := range tokens {
		byGateway[token.GatewayID] = append(byGateway[token.GatewayID], token)
	}
	for _, g := range gateways {
		isAllowed := g.Status == "active" && (!actor.HasCallerRole() || signInUsers[g.ID][actor.UserID])
		memberGateway := MemberGateway{
			ID: g.ID, Name: g.Name, Description: g.Description, EndpointURL: s.getEndpointURL(g), Tokens: byGateway[g.ID],
			PersonalTokens: isAllowed && g.AuthConfig.allowsPersonalTokens(), OAuth: isAllowed && g.AuthConfig.OAuth.Enabled || signInUsers[g.ID][actor.UserID],
		}
		if memberGateway.OAuth {
			memberGateway.SignInSnippets = buildSignInSnippets(g, memberGateway.EndpointURL)
		}
		if memberGateway.PersonalTokens || memberGateway.OAuth || slices.ContainsFunc(memberGateway.Tokens, Token.IsActive) {
			list.Gateways = append(list.Gateways, memberGateway)
		}
	}
	return list, err
}

// NewPersonalToken is a request for a token whose calls are attributed to the caller.
type NewPersonalToken struct {
	GatewayID   ids.UUID `json:"-" path:"gatewayId"`
	Name        string   `json:"name" validate:"name"`
	ClientLabel string   `json:"clientLabel" validate:"omitempty,name"`
	// ExpiresAt may shorten the gateway's default TTL, but not extend it.
	ExpiresAt jsontext.Value `json:"expiresAt"`
}

func (t NewPersonalToken) resolveExpiry(bearer BearerConfig) (*time.Time, error) {
	latest := time.Now().Add(bearer.getDefaultTTL())
	if len(t.ExpiresAt) == 0 {
		return &latest, nil
	}
	if expiresAt := parseFutureTime(t.ExpiresAt); expiresAt != nil && !expiresAt.After(latest) {
		return expiresAt, nil
	}
	return nil, apierror.InvalidField("expiresAt", fmt.Sprintf("must be a future date, no later than %s", latest.UTC().Format(time.RFC3339)))
}

func (s *Service) CreatePersonalToken(ctx context.Context, actor access.Actor, in NewPersonalToken) (MintedToken, error) {
	return audit.ChangeState(ctx, s.Pool, actor, actionTokenCreated, func(tx pgx.Tx, entry *audit.Entry) (minted MintedToken, err error) {
		g, err := Find(ctx, tx, actor.CompanyID, in.GatewayID)
		if err != nil {
			return minted, err
		}
		if g.Status != "active" || !g.AuthConfig.allowsPersonalTokens() {
			return minted, apierror.Conflict("personal_tokens_disabled", "The gateway is not active, or does not allow personal tokens")
		}
		if actor.HasCallerRole() {
			if signInUsers, err := loadSignInUsers(ctx, tx, actor.CompanyID, []Gateway{g}); err != nil || !signInUsers[g.ID][actor.UserID] {
				return minted, cmp.Or[error](err, ErrUserNotAllowed)
			}
		}
		expiresAt, err := in.resolveExpiry(g.AuthConfig.Bearer)
		if err != nil {
			return minted, err
		}
		if err := checkPersonalTokenLimit(ctx, tx, actor, g.ID); err != nil {
			return minted, err
		}
		return s.insertToken(ctx, tx, actor, entry, g, Token{UserID: actor.UserID, ExpiresAt: expiresAt, SubjectType: personalSubject, TokenFields: TokenFields{
			Name: in.Name, ClientLabel: cmp.Or(in.ClientLabel, in.Name), OwnerNote: "Personal token", AllowedActions: allActions,
		}})
	})
}

// checkPersonalTokenLimit rejects an actor who has maxPersonalTokens active tokens, or is not a member (an instance admin).
// It locks the membership row, so that concurrent requests cannot exceed the limit.
func checkPersonalTokenLimit(ctx context.Context, tx pgx.Tx, actor access.Actor, gatewayID ids.UUID) error {
	memberIDs, err := db.QueryValues[ids.UUID](ctx, tx, selectCallerMembers+` AND principal_id = $2 FOR NO KEY UPDATE`, actor.CompanyID, actor.UserID)
	if err != nil {
		return err
	} else if len(memberIDs) == 0 {
		return errNotMember
	}
	activeCount, err := db.QueryValue[int](ctx, tx, `
		SELECT count(*) FROM gateway_tokens g JOIN tokens t USING (id)
		WHERE g.company_id = $1 AND g.gateway_id = $2 AND t.user_id = $3 AND t.revoked_at IS NULL AND t.expires_at > now()`, actor.CompanyID, gatewayID, actor.UserID)
	if err == nil && activeCount >= maxPersonalTokens {
		return apierror.Conflict("too_many_tokens", "You have %d active tokens for this gateway: revoke one first", activeCount)
	}
	return err
}

// RevokePersonalToken calls RevokeToken if the token belongs to actor.
func (s *Service) RevokePersonalToken(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Token, error) {
	token, err := findToken(ctx, s.Pool, actor.CompanyID, in.ID)
	if err != nil {
		return Token{}, err
	} else if token.UserID != actor.UserID {
		return Token{}, apierror.NotFound("Gateway token")
	}
	return s.RevokeToken(ctx, actor, in)
}
