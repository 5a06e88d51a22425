package rules_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
	"toolgate/internal/testdb"
)

func TestPolicyLifecycle(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	const conditions = `{"arguments":{"fieldNotEquals":{"order":4611686018427387907}}}`
	saved := f.createPolicy(`{"name":"Orders","policyType":"allow","conditions":%s}`, conditions)
	assert.Equal(t, 100, saved.Priority)
	assert.Equal(t, `{}`, string(saved.Selectors))
	assert.Equal(t, conditions, string(saved.Conditions))
	assert.Equal(t, "allow_policy", f.decideCall().ReasonCode)

	_, err := f.CreatePolicy(ctx, f.owner, rules.CreateRequest{PolicyFields: saved.PolicyFields})
	requireAPIError(t, err, apierror.KindConflict, `A policy named "Orders" already exists`)
	_, err = f.patchPolicy(saved.ID, `{"selectors":{"toolname":"send"}}`)
	requireAPIError(t, err, apierror.KindInvalid, "selectors.toolname is not a known field")
	_, err = f.patchPolicy(saved.ID, `{"priority":10001}`)
	requireAPIError(t, err, apierror.KindInvalid, "priority must be at most 10000")
	_, err = f.patchPolicy(saved.ID, `{"policyType":"trust_rule"}`)
	requireAPIError(t, err, apierror.KindUnprocessable, "Trust rules are managed through")

	updated, err := f.patchPolicy(saved.ID, `{"policyType":"block","conditions":null,"description":"Closed"}`)
	require.NoError(t, err)
	assert.Equal(t, "Orders", updated.Name)
	assert.Equal(t, "Closed", f.decideCall().Explanation)

	_, err = f.DeletePolicy(ctx, f.owner, jsonapi.ByID{ID: saved.ID})
	require.NoError(t, err)
	assert.Equal(t, "deny_default", f.decideCall().ReasonCode)

	actions, err := db.QueryValues[string](ctx, f.pool, `SELECT action FROM audit_events WHERE actor_id = $1 ORDER BY seq`, f.owner.UserID)
	require.NoError(t, err)
	assert.Equal(t, []string{"tool_policy.created", "tool_policy.updated", "tool_policy.deleted"}, actions)
	assert.Equal(t, f.owner.ConfigVersion+3, testdb.RefreshActor(t, f.pool, f.owner).ConfigVersion)
}

func TestPoliciesAreScopedToCompany(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	otherOwner := testdb.CreateCompany(t, f.pool)
	saved := f.createPolicy(`{"name":"Mine","policyType":"allow","selectors":{"agentId":%q,"userIds":[%q],"projectId":%q}}`, f.agent.AgentID, f.owner.UserID, ids.New())

	_, err := f.CreatePolicy(ctx, otherOwner, rules.CreateRequest{PolicyFields: saved.PolicyFields})
	requireAPIError(t, err, apierror.KindUnprocessable, "agentId "+string(f.agent.AgentID)+" does not belong to this company")
	_, err = f.patchPolicy(saved.ID, `{"conditions":{"actor":{"userId":%q}}}`, otherOwner.UserID)
	requireAPIError(t, err, apierror.KindUnprocessable, "does not belong to this company")
	for _, key := range []string{"tokenId", "applicationId", "connectionId", "catalogEntryId"} {
		_, err = f.patchPolicy(saved.ID, `{"selectors":{%q:%q}}`, key, ids.New())
		requireAPIError(t, err, apierror.KindUnprocessable, key)
	}
	_, err = f.DeletePolicy(ctx, otherOwner, jsonapi.ByID{ID: saved.ID})
	requireAPIError(t, err, apierror.KindNotFound, "Policy not found")
	list, err := f.ListPolicies(ctx, otherOwner, jsonapi.Paging{})
	require.NoError(t, err)
	assert.Empty(t, list.Policies)

	f.execSQL(`DELETE FROM agents WHERE id = $1`, f.agent.AgentID)
	_, err = f.patchPolicy(saved.ID, `{"enabled":false}`)
	assert.NoError(t, err, "a reference to a deleted agent does not prevent an edit")
}

func TestReorderAndPaginatePolicies(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	var order []ids.UUID
	for i := range 102 {
		order = append(order, f.createPolicy(`{"name":"Policy %d","policyType":"block","selectors":{"toolName":"tool%[1]d"}}`, i).ID)
	}
	slices.Reverse(order)
	for _, invalidOrder := range [][]ids.UUID{order[1:], append(slices.Clone(order[1:]), ids.New())} {
		_, err := f.ReorderPolicies(ctx, f.owner, rules.ReorderRequest{PolicyIDs: invalidOrder})
		requireAPIError(t, err, apierror.KindUnprocessable, "Reorder must include every non-trust policy for the company")
	}
	before := time.Now()
	reordered, err := f.ReorderPolicies(ctx, f.owner, rules.ReorderRequest{PolicyIDs: order})
	require.NoError(t, err)
	assert.Equal(t, 100, reordered.Policies[0].Priority)
	assert.Equal(t, 10_200, reordered.Policies[101].Priority)
	assert.True(t, reordered.Policies[0].UpdatedAt.Before(before))
	_, err = f.patchPolicy(order[101], `{"name":"Last"}`)
	require.NoError(t, err, "a priority above the maximum, set by a reorder, does not prevent an edit")

	var paged []ids.UUID
	for page := (jsonapi.Paging{Limit: 40}); len(paged) == 0 || page.Cursor != ""; {
		list, err := f.ListPolicies(ctx, f.owner, page)
		require.NoError(t, err)
		for _, p := range list.Policies {
			paged = append(paged, p.ID)
		}
		page.Cursor = list.NextCursor
	}
	assert.Equal(t, order, paged)
	_, err = f.ListPolicies(ctx, f.owner, jsonapi.Paging{Cursor: ids.New()})
	requireAPIError(t, err, apierror.KindInvalid, "cursor")
}

func TestDuplicateIsDisabledAndWarnsWhenEnabled(t *testing.T) {
	f := newFixture(t)
	original := f.createPolicy(`{"name":"Stop","policyType":"block"}`)
	var duplicate rules.SavedPolicy
	for _, name := range []string{"Stop copy", "Stop copy 2"} {
		var err error
		duplicate, err = f.DuplicatePolicy(t.Context(), f.owner, rules.DuplicateRequest{ByID: jsonapi.ByID{ID: original.ID}})
		require.NoError(t, err)
		assert.Equal(t, name, duplicate.Name)
		assert.Equal(t, 101, duplicate.Priority)
		assert.False(t, duplicate.Enabled)
		assert.Empty(t, duplicate.Warnings)
	}
	enabled, err := f.patchPolicy(duplicate.ID, `{"enabled":true}`)
	require.NoError(t, err)
	require.Len(t, enabled.Warnings, 1)
	assert.Equal(t, original.ID, enabled.Warnings[0].ShadowedBy)
}

func TestBlockEditedAfterApprovalRequestDeniesCall(t *testing.T) {
	f := newFixture(t)
	f.createPolicy(`{"name":"Ask","policyType":"require_approval","priority":1}`)
	block := f.createPolicy(`{"name":"Stop","policyType":"block"}`)
	requestedAt := time.Now()
	setRequestedAt := func(c *policy.Call) { c.ApprovalRequestedAt = requestedAt }
	assert.Equal(t, policy.RequireApproval, f.decideCall(setRequestedAt).Effect)
	_, err := f.patchPolicy(block.ID, `{"selectors":{"toolName":"send"}}`)
	require.NoError(t, err)
	assert.Equal(t, policy.Deny, f.decideCall(setRequestedAt).Effect)
}

func TestLoadRulesIncludesGrantsOfActiveMembers(t *testing.T) {
	f := newFixture(t)
	for _, c := range []struct{ grants, status, expectedReason string }{
		{`[{"permissionKey":"tools:use"}]`, "active", "allow_explicit_grant"},
		{`[{"permissionKey":"tools:use","scope":{"allow":"tool:send"}}]`, "active", "allow_explicit_grant"},
		{`[{"permissionKey":"tools:use","scope":"everything"}]`, "active", "deny_default"},
		{`[{"permissionKey":"tools:admin","scope":null}]`, "active", "deny_default"},
		{`[{"permissionKey":"tools:use"}]`, "suspended", "deny_default"},
	} {
		f.execSQL(`UPDATE memberships SET grants = $2, status = $3 WHERE principal_id = $1`, f.agent.AgentID, c.grants, c.status)
		assert.Equal(t, c.expectedReason, f.decideCall().ReasonCode, c)
	}
}
