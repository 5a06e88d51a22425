package mcpconfig

import (
	"testing"

	"toolgate/internal/platform/redact"

	"github.com/stretchr/testify/assert"
)

func TestIsPlainSetting(t *testing.T) {
	for name, value := range map[string]string{"LOG_LEVEL": "info", "VERBOSITY": "loud", "MCP_LOG": "debug", "RETRIES": "3", "DATA_DIR": "/srv/data"} {
		assert.True(t, redact.IsPlainSetting(name, value), "%s=%s", name, value)
	}
	for name, value := range map[string]string{
		"API_KEY": "info", "DB_PW": "debug", "PIN": "123", "TOKEN": "1", "ACCOUNT": "hunter2", "REGION": "a1b2c3d4e5f6g7h8i9", "DB_URL": "https://a:b@db.example",
		"TOPIC_URL": "https://push.example/topic",
	} {
		assert.False(t, redact.IsPlainSetting(name, value), "%s=%s", name, value)
	}
}
