// Package dryrun evaluates a call without executing it, using the same snapshot and checks as a live call.
package dryrun

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/spelling"
	"toolgate/internal/platform/vault"
	"toolgate/internal/policy"
)

type Service struct {
	Pool      db.Store
	Keys      *vault.Keys
	Snapshots *snapshot.Cache
}

// WithTx returns a copy of s whose queries run in tx, with a private snapshot cache.
func (s *Service) WithTx(tx db.Store) *Service {
	return &Service{Pool: tx, Keys: s.Keys, Snapshots: s.Snapshots.WithTx(tx)}
}

// Result is the decision that a call would get, with its trace.
type Result struct {
	Decision   Decision           `json:"decision"`
	Trace      []policy.Step      `json:"trace"`
	AuditEvent *AuditEventAliases `json:"auditEvent"`

	Budgets  []policy.BudgetState       `json:"budgets,omitempty"` // every enforced budget that the call would count against
	Repaired *toolschema.ArgumentRepair `json:"repaired,omitzero"`
	// NearestToolName is set if no tool has the requested name, and one has a similar name.
	NearestToolName string `json:"nearestToolName,omitzero"`

	tool *policy.Tool
}

// Decision is the engine's decision, with the redactions that the audit log would apply to the arguments.
type Decision struct {
	policy.Decision
	RedactionPlan redact.Plan `json:"redactionPlan"`
}

// AuditEventAliases returns one audit event under both keys that Paperclip-compatible scripts read.
type AuditEventAliases struct {
	LegacyAuditEvent Event `json:"legacyAuditEvent"`
	ToolCallEvent    Event `json:"toolCallEvent"`
}

type Event struct {
	ID      ids.UUID `json:"id"`
	Action  string   `json:"action"`
	Details Details  `json:"details"`
}

// Details contains a dry run's input and decision.
type Details struct {
	Decision
	Actor            Actor          `json:"actor"`
	RunContext       RunContext     `json:"runContext"`
	Tool             string         `json:"tool"`
	Arguments        jsontext.Value `json:"arguments,omitzero"` // redacted
	ConsumeRateLimit bool           `json:"consumeRateLimit"`
}

// storedDetails is Details as the audit event stores it.
type storedDetails struct {
	Details
	callcontent.EventFields
}

// seal moves the fields that quote the arguments into the event's sealed content.
func (d Details) seal(keys *vault.Keys, entityID string) storedDetails {
	content := callcontent.Content{Arguments: d.Arguments, RedactionPlan: new(d.RedactionPlan), Explanation: d.Explanation}
	d.Arguments, d.RedactionPlan, d.Explanation = nil, redact.Plan{}, invocation.GetPublicExplanation(d.ReasonCode, d.Explanation)
	return storedDetails{d, content.SealForEvent(keys, entityID)}
}

// Evaluate returns the decision for a call without executing it.
func (s *Service) Evaluate(ctx context.Context, actor access.Actor, in Request) (Result, error) {
	if in.ConsumeRateLimit {
		if err := access.Admin.Check(actor); err != nil {
			return Result{}, err
		}
	}
	r, err := s.decideCall(ctx, actor, in)
	if callerErr, ok := errors.AsType[*invalidCallerError](err); ok {
		r.overrideDecision("caller", snapshot.NewDenial(policy.Decision{}, callerErr.reasonCode, callerErr.explanation))
	} else if err != nil {
		return r, err
	}
	if err := s.applyBudgets(ctx, &r, in.IgnoreCounters); err != nil {
		return r, err
	}
	r.Decision.RedactionPlan = redact.Summarize(jsonapi.CoalesceObject(in.Request.Arguments), "").GetPlan()

	if in.ConsumeRateLimit {
		if consumed, err := s.consumeRateLimits(ctx, actor, in, &r); consumed || err != nil {
			return r, err
		}
	} else if !in.IgnoreCounters {
		exhausted, err := rules.PeekRateLimits(ctx, s.Pool, r.Decision.Limits)
		if err != nil {
			return r, err
		}
		r.applyRateLimit(exhausted)
	}
	if in.WriteAuditEvent {
		err = r.recordEvent(ctx, s.Pool, s.Keys, actor, in)
		return r, err
	}
	return r, nil
}

func (s *Service) decideCall(ctx context.Context, actor access.Actor, in Request) (r Result, err error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return r, err
	}
	var call policy.Call
	if call.Caller, err = in.resolveCaller(ctx, s.Pool, snap, actor.CompanyID); err != nil {
		return r, err
	}
	if g := snap.Gateways[in.RunContext.GatewayID]; g != nil {
		in.Request.ToolName = snap.Catalog.GetShortNames(g.MaxToolNameLength).Expand(in.Request.ToolName)
	}
	tool, err := in.Request.findTool(snap.Catalog)
	if err != nil {
		return r, err
	}
	if tool == nil {
		r.NearestToolName = spelling.FindNearest(in.Request.ToolName, snap.Catalog.GetInventory().ListToolNames())
	} else {
		call.Tool, r.tool = &tool.Tool, &tool.Tool
		if call.Arguments, r.Repaired, err = in.Request.prepareArguments(tool); err != nil {
			return r, err
		}
		heldLabels, err := dataflow.FindHeldLabels(ctx, s.Pool, actor.CompanyID, call.Caller.TokenID, in.RunContext.HeartbeatRunID)
		if err != nil {
			return r, err
		}
		call.DataFlow = tool.BuildDataFlow(call.Arguments, heldLabels|policy.ParseLabels(in.HeldLabels))
		if call.ArgumentsHash, err = s.Keys.HashArguments(actor.CompanyID, call.Arguments); err != nil {
			return r, err
		}
	}
	r.Decision.Decision, r.Trace = snap.Engine.Explain(call, cmp.Or(in.At, time.Now()))
	if err := s.peekShadowRateLimits(ctx, r); err != nil {
		return r, err
	}
	checkedDecision, _ := snap.ApplyMandatoryChecks(r.Decision.Decision, tool, call.Caller, call.Arguments)
	isURLMissing := checkedDecision.ReasonCode == connectors.CodeEgressDenied && jsonapi.IsNull(in.Request.Arguments)
	if checkedDecision.ReasonCode != r.Decision.ReasonCode && !isURLMissing {
		r.overrideDecision("check", checkedDecision)
	}
	return r, nil
}

// peekShadowRateLimits updates the trace for each exhausted rate limit in shadow mode.
func (s *Service) peekShadowRateLimits(ctx context.Context, r Result) error {
	for _, shadow := range r.Decision.Shadows {
		if shadow.Limit == nil {
			continue
		}
		if exhausted, err := rules.PeekShadowRateLimit(ctx, s.Pool, *shadow.Limit); err != nil {
			return err
		} else if exhausted {
			shadow.ShadowEffect = policy.RateLimited
			shadow.AnnotateTrace(r.Trace)
		}
	}
	return nil
}

// prepareArguments validates and repairs the arguments as for a live call. If they are absent, it skips validation and returns {}.
func (r ToolRequest) prepareArguments(tool *catalog.Tool) (jsontext.Value, *toolschema.ArgumentRepair, error) {
	if jsonapi.IsNull(r.Arguments) {
		return jsonapi.CoalesceObject(nil), nil, nil
	}
	return tool.PrepareOrRepairArguments(r.Arguments)
}

// overrideDecision replaces the decision with d, and appends the deciding step to the trace.
func (r *Result) overrideDecision(kind string, d policy.Decision) {
	for i := range r.Trace {
		r.Trace[i].Decided = false
	}
	r.Decision.Decision = d
	r.Trace = append(r.Trace, policy.Step{Kind: kind, Name: d.ReasonCode, Matched: true, Decided: true, Reason: d.Explanation})
}

func (r *Result) applyRateLimit(exhausted *policy.RateLimitState) {
	if exhausted != nil {
		r.overrideDecision("counter", r.Decision.ApplyRateLimit(exhausted))
		r.Trace[len(r.Trace)-1].ID = exhausted.PolicyID
	}
}

// consumeRateLimits increments every matching rate counter, unless one is exhausted. That affects live calls, so it always records an audit event.
func (s *Service) consumeRateLimits(ctx context.Context, actor access.Actor, in Request, r *Result) (consumed bool, err error) {
	tx, err := s.Pool.Begin(ctx)
	if err != nil {
		return false, err
	}
	defer func() { _ = tx.Rollback(ctx) }()
	exhausted, err := rules.ConsumeRateLimits(ctx, tx, r.Decision.Limits)
	if r.applyRateLimit(exhausted); exhausted != nil || err != nil {
		return false, err
	}
	if err := r.recordEvent(ctx, tx, s.Keys, actor, in); err != nil {
		return false, err
	}
	return true, tx.Commit(ctx)
}

// recordEvent writes the audit event without an outcome, so that statistics do not count the dry run as a call.
func (r *Result) recordEvent(ctx context.Context, q db.Querier, keys *vault.Keys, actor access.Actor, in Request) (err error) {
	event := Event{Action: audit.PolicyTested, Details: Details{
		Decision: r.Decision, Actor: in.Actor, RunContext: in.RunContext, Tool: in.Request.ToolName,
		Arguments: redact.RedactJSON(jsonapi.CoalesceObject(in.Request.Arguments)), ConsumeRateLimit: in.ConsumeRateLimit,
	}}
	stored := audit.Event{Action: event.Action, ReasonCode: r.Decision.ReasonCode, EntityType: "tool_catalog_entry"}
	if t := r.tool; t != nil {
		stored.EntityID, stored.ApplicationID, stored.ConnectionID, stored.ToolName = string(t.EntryID), t.ApplicationID, t.ConnectionID, t.Scope
	}
	stored.Details = event.Details.seal(keys, stored.EntityID)
	event.ID, err = audit.RecordEvent(ctx, q, actor, stored)
	if in.WriteAuditEvent {
		r.AuditEvent = &AuditEventAliases{LegacyAuditEvent: event, ToolCallEvent: event}
	}
	return err
}
