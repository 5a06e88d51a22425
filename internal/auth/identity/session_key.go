package identity

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"strings"

	"toolgate/internal/platform/ids"
)

// The token of a bound session is this prefix and the hash of the session's key. The token alone therefore does not reveal the key.
const boundSessionPrefix = "pcp_bound_"

func deriveBoundToken(sessionKey string) string {
	return boundSessionPrefix + hex.EncodeToString(hashToken(sessionKey)[:24])
}

// BindSession replaces the token of the new browser session sessionID with one that is derived from a random key, and returns both.
func (s *Authenticator) BindSession(ctx context.Context, sessionID ids.UUID) (token, sessionKey string, err error) {
	sessionKey = rand.Text()
	token = deriveBoundToken(sessionKey)
	_, err = s.Pool.Exec(ctx, `UPDATE tokens SET hash = $2 WHERE id = $1 AND kind = 'browser'`, sessionID, hashToken(token))
	return token, sessionKey, err
}

// IsBoundSession reports whether token has the form that BindSession returns.
func IsBoundSession(token string) bool { return strings.HasPrefix(token, boundSessionPrefix) }

// MatchesSessionKey reports whether BindSession derived token from sessionKey.
func MatchesSessionKey(token, sessionKey string) bool {
	return subtle.ConstantTimeCompare([]byte(token), []byte(deriveBoundToken(sessionKey))) == 1
}
