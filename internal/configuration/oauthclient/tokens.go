package oauthclient

import (
	"context"
	"encoding/json/v2"
	"errors"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
)

// Failure codes for a call whose token the upstream rejected.
const (
	CodeRefreshed         = "oauth_refreshed_retry_required"
	CodeInsufficientScope = "oauth_insufficient_scope"
)

// maxRenewalMargin is how long before expiry a token is renewed. A short-lived token is renewed in the last fifth of its lifetime.
const maxRenewalMargin = 5 * time.Minute

// Limits for RevokeTokens, which blocks the request that revoked the grants.
const (
	maxConcurrentRevocations = 16
	revocationTimeout        = 2 * provider.RequestTimeout
)

// TokenStore unseals, renews and revokes the OAuth tokens of grants. It implements catalog.TokenSource.
type TokenStore struct {
	Pool     *pgxpool.Pool
	Keys     *vault.Keys
	Provider *provider.Requester
	Hub      *pubsub.Hub
	Log      *slog.Logger

	renewals singleflight.Group
}

// tokenState is the plaintext of a grant's sealed_tokens.
type tokenState struct {
	ClientConfig provider.ClientConfig `json:"link"`
	RedirectURI  string                `json:"redirectUri,omitzero"`
	Token        provider.Token        `json:"token"`
	Rejections   []time.Time           `json:"rejections,omitzero"` // the rejections in the last minute that caused a renewal
}

func getTokensAAD(grantID ids.UUID) string { return "oauth tokens of grant " + string(grantID) }

// unsealTokens unseals a grant's tokens. It returns the zero tokenState if sealed is nil.
func (s *TokenStore) unsealTokens(grantID ids.UUID, sealed []byte) (tokens tokenState, err error) {
	if sealed != nil {
		err = s.unsealJSON(getTokensAAD(grantID), sealed, &tokens)
	}
	return tokens, err
}

func (tokens tokenState) isExpired() bool {
	return tokens.Token.Access == "" || !tokens.Token.ExpiresAt.IsZero() && time.Now().After(tokens.Token.ExpiresAt)
}

// isRenewalDue reports whether the token should be renewed before use. A token without an expiry is used until it is rejected.
func (tokens tokenState) isRenewalDue(o *catalog.OAuth) bool {
	t := tokens.Token
	if t.ExpiresAt.IsZero() || t.Refresh == "" && o.NeedsConsent() {
		return tokens.isExpired()
	}
	return time.Until(t.ExpiresAt) < min(maxRenewalMargin, t.ExpiresAt.Sub(t.ObtainedAt)/5)
}

// GetAccessToken implements catalog.TokenSource. It does not access the database unless renewal is due.
func (s *TokenStore) GetAccessToken(ctx context.Context, account *catalog.ProviderAccount) (string, error) {
	tokens, err := s.getValidTokens(ctx, account)
	return tokens.Token.Access, toFailure(err)
}

func (s *TokenStore) getValidTokens(ctx context.Context, account *catalog.ProviderAccount) (tokenState, error) {
	tokens, err := s.unsealTokens(account.ID, account.GetSealedTokens())
	if err != nil {
		return tokens, account.GetReauthorizationError()
	}
	if !tokens.isRenewalDue(account.OAuth) {
		return tokens, nil
	}
	renewed, err := s.renewTokens(ctx, account, "")
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Code == provider.CodeUnavailable && !tokens.isExpired() {
		return tokens, nil // the token has not expired, and the next call retries the renewal
	}
	return renewed, err
}

// HandleRejection implements catalog.TokenSource.
func (s *TokenStore) HandleRejection(ctx context.Context, account *catalog.ProviderAccount, token string, failure *connectors.Failure) *connectors.Failure {
	if challenge := provider.ParseBearerChallenge(failure.Challenge); challenge["error"] == "insufficient_scope" {
		return &connectors.Failure{
			Effect: connectors.EffectNone, Code: CodeInsufficientScope,
			Message: "The identity lacks a scope that this call needs. Authorize the connection again with the scopes in the details.",
			Details: jsonapi.MustMarshal(struct {
				Scopes []string `json:"scopes"`
			}{strings.Fields(challenge["scope"])}),
		}
	}
	if !failure.CredentialRejected {
		return failure
	}
	_, err := s.renewTokens(ctx, account, token)
	if renewalFailure, ok := errors.AsType[*connectors.Failure](toFailure(err)); ok {
		return renewalFailure
	} else if errors.Is(err, errRejectionLimit) {
		return failure
	} else if err != nil {
		s.Log.Warn("rejected OAuth token not refreshed", "grant", account.ID, "error", err)
		return failure
	}
	return &connectors.Failure{
		Effect: connectors.EffectNone, Code: CodeRefreshed, Retryable: true, CredentialRejected: true,
		Message: "The provider rejected the saved OAuth token, which has now been refreshed. Retry the action explicitly; the original call was not replayed.",
	}
}

// toFailure converts an API error to a *connectors.Failure with no effect. It returns other errors unchanged.
func toFailure(err error) error {
	apiErr := apierror.From(err)
	if apiErr == nil {
		return err
	}
	return &connectors.Failure{
		Effect: connectors.EffectNone, Code: apiErr.Code, Message: apiErr.Message,
		Retryable: apiErr.Code == provider.CodeUnavailable || apiErr == errGrantReplaced,
	}
}

// RevokeTokens implements catalog.TokenSource. It only logs failures, since the stored tokens are erased in any case.
func (s *TokenStore) RevokeTokens(ctx context.Context, o *catalog.OAuth, grants []catalog.Grant) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), revocationTimeout)
	defer cancel()
	var requests errgroup.Group
	requests.SetLimit(maxConcurrentRevocations)
	for _, grant := range grants {
		requests.Go(func() error {
			if err := s.revokeGrantTokens(ctx, o, grant); err != nil {
				s.Log.Warn("OAuth token not revoked at its provider", "grant", grant.ID, "error", err)
			}
			return nil
		})
	}
	_ = requests.Wait() // each goroutine logs its own error
}

func (s *TokenStore) revokeGrantTokens(ctx context.Context, o *catalog.OAuth, grant catalog.Grant) error {
	tokens, err := s.unsealTokens(grant.ID, grant.SealedTokens)
	if err != nil {
		return err
	}
	config, err := s.applyConfiguredClient(tokens.ClientConfig, o)
	if err != nil {
		return err
	}
	return s.Provider.RevokeToken(ctx, config, o.Settings, tokens.Token)
}

func (s *TokenStore) sealJSON(aad string, v any) []byte {
	return s.Keys.Seal(aad, jsonapi.MustMarshal(v))
}

func (s *TokenStore) unsealJSON(aad string, sealed []byte, target any) error {
	plaintext, err := s.Keys.Unseal(aad, sealed)
	if err != nil {
		return err
	}
	return json.Unmarshal(plaintext, target)
}

// applyConfiguredClient sets the client from the connection's settings, if any. Its secrets are never copied into a grant, so that they can be rotated.
func (s *TokenStore) applyConfiguredClient(config provider.ClientConfig, o *catalog.OAuth) (_ provider.ClientConfig, err error) {
	if o.HasConfiguredClient() {
		config.Client, err = o.UnsealClient(s.Keys)
	}
	return config, err
}

// discoverTarget runs OAuth discovery with the connection's URL credentials in the MCP server's URL, and scrubs them from an error.
func (s *TokenStore) discoverTarget(ctx context.Context, o *catalog.OAuth) (provider.Target, error) {
	credential, err := o.UnsealURLCredentials(s.Keys)
	if err != nil {
		return provider.Target{}, err
	}
	settings := o.Settings
	if len(credential.Query) > 0 {
		path, query, _ := strings.Cut(settings.MCPURL, "?")
		settings.MCPURL = strings.TrimSuffix(path+"?"+credential.Query.Encode()+"&"+query, "&")
	}
	target, err := s.Provider.Discover(ctx, settings)
	if apiErr := apierror.From(err); apiErr != nil {
		scrubbed := *apiErr
		scrubbed.Message = redact.NewScrubber(credential.Secrets).ScrubText(apiErr.Message)
		return target, &scrubbed
	}
	return target, err
}
