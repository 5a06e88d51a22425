package gateway

import (
	"context"
	"encoding/hex"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/pubsub"
)

const (
	logLevelsKey = "log-levels"
	// maxLogLevels bounds the sessions whose level is stored. The least recently used one is evicted.
	maxLogLevels = 10_000
)

// LogLevels stores the level that each MCP session has set with logging/setLevel.
// Every running process has a copy in memory, so that a call reads its level without a query.
type LogLevels struct {
	hub    *pubsub.Hub
	levels *lru.Cache[string, string]
}

// NewLogLevels returns an empty LogLevels.
func NewLogLevels(hub *pubsub.Hub) *LogLevels {
	levels, _ := lru.New[string, string](maxLogLevels) // fails only for a size below 1
	return &LogLevels{hub: hub, levels: levels}
}

// SetLevel stores a session's level in this process, and sends it to the others.
func (l *LogLevels) SetLevel(tokenID ids.UUID, sessionID, level string) {
	key := getSessionKey(tokenID, sessionID)
	l.levels.Add(key, level)
	l.hub.PublishRemote(logLevelsKey, key+":"+level)
}

// GetLevel returns a session's level, or "" if it has set none.
func (l *LogLevels) GetLevel(tokenID ids.UUID, sessionID string) string {
	if l.levels.Len() == 0 {
		return ""
	}
	level, _ := l.levels.Get(getSessionKey(tokenID, sessionID))
	return level
}

// ReceiveUpdates stores the levels that are set in other processes, until ctx is done.
func (l *LogLevels) ReceiveUpdates(ctx context.Context) {
	updates := l.hub.WatchBuffered(1024, logLevelsKey)
	defer updates.Close()
	for {
		select {
		case <-ctx.Done():
			return
		case update := <-updates.C:
			if text, ok := update.(string); ok {
				key, level, _ := strings.Cut(text, ":")
				l.levels.Add(key, level)
			}
		}
	}
}

func getSessionKey(tokenID ids.UUID, sessionID string) string {
	return hex.EncodeToString(PendingRequest{TokenID: tokenID, SessionID: sessionID}.GetKey()[:16])
}
