// Package oauthclient obtains and renews the OAuth tokens of connections' grants. The tokens are stored sealed in the grants.
package oauthclient

import (
	"context"
	"net/url"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Paths that are registered with providers.
const (
	CallbackPath = "/api/tools/oauth/callback"
	MetadataPath = "/api/tools/oauth/client-metadata"
)

// Service starts and completes OAuth authorizations, and mints tokens for agents.
type Service struct {
	*TokenStore
	Grants        *catalog.Grants
	Syncer        *catalog.Syncer
	Authenticator *identity.Authenticator
	Snapshots     *snapshot.Cache
}

// NewProviderClient returns the instance's OAuth client. If publicURL is empty, authorizations that need consent cannot start.
func NewProviderClient(outbound *egress.Client, publicURL string) *provider.Requester {
	requester := &provider.Requester{Egress: outbound}
	if publicURL != "" {
		requester.RedirectURI = publicURL + CallbackPath
	}
	if strings.HasPrefix(publicURL, "https:") {
		requester.MetadataURL = publicURL + MetadataPath
	}
	return requester
}

const stateLifetime = 30 * time.Minute

var errNoPublicURL = apierror.New(apierror.KindUnprocessable, "oauth_public_url_required",
	"OAuth connections require PAPERCLIP_PUBLIC_URL or an auth public base URL")

// AuthorizationOptions are the options that both users and agents can set when they start an authorization.
type AuthorizationOptions struct {
	// Scopes are requested in addition to the grant's current scopes. If the connection configures scopes, these must be a subset.
	Scopes []string `json:"scopes" validate:"max=100"`
	// ReturnTo is the page of this instance that the browser is redirected to after the callback.
	ReturnTo string `json:"returnTo" validate:"max=2000"`
}

// NewAuthorization is a request to authorize one of a connection's grants.
type NewAuthorization struct {
	jsonapi.ByID
	catalog.GrantSelector
	AuthorizationOptions
}

// StartedAuthorization is an authorization that is waiting for the user's consent.
type StartedAuthorization struct {
	ConnectionID     ids.UUID  `json:"connectionId"`
	Provider         string    `json:"provider"`
	AuthorizationURL string    `json:"authorizationUrl"`
	ExpiresAt        time.Time `json:"expiresAt"`
}

// pendingAuthorization is the sealed payload of a row of oauth_states.
type pendingAuthorization struct {
	Consent     provider.Consent      `json:"consent"`
	Selector    catalog.GrantSelector `json:"choice"`
	Destination string                `json:"destination"`
	ReturnTo    string                `json:"returnTo"`
}

// Start begins an authorization that only actor can complete.
func (s *Service) Start(ctx context.Context, actor access.Actor, in NewAuthorization) (StartedAuthorization, error) {
	return s.startAuthorization(ctx, actor, actor, in)
}

func (s *Service) startAuthorization(ctx context.Context, actor, user access.Actor, in NewAuthorization) (started StartedAuthorization, err error) {
	if s.Provider.RedirectURI == "" {
		return started, errNoPublicURL
	}
	pending := pendingAuthorization{Selector: in.GrantSelector}
	if pending.ReturnTo, err = s.resolveReturnURL(in.ReturnTo); err != nil {
		return started, err
	}
	o, grant, err := s.Grants.PlanConsent(ctx, user, in.ID, in.GrantSelector)
	if err != nil {
		return started, err
	}
	if err := provider.ValidateScopes("scopes", in.Scopes, o.Scopes); err != nil {
		return started, err
	}
	var config provider.ClientConfig
	if config.Target, err = s.discoverTarget(ctx, o); err != nil {
		return started, err
	}
	if len(o.Scopes) == 0 {
		previous, _ := s.unsealTokens(grant.ID, grant.SealedTokens) // after an error, ExtendScopes uses the granted scopes
		config.ExtendScopes(in.Scopes, previous.ClientConfig.Scopes, grant.Scopes)
	} else if len(in.Scopes) > 0 {
		config.SetScopes(in.Scopes)
	}
	if config.Client, err = s.resolveClient(ctx, o, grant, config.Target); err != nil {
		return started, err
	}

	var state string
	endpoint, _ := url.Parse(config.Server.AuthorizationURL) // validated when it was configured or discovered
	started = StartedAuthorization{ConnectionID: in.ID, Provider: endpoint.Host, ExpiresAt: time.Now().Add(stateLifetime)}
	started.AuthorizationURL, state, pending.Consent = s.Provider.BuildAuthorizationURL(config, o.AuthorizeParameters)
	pending.Destination = o.Destination
	hash := s.hashState(state)
	return audit.ChangeState(ctx, s.Pool, actor, "tool_connection.authorization_started", func(tx pgx.Tx, entry *audit.Entry) (StartedAuthorization, error) {
		*entry = audit.Entry{ID: in.ID, ApplicationID: o.ApplicationID, ConnectionID: in.ID, OwnerID: grant.SubjectUserID, After: struct {
			Provider string   `json:"provider"`
			Scopes   []string `json:"scopes"`
			UserID   ids.UUID `json:"userId"`
		}{started.Provider, config.Scopes, user.UserID}}
		_, err := tx.Exec(ctx, `
			WITH expired AS (DELETE FROM oauth_states WHERE company_id = $2 AND expires_at < now())
			INSERT INTO oauth_states (hash, company_id, connection_id, user_id, sealed, expires_at) VALUES ($1, $2, $3, $4, $5, $6)`,
			hash, actor.CompanyID, in.ID, user.UserID, s.sealJSON(hash, pending), started.ExpiresAt)
		return started, err
	})
}

func (s *Service) hashState(state string) string { return s.Keys.HashStrings("oauth state", state) }

// resolveClient selects or registers a client for target. A client is bound to the first issuer that it was used with.
func (s *Service) resolveClient(ctx context.Context, o *catalog.OAuth, grant catalog.Grant, target provider.Target) (provider.Client, error) {
	var storedTokens tokenState
	latest, err := db.QueryOne[catalog.Grant](ctx, s.Pool, "Grant", `
		SELECT id, status, sealed_tokens FROM connection_grants
		WHERE company_id = $1 AND connection_id = $2 AND sealed_tokens IS NOT NULL ORDER BY authorized_at DESC LIMIT 1`, o.CompanyID, o.ConnectionID)
	if err == nil {
		storedTokens, err = s.unsealTokens(latest.ID, latest.SealedTokens)
	}
	if err != nil && !apierror.IsNotFound(err) {
		return provider.Client{}, err
	}
	switch stored := storedTokens.ClientConfig; {
	case o.HasConfiguredClient() && latest.ID != "" && stored.Server.Issuer != target.Server.Issuer:
		return provider.Client{}, apierror.Conflict("oauth_issuer_changed", "The client was registered with %s, and the MCP server now names %.300q. Set config.oauth.issuer to the intended issuer",
			stored.Server.Issuer, target.Server.Issuer)
	case o.HasConfiguredClient():
		return provider.Client{ID: o.ClientID}, nil
	// A provider may delete a registered client, so one is reused only if another grant is still active with it.
	case latest.Status == "active" && latest.ID != grant.ID && storedTokens.RedirectURI == s.Provider.RedirectURI && s.Provider.CanReuseClient(stored, target, o.Settings):
		return stored.Client, nil
	}
	return s.Provider.RegisterClient(ctx, target, o.Settings)
}

// resolveReturnURL returns the absolute URL for returnTo, which must be a path or a URL of this instance.
func (s *Service) resolveReturnURL(returnTo string) (string, error) {
	base := strings.TrimSuffix(s.Provider.RedirectURI, CallbackPath)
	path := strings.TrimPrefix(returnTo, base)
	if _, err := url.Parse(base + path); err != nil || path != "" && path[0] != '/' {
		return "", apierror.InvalidField("returnTo", "must be a page of this instance, such as /")
	}
	return base + "/" + strings.TrimLeft(path, "/"), nil
}
