package catalog

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

const documentURLField = "documentUrl"

// urlFields are the config fields that contain an upstream's URL. The first three are aliases.
var urlFields = []string{"url", "endpoint", "remoteUrl", "baseUrl", documentURLField}

// urlCredential is a credential that was found in a URL. ref.SecretID is not set yet.
type urlCredential struct {
	ref   CredentialRef
	value string
}

// splitConfigURLs returns config without the credentials in its URLs, and those credentials.
func splitConfigURLs(config jsontext.Value) (_ jsontext.Value, found []urlCredential) {
	var fields map[string]jsontext.Value
	if json.Unmarshal(config, &fields) != nil {
		return config, nil // validateConnection reports the error
	}
	for _, field := range urlFields {
		strippedURL, credentials := redact.SplitURL(jsonapi.GetString(fields[field]))
		for _, credential := range credentials {
			group, name, _ := strings.Cut(credential.Key, ".")
			ref := CredentialRef{Name: credential.Key, AllIdentities: true, CredentialLocation: CredentialLocation{Placement: placementURL, Key: name}}
			switch isUserinfo := group != "query"; {
			case isUserinfo && field == documentURLField:
				return config, nil // a header would also be sent to baseUrl, which may be another host; validateConnection rejects this URL
			case isUserinfo:
				ref.Placement, ref.Prefix = placementHeader, basicPrefix
			case field == documentURLField:
				ref.Name, ref.Placement = "documentQuery."+ref.Key, placementDocumentURL
			}
			fields[field] = jsonapi.MustMarshal(strippedURL)
			if extracted := (urlCredential{ref, strings.TrimPrefix(credential.Value, ref.Prefix)}); !slices.Contains(found, extracted) {
				found = append(found, extracted)
			}
		}
	}
	if found == nil {
		return config, nil
	}
	return jsonapi.MustMarshal(fields), found
}

// sealURLCredentials replaces the credentials in the URLs of f.Config with entries of f.CredentialRefs, and stores their secrets with actor as the creator.
//
// stored is the connection's current CredentialRefs. A credential supersedes the stored one with the same placement and key,
// and reuses its secret if the value is equal. So saving the same URL again, as a configuration file does, changes nothing.
func (s *Connections) sealURLCredentials(ctx context.Context, tx pgx.Tx, actor access.Actor, f *ConnectionFields, stored []CredentialRef) error {
	config, found := splitConfigURLs(f.Config)
	if found == nil {
		return nil
	}
	sealed, err := secrets.LoadSealed(ctx, tx, actor.CompanyID, ConnectionFields{CredentialRefs: stored}.listSecretRefs())
	if err != nil {
		return err
	}
	f.Config, f.CredentialRefs = config, slices.Clone(f.CredentialRefs)
	var unsaved []unsavedSecret
	for _, credential := range found {
		ref, isUnchanged := credential.ref, false
		if index := slices.IndexFunc(stored, func(old CredentialRef) bool {
			return old.CredentialLocation == ref.CredentialLocation && old.SecretID != ""
		}); index >= 0 {
			ref = stored[index]
			value, err := sealed[ref.getSecretRef()].Unseal(s.keys)
			isUnchanged = err == nil && value == credential.value
		}
		index := slices.Index(f.CredentialRefs, ref)
		if !isUnchanged {
			ref.SecretID, ref.Version = ids.New(), secrets.Latest
			unsaved = append(unsaved, unsavedSecret{ref.SecretID, ref.Key, credential.value})
		}
		if index >= 0 {
			f.CredentialRefs[index] = ref
		} else {
			f.CredentialRefs = append(f.CredentialRefs, ref)
		}
	}
	return s.saveSecrets(ctx, tx, actor, f.Name, unsaved)
}

// getCredentialDocumentURL returns the URL that credentials with the placement document_url are sent to, or "" if there are none.
func (f ConnectionFields) getCredentialDocumentURL() string {
	var config map[string]jsontext.Value
	hasCredential := slices.ContainsFunc(f.CredentialRefs, func(ref CredentialRef) bool { return ref.Placement == placementDocumentURL })
	if !hasCredential || json.Unmarshal(f.Config, &config) != nil {
		return ""
	}
	return jsonapi.GetString(config[documentURLField])
}

// RewriteHook runs in the transaction that rewrites a connection without changing the requests that it sends.
type RewriteHook func(ctx context.Context, tx pgx.Tx, before, after *CompiledConnection) error

var errAlreadyMigrated = errors.New("the connection's URLs contain no credential")

// MigrateURLCredentials moves the credentials that version 1 stored in connections' URLs to secrets.
// It is idempotent, and safe to run on several replicas at once. A connection that fails does not stop the others.
func (s *Connections) MigrateURLCredentials(ctx context.Context, onRewrite RewriteHook) error {
	candidates, failures := db.QueryAll[ConnectionRef](ctx, s.pool, `SELECT company_id, id AS connection_id FROM connections WHERE config::text ~* '\?|\\u003f'`)
	for _, ref := range candidates {
		_, err := findUnmigratedConnection(ctx, s.pool, ref) // most are skipped here, without locking their company
		if err == nil {
			err = s.migrateConnection(ctx, ref, onRewrite)
		}
		if err != nil && !errors.Is(err, errAlreadyMigrated) {
			failures = errors.Join(failures, fmt.Errorf("connection %s: %w", ref.ConnectionID, err))
		}
	}
	return failures
}

func findUnmigratedConnection(ctx context.Context, q db.Querier, ref ConnectionRef) (Connection, error) {
	c, err := FindConnection(ctx, q, ref.CompanyID, ref.ConnectionID)
	if _, found := splitConfigURLs(c.Config); err == nil && found == nil {
		return c, errAlreadyMigrated
	}
	return c, err
}

func (s *Connections) migrateConnection(ctx context.Context, ref ConnectionRef, onRewrite RewriteHook) error {
	_, err := audit.ChangeConfig(ctx, s.pool, access.NewSystemActor(ref.CompanyID), "tool_connection.url_credentials_sealed", func(tx pgx.Tx, entry *audit.Entry) (Connection, error) {
		c, err := findUnmigratedConnection(ctx, tx, ref)
		if err != nil {
			return c, err
		}
		before, err := s.loader.Load(ctx, tx, c.CompanyID)
		if err != nil {
			return c, err
		}
		if c, err = s.rewriteConnection(ctx, tx, c); err != nil {
			return c, err
		}
		after, err := s.loader.Load(ctx, tx, c.CompanyID)
		if err != nil {
			return c, err
		}
		*entry = audit.Entry{ID: c.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, After: c.Normalize()}
		return c, onRewrite(ctx, tx, before.FindConnection(c.ID), after.FindConnection(c.ID))
	})
	return err
}

// rewriteConnection moves c's URL credentials to secrets owned by c's creator, who therefore can still change the URL.
func (s *Connections) rewriteConnection(ctx context.Context, tx pgx.Tx, c Connection) (Connection, error) {
	_, found := splitConfigURLs(c.Config)
	creator := access.Actor{CompanyID: c.CompanyID, UserID: c.CreatedByUserID}
	if err := s.sealURLCredentials(ctx, tx, creator, &c.ConnectionFields, c.CredentialRefs); err != nil {
		return c, err
	}
	if err := validateCredentialRefs(c); err != nil {
		return c, err
	}
	if c.HealthMessage != nil { // the upstream's last error may quote the URL
		var values []string
		for _, credential := range found {
			values = append(values, credential.value)
		}
		if _, err := tx.Exec(ctx, `UPDATE connections SET health_message = $2 WHERE id = $1`, c.ID, redact.NewScrubber(values).ScrubText(*c.HealthMessage)); err != nil {
			return c, err
		}
	}
	return saveConnection(ctx, tx, c)
}
