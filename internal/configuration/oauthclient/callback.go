package oauthclient

import (
	"context"
	"errors"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

var (
	errInvalidState = apierror.New(apierror.KindInvalid, "oauth_state_invalid", "This authorization is unknown, has expired or was completed already. Start it again")
	errUserMismatch = apierror.New(apierror.KindForbidden, "oauth_state_user_mismatch", "This authorization was started for a different user than the one who is signed in")
)

// CompletedAuthorization is the result of a successful OAuth callback.
type CompletedAuthorization struct {
	ConnectionID ids.UUID           `json:"connectionId"`
	Connection   catalog.Connection `json:"connection"`
	Grant        catalog.Grant      `json:"grant"`
	Catalog      []catalog.Entry    `json:"catalog"` // empty if the user may not refresh the catalog, or the refresh failed
	ReturnTo     string             `json:"returnTo"`
}

// Complete handles the OAuth callback: it exchanges the code, stores the tokens and refreshes the catalog.
// actor must be the user that the authorization was started for.
func (s *Service) Complete(ctx context.Context, actor access.Actor, in provider.CallbackParams) (completed CompletedAuthorization, err error) {
	ctx = context.WithoutCancel(ctx) // the state and the code are single-use, so a client disconnect must not abort the exchange
	actor, connectionID, pending, err := s.consumeState(ctx, actor, in.State)
	if err != nil {
		return completed, err
	}
	o, _, err := s.Grants.PlanConsent(ctx, actor, connectionID, pending.Selector)
	if err != nil {
		return completed, err
	}
	if o.Destination != pending.Destination {
		return completed, catalog.ErrDestinationChanged
	}
	consent := pending.Consent
	if consent.ClientConfig, err = s.applyConfiguredClient(consent.ClientConfig, o); err != nil {
		return completed, err
	}
	token, err := s.Provider.ExchangeCode(ctx, consent, in)
	if err != nil {
		return completed, s.addRetryDetails(ctx, actor, connectionID, pending, err)
	}
	completed = CompletedAuthorization{ConnectionID: connectionID, ReturnTo: pending.ReturnTo}
	completed.Grant, err = s.Grants.SaveConsent(ctx, actor, o, pending.Selector, token, func(grantID ids.UUID) []byte {
		return s.sealJSON(getTokensAAD(grantID), tokenState{ClientConfig: pending.Consent.ClientConfig, RedirectURI: consent.RedirectURI, Token: token})
	})
	if err != nil {
		return completed, err
	}
	refreshed, err := s.Syncer.Refresh(ctx, actor, jsonapi.ByID{ID: connectionID})
	if completed.Connection, completed.Catalog = refreshed.Connection, refreshed.Catalog; apierror.From(err) != nil { // the connection's health status contains the error
		completed.Connection, err = catalog.FindConnection(ctx, s.Pool, actor.CompanyID, connectionID)
	}
	return completed, err
}

// FailedAuthorization is the details of an error in the code exchange. It has the values with which to start the authorization again.
type FailedAuthorization struct {
	ConnectionID ids.UUID `json:"connectionId"`
	catalog.GrantSelector
	ReturnTo string `json:"returnTo"`
	IsDraft  bool   `json:"isDraft"` // the connection has the status draft, and has never listed its tools
}

// addRetryDetails returns cause with a FailedAuthorization, if cause is an API error without details.
func (s *Service) addRetryDetails(ctx context.Context, actor access.Actor, connectionID ids.UUID, pending pendingAuthorization, cause error) error {
	apiErr := apierror.From(cause)
	if apiErr == nil || apiErr.Details != nil {
		return cause
	}
	c, err := catalog.FindConnection(ctx, s.Pool, actor.CompanyID, connectionID)
	if err != nil {
		return errors.Join(cause, err)
	}
	return apiErr.WithDetails(&FailedAuthorization{connectionID, pending.Selector, pending.ReturnTo, c.Status == "draft" && c.LastCatalogRefreshAt == nil})
}

// consumeState deletes a state, and returns actor as a member of the state's company. Another user's request does not delete it.
func (s *Service) consumeState(ctx context.Context, actor access.Actor, state string) (_ access.Actor, connectionID ids.UUID, pending pendingAuthorization, err error) {
	hash := s.hashState(state)
	row, err := db.QueryOne[struct {
		CompanyID, ConnectionID, UserID ids.UUID
		Sealed                          []byte
		Consumed                        bool
	}](ctx, s.Pool, "State", `
		WITH consumed AS (DELETE FROM oauth_states WHERE hash = $1 AND user_id = $2 RETURNING hash)
		SELECT company_id, connection_id, user_id, sealed, EXISTS (SELECT FROM consumed) AS consumed
		FROM oauth_states WHERE hash = $1 AND expires_at > now()`, hash, actor.UserID)
	switch {
	case err != nil && !apierror.IsNotFound(err):
		return actor, "", pending, err
	case err == nil && row.UserID != actor.UserID:
		return actor, "", pending, errUserMismatch
	case !row.Consumed:
		return actor, "", pending, errInvalidState
	}
	actor, err = s.resolveMember(ctx, actor, row.CompanyID)
	return actor, row.ConnectionID, pending, errors.Join(err, s.unsealJSON(hash, row.Sealed, &pending))
}

// resolveMember returns user with their role in companyID, or an error if they are not an active member.
func (s *Service) resolveMember(ctx context.Context, user access.Actor, companyID ids.UUID) (access.Actor, error) {
	user, _, err := s.Authenticator.ResolveMembership(ctx, user, companyID)
	if err != nil {
		return user, err
	}
	return user, access.Member.Check(user)
}
