package identity

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// ClaimedUser is a user as the identity provider describes them at a sign-in.
type ClaimedUser struct {
	ID          ids.UUID // empty until the user has an account
	Name, Email string
	GroupValues []string // the values of the groups claim
}

// ListJoinableCompanies returns the companies in which a gateway allows one of user's claimed groups to sign in.
// It omits a company that has a member, in any status, with the user's ID or email address, so a removed member does not rejoin.
func ListJoinableCompanies(ctx context.Context, q db.Querier, user ClaimedUser) ([]ids.UUID, error) {
	return db.QueryValues[ids.UUID](ctx, q, `
		SELECT c.id FROM companies c
		WHERE c.id IN (SELECT company_id FROM groups WHERE claim_value = ANY($3)) AND c.status <> 'archived' AND CASE
			WHEN EXISTS (SELECT FROM memberships WHERE company_id = c.id AND principal_id = $1) THEN false
			WHEN EXISTS (SELECT FROM memberships m JOIN users u ON u.id = m.principal_id WHERE m.company_id = c.id AND lower(u.email) = lower($2)) THEN false
			ELSE EXISTS (
				SELECT FROM gateways w JOIN groups g USING (company_id)
				WHERE w.company_id = c.id AND w.status = 'active' AND g.claim_value = ANY($3)
					AND (w.auth_config #>> '{signIn,enabled}')::boolean AND NOT (w.auth_config #>> '{oauth,enabled}')::boolean
					AND (w.auth_config #> '{signIn,allowedGroupIds}')::jsonb ? g.id::text)
		END ORDER BY c.id`, user.ID, user.Email, user.GroupValues)
}

// CreateClaimedUser creates an account that has no membership yet, and returns its ID.
func CreateClaimedUser(ctx context.Context, tx pgx.Tx, user ClaimedUser) (ids.UUID, error) {
	return db.QueryValue[ids.UUID](ctx, tx, `INSERT INTO users (id, name, email) VALUES ($1, $2, $3) RETURNING id`, ids.New(), user.Name, user.Email)
}

// selectUndiscovered selects the claim values $2 for which a sign-in of the member with the alias m creates a group, up to $3 groups in the company.
const selectUndiscovered = `
	SELECT value FROM unnest($2::text[]) value
	WHERE m.status = 'active' AND length(value) <= 160
		AND NOT EXISTS (SELECT FROM groups WHERE company_id = m.company_id AND claim_value = value)
		AND NOT EXISTS (SELECT FROM groups WHERE company_id = m.company_id AND lower(name) = lower(value))
	LIMIT greatest($3 - (SELECT count(*) FROM groups WHERE company_id = m.company_id), 0)`

// ApplyClaims adds user to each joinable company, and replaces their claim memberships in all of their companies.
// It locks and invalidates the configuration only of a company in which something changes.
func (s *Groups) ApplyClaims(ctx context.Context, user ClaimedUser) error {
	joinableIDs, err := ListJoinableCompanies(ctx, s.Pool, user)
	if err != nil {
		return err
	}
	outdatedIDs, err := db.QueryValues[ids.UUID](ctx, s.Pool, `
		SELECT company_id FROM memberships m WHERE principal_id = $1 AND (EXISTS (`+selectUndiscovered+`) OR
			ARRAY(SELECT group_id FROM group_members WHERE company_id = m.company_id AND user_id = $1 AND source = 'claim' ORDER BY 1) <>
			ARRAY(SELECT id FROM groups WHERE company_id = m.company_id AND claim_value = ANY($2) ORDER BY 1))`, user.ID, user.GroupValues, maxDiscoveredGroups)
	if err != nil {
		return err
	}
	for _, companyID := range slices.Concat(outdatedIDs, joinableIDs) {
		actor := access.Actor{Kind: access.Browser, CompanyID: companyID, UserID: user.ID}
		if _, err := audit.ChangeConfigIfModified(ctx, s.Pool, actor, "user.groups_changed", func(tx pgx.Tx, entry *audit.Entry) (change claimChange, err error) {
			if slices.Contains(joinableIDs, companyID) {
				err = joinCompany(ctx, tx, actor, user)
			}
			if err == nil {
				change, err = replaceClaimGroups(ctx, tx, companyID, user)
			}
			*entry = audit.Entry{ID: user.ID, After: change}
			return change, err
		}); err != nil {
			return err
		}
	}
	return nil
}

// joinCompany creates user's membership in the actor's company. It returns audit.ErrUnchanged if the company is no longer joinable.
func joinCompany(ctx context.Context, tx pgx.Tx, actor access.Actor, user ClaimedUser) error {
	joinableIDs, err := ListJoinableCompanies(ctx, tx, user)
	if err != nil {
		return err
	} else if !slices.Contains(joinableIDs, actor.CompanyID) {
		return audit.ErrUnchanged
	}
	_, err = audit.ChangeConfig(ctx, tx, actor, "member.joined", func(tx pgx.Tx, entry *audit.Entry) (member Member, err error) {
		id, err := insertMembership(ctx, tx, actor.CompanyID, "user", user.ID, access.CallerRole)
		if err == nil {
			member, err = findMember(ctx, tx, actor.CompanyID, id)
		}
		*entry = audit.Entry{ID: id, After: member}
		return member, err
	})
	return err
}

// claimChange lists the names of the groups that a sign-in changed.
type claimChange struct {
	CreatedGroups []string `json:"createdGroups,omitempty"`
	AddedGroups   []string `json:"addedGroups,omitempty"`
	RemovedGroups []string `json:"removedGroups,omitempty"`
}

// replaceClaimGroups returns audit.ErrUnchanged if a concurrent sign-in has already made the change.
func replaceClaimGroups(ctx context.Context, tx pgx.Tx, companyID ids.UUID, user ClaimedUser) (change claimChange, err error) {
	if change.CreatedGroups, err = db.QueryValues[string](ctx, tx, `
		INSERT INTO groups (id, company_id, name, claim_value, discovered)
		SELECT gen_random_uuid(), m.company_id, value, value, true FROM memberships m, LATERAL (`+selectUndiscovered+`) undiscovered
		WHERE m.principal_id = $1 AND m.company_id = $4
		ON CONFLICT DO NOTHING RETURNING name`, user.ID, user.GroupValues, maxDiscoveredGroups, companyID); err != nil {
		return change, err
	}
	err = tx.QueryRow(ctx, `
		WITH claimed AS (
			SELECT id FROM groups WHERE company_id = $1 AND claim_value = ANY($3)
		), added AS (
			INSERT INTO group_members (company_id, group_id, user_id, source) SELECT $1, id, $2, 'claim' FROM claimed ON CONFLICT DO NOTHING RETURNING group_id
		), removed AS (
			DELETE FROM group_members WHERE company_id = $1 AND user_id = $2 AND source = 'claim' AND group_id NOT IN (SELECT id FROM claimed) RETURNING group_id
		) SELECT ARRAY(SELECT name FROM added JOIN groups ON id = group_id ORDER BY 1), ARRAY(SELECT name FROM removed JOIN groups ON id = group_id ORDER BY 1)`,
		companyID, user.ID, user.GroupValues).Scan(&change.AddedGroups, &change.RemovedGroups)
	if err == nil && len(change.AddedGroups)+len(change.RemovedGroups) == 0 {
		err = audit.ErrUnchanged
	}
	return change, err
}

// DependsOnClaims reports whether a company of userID has a rule or a gateway that uses a group with a claim value.
func (s *Groups) DependsOnClaims(ctx context.Context, q db.Querier, userID ids.UUID) (bool, error) {
	companyIDs, err := db.QueryValues[ids.UUID](ctx, q, `SELECT company_id FROM memberships WHERE principal_id = $1 AND status <> 'archived'`, userID)
	for _, companyID := range companyIDs {
		groups, err := db.QueryAll[Group](ctx, q, selectGroups+` AND claim_value IS NOT NULL`, companyID, false)
		if err != nil {
			return false, err
		}
		if uses, err := s.FindUses(ctx, q, companyID, groups...); err != nil || len(uses) > 0 {
			return true, err
		}
	}
	return false, err
}
