package catalog

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// ReconnectRequest contains new values for the default grant's secrets, by credential name.
type ReconnectRequest struct {
	jsonapi.ByID
	CredentialValues map[string]string `json:"credentialValues" validate:"max=200,dive,notblank,max=65536"`
}

// Reconnect restores a revoked default grant, rotates the given secrets, and refreshes the catalog.
// It first lists the upstream's tools with the new values, and stores nothing if that fails.
func (s *Syncer) Reconnect(ctx context.Context, actor access.Actor, in ReconnectRequest) (RefreshResult, error) {
	if err := s.testReconnection(ctx, actor, in); err != nil {
		return RefreshResult{}, err
	}
	_, err := audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.reconnected", func(tx pgx.Tx, entry *audit.Entry) (Connection, error) {
		c, rotatedIDs, err := s.applyReconnection(ctx, tx, actor, in)
		*entry = audit.Entry{ID: c.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, After: struct {
			RotatedSecretIDs []ids.UUID `json:"rotatedSecretIds"`
		}{rotatedIDs}}
		return c, err
	})
	if err != nil {
		return RefreshResult{}, err
	}
	return s.Refresh(ctx, actor, in.ByID)
}

var errRollback = errors.New("the transaction is rolled back intentionally")

// testReconnection applies the reconnection in a transaction that it rolls back, so that every check runs before a value is sent.
// It then lists the tools with the resulting account, without holding a lock.
func (s *Syncer) testReconnection(ctx context.Context, actor access.Actor, in ReconnectRequest) error {
	stored, err := s.beginProbe(ctx, actor.CompanyID, in.ID)
	if err != nil {
		return err
	}
	var candidate probe
	_, err = audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.reconnected", func(tx pgx.Tx, _ *audit.Entry) (_ Connection, err error) {
		if candidate.connection, _, err = s.applyReconnection(ctx, tx, actor, in); err != nil {
			return candidate.connection, err
		}
		connections, err := s.loader.loadConnections(ctx, tx, actor.CompanyID, in.ID)
		if candidate.compiled = connections[in.ID]; err == nil {
			err = errRollback
		}
		return candidate.connection, err
	})
	if !errors.Is(err, errRollback) {
		return err
	}
	runtime, isRuntime := candidate.compiled.Upstream.(connectors.Runtime)
	needsStoredIdentity := candidate.compiled.OAuth != nil || isRuntime && runtime.GetSchedulingOptions().IsRemote
	switch restoresIdentity := stored.compiled.defaultAccount == nil; {
	case !restoresIdentity && len(in.CredentialValues) == 0:
		return nil // nothing will change
	case restoresIdentity && (needsStoredIdentity || candidate.connection.CredentialPolicy == policyPerUser):
		return nil // the grant cannot be tested before it is stored, and no working credential is replaced
	}
	candidate.includeSecrets = true
	_, err = s.listTools(ctx, actor, candidate)
	return err
}

func (s *Syncer) applyReconnection(ctx context.Context, tx pgx.Tx, actor access.Actor, in ReconnectRequest) (c Connection, rotatedIDs []ids.UUID, err error) {
	if c, err = findConfigurableConnection(ctx, tx, actor, in.ID); err != nil {
		return c, nil, err
	}
	if c.Status == statusArchived {
		return c, nil, errArchived
	}
	if err := EnsureDefaultGrant(ctx, tx, actor, c); err != nil {
		return c, nil, err
	}
	connections, err := s.loader.loadConnections(ctx, tx, c.CompanyID, c.ID)
	if err != nil {
		return c, nil, err
	}
	bindings := connections[c.ID].defaultAccount.bindings
	for _, name := range slices.Sorted(maps.Keys(in.CredentialValues)) {
		index := slices.IndexFunc(bindings, func(b credentialBinding) bool {
			return b.matchesPath(name) && b.secret.ID != "" && b.secret.Version == secrets.Latest
		})
		if index < 0 {
			return c, nil, apierror.InvalidField("credentialValues."+name, "is not a credential of the default identity that follows its secret's latest version")
		}
		if _, err := secrets.AddVersion(ctx, tx, s.keys, actor, bindings[index].secret.ID, in.CredentialValues[name]); err != nil {
			return c, nil, err
		}
		rotatedIDs = append(rotatedIDs, bindings[index].secret.ID)
	}
	return c, rotatedIDs, nil
}

// sealSecrets returns the account's secrets for AccountRef.SealedSecrets.
func (s *Credentials) sealSecrets(account *ProviderAccount) []byte {
	values := map[ids.UUID]string{}
	for _, binding := range account.bindings {
		if value, err := account.sealedSecrets[binding.secret].Unseal(s.keys); err == nil && binding.secret.Version == secrets.Latest {
			values[binding.secret.ID] = value
		}
	}
	return s.keys.Seal(getSecretsAAD(account.ID), jsonapi.MustMarshal(values))
}

// overrideSecrets replaces the account's secrets with a result of sealSecrets. account must not be shared with calls.
func (s *Credentials) overrideSecrets(account *ProviderAccount, sealedSecrets []byte) error {
	plaintext, err := s.keys.Unseal(getSecretsAAD(account.ID), sealedSecrets)
	if err != nil {
		return err
	}
	var values map[ids.UUID]string
	err = jsonapi.Unmarshal(plaintext, &values)
	for id, value := range values {
		account.sealedSecrets[secrets.Ref{ID: id}] = secrets.SealUnsaved(s.keys, value)
	}
	return err
}

func getSecretsAAD(grantID ids.UUID) string { return "unsaved secrets of grant " + string(grantID) }
