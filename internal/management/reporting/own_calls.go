package reporting

import (
	"context"

	"toolgate/internal/access"
)

// ListOwnCalls is ListCalls for the actor's user. It ignores in.UserID.
func (s *Service) ListOwnCalls(ctx context.Context, actor access.Actor, in CallQuery) (CallPage, error) {
	in.UserID = actor.UserID
	return s.ListCalls(ctx, actor, in)
}
