package authserver

import (
	"context"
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

const auditEntityType = "signed_in_client"

type auditDetails struct {
	ClientName   string   `json:"clientName"`
	RedirectHost string   `json:"redirectHost"`
	GatewayID    ids.UUID `json:"gatewayId"`
	UserID       ids.UUID `json:"userId"`
}

// SignedInClient is a client that a user has authorized for one gateway. ID is the tokenId of its calls.
type SignedInClient struct {
	ID           ids.UUID   `json:"id"`
	Name         string     `json:"name"`
	ClientID     string     `json:"clientId"`
	RedirectURI  string     `json:"redirectUri"`
	RedirectHost string     `json:"redirectHost" db:"-"`
	GatewayID    ids.UUID   `json:"gatewayId"`
	GatewayName  string     `json:"gatewayName"`
	UserID       ids.UUID   `json:"userId"`
	UserName     string     `json:"userName"`
	CreatedAt    time.Time  `json:"createdAt"`
	LastUsedAt   *time.Time `json:"lastUsedAt"`
	ExpiresAt    time.Time  `json:"expiresAt"`
	RevokedAt    *time.Time `json:"revokedAt"`
}

// SignedInClientFilter selects one page of the active clients.
type SignedInClientFilter struct {
	jsonapi.Paging
	GatewayID ids.UUID `json:"-" query:"gatewayId"`
	UserID    ids.UUID `json:"-" query:"userId"`
}

// SignedInClientList is one page of clients, oldest first.
type SignedInClientList struct {
	Clients []SignedInClient `json:"clients"`
	jsonapi.Page
}

const isActiveSQL = `t.revoked_at IS NULL AND t.expires_at > now()`

// queryClients returns the clients of companyID that satisfy sqlSuffix, a condition with optional further clauses. args start at $2.
func queryClients(ctx context.Context, q db.Querier, companyID ids.UUID, sqlSuffix string, args ...any) ([]SignedInClient, error) {
	clients, err := db.QueryAll[SignedInClient](ctx, q, `
		SELECT s.id, t.name, s.client_id, s.redirect_uri, t.gateway_id, g.name AS gateway_name, t.user_id, u.name AS user_name,
			t.created_at, t.last_used_at, t.expires_at, t.revoked_at
		FROM signed_in_clients s JOIN tokens t ON t.id = s.id JOIN gateways g ON g.id = t.gateway_id JOIN users u ON u.id = t.user_id
		WHERE s.company_id = $1 AND `+sqlSuffix, append([]any{companyID}, args...)...)
	for i := range clients {
		clients[i].RedirectHost = formatRedirectHost(clients[i].RedirectURI)
	}
	return clients, err
}

// canManage reports whether actor may see and revoke the clients of userID.
func canManage(actor access.Actor, userID ids.UUID) bool {
	return userID == actor.UserID || actor.HasPermission(access.ToolsAdmin)
}

// ListSignedInClients returns the actor's active clients, or those of all members if the actor has tools:admin.
func (s *Service) ListSignedInClients(ctx context.Context, actor access.Actor, in SignedInClientFilter) (list SignedInClientList, err error) {
	paging := in.WithDefaultLimit()
	clients, err := queryClients(ctx, s.Pool, actor.CompanyID, isActiveSQL+` AND g.status <> 'archived' AND (t.user_id = $2 OR $3)
		AND t.gateway_id = coalesce($4, t.gateway_id) AND t.user_id = coalesce($5, t.user_id) AND s.id > $6 ORDER BY s.id LIMIT $7`,
		actor.UserID, actor.HasPermission(access.ToolsAdmin), in.GatewayID, in.UserID, paging.GetCursorArg(), paging.GetLimitArg())
	list.Clients, list.Page = jsonapi.Paginate(paging, clients, func(c SignedInClient) ids.UUID { return c.ID })
	return list, err
}

// RevokeSignedInClient invalidates a client's tokens, and cancels its unsent calls. It is idempotent.
func (s *Service) RevokeSignedInClient(ctx context.Context, actor access.Actor, in jsonapi.ByID) (client SignedInClient, err error) {
	err = db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) (err error) {
		if client, err = findSignedInClient(ctx, tx, actor.CompanyID, in.ID); err != nil {
			return err
		} else if !canManage(actor, client.UserID) {
			return errClientNotFound
		}
		if err := revokeClient(ctx, tx, actor, in.ID, ""); err != nil {
			return err
		}
		client, err = findSignedInClient(ctx, tx, actor.CompanyID, in.ID)
		return err
	})
	return client, err
}

var errClientNotFound = apierror.NotFound("Client")

func findSignedInClient(ctx context.Context, q db.Querier, companyID, tokenID ids.UUID) (SignedInClient, error) {
	clients, err := queryClients(ctx, q, companyID, `s.id = $2`, tokenID)
	if err != nil {
		return SignedInClient{}, err
	} else if len(clients) == 0 {
		return SignedInClient{}, errClientNotFound
	}
	return clients[0], nil
}

// revokeClient revokes the client tokenID and audits that with reasonCode, unless it is revoked already.
func revokeClient(ctx context.Context, tx pgx.Tx, actor access.Actor, tokenID ids.UUID, reasonCode string) error {
	client, err := findSignedInClient(ctx, tx, actor.CompanyID, tokenID)
	if err != nil || client.RevokedAt != nil {
		return err
	}
	if _, err := identity.RevokeToken(ctx, tx, tokenID); err != nil {
		return err
	}
	_, err = audit.RecordEvent(ctx, tx, actor, audit.Event{
		Action: "signed_in_client.revoked", ReasonCode: reasonCode, EntityType: auditEntityType, EntityID: string(tokenID),
		Details: auditDetails{ClientName: client.Name, RedirectHost: client.RedirectHost, GatewayID: client.GatewayID, UserID: client.UserID},
	})
	return err
}
