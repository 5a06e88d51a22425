package mcphttp

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// storedSession is the connectors.Task.Session of a task over streamable HTTP. Its JSON keys must not change.
type storedSession struct {
	Revision string   `json:"revision"`
	ID       string   `json:"id,omitzero"`
	URL      string   `json:"url"`
	Cookies  []cookie `json:"cookies,omitempty"`
}

// bindTask records the session of x in task. It also retains a pooled session, which would otherwise be deleted when it is idle or at shutdown.
func (x *exchange) bindTask(task *connectors.Task) {
	task.Session, task.IsProcessBound = nil, x.session.stream != nil
	if !task.IsProcessBound {
		task.Session = jsonapi.MustMarshal(storedSession{x.session.revision, x.session.id, x.session.url, x.session.cookies.listCookies()})
	}
	if s, pool := x.pooled, x.sessions; s != nil && s.session.hasServerState() {
		pool.retain(s)
		pool.tasks.Add(task, s, func() { pool.release(s) })
	}
}

// findTaskSession returns the session that task was last polled in, unless that was an event stream of another process.
func (u *upstream) findTaskSession(task *connectors.Task) (_ session, isFound bool) {
	if s, isRetained := u.sessions.tasks.Renew(task.Key); isRetained {
		return s.session, true
	}
	var stored storedSession
	if json.Unmarshal(task.Session, &stored) != nil {
		return session{}, false
	}
	return session{revision: stored.Revision, id: stored.ID, url: stored.URL, cookies: &cookieJar{cookies: stored.Cookies}}, true
}

// PollTask implements connectors.TaskPoller. If the task's session has ended, it polls in the caller's current session,
// because a server may bind a task to the credential instead.
func (u *upstream) PollTask(ctx context.Context, task *connectors.Task, call connectors.Call) (result jsontext.Value, err error) {
	defer func() {
		if task.Status == connectors.TaskFinished || task.Status == connectors.TaskCancelled {
			u.sessions.tasks.Remove(task.Key)
		}
	}()
	if s, isFound := u.findTaskSession(task); isFound {
		x := u.newExchange(s, call.Credential)
		if result, err = x.pollTask(ctx, task, call); !x.isSessionLost(ctx, err) {
			x.bindTask(task)
			return result, err
		}
	}
	u.sessions.tasks.Remove(task.Key)
	task.Status, task.IsSessionReplaced = connectors.TaskRunning, true
	_, err = u.runInSession(ctx, u.newSessionKey(call.Credential), call.Credential, func(x *exchange) (_ mcpwire.Message, err error) {
		if result, err = x.pollTask(ctx, task, call); x.sessionStatus != sessionUnknown {
			x.bindTask(task)
		}
		return mcpwire.Message{}, err
	})
	return result, err
}

// isSessionLost reports whether the poll that returned err failed because the server no longer accepts the session.
func (x *exchange) isSessionLost(ctx context.Context, err error) bool {
	if x.sessionStatus == sessionPossiblyExpired {
		return err != nil && !x.verifySession(ctx)
	}
	return x.sessionStatus != sessionValid
}

func (x *exchange) pollTask(ctx context.Context, task *connectors.Task, call connectors.Call) (jsontext.Value, error) {
	if x.bindCall(call); x.session.isModern() {
		x.requestHeaders.Set(mcpproto.NameHeader, mcpproto.EncodeHeaderValue(task.ID))
	}
	finishInputs := x.routeInputs(ctx, call)
	result, err := mcpwire.TaskClient{Task: task, Call: call, Revision: x.session.revision, Limits: x.limits, Send: func(r mcpwire.Request, credential connectors.Credential) (mcpwire.Message, error) {
		x.credential = credential
		return x.sendRequest(ctx, r)
	}}.Poll(ctx)
	finishInputs(err)
	return result, err
}
