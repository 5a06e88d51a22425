package catalog

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"net/url"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/vault"
)

const authOAuth = "oauth"

// TokenSource provides, renews and revokes the OAuth tokens of accounts. oauthclient.TokenStore implements it.
type TokenSource interface {
	// GetAccessToken returns a currently valid access token, or a *connectors.Failure if none can be obtained.
	GetAccessToken(ctx context.Context, account *ProviderAccount) (string, error)
	// HandleRejection renews token if failure indicates that the upstream rejected it, and returns the failure to report.
	HandleRejection(ctx context.Context, account *ProviderAccount, token string, failure *connectors.Failure) *connectors.Failure
	// RevokeTokens revokes the tokens of grants at the provider.
	RevokeTokens(ctx context.Context, o *OAuth, grants []Grant)
}

// OAuth contains a connection's OAuth settings and the sealed secrets of its client.
type OAuth struct {
	provider.Settings
	CompanyID, ApplicationID, ConnectionID ids.UUID
	// Destination identifies the token issuer and the upstream. A consent is valid only for the Destination that it was requested for.
	Destination string

	urlRefs       []CredentialRef // the CredentialRefs with AllIdentities and the placement url
	sealedSecrets map[secrets.Ref]secrets.Sealed
}

// UnsealURLCredentials unseals the query parameters that every grant sends. An MCP server may require them before it sends its OAuth challenge.
func (o *OAuth) UnsealURLCredentials(keys *vault.Keys) (connectors.Credential, error) {
	credential := connectors.Credential{Query: url.Values{}}
	for _, ref := range o.urlRefs {
		value, err := o.sealedSecrets[ref.getSecretRef()].Unseal(keys)
		if err != nil {
			return credential, apierror.New(apierror.KindUnprocessable, CodeMissingSecret, "The secret of the credential %s was deleted or cannot be unsealed", ref.Name)
		}
		value = ref.normalizeValue(value)
		credential.Query.Set(ref.Key, ref.Prefix+value)
		credential.Secrets = append(credential.Secrets, value)
	}
	return credential, nil
}

// HasConfiguredClient reports whether the settings specify an OAuth client, in which case none is registered dynamically.
func (o *OAuth) HasConfiguredClient() bool { return o.ClientID != "" || o.KeySecretID != "" }

// UnsealClient unseals the configured client for one use.
func (o *OAuth) UnsealClient(keys *vault.Keys) (provider.Client, error) {
	client := provider.Client{ID: o.ClientID, AuthMethod: o.AuthMethod, KeyID: o.KeyID, AssertionAudience: o.AssertionAudience}
	for id, target := range map[ids.UUID]*string{o.ClientSecretID: &client.Secret, o.KeySecretID: &client.Key} {
		if id == "" {
			continue
		}
		value, err := o.sealedSecrets[secrets.Ref{ID: id}].Unseal(keys)
		if err != nil {
			return client, apierror.New(apierror.KindUnprocessable, CodeMissingSecret, "The OAuth client's secret was deleted or cannot be unsealed")
		}
		*target = strings.TrimSpace(value)
	}
	return client, nil
}

// parseOAuthSettings parses config.oauth, which validateOAuth has validated.
func (f ConnectionFields) parseOAuthSettings() (settings provider.Settings, isSet bool) {
	var config struct {
		OAuth *provider.Settings `json:"oauth"`
	}
	if json.Unmarshal(f.Config, &config) != nil || config.OAuth == nil {
		return settings, false
	}
	return *config.OAuth, true
}

// newOAuth returns c's OAuth configuration, or nil if Toolgate obtains no tokens for c.
func newOAuth(c Connection, upstream connectors.Upstream, sealed map[secrets.Ref]secrets.Sealed) *OAuth {
	settings, isSet := c.parseOAuthSettings()
	if c.AuthKind != authOAuth || upstream == nil || !isSet && c.Transport != transportRemoteMCP {
		return nil
	}
	var urlRefs []CredentialRef
	if c.Transport == transportRemoteMCP {
		settings.MCPURL = upstream.GetDestination()
		for _, ref := range c.CredentialRefs {
			if ref.AllIdentities && ref.Placement == placementURL {
				urlRefs = append(urlRefs, ref)
			}
		}
	}
	return &OAuth{
		Settings: settings, CompanyID: c.CompanyID, ApplicationID: c.ApplicationID, ConnectionID: c.ID,
		Destination: settings.GetBinding() + upstream.GetDestination(), urlRefs: urlRefs, sealedSecrets: sealed,
	}
}

func (o *OAuth) getBinding() string {
	if o == nil {
		return ""
	}
	return o.GetBinding()
}

func validateOAuth(c Connection, upstream connectors.Upstream) error {
	var common connectors.Settings
	_ = json.Unmarshal(c.Config, &common) // openUpstream has validated the config
	if jsonapi.IsNull(common.OAuth) {
		return nil
	}
	var wrapper struct {
		Config struct {
			OAuth provider.Settings `json:"oauth"`
		} `json:"config"`
	}
	if err := jsonapi.Decode(jsontext.Value(`{"config":{"oauth":`+string(common.OAuth)+`}}`), &wrapper); err != nil { // nested, so that an error includes the full field path
		return err
	}
	switch o := newOAuth(c, upstream, nil); {
	case c.Transport == transportLocalMCP:
		return apierror.InvalidField("config.oauth", "is not for a local_stdio connection, which gets its secrets in variables")
	case o == nil:
		return apierror.InvalidField("authKind", "must be oauth, since config.oauth is set")
	case !o.NeedsConsent() && c.CredentialPolicy != policyShared:
		return apierror.InvalidField("credentialPolicy", "must be shared, since no user takes part in "+o.GrantType)
	default:
		return o.Validate()
	}
}

// renewRejectedToken returns the failure to report for a request that carried the account's credential.
// If the upstream rejected an OAuth token, the token is renewed for the next request. The failed request is not resent.
func (s *Credentials) renewRejectedToken(ctx context.Context, account *ProviderAccount, sent connectors.Credential, failure *connectors.Failure) *connectors.Failure {
	if account.OAuth == nil {
		return failure
	}
	return s.tokens.HandleRejection(ctx, account, strings.TrimPrefix(sent.Headers.Get(bearerLocation.Key), bearerLocation.Prefix), failure)
}

// ErrTokensChanged is returned by a TokenUpdate method that updated no row.
var ErrTokensChanged = errors.New("the grant's tokens changed")

// TokenUpdate is a compare-and-set on a grant's OAuth tokens. Each method applies only while the grant is not revoked,
// and still has Account's AuthorizationID and ExpectedTokens.
type TokenUpdate struct {
	Account        *ProviderAccount
	ExpectedTokens []byte
}

// AcquireLease takes the refresh lease of an active grant for duration, unless another process has it.
func (u TokenUpdate) AcquireLease(ctx context.Context, q db.Querier, duration time.Duration) error {
	return u.execUpdate(ctx, q, `refreshing_until = now() + $4`, `AND status = 'active' AND coalesce(refreshing_until < now(), true)`, duration)
}

// ReleaseLease releases the refresh lease and leaves the tokens unchanged.
func (u TokenUpdate) ReleaseLease(ctx context.Context, q db.Querier) error {
	return u.execUpdate(ctx, q, `refreshing_until = NULL`, "")
}

// RecordRejection counts a token request that the provider rejected with message, and releases the lease.
func (u TokenUpdate) RecordRejection(ctx context.Context, q db.Querier, message string) error {
	return u.execUpdate(ctx, q, `refresh_failure_count = refresh_failure_count + 1, refresh_error = $4, refreshing_until = NULL`, "", message)
}

// SaveTokens stores renewed tokens, sets the status to active and releases the lease.
func (u TokenUpdate) SaveTokens(ctx context.Context, q db.Querier, sealedTokens []byte, scopes []string) error {
	return u.execUpdate(ctx, q, `sealed_tokens = $4, scopes = $5, status = 'active', status_reason = NULL, refresh_failure_count = 0, refreshing_until = NULL`, "",
		sealedTokens, append([]string{}, scopes...))
}

// MarkNeedsReauthorization sets the status to needs_reauthorization and releases the lease.
func (u TokenUpdate) MarkNeedsReauthorization(ctx context.Context, q db.Querier, reason string) error {
	return u.execUpdate(ctx, q, `status = 'needs_reauthorization', status_reason = $4, updated_at = now(), refreshing_until = NULL`, "", reason)
}

func (u TokenUpdate) execUpdate(ctx context.Context, q db.Querier, assignments, condition string, args ...any) error {
	tag, err := q.Exec(ctx, `
		UPDATE connection_grants SET `+assignments+`
		WHERE id = $1 AND authorization_id IS NOT DISTINCT FROM $2 AND sealed_tokens IS NOT DISTINCT FROM $3 AND status <> 'revoked' `+condition,
		append([]any{u.Account.ID, u.Account.AuthorizationID, u.ExpectedTokens}, args...)...)
	if err == nil && tag.RowsAffected() == 0 {
		return ErrTokensChanged
	}
	return err
}
