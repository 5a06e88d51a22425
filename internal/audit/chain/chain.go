// Package chain makes a company's audit log tamper-evident. Calls only insert events; a scheduled job later links each event into a
// SHA-256 hash chain, whose start and head are signed with a key that is not stored in the database.
package chain

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

const (
	// batchSize is the maximum number of events per transaction and in memory.
	batchSize = 1000
	// replanQueryMode plans each execution, so that a plan chosen for a small table is not reused after the table grows.
	replanQueryMode = pgx.QueryExecModeCacheDescribe
)

var (
	genesisHash = strings.Repeat("0", 2*sha256.Size)

	errInvalidSignature = apierror.Conflict("audit_chain_broken", "The audit chain's signed start and head record was changed or removed; run 'toolgate audit verify'")
)

// Service seals, verifies, exports and prunes audit chains.
type Service struct {
	Pool *pgxpool.Pool
	Keys *vault.Keys

	verifyMutex sync.Mutex // serializes Verify, which occupies a database connection for a long time
}

// chainState is a row of audit_chains.
type chainState struct {
	CompanyID                   ids.UUID
	StartPosition, HeadPosition int64
	StartHash, HeadHash         string
	SettledSeq                  int64
	Signature                   string
}

const selectChainStateSQL = `SELECT company_id, start_position, start_hash, head_position, head_hash, settled_seq, signature FROM audit_chains WHERE company_id = $1`

func (s *Service) signState(state chainState) string {
	return s.Keys.HashStrings("audit chain", string(state.CompanyID), fmt.Sprint(state.StartPosition, state.HeadPosition, state.SettledSeq), state.StartHash, state.HeadHash)
}

// updateChain locks the company's chainState, applies update, and signs the result. It returns
// errInvalidSignature instead of signing a state whose stored signature is invalid.
func (s *Service) updateChain(ctx context.Context, companyID ids.UUID, update func(pgx.Tx, *chainState) error) error {
	return pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `
			INSERT INTO audit_chains SELECT $1, 0, $2, 0, $2, 0, $3 WHERE NOT EXISTS (SELECT FROM audit_links WHERE company_id = $1)
			ON CONFLICT DO NOTHING`, companyID, genesisHash, s.signState(chainState{CompanyID: companyID, StartHash: genesisHash, HeadHash: genesisHash})); err != nil {
			return err
		}
		state, err := db.QueryOne[chainState](ctx, tx, "Chain", selectChainStateSQL+` FOR UPDATE`, companyID)
		if apierror.IsNotFound(err) || err == nil && state.Signature != s.signState(state) {
			return errInvalidSignature
		} else if err != nil {
			return err
		}
		if err := update(tx, &state); err != nil {
			return err
		}
		_, err = tx.Exec(ctx, `
			UPDATE audit_chains SET start_position = $2, start_hash = $3, head_position = $4, head_hash = $5, settled_seq = $6, signature = $7
			WHERE company_id = $1`, companyID, state.StartPosition, state.StartHash, state.HeadPosition, state.HeadHash, state.SettledSeq, s.signState(state))
		return err
	})
}

// forEachCompany calls process for each company, and sums the counts. An error in one company does not stop the others.
func (s *Service) forEachCompany(ctx context.Context, process func(ids.UUID) (int, error)) (total int, joinedErr error) {
	companyIDs, joinedErr := db.QueryValues[ids.UUID](ctx, s.Pool, `SELECT id FROM companies ORDER BY random()`)
	for _, companyID := range companyIDs {
		count, err := process(companyID)
		if total += count; err != nil {
			joinedErr = errors.Join(joinedErr, fmt.Errorf("company %s: %w", companyID, err))
		}
		if ctx.Err() != nil {
			break
		}
	}
	return total, joinedErr
}

// eventJSONSQL renders the audit_events row e as the JSON that is hashed and exported. Changing it invalidates every existing chain.
const eventJSONSQL = `(SELECT row_to_json(t)::text FROM (SELECT e.id, e.company_id AS "companyId", e.seq::text,
	to_char(e.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') AS "createdAt", e.action, e.outcome, e.reason_code AS "reasonCode",
	e.actor_type AS "actorType", e.actor_id AS "actorId", e.entity_type AS "entityType", e.entity_id AS "entityId", e.agent_id AS "agentId",
	e.user_id AS "userId", e.token_id AS "tokenId", e.run_id AS "runId", e.application_id AS "applicationId", e.connection_id AS "connectionId",
	e.tool_name AS "toolName", e.owner_id AS "ownerId", e.details,
	ARRAY[e.kind_key, e.agent_key, e.app_key, e.tool_key, e.token_key, e.user_key]::text AS "indexKeys") t)`

// link is a row of audit_links with its event's current JSON. Event is empty if the event was deleted.
type link struct {
	Position, Seq int64
	EventID       ids.UUID
	Hash, Event   string
	EntityID      string
}

// listLinks returns up to batchSize links with a position greater than afterPosition and at most the head's.
func listLinks(ctx context.Context, q db.Querier, state chainState, afterPosition int64) ([]link, error) {
	return db.QueryAll[link](ctx, q, `
		SELECT l.position, l.seq, l.event_id, encode(l.hash, 'hex') AS hash, coalesce(found.event, '') AS event, coalesce(found.entity_id, '') AS entity_id
		FROM audit_links l LEFT JOIN LATERAL (
			SELECT `+eventJSONSQL+` AS event, e.entity_id FROM audit_events e WHERE e.company_id = l.company_id AND e.seq = l.seq LIMIT 1) found ON true
		WHERE l.company_id = $1 AND l.position > $2 AND l.position <= $3 ORDER BY l.position LIMIT $4`,
		replanQueryMode, state.CompanyID, afterPosition, state.HeadPosition, batchSize)
}

func hashLink(previousHash, event string) string {
	sum := sha256.Sum256([]byte(previousHash + event))
	return hex.EncodeToString(sum[:])
}

// appendLinks links events after the head, and advances the head.
func (c *chainState) appendLinks(ctx context.Context, tx pgx.Tx, events []link) error {
	var seqs []int64
	var eventIDs, hashes []string
	for _, event := range events {
		c.HeadHash = hashLink(c.HeadHash, event.Event)
		seqs, eventIDs, hashes = append(seqs, event.Seq), append(eventIDs, string(event.EventID)), append(hashes, c.HeadHash)
	}
	_, err := tx.Exec(ctx, `
		INSERT INTO audit_links SELECT $1, $2 + n, seq, id::uuid, decode(hash, 'hex')
		FROM unnest($3::bigint[], $4::text[], $5::text[]) WITH ORDINALITY AS added (seq, id, hash, n)`, c.CompanyID, c.HeadPosition, seqs, eventIDs, hashes)
	c.HeadPosition += int64(len(events))
	return err
}
