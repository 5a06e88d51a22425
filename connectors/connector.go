// Package connectors defines the interface between Toolgate and the upstreams that it calls.
// Each Kind is implemented in a subpackage, and registered in internal/server.
package connectors

import (
	"context"
	"encoding/json/jsontext"
	"net/http"
	"net/url"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/mcpproto"
)

// Kind describes a connector implementation.
type Kind struct {
	Transport       string // a connection's transport, such as remote_http
	ApplicationType string // the application type that it serves, such as mcp_http
	ProviderType    string // the value that policies select on, such as mcp_remote_http
	IsMCP           bool   // results are MCP tool results
	// HasStaticTools means that ListTools needs no I/O and no credential, so a connection's catalog is available when it is saved.
	HasStaticTools bool
	// BuiltInKey is the key of the application that is created for every company. No other application of this kind can be created.
	BuiltInKey string
	// ChargesCoins means that calls debit a user's wallet. They require a direct conversation and that
	// user's approval, and run in the transaction that completes the invocation.
	ChargesCoins bool
	// RunsInClient means that the tools are a coding agent's own. Toolgate authorizes their calls, and neither lists nor sends them.
	RunsInClient bool
	// HasValidSchemas means that the connector generates tool schemas that always compile, so a refresh skips compiling them.
	HasValidSchemas bool
	// DocumentKey is the optional config key that contains an API description. Its value may contain field names that resemble secrets.
	DocumentKey string
	// Open validates a connection's config, and returns an *apierror.Error if it is invalid. It does no I/O.
	// It is called after each configuration change, so persistent state belongs in its closure.
	Open func(Connection) (Upstream, error)
	// SetListChangeObserver is set if the kind's upstreams are ListChangeSources. It must be called before the first Open.
	SetListChangeObserver func(ListChangeObserver)
	// Close, if set, terminates the kind's upstream sessions at shutdown.
	Close func()
}

// Registry maps a transport to its Kind.
type Registry map[string]Kind

// NewRegistry indexes kinds by Transport.
func NewRegistry(kinds ...Kind) Registry {
	registry := Registry{}
	for _, kind := range kinds {
		registry[kind.Transport] = kind
	}
	return registry
}

// Close terminates the upstream sessions of every kind. No call may be in flight.
func (r Registry) Close() {
	for _, kind := range r {
		if kind.Close != nil {
			kind.Close()
		}
	}
}

// Connection is the part of a configured connection that Kind.Open receives.
type Connection struct {
	ID, CompanyID     ids.UUID
	Config            jsontext.Value
	CredentialHeaders []string            // the names of the headers that contain the credential, which no caller may set
	Templates         map[string]Template // the company's stdio templates, by template ID
}

// Settings are the config keys that every kind accepts. A kind embeds them in its own config.
type Settings struct {
	TimeoutMs int `json:"timeoutMs,omitzero" validate:"min=0,max=1200000"`
	// OAuth is read by the catalog. A connector receives the access token in Credential.Headers.
	OAuth jsontext.Value `json:"oauth,omitzero"`
	// ToolFilter is applied by the catalog.
	ToolFilter
}

// Upstream is the client for one connection's provider. It is safe for concurrent use.
type Upstream interface {
	// GetDestination identifies where the credential is sent. Changing it requires the secret's owner, and invalidates approved calls.
	GetDestination() string
	// ListTools returns each tool as an MCP tool definition, unchanged, and an MCP server's other entries (see EntryKind). An error is a *Failure.
	ListTools(context.Context, Credential) ([]jsontext.Value, error)
	// Call sends the call at most once, and returns the provider's result.
	// An error is a *Failure, or a *Task if the upstream is a TaskPoller; any other error type is treated as an unknown outcome.
	Call(context.Context, Call) (jsontext.Value, error)
}

// DestinationValidator is an Upstream whose arguments determine the destination of a call.
type DestinationValidator interface {
	// NormalizeArguments returns the canonical arguments that policies, approvers and the provider all receive,
	// or an *apierror.Error if the call cannot be admitted.
	NormalizeArguments(tool string, arguments jsontext.Value) (jsontext.Value, error)
	// CheckDestination returns an error if the connection does not allow the destination in the normalized arguments.
	CheckDestination(arguments jsontext.Value) error
}

// ArgumentValidator is an Upstream that rejects some arguments that are valid under the tool's schema.
type ArgumentValidator interface {
	// TrimArguments removes the arguments that would not be sent, so that policies do not evaluate them as present.
	TrimArguments(definition, arguments jsontext.Value) jsontext.Value
	// ValidateArguments returns an *apierror.Error if the arguments cannot be sent, so that no approval request is created for them.
	ValidateArguments(definition, arguments jsontext.Value) error
}

// SkippedTool is the placeholder in a ListTools result for a tool that the connector does not support.
type SkippedTool struct {
	Name   string `json:"name"`
	Reason string `json:"toolgate/skipped"`
}

// Deduplicator is an Upstream whose provider may support idempotency keys.
type Deduplicator interface {
	// SupportsIdempotencyKeys reports whether a second send with the same Call.ProviderKey has no additional effect.
	SupportsIdempotencyKeys() bool
}

// Call is an authorized and claimed tool call. Its deadline is set on the context.
type Call struct {
	// Method is the MCP method for an entry that is not a tool, and otherwise empty. Except for prompts/get, Arguments are then its params.
	Method            string
	Tool              string         // the name of the tool or prompt at the provider
	Definition        jsontext.Value // as returned by ListTools
	Arguments         jsontext.Value // valid JSON without duplicate keys
	ProviderKey       string         // the idempotency key, identical on every send of this call
	Credential        Credential
	Headers           http.Header                 // from a gateway's header and metadata policies; Credential.Headers override them
	OnProgress        func(Progress)              // nil unless the caller requested progress
	OnLog             func(params jsontext.Value) // nil unless the caller requested MCP log messages
	OnResponseHeaders func(http.Header)           // nil unless the caller needs the provider's response headers
	Charge            *Charge                     // set only if Kind.ChargesCoins
	Subscription      *Subscription               // set only for resources/subscribe

	Elicitor     Elicitor     // nil unless the caller declared an elicitation mode
	Continuation Continuation // set by the connector, for each request after the first
}

// Charge identifies the payer and the recipient agent. Tx is the transaction that completes the invocation.
type Charge struct {
	Tx                          pgx.Tx
	CompanyID, PayerID, AgentID ids.UUID
}

// Progress is an upstream's progress notification for a running call.
type Progress struct {
	Progress float64 `json:"progress"`
	Total    float64 `json:"total,omitzero"`
	Message  string  `json:"message,omitzero"`
}

// Credential contains an identity's plaintext secrets, grouped by where they are sent. It is built for a single use.
type Credential struct {
	IdentityID    ids.UUID // upstream sessions and processes are never shared between identities
	Caller        Caller   // sessions are not shared between callers either, unless sessionScope is shared; zero for discovery
	Headers       http.Header
	Query         url.Values
	DocumentQuery url.Values // only for the request that fetches an OpenAPI document
	Env           map[string]string
	Secrets       []string // the raw values, which the caller of Upstream.Call scrubs from results and errors

	ElicitationModes mcpproto.ElicitationModes // the modes that Caller declared for this call
	// OmitsApps means that a new session does not declare the MCP Apps extension, because the connection's tools were reviewed without it.
	OmitsApps bool
}

// Effect classifies whether a failed call ran at the provider.
type Effect uint8

// The zero value is EffectUnknown, so an unclassified failure is never assumed to have had no effect.
const (
	EffectUnknown       Effect = iota // the request may have run, and no definite response was received
	EffectErrorResponse               // the provider returned a definite response, and the call failed
	EffectNone                        // the request provably never ran
)

// Failure is the error of an unsuccessful call.
type Failure struct {
	Effect    Effect
	Code      string
	Message   string
	Details   jsontext.Value // the provider's response, if any
	Retryable bool           // a new call is likely to succeed
	// CredentialRejected means that the provider rejected the credential, for example with HTTP 401.
	CredentialRejected bool
	Challenge          []string // the WWW-Authenticate headers of a 401 or 403
}

func (f *Failure) Error() string { return f.Message }

// Values of Failure.Code that several kinds use.
const (
	CodeEgressDenied = egress.CodeDenied // the address or URL is not allowed; the call completes as denied
	CodeUnreachable  = egress.CodeUnreachable
	CodeTimeout      = egress.CodeTimeout
	CodeDropped      = egress.CodeDropped
	CodeTooLarge     = egress.CodeTooLarge
	CodeToolError    = "tool_error"       // an MCP result with isError; Details is the complete result
	CodeRPCError     = "remote_mcp_error" // a JSON-RPC error from an MCP upstream; Details is the error object
)
