// Package dataflow records the labels and addresses of the results that each run or token has received. The policy engine decides with those labels.
package dataflow

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
	"toolgate/internal/policy"
)

const (
	// maxCallsPerTool bounds held_labels.invocation_ids. Once it is full, a row is updated at most once per refreshInterval.
	maxCallsPerTool = 5
	refreshInterval = 10 * time.Second
	// maxAddressSets bounds a holder's rows in received_addresses, separately for untrusted results and for the others.
	maxAddressSets = 100
)

// GetHolderID returns the ID under which actor's labels are stored: its run, or else its token. Every run and session
// that an agent key creates shares the labels of that key, because an agent could otherwise discard them by creating another.
func GetHolderID(actor access.Actor) ids.UUID {
	return cmp.Or(actor.RootID, actor.RunID, actor.TokenID)
}

// BuildHeldLabelsSQL returns an SQL expression for a holder's unexpired labels. Its parameters are SQL expressions.
func BuildHeldLabelsSQL(companyID, holderID string) string {
	return `(SELECT coalesce(bit_or(h.labels), 0)::smallint FROM held_labels h WHERE h.company_id = ` + companyID + ` AND h.holder_id = ` + holderID + ` AND h.expires_at > now())`
}

// FindHeldLabels returns the labels that a call with tokenID would be decided with or, if tokenID is empty, a call with the token of runID.
func FindHeldLabels(ctx context.Context, q db.Querier, companyID, tokenID, runID ids.UUID) (policy.Labels, error) {
	if tokenID == "" && runID == "" {
		return 0, nil
	}
	return db.QueryValue[policy.Labels](ctx, q, `SELECT `+BuildHeldLabelsSQL("$1", `coalesce(
		(SELECT coalesce(root_id, run_id, id) FROM tokens WHERE id = $2),
		(SELECT coalesce(root_id, run_id) FROM tokens WHERE run_id = $3 AND kind = 'run' LIMIT 1))`), companyID, tokenID, runID)
}

// Ledger writes and reads held labels and received addresses.
type Ledger struct {
	Keys *vault.Keys
	TTL  time.Duration // from the last time that a holder received a label until it expires
}

// Receipt is the result of one call, as received by one holder.
type Receipt struct {
	CompanyID, HolderID, EntryID, IdentityOwnerID ids.UUID
	InvocationID, Scope                           string
	Labels                                        policy.Labels // a subset of policy.ResultLabels
}

// QueueLabels gives r.Labels to the holder. If it has just received them from the same tool, the statement neither writes nor locks a row.
// A row lists only calls with one IdentityOwnerID, because that ID decides who may see them.
func (l Ledger) QueueLabels(batch *pgx.Batch, r Receipt) {
	if r.Labels == 0 {
		return
	}
	batch.Queue(`
		INSERT INTO held_labels AS h (company_id, holder_id, entry_id, labels, scope, identity_owner_id, invocation_ids, received_at, expires_at)
		SELECT $1::uuid, $2::uuid, $3::uuid, $4::smallint, $5::text, $6::uuid, ARRAY[$7::text], now(), now() + $8::interval
		WHERE NOT EXISTS (
			SELECT FROM held_labels WHERE company_id = $1 AND holder_id = $2 AND entry_id = $3 AND labels & $4 = $4 AND expires_at > now()
				AND received_at > now() - $9::interval AND (cardinality(invocation_ids) >= $10::integer OR $7 = ANY(invocation_ids)))
		ON CONFLICT (company_id, holder_id, entry_id) DO UPDATE SET
			labels = CASE WHEN h.expires_at > now() THEN h.labels | excluded.labels ELSE excluded.labels END,
			invocation_ids = CASE WHEN h.expires_at > now() AND h.identity_owner_id IS NOT DISTINCT FROM excluded.identity_owner_id
				THEN (excluded.invocation_ids || array_remove(h.invocation_ids, $7))[:$10] ELSE excluded.invocation_ids END,
			identity_owner_id = excluded.identity_owner_id, received_at = excluded.received_at, expires_at = excluded.expires_at`,
		r.CompanyID, r.HolderID, r.EntryID, int16(r.Labels), r.Scope, r.IdentityOwnerID, r.InvocationID, l.TTL, refreshInterval, maxCallsPerTool)
}

// QueueAddresses records keyed hashes of the addresses in outcome, other than those that it repeats from arguments.
// It deletes the holder's oldest record if there are more than maxAddressSets.
func (l Ledger) QueueAddresses(batch *pgx.Batch, r Receipt, outcome, arguments jsontext.Value) {
	if r.Labels == 0 {
		return
	}
	hashes, setHash := l.hashNewAddresses(r, outcome, arguments)
	if len(hashes) == 0 {
		return
	}
	batch.Queue(`
		WITH inserted AS (
			INSERT INTO received_addresses (company_id, holder_id, is_untrusted, set_hash, address_hashes, invocation_id, scope, identity_owner_id, received_at)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, clock_timestamp()) ON CONFLICT DO NOTHING RETURNING 1
		) DELETE FROM received_addresses WHERE EXISTS (SELECT FROM inserted) AND ctid = ANY(ARRAY(
			SELECT ctid FROM received_addresses WHERE company_id = $1 AND holder_id = $2 AND is_untrusted = $3 ORDER BY received_at DESC OFFSET $9))`,
		r.CompanyID, r.HolderID, r.Labels.Contains(policy.UntrustedContent), setHash, hashes, r.InvocationID, r.Scope, r.IdentityOwnerID, maxAddressSets-1)
}
