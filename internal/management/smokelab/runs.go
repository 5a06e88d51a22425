package smokelab

import (
	"context"
	"encoding/json/jsontext"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

const maxSteps = 1000

type NewRun struct {
	Trigger string         `json:"trigger" validate:"oneof=manual routine ci"`
	Summary jsontext.Value `json:"summary" validate:"object,max=65536"`
}

// SetDefaults implements jsonapi.Defaulter.
func (n *NewRun) SetDefaults() { n.Trigger = "manual" }

// Run is the record of one smoke test run.
type Run struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	NewRun
	Status     string     `json:"status"`
	StepCounts StepCounts `json:"stepCounts"`
	AgentID    ids.UUID   `json:"agentId"`
	StartedAt  time.Time  `json:"startedAt"`
	FinishedAt *time.Time `json:"finishedAt"`
	CreatedAt  time.Time  `json:"createdAt"`
	UpdatedAt  time.Time  `json:"updatedAt"`
}

// StepCounts count a run's steps by status.
type StepCounts struct {
	Pass    int `json:"pass"`
	Fail    int `json:"fail"`
	Skipped int `json:"skipped"`
}

// StepFields are the writable fields of a step.
type StepFields struct {
	Path                  string         `json:"path" validate:"name"`
	ScenarioStep          string         `json:"scenarioStep" validate:"max=200"`
	Status                string         `json:"status" validate:"oneof=pass fail skipped"`
	Detail                *string        `json:"detail" validate:"omitnil,max=4000"`
	ScreenshotArtifactRef jsontext.Value `json:"screenshotArtifactRef" validate:"object,max=4000"`
	DurationMs            *int           `json:"durationMs" validate:"omitnil,min=0,max=86400000"`
}

// Step is one recorded step of a run.
type Step struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	RunID     ids.UUID `json:"runId"`
	StepFields
	CreatedAt time.Time `json:"createdAt"`
}

var stepColumns = db.ListColumns[Step]("smoke_run_steps")

// RunDetail is a run with its steps, oldest first.
type RunDetail struct {
	Run   Run    `json:"run"`
	Steps []Step `json:"steps"`
}

var selectRunsSQL = `
	SELECT ` + db.ListColumns[Run]("r", "step_counts") + `, (SELECT coalesce(json_object_agg(status, count), '{}')
		FROM (SELECT status, count(*) FROM smoke_run_steps WHERE run_id = r.id GROUP BY 1) counted) AS step_counts
	FROM smoke_runs r WHERE company_id = $1`

func findRun(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Run, error) {
	return db.QueryOne[Run](ctx, q, "Smoke run", selectRunsSQL+` AND id = $2`, companyID, id)
}

func loadRunDetail(ctx context.Context, q db.Querier, companyID, id ids.UUID) (detail RunDetail, err error) {
	if detail.Run, err = findRun(ctx, q, companyID, id); err == nil {
		detail.Steps, err = db.QueryAll[Step](ctx, q, `SELECT `+stepColumns+` FROM smoke_run_steps WHERE run_id = $1 ORDER BY id`, id)
	}
	return detail, err
}

// RunList is a page of runs, newest first.
type RunList struct {
	Runs []Run `json:"runs"`
	jsonapi.Page
}

func (s *Service) ListRuns(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list RunList, err error) {
	in = in.WithDefaultLimit()
	rows, err := db.QueryAll[Run](ctx, s.Pool, selectRunsSQL+` AND ($2::uuid IS NULL OR id < $2) ORDER BY id DESC LIMIT $3`, actor.CompanyID, in.Cursor, in.GetLimitArg())
	list.Runs, list.Page = jsonapi.Paginate(in, rows, func(r Run) ids.UUID { return r.ID })
	return list, err
}

func (s *Service) GetRun(ctx context.Context, actor access.Actor, in jsonapi.ByID) (RunDetail, error) {
	return loadRunDetail(ctx, s.Pool, actor.CompanyID, in.ID)
}

// StartRun creates a run with the status running.
func (s *Service) StartRun(ctx context.Context, actor access.Actor, in NewRun) (RunDetail, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "smoke_run.created", func(tx pgx.Tx, entry *audit.Entry) (RunDetail, error) {
		*entry = audit.Entry{ID: ids.New(), After: in}
		if _, err := tx.Exec(ctx, `INSERT INTO smoke_runs (id, company_id, trigger, status, summary, agent_id) VALUES ($1, $2, $3, 'running', $4, $5)`,
			entry.ID, actor.CompanyID, in.Trigger, maskJSON(jsonapi.CoalesceObject(in.Summary)), actor.AgentID); err != nil {
			return RunDetail{}, err
		}
		return loadRunDetail(ctx, tx, actor.CompanyID, entry.ID)
	})
}

// RunUpdate is the input of UpdateRun. A null Summary leaves the stored one unchanged.
type RunUpdate struct {
	jsonapi.ByID
	Status  string         `json:"status" validate:"oneof=running passed failed cancelled"`
	Summary jsontext.Value `json:"summary" validate:"object,max=65536"`
}

// UpdateRun sets a run's status and summary. It rejects the status passed if a step has failed.
func (s *Service) UpdateRun(ctx context.Context, actor access.Actor, in RunUpdate) (RunDetail, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "smoke_run.updated", func(tx pgx.Tx, entry *audit.Entry) (RunDetail, error) {
		run, err := lockOpenRun(ctx, tx, actor, in.ID)
		if err != nil {
			return RunDetail{}, err
		}
		if in.Status == "passed" && run.StepCounts.Fail > 0 {
			return RunDetail{}, apierror.Conflict("smoke_run_has_failures", "A run with a failed step cannot pass")
		}
		*entry = audit.Entry{ID: in.ID, After: in}
		if _, err := tx.Exec(ctx, `
			UPDATE smoke_runs SET status = $2, summary = coalesce($3, summary), finished_at = CASE WHEN $2 <> 'running' THEN now() END, updated_at = now()
			WHERE id = $1`, in.ID, in.Status, maskJSON(in.Summary)); err != nil {
			return RunDetail{}, err
		}
		return loadRunDetail(ctx, tx, actor.CompanyID, in.ID)
	})
}

// NewStep is the input of AddStep. Its ID is the run's.
type NewStep struct {
	jsonapi.ByID
	StepFields
}

// AddedStep is a new step and the run's updated counts.
type AddedStep struct {
	Step    Step       `json:"step"`
	Summary StepCounts `json:"summary"`
}

// AddStep records a step. It masks values that look like secrets, because smoke tests handle tokens.
func (s *Service) AddStep(ctx context.Context, actor access.Actor, in NewStep) (AddedStep, error) {
	if in.Detail != nil {
		in.Detail = new(redact.RedactText(*in.Detail))
	}
	return audit.ChangeState(ctx, s.Pool, actor, "smoke_run.step_recorded", func(tx pgx.Tx, entry *audit.Entry) (added AddedStep, err error) {
		run, err := lockOpenRun(ctx, tx, actor, in.ID)
		if err != nil {
			return added, err
		}
		if c := run.StepCounts; c.Pass+c.Fail+c.Skipped >= maxSteps {
			return added, apierror.Unprocessable("A run has at most %d steps", maxSteps)
		}
		*entry = audit.Entry{ID: in.ID, After: in.StepFields}
		if added.Step, err = db.QueryOne[Step](ctx, tx, "Step", `
			INSERT INTO smoke_run_steps (id, company_id, run_id, path, scenario_step, status, detail, screenshot_artifact_ref, duration_ms)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) RETURNING `+stepColumns,
			ids.New(), actor.CompanyID, in.ID, in.Path, in.ScenarioStep, in.Status, in.Detail, maskJSON(in.ScreenshotArtifactRef), in.DurationMs); err != nil {
			return added, err
		}
		run, err = findRun(ctx, tx, actor.CompanyID, in.ID)
		added.Summary = run.StepCounts
		return added, err
	})
}

// lockOpenRun locks and returns a run with the status running. It rejects an agent if another agent started the run.
func lockOpenRun(ctx context.Context, tx pgx.Tx, actor access.Actor, id ids.UUID) (Run, error) {
	if _, err := tx.Exec(ctx, `SELECT FROM smoke_runs WHERE company_id = $1 AND id = $2 FOR UPDATE`, actor.CompanyID, id); err != nil {
		return Run{}, err
	}
	run, err := findRun(ctx, tx, actor.CompanyID, id)
	switch {
	case err != nil:
	case actor.IsAgent() && run.AgentID != "" && run.AgentID != actor.AgentID:
		err = apierror.Forbidden("The run belongs to another agent")
	case run.Status != "running":
		err = apierror.Conflict("smoke_run_finished", "The run has already finished with the status %s", run.Status)
	}
	return run, err
}

// maskJSON returns value with secrets masked, or nil (SQL NULL) if value is null.
func maskJSON(value jsontext.Value) []byte {
	if jsonapi.IsNull(value) {
		return nil
	}
	value, _ = redact.Mask(value)
	return value
}
