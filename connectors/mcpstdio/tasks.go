package mcpstdio

import (
	"context"
	"encoding/json/jsontext"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
)

// bindTask retains p while task runs, so that it is neither stopped as idle nor evicted.
func (pool *Pool) bindTask(task *connectors.Task, p *process) {
	task.IsProcessBound = true
	pool.mu.Lock()
	p.refCount++
	pool.mu.Unlock()
	pool.tasks.Add(task, p, func() { pool.release(p) })
}

// PollTask implements connectors.TaskPoller. If the task's process has exited, it polls the caller's next process,
// which has the task only if the server stores its tasks.
func (u *upstream) PollTask(ctx context.Context, task *connectors.Task, call connectors.Call) (jsontext.Value, error) {
	p, isRetained := u.pool.tasks.Renew(task.Key)
	if !isRetained || p.ctx.Err() != nil {
		u.pool.tasks.Remove(task.Key)
		task.IsSessionReplaced = true
		var delay *connectors.Delay
		if p, delay = u.pool.acquire(ctx, u, call.Credential); delay != nil {
			return nil, newUnavailableFailure(delay)
		}
		u.pool.bindTask(task, p)
		u.pool.release(p)
	}
	defer u.pool.beginCall(p)()
	p.output.isPrivate.Store(true)
	routedCall := p.session.inputs.AddCall(ctx, call.Elicitor)
	result, err := mcpwire.TaskClient{Task: task, Call: call, Revision: p.revision, Limits: u.pool.Limits, Send: func(r mcpwire.Request, _ connectors.Credential) (mcpwire.Message, error) {
		return p.session.sendRequest(ctx, r, nil)
	}}.Poll(ctx)
	routedCall.Remove(err)
	if task.Status == connectors.TaskFinished || task.Status == connectors.TaskCancelled {
		u.pool.tasks.Remove(task.Key)
	}
	return result, err
}
