package identity

import (
	"context"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// AuthenticateSlackEmail returns the only active member of companyID with email, which the company's Slack workspace has confirmed.
// It rejects a user whose invitation has expired.
func (s *Authenticator) AuthenticateSlackEmail(ctx context.Context, companyID ids.UUID, email string) (access.Actor, error) {
	users, err := db.QueryAll[struct {
		ID                  ids.UUID
		InstanceAdmin       bool
		IsInvitationExpired bool
	}](ctx, s.Pool, `
		SELECT u.id, u.instance_admin, (u.invited_until <= now()) IS TRUE AS is_invitation_expired FROM memberships m JOIN users u ON u.id = m.principal_id
		WHERE m.company_id = $1 AND m.status = 'active' AND $2 <> '' AND lower(u.email COLLATE "C") = lower($2 COLLATE "C") LIMIT 2`, companyID, email)
	switch {
	case err != nil:
		return access.Actor{}, err
	case len(users) == 0:
		return access.Actor{}, apierror.Forbidden("No active Toolgate member has the confirmed email address of your Slack account")
	case len(users) > 1:
		return access.Actor{}, apierror.Forbidden("Several Toolgate members have the email address of your Slack account")
	case users[0].IsInvitationExpired:
		return access.Actor{}, apierror.Forbidden("Your Toolgate invitation expired before you signed in. Use single sign-on, or accept a new invitation from an admin")
	}
	actor, _, err := s.ResolveMembership(ctx, access.Actor{Kind: access.Browser, UserID: users[0].ID, InstanceAdmin: users[0].InstanceAdmin}, companyID)
	return actor, err
}
