package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strings"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// logLevels are the levels of MCP log messages, in ascending order of severity.
var logLevels = []string{"debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"}

// loggingHandler serves logging/setLevel, and relays an upstream's log messages to the request whose call produced them.
type loggingHandler struct{ levels *gateway.LogLevels }

func (h *loggingHandler) registerMethods(methods map[string]method) {
	methods["logging/setLevel"] = method{serve: h.setLevel}
}

func (h *loggingHandler) setLevel(r request) (reply, error) {
	level := parseLogLevel(r.message.Params)
	if !slices.Contains(logLevels, level) {
		return reply{}, toInBandError(newInvalidParamsError("params.level must be one of %s", strings.Join(logLevels, ", ")))
	}
	h.levels.SetLevel(r.Actor.TokenID, r.Gin.GetHeader(mcpproto.SessionHeader), level)
	return r.newResultReply([]byte("{}")), nil
}

// newRelayFunc returns a function that sends a log message to the client of r if it has at least the requested level.
// It returns nil if the client has requested no level.
func (h *loggingHandler) newRelayFunc(r request) func(params jsontext.Value) {
	level := r.params.Meta.LogLevel
	if !r.isModern() {
		level = h.levels.GetLevel(r.Actor.TokenID, r.Gin.GetHeader(mcpproto.SessionHeader))
	}
	minSeverity, writer := slices.Index(logLevels, level), &r.writer
	if minSeverity < 0 {
		return nil
	}
	return func(params jsontext.Value) {
		if slices.Index(logLevels, parseLogLevel(params)) >= minSeverity {
			writer.writeNotification(jsonapi.MustMarshal(mcpproto.Request{JSONRPC: "2.0", Method: mcpproto.LogMethod, Params: params}))
		}
	}
}

func parseLogLevel(params jsontext.Value) string {
	var decoded struct {
		Level string `json:"level"`
	}
	_ = json.Unmarshal(params, &decoded) // the caller validates the result
	return decoded.Level
}
