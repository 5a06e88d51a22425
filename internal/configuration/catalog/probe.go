package catalog

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
)

// Syncer lists the tools of upstreams, and updates catalog entries and connection health from the result.
type Syncer struct {
	pool            db.Store
	keys            *vault.Keys
	loader          *Loader
	credentials     *Credentials
	maxTools        int // per company
	listRemoteTools RemoteToolLister
}

// RemoteToolLister runs Syncer.ListAccountTools on a worker that serves the pinned task queue.
type RemoteToolLister func(ctx context.Context, queue string, ref AccountRef) ([]jsontext.Value, error)

// ProbeTimeout is the timeout of one listing of an upstream's tools.
const ProbeTimeout = connectors.ListTimeout

// probe is the input of one health check or refresh of a connection.
type probe struct {
	connection     Connection
	compiled       *CompiledConnection
	startedAt      time.Time
	includeSecrets bool // the secrets are not stored yet, so another worker cannot load them
}

// beginProbe loads a connection and its secrets in one transaction, so that a secret is never sent to another version's URL.
func (s *Syncer) beginProbe(ctx context.Context, companyID, id ids.UUID) (p probe, err error) {
	err = db.RunInReadTx(ctx, s.pool, func(tx pgx.Tx) error {
		if p.connection, err = FindConnection(ctx, tx, companyID, id); err != nil {
			return err
		}
		if p.connection.Status == statusArchived {
			return errArchived
		}
		if p.startedAt, err = db.QueryValue[time.Time](ctx, tx, `SELECT now()`); err != nil {
			return err
		}
		connections, err := s.loader.loadConnections(ctx, tx, companyID, id)
		p.compiled = connections[id]
		return err
	})
	return p, err
}

// selectAccount returns the default account if it is usable, or else actor's own personal account. After the baseline, a personal
// account is used only if actor may configure the connection, since its listing replaces the catalog for all members.
func (p probe) selectAccount(actor access.Actor) (*ProviderAccount, error) {
	c, defaultAccount := p.connection, p.compiled.defaultAccount
	if defaultAccount != nil && (defaultAccount.unusableErr == nil || c.CredentialPolicy == policyShared) {
		return defaultAccount.requireUsable()
	}
	if personalAccount := p.compiled.personalByOwner[actor.UserID]; personalAccount != nil && (c.LastCatalogRefreshAt == nil || canConfigure(actor, c.CreatedByUserID)) {
		return personalAccount.requireUsable()
	}
	if c.CredentialPolicy != policyShared {
		return nil, errNoPersonalAccount
	}
	return nil, errNoSharedAccount
}

// listTools lists the upstream's tools, on another worker if the runtime is pinned. Credentials are scrubbed from the tools and from an API error.
func (s *Syncer) listTools(ctx context.Context, actor access.Actor, p probe) ([]jsontext.Value, error) {
	if err := p.compiled.requireUpstream(); err != nil {
		return nil, err
	}
	account, err := p.selectAccount(actor)
	if err != nil {
		return nil, err
	}
	if runtime, ok := p.compiled.Upstream.(connectors.Runtime); ok && runtime.GetSchedulingOptions().IsRemote {
		ref := AccountRef{CompanyID: p.connection.CompanyID, ConnectionID: p.connection.ID, GrantID: account.ID}
		if p.includeSecrets {
			ref.SealedSecrets = s.credentials.sealSecrets(account)
		}
		return s.listRemoteTools(ctx, runtime.GetSchedulingOptions().TaskQueue, ref)
	}
	return s.listToolsLocally(ctx, p.compiled, account)
}

// listDeclaredOrUpstreamTools returns the tools that the connection's template declares, or else calls listTools.
func (s *Syncer) listDeclaredOrUpstreamTools(ctx context.Context, actor access.Actor, p probe) ([]jsontext.Value, error) {
	if runtime, ok := p.compiled.Upstream.(connectors.Runtime); ok && len(runtime.ListDeclaredTools()) > 0 {
		return runtime.ListDeclaredTools(), nil
	}
	return s.listTools(ctx, actor, p)
}

func (s *Syncer) listToolsLocally(ctx context.Context, compiled *CompiledConnection, account *ProviderAccount) ([]jsontext.Value, error) {
	definitions, wasRenewed, err := s.listToolsOnce(ctx, compiled, account)
	if wasRenewed { // a listing has no side effects, so it can be retried with the renewed token
		definitions, _, err = s.listToolsOnce(ctx, compiled, account)
	}
	return definitions, err
}

func (s *Syncer) listToolsOnce(ctx context.Context, compiled *CompiledConnection, account *ProviderAccount) (_ []jsontext.Value, wasRenewed bool, _ error) {
	credential, err := s.credentials.UnsealCredential(ctx, account)
	if _, ok := errors.AsType[*connectors.Failure](err); ok {
		return nil, false, toAPIError(apierror.KindUnprocessable, err, nil)
	} else if err != nil {
		return nil, false, err
	}
	ctx, cancel := context.WithTimeout(ctx, getListingTimeout(ctx, compiled.Upstream))
	defer cancel()
	scrubber := redact.NewScrubber(credential.Secrets)
	credential.OmitsApps = compiled.OmitsApps
	definitions, err := compiled.Upstream.ListTools(ctx, credential)
	if failure, ok := errors.AsType[*connectors.Failure](err); ok {
		reported := s.credentials.renewRejectedToken(ctx, account, credential, failure)
		if wasRenewed = reported != failure && reported.CredentialRejected; !wasRenewed {
			err = reported
		}
	}
	if err != nil {
		return nil, wasRenewed, toAPIError(apierror.KindUpstream, err, scrubber)
	}
	return scrubTools(definitions, credential.Secrets), false, nil
}

// minToolNameSecretBytes is the length below which a secret in a tool's name is treated as a coincidental match.
const minToolNameSecretBytes = 12

// scrubTools removes secrets from tool definitions. A short secret is not removed from a name, since the upstream would not recognize the result in a call.
func scrubTools(tools []jsontext.Value, secrets []string) []jsontext.Value {
	scrubber := redact.NewScrubber(secrets)
	nameScrubber := redact.NewScrubber(slices.DeleteFunc(slices.Clone(secrets), func(secret string) bool { return len(secret) < minToolNameSecretBytes }))
	scrubbed := make([]jsontext.Value, len(tools))
	for i, tool := range tools {
		scrubbed[i] = scrubber.ScrubJSON(tool)
		var original, fields map[string]jsontext.Value
		if bytes.Equal(scrubbed[i], tool) || jsonapi.Unmarshal(tool, &original) != nil || jsonapi.Unmarshal(scrubbed[i], &fields) != nil {
			continue
		}
		if name := nameScrubber.ScrubJSON(original["name"]); original["name"] != nil && !bytes.Equal(name, fields["name"]) {
			fields["name"] = name
			scrubbed[i] = jsonapi.MustMarshal(fields)
		}
	}
	return scrubbed
}

// getListingTimeout returns a timeout that includes a runtime's startup, and leaves the caller time to store the result before ctx's deadline.
func getListingTimeout(ctx context.Context, upstream connectors.Upstream) time.Duration {
	if _, isRuntime := upstream.(connectors.Runtime); !isRuntime {
		return ProbeTimeout
	}
	timeout := connectors.StartTimeout + ProbeTimeout
	if deadline, hasDeadline := ctx.Deadline(); hasDeadline {
		return min(timeout, time.Until(deadline)*9/10)
	}
	return timeout
}

func toAPIError(kind apierror.Kind, err error, scrubber *redact.Scrubber) error {
	code, rejected := connectors.CodeUnreachable, false
	if failure, ok := errors.AsType[*connectors.Failure](err); ok {
		code, rejected = failure.Code, failure.CredentialRejected
	}
	for _, needsAuthorization := range []*apierror.Error{errNoPersonalAccount, errNoSharedAccount} {
		if code == needsAuthorization.Code {
			return needsAuthorization
		}
	}
	apiErr := apierror.New(kind, code, "%s", redact.RedactText(scrubber.ScrubText(err.Error())))
	if rejected {
		apiErr.Details = RejectionDetails{CredentialRejected: true}
	}
	return apiErr
}

// RejectionDetails is the Details of a listing error when the upstream rejected the credential.
type RejectionDetails struct {
	CredentialRejected bool `json:"credentialRejected"`
}

type healthState struct {
	Status  string  `json:"healthStatus"`
	Message *string `json:"healthMessage"`
}

// recordProbeResult stores the health status that probeErr implies, and returns probeErr. The status is informational and disables no tool.
func (s *Syncer) recordProbeResult(ctx context.Context, actor access.Actor, p probe, probeErr error) error {
	previous := healthState{p.connection.HealthStatus, p.connection.HealthMessage}
	updated := healthState{Status: "ok"}
	switch apiErr := apierror.From(probeErr); {
	case probeErr == nil:
	case apiErr == nil:
		return probeErr
	case apiErr == errNoPersonalAccount || apiErr == errStaleListing: // these do not indicate the upstream's health
		updated = previous
	case apiErr == errNoSharedAccount || apiErr.Code == CodeMissingSecret:
		updated = healthState{"missing_secret", &apiErr.Message}
	default:
		updated = healthState{"error", &apiErr.Message}
	}
	if err := s.saveHealth(ctx, actor, p, previous, updated, probeErr == nil); err != nil {
		return err
	}
	return probeErr
}

// saveHealth stores updated unless a later probe has stored its result, and audits a change of status. It does not increment the config version.
func (s *Syncer) saveHealth(ctx context.Context, actor access.Actor, p probe, previous, updated healthState, isHealthy bool) error {
	c := p.connection
	save := func(q db.Querier) error {
		_, err := q.Exec(ctx, `
			UPDATE connections SET health_status = $3, health_message = $4, health_checked_at = $5,
				last_health_at = CASE WHEN $6 THEN $5 ELSE last_health_at END
			WHERE company_id = $1 AND id = $2 AND (health_checked_at IS NULL OR health_checked_at <= $5)`,
			c.CompanyID, c.ID, updated.Status, updated.Message, p.startedAt, isHealthy)
		return err
	}
	if updated.Status == previous.Status {
		return save(s.pool)
	}
	_, err := audit.ChangeState(ctx, s.pool, actor, "tool_connection.health_changed", func(tx pgx.Tx, entry *audit.Entry) (healthState, error) {
		*entry = audit.Entry{ID: c.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, Before: previous, After: updated}
		return updated, save(tx)
	})
	return err
}

// AccountRef identifies a connection's grant to the worker that runs its process.
type AccountRef struct {
	CompanyID, ConnectionID, GrantID ids.UUID
	SealedSecrets                    []byte `json:",omitzero"` // if set, overrides the grant's stored secrets
}

func (s *Syncer) loadAccount(ctx context.Context, ref AccountRef) (*CompiledConnection, *ProviderAccount, error) {
	p, err := s.beginProbe(ctx, ref.CompanyID, ref.ConnectionID)
	if err == nil {
		err = p.compiled.requireUpstream()
	}
	if err != nil {
		return nil, nil, err
	}
	accounts := slices.Concat([]*ProviderAccount{p.compiled.defaultAccount}, p.compiled.otherSharedAccounts, slices.Collect(maps.Values(p.compiled.personalByOwner)))
	index := slices.IndexFunc(accounts, func(a *ProviderAccount) bool { return a != nil && a.ID == ref.GrantID })
	if index < 0 {
		return nil, nil, apierror.Conflict("grant_revoked", "The identity has been revoked")
	}
	account, err := accounts[index].requireUsable()
	if err == nil && ref.SealedSecrets != nil {
		err = s.credentials.overrideSecrets(account, ref.SealedSecrets)
	}
	return p.compiled, account, err
}

func (c *CompiledConnection) requireUpstream() error {
	if c.Upstream == nil {
		return apierror.Unprocessable("The connection's config is no longer valid: %v", c.configErr)
	}
	return nil
}

// ListAccountTools lists the upstream's tools in this process, with the account that ref identifies.
func (s *Syncer) ListAccountTools(ctx context.Context, ref AccountRef) ([]jsontext.Value, error) {
	compiled, account, err := s.loadAccount(ctx, ref)
	if err != nil {
		return nil, err
	}
	return s.listToolsLocally(ctx, compiled, account)
}

// ResolveRuntime returns the current runtime and credential for ref's process, or an API error if it must not run on this worker.
func (s *Syncer) ResolveRuntime(ctx context.Context, ref AccountRef) (connectors.Runtime, connectors.Credential, error) {
	compiled, account, err := s.loadAccount(ctx, ref)
	if err != nil {
		return nil, connectors.Credential{}, err
	}
	runtime, ok := compiled.Upstream.(connectors.Runtime)
	if !ok || compiled.Disabled || runtime.GetSchedulingOptions().IsRemote {
		return nil, connectors.Credential{}, apierror.Conflict("runtime_disabled", "The connection is not active, or is now pinned to other workers")
	}
	credential, err := s.credentials.UnsealCredential(ctx, account)
	if err != nil {
		return nil, credential, toAPIError(apierror.KindUnprocessable, err, nil)
	}
	return runtime, credential, nil
}
