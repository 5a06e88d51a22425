package identity

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Key is a stored token's metadata, without its secret.
type Key struct {
	ID         ids.UUID   `json:"id"`
	Name       string     `json:"name"`
	ExpiresAt  *time.Time `json:"expiresAt"`
	RevokedAt  *time.Time `json:"revokedAt"`
	LastUsedAt *time.Time `json:"lastUsedAt"`
	CreatedAt  time.Time  `json:"createdAt"`
	CreatorID  ids.UUID   `json:"createdByUserId,omitzero"` // set for an agent's key
}

// MintedKey is a new token with its secret, which cannot be retrieved later.
type MintedKey struct {
	Key
	Token string `json:"token"`
}

const keyColumns = `id, name, expires_at, revoked_at, last_used_at, created_at, creator_id`

// MintToken stores a token that authenticates as subject, and returns its secret. With a nil expiresAt, it never expires.
func MintToken(ctx context.Context, q db.Querier, subject access.Actor, name string, expiresAt *time.Time) (MintedKey, error) {
	id := ids.New()
	return insertToken(ctx, q, id, newSecret(subject.Kind, id), subject, name, expiresAt)
}

// MintPrefixedToken is MintToken for a gateway token, with prefix instead of "pcgw".
func MintPrefixedToken(ctx context.Context, q db.Querier, prefix string, subject access.Actor, name string, expiresAt *time.Time) (MintedKey, error) {
	id := ids.New()
	return insertToken(ctx, q, id, prefix+strings.TrimPrefix(newSecret(subject.Kind, id), "pcgw"), subject, name, expiresAt)
}

func insertToken(ctx context.Context, q db.Querier, id ids.UUID, secret string, subject access.Actor, name string, expiresAt *time.Time) (MintedKey, error) {
	key, err := db.QueryOne[Key](ctx, q, "Key", `
		INSERT INTO tokens (id, kind, hash, name, root_id, company_id, user_id, agent_id, run_id, gateway_id,
			issue_id, project_id, routine_id, expires_at, creator_id)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15) RETURNING `+keyColumns,
		id, subject.Kind, hashToken(secret), name, subject.RootID, subject.CompanyID, subject.UserID, subject.AgentID, subject.RunID,
		subject.GatewayID, subject.IssueID, subject.ProjectID, subject.RoutineID, expiresAt, subject.CreatorID)
	return MintedKey{Key: key, Token: secret}, err
}

func newSecret(kind access.TokenKind, id ids.UUID) string {
	random := make([]byte, 32)
	_, _ = rand.Read(random) // never fails
	switch kind {
	case access.GatewayToken:
		return "pcgw_" + string(id) + "." + base64.RawURLEncoding.EncodeToString(random)
	case access.SessionToken:
		return "pcgt_" + string(id) + "." + base64.RawURLEncoding.EncodeToString(random)
	case access.AgentKey:
		return "pcp_" + hex.EncodeToString(random[:24])
	default:
		return "pcp_" + string(kind) + "_" + hex.EncodeToString(random[:24])
	}
}

func hashToken(secret string) []byte {
	sum := sha256.Sum256([]byte(secret))
	return sum[:]
}

// RevokeToken revokes the token id, unless it is revoked already, and returns its revocation time.
// The caller authorizes and audits the revocation.
func RevokeToken(ctx context.Context, q db.Querier, id ids.UUID) (revokedAt time.Time, err error) {
	return db.QueryValue[time.Time](ctx, q, `UPDATE tokens SET revoked_at = coalesce(revoked_at, now()) WHERE id = $1 RETURNING revoked_at`, id)
}

// MarkTokenUsed sets the token's last_used_at to the current time.
func MarkTokenUsed(ctx context.Context, q db.Querier, id ids.UUID) error {
	_, err := q.Exec(ctx, `UPDATE tokens SET last_used_at = now() WHERE id = $1`, id)
	return err
}

// auditEntityTypes maps each token kind whose revocation is audited individually to its audit entity type.
var auditEntityTypes = map[access.TokenKind]string{
	access.AgentKey:     "agent_key",
	access.BoardKey:     "board_key",
	access.GatewayToken: "tool_mcp_gateway_token",
}

// revokeTokens revokes the unrevoked tokens that match the SQL condition, and audits each key and gateway token with reasonCode.
func revokeTokens(ctx context.Context, tx pgx.Tx, actor access.Actor, reasonCode, condition string, args ...any) error {
	revoked, err := db.QueryAll[struct {
		Key
		Kind    access.TokenKind
		AgentID ids.UUID
	}](ctx, tx, `UPDATE tokens SET revoked_at = now() WHERE revoked_at IS NULL AND (`+condition+`) RETURNING kind, agent_id, `+keyColumns, args...)
	if err != nil {
		return err
	}
	batch := &pgx.Batch{}
	for _, token := range revoked {
		if entityType, audited := auditEntityTypes[token.Kind]; audited {
			audit.QueueEvent(batch, actor, audit.Event{
				Action: entityType + ".revoked", ReasonCode: reasonCode, EntityType: entityType, EntityID: string(token.ID),
				AgentID: token.AgentID, Details: token.Key,
			})
		}
	}
	return db.SendBatch(ctx, tx, batch)
}

// memberTokensPredicate selects the tokens of the company $1 that act for the user $2, and those that the user created.
const memberTokensPredicate = `company_id = $1 AND $2 IN (user_id, creator_id)`

func revokeMemberTokens(ctx context.Context, tx pgx.Tx, actor access.Actor, userID ids.UUID) error {
	return revokeTokens(ctx, tx, actor, "member_archived", memberTokensPredicate, actor.CompanyID, userID)
}

// revokeTokensMintedWhileArchived revokes the tokens of a request that was authenticated before the member was archived, and committed after that.
// It omits an instance admin, who can create tokens without a membership.
func revokeTokensMintedWhileArchived(ctx context.Context, tx pgx.Tx, actor access.Actor, userID ids.UUID) error {
	return revokeTokens(ctx, tx, actor, "member_archived", memberTokensPredicate+` AND (user_id = $2 OR NOT (SELECT instance_admin FROM users WHERE id = $2))`, actor.CompanyID, userID)
}

// NewBoardKey is the input of CreateBoardKey. Only an instance admin can set UserID to another user.
type NewBoardKey struct {
	Name   string   `json:"name" validate:"name"`
	UserID ids.UUID `json:"userId"`
}

// SetDefaults implements jsonapi.Defaulter.
func (k *NewBoardKey) SetDefaults() { k.Name = "default" }

// CreateBoardKey mints a user's API key.
func (s *Authenticator) CreateBoardKey(ctx context.Context, actor access.Actor, in NewBoardKey) (key MintedKey, err error) {
	subject := access.Actor{Kind: access.BoardKey, UserID: cmp.Or(in.UserID, actor.UserID)}
	if subject.UserID != actor.UserID {
		if err := access.InstanceAdmin.Check(actor); err != nil {
			return key, err
		}
	}
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		if err := requireUser(ctx, tx, subject.UserID); err != nil {
			return err
		}
		if key, err = MintToken(ctx, tx, subject, in.Name, nil); err != nil {
			return err
		}
		return auditBoardKey(ctx, tx, actor, "board_key.created", key.Key)
	})
	return key, err
}

// ListBoardKeys returns the actor's own API keys, without their secrets.
func (s *Authenticator) ListBoardKeys(ctx context.Context, actor access.Actor, _ jsonapi.None) ([]Key, error) {
	return db.QueryAll[Key](ctx, s.Pool, `SELECT `+keyColumns+` FROM tokens WHERE kind = 'board' AND user_id = $1 ORDER BY id`, actor.UserID)
}

// RevokeBoardKey revokes one of the actor's own keys. An instance admin can revoke any user's key.
func (s *Authenticator) RevokeBoardKey(ctx context.Context, actor access.Actor, in jsonapi.ByID) (key Key, err error) {
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		if key, err = db.QueryOne[Key](ctx, tx, "Key", `
			UPDATE tokens SET revoked_at = coalesce(revoked_at, now())
			WHERE id = $1 AND kind = 'board' AND (user_id = $2 OR $3) RETURNING `+keyColumns, in.ID, actor.UserID, actor.InstanceAdmin); err != nil {
			return err
		}
		return auditBoardKey(ctx, tx, actor, "board_key.revoked", key)
	})
	return key, err
}

func auditBoardKey(ctx context.Context, tx pgx.Tx, actor access.Actor, action string, key Key) error {
	return auditInCompanies(ctx, tx, actor, audit.Event{Action: action, EntityType: "board_key", EntityID: string(key.ID), Details: key},
		`SELECT m.company_id FROM tokens t JOIN memberships m ON m.principal_id = t.user_id WHERE t.id = $1`, key.ID)
}
