package catalog

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/net/http/httpguts"

	"toolgate/connectors"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

// Credentials unseals the secrets and OAuth tokens that a request to an upstream carries.
type Credentials struct {
	pool   db.Store
	keys   *vault.Keys
	tokens TokenSource
}

// Failure codes for a credential that cannot be sent.
const (
	CodeMissingSecret = "missing_secret"
	CodeInvalidSecret = "invalid_secret"
)

var (
	errNoPersonalAccount   = apierror.Conflict("user_authorization_required", "This connection runs as the user that a call is made for, who must connect their own account first")
	errNoSharedAccount     = apierror.Conflict("organization_authorization_required", "This connection has no usable shared identity")
	errAmbiguousDelegation = apierror.Conflict("ambiguous_personal_grant", "More than one member has delegated an identity on this connection to this agent")
	errNotInAudience       = apierror.New(apierror.KindForbidden, "grant_audience_denied", "The user that this call is made for is not in the audience of the connection's shared identity")
	errOwnerInactive       = apierror.New(apierror.KindForbidden, "grant_owner_membership_inactive", "The owner of this identity is no longer an active member")
)

// ProviderAccount is a compiled grant: the upstream account that a call runs as. Its secrets remain sealed.
type ProviderAccount struct {
	ID      ids.UUID // the grant's ID
	OwnerID ids.UUID // set only for a personal grant
	// Fingerprint identifies the upstream account. It changes with the grant, the IDs or locations of its secrets,
	// and each OAuth consent. It does not change when a secret is rotated or a token is refreshed.
	Fingerprint string
	// OAuth is set if the account sends an OAuth token. AuthorizationID then identifies the consent that issued it.
	OAuth           *OAuth
	AuthorizationID ids.UUID

	tokens            atomic.Pointer[[]byte]
	lastUsedWrittenAt atomic.Int64 // when this process last wrote lastUsedAt, in Unix seconds
	bindings          []credentialBinding
	sealedSecrets     map[secrets.Ref]secrets.Sealed
	audience          map[ids.UUID]bool // nil allows every member
	isRemoteMCP       bool
	unusableErr       error // non-nil if no call can use this account
}

// GetSealedTokens returns the most recent OAuth tokens cached in this process.
func (a *ProviderAccount) GetSealedTokens() []byte { return *a.tokens.Load() }

// SetSealedTokens caches renewed tokens. They belong to the same account, so the compiled configuration remains valid.
func (a *ProviderAccount) SetSealedTokens(sealed []byte) { a.tokens.Store(&sealed) }

// GetReauthorizationError returns the error for an account that must be authorized again.
func (a *ProviderAccount) GetReauthorizationError() error {
	if a.OwnerID != "" {
		return errNoPersonalAccount
	}
	return errNoSharedAccount
}

// accountIndex indexes the accounts of a connection's unrevoked grants for SelectAccount.
type accountIndex struct {
	credentialPolicy    string
	defaultAccount      *ProviderAccount
	otherSharedAccounts []*ProviderAccount
	personalByOwner     map[ids.UUID]*ProviderAccount
	delegatedByAgent    map[ids.UUID][]*ProviderAccount
}

// SelectAccount returns the account that a call runs as. userID is the user that the call is made for, or empty.
// If the selected personal account is unusable, it returns an error and does not fall back to another account.
func (c *CompiledConnection) SelectAccount(agentID, userID ids.UUID) (*ProviderAccount, error) {
	account, err := c.findAccount(agentID, userID)
	if err != nil {
		return nil, err
	}
	return account.requireUsable()
}

// GetAccountOwner returns the owner of the personal account that SelectAccount selects, even if it is unusable, or "".
// The call is private to that user.
func (c *CompiledConnection) GetAccountOwner(agentID, userID ids.UUID) ids.UUID {
	if account, err := c.findAccount(agentID, userID); err == nil {
		return account.OwnerID
	}
	return ""
}

func (c *CompiledConnection) findAccount(agentID, userID ids.UUID) (*ProviderAccount, error) {
	if c.credentialPolicy != policyShared {
		delegated := c.delegatedByAgent[agentID]
		switch personalAccount := c.personalByOwner[userID]; {
		case personalAccount != nil:
			return personalAccount, nil
		case userID == "" && len(delegated) == 1:
			return delegated[0], nil
		case userID == "" && len(delegated) > 1:
			return nil, errAmbiguousDelegation
		case c.credentialPolicy == policyPerUser:
			return nil, errNoPersonalAccount
		}
	}
	if c.defaultAccount != nil && (c.defaultAccount.audience == nil || c.defaultAccount.audience[userID]) {
		return c.defaultAccount, nil
	}
	if index := slices.IndexFunc(c.otherSharedAccounts, func(other *ProviderAccount) bool { return other.audience[userID] }); index >= 0 {
		return c.otherSharedAccounts[index], nil
	}
	if c.defaultAccount != nil {
		return nil, errNotInAudience
	}
	return nil, errNoSharedAccount
}

func (a *ProviderAccount) requireUsable() (*ProviderAccount, error) {
	if a.unusableErr != nil {
		return nil, a.unusableErr
	}
	return a, nil
}

func indexAccounts(c Connection, compiled *CompiledConnection, grants []Grant, members map[ids.UUID]bool, sealed map[secrets.Ref]secrets.Sealed) accountIndex {
	index := accountIndex{credentialPolicy: c.CredentialPolicy, personalByOwner: map[ids.UUID]*ProviderAccount{}, delegatedByAgent: map[ids.UUID][]*ProviderAccount{}}
	for _, g := range grants {
		account := newAccount(c, compiled.OAuth, g, members, sealed)
		if account.unusableErr == nil { // the template may have been replaced since the grant was saved
			account.unusableErr = validateEnvKeys(compiled.Upstream, account.bindings)
		}
		switch {
		case g.IsDefault:
			index.defaultAccount = account
		case g.Kind == kindOrganization:
			index.otherSharedAccounts = append(index.otherSharedAccounts, account)
		default:
			index.personalByOwner[g.SubjectUserID] = account
			for _, delegation := range g.Delegations {
				index.delegatedByAgent[delegation.AgentID] = append(index.delegatedByAgent[delegation.AgentID], account)
			}
		}
	}
	return index
}

func newAccount(c Connection, oauth *OAuth, g Grant, members map[ids.UUID]bool, sealed map[secrets.Ref]secrets.Sealed) *ProviderAccount {
	bindings, err := bindCredentials(c, g.Kind, g.CredentialSecretRefs)
	account := &ProviderAccount{ID: g.ID, OwnerID: g.SubjectUserID, Fingerprint: computeFingerprint(g.ID+g.AuthorizationID, bindings), bindings: bindings, sealedSecrets: sealed}
	account.isRemoteMCP = c.Transport == transportRemoteMCP
	hasOwnBearer := slices.ContainsFunc(bindings, func(b credentialBinding) bool {
		return b.Placement == placementHeader && strings.EqualFold(b.Key, bearerLocation.Key)
	})
	if oauth != nil && (g.SealedTokens != nil || !oauth.NeedsConsent() && !hasOwnBearer) {
		account.OAuth, account.AuthorizationID = oauth, g.AuthorizationID
		account.SetSealedTokens(g.SealedTokens)
	}
	if len(g.MemberUserIDs) > 0 {
		account.audience = map[ids.UUID]bool{}
		for _, userID := range g.MemberUserIDs {
			account.audience[userID] = members[userID]
		}
	}
	isCredentialMissing := !slices.ContainsFunc(bindings, func(b credentialBinding) bool { return !b.allIdentities || c.CredentialPolicy == policyShared }) && (c.AuthKind != "none" || c.CredentialPolicy != policyShared)
	if oauth != nil {
		isCredentialMissing = account.OAuth == nil && !hasOwnBearer
	}
	needsAuthorization := err != nil || g.Status != statusActive || findUnboundCredential(bindings) != "" || isCredentialMissing
	switch {
	case g.Kind == kindPersonal && !members[g.SubjectUserID]:
		account.unusableErr = errOwnerInactive
	case needsAuthorization:
		account.unusableErr = account.GetReauthorizationError()
	}
	return account
}

func computeFingerprint(grantID ids.UUID, bindings []credentialBinding) string {
	lines := make([]string, len(bindings))
	for i, binding := range bindings {
		lines[i] = fmt.Sprintf("%q %s", binding.CredentialLocation, binding.secret.ID)
	}
	slices.Sort(lines)
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, grantID, lines)))
}

// UnsealCredential unseals the account's secrets for one request, and renews its OAuth token if that is due.
// An error is either a database error or a *connectors.Failure with no effect.
func (s *Credentials) UnsealCredential(ctx context.Context, account *ProviderAccount) (connectors.Credential, error) {
	credential := connectors.Credential{
		IdentityID: cmp.Or(account.AuthorizationID, account.ID), Headers: http.Header{}, Query: url.Values{}, DocumentQuery: url.Values{}, Env: map[string]string{},
	}
	for _, binding := range account.bindings {
		value, err := account.sealedSecrets[binding.secret].Unseal(s.keys)
		if err != nil {
			return connectors.Credential{}, newSecretFailure(CodeMissingSecret, binding, "was deleted or cannot be unsealed")
		}
		value = binding.normalizeValue(value)
		switch sentValue := binding.Prefix + value; {
		case binding.Placement == placementURL:
			credential.Query.Set(binding.Key, sentValue)
		case binding.Placement == placementDocumentURL:
			credential.DocumentQuery.Set(binding.Key, sentValue)
		case binding.Placement == placementHeader && httpguts.ValidHeaderFieldValue(sentValue):
			credential.Headers.Set(binding.Key, sentValue)
		case binding.Placement == placementEnv && !strings.ContainsRune(sentValue, 0):
			credential.Env[binding.Key] = sentValue
		default:
			return connectors.Credential{}, newSecretFailure(CodeInvalidSecret, binding, "contains a line break or control character that cannot be sent; rotate it")
		}
		credential.Secrets = append(credential.Secrets, binding.getValuesToScrub(value)...)
	}
	if account.OAuth != nil {
		token, err := s.tokens.GetAccessToken(ctx, account)
		if err != nil {
			return connectors.Credential{}, err
		}
		credential.Headers.Set(bearerLocation.Key, bearerLocation.Prefix+token)
		credential.Secrets = append(credential.Secrets, token)
	}
	return credential, nil
}

func newSecretFailure(code string, binding credentialBinding, problem string) error {
	return &connectors.Failure{Effect: connectors.EffectNone, Code: code, Message: fmt.Sprintf("The secret for the credential %q %s", binding.name, problem)}
}

// QueueLastUsedUpdate appends an update of the grant's last_used_at to batch, at most once per minute per process.
// The update skips a locked row. If batch is rolled back, no use is recorded for that minute.
func (a *ProviderAccount) QueueLastUsedUpdate(batch *pgx.Batch) {
	now := time.Now().Unix()
	if now-a.lastUsedWrittenAt.Load() < 60 {
		return
	}
	batch.Queue(`
		UPDATE connection_grants SET last_used_at = now()
		WHERE id = (SELECT id FROM connection_grants WHERE id = $1 FOR NO KEY UPDATE SKIP LOCKED)`, a.ID,
	).Exec(func(tag pgconn.CommandTag) error {
		if tag.RowsAffected() > 0 {
			a.lastUsedWrittenAt.Store(now)
		}
		return nil
	})
}
