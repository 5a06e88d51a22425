package alerts

import (
	"context"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

type Reason string

// Alert reasons. The comments name the objects that Alert.SubjectIDs refers to.
const (
	Health            Reason = "health"                      // the connection
	MissingCredential Reason = "missing_credential"          // the connection
	InvalidConfig     Reason = "invalid_config"              // the connection
	Reauthorization   Reason = "needs_reauthorization"       // grants
	RefreshRejected   Reason = "oauth_refresh_rejected"      // grants
	NoRefreshToken    Reason = "oauth_no_refresh_token"      // grants
	CallsUnauthorized Reason = "calls_unauthorized"          // grants
	ChangedTools      Reason = "quarantined_catalog_entries" // catalog entries
	NewTools          Reason = "profile_new_tools"           // catalog entries
	InvalidSchemas    Reason = "invalid_schemas"             // catalog entries
	WithheldTools     Reason = "withheld_tools"              // tool names
	FailingRuntime    Reason = "runtime_failing"             // runtime slots, or the connection
	PendingApprovals  Reason = "pending_action_requests"     // action requests
	InternalErrors    Reason = "internal_error"              // invocations of the last day
	UnknownOutcomes   Reason = "outcome_unknown"             // invocations
	TokenExpiring     Reason = "token_expiring"              // gateway tokens, which belong to no connection
)

var summariesByReason = map[Reason]string{
	Health:            "The last health check failed",
	MissingCredential: "No usable credential is configured",
	InvalidConfig:     "Every call is denied",
	Reauthorization:   "An account must sign in again",
	RefreshRejected:   "An OAuth token cannot be renewed",
	NoRefreshToken:    "An account's access expires, because the provider issued no refresh token. Check the scopes and authorizeParameters in config.oauth, and sign in again",
	CallsUnauthorized: "The server rejected calls with HTTP 401. " + catalog.ChallengeAdvice,
	ChangedTools:      "Tools, prompts or instructions changed since they were reviewed",
	NewTools:          "New tools, prompts, resources or instructions wait for review",
	InvalidSchemas:    "Arguments are not validated, because an input schema does not compile",
	WithheldTools:     "Tools are not listed to clients",
	FailingRuntime:    "A runtime is failing",
	PendingApprovals:  "Calls wait for approval",
	InternalErrors:    "Calls failed with an internal error, which is recorded in the server log",
	UnknownOutcomes:   "Calls may or may not have taken effect",
}

// maxSubjects limits Alert.SubjectIDs and the number of expiring tokens.
const maxSubjects = 100

// Alert groups a connection's subjects that have the same reason and owner.
type Alert struct {
	Reason       Reason    `json:"reason"`
	ConnectionID ids.UUID  `json:"connectionId"`
	OwnerUserID  ids.UUID  `json:"ownerUserId"` // set if the subjects belong to a personal identity
	Message      string    `json:"message"`
	Count        int       `json:"count"`
	SubjectIDs   []string  `json:"subjectIds"` // the oldest maxSubjects subjects
	Since        time.Time `json:"since"`

	profiles []PendingProfile
}

// PendingProfile is a profile that excludes some of a connection's new tools until they are reviewed.
type PendingProfile struct {
	ProfileID    ids.UUID `json:"profileId"`
	ProfileName  string   `json:"profileName"`
	PendingCount int      `json:"pendingCount"`
}

// IsVisibleTo reports whether actor may see the alert. An alert about another user's identity requires
// access.ManageConnections, and one about that identity's calls requires an admin.
func (alert Alert) IsVisibleTo(actor access.Actor) bool {
	isAboutCalls := alert.Reason == PendingApprovals || alert.Reason == UnknownOutcomes || alert.Reason == InternalErrors
	return actor.CanSee(alert.OwnerUserID) || !isAboutCalls && actor.HasPermission(access.ManageConnections)
}

// listConnectionAlerts returns all alerts of the actor's company, ordered by connection and reason. It does not filter by visibility.
func (s *Service) listConnectionAlerts(ctx context.Context, actor access.Actor) ([]Alert, error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return nil, err
	}
	pendingEntryIDs, profilesByConnection := findToolsPendingReview(snap)
	slots, err := runtimes.ListFailingSlots(ctx, s.Pool, actor.CompanyID)
	if err != nil {
		return nil, err
	}
	var failingSlotIDs []ids.UUID
	for _, slot := range slots {
		failingSlotIDs = append(failingSlotIDs, slot.ID)
	}
	var invalidIDs []ids.UUID
	for _, connection := range snap.Catalog.ListConnections() {
		if connection.GetConfigError() != nil {
			invalidIDs = append(invalidIDs, connection.ID)
		}
	}
	var withheldIDs []ids.UUID
	for _, tool := range snap.Catalog.Tools {
		if tool.IsWithheld() {
			withheldIDs = append(withheldIDs, tool.EntryID)
		}
	}
	alerts, err := db.QueryAll[Alert](ctx, s.Pool, selectAlertsSQL, actor.CompanyID, pendingEntryIDs, snap.Catalog.ListConnectionsWithoutAccount(), maxSubjects, failingSlotIDs, invalidIDs,
		withheldIDs, catalog.WithheldReason)
	for i := range alerts {
		alert := &alerts[i]
		if alert.Reason == InvalidConfig {
			alert.Message = snap.Catalog.FindConnection(alert.ConnectionID).GetConfigError().Error()
		}
		if alert.Message != "" {
			alert.Message = ": " + alert.Message
		}
		alert.Message = summariesByReason[alert.Reason] + alert.Message
		if alert.Reason == NewTools {
			alert.profiles = profilesByConnection[alert.ConnectionID]
		}
	}
	return alerts, err
}

// findToolsPendingReview returns the new tools that at least one profile has not reviewed, and those profiles by connection ID.
func findToolsPendingReview(snap *snapshot.Snapshot) (entryIDs []ids.UUID, profilesByConnection map[ids.UUID][]PendingProfile) {
	if !slices.ContainsFunc(snap.Catalog.Entries, func(t *catalog.Tool) bool { return !t.PendingReviewSince.IsZero() }) {
		return nil, nil
	}
	profilesByConnection = map[ids.UUID][]PendingProfile{}
	for _, p := range snap.Engine.ListProfiles() {
		counts := map[ids.UUID]int{}
		for _, t := range p.ComputeCoverage(snap.Catalog.GetInventory()).Pending {
			entryIDs = append(entryIDs, t.EntryID)
			counts[t.ConnectionID]++
		}
		for connectionID, count := range counts {
			profilesByConnection[connectionID] = append(profilesByConnection[connectionID], PendingProfile{p.ID, p.Name, count})
		}
	}
	return entryIDs, profilesByConnection
}

// selectAlertsSQL skips disabled and archived connections, except for the alerts about their calls.
const selectAlertsSQL = `
	WITH in_use AS (SELECT * FROM connections WHERE company_id = $1 AND (status = 'draft' OR status = 'active' AND enabled)),
	tools AS (SELECT e.* FROM catalog_entries e JOIN in_use ON in_use.id = e.connection_id WHERE e.status <> 'removed'),
	withheld (connection_id, name, reason, since) AS (
		SELECT connection_id, name, $8::text, updated_at FROM tools WHERE id = ANY ($7)
		UNION ALL SELECT id, skipped->>'name', skipped->>'reason', created_at
		FROM in_use, jsonb_path_query(replace(skipped_tools::text, '\u0000', '\ufffd')::jsonb, '$[*] ? (exists (@.name))') skipped -- jsonb cannot store NUL
		WHERE transport IN ('remote_http', 'local_stdio')),
	active_grants AS (SELECT g.* FROM connection_grants g JOIN in_use ON in_use.id = g.connection_id WHERE g.company_id = $1 AND g.status = 'active'),
	subjects (reason, connection_id, owner_user_id, subject_id, message, since) AS (
		SELECT 'health', id, NULL::uuid, id::text, health_message, coalesce(last_health_at, created_at)
		FROM in_use WHERE health_status = 'error'
		UNION ALL SELECT 'missing_credential', id, NULL, id::text, CASE WHEN health_status = 'missing_secret' THEN health_message END, updated_at
		FROM in_use WHERE (health_status = 'missing_secret' OR id = ANY ($3)) AND NOT EXISTS (
			SELECT FROM connection_grants WHERE connection_id = in_use.id AND is_default AND status <> 'active')
		UNION ALL SELECT 'invalid_config', id, NULL, id::text, NULL, updated_at FROM in_use WHERE id = ANY ($6)
		UNION ALL SELECT 'needs_reauthorization', g.connection_id, g.subject_user_id, g.id::text, g.status_reason, g.updated_at
		FROM connection_grants g JOIN in_use ON in_use.id = g.connection_id WHERE g.company_id = $1 AND g.status IN ('needs_reauthorization', 'expired')
		UNION ALL SELECT 'oauth_refresh_rejected', connection_id, subject_user_id, id::text, refresh_error, updated_at FROM active_grants WHERE refresh_failure_count > 1
		UNION ALL SELECT 'oauth_no_refresh_token', connection_id, subject_user_id, id::text, NULL, greatest(authorized_at, access_expires_at - interval '7 days')
		FROM active_grants WHERE sealed_tokens IS NOT NULL AND access_expires_at < now() + interval '7 days'
		UNION ALL SELECT 'calls_unauthorized', g.connection_id, g.subject_user_id, g.id::text, NULL, g.challenged_at
		FROM active_grants g JOIN in_use ON in_use.id = g.connection_id
		WHERE g.challenged_at > greatest(in_use.updated_at, g.updated_at, now() - interval '1 day', CASE WHEN in_use.auth_kind <> 'none' THEN g.last_used_at END)
		UNION ALL SELECT 'quarantined_catalog_entries', connection_id, NULL, id::text, NULL, quarantined_at FROM tools WHERE status = 'quarantined'
		UNION ALL SELECT 'profile_new_tools', connection_id, NULL, id::text, NULL, pending_review_since
		FROM tools WHERE pending_review_since IS NOT NULL AND (id = ANY ($2) OR reviewed_at IS NULL AND id NOT IN (
			SELECT catalog_entry_id FROM profile_entries WHERE company_id = $1 AND catalog_entry_id IS NOT NULL))
		UNION ALL SELECT 'invalid_schemas', connection_id, NULL, id::text, name || ': ' || schema_error, updated_at FROM tools WHERE schema_error IS NOT NULL
		UNION ALL SELECT 'withheld_tools', connection_id, NULL, name,
			left(string_agg(name || ': ' || reason, '; ') OVER (PARTITION BY connection_id), 1000), since FROM withheld
		UNION ALL SELECT 'runtime_failing', in_use.id, g.subject_user_id, s.id::text, NULL, coalesce((s.report->>'stoppedAt')::timestamptz, now())
		FROM runtime_slots s JOIN in_use ON in_use.id = s.connection_id LEFT JOIN connection_grants g ON g.id = (s.report->>'grantId')::uuid WHERE s.id = ANY ($5)
		UNION ALL SELECT 'runtime_failing', id, NULL, id::text, 'no worker serves its task queue', updated_at
		FROM in_use WHERE transport = 'local_stdio' AND config->>'taskQueue' <> '' AND NOT EXISTS (
			SELECT FROM runtime_workers WHERE config->>'taskQueue' = ANY (queues) AND lease_expires_at > now())
		UNION ALL SELECT 'pending_action_requests', i.connection_id, i.identity_owner_id, r.id::text, NULL, r.created_at
		FROM action_requests r JOIN invocations i ON i.id = r.invocation_id WHERE r.company_id = $1 AND r.status = 'pending' AND r.expires_at > now()
		UNION ALL SELECT 'internal_error', connection_id, identity_owner_id, id, NULL, ended_at
		FROM invocations WHERE company_id = $1 AND error_code = 'internal_error' AND ended_at > now() - interval '1 day'
		UNION ALL SELECT 'outcome_unknown', connection_id, identity_owner_id, id, NULL, ended_at
		FROM invocations WHERE company_id = $1 AND ` + invocation.UnresolvedOutcomeSQL + `)
	SELECT reason, connection_id, owner_user_id, coalesce(min(message), '') AS message, count(*) AS count,
		(array_agg(subject_id ORDER BY since, subject_id))[:$4] AS subject_ids, min(since) AS since
	FROM subjects GROUP BY connection_id, reason, owner_user_id ORDER BY connection_id, reason, owner_user_id`
