package identity

import (
	"context"
	"encoding/json/jsontext"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// EndedAccess lists what the removal of a member ended.
type EndedAccess struct {
	Tokens  []RevokedToken  `json:"tokens"`  // keys and tokens that were valid
	Clients []RevokedToken  `json:"clients"` // MCP clients that had signed in with OAuth
	Calls   []CancelledCall `json:"calls"`   // calls that awaited approval
}

// RevokedToken identifies a token that a removal revoked.
type RevokedToken struct {
	ID          ids.UUID         `json:"id"`
	Kind        access.TokenKind `json:"kind"`
	Name        string           `json:"name"`
	GatewayName string           `json:"gatewayName,omitzero"`
	AgentName   string           `json:"agentName,omitzero"`
}

// CancelledCall identifies a call that a removal cancelled.
type CancelledCall struct {
	InvocationID    string   `json:"invocationId"`
	ActionRequestID ids.UUID `json:"actionRequestId"`
	Scope           string   `json:"scope"` // empty if the actor may not see the call
	IdentityOwnerID ids.UUID `json:"-"`
}

// RemoveMember archives a member. It is idempotent, and Member.Ended is always set.
func (s *Members) RemoveMember(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Member, error) {
	member, err := s.UpdateMember(ctx, actor, jsonapi.Patch[MemberFields]{ByID: in, Fields: map[string]jsontext.Value{"status": jsontext.Value(`"archived"`)}})
	if member.Ended == nil {
		member.Ended = &EndedAccess{}
	}
	return member, err
}

// endAccess revokes the tokens and cancels the waiting calls of member, whom tx has archived.
func (s *Members) endAccess(ctx context.Context, tx pgx.Tx, actor access.Actor, member Member) (*EndedAccess, error) {
	tokens, err := db.QueryAll[struct {
		RevokedToken
		IsClient bool
	}](ctx, tx, `
		SELECT t.id, t.kind, t.name, coalesce(g.name, '') AS gateway_name, coalesce(a.name, '') AS agent_name,
			t.kind = 'gateway' AND NOT EXISTS (SELECT FROM gateway_tokens WHERE id = t.id AND issuer IS NULL) AS is_client
		FROM (SELECT * FROM tokens WHERE `+memberTokensPredicate+`) t
			LEFT JOIN gateways g ON g.id = t.gateway_id LEFT JOIN agents a ON a.id = t.agent_id
		WHERE `+validTokenPredicate+` ORDER BY t.id`, actor.CompanyID, member.UserID)
	if err != nil {
		return nil, err
	}
	ended := &EndedAccess{}
	for _, token := range tokens {
		if token.IsClient {
			ended.Clients = append(ended.Clients, token.RevokedToken)
		} else {
			ended.Tokens = append(ended.Tokens, token.RevokedToken)
		}
	}
	if err := revokeMemberTokens(ctx, tx, actor, member.UserID); err != nil || s.CancelWaitingCalls == nil {
		return ended, err
	}
	ended.Calls, err = s.CancelWaitingCalls(ctx, tx, actor, member.PrincipalID)
	for i, call := range ended.Calls {
		if !actor.CanSee(call.IdentityOwnerID) {
			ended.Calls[i].Scope = ""
		}
	}
	return ended, err
}
