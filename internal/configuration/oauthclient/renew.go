package oauthclient

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/pubsub"
)

const (
	// refreshLease is the duration of one process's exclusive use of a grant's refresh token. It holds no database connection.
	refreshLease = 2 * provider.RequestTimeout
	// renewalTimeout exceeds refreshLease, so that a renewal succeeds after another process crashed with the lease.
	renewalTimeout = 2 * refreshLease
	// maxRejections limits the renewals per minute for an upstream that responds with 401 to every token.
	maxRejections = 10
)

var (
	errGrantReplaced  = apierror.Conflict("identity_changed", "The identity was revoked or reauthorized while the call was being prepared")
	errRenewalTimeout = apierror.New(apierror.KindUpstream, provider.CodeUnavailable, "The OAuth token could not be refreshed in time")
	errRejectionLimit = errors.New("the limit of token rejections per minute was reached")
)

// renewTokens returns tokens that are not due for renewal and differ from rejectedToken, if that is set.
// The renewal continues after ctx is canceled, since a rotated refresh token exists only in the provider's response.
func (s *TokenStore) renewTokens(ctx context.Context, account *catalog.ProviderAccount, rejectedToken string) (tokenState, error) {
	renewal := s.renewals.DoChan(s.Keys.HashStrings(account.Fingerprint, rejectedToken), func() (any, error) {
		return s.renewUnderLease(context.WithoutCancel(ctx), account, rejectedToken)
	})
	select {
	case <-ctx.Done():
		return tokenState{}, ctx.Err()
	case result := <-renewal:
		if result.Err != nil {
			return tokenState{}, result.Err
		}
		account.SetSealedTokens(result.Val.([]byte))
		return s.unsealTokens(account.ID, result.Val.([]byte))
	}
}

// renewUnderLease acquires the grant's lease and requests new tokens, or waits for the process that has the lease.
func (s *TokenStore) renewUnderLease(ctx context.Context, account *catalog.ProviderAccount, rejectedToken string) (sealed []byte, err error) {
	key := "grant/" + string(account.ID)
	changes := s.Hub.Watch(key)
	defer changes.Close()
	for deadline := time.Now().Add(renewalTimeout); time.Now().Before(deadline); {
		grant, tokens, err := s.loadTokens(ctx, account)
		if err != nil || !tokens.isRenewalDue(account.OAuth) && tokens.Token.Access != rejectedToken {
			return grant.SealedTokens, err
		}
		if rejectedToken != "" && !tokens.recordRejection() {
			return nil, errRejectionLimit
		}
		update := catalog.TokenUpdate{Account: account, ExpectedTokens: grant.SealedTokens}
		r := renewal{TokenStore: s, update: update, startedAt: time.Now(), wasRejected: rejectedToken != ""}
		err = update.AcquireLease(ctx, s.Pool, refreshLease)
		if err == nil {
			sealed, err = r.run(ctx, tokens)
			s.Hub.Publish(key, nil)
		}
		if !errors.Is(err, catalog.ErrTokensChanged) {
			return sealed, err
		}
		select {
		case <-changes.C:
		case <-time.After(pubsub.FallbackPollInterval):
		}
	}
	return nil, errRenewalTimeout
}

// recordRejection records a token rejection, and reports whether the last minute's count is within maxRejections.
func (s *tokenState) recordRejection() bool {
	s.Rejections = append(slices.DeleteFunc(s.Rejections, func(at time.Time) bool { return time.Since(at) > time.Minute }), time.Now())
	return len(s.Rejections) <= maxRejections
}

// loadTokens loads the account's stored tokens. It rejects those of a later authorization, which may belong to a different account.
func (s *TokenStore) loadTokens(ctx context.Context, account *catalog.ProviderAccount) (catalog.Grant, tokenState, error) {
	grant, err := db.QueryOne[catalog.Grant](ctx, s.Pool, "Grant", `SELECT status, authorization_id, sealed_tokens FROM connection_grants WHERE id = $1`, account.ID)
	switch {
	case err != nil:
		return grant, tokenState{}, err
	case grant.AuthorizationID != account.AuthorizationID:
		return grant, tokenState{}, errGrantReplaced
	case grant.Status != "active":
		return grant, tokenState{}, account.GetReauthorizationError()
	}
	tokens, err := s.unsealTokens(account.ID, grant.SealedTokens)
	return grant, tokens, err
}

// renewal is one attempt to replace a grant's tokens. Each write is a compare-and-set on the previous tokens.
type renewal struct {
	*TokenStore
	update      catalog.TokenUpdate
	startedAt   time.Time
	wasRejected bool // the previous token was rejected, so no process may use it again
}

func (r renewal) run(ctx context.Context, tokens tokenState) ([]byte, error) {
	o := r.update.Account.OAuth
	if o.NeedsConsent() && tokens.Token.Refresh == "" {
		return nil, r.requireReauthorization(ctx, "The access token is no longer valid, and the provider issued no refresh token")
	}
	tokens, err := r.requestToken(ctx, tokens)
	if err == nil {
		return r.save(ctx, tokens)
	}
	// An admin must fix a rejected configured client. That does not require users to authorize again.
	if o.NeedsConsent() && (provider.IsInvalidGrant(err) || provider.GetErrorCode(err) == "invalid_client" && !o.HasConfiguredClient()) {
		return nil, r.requireReauthorization(ctx, err.Error())
	}
	if provider.IsRejection(err) {
		return nil, errors.Join(err, r.update.RecordRejection(ctx, r.Pool, err.Error()))
	}
	return nil, errors.Join(err, r.update.ReleaseLease(ctx, r.Pool))
}

func (r renewal) requestToken(ctx context.Context, tokens tokenState) (_ tokenState, err error) {
	o := r.update.Account.OAuth
	if tokens.ClientConfig.Server.TokenURL == "" {
		if tokens.ClientConfig.Target, err = r.discoverTarget(ctx, o); err != nil {
			return tokens, err
		}
	}
	config, err := r.applyConfiguredClient(tokens.ClientConfig, o)
	switch {
	case err != nil:
	case o.NeedsConsent():
		tokens.Token, err = r.Provider.RefreshToken(ctx, config, tokens.Token)
	default:
		tokens.Token, err = r.Provider.RequestServiceToken(ctx, config, o.GrantType)
	}
	return tokens, err
}

type renewalDetails struct {
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
	Reason    string    `json:"reason,omitzero"`
}

// save stores tokens, retrying for five minutes while the database is unavailable. A routine renewal does not increment the config version,
// since every process detects that the previous token is due. One that exceeded its lease does, because another process
// may have marked the grant as needing reauthorization, which save reverts.
func (r renewal) save(ctx context.Context, tokens tokenState) ([]byte, error) {
	sealed := r.sealJSON(getTokensAAD(r.update.Account.ID), tokens)
	for {
		err := r.commit(ctx, r.wasRejected || time.Since(r.startedAt) > refreshLease, "connection_grant.refreshed", renewalDetails{ExpiresAt: tokens.Token.ExpiresAt},
			func(tx pgx.Tx) error { return r.update.SaveTokens(ctx, tx, sealed, tokens.Token.Scopes) })
		if !db.IsUnavailable(err) || time.Since(r.startedAt) > 5*time.Minute {
			return sealed, err
		}
		time.Sleep(time.Second)
	}
}

// requireReauthorization marks the grant as needing reauthorization. It retains the tokens, so that a slow concurrent renewal can still succeed.
func (r renewal) requireReauthorization(ctx context.Context, reason string) error {
	if err := r.commit(ctx, true, "connection_grant.needs_reauthorization", renewalDetails{Reason: reason},
		func(tx pgx.Tx) error { return r.update.MarkNeedsReauthorization(ctx, tx, reason) }); err != nil {
		return err
	}
	return r.update.Account.GetReauthorizationError()
}

func (r renewal) commit(ctx context.Context, invalidatesSnapshots bool, action string, details renewalDetails, write func(pgx.Tx) error) error {
	record, o := audit.ChangeState[renewalDetails], r.update.Account.OAuth
	if invalidatesSnapshots {
		record = audit.ChangeConfig[renewalDetails]
	}
	_, err := record(ctx, r.Pool, access.NewSystemActor(o.CompanyID), action, func(tx pgx.Tx, entry *audit.Entry) (renewalDetails, error) {
		*entry = audit.Entry{ID: r.update.Account.ID, ApplicationID: o.ApplicationID, ConnectionID: o.ConnectionID, OwnerID: r.update.Account.OwnerID, After: details}
		return details, write(tx)
	})
	return err
}
