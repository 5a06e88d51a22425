// Package manifest represents a company's configuration as one YAML file. It exports that file, and plans and applies it
// by calling the same services as the API, in one transaction.
package manifest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/execution/notify"
	"toolgate/internal/management/dryrun"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

// Service exports, plans and applies configuration files.
type Service struct {
	Pool      db.Store
	PublicURL string

	Companies *identity.Companies
	Agents    *identity.Agents
	Members   *identity.Members
	Groups    *identity.Groups
	Secrets   *secrets.Service
	Catalog   catalog.Services
	Profiles  *profiles.Service
	Gateways  *gateway.Service
	Rules     *rules.Service
	DryRun    *dryrun.Service
	Notifier  *notify.Service
}

// withTx returns a copy of s in which every service runs its queries in tx, with empty private snapshot caches.
func (s *Service) withTx(tx db.Store) *Service {
	profileService := s.Profiles.WithTx(tx)
	return &Service{
		Pool: tx, PublicURL: s.PublicURL, Companies: s.Companies.WithTx(tx),
		Agents: s.Agents.WithTx(tx), Members: s.Members.WithTx(tx), Groups: s.Groups.WithTx(tx), Secrets: s.Secrets.WithTx(tx),
		Catalog: s.Catalog.WithTx(tx), Profiles: profileService, Gateways: s.Gateways.WithTx(tx),
		Rules: &rules.Service{Pool: tx, LoadTools: profileService.Snapshots.LoadTools}, DryRun: s.DryRun.WithTx(tx), Notifier: s.Notifier.WithTx(tx),
	}
}

// Request is the input of Plan and Apply.
type Request struct {
	YAML  string `json:"yaml" validate:"required"`
	Prune bool   `json:"prune"` // also delete the objects that are not in the file
	// IfVersion, if set, must equal the current config version, as a plan reported it. Otherwise the request is rejected.
	IfVersion *int64 `json:"ifVersion"`
}

// Result lists the changes that a file made, or would make.
type Result struct {
	Applied       bool         `json:"applied"`       // false for a plan, and if there were no changes
	ConfigVersion int64        `json:"configVersion"` // the new version if Applied is true, and otherwise the current one
	Changes       []Change     `json:"changes"`
	Tests         []TestResult `json:"tests"`
	Warnings      []Problem    `json:"warnings"`
}

// CountFailedTests returns the number of tests that did not get their expected decision.
func (r Result) CountFailedTests() (count int) {
	for _, test := range r.Tests {
		if !test.Passed {
			count++
		}
	}
	return count
}

// Plan applies a file and rolls the transaction back, so it performs the same checks as Apply.
func (s *Service) Plan(ctx context.Context, actor access.Actor, in Request) (Result, error) {
	return s.applyFile(ctx, actor, in, false)
}

// Apply commits all of a file's changes under one config version, or none of them.
func (s *Service) Apply(ctx context.Context, actor access.Actor, in Request) (Result, error) {
	result, err := s.applyFile(ctx, actor, in, true)
	if failedCount := result.CountFailedTests(); err == nil && failedCount > 0 {
		err = apierror.New(apierror.KindUnprocessable, CodeTestsFailed, "%d of %d tests failed, so nothing was applied", failedCount, len(result.Tests)).WithDetails(result)
	}
	return result, err
}

var errRollback = errors.New("roll back the transaction")

func (s *Service) applyFile(ctx context.Context, actor access.Actor, in Request, commit bool) (Result, error) {
	root, err := parseYAML(in.YAML)
	if err != nil {
		return Result{}, err
	}
	poolSession := newSession(s, actor)
	if err := poolSession.indexFile(root); err != nil {
		return Result{}, err
	}
	previews, err := previewTools(ctx, poolSession)
	if err != nil {
		return Result{}, err
	}
	var txSession *session
	result, err := audit.ChangeConfig(ctx, s.Pool, actor, "configuration.applied", func(tx pgx.Tx, entry *audit.Entry) (r Result, err error) {
		ctx := context.WithoutCancel(ctx) // a snapshot loads on another goroutine, which must not outlive tx
		txSession = newSession(s.withTx(tx), actor)
		nextVersion, err := txSession.getConfigVersion(ctx)
		if err != nil {
			return r, err
		}
		r.ConfigVersion = nextVersion - 1
		if in.IfVersion != nil && *in.IfVersion != r.ConfigVersion {
			return r, apierror.Conflict("configuration_changed", "The configuration is at version %d, not %d: plan again", r.ConfigVersion, *in.IfVersion)
		}
		txSession.root, txSession.lines, txSession.previews = root, poolSession.lines, previews
		if err := txSession.reconcile(ctx, in.Prune, &r); err != nil {
			return r, err
		}
		if !commit || len(r.Changes) == 0 || r.CountFailedTests() > 0 {
			return r, errRollback
		}
		r.Applied, r.ConfigVersion = true, nextVersion
		*entry = audit.Entry{ID: actor.CompanyID, After: r.CountChanges()} // each change also has its own audit event, with the details
		return r, nil
	})
	if err != nil && !errors.Is(err, errRollback) {
		return Result{}, err
	}
	err = discoverDeferred(ctx, poolSession, txSession.deferredConnections, commit && result.CountFailedTests() == 0, &result)
	return result, err
}

// Exported is a company's configuration as a file. Warnings lists the state that affects decisions but is not in the file.
type Exported struct {
	YAML     string    `json:"yaml"`
	Warnings []Problem `json:"warnings"`
}

// Export returns a consistent snapshot of the configuration. It omits default values, and refers to secrets only by name.
func (s *Service) Export(ctx context.Context, actor access.Actor, _ jsonapi.None) (out Exported, err error) {
	err = db.RunInReadTx(ctx, s.Pool, func(tx pgx.Tx) error {
		ctx := context.WithoutCancel(ctx) // a snapshot loads on another goroutine, which must not outlive tx
		session := newSession(s.withTx(tx), actor)
		session.isExport = true
		if err := session.loadSections(ctx); err != nil {
			return err
		}
		companyLines, err := formatCompany(ctx, session)
		if err != nil {
			return err
		}
		out.YAML = "# yaml-language-server: $schema=" + s.PublicURL + SchemaPath + "\nversion: 1\n" + companyLines + formatSections(session)
		err = addOmissionWarnings(ctx, session)
		out.Warnings = session.warnings
		return err
	})
	return out, err
}

func formatSections(s *session) (text string) {
	objects := s.renderObjects(false)
	for _, l := range s.listTopLevelLayouts() {
		list := &node{kind: '[', key: l.listKey}
		for _, o := range objects {
			if o.kind == l.kind && !o.isImplicit {
				list.children = append(list.children, o.fields)
			}
		}
		if !list.isEmpty() {
			text += "\n" + formatYAML(newObject(list))
		}
	}
	return text
}

func addOmissionWarnings(ctx context.Context, s *session) error {
	for _, key := range slices.SortedFunc(maps.Keys(s.names.unresolvedIDs), func(a, b objectKey) int { return cmp.Compare(a.name, b.name) }) {
		s.addWarning(0, "the %s was deleted or has no unique name, so the file refers to it by an ID that is valid only on this instance", key)
	}
	omitted, err := db.QueryAll[struct {
		Description string
		Count       int
	}](ctx, s.services.Pool, `
		SELECT description, count FROM (
			SELECT 'trust rules' AS description, count(*) FROM policies WHERE company_id = $1 AND `+rules.ActiveTrustRuleSQL+`
			UNION ALL SELECT 'tools:use grants of users without an email address', count(*) FROM memberships
				WHERE company_id = $1 AND principal_type = 'user' AND status = 'active' AND grants::jsonb @> '[{"permissionKey": "tools:use"}]'
					AND NOT EXISTS (SELECT FROM users WHERE id = principal_id AND email IS NOT NULL)
			UNION ALL SELECT 'identities that users added or signed in to', count(*) FROM connection_grants
				WHERE company_id = $1 AND status <> 'revoked' AND (NOT is_default OR sealed_tokens IS NOT NULL)
		) kinds WHERE count > 0`, s.actor.CompanyID)
	if err != nil {
		return fmt.Errorf("count the objects that an export omits: %w", err)
	}
	for _, row := range omitted {
		s.addWarning(0, "the file contains no %s, and the company has %d", row.Description, row.Count)
	}
	return nil
}
