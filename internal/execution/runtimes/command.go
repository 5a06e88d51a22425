package runtimes

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/vault"
)

// A runtime command is an operation that must run on a specific worker. The command and its result are stored in PostgreSQL,
// so Temporal's history has no payload, and no Temporal operation can create or repeat a command.

// Values of command.Action.
const (
	actionList    = "list"
	actionStop    = "stop"
	actionRestart = "restart"
)

// restartTimeout is how long a restart waits for the new process. The slot's status then shows the outcome.
const restartTimeout = 10 * time.Second

var errNoResponse = apierror.New(apierror.KindUpstream, connectors.CodeRuntimeUnavailable, "The worker that hosts this runtime did not respond")

type command struct {
	Action string
	SlotID ids.UUID          `json:",omitzero"`
	Caller connectors.Caller `json:",omitzero"` // the slot's caller
	catalog.AccountRef
}

type commandResult struct {
	Tools []jsontext.Value
	Error *commandError `json:"Refusal"` // a stored key of sealed_response
}

type commandError struct {
	Kind          apierror.Kind
	Code, Message string
}

func getResultAAD(id ids.UUID) string { return string(id) + "/answer" }

// Client sends runtime commands to other workers.
type Client struct {
	Pool      *pgxpool.Pool
	Keys      *vault.Keys
	Workflows WorkflowClient
	Log       *slog.Logger
}

// WorkflowClient starts the workflow that delivers a runtime command.
type WorkflowClient interface {
	// ExecuteRuntimeCommand runs the committed command id on one worker of taskQueue, and waits for it to complete.
	ExecuteRuntimeCommand(ctx context.Context, id ids.UUID, taskQueue string) error
}

// ListRemoteTools lists a connection's tools on a worker that serves the pinned queue.
func (c *Client) ListRemoteTools(ctx context.Context, queue string, ref catalog.AccountRef) ([]jsontext.Value, error) {
	if hasWorker, err := HasWorker(ctx, c.Pool, queue); err != nil {
		return nil, err
	} else if !hasWorker {
		return nil, apierror.New(apierror.KindUpstream, connectors.CodeRuntimeUnavailable, "%s", NewNoWorkerDelay(queue).Message)
	}
	return c.sendCommand(ctx, GetPinnedQueue(queue), command{Action: actionList, AccountRef: ref})
}

// NewNoWorkerDelay returns the Delay for a connection whose pinned queue has no worker.
func NewNoWorkerDelay(queue string) *connectors.Delay {
	return &connectors.Delay{Code: "runtime_worker_unavailable", Message: "No worker is serving the task queue " + queue + " (--task-queue)"}
}

// sendCommand stores cmd, runs it on a worker of taskQueue, and returns its result.
func (c *Client) sendCommand(ctx context.Context, taskQueue string, cmd command) ([]jsontext.Value, error) {
	id := ids.New()
	if _, err := c.Pool.Exec(ctx, `
		WITH abandoned AS (DELETE FROM runtime_commands WHERE created_at < now() - interval '1 hour')
		INSERT INTO runtime_commands (id, command) VALUES ($1, $2)`, id, cmd); err != nil {
		return nil, err
	}
	if err := c.Workflows.ExecuteRuntimeCommand(ctx, id, taskQueue); err != nil {
		c.Log.Warn("runtime command failed", "queue", taskQueue, "action", cmd.Action, "error", err)
	}
	sealed, err := db.QueryValue[[]byte](context.WithoutCancel(ctx), c.Pool, `DELETE FROM runtime_commands WHERE id = $1 RETURNING sealed_response`, id)
	switch {
	case err != nil:
		return nil, err
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case sealed == nil:
		return nil, errNoResponse
	}
	plaintext, err := c.Keys.Unseal(getResultAAD(id), sealed)
	if err != nil {
		return nil, err
	}
	var result commandResult
	if err := json.Unmarshal(plaintext, &result); err != nil || result.Error == nil {
		return result.Tools, err
	}
	return nil, apierror.New(result.Error.Kind, result.Error.Code, "%s", result.Error.Message)
}

// RunCommand claims and executes the stored command id. It does nothing if the command is already claimed or deleted.
func (s *Service) RunCommand(ctx context.Context, id ids.UUID) error {
	commands, err := db.QueryValues[command](ctx, s.Pool, `UPDATE runtime_commands SET claimed = true WHERE id = $1 AND NOT claimed RETURNING command`, id)
	if err != nil || len(commands) == 0 {
		return err
	}
	var result commandResult
	result.Tools, err = s.executeCommand(ctx, commands[0])
	if apiErr := apierror.From(err); apiErr != nil {
		result.Error = &commandError{apiErr.Kind, apiErr.Code, apiErr.Message}
	} else if err != nil {
		return err
	}
	_, err = s.Pool.Exec(ctx, `UPDATE runtime_commands SET sealed_response = $2 WHERE id = $1`, id, s.Keys.Seal(getResultAAD(id), jsonapi.MustMarshal(result)))
	return err
}

// executeCommand executes cmd on this worker, and reports the changed slots.
func (s *Service) executeCommand(ctx context.Context, cmd command) (tools []jsontext.Value, err error) {
	switch cmd.Action {
	case actionList:
		tools, err = s.Syncer.ListAccountTools(ctx, cmd.AccountRef)
	case actionStop:
		s.Processes.Stop(cmd.SlotID)
	case actionRestart:
		err = s.restartSlot(ctx, cmd)
	}
	if err != nil {
		return nil, err
	}
	return tools, s.reportSlots(ctx, false)
}

func (s *Service) restartSlot(ctx context.Context, cmd command) error {
	runtime, credential, err := s.Syncer.ResolveRuntime(ctx, cmd.AccountRef)
	if err != nil {
		return err
	}
	s.Processes.Stop(cmd.SlotID)
	credential.Caller = cmd.Caller
	ctx, cancel := context.WithTimeout(ctx, restartTimeout)
	defer cancel()
	if _, release, delay := runtime.Reserve(ctx, credential); delay == nil {
		release()
	}
	return nil
}
