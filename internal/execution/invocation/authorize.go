package invocation

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/vault"
	"toolgate/internal/policy"
)

// Authorizer evaluates a call against the company's current configuration.
type Authorizer struct {
	keys      *vault.Keys
	snapshots *snapshot.Cache
}

// authorizationResult is the policy decision for a call, with the configuration that it was based on.
type authorizationResult struct {
	policy.Decision
	tool              *catalog.Tool
	account           *catalog.ProviderAccount
	gateway           *gateway.Compiled // nil unless the call was made through a gateway
	targetFingerprint string            // hash of the destination, account and tool version; an approval is valid only for it
	configVersion     int64
	approved          bool // allowed by an approval
}

// authorizeCall evaluates c against the current snapshot. It runs before every claim, so a revocation after the first decision denies the call.
func (a *Authorizer) authorizeCall(ctx context.Context, c *call) (authorizationResult, error) {
	if c.unsealErr != nil {
		return authorizationResult{}, c.unsealErr
	}
	actor := c.GetCaller()
	actor.ConfigVersion = c.configVersion
	snap, err := a.snapshots.Get(ctx, actor)
	if err != nil {
		return authorizationResult{}, err
	}
	auth := authorizationResult{tool: snap.Catalog.FindByEntryID(c.EntryID), gateway: snap.Gateways[c.GatewayID], configVersion: snap.Version}
	switch {
	case auth.tool == nil:
		return auth.withDenial("deny_missing_tool", "The tool no longer exists."), nil
	case c.tokenRevoked:
		return auth.withDenial(CodeCallerRevoked, callerRevokedMessage), nil
	case auth.tool.Connection.Kind.RunsInClient != (c.EntryPoint == EntryPointClient):
		return auth.withDenial(connectors.CodeClientTool, "Only a coding agent's client can run this tool, after its hook has requested it."), nil
	case auth.tool.Connection.Kind.ChargesCoins && c.ConversationID == "":
		return auth.withDenial("deny_direct_conversation_required", "A charge must reply to a message in a direct conversation with the payer."), nil
	}

	policyCall := policy.Call{Tool: &auth.tool.Tool, Caller: snap.BuildCaller(actor), Arguments: c.arguments, ArgumentsHash: c.getCurrentHash()}
	policyCall.DataFlow = auth.tool.BuildDataFlow(c.arguments, c.HeldLabels)
	if c.ApprovalRequestedAt != nil {
		policyCall.ApprovalRequestedAt = *c.ApprovalRequestedAt
	}
	auth.Decision, auth.account = snap.ApplyMandatoryChecks(c.evaluatePolicies(snap.Engine, auth.tool, policyCall), auth.tool, policyCall.Caller, c.arguments)
	if auth.Effect == policy.Deny {
		return auth, nil
	}

	auth.targetFingerprint = a.hashTarget(auth.tool, auth.account)
	if c.Status != Pending {
		auth.Limits, auth.TrustRuleID = nil, "" // consumed by the first decision
		if auth.targetFingerprint != c.TargetFingerprint {
			return auth.withDenial("approved_tool_target_changed", "The tool, its destination or its identity changed after the call was decided."), nil
		}
	}
	if auth.approved = c.ActionRequestID != "" && auth.targetFingerprint == c.TargetFingerprint && !c.isApprovalInsufficient(auth); auth.approved {
		auth.Effect, auth.Allowed, auth.ReasonCode, auth.Explanation = policy.Allow, true, "allow_approved", "An approver approved this call."
	}
	return auth, nil
}

func (c *call) evaluatePolicies(engine *policy.Engine, entry *catalog.Tool, call policy.Call) policy.Decision {
	if getUpstreamMethod(entry, c.ToolName) == mcpproto.MethodSubscribe {
		return decideSubscription(engine, call)
	}
	if isListing(entry, c.ToolName) {
		return engine.DecideListing(call.Tool, call.Caller, time.Now())
	}
	if c.originalArguments != nil {
		return engine.DecideEdit(call, c.originalArguments, time.Now())
	}
	return engine.Decide(call, time.Now())
}

// isApprovalInsufficient reports whether a retry is subject to a quorum that was added or changed after its inherited approval was requested.
func (c *call) isApprovalInsufficient(auth authorizationResult) bool {
	return c.Status == Pending && slices.ContainsFunc(auth.Quorums, func(q policy.Quorum) bool {
		return q.RestrictsApprovers() && (!c.approvalState.hasPolicyQuorum(q.PolicyID) || q.SavedAt.After(*c.ApprovalRequestedAt))
	})
}

func (r authorizationResult) withDenial(reasonCode, explanation string) authorizationResult {
	r.Decision = snapshot.NewDenial(r.Decision, reasonCode, explanation)
	return r
}

func (a *Authorizer) hashTarget(tool *catalog.Tool, account *catalog.ProviderAccount) string {
	destination := tool.Connection.Upstream.GetDestination()
	if _, ok := tool.Connection.Upstream.(connectors.DestinationValidator); ok {
		destination = "" // the arguments contain it, and the snapshot has validated it
	}
	return a.keys.HashStrings("pin", destination, account.Fingerprint, tool.VersionHash, tool.SchemaHash)
}

// UpdateTargetFingerprints preserves decisions and approvals when a connection is rewritten from before to after,
// which must send the same requests. It is a catalog.RewriteHook. A fingerprint that was already stale is not updated.
func (a *Authorizer) UpdateTargetFingerprints(ctx context.Context, tx pgx.Tx, before, after *catalog.CompiledConnection) error {
	if before.Upstream == nil || after.Upstream == nil {
		return nil
	}
	calls, err := db.QueryAll[Invocation](ctx, tx, `
		SELECT id, entry_id, agent_id, user_id FROM invocations
		WHERE connection_id = $1 AND (ended_at IS NULL OR no_effect AND expires_at > now())`, before.ID) // a retry inherits an unexpired approval
	if err != nil {
		return err
	}
	batch := &pgx.Batch{}
	for _, call := range calls {
		if oldFingerprint, newFingerprint := a.computeTargetFingerprint(before, &call), a.computeTargetFingerprint(after, &call); oldFingerprint != "" && newFingerprint != "" {
			batch.Queue(`UPDATE invocations SET target_fingerprint = $3 WHERE id = $1 AND target_fingerprint = $2`, call.ID, oldFingerprint, newFingerprint)
		}
	}
	return db.SendBatch(ctx, tx, batch)
}

// computeTargetFingerprint returns "" if connection has no tool or no account for inv.
func (a *Authorizer) computeTargetFingerprint(connection *catalog.CompiledConnection, inv *Invocation) string {
	index := slices.IndexFunc(connection.Tools, func(t *catalog.Tool) bool { return t.EntryID == inv.EntryID })
	account, err := connection.SelectAccount(inv.AgentID, inv.UserID)
	if index < 0 || err != nil {
		return ""
	}
	return a.hashTarget(connection.Tools[index], account)
}
