package identity

import (
	"context"
	"reflect"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

var (
	errAgentAccount  = apierror.Unprocessable("This member is an agent. Change its name on the agent")
	errSharedAccount = apierror.Conflict("account_has_other_access", "This member is an instance admin or also belongs to another company, so you cannot make this change to their account")
	errEmailInUse    = apierror.Conflict("account_in_use", "This member signs in with their current email address. Reset their sign-in, and then change the address")
)

// accountState is what decides whether a company may change a user's name and email address.
type accountState struct{ HasOtherAccess, HasCredentials, IsInvited bool }

// updateAccount stores the name and the email address in next, if they differ from those of current.
// It validates only changed values, because a stored value may come from an identity provider with other limits.
func (s *Members) updateAccount(ctx context.Context, tx pgx.Tx, actor access.Actor, current Member, next MemberFields) error {
	changesName, changesEmail := next.Name != current.Name, !reflect.DeepEqual(next.Email, current.Email)
	if !changesName && !changesEmail {
		return nil
	} else if current.UserID == "" {
		return errAgentAccount
	}
	var changed struct {
		Name  *string `json:"name" validate:"omitnil,name"`
		Email *string `json:"email" validate:"omitnil,email,max=254"`
	}
	if changesName {
		changed.Name = &next.Name
	}
	if changesEmail {
		if changed.Email = next.Email; next.Email == nil {
			return apierror.InvalidField("email", "is required")
		}
	}
	if err := jsonapi.Validate(&changed); err != nil {
		return err
	}
	// The row lock waits for a concurrent sign-in or password change, so that the next query sees its credentials.
	if _, err := tx.Exec(ctx, `SELECT FROM users WHERE id = $1 FOR UPDATE`, current.UserID); err != nil {
		return err
	}
	account, err := db.QueryOne[accountState](ctx, tx, "User", `
		SELECT instance_admin OR EXISTS (SELECT FROM memberships WHERE principal_id = $1 AND id <> $2) AS has_other_access,
			EXISTS (SELECT FROM passwords WHERE user_id = $1) OR EXISTS (SELECT FROM sso_accounts WHERE user_id = $1)
				OR EXISTS (SELECT FROM tokens t WHERE t.user_id = $1 AND t.kind IN ('board', 'browser', 'gateway') AND `+validTokenPredicate+`) AS has_credentials,
			invited_until IS NOT NULL AS is_invited
		FROM users WHERE id = $1`, current.UserID, current.ID)
	if err != nil {
		return err
	}
	if account.HasOtherAccess && (changesEmail || !actor.InstanceAdmin && actor.UserID != current.UserID) {
		return errSharedAccount
	}
	if changesEmail {
		if err := s.prepareEmailChange(ctx, tx, actor, current, account, *next.Email); err != nil {
			return err
		}
	}
	_, err = tx.Exec(ctx, `UPDATE users SET name = $2, email = $3 WHERE id = $1`, current.UserID, next.Name, next.Email)
	return err
}

// prepareEmailChange applies the rules of an invitation or of a sign-in reset, because single sign-on gives the account to the owner of email.
func (s *Members) prepareEmailChange(ctx context.Context, tx pgx.Tx, actor access.Actor, member Member, account accountState, email string) error {
	if account.HasCredentials {
		return errEmailInUse
	}
	if err := checkResetRole(actor, member); err != nil && !account.IsInvited {
		return err
	}
	isTaken, err := db.QueryValue[bool](ctx, tx, `
		SELECT EXISTS (SELECT FROM memberships m JOIN users u ON u.id = m.principal_id WHERE m.company_id = $1 AND u.id <> $2 AND lower(u.email) = lower($3))`,
		actor.CompanyID, member.UserID, email)
	if err != nil {
		return err
	} else if isTaken {
		return apierror.Conflict("member_exists", "Another member of the company has this email address")
	}
	return s.RevokePersonalGrants(ctx, tx, actor, member.UserID)
}
