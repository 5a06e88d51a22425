package mcpwire

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"runtime/debug"
	"slices"

	"toolgate/connectors"
	"toolgate/internal/platform/mcpproto"
)

var clientInfo = mcpproto.Implementation{Name: "Toolgate", Version: getBuildVersion()}

func getBuildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// params is the union of the parameters of all requests except initialize.
type params struct {
	Name          string                      `json:"name,omitzero"`
	Cursor        string                      `json:"cursor,omitzero"`
	TaskID        string                      `json:"taskId,omitzero"`
	Task          *taskOptions                `json:"task,omitzero"`
	Notifications mcpproto.NotificationFilter `json:"notifications,omitzero"`
	Meta          meta                        `json:"_meta,omitzero"`
	connectors.Continuation
	Arguments    *struct{}      `json:"arguments,omitzero"` // must be last, because Request.Encode replaces it
	MethodParams jsontext.Value `json:",embed"`             // for a method that has no Arguments

	elicitationModes mcpproto.ElicitationModes // declared in the modern revision
	declaresApps     bool                      // likewise
}

type meta struct {
	ProtocolVersion    string                  `json:"io.modelcontextprotocol/protocolVersion,omitzero"`
	ClientInfo         mcpproto.Implementation `json:"io.modelcontextprotocol/clientInfo,omitzero"`
	ClientCapabilities *clientCapabilities     `json:"io.modelcontextprotocol/clientCapabilities,omitzero"`
	ProgressToken      int64                   `json:"progressToken,omitzero"`
	LogLevel           string                  `json:"io.modelcontextprotocol/logLevel,omitzero"`
	IdempotencyKey     string                  `json:"toolgate/idempotencyKey,omitzero"`
	TraceParent        string                  `json:"traceparent,omitzero"`
}

type clientCapabilities struct {
	Elicitation *mcpproto.ElicitationCapability `json:"elicitation,omitzero"`
	Extensions  jsontext.Value                  `json:"extensions,omitzero"`
}

const (
	tasksMember = `"io.modelcontextprotocol/tasks":{}`
	appsMember  = `"` + mcpproto.AppsExtension + `":` + mcpproto.AppsSettings
)

var tasksExtensions, appsExtensions, allExtensions = jsontext.Value("{" + tasksMember + "}"), jsontext.Value("{" + appsMember + "}"),
	jsontext.Value("{" + tasksMember + "," + appsMember + "}")

// getExtensions returns the extensions member of the client capabilities.
func getExtensions(declaresTasks, declaresApps bool) jsontext.Value {
	switch {
	case declaresTasks && declaresApps:
		return allExtensions
	case declaresTasks:
		return tasksExtensions
	case declaresApps:
		return appsExtensions
	}
	return nil
}

func (p params) newRequest(revision, method string, requestsProgress bool) Request {
	r := newRequest(method, &p)
	if revision == mcpproto.ModernRevision {
		p.Meta.ProtocolVersion, p.Meta.ClientInfo, p.Meta.ClientCapabilities = revision, clientInfo, &clientCapabilities{Elicitation: p.elicitationModes.ToCapability()}
		p.Meta.ClientCapabilities.Extensions = getExtensions(method == "tools/call" || p.TaskID != "", p.declaresApps)
	}
	if requestsProgress {
		p.Meta.ProgressToken = r.ID
	}
	return r
}

// NewDiscoverRequest returns the request that lists a server's supported revisions.
func NewDiscoverRequest() Request {
	return params{}.newRequest(mcpproto.ModernRevision, "server/discover", false)
}

// SupportsModernRevision reports whether payload lists the modern revision. payload is a server/discover result, or the data of an unsupported-version error.
func SupportsModernRevision(payload jsontext.Value) bool {
	var decoded struct {
		InResult []string `json:"supportedVersions"`
		InError  []string `json:"supported"`
	}
	return json.Unmarshal(payload, &decoded) == nil && slices.Contains(append(decoded.InResult, decoded.InError...), mcpproto.ModernRevision)
}

// NewInitializeRequest returns the request that opens a legacy session.
func NewInitializeRequest(modes mcpproto.ElicitationModes, omitsApps bool) Request {
	capabilities := clientCapabilities{Elicitation: modes.ToCapability(), Extensions: getExtensions(false, !omitsApps)}
	return newRequest("initialize", struct {
		ProtocolVersion string                  `json:"protocolVersion"`
		Capabilities    clientCapabilities      `json:"capabilities"`
		ClientInfo      mcpproto.Implementation `json:"clientInfo"`
	}{ProtocolVersion: mcpproto.LatestLegacyRevision, Capabilities: capabilities, ClientInfo: clientInfo})
}

// NewInitializedNotification returns the notification that completes a legacy handshake.
func NewInitializedNotification() Request {
	return Request{JSONRPC: "2.0", Method: "notifications/initialized"}
}

// ParseNegotiatedRevision returns the revision in an initialize result, or a failure if it is not supported.
func ParseNegotiatedRevision(result jsontext.Value) (string, error) {
	var negotiated struct {
		Version string `json:"protocolVersion"`
	}
	if json.Unmarshal(result, &negotiated) != nil || !slices.Contains(mcpproto.LegacyRevisions, negotiated.Version) {
		message := fmt.Sprintf("The upstream supports no MCP revision from %s to %s", mcpproto.OldestUpstreamRevision, mcpproto.ModernRevision)
		return "", &connectors.Failure{Effect: connectors.EffectNone, Code: "mcp_unsupported_version", Message: appendUpstreamText(message, negotiated.Version)}
	}
	return negotiated.Version, nil
}

// NewPingRequest returns the request that checks a legacy session.
func NewPingRequest() Request { return newRequest("ping", nil) }

// NewCancelledNotification returns the notification that cancels request id.
func NewCancelledNotification(id int64) Request {
	return Request{JSONRPC: "2.0", Method: "notifications/cancelled", Params: struct {
		RequestID int64 `json:"requestId"`
	}{id}}
}
