// Package mcpstdio is the connector for MCP servers that run as child processes and communicate over stdin and stdout.
//
// A Pool has one slot for each connection, identity and caller (pool.go). The slots share a restart
// back-off (slot.go) and queue for --max-runtimes (capacity.go). A slot's process (process.go)
// is a process group (group.go) with an MCP session over its pipes (session.go, output.go).
package mcpstdio

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/retry"
)

// NewKind returns the local_stdio connector, whose processes run in pool.
func NewKind(pool *Pool) connectors.Kind {
	return connectors.Kind{
		Transport:       "local_stdio",
		ApplicationType: "mcp_stdio",
		ProviderType:    "mcp_local_stdio",
		IsMCP:           true,
		Open:            pool.openUpstream,
	}
}

const defaultRuntimeWaitTimeout = 2 * time.Minute

type config struct {
	connectors.Settings
	connectors.SessionSettings
	TemplateID         string            `json:"templateId" validate:"required"`
	Env                map[string]string `json:"env" validate:"dive,max=65536"`
	TaskQueue          string            `json:"taskQueue" validate:"omitempty,key,max=100"`
	RuntimeWaitSeconds *int              `json:"runtimeWaitSeconds" validate:"omitnil,min=1,max=3600"`
}

type upstream struct {
	config
	pool                    *Pool
	companyID, connectionID ids.UUID
	template                connectors.Template
	sandboxJSON             string
	destination             string
}

func (pool *Pool) openUpstream(connection connectors.Connection) (connectors.Upstream, error) {
	var c config
	if err := jsonapi.Decode(jsonapi.CoalesceObject(connection.Config), &c); err != nil {
		return nil, err
	}
	template, found := connection.Templates[c.TemplateID]
	switch {
	case !found:
		return nil, apierror.New(apierror.KindUnprocessable, "local_stdio_template_missing",
			"No approved stdio template has the templateId %q; an instance admin can add one", c.TemplateID)
	case template.Disabled:
		return nil, apierror.New(apierror.KindUnprocessable, "local_stdio_template_invalid",
			"The stdio template %q is disabled", c.TemplateID)
	}
	destination, sandboxJSON := []string{c.TaskQueue, template.Command}, string(jsonapi.MustMarshal(template.Sandbox))
	if template.Cwd != "" || !template.Sandbox.IsDefault() { // omitted by default, so that approvals that predate these fields remain valid
		destination = append(destination, template.Cwd, sandboxJSON)
	}
	for _, key := range slices.Sorted(maps.Keys(c.Env)) { // part of the destination, because a value such as a host name can redirect the credential
		if !slices.Contains(template.EnvKeys, key) {
			return nil, apierror.InvalidField("env."+key, "is not one of the template's envKeys")
		}
		if strings.ContainsRune(c.Env[key], 0) {
			return nil, apierror.InvalidField("env."+key, "must not contain a NUL character")
		}
		destination = append(destination, key+"="+c.Env[key])
	}
	return &upstream{
		config: c, pool: pool, companyID: connection.CompanyID, connectionID: connection.ID, template: template, sandboxJSON: sandboxJSON,
		destination: string(jsonapi.MustMarshal([][]string{destination, template.Args})),
	}, nil
}

func (u *upstream) GetDestination() string { return u.destination }

func (u *upstream) ListDeclaredTools() []jsontext.Value { return u.template.Tools }

// ListSecretKeys omits the keys that the config sets. Otherwise a member's own identity could override a setting such as an allowed directory.
func (u *upstream) ListSecretKeys() []string {
	return slices.DeleteFunc(slices.Clone(u.template.EnvKeys), func(key string) bool {
		_, isSet := u.Env[key]
		return isSet
	})
}

func (u *upstream) GetSchedulingOptions() connectors.SchedulingOptions {
	options := connectors.SchedulingOptions{
		TaskQueue: u.TaskQueue, IsRemote: u.TaskQueue != "" && !slices.Contains(u.pool.TaskQueues, u.TaskQueue),
		WaitTimeout: defaultRuntimeWaitTimeout, StartTimeout: connectors.StartTimeout,
	}
	if u.RuntimeWaitSeconds != nil {
		options.WaitTimeout, options.StartTimeout = time.Duration(*u.RuntimeWaitSeconds)*time.Second, 0
	}
	return options
}

func (u *upstream) Reserve(ctx context.Context, credential connectors.Credential) (_ connectors.Upstream, release func(), _ *connectors.Delay) {
	p, delay := u.pool.acquire(ctx, u, credential)
	if delay != nil {
		return nil, nil, delay
	}
	return reservedUpstream{u, p}, func() { u.pool.release(p) }, nil
}

// ListTools waits for the process to start, and then applies connectors.ListTimeout to the listing.
// Its failures include the server's output, because they are shown to the users who configure the connection.
func (u *upstream) ListTools(ctx context.Context, credential connectors.Credential) ([]jsontext.Value, error) {
	retryDeadline := time.Now().Add(connectors.ListTimeout)
	p, delay := u.pool.acquire(ctx, u, credential)
	// Retried here, because no workflow retries a listing.
	for delay != nil && delay.Code != codeBackoff && delay.RetryAfter > 0 && time.Now().Before(retryDeadline) && retry.Sleep(ctx, delay.RetryAfter) {
		p, delay = u.pool.acquire(ctx, u, credential)
	}
	if delay != nil {
		if delay.Code == codeBackoff {
			delay.Message = u.pool.describeFailure(u, credential, delay.Message)
		}
		return nil, newUnavailableFailure(delay)
	}
	defer u.pool.finishListing(p)
	ctx, cancel := context.WithTimeout(ctx, connectors.ListTimeout)
	defer cancel()
	return mcpwire.ListEntries(ctx, u.pool.Limits, p.session.server, func(ctx context.Context, method, cursor string) (mcpwire.Message, error) {
		return p.session.sendRequest(ctx, mcpwire.NewListRequest(p.revision, method, cursor, credential), nil)
	})
}

func (u *upstream) Call(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	p, delay := u.pool.acquire(ctx, u, call.Credential)
	if delay != nil {
		return nil, newUnavailableFailure(delay)
	}
	defer u.pool.release(p)
	return reservedUpstream{u, p}.Call(ctx, call)
}

// reservedUpstream is an upstream that is bound to the process that receives its call.
type reservedUpstream struct {
	*upstream
	process *process
}

func (u reservedUpstream) Call(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	return mcpwire.TraceCall(ctx, "pipe", call, u.sendCall)
}

func (u reservedUpstream) sendCall(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	p := u.process
	defer u.pool.beginCall(p)()
	p.output.isPrivate.Store(true)
	if call.Subscription != nil {
		return p.subscribeToResource(ctx, call)
	}
	if call.OnLog != nil && !u.IsShared() { // a message of a shared process may be about another caller's call
		defer p.session.addLogReceiver(call.OnLog)()
	}
	routedCall := p.session.inputs.AddCall(ctx, call.Elicitor)
	response, err := p.session.sendRequest(ctx, mcpwire.NewCallToolRequest(ctx, p.revision, call), call.OnProgress)
	routedCall.Remove(err)
	response.Revision = p.revision
	if errors.Is(err, errExitedBeforeResponse) {
		return nil, &connectors.Failure{Code: codeExited, Message: p.exitMessage + " before it responded"}
	} else if err != nil {
		return nil, err
	}
	result, err := mcpwire.ParseToolResult(u.pool.Limits, response)
	if task, isTask := errors.AsType[*connectors.Task](err); isTask {
		u.pool.bindTask(task, p)
	}
	return result, err
}

func newUnavailableFailure(delay *connectors.Delay) error {
	return &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeRuntimeUnavailable, Message: delay.Message, Retryable: true}
}
