package rules

import (
	"context"
	"maps"
	"slices"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// companyObjectQueries selects a company's IDs for each selector key. Projects, routines and issues are
// defined in the caller's system, so any UUID is valid for them.
var companyObjectQueries = map[string]string{
	"companyId":      `SELECT id FROM companies WHERE id = $1`,
	"agentId":        `SELECT id FROM agents WHERE company_id = $1`,
	"userId":         `SELECT principal_id FROM memberships WHERE company_id = $1 AND principal_type = 'user'`,
	"groupId":        `SELECT id FROM groups WHERE company_id = $1`,
	"tokenId":        `SELECT id FROM tokens WHERE company_id = $1 OR company_id IS NULL AND user_id IN (SELECT principal_id FROM memberships WHERE company_id = $1)`,
	"gatewayId":      `SELECT id FROM gateways WHERE company_id = $1`,
	"applicationId":  `SELECT id FROM applications WHERE company_id = $1`,
	"connectionId":   `SELECT id FROM connections WHERE company_id = $1`,
	"catalogEntryId": `SELECT id FROM catalog_entries WHERE company_id = $1`,
}

// References groups IDs by selector key, such as "agentId".
type References map[string][]ids.UUID

// Validate rejects an ID that does not exist in the company.
func (r References) Validate(ctx context.Context, q db.Querier, companyID ids.UUID) error {
	for _, key := range slices.Sorted(maps.Keys(r)) {
		if companyObjectQueries[key] == "" || len(r[key]) == 0 {
			continue
		}
		unknownIDs, err := db.QueryValues[ids.UUID](ctx, q, `
			SELECT requested FROM unnest($2::uuid[]) requested
			WHERE NOT EXISTS (SELECT FROM (`+companyObjectQueries[key]+`) existing (id) WHERE existing.id = requested) LIMIT 1`, companyID, r[key])
		if err != nil {
			return err
		}
		if len(unknownIDs) > 0 {
			return apierror.Unprocessable("%s %s does not belong to this company", key, unknownIDs[0])
		}
	}
	return nil
}

// Subtract returns r without the IDs in old, so that a reference to a deleted object does not prevent an edit.
func (r References) Subtract(old References) References {
	added := References{}
	for key, referencedIDs := range r {
		oldIDs := slices.Sorted(slices.Values(old[key]))
		added[key] = slices.DeleteFunc(slices.Clone(referencedIDs), func(id ids.UUID) bool {
			_, found := slices.BinarySearch(oldIDs, id)
			return found
		})
	}
	return added
}

// validateApprovers rejects a policy that lists a non-member, or too few users who may decide. A policy
// that lists no users is valid, since members can be added later.
func validateApprovers(ctx context.Context, q db.Querier, companyID ids.UUID, p policy.Policy) error {
	approverIDs := p.ListApproverIDs()
	if len(approverIDs) == 0 {
		return nil
	}
	if err := (References{"userId": approverIDs}).Validate(ctx, q, companyID); err != nil {
		return err
	}
	approvers, err := ListApprovers(ctx, q, companyID)
	if err != nil {
		return err
	}
	var eligibleUserIDs []ids.UUID
	for _, a := range approvers {
		if a.DecidesSharedCalls && slices.Contains(approverIDs, a.UserID) {
			eligibleUserIDs = append(eligibleUserIDs, a.UserID)
		}
	}
	return p.ValidateQuorum(eligibleUserIDs)
}
