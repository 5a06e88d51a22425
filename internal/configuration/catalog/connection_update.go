package catalog

import (
	"bytes"
	"cmp"
	"context"
	"reflect"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Update applies a patch. A patch that changes nothing writes no audit event.
func (s *Connections) Update(ctx context.Context, actor access.Actor, in jsonapi.Patch[ConnectionFields]) (Connection, error) {
	return audit.ChangeConfigIfModified(ctx, s.pool, actor, "tool_connection.updated", func(tx pgx.Tx, entry *audit.Entry) (Connection, error) {
		current, err := findConfigurableConnection(ctx, tx, actor, in.ID)
		if err != nil {
			return current, err
		}
		next := current
		if next.ConnectionFields, err = applyPatch(in, current.Normalize()); err != nil {
			return current, err
		}
		if err := checkDataFlowChange(actor, current.ConnectionFields, next.ConnectionFields); err != nil {
			return current, err
		}
		if err := s.sealURLCredentials(ctx, tx, actor, &next.ConnectionFields, current.CredentialRefs); err != nil {
			return current, err
		}
		if bytes.Equal(jsonapi.MustMarshal(current.Normalize()), jsonapi.MustMarshal(next.ConnectionFields)) {
			return current, audit.ErrUnchanged
		}
		*entry = audit.Entry{ID: in.ID, ApplicationID: current.ApplicationID, ConnectionID: in.ID, Before: current.Normalize(), After: next.ConnectionFields}

		statusOnly := current.Normalize()
		statusOnly.Status, statusOnly.Enabled = next.Status, next.Enabled
		isStatusOnly := reflect.DeepEqual(statusOnly, next.ConnectionFields)
		if s.loader.isBuiltIn(current) && (!isStatusOnly || next.Status == statusArchived) {
			return current, errBuiltIn
		}
		if current.Status == statusArchived && next.Status != statusArchived {
			if err := s.syncer.checkToolLimitForUnarchive(ctx, tx, current); err != nil {
				return current, err
			}
		}
		if isStatusOnly { // skips validation, so that a connection with an invalid config can be disabled
			return saveConnection(ctx, tx, next)
		}
		saved, err := s.applyConfigChange(ctx, tx, actor, current, next)
		if err == nil && saved.Name != current.Name && !db.IsTx(s.pool) { // a configuration file sets each object's name explicitly
			err = s.renameGeneratedObjects(ctx, tx, actor, saved, current.Name)
		}
		return saved, err
	})
}

func applyPatch(in jsonapi.Patch[ConnectionFields], fields ConnectionFields) (ConnectionFields, error) {
	if !jsonapi.IsNull(in.Fields["transportConfig"]) {
		fields.Config = nil
	}
	next, err := in.Apply(fields)
	return next.Normalize(), err
}

func (s *Connections) applyConfigChange(ctx context.Context, tx pgx.Tx, actor access.Actor, current, next Connection) (Connection, error) {
	templates, err := loadTemplates(ctx, tx, actor.CompanyID)
	if err != nil {
		return current, err
	}
	upstream, err := s.loader.validateConnection(next, templates)
	if err != nil {
		return current, err
	}
	before, err := s.loader.openUpstream(current, templates)
	if err != nil {
		before = nil
	}
	if changesCredentialDestination(current, next, before, upstream) {
		err = requireCredentialOwnership(ctx, tx, actor, next)
	} else {
		err = secrets.RequireOwnership(ctx, tx, actor, listAttachedSecrets(current, next))
	}
	if err != nil {
		return current, err
	}
	if oauth := newOAuth(next, upstream, nil); oauth.getBinding() != newOAuth(current, before, nil).getBinding() {
		if _, err := s.grants.scheduleTokenRevocation(ctx, tx, current.CompanyID, current.ID, matchAnyGrant); err != nil {
			return current, err
		}
		if err := eraseTokens(ctx, tx, next, oauth); err != nil {
			return current, err
		}
	}
	if next, err = saveConnection(ctx, tx, next); err != nil {
		return current, err
	}
	return s.syncer.syncStaticTools(ctx, tx, next, upstream)
}

// changesCredentialDestination reports whether next sends credentials to a different destination or location than current.
func changesCredentialDestination(current, next Connection, before, after connectors.Upstream) bool {
	return before == nil || before.GetDestination() != after.GetDestination() || !reflect.DeepEqual(newOAuth(current, before, nil), newOAuth(next, after, nil)) ||
		current.getCredentialDocumentURL() != next.getCredentialDocumentURL() ||
		!slices.EqualFunc(current.CredentialRefs, next.CredentialRefs, func(a, b CredentialRef) bool { return a.Name == b.Name && a.CredentialLocation == b.CredentialLocation })
}

// listAttachedSecrets returns the secrets of the references that are in next but not in current.
func listAttachedSecrets(current, next Connection) []secrets.Ref {
	next.CredentialRefs = subtractSlice(next.CredentialRefs, current.CredentialRefs)
	next.CredentialSecretRefs = subtractSlice(next.CredentialSecretRefs, current.CredentialSecretRefs)
	next.Config = nil // changesCredentialDestination covers a change of the OAuth client
	return next.listSecretRefs()
}

func subtractSlice[T comparable](all, others []T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return slices.Contains(others, item) })
}

// requireCredentialOwnership returns an error unless actor is an admin or owns the secrets and tokens of c and all its grants.
func requireCredentialOwnership(ctx context.Context, q db.Querier, actor access.Actor, c Connection) error {
	grants, err := listUnrevokedGrants(ctx, q, c.CompanyID, c.ID)
	if err != nil {
		return err
	}
	secretRefs := c.listSecretRefs()
	for _, g := range grants {
		if g.SealedTokens != nil && cmp.Or(g.AuthorizedByUserID, g.CreatedByUserID) != actor.UserID && !actor.IsAdmin() {
			return secrets.ErrNotOwner
		}
		secretRefs = appendSecretRefs(secretRefs, g.CredentialSecretRefs)
	}
	return secrets.RequireOwnership(ctx, q, actor, secretRefs)
}

func saveConnection(ctx context.Context, tx pgx.Tx, c Connection) (Connection, error) {
	return db.QueryOne[Connection](ctx, tx, "Connection", `
		UPDATE connections SET name = $3, status = $4, enabled = $5, auth_kind = $6, credential_policy = $7, config = $8,
			credential_refs = $9, credential_secret_refs = $10, data_flow = $11, updated_at = now()
		WHERE company_id = $1 AND id = $2 RETURNING `+connectionColumns,
		c.CompanyID, c.ID, c.Name, c.Status, c.Enabled, c.AuthKind, c.CredentialPolicy, c.Config, c.CredentialRefs, c.CredentialSecretRefs, string(c.DataFlow))
}

// ArchivedConnection is the result of Connections.Archive.
type ArchivedConnection struct {
	Connection
	Removal Removal `json:"removal"`
}

// Removal lists the side effects of archiving a connection.
type Removal struct {
	RevokedGrantCount   int64 `json:"revokedGrantCount"`
	ApplicationArchived bool  `json:"applicationArchived"`
	// Dependents are retained, but no longer apply to any of the connection's tools.
	Dependents []Dependent `json:"dependents"`
}

// Archive archives a connection and revokes its grants. It also archives the application if that has no other unarchived connection.
func (s *Connections) Archive(ctx context.Context, actor access.Actor, in jsonapi.ByID) (ArchivedConnection, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.archived", func(tx pgx.Tx, entry *audit.Entry) (out ArchivedConnection, err error) {
		current, err := findConfigurableConnection(ctx, tx, actor, in.ID)
		if err != nil {
			return out, err
		}
		if s.loader.isBuiltIn(current) {
			return out, errBuiltIn
		}
		next := current
		next.Status, next.Enabled = statusArchived, false
		if out.Connection, err = saveConnection(ctx, tx, next); err != nil {
			return out, err
		}
		revokedCount, err := s.grants.revokeMatching(ctx, tx, actor, in.ID, matchAnyGrant)
		if err != nil {
			return out, err
		}
		tag, err := tx.Exec(ctx, `
			UPDATE applications SET status = 'archived', archived_at = now(), updated_at = now()
			WHERE company_id = $1 AND id = $2 AND status <> 'archived'
				AND NOT EXISTS (SELECT FROM connections WHERE application_id = $2 AND status <> 'archived')`, actor.CompanyID, current.ApplicationID)
		if err != nil {
			return out, err
		}
		out.Removal = Removal{RevokedGrantCount: revokedCount, ApplicationArchived: tag.RowsAffected() > 0}
		out.Removal.Dependents, err = findDependents(ctx, tx, actor, current)
		*entry = audit.Entry{ID: in.ID, ApplicationID: current.ApplicationID, ConnectionID: in.ID, Before: current, After: out}
		return out, err
	})
}

// Unarchive restores the default grant and the application of a previously archived connection.
func (s *Connections) Unarchive(ctx context.Context, actor access.Actor, id ids.UUID) error {
	_, err := audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.revived", func(tx pgx.Tx, record *audit.Entry) (Connection, error) {
		c, err := findConfigurableConnection(ctx, tx, actor, id)
		if err == nil {
			err = EnsureDefaultGrant(ctx, tx, actor, c)
		}
		if err != nil {
			return c, err
		}
		*record = audit.Entry{ID: id, ApplicationID: c.ApplicationID, ConnectionID: id}
		_, err = tx.Exec(ctx, `UPDATE applications SET status = 'active', archived_at = NULL, updated_at = now() WHERE id = $1 AND status = 'archived'`, c.ApplicationID)
		return c, mapNameConflict(err)
	})
	return err
}
