package signin

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/crypto/argon2"
	"golang.org/x/sync/semaphore"
	"golang.org/x/text/unicode/norm"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

var (
	errInvalidCredentials = apierror.New(apierror.KindUnauthenticated, "sign_in_failed", "The email address or the password is wrong")
	// hashSemaphore bounds the memory and CPU that unauthenticated requests can consume.
	hashSemaphore = semaphore.NewWeighted(2)
)

// hashPassword computes Argon2id with 19 MiB and two passes. The salt is a keyed hash of email, so a database dump
// alone does not allow offline guessing, and an unknown address takes as long as a known one.
func (s *Service) hashPassword(ctx context.Context, email, password string) ([]byte, error) {
	if err := hashSemaphore.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer hashSemaphore.Release(1)
	salt := s.Keys.HashStrings("password", strings.ToLower(email))
	return argon2.IDKey([]byte(norm.NFKC.String(password)), []byte(salt), 2, 19<<10, 1, 32), nil
}

// Login is the input of SignInWithPassword.
type Login struct {
	Email    string `json:"email" validate:"notblank,max=254"`
	Password string `json:"password" validate:"required,max=1024"`
}

// SignInWithPassword returns the token for a browser's cookie. address is the client's IP address, for throttling.
func (s *Service) SignInWithPassword(ctx context.Context, address string, in Login) (cookie identity.MintedKey, err error) {
	undoAttempt, err := s.recordAttempt(ctx, in.Email, address)
	if err != nil {
		return cookie, err
	}
	hash, err := s.hashPassword(ctx, in.Email, in.Password)
	if err != nil {
		return cookie, err
	}
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		// FOR SHARE serializes this with a password change, which then revokes the new token.
		userID, err := db.QueryValue[ids.UUID](ctx, tx, `SELECT user_id FROM passwords WHERE hash = $1 FOR SHARE`, hash)
		if errors.Is(err, pgx.ErrNoRows) {
			return errInvalidCredentials
		} else if err != nil {
			return err
		}
		if cookie, err = identity.CreateBrowserToken(ctx, tx, userID, "password"); err != nil {
			return err
		}
		return undoAttempt(tx)
	})
	return cookie, err
}

// NewPassword is the input of SetPassword. Email is used only if the account has no email address.
type NewPassword struct {
	Email    string `json:"email" validate:"omitempty,email,max=254"`
	Password string `json:"password" validate:"min=12,max=1024"`
	Current  string `json:"currentPassword" validate:"max=1024"`
}

// SetPassword stores the actor's password, revokes their other browser tokens and deletes their sign-in links.
func (s *Service) SetPassword(ctx context.Context, actor access.Actor, address string, in NewPassword) error {
	account, err := s.GetAccount(ctx, actor)
	if err != nil {
		return err
	}
	email := cmp.Or(account.Email, in.Email)
	if email == "" {
		return apierror.InvalidField("email", "is required")
	}
	// Both validation errors below reveal information about a password, so the attempt counts even if it succeeds.
	if _, err := s.recordAttempt(ctx, email, address); err != nil {
		return err
	}
	if account.NeedsCurrent {
		if err := s.verifyCurrentPassword(ctx, actor, email, in.Current); err != nil {
			return err
		}
	}
	hash, err := s.hashPassword(ctx, email, in.Password)
	if err != nil {
		return err
	}
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		batch := &pgx.Batch{}
		identity.QueueSetEmail(batch, actor.UserID, email)
		batch.Queue(`INSERT INTO passwords VALUES ($1, $2) ON CONFLICT (user_id) DO UPDATE SET hash = $2`, actor.UserID, hash)
		identity.QueueRevokeBrowserTokens(batch, actor.UserID, actor.TokenID)
		identity.QueueDeleteSignInLinks(batch, actor.UserID)
		if err := db.SendBatch(ctx, tx, batch); err != nil {
			return err
		}
		return identity.AuditAccountEvent(ctx, tx, actor, "user.password_set", "")
	})
	if db.IsConstraintViolation(err, "password_taken") {
		return apierror.InvalidField("password", "must differ from that of your other account with this email address")
	}
	return err
}

func (s *Service) verifyCurrentPassword(ctx context.Context, actor access.Actor, email, password string) error {
	actualHash, err := s.hashPassword(ctx, email, password)
	if err != nil {
		return err
	}
	storedHash, err := db.QueryValue[[]byte](ctx, s.Pool, `SELECT hash FROM passwords WHERE user_id = $1`, actor.UserID)
	if err == nil && !bytes.Equal(actualHash, storedHash) {
		return apierror.InvalidField("currentPassword", "is wrong")
	}
	return err
}

// The failures allowed per throttleWindow. The limit per account and address is the lowest,
// so that failures from one address do not lock the account's owner out.
const (
	throttleWindow                  = 15 * time.Minute
	maxFailuresPerAccountAndAddress = 10
	maxFailuresPerAddress           = 200
	maxFailuresPerAccount           = 100
)

var errThrottled = apierror.New(apierror.KindRateLimited, "sign_in_throttled",
	"Too many failed attempts. Try again in 15 minutes").WithRetryAfter(throttleWindow)

// recordAttempt counts a failure before the password is verified, which also bounds concurrent attempts.
// The counters are in the ledger, so all replicas share them. undoAttempt decrements them after a success.
func (s *Service) recordAttempt(ctx context.Context, email, address string) (undoAttempt func(pgx.Tx) error, err error) {
	if _, err := s.Pool.Exec(ctx, `
		DELETE FROM sign_in_attempts WHERE key IN (SELECT key FROM sign_in_attempts WHERE until <= now() FOR UPDATE SKIP LOCKED)`); err != nil {
		return nil, err
	}
	email = strings.ToLower(email)
	var keys []string
	for _, limit := range []struct {
		email, address string
		attempts       int
	}{{email, address, maxFailuresPerAccountAndAddress}, {"", address, maxFailuresPerAddress}, {email, "", maxFailuresPerAccount}} {
		key := s.Keys.HashStrings("sign-in", limit.email, limit.address)
		attempts, err := db.QueryValue[int](ctx, s.Pool, `
			INSERT INTO sign_in_attempts VALUES ($1, 1, now() + $2)
			ON CONFLICT (key) DO UPDATE SET attempts = sign_in_attempts.attempts + 1 RETURNING attempts`, key, throttleWindow)
		if err != nil {
			return nil, err
		}
		if attempts > limit.attempts {
			return nil, errThrottled
		}
		keys = append(keys, key)
	}
	return func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `UPDATE sign_in_attempts SET attempts = attempts - 1 WHERE key = ANY($1)`, keys)
		return err
	}, nil
}
