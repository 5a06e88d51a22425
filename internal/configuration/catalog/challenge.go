package catalog

import (
	"context"
	"strings"
	"time"

	"toolgate/connectors"
)

// ChallengeAdvice names the settings that fix an HTTP 401 from an MCP server to which Toolgate sends no OAuth token.
const ChallengeAdvice = "If the server uses OAuth, set the connection's authKind to oauth and sign in. Otherwise give the connection a valid credential"

// challengeWriteTimeout bounds the delay that recording a challenge adds before the call's outcome is committed.
const challengeWriteTimeout = 2 * time.Second

// HandleRejection returns the failure to report for a call that was sent as account. The failed request is not resent.
// An MCP server may list its tools without a credential, so a health check does not detect its HTTP 401. That is recorded for an alert.
func (s *Credentials) HandleRejection(ctx context.Context, account *ProviderAccount, sent connectors.Credential, failure *connectors.Failure) *connectors.Failure {
	if account.OAuth != nil || !account.isRemoteMCP || !failure.CredentialRejected {
		return s.renewRejectedToken(ctx, account, sent, failure)
	}
	ctx, cancel := context.WithTimeout(ctx, challengeWriteTimeout)
	defer cancel()
	// If the update fails or skips a locked row, the next rejected call raises the alert.
	_, _ = s.pool.Exec(ctx, `
		UPDATE connection_grants SET challenged_at = now()
		WHERE id = (SELECT id FROM connection_grants WHERE id = $1 FOR NO KEY UPDATE SKIP LOCKED)`, account.ID)
	reported := *failure
	reported.Message = strings.TrimSuffix(failure.Message, ".") + ". " + ChallengeAdvice
	return &reported
}
