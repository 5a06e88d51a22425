package gateway

import (
	"context"
	"crypto/sha256"
	"time"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// PendingRequest identifies an MCP request by the values that its client sends with notifications/cancelled.
type PendingRequest struct {
	TokenID              ids.UUID
	SessionID, RequestID string
}

// GetKey returns a fixed-size key for the request.
func (r PendingRequest) GetKey() []byte {
	sum := sha256.Sum256([]byte(string(r.TokenID) + r.SessionID + "\n" + r.RequestID))
	return sum[:]
}

// SavePendingRequest records that r waits for an invocation, for at most timeout.
func (s *Service) SavePendingRequest(ctx context.Context, r PendingRequest, invocationID string, timeout time.Duration) error {
	_, err := s.Pool.Exec(ctx, `
		INSERT INTO waiting_mcp_requests (request_key, invocation_id, waits_until) VALUES ($1, $2, now() + $3::interval)
		ON CONFLICT (request_key) DO UPDATE SET invocation_id = $2, waits_until = excluded.waits_until`, r.GetKey(), invocationID, timeout)
	return err
}

// HasPendingRequest reports whether a request in any process is waiting for an invocation.
func (s *Service) HasPendingRequest(ctx context.Context, invocationID string) (bool, error) {
	return db.QueryValue[bool](ctx, s.Pool, `SELECT EXISTS (SELECT FROM waiting_mcp_requests WHERE invocation_id = $1 AND waits_until > now())`, invocationID)
}

// DeletePendingRequest deletes r's record, and returns the ID of the invocation that it was waiting for, or "".
func (s *Service) DeletePendingRequest(ctx context.Context, r PendingRequest) (invocationID string, err error) {
	return db.QueryValue[string](ctx, s.Pool, `
		WITH deleted AS (DELETE FROM waiting_mcp_requests WHERE request_key = $1 RETURNING invocation_id)
		SELECT coalesce((SELECT invocation_id FROM deleted), '')`, r.GetKey())
}
