package db

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Store is a service's database handle: the pool, or a transaction that several services share.
type Store interface {
	Querier
	Begin(ctx context.Context) (pgx.Tx, error)
}

// IsTx reports whether store is a transaction, which its creator commits or rolls back.
func IsTx(store Store) bool {
	_, isTx := store.(pgx.Tx)
	return isTx
}

// RunInTx calls fn in a new transaction, or in store if that is a transaction.
func RunInTx(ctx context.Context, store Store, fn func(pgx.Tx) error) error {
	return runTransaction(ctx, store, pgx.TxOptions{}, fn)
}

// RunInReadTx is RunInTx with a read-only transaction, in which all queries see one snapshot.
func RunInReadTx(ctx context.Context, store Store, fn func(pgx.Tx) error) error {
	return runTransaction(ctx, store, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}, fn)
}

func runTransaction(ctx context.Context, store Store, options pgx.TxOptions, fn func(pgx.Tx) error) error {
	if tx, isTx := store.(pgx.Tx); isTx {
		return fn(tx)
	}
	var wrapper transaction
	err := pgx.BeginTxFunc(ctx, store.(*pgxpool.Pool), options, func(tx pgx.Tx) error {
		wrapper.Tx = tx
		return fn(&wrapper)
	})
	if err != nil {
		return err
	}
	for _, hook := range wrapper.commitHooks {
		hook()
	}
	return nil
}

type transaction struct {
	pgx.Tx
	commitHooks []func()
}

// AfterCommit runs hook after tx, which must come from RunInTx, commits. It is for side effects that cannot be rolled back and that a crash may skip.
func AfterCommit(tx pgx.Tx, hook func()) {
	wrapper := tx.(*transaction)
	wrapper.commitHooks = append(wrapper.commitHooks, hook)
}
