package identity

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

var (
	errResetNeedsAdmin = apierror.Forbidden("Only an owner or admin can reset a member's sign-in")
	errResetNeedsOwner = apierror.Forbidden("Only an owner can reset an owner's sign-in")
	errResetOwnAccount = apierror.Conflict("own_account", "You cannot reset your own sign-in. Change your password under Account")
	errResetAgent      = apierror.Unprocessable("This member is an agent, which has keys and no sign-in")

	errResetInstanceAdmin = apierror.Conflict("account_has_other_access",
		"This member is an instance admin. On the server, 'toolgate admin login-link' prints a sign-in link")
	errResetOtherCompany = apierror.Conflict("account_has_other_access",
		"This member also belongs to another company, so only an instance admin can reset their sign-in")
)

// ResetSignIn removes a member's credentials and personal identities, and returns a one-time sign-in link.
// The caller receives that link, so the account must have no access that the caller lacks.
func (s *Members) ResetSignIn(ctx context.Context, actor access.Actor, in jsonapi.ByID) (InvitedMember, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "member.sign_in_reset", func(tx pgx.Tx, entry *audit.Entry) (reset InvitedMember, err error) {
		target, err := findMember(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return reset, err
		}
		if err := checkResetAllowed(ctx, tx, actor, target); err != nil {
			return reset, err
		}
		if err := s.removeCredentials(ctx, tx, actor, target); err != nil {
			return reset, err
		}
		if reset.InviteURL, err = mintSignInLink(ctx, tx, s.PublicURL, target.UserID, invitationLink, inviteLifetime); err != nil {
			return reset, err
		}
		reset.Member, err = findMember(ctx, tx, actor.CompanyID, in.ID)
		*entry = audit.Entry{ID: in.ID, After: reset.Member}
		return reset, err
	})
}

// MayBeResetBy reports whether the actor's role allows resetting this member. ResetSignIn also checks the account's other access.
func (m Member) MayBeResetBy(actor access.Actor) bool { return checkResetRole(actor, m) == nil }

func checkResetRole(actor access.Actor, target Member) error {
	switch {
	case !actor.IsAdmin():
		return errResetNeedsAdmin
	case target.UserID == "":
		return errResetAgent
	case target.UserID == actor.UserID:
		return errResetOwnAccount
	case target.MembershipRole == access.Owner && actor.Role != access.Owner && !actor.InstanceAdmin:
		return errResetNeedsOwner
	}
	return nil
}

func checkResetAllowed(ctx context.Context, q db.Querier, actor access.Actor, target Member) error {
	if err := checkResetRole(actor, target); err != nil {
		return err
	}
	// An inactive membership counts too, because the other company can reactivate it.
	account, err := db.QueryOne[struct{ InstanceAdmin, HasOtherCompany bool }](ctx, q, "User", `
		SELECT instance_admin, EXISTS (SELECT FROM memberships WHERE principal_id = $1 AND id <> $2) AS has_other_company
		FROM users WHERE id = $1`, target.UserID, target.ID)
	switch {
	case err != nil:
		return err
	case account.InstanceAdmin:
		return errResetInstanceAdmin
	case account.HasOtherCompany && !actor.InstanceAdmin:
		return errResetOtherCompany
	}
	return nil
}

// removeCredentials revokes the tokens after the deletes, which wait for a concurrent sign-in, so that its cookie is revoked too.
// It clears invited_until, because ReinviteMember has weaker checks and must not apply to a reset account.
func (s *Members) removeCredentials(ctx context.Context, tx pgx.Tx, actor access.Actor, target Member) error {
	batch := &pgx.Batch{}
	QueueDeleteSignInLinks(batch, target.UserID)
	s.QueueDeleteCredentials(batch, target.UserID)
	batch.Queue(`UPDATE users SET invited_until = NULL WHERE id = $1`, target.UserID)
	if err := db.SendBatch(ctx, tx, batch); err != nil {
		return err
	}
	if err := revokeTokens(ctx, tx, actor, "sign_in_reset", `user_id = $1 AND kind IN ('board', 'browser', 'gateway')`, target.UserID); err != nil {
		return err
	}
	return s.RevokePersonalGrants(ctx, tx, actor, target.UserID)
}
