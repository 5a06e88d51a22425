package vault

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/platform/db"
)

// The working keys are stored wrapped, once per master key. A process unwraps them at startup and does not use
// the master key again, so adding or retiring a master key does not affect running processes.
const (
	workingKeysAAD = "working keys"
	keyBytes       = 32
	lockVaultSQL   = `SELECT pg_advisory_xact_lock(hashtext('toolgate vault'))`
)

// Open unwraps the working keys. If the database has none, it generates them.
func Open(ctx context.Context, q db.Querier, master MasterKey) (*Keys, error) {
	generated := make([]byte, 2*keyBytes)
	_, _ = rand.Read(generated) // never fails
	batch := &pgx.Batch{}
	batch.Queue(lockVaultSQL)
	batch.Queue(`INSERT INTO vault_keys SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM vault_keys)`, master.GetID(), master.Seal(workingKeysAAD, generated))
	if err := db.SendBatch(ctx, q, batch); err != nil {
		return nil, err
	}
	workingKeys, err := unwrapWorkingKeys(ctx, q, master)
	if err != nil {
		return nil, err
	}
	return &Keys{aead: newAEAD(workingKeys[:keyBytes]), hmacKey: workingKeys[keyBytes:]}, nil
}

func unwrapWorkingKeys(ctx context.Context, q db.Querier, master MasterKey) ([]byte, error) {
	wrapped, err := db.QueryValue[[]byte](ctx, q, `SELECT wrapped FROM vault_keys WHERE master_id = $1`, master.GetID())
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, ErrWrongMasterKey
	} else if db.IsUndefinedTable(err) {
		return nil, errors.New("this database contains no Toolgate ledger: check --database-url or --data")
	} else if err != nil {
		return nil, err
	}
	return master.Unseal(workingKeysAAD, wrapped)
}

// VerifyMasterKey returns ErrWrongMasterKey unless master unwraps the database's working keys.
func VerifyMasterKey(ctx context.Context, q db.Querier, master MasterKey) error {
	_, err := unwrapWorkingKeys(ctx, q, master)
	return err
}

// AddMasterKey also wraps the working keys with next, which becomes the newest master key.
func AddMasterKey(ctx context.Context, q db.Querier, current, next MasterKey) error {
	workingKeys, err := unwrapWorkingKeys(ctx, q, current)
	if err == nil {
		_, err = q.Exec(ctx, `INSERT INTO vault_keys VALUES ($1, $2) ON CONFLICT (master_id) DO UPDATE SET added_at = DEFAULT`,
			next.GetID(), next.Seal(workingKeysAAD, workingKeys))
	}
	return err
}

// RetireOtherMasterKeys deletes the wrapped keys of every master key except retained, and returns the retired keys' IDs.
// retained must be the newest key, because the operator will discard the others. store is called under the lock,
// after that check, so that a concurrent rotation cannot overwrite the stored key with a retired one.
func RetireOtherMasterKeys(ctx context.Context, pool *pgxpool.Pool, retained MasterKey, store func() error) (retired []string, err error) {
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, lockVaultSQL); err != nil {
			return err
		}
		if err := VerifyMasterKey(ctx, tx, retained); err != nil {
			return err
		}
		oldestFirst, err := db.QueryValues[string](ctx, tx, `SELECT master_id FROM vault_keys ORDER BY added_at`)
		if err != nil {
			return err
		}
		if newest := oldestFirst[len(oldestFirst)-1]; newest != retained.GetID() {
			return fmt.Errorf("master key %s was added after %s, the one given: retire with that key, or add this one again to keep it", newest, retained.GetID())
		}
		if err := store(); err != nil {
			return err
		}
		retired = oldestFirst[:len(oldestFirst)-1]
		_, err = tx.Exec(ctx, `DELETE FROM vault_keys WHERE master_id = ANY($1)`, retired)
		return err
	})
	return retired, err
}
