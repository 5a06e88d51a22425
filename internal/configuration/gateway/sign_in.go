package gateway

import (
	"context"
	"slices"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// ErrUserNotAllowed is returned for a signed-in client, or a member with access.CallerRole, whose user is not on the gateway's list.
var ErrUserNotAllowed = apierror.New(apierror.KindForbidden, "gateway_user_not_allowed",
	"This gateway does not allow your account. Ask an admin to add you, or one of your groups, to it")

// SignInConfig allows a gateway's clients to sign in at Toolgate's own authorization server.
// The company's owners and admins are always allowed.
type SignInConfig struct {
	Enabled         bool       `json:"enabled"`
	AllowedUserIDs  []ids.UUID `json:"allowedUserIds" validate:"max=5000,unique,dive,required"`
	AllowedGroupIDs []ids.UUID `json:"allowedGroupIds" validate:"max=1000,unique,dive,required"`
}

func (c SignInConfig) listReferences() rules.References {
	return rules.References{"userId": c.AllowedUserIDs, "groupId": c.AllowedGroupIDs}
}

// UsesSignIn reports whether Toolgate is the gateway's authorization server. An external issuer takes precedence,
// because clients use only the first authorization server that the metadata lists.
func (c AuthConfig) UsesSignIn() bool { return c.SignIn.Enabled && !c.OAuth.Enabled }

// CheckSignIn returns an error unless the gateway accepts the signed-in clients of userID.
func (g *Compiled) CheckSignIn(userID ids.UUID) error {
	switch {
	case g.Status != "active" || !g.AuthConfig.UsesSignIn():
		return ErrDisabled
	case g.memberRoles[userID] == "":
		return errNotMember
	case !g.signInUsers[userID]:
		return ErrUserNotAllowed
	}
	return nil
}

// loadSignInUsers returns, by gateway ID, the users who may sign in to each of a company's gateways.
func loadSignInUsers(ctx context.Context, q db.Querier, companyID ids.UUID, gateways []Gateway) (map[ids.UUID]map[ids.UUID]bool, error) {
	gateways = slices.DeleteFunc(slices.Clone(gateways), func(g Gateway) bool { return g.Status != "active" || !g.AuthConfig.UsesSignIn() })
	if len(gateways) == 0 {
		return nil, nil
	}
	var userIDs, groupIDs []ids.UUID
	for _, g := range gateways {
		userIDs, groupIDs = append(userIDs, g.AuthConfig.SignIn.AllowedUserIDs...), append(groupIDs, g.AuthConfig.SignIn.AllowedGroupIDs...)
	}
	// listed_id is the user or the group that a gateway must list, or null for an admin.
	rows, err := db.QueryAll[struct{ ListedID, UserID ids.UUID }](ctx, q, `
		WITH callers AS MATERIALIZED (`+selectCallerMembers+`)
		SELECT NULL::uuid AS listed_id, principal_id AS user_id FROM (`+selectCallerMembers+`
			AND (membership_role IN ('owner', 'admin') OR principal_id IN (SELECT id FROM users WHERE instance_admin))) admins
		UNION ALL SELECT principal_id, principal_id FROM callers WHERE principal_id IN (SELECT unnest($2::uuid[]))
		UNION ALL SELECT group_id, user_id FROM group_members WHERE company_id = $1 AND group_id = ANY($3::uuid[]) AND user_id IN (SELECT principal_id FROM callers)`,
		companyID, userIDs, groupIDs)
	usersByListedID := map[ids.UUID][]ids.UUID{}
	for _, row := range rows {
		usersByListedID[row.ListedID] = append(usersByListedID[row.ListedID], row.UserID)
	}
	usersByGateway := make(map[ids.UUID]map[ids.UUID]bool, len(gateways))
	for _, g := range gateways {
		usersByGateway[g.ID] = map[ids.UUID]bool{}
		for _, listedID := range slices.Concat([]ids.UUID{""}, g.AuthConfig.SignIn.AllowedUserIDs, g.AuthConfig.SignIn.AllowedGroupIDs) {
			for _, userID := range usersByListedID[listedID] {
				usersByGateway[g.ID][userID] = true
			}
		}
	}
	return usersByGateway, err
}
