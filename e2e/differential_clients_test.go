package e2e

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/e2e/instance"
)

// mcpEndpoint is the command of a stdio server, or else the URL of an HTTP server and its optional bearer token.
type mcpEndpoint struct {
	Command []string `json:"command,omitzero"`
	URL     string   `json:"url,omitzero"`
	Token   string   `json:"token,omitzero"`
}

// stepOutcome is what an SDK client reported to its application for one method.
type stepOutcome struct {
	Result   any   `json:"result,omitempty"`
	Error    any   `json:"error,omitempty"`
	Requests []any `json:"requests,omitempty"` // the params of the elicitation requests during the method
	Progress []any `json:"progress,omitempty"` // the params of all progress notifications of the session so far
	Updates  []any `json:"updates,omitempty"`  // the same for notifications/resources/updated
}

// sdkSession is a session of an official client that declares elicitation, sampling and roots.
// Its first method is "connect" and its last is "close". "notifications" sends nothing. The others are MCP methods.
type sdkSession interface {
	callMethod(method, params string) stepOutcome
}

// typeScriptSession is a session in typescript_driver.js.
type typeScriptSession struct {
	t                         *testing.T
	driverURL, id, sdkVersion string
	endpoint                  mcpEndpoint
}

// startTypeScriptDriver returns the URL of a typescript_driver.js that runs until the test ends.
func startTypeScriptDriver(t *testing.T) string {
	driver := newNodeCommand(t, "typescript_driver.js")
	driver.Stderr = os.Stderr
	output, err := driver.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, driver.Start())
	t.Cleanup(func() { _ = driver.Wait() })
	port, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return "http://127.0.0.1:" + strings.TrimSpace(port)
}

func newTypeScriptSession(t *testing.T, driverURL, sdkVersion string, endpoint mcpEndpoint) sdkSession {
	return &typeScriptSession{t, driverURL, rand.Text(), sdkVersion, endpoint}
}

func (s *typeScriptSession) callMethod(method, params string) (outcome stepOutcome) {
	request := map[string]any{"session": s.id, "method": method, "params": json.RawMessage(params)}
	if method == "connect" {
		request["params"] = struct {
			mcpEndpoint
			SDKVersion string `json:"sdkVersion"`
		}{s.endpoint, s.sdkVersion}
	}
	body, err := json.Marshal(request)
	require.NoError(s.t, err)
	response, err := http.Post(s.driverURL, "application/json", bytes.NewReader(body))
	require.NoError(s.t, err)
	defer func() { _ = response.Body.Close() }()
	require.NoError(s.t, json.NewDecoder(response.Body).Decode(&outcome))
	return outcome
}

// goSession is a session of the Go SDK's client.
type goSession struct {
	t        *testing.T
	endpoint mcpEndpoint
	session  *mcp.ClientSession

	mu                          sync.Mutex
	requests, progress, updates []any
}

func (s *goSession) callMethod(method, params string) (outcome stepOutcome) {
	ctx, cancel := context.WithTimeout(s.t.Context(), testTimeout)
	defer cancel()
	result, err := s.dispatchMethod(ctx, method, params)
	if rpcErr, ok := errors.AsType[*jsonrpc.Error](err); ok {
		outcome.Error = rpcErr
	} else if err != nil {
		outcome.Error = map[string]string{"message": err.Error()}
	} else {
		outcome.Result = result
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	outcome.Requests, outcome.Progress, outcome.Updates, s.requests = s.requests, s.progress, s.updates, nil
	return outcome
}

func (s *goSession) dispatchMethod(ctx context.Context, method, params string) (any, error) {
	switch method {
	case "connect":
		return s.connectClient()
	case "tools/list":
		return callWithJSON(ctx, s.session.ListTools, params)
	case "tools/call":
		return callWithJSON(ctx, s.session.CallTool, params)
	case "prompts/list":
		return callWithJSON(ctx, s.session.ListPrompts, params)
	case "prompts/get":
		return callWithJSON(ctx, s.session.GetPrompt, params)
	case "resources/list":
		return callWithJSON(ctx, s.session.ListResources, params)
	case "resources/templates/list":
		return callWithJSON(ctx, s.session.ListResourceTemplates, params)
	case "resources/read":
		return callWithJSON(ctx, s.session.ReadResource, params)
	case "resources/subscribe":
		return struct{}{}, s.session.Subscribe(ctx, &mcp.SubscribeParams{URI: gjson.Get(params, "uri").Str})
	case "resources/unsubscribe":
		return struct{}{}, s.session.Unsubscribe(ctx, &mcp.UnsubscribeParams{URI: gjson.Get(params, "uri").Str})
	case "notifications":
		return nil, nil
	case "completion/complete":
		return callWithJSON(ctx, s.session.Complete, params)
	case "close":
		return nil, s.session.Close()
	}
	return nil, errors.New("unknown method " + method)
}

func callWithJSON[Params, Result any](ctx context.Context, send func(context.Context, *Params) (Result, error), params string) (any, error) {
	var decoded Params
	if err := json.Unmarshal([]byte(params), &decoded); err != nil {
		return nil, err
	}
	return send(ctx, &decoded)
}

func (s *goSession) connectClient() (_ any, err error) {
	options := newElicitationOptions(s.respondToElicitation)
	options.Capabilities.RootsV2 = &mcp.RootCapabilities{}
	options.CreateMessageHandler = func(context.Context, *mcp.CreateMessageRequest) (*mcp.CreateMessageResult, error) {
		return &mcp.CreateMessageResult{Model: "test", Role: "assistant", Content: &mcp.TextContent{Text: "Hello"}}, nil
	}
	options.ProgressNotificationHandler = func(_ context.Context, notification *mcp.ProgressNotificationClientRequest) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.progress = append(s.progress, notification.Params)
	}
	options.ResourceUpdatedHandler = func(_ context.Context, notification *mcp.ResourceUpdatedNotificationRequest) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.updates = append(s.updates, notification.Params)
	}
	var transport mcp.Transport = &mcp.StreamableClientTransport{Endpoint: s.endpoint.URL, HTTPClient: &http.Client{Transport: bearerTransport(s.endpoint.Token)}}
	if command := s.endpoint.Command; command != nil {
		transport = &mcp.CommandTransport{Command: instance.NewCommand(s.t.Context(), command[0], nil, command[1:]...), TerminateDuration: 100 * time.Millisecond}
	}
	if s.session, err = mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, options).Connect(s.t.Context(), transport, nil); err != nil {
		return nil, err
	}
	return s.session.InitializeResult(), nil
}

func (s *goSession) respondToElicitation(_ context.Context, request *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests = append(s.requests, request.Params)
	switch {
	case request.Params.Mode == "url":
		return &mcp.ElicitResult{Action: "accept"}, nil
	case strings.Contains(request.Params.Message, "interpretations"):
		return &mcp.ElicitResult{Action: "accept", Content: map[string]any{"interpretation": "snake"}}, nil
	}
	return &mcp.ElicitResult{Action: "accept", Content: map[string]any{"name": "Ada"}}, nil
}
