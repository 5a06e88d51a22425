package identity

import (
	"context"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// A signed-in client is a gateway token whose secret is never disclosed. Its ID is a version 7 UUID with the version set to 8,
// so that a gateway can classify the token of a request or of a waiting call without a query, and a sign-in invalidates no snapshot.
const uuidVersionIndex, signedInClientUUIDVersion = 14, '8'

// IsSignedInClient reports whether MintClientToken created tokenID.
func IsSignedInClient(tokenID ids.UUID) bool {
	return len(tokenID) > uuidVersionIndex && tokenID[uuidVersionIndex] == signedInClientUUIDVersion
}

func newSignedInClientID() ids.UUID {
	idText := []byte(ids.New())
	idText[uuidVersionIndex] = signedInClientUUIDVersion
	return ids.UUID(idText)
}

// MintClientToken stores the gateway token of a signed-in client, and returns its ID.
func MintClientToken(ctx context.Context, q db.Querier, subject access.Actor, name string, expiresAt time.Time) (ids.UUID, error) {
	id := newSignedInClientID()
	_, err := insertToken(ctx, q, id, newSecret(subject.Kind, id), subject, name, &expiresAt)
	return id, err
}

// SetTokenExpiry changes the expiry time of the token id.
func SetTokenExpiry(ctx context.Context, q db.Querier, id ids.UUID, expiresAt time.Time) error {
	_, err := q.Exec(ctx, `UPDATE tokens SET expires_at = $2 WHERE id = $1`, id, expiresAt)
	return err
}

// AuthenticateClient is Authenticate for a signed-in client. The caller must have verified an access token for tokenID.
func (s *Authenticator) AuthenticateClient(ctx context.Context, tokenID ids.UUID) (access.Actor, error) {
	return s.queryActor(ctx, selectActorSQL+`t.id = $1`, tokenID, []access.TokenKind{access.GatewayToken})
}
