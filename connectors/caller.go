package connectors

import (
	"cmp"
	"strings"

	"toolgate/internal/platform/ids"
)

// Caller identifies the owner of an upstream MCP session or stdio process. The zero Caller represents tool discovery.
type Caller struct {
	Type    CallerType `json:"type"`
	AgentID ids.UUID   `json:"agentId"` // empty for a gateway token
	UserID  ids.UUID   `json:"userId"`  // the user on whose behalf the agent or token acts, if any
	TokenID ids.UUID   `json:"tokenId"` // set only for a gateway token
}

// CallerType is the kind of a Caller.
type CallerType string

// Values of CallerType.
const (
	AgentCaller        CallerType = "agent"
	GatewayTokenCaller CallerType = "gateway_token" // includes OAuth sign-ins
	TestCaller         CallerType = "test"          // a user who makes a test call as an agent
)

// GetSessionKey returns a key that is the same on every replica and after a restart. It is empty for the zero Caller.
// Stdio servers' home directories are derived from it, so its format must not change.
func (c Caller) GetSessionKey() string {
	if c == (Caller{}) {
		return ""
	}
	return strings.Join([]string{string(c.Type), string(c.AgentID), string(c.UserID), string(c.TokenID)}, ":")
}

// Values of SessionSettings.SessionScope.
const (
	SessionScopeCaller = "caller"
	SessionScopeShared = "shared"
)

// SessionSettings are the config keys of the kinds whose upstream can retain state between calls.
type SessionSettings struct {
	SessionScope string `json:"sessionScope,omitzero" validate:"omitempty,oneof=caller shared"`
}

// GetScope returns sessionScope, or its default.
func (s SessionSettings) GetScope() string { return cmp.Or(s.SessionScope, SessionScopeCaller) }

// IsShared reports whether discovery and all callers of an identity use one session.
func (s SessionSettings) IsShared() bool { return s.SessionScope == SessionScopeShared }

// GetSessionOwner returns the Caller whose session a request uses: the zero Caller for discovery and for sessionScope shared.
func (s SessionSettings) GetSessionOwner(credential Credential) Caller {
	if s.IsShared() {
		return Caller{}
	}
	return credential.Caller
}
