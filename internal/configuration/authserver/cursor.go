package authserver

import (
	"context"
	"slices"

	"toolgate/internal/platform/db"
)

// Cursor's redirect URI is http://localhost:8787/callback, which is also Toolgate's default port. If Cursor listens on ::1, the browser
// usually reaches it there. Otherwise the browser reaches Toolgate, which passes the response on to Cursor's private-use URI.
const (
	CursorCallbackPath = "/callback"
	CursorAppURI       = "cursor://anysphere.cursor-mcp/oauth/callback"
)

// HasCursorAppURI reports whether code was issued to a client that has registered CursorAppURI.
// No other private-use URI is a fallback: the consent page did not show it, and some schemes open a web address.
func (s *Service) HasCursorAppURI(ctx context.Context, code string) (bool, error) {
	clientIDs, err := db.QueryValues[string](ctx, s.Pool, `SELECT client_id FROM authorization_codes WHERE hash = $1 AND expires_at > now()`, s.hashCode(code))
	if err != nil || len(clientIDs) == 0 {
		return false, err
	}
	client, err := s.findClient(ctx, clientIDs[0])
	return slices.Contains(client.RedirectURIs, CursorAppURI), err
}

// isCodeRedirectURI reports whether a token request's redirect_uri, which is optional in OAuth 2.1, fits the one that the code was issued for.
func isCodeRedirectURI(issuedFor, requested string) bool {
	uri := parseRedirectURI(issuedFor)
	return requested == "" || requested == issuedFor || requested == CursorAppURI && uri != nil && isLoopbackURI(uri) && uri.Path == CursorCallbackPath
}
