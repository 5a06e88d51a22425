package signin

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/jackc/pgx/v5"
	"golang.org/x/oauth2"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const (
	// CallbackPath is the path of the OAuth redirect URI.
	CallbackPath = "/sso/callback"
	// SSOStateLifetime is the maximum time between StartSSO and CompleteSSO.
	SSOStateLifetime = 10 * time.Minute

	ssoStateAAD              = "sso trip"
	providerTimeout          = 15 * time.Second
	maxProviderResponseBytes = 1 << 20
)

var (
	errNoProvider      = apierror.New(apierror.KindNotFound, "sso_not_configured", "Single sign-on is not set up on this instance")
	errInvalidSSOState = apierror.New(apierror.KindUnauthenticated, "sso_state_invalid", "This sign-in was not started in this browser, or took too long")
	errSSORejected     = apierror.New(apierror.KindUnauthenticated, "sso_refused", "The provider did not sign you in")
	errEmailUnverified = apierror.New(apierror.KindForbidden, "sso_email_unverified", "The provider sent no verified email address. For Microsoft Entra ID, the operator must enable the claim xms_edov or set --oidc-email-claim")
	errNotInvited      = apierror.New(apierror.KindForbidden, "sso_not_invited", "No invited account has this email address, and no gateway allows one of your groups. Ask an admin to invite you")
	errAccountInUse    = apierror.Conflict("sso_account_in_use", "The account with this email address has a password or a key. Sign in to it that way, and link it from your account page")
	errAmbiguousEmail  = apierror.Conflict("sso_ambiguous", "Several accounts have this email address. Sign in to yours another way, and link it from your account page")
)

// ssoState is the state of one authorization code flow. It is stored, sealed, in a cookie of the browser that started the flow.
type ssoState struct {
	State, Nonce, Verifier, Next string
	UserID                       ids.UUID  `json:",omitzero"` // set if a signed-in user is linking their account
	StartedAt                    time.Time `json:"Began"`
}

// egressTransport sends the requests of the oidc and oauth2 libraries through egress, and limits the response size.
type egressTransport struct{ *egress.Client }

func (t egressTransport) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	if req.Method == http.MethodGet && req.Header.Get("Authorization") == "" { // the metadata or the keys
		resp, err = t.GetWithRedirects(req.Context(), req.URL.String(), req.Header)
	} else {
		resp, err = t.Do(req)
	}
	if err == nil {
		resp.Body = http.MaxBytesReader(nil, resp.Body, maxProviderResponseBytes)
	}
	return resp, err
}

func (s *Service) withEgressClient(ctx context.Context) context.Context {
	return oidc.ClientContext(ctx, &http.Client{
		Transport: egressTransport{s.Egress}, Timeout: providerTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	})
}

// discoverProvider fetches the provider's metadata on first use, so that a provider outage does not prevent startup.
func (s *Service) discoverProvider(ctx context.Context) (_ *oidc.Provider, _ *oauth2.Config, err error) {
	if s.Provider.Issuer == "" {
		return nil, nil, errNoProvider
	}
	provider := s.cachedProvider.Load()
	if provider == nil {
		if provider, err = oidc.NewProvider(s.withEgressClient(ctx), s.Provider.Issuer); err != nil {
			return nil, nil, wrapProviderError(err)
		}
		s.cachedProvider.Store(provider)
	}
	scopes := []string{oidc.ScopeOpenID, "email"}
	if s.Provider.hasCustomEmailClaim() {
		scopes = append(scopes, "profile") // includes preferred_username
	}
	if s.Provider.getGroupsClaim() != "" {
		scopes = slices.Compact(append(scopes, listOptionalScopes(provider)...))
	}
	return provider, &oauth2.Config{
		ClientID: s.Provider.ClientID, ClientSecret: s.Provider.ClientSecret, Endpoint: provider.Endpoint(),
		RedirectURL: s.PublicURL + CallbackPath, Scopes: scopes,
	}, nil
}

// ErrProvider wraps a provider failure, whose cause must be logged but not shown to the user.
var ErrProvider = apierror.New(apierror.KindUpstream, "sso_failed", "Single sign-on failed. The server's log has the cause")

func wrapProviderError(cause error) error {
	if retrieveErr, ok := errors.AsType[*oauth2.RetrieveError](cause); ok { // the response body may contain the client secret
		cause = fmt.Errorf("the token endpoint returned %d %.40q", retrieveErr.Response.StatusCode, retrieveErr.ErrorCode)
	}
	return fmt.Errorf("%w: %w", ErrProvider, cause)
}

// StartSSO returns the authorization URL, and the sealed state to pass to CompleteSSO. actor is zero unless a user is signed in.
func (s *Service) StartSSO(ctx context.Context, actor access.Actor, next string) (url, sealedState string, err error) {
	_, client, err := s.discoverProvider(ctx)
	if err != nil {
		return "", "", err
	}
	login := ssoState{State: rand.Text(), Nonce: rand.Text(), Verifier: oauth2.GenerateVerifier(), Next: next, UserID: actor.UserID, StartedAt: time.Now()}
	return client.AuthCodeURL(login.State, oidc.Nonce(login.Nonce), oauth2.S256ChallengeOption(login.Verifier)),
		base64.RawURLEncoding.EncodeToString(s.Keys.Seal(ssoStateAAD, jsonapi.MustMarshal(login))), nil
}

func (s *Service) unsealSSOState(sealedState, state string) (login ssoState, err error) {
	sealed, _ := base64.RawURLEncoding.DecodeString(sealedState) // invalid input fails in Unseal
	plaintext, err := s.Keys.Unseal(ssoStateAAD, sealed)
	if err != nil || json.Unmarshal(plaintext, &login) != nil || login.State != state || time.Since(login.StartedAt) > SSOStateLifetime {
		return login, errInvalidSSOState
	}
	return login, nil
}

// CompleteSSO handles the provider's callback. It returns the token for the browser's cookie, and the next value given to StartSSO.
func (s *Service) CompleteSSO(ctx context.Context, sealedState, state, code string) (cookie identity.MintedKey, next string, err error) {
	login, err := s.unsealSSOState(sealedState, state)
	if err != nil {
		return cookie, "", err
	}
	claims, err := s.exchangeCode(s.withEgressClient(ctx), login, code)
	if err != nil {
		return cookie, "", err
	}
	var userID ids.UUID
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) (err error) {
		if userID, err = s.resolveUser(ctx, tx, claims, login.UserID); err == nil {
			cookie, err = identity.CreateBrowserToken(ctx, tx, userID, "sso")
		}
		return err
	})
	if err == nil {
		err = s.Groups.ApplyClaims(ctx, claims.toClaimedUser(userID))
	}
	if err != nil {
		return identity.MintedKey{}, "", err // the cookie is disclosed only after the groups are current
	}
	return cookie, login.Next, nil
}

type userClaims struct {
	Subject, Email, Name string
	Groups               claimedGroups
}

// exchangeCode redeems the authorization code and returns the user's claims. It fails unless they contain a trusted email address.
func (s *Service) exchangeCode(ctx context.Context, login ssoState, code string) (claims userClaims, err error) {
	if code == "" {
		return claims, errSSORejected
	}
	provider, client, err := s.discoverProvider(ctx)
	if err != nil {
		return claims, err
	}
	token, err := client.Exchange(ctx, code, oauth2.VerifierOption(login.Verifier))
	if err != nil {
		return claims, wrapProviderError(err)
	}
	raw, _ := token.Extra("id_token").(string)
	verified, err := provider.Verifier(&oidc.Config{ClientID: s.Provider.ClientID}).Verify(ctx, raw)
	var issuerClaims issuer.Claims
	if err == nil {
		issuerClaims, err = decodeClaims(verified.Claims)
	}
	var getUserInfo func() (issuer.Claims, error) // in the code flow, claims may be only in UserInfo
	if provider.UserInfoEndpoint() != "" {
		getUserInfo = sync.OnceValues(func() (issuer.Claims, error) {
			info, err := provider.UserInfo(ctx, oauth2.StaticTokenSource(token))
			if err != nil {
				return issuer.Claims{}, err
			}
			return decodeClaims(info.Claims)
		})
	}
	idToken, emailClaim := issuerClaims, cmp.Or(s.Provider.EmailClaim, issuer.StandardEmailClaim)
	isUnverified := !s.Provider.hasCustomEmailClaim() && issuerClaims.Extra["email_verified"] != nil && !issuerClaims.IsTrue("email_verified")
	if err == nil && issuerClaims.GetTrustedEmail(emailClaim) == "" && !isUnverified && getUserInfo != nil {
		issuerClaims, err = getUserInfo()
	}
	claims = userClaims{Subject: issuerClaims.Subject, Email: issuerClaims.GetTrustedEmail(emailClaim), Name: issuerClaims.GetString("name")}
	switch {
	case err != nil:
		return claims, wrapProviderError(err)
	case verified.Nonce != login.Nonce || claims.Subject == "" || claims.Subject != verified.Subject:
		return claims, errSSORejected
	case claims.Email == "":
		return claims, errEmailUnverified
	}
	claims.Groups = s.readGroups(idToken, getUserInfo)
	return claims, nil
}

// decodeClaims decodes the payload that unmarshal, a Claims method of the oidc package, provides.
func decodeClaims(unmarshal func(any) error) (claims issuer.Claims, err error) {
	var payload jsontext.Value
	if err = unmarshal(&payload); err == nil {
		err = json.Unmarshal(payload, &claims, jsontext.AllowDuplicateNames(true)) // the last one applies, as in the oidc package
	}
	return claims, err
}

// findOrLinkUser returns the user linked to claims.Subject. If there is none, it links the only account with claims.Email.
func (s *Service) findOrLinkUser(ctx context.Context, tx pgx.Tx, claims userClaims, signedInUserID ids.UUID) (ids.UUID, error) {
	userID, err := db.QueryValue[ids.UUID](ctx, tx, `SELECT user_id FROM sso_accounts WHERE issuer = $1 AND subject = $2`, s.Provider.Issuer, claims.Subject)
	if !errors.Is(err, pgx.ErrNoRows) {
		return userID, err
	}
	// The C collation folds only ASCII letters. With Unicode case folding, the Kelvin sign would match k.
	candidateIDs, err := db.QueryValues[ids.UUID](ctx, tx, `
		SELECT id FROM users WHERE lower(email COLLATE "C") = lower($2 COLLATE "C") AND id = coalesce($3, id)
			AND id NOT IN (SELECT user_id FROM sso_accounts WHERE issuer = $1) LIMIT 2`, s.Provider.Issuer, claims.Email, signedInUserID)
	switch {
	case err != nil:
		return "", err
	case len(candidateIDs) == 0:
		return "", errNotInvited
	case len(candidateIDs) > 1:
		return "", errAmbiguousEmail
	}
	userID, batch := candidateIDs[0], &pgx.Batch{}
	if signedInUserID == "" {
		// The account's email address was never verified, and the inviter could have opened the invitation.
		// The account is therefore linked only if it has no other credential, and its browser tokens are revoked.
		identity.QueueRevokeBrowserTokens(batch, userID, "")
		batch.Queue(selectHasCredentials, userID).QueryRow(func(row pgx.Row) error {
			var hasCredentials bool
			if err := row.Scan(&hasCredentials); err != nil || !hasCredentials {
				return err
			}
			return errAccountInUse
		})
	}
	identity.QueueDeleteSignInLinks(batch, userID)
	batch.Queue(insertSSOAccountSQL, s.Provider.Issuer, claims.Subject, userID)
	return userID, db.SendBatch(ctx, tx, batch)
}

const insertSSOAccountSQL = `INSERT INTO sso_accounts VALUES ($1, $2, $3)`

const selectHasCredentials = `
	SELECT EXISTS (SELECT FROM passwords WHERE user_id = $1) OR EXISTS (
		SELECT FROM tokens WHERE user_id = $1 AND kind IN ('board', 'gateway') AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now()))`
