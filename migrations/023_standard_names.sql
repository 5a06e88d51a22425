-- +goose Up

-- This migration only renames. It changes no row, and no string that is used as AEAD associated data.

ALTER FUNCTION must RENAME TO assert_rows_affected;
ALTER DOMAIN front_door RENAME TO entry_point;
ALTER DOMAIN entry_point RENAME CONSTRAINT front_door_check TO entry_point_check;
ALTER DOMAIN call_finding RENAME TO manual_resolution;
ALTER DOMAIN manual_resolution RENAME CONSTRAINT call_finding_check TO manual_resolution_check;

ALTER TABLE invocations RENAME door TO entry_point;
ALTER TABLE invocations RENAME sealed_asked TO sealed_original_arguments;
ALTER TABLE invocations RENAME repeat_key TO dedup_key;
ALTER TABLE invocations RENAME keyed TO has_idempotency_key;
ALTER TABLE invocations RENAME joinable TO dedup_active;
ALTER TABLE invocations RENAME told_at TO result_returned_at;
ALTER TABLE invocations RENAME pin TO target_fingerprint;
ALTER TABLE invocations RENAME asked_at TO approval_requested_at;
ALTER TABLE invocations RENAME sends TO send_count;
ALTER TABLE invocations RENAME finding TO manual_resolution;
ALTER INDEX invocations_by_repeat_key RENAME TO invocations_by_dedup_key;

ALTER TABLE action_requests RENAME verdict TO status;
ALTER TABLE action_requests RENAME ballot TO approval_state;
ALTER TABLE action_requests RENAME binds TO requires_quorum;
ALTER TABLE action_requests RENAME turn TO version;
ALTER TABLE action_requests RENAME nudge_at TO next_reminder_at;
ALTER TABLE action_requests RENAME CONSTRAINT action_requests_verdict_check TO action_requests_status_check;
ALTER INDEX action_requests_by_verdict RENAME TO action_requests_by_status;
ALTER INDEX action_requests_to_nudge RENAME TO action_requests_by_next_reminder;

ALTER TABLE catalog_entries RENAME offered_definition TO upstream_definition;
ALTER TABLE catalog_entries RENAME offered_version_hash TO upstream_version_hash;
ALTER TABLE catalog_entries RENAME held_since TO pending_review_since;
ALTER TABLE catalog_entries RENAME schema_problem TO schema_error;
ALTER TABLE catalog_entries RENAME CONSTRAINT quarantine_has_an_offer TO quarantined_has_upstream_definition;

ALTER TABLE profiles RENAME app_of TO app_connection_id;
ALTER TABLE notifications RENAME problem TO last_error;
ALTER TABLE runtime_workers RENAME alive_until TO lease_expires_at;
ALTER TABLE wallets RENAME CONSTRAINT never_overdrawn TO balance_not_negative;
ALTER INDEX passing_tokens RENAME TO short_lived_tokens_by_expiry;

ALTER TABLE shadow_counts RENAME saved_at TO policy_updated_at;
ALTER TABLE shadow_counts RENAME decided TO actual_decision;
ALTER TABLE shadow_counts RENAME would TO shadow_decision;
ALTER TABLE shadow_counts RENAME backend TO backend_pid;
ALTER TABLE shadow_counts RENAME calls TO call_count;
ALTER TABLE shadow_counts RENAME latest TO latest_invocation_ids;

ALTER TABLE held_requests RENAME TO waiting_mcp_requests;
ALTER TABLE waiting_mcp_requests RENAME CONSTRAINT held_requests_pkey TO waiting_mcp_requests_pkey;
ALTER TABLE waiting_mcp_requests RENAME CONSTRAINT held_requests_invocation_id_fkey TO waiting_mcp_requests_invocation_id_fkey;
ALTER INDEX held_requests_by_invocation RENAME TO waiting_mcp_requests_by_invocation;

ALTER TABLE runtime_errands RENAME TO runtime_commands;
ALTER TABLE runtime_commands RENAME task TO command;
ALTER TABLE runtime_commands RENAME taken TO claimed;
ALTER TABLE runtime_commands RENAME sealed_answer TO sealed_response;
ALTER TABLE runtime_commands RENAME CONSTRAINT runtime_errands_pkey TO runtime_commands_pkey;

ALTER TABLE call_tallies RENAME TO call_stats;
ALTER TABLE call_stats RENAME grain TO granularity;
ALTER TABLE call_stats RENAME CONSTRAINT call_tallies_pkey TO call_stats_pkey;
ALTER TABLE call_stats RENAME CONSTRAINT call_tallies_company_id_fkey TO call_stats_company_id_fkey;
ALTER TABLE call_stats RENAME CONSTRAINT call_tallies_grain_check TO call_stats_granularity_check;

ALTER TABLE call_tally_marks RENAME TO call_stats_cursors;
ALTER TABLE call_stats_cursors RENAME CONSTRAINT call_tally_marks_pkey TO call_stats_cursors_pkey;
ALTER TABLE call_stats_cursors RENAME CONSTRAINT call_tally_marks_company_id_fkey TO call_stats_cursors_company_id_fkey;

ALTER TABLE told_concerns RENAME TO sent_alerts;
ALTER TABLE sent_alerts RENAME CONSTRAINT told_concerns_pkey TO sent_alerts_pkey;
ALTER TABLE sent_alerts RENAME CONSTRAINT told_concerns_channel_id_fkey TO sent_alerts_channel_id_fkey;

-- PostgreSQL stores a PL/pgSQL body as text, so renaming a column does not update it.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION count_waiting_call() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was_waiting integer := (OLD.status IN ('awaiting_approval', 'deferred'))::integer;
    is_waiting  integer := (NEW.status IN ('awaiting_approval', 'deferred'))::integer;
    bytes       bigint := is_waiting * coalesce(octet_length(NEW.sealed_arguments), 0) - was_waiting * coalesce(octet_length(OLD.sealed_arguments), 0);
BEGIN
    IF is_waiting <> was_waiting OR bytes <> 0 THEN
        PERFORM add_usage(NEW.company_id, 'waiting_calls',
            CASE WHEN NEW.entry_point IN ('mcp', 'test') THEN NEW.token_id ELSE coalesce(NEW.agent_id, NEW.token_id) END, is_waiting - was_waiting, bytes);
    END IF;
    RETURN NULL;
END
$$;
-- +goose StatementEnd
