package identity

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const inviteLifetime = 7 * 24 * time.Hour

var errAccountInUse = apierror.Conflict("account_in_use",
	"This member has signed in, has had a key, or is in another company too. An admin can reset their sign-in instead")

// NewMember is the input of AddMember. Email is unverified and the invitation link grants access to the account,
// so it always creates a new user. Only an instance admin can add an existing user, by UserID.
type NewMember struct {
	Name           string      `json:"name" validate:"required_without=UserID,max=160"`
	Email          string      `json:"email" validate:"required_without=UserID,omitempty,email,max=254"`
	UserID         ids.UUID    `json:"userId"`
	MembershipRole access.Role `json:"membershipRole" validate:"oneof=owner admin operator member viewer caller"`
}

// SetDefaults implements jsonapi.Defaulter.
func (m *NewMember) SetDefaults() { m.MembershipRole = access.Operator }

// InvitedMember is a member with the one-time sign-in link of a new user.
type InvitedMember struct {
	Member
	InviteURL string `json:"inviteUrl,omitzero"`
}

// AddMember adds a user to the company.
func (s *Members) AddMember(ctx context.Context, actor access.Actor, in NewMember) (InvitedMember, error) {
	if err := requireAdminForRoles(actor, in.MembershipRole); err != nil {
		return InvitedMember{}, err
	}
	if in.UserID != "" {
		if err := access.InstanceAdmin.Check(actor); err != nil {
			return InvitedMember{}, err
		}
	}
	return audit.ChangeConfig(ctx, s.Pool, actor, "member.created", func(tx pgx.Tx, entry *audit.Entry) (invited InvitedMember, err error) {
		if err := requireNotMember(ctx, tx, actor.CompanyID, in); err != nil {
			return invited, err
		}
		if in.UserID == "" {
			in.UserID = ids.New()
			if _, err := tx.Exec(ctx, `INSERT INTO users (id, name, email) VALUES ($1, $2, $3)`, in.UserID, in.Name, in.Email); err != nil {
				return invited, err
			}
			if invited.InviteURL, err = s.createInvitation(ctx, tx, in.UserID); err != nil {
				return invited, err
			}
		} else if err := requireUser(ctx, tx, in.UserID); err != nil {
			return invited, err
		}
		id, err := insertMembership(ctx, tx, actor.CompanyID, "user", in.UserID, in.MembershipRole)
		if err != nil {
			return invited, err
		}
		invited.Member, err = findMember(ctx, tx, actor.CompanyID, id)
		*entry = audit.Entry{ID: id, After: invited.Member}
		return invited, err
	})
}

func (s *Members) createInvitation(ctx context.Context, tx pgx.Tx, userID ids.UUID) (url string, err error) {
	if _, err := tx.Exec(ctx, `UPDATE users SET invited_until = now() + $2 WHERE id = $1`, userID, inviteLifetime); err != nil {
		return "", err
	}
	return mintSignInLink(ctx, tx, s.PublicURL, userID, invitationLink, inviteLifetime)
}

// ReinviteMember replaces an expired or lost invitation. The actor receives the link, which grants access to the account,
// so the account must be unused and must belong to no other company.
func (s *Members) ReinviteMember(ctx context.Context, actor access.Actor, in jsonapi.ByID) (invited InvitedMember, err error) {
	invited.Member, err = s.changeMember(ctx, actor, "member.reinvited", in.ID, func(tx pgx.Tx, m Member) error {
		if err := requireAdminForRoles(actor, m.MembershipRole); err != nil {
			return err
		}
		// The delete blocks on a concurrent redemption of the old link, so the check below sees that sign-in.
		if _, err := tx.Exec(ctx, deleteSignInLinksSQL, m.UserID); err != nil {
			return err
		}
		unused, err := db.QueryValue[bool](ctx, tx, `
			SELECT EXISTS (SELECT FROM users WHERE id = $1 AND invited_until IS NOT NULL FOR NO KEY UPDATE)
				AND NOT EXISTS (SELECT FROM tokens WHERE kind = 'board' AND user_id = $1)
				AND NOT EXISTS (SELECT FROM memberships WHERE principal_id = $1 AND id <> $2)`, m.UserID, m.ID)
		if err != nil {
			return err
		} else if !unused {
			return errAccountInUse
		}
		invited.InviteURL, err = s.createInvitation(ctx, tx, m.UserID)
		return err
	})
	return invited, err
}

func requireNotMember(ctx context.Context, tx pgx.Tx, companyID ids.UUID, in NewMember) error {
	isMember, err := db.QueryValue[bool](ctx, tx, `
		SELECT EXISTS (SELECT FROM memberships m JOIN users u ON u.id = m.principal_id
			WHERE m.company_id = $1 AND (u.id = $2 OR lower(u.email) = lower($3)))`, companyID, in.UserID, in.Email)
	if err == nil && isMember {
		return apierror.Conflict("member_exists", "This user is already a member of the company")
	}
	return err
}

func requireUser(ctx context.Context, q db.Querier, id ids.UUID) error {
	_, err := db.QueryOne[struct{ ID ids.UUID }](ctx, q, "User", `SELECT id FROM users WHERE id = $1`, id)
	return err
}
