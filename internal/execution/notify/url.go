package notify

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/webhook"
)

var errInvalidURLSecret = apierror.InvalidField("urlSecretId", "must be a secret whose value is an http or https URL without a user name or password")

// readSecret returns the latest value of a secret, without surrounding white space.
func (s *Service) readSecret(ctx context.Context, q db.Querier, companyID, secretID ids.UUID) (string, error) {
	ref := secrets.Ref{ID: secretID}
	sealed, err := secrets.LoadSealed(ctx, q, companyID, []secrets.Ref{ref})
	if err != nil {
		return "", err
	}
	value, _ := sealed[ref].Unseal(s.Keys) // the caller reports a corrupt value as an invalid one
	return strings.TrimSpace(value), nil
}

// readURLSecret returns the URL in a secret, or errInvalidURLSecret.
func (s *Service) readURLSecret(ctx context.Context, q db.Querier, companyID, secretID ids.UUID) (string, error) {
	url, err := s.readSecret(ctx, q, companyID, secretID)
	if err != nil {
		return "", err
	}
	validated := struct {
		URL string `json:"url" validate:"http_url,max=2000"`
	}{url}
	if _, err := webhook.ParseHost(url); err != nil || jsonapi.Validate(&validated) != nil {
		return "", errInvalidURLSecret
	}
	return url, nil
}

// resolveHost returns the host of a channel that has either url or the secret secretID, which actor must be allowed to use.
func (s *Service) resolveHost(ctx context.Context, tx pgx.Tx, actor access.Actor, url string, secretID ids.UUID) (host string, err error) {
	switch {
	case url == "" && secretID == "":
		return "", apierror.InvalidField("url", "is required, unless the URL is in a secret")
	case url != "" && secretID != "":
		return "", apierror.InvalidField("url", "cannot be combined with urlSecretId")
	case secretID != "":
		if err := secrets.RequireOwnership(ctx, tx, actor, []secrets.Ref{{ID: secretID}}); err != nil {
			return "", err
		}
		if url, err = s.readURLSecret(ctx, tx, actor.CompanyID, secretID); err != nil {
			return "", err
		}
	}
	return webhook.ParseHost(url)
}

// loadURL returns the URL to which target's notifications are posted.
func (s *Service) loadURL(ctx context.Context, target channelTarget) (string, error) {
	if target.URLSecretID != "" {
		return s.readURLSecret(ctx, s.Pool, target.CompanyID, target.URLSecretID)
	}
	url, err := s.Keys.Unseal(getURLAAD(target.ChannelID), target.SealedURL)
	if err != nil {
		return "", fmt.Errorf("unseal URL of channel %s: %w", target.ChannelID, err)
	}
	return string(url), nil
}
