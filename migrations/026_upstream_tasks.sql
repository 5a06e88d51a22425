-- +goose Up

-- sealed_task is set while a claimed call continues as a task at its upstream. due_at is then the time of the next poll.
-- task_cancel_reason is the reason code for which Toolgate cancels that task, or empty.
ALTER TABLE invocations ADD sealed_task bytea, ADD task_cancel_reason text NOT NULL DEFAULT '';
CREATE INDEX invocations_with_task ON invocations (company_id) WHERE sealed_task IS NOT NULL;
