package connectors

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// Template is a command that an instance admin has approved.
type Template struct {
	Command  string
	Args     []string
	Cwd      string
	Sandbox  SandboxSetting
	EnvKeys  []string
	Tools    []jsontext.Value // if not empty, used as the catalog instead of listing the process's tools
	Disabled bool
}

// Runtime is an Upstream that runs as a process on a worker, and therefore may not be ready for a call.
type Runtime interface {
	Upstream
	// GetSchedulingOptions returns the runtime's task queue and wait timeouts.
	GetSchedulingOptions() SchedulingOptions
	// ListDeclaredTools returns the tools that are known without starting the process, if any.
	ListDeclaredTools() []jsontext.Value
	// ListSecretKeys returns the names of the environment variables that may contain a secret.
	ListSecretKeys() []string
	// Reserve starts the process for the credential if necessary, and reserves it for a call on reserved until release is called.
	// It sends no call. It returns a Delay if the process cannot start, or is not ready before the context is done.
	Reserve(context.Context, Credential) (reserved Upstream, release func(), delay *Delay)
}

// SchedulingOptions determine where a runtime's calls run, and how long they wait for its process.
type SchedulingOptions struct {
	TaskQueue   string // the task queue that the runtime is pinned to, if any
	IsRemote    bool   // this worker does not serve TaskQueue
	WaitTimeout time.Duration
	// StartTimeout is added to WaitTimeout while the process is starting.
	StartTimeout time.Duration
}

// Delay is the reason that a runtime cannot accept a call yet.
type Delay struct {
	Code       string
	Message    string
	RetryAfter time.Duration
}

const (
	// StartTimeout bounds a runtime's start, which can include downloading its server.
	StartTimeout = 10 * time.Minute
	// ListTimeout bounds one listing of an upstream's tools, excluding a runtime's start.
	ListTimeout = 45 * time.Second
)

// CodeRuntimeStarting is the code of a Delay whose process has not completed its handshake.
const CodeRuntimeStarting = "runtime_starting"

// CodeRuntimeUnavailable is the failure code of a call or health check whose runtime never became ready.
const CodeRuntimeUnavailable = "runtime_unavailable"

const sandboxOffJSON = `"off"`

// SandboxSetting is a template's sandbox field. In JSON it is the string "off", or an object with the SandboxGrants.
type SandboxSetting struct {
	Off bool `json:"-"`
	SandboxGrants
}

// SandboxGrants are a template's changes to the default sandbox.
type SandboxGrants struct {
	ReadOnly   []string `json:"readOnly,omitempty"`
	Writable   []string `json:"writable,omitempty"`
	Network    *bool    `json:"network,omitempty"` // the default is true
	AllowPorts []uint16 `json:"allowPorts,omitempty"`
}

// HasNetwork reports whether the process may open IP sockets.
func (g SandboxGrants) HasNetwork() bool { return g.Network == nil || *g.Network }

// IsDefault reports whether s is equivalent to the default sandbox.
func (s SandboxSetting) IsDefault() bool {
	return !s.Off && s.HasNetwork() && len(s.ReadOnly)+len(s.Writable)+len(s.AllowPorts) == 0
}

// MarshalJSON implements json.Marshaler.
func (s SandboxSetting) MarshalJSON() ([]byte, error) {
	if s.Off {
		return []byte(sandboxOffJSON), nil
	}
	return json.Marshal(s.SandboxGrants)
}

// UnmarshalJSON implements json.Unmarshaler. It rejects unknown keys, because a misspelled restriction would otherwise be ignored.
func (s *SandboxSetting) UnmarshalJSON(data []byte) error {
	if *s = (SandboxSetting{Off: string(data) == sandboxOffJSON}); s.Off {
		return nil
	}
	if err := jsonapi.Unmarshal(data, &s.SandboxGrants); err != nil {
		return apierror.InvalidField("sandbox", `must be "off", or an object with readOnly, writable, network and allowPorts: `+err.Error())
	}
	return nil
}
