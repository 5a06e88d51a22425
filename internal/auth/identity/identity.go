// Package identity stores companies, their members and agents, runs and tokens, and authenticates requests.
// It is the only writer of those tables.
package identity

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
)

// Authenticator resolves tokens to actors, and manages a user's own API keys and sign-in links.
type Authenticator struct {
	Pool      db.Store
	PublicURL string // the base of sign-in links, with no trailing slash
}

// Companies manages companies and the instance's settings.
type Companies struct {
	Pool      db.Store
	PublicURL string // the base of the first admin's sign-in link
	// SeedCompany inserts a new company's default objects, in the transaction that creates the company.
	SeedCompany func(ctx context.Context, tx pgx.Tx, companyID ids.UUID) error
}

// WithTx returns a copy of s whose queries run in tx.
func (s *Companies) WithTx(tx db.Store) *Companies {
	clone := *s
	clone.Pool = tx
	return &clone
}

// Members manages memberships, invitations and sign-in resets.
type Members struct {
	Pool      db.Store
	PublicURL string // the base of invitation links
	// QueueDeleteCredentials adds the statements that delete userID's password and SSO accounts, for a sign-in reset.
	QueueDeleteCredentials func(batch *pgx.Batch, userID ids.UUID)
	// RevokePersonalGrants revokes userID's personal grants in the actor's company, in the transaction of a sign-in reset.
	RevokePersonalGrants func(ctx context.Context, tx pgx.Tx, actor access.Actor, userID ids.UUID) error
	// CancelWaitingCalls, if set, cancels the calls of principalID that await approval, in the transaction that archives that member.
	CancelWaitingCalls func(ctx context.Context, tx pgx.Tx, actor access.Actor, principalID ids.UUID) ([]CancelledCall, error)
}

// WithTx returns a copy of s whose queries run in tx.
func (s *Members) WithTx(tx db.Store) *Members {
	clone := *s
	clone.Pool = tx
	return &clone
}

// Agents manages agents, their keys and their runs.
type Agents struct {
	Pool   db.Store
	Limits limits.Limits
}

// WithTx returns a copy of s whose queries run in tx.
func (s *Agents) WithTx(tx db.Store) *Agents {
	clone := *s
	clone.Pool = tx
	return &clone
}
