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
	"toolgate/internal/platform/usage"
)

// RunContext identifies a run's task and responsible user. Policies can match these fields, so an agent cannot set them.
type RunContext struct {
	IssueID           ids.UUID `json:"issueId"`
	ProjectID         ids.UUID `json:"projectId"`
	RoutineID         ids.UUID `json:"routineId"`
	ResponsibleUserID ids.UUID `json:"responsibleUserId"`
}

// Run is one execution of an agent.
type Run struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	AgentID   ids.UUID `json:"agentId"`
	Status    string   `json:"status"`
	RunContext
	CreatedAt  time.Time  `json:"createdAt"`
	FinishedAt *time.Time `json:"finishedAt"`
}

var runColumns = db.ListColumns[Run]("runs")

// NewTokenActor returns the actor as which a token of this run authenticates. The actor parameter is the token's creator.
func (r Run) NewTokenActor(kind access.TokenKind, actor access.Actor) access.Actor {
	return access.Actor{
		Kind: kind, RootID: actor.RootID, CreatorID: actor.GetCreatorID(), CompanyID: r.CompanyID, AgentID: r.AgentID, RunID: r.ID,
		UserID: r.ResponsibleUserID, IssueID: r.IssueID, ProjectID: r.ProjectID, RoutineID: r.RoutineID,
	}
}

// NewRun is the input of StartRun. ID is the agent's ID.
type NewRun struct {
	jsonapi.ByID
	RunContext
}

// StartedRun is a new run with its token, which cannot be retrieved later.
type StartedRun struct {
	Run
	Token string `json:"token"`
}

// StartRun creates a run and its token. An agent key can start a run only with an empty RunContext.
func (s *Agents) StartRun(ctx context.Context, actor access.Actor, in NewRun) (StartedRun, error) {
	switch {
	case actor.IsAgent() && actor.AgentID != in.ID:
		return StartedRun{}, apierror.Forbidden("An agent can act only for itself")
	case actor.Kind == access.RunToken:
		return StartedRun{}, apierror.Forbidden("A run token cannot start a run")
	case actor.IsAgent() && in.RunContext != RunContext{}:
		return StartedRun{}, apierror.Forbidden("Only an admin can start a run with context or for a user")
	}
	return audit.ChangeState(ctx, s.Pool, actor, "run.started", func(tx pgx.Tx, entry *audit.Entry) (started StartedRun, err error) {
		if in.ResponsibleUserID != "" {
			if err := RequireUsers(ctx, tx, actor.CompanyID, "responsibleUserId", in.ResponsibleUserID); err != nil {
				return started, err
			}
		}
		if started.Run, err = db.QueryOne[Run](ctx, tx, "Agent", `
			INSERT INTO runs (id, company_id, agent_id, status, issue_id, project_id, routine_id, responsible_user_id)
			SELECT $3, company_id, id, 'running', $4, $5, $6, $7 FROM agents WHERE company_id = $1 AND id = $2 RETURNING `+runColumns,
			actor.CompanyID, in.ID, ids.New(), in.IssueID, in.ProjectID, in.RoutineID, in.ResponsibleUserID); err != nil {
			return started, err
		}
		if err := usage.NewOpenRunLimit(s.Limits).Add(ctx, tx, usage.Owner{CompanyID: actor.CompanyID, CallerID: in.ID}, 0); err != nil {
			return started, err
		}
		*entry = audit.Entry{ID: started.ID, AgentID: in.ID, After: in.RunContext}
		key, err := MintToken(ctx, tx, started.NewTokenActor(access.RunToken, actor), "run", nil)
		started.Token = key.Token
		return started, err
	})
}

// FindRun returns the run id, or a not-found error unless it belongs to companyID.
func FindRun(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Run, error) {
	return db.QueryOne[Run](ctx, q, "Run", `SELECT `+runColumns+` FROM runs WHERE company_id = $1 AND id = $2`, companyID, id)
}

// GetRun returns the run in.ID. For an agent, another agent's run is not found.
func (s *Agents) GetRun(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Run, error) {
	run, err := FindRun(ctx, s.Pool, actor.CompanyID, in.ID)
	if err == nil && actor.IsAgent() && actor.AgentID != run.AgentID {
		return Run{}, apierror.NotFound("Run")
	}
	return run, err
}

// ListRuns returns a page of the company's runs, oldest first. The cursor of the next page is the last run's ID.
func (s *Agents) ListRuns(ctx context.Context, actor access.Actor, in jsonapi.Paging) ([]Run, error) {
	in = in.WithDefaultLimit()
	return db.QueryAll[Run](ctx, s.Pool, `SELECT `+runColumns+` FROM runs WHERE company_id = $1 AND id > $2 ORDER BY id LIMIT $3`, actor.CompanyID, in.GetCursorArg(), in.Limit)
}

// RunCompletion is the input of FinishRun. ID is the run's ID.
type RunCompletion struct {
	jsonapi.ByID
	Status string `json:"status" validate:"oneof=succeeded failed cancelled interrupted timed_out"`
}

// SetDefaults implements jsonapi.Defaulter.
func (c *RunCompletion) SetDefaults() { c.Status = "succeeded" }

// FinishRun sets a run's final status, which invalidates its token and sessions. Calls that await approval stay open.
func (s *Agents) FinishRun(ctx context.Context, actor access.Actor, in RunCompletion) (Run, error) {
	run, err := s.GetRun(ctx, actor, in.ByID)
	if err != nil || run.Status != "running" {
		return run, err
	}
	if actor.Kind == access.RunToken && actor.RunID != run.ID {
		return Run{}, apierror.Forbidden("A run token can finish only its own run")
	}
	return audit.ChangeState(ctx, s.Pool, actor, "run.finished", func(tx pgx.Tx, entry *audit.Entry) (Run, error) {
		*entry = audit.Entry{ID: run.ID, AgentID: run.AgentID, After: in}
		return db.QueryOne[Run](ctx, tx, "Run", `
			UPDATE runs SET status = CASE status WHEN 'running' THEN $3 ELSE status END, finished_at = coalesce(finished_at, now())
			WHERE company_id = $1 AND id = $2 RETURNING `+runColumns, actor.CompanyID, run.ID, in.Status)
	})
}

// CancelRun is FinishRun with the status cancelled.
func (s *Agents) CancelRun(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Run, error) {
	return s.FinishRun(ctx, actor, RunCompletion{ByID: in, Status: "cancelled"})
}

// ExpireRuns finishes up to batchSize runs as timed_out, and returns how many. A run expires when
// none of its tokens has been created or used for --run-idle, and it has no open call.
func (s *Agents) ExpireRuns(ctx context.Context, batchSize int) (count int, err error) {
	err = db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		expired, err := db.QueryAll[struct{ ID, CompanyID, AgentID ids.UUID }](ctx, tx, `
			UPDATE runs SET status = 'timed_out', finished_at = now() WHERE id = ANY (ARRAY(
				SELECT id FROM runs r WHERE status = 'running' AND created_at < now() - $1::interval
					AND NOT EXISTS (SELECT FROM tokens WHERE run_id = r.id AND coalesce(last_used_at, created_at) >= now() - $1::interval)
					AND NOT EXISTS (SELECT FROM invocations WHERE run_id = r.id AND ended_at IS NULL)
				LIMIT $2 FOR UPDATE SKIP LOCKED))
			RETURNING id, company_id, agent_id`, s.Limits.RunIdle, batchSize)
		if err != nil {
			return err
		}
		batch := &pgx.Batch{}
		for _, run := range expired {
			audit.QueueEvent(batch, access.NewSystemActor(run.CompanyID), audit.Event{Action: "run.expired", EntityType: "run", EntityID: string(run.ID), AgentID: run.AgentID})
		}
		count = len(expired)
		return db.SendBatch(ctx, tx, batch)
	})
	if err != nil {
		return 0, err
	}
	return count, nil
}
