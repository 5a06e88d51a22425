// Package session issues short-lived tokens for an agent's run, and submits the calls that are made with them.
package session

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// The routes that accept a session token.
const (
	ToolsPath = "/api/tool-gateway/tools"
	CallPath  = ToolsPath + "/call"
)

const (
	defaultTTL = 15 * time.Minute
	minTTL     = time.Second
	maxTTL     = time.Hour
)

// ErrIDsRequired is the error for a request that does not identify the session's agent and run.
var ErrIDsRequired = apierror.BadRequest("companyId, agentId, and runId are required")

// Service creates and revokes sessions, and serves their listings and calls.
type Service struct {
	Pool        *pgxpool.Pool
	Snapshots   *snapshot.Cache
	Discovery   *discovery.Service
	Invocations *invocation.Submitter
}

// NewSession is the request to create a session. The agent and run IDs of an agent's token override AgentID and RunID.
type NewSession struct {
	AgentID   ids.UUID `json:"agentId"`
	RunID     ids.UUID `json:"runId"`
	IssueID   ids.UUID `json:"issueId"`
	ProjectID ids.UUID `json:"projectId"`
	TTLMs     *int64   `json:"ttlMs"` // clamped to minTTL and maxTTL
}

// Created is a new session. Token is returned only once.
type Created struct {
	SessionID ids.UUID  `json:"sessionId"`
	Token     string    `json:"token"`
	ExpiresAt time.Time `json:"expiresAt"`
	ToolsURL  string    `json:"toolsUrl"`
	CallURL   string    `json:"callUrl"`
}

// Create creates a session for a run whose status is running.
func (s *Service) Create(ctx context.Context, actor access.Actor, in NewSession) (Created, error) {
	sessionActor, err := s.resolveSessionActor(ctx, actor, in)
	if err != nil {
		return Created{}, err
	}
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return Created{}, err
	}
	uninstalled := listUninstalledConnections(snap, sessionActor)
	created := Created{ExpiresAt: time.Now().Add(clampDuration(in.TTLMs, defaultTTL, minTTL, maxTTL)), ToolsURL: ToolsPath, CallURL: CallPath}
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		key, err := identity.MintToken(ctx, tx, sessionActor, "session", &created.ExpiresAt)
		if err != nil {
			return err
		}
		created.SessionID, created.Token, sessionActor.TokenID = key.ID, key.Token, key.ID
		_, err = audit.RecordEvent(ctx, tx, actor, newAuditEvent(sessionActor, "session_created", "session_created"))
		if err == nil && len(uninstalled) > 0 {
			_, err = audit.RecordEvent(ctx, tx, actor, newUninstalledEvent(sessionActor, uninstalled))
		}
		return err
	})
	return created, err
}

// clampDuration converts ms to a duration within the bounds. It returns defaultDuration if ms is nil.
func clampDuration(ms *int64, defaultDuration, minDuration, maxDuration time.Duration) time.Duration {
	if ms == nil {
		return defaultDuration
	}
	return time.Duration(min(max(*ms, minDuration.Milliseconds()), maxDuration.Milliseconds())) * time.Millisecond
}

// resolveSessionActor returns the actor that the session will authenticate as. Policies depend on its context, so an agent cannot choose that.
func (s *Service) resolveSessionActor(ctx context.Context, actor access.Actor, in NewSession) (sessionActor access.Actor, err error) {
	agentID, runID := cmp.Or(actor.AgentID, in.AgentID), cmp.Or(actor.RunID, in.RunID)
	if agentID == "" || runID == "" {
		return sessionActor, ErrIDsRequired
	}
	run, err := identity.FindRun(ctx, s.Pool, actor.CompanyID, runID)
	conflictsWithRun := func(requestedID, runValue ids.UUID) bool {
		return requestedID != "" && requestedID != runValue && (runValue != "" || actor.IsAgent())
	}
	switch {
	case apierror.IsNotFound(err):
		return sessionActor, newForbiddenError("run_company_mismatch", "The company has no such run")
	case err != nil:
		return sessionActor, err
	case run.AgentID != agentID:
		return sessionActor, newForbiddenError("run_agent_mismatch", "The run belongs to another agent")
	case run.Status != "running":
		return sessionActor, newForbiddenError("run_inactive", "The run has ended")
	case actor.Kind == access.AgentKey && run.RunContext != identity.RunContext{}:
		return sessionActor, newForbiddenError("run_context_mismatch", "This run has a context or is on behalf of a user, so its session requires the run's own token")
	case conflictsWithRun(in.IssueID, run.IssueID), conflictsWithRun(in.ProjectID, run.ProjectID):
		return sessionActor, newForbiddenError("run_context_mismatch", "issueId and projectId must match the run")
	}
	sessionActor = run.NewTokenActor(access.SessionToken, actor)
	sessionActor.IssueID, sessionActor.ProjectID = cmp.Or(run.IssueID, in.IssueID), cmp.Or(run.ProjectID, in.ProjectID)
	return sessionActor, nil
}

func newForbiddenError(code, message string) error {
	return apierror.New(apierror.KindForbidden, code, "%s", message)
}

// Revoked is the result of Revoke.
type Revoked struct {
	SessionID ids.UUID  `json:"sessionId"`
	RevokedAt time.Time `json:"revokedAt"`
}

// Revoke revokes a session, which also stops its calls that have not been sent. It is idempotent.
func (s *Service) Revoke(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Revoked, error) {
	revoked := Revoked{SessionID: in.ID}
	err := pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		session, err := db.QueryOne[struct {
			access.Actor
			RevokedAt *time.Time
		}](ctx, tx, "Session", `
			SELECT id AS token_id, agent_id, user_id, run_id, issue_id, project_id, revoked_at
			FROM tokens WHERE company_id = $1 AND id = $2 AND kind = 'session' FOR UPDATE`, actor.CompanyID, in.ID)
		switch {
		case err != nil:
			return err
		case actor.IsAgent() && actor.AgentID != session.AgentID, actor.Kind == access.RunToken && actor.RunID != session.RunID:
			return newForbiddenError("session_scope_mismatch", "An agent can revoke only its own sessions")
		case session.RevokedAt != nil:
			revoked.RevokedAt = *session.RevokedAt
			return nil
		}
		if revoked.RevokedAt, err = identity.RevokeToken(ctx, tx, in.ID); err != nil {
			return err
		}
		_, err = audit.RecordEvent(ctx, tx, actor, newAuditEvent(session.Actor, "session_revoked", "session_revoked"))
		return err
	})
	return revoked, err
}

// RecordRejection audits the rejection of a session token with reasonCode.
func (s *Service) RecordRejection(ctx context.Context, session access.Actor, reasonCode string) error {
	rejection := newAuditEvent(session, "session_rejected", reasonCode)
	rejection.Outcome = audit.Blocked
	_, err := audit.RecordEvent(ctx, s.Pool, session, rejection)
	return err
}

type auditDetails struct {
	SessionID  ids.UUID `json:"sessionId"`
	IssueID    ids.UUID `json:"issueId,omitzero"`
	ProjectID  ids.UUID `json:"projectId,omitzero"`
	ReasonCode string   `json:"reasonCode"`
}

func newAuditEvent(session access.Actor, action, reasonCode string) audit.Event {
	return audit.Event{
		Action: "tool_gateway." + action, ReasonCode: reasonCode, EntityType: "tool_session", EntityID: string(session.TokenID),
		AgentID: session.AgentID, UserID: session.UserID, RunID: session.RunID,
		Details: auditDetails{session.TokenID, session.IssueID, session.ProjectID, reasonCode},
	}
}

const reasonUninstalled = "permitted_connections_not_installed"

type namedConnection struct {
	ID   ids.UUID `json:"id"`
	Name string   `json:"name"`
}

type uninstalledDetails struct {
	SessionID   ids.UUID          `json:"sessionId"`
	ReasonCode  string            `json:"reasonCode"`
	Count       int               `json:"permittedNotInstalledCount"`
	Connections []namedConnection `json:"permittedNotInstalledConnections"`
}

// listUninstalledConnections returns the connections whose tools would be visible to a session if they were installed for its agent.
func listUninstalledConnections(snap *snapshot.Snapshot, session access.Actor) (uninstalled []namedConnection) {
	getVisibility, companyInstalls := snap.Engine.NewVisibilityFunc(snap.BuildCaller(session), time.Now()), &policy.Installs{Company: true}
	isPermitted := func(t *catalog.Tool) bool {
		installed := t.Tool
		installed.Installs = companyInstalls
		return getVisibility(&installed) != policy.Hidden
	}
	for _, connection := range snap.Catalog.ListConnections() {
		if !connection.Installs.IncludesAgent(session.AgentID) && slices.ContainsFunc(connection.Tools, isPermitted) {
			uninstalled = append(uninstalled, namedConnection{connection.ID, connection.Name})
		}
	}
	return uninstalled
}

// newUninstalledEvent returns the audit event that explains why tools are not listed. No call is denied in that case, so no other event records it.
func newUninstalledEvent(session access.Actor, uninstalled []namedConnection) audit.Event {
	event := newAuditEvent(session, "runtime_mcp_delivery", reasonUninstalled)
	event.Details = uninstalledDetails{session.TokenID, reasonUninstalled, len(uninstalled), uninstalled}
	return event
}
