package reporting

import (
	"cmp"
	"context"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// OwnAccount is a connection that accepts a personal identity, with the state of the user's identity.
type OwnAccount struct {
	ConnectionID    ids.UUID `json:"connectionId"`
	ConnectionName  string   `json:"connectionName"`
	UsesOAuth       bool     `json:"usesOAuth"`
	CredentialNames []string `json:"credentialNames"` // the configPath of each secret that an identity needs
	GrantID         ids.UUID `json:"grantId"`         // empty if the user has no identity
	Status          string   `json:"status"`          // the grant's status, or not_connected
}

// OwnAccountList is the result of ListOwnAccounts.
type OwnAccountList struct {
	Accounts []OwnAccount `json:"accounts"`
}

// ListOwnAccounts returns the connections at which the actor has a personal identity, and those that
// accept one and have a tool that the actor can call through a gateway. They are sorted by name.
func (s *Service) ListOwnAccounts(ctx context.Context, actor access.Actor, _ jsonapi.None) (list OwnAccountList, err error) {
	accountsByConnection, err := s.findCallableConnections(ctx, actor)
	if err != nil {
		return list, err
	}
	grants, err := db.QueryAll[struct {
		ID, ConnectionID ids.UUID
		Status           string
	}](ctx, s.Pool, `SELECT id, connection_id, status FROM connection_grants WHERE company_id = $1 AND subject_user_id = $2 AND status <> 'revoked'`,
		actor.CompanyID, actor.UserID)
	if err != nil {
		return list, err
	}
	for _, grant := range grants {
		accountsByConnection[grant.ConnectionID] = OwnAccount{GrantID: grant.ID, Status: grant.Status}
	}
	for connectionID, account := range accountsByConnection {
		c, err := catalog.FindConnection(ctx, s.Pool, actor.CompanyID, connectionID)
		if err != nil {
			return list, err
		}
		if c.AcceptsPersonalGrants() {
			account.ConnectionID, account.ConnectionName, account.UsesOAuth, account.CredentialNames = c.ID, c.Name, c.AuthKind == "oauth", c.ListCredentialNames()
			list.Accounts = append(list.Accounts, account)
		}
	}
	slices.SortFunc(list.Accounts, func(a, b OwnAccount) int {
		return cmp.Or(cmp.Compare(a.ConnectionName, b.ConnectionName), cmp.Compare(a.ConnectionID, b.ConnectionID))
	})
	return list, nil
}

// findCallableConnections returns an unconnected account, by connection ID, for each connection with a tool that a gateway lists for the actor.
func (s *Service) findCallableConnections(ctx context.Context, actor access.Actor) (map[ids.UUID]OwnAccount, error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return nil, err
	}
	accounts := map[ids.UUID]OwnAccount{}
	for _, g := range snap.Gateways {
		if g.CheckToken("", actor.UserID) != nil {
			continue
		}
		caller := snap.BuildCaller(g.ApplyContext(access.Actor{Kind: access.GatewayToken, CompanyID: actor.CompanyID, GatewayID: g.ID, UserID: actor.UserID}))
		for _, tool := range discovery.ListVisible(snap, caller, time.Now()) {
			accounts[tool.Connection.ID] = OwnAccount{Status: "not_connected"}
		}
	}
	return accounts, nil
}
