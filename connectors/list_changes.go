package connectors

import (
	"context"

	"toolgate/internal/platform/ids"
)

// ListChangeSource is an Upstream that can report changes of its tool, prompt and resource lists while no call is in flight.
type ListChangeSource interface {
	// DeclaresListChanged reports whether the latest handshake in this process declared listChanged. It does no I/O.
	DeclaresListChanged() bool
	// ListenForChanges calls onChange for each list_changed notification, until ctx is done or the upstream fails.
	// It returns nil if the upstream has no stream for notifications.
	ListenForChanges(ctx context.Context, credential Credential, onChange func()) error
}

// ListChangeObserver receives the events of a kind's ListChangeSources. Its methods must not block.
type ListChangeObserver interface {
	// StartListener is called after a handshake that declared listChanged.
	StartListener(companyID, connectionID ids.UUID)
	// RequestRefresh is called for a list_changed notification that arrives during a call.
	RequestRefresh(companyID, connectionID ids.UUID)
}
