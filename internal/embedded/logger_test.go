package embedded

import (
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	serverlog "go.temporal.io/server/common/log"
)

func TestStallIsNotLoggedAsWorkflowPanic(t *testing.T) {
	var output strings.Builder
	workerLogger := serverlog.NewSdkLogger(&serverLogger{log: slog.New(slog.NewTextHandler(&output, nil))})
	workerLogger.Error("Workflow panic", "Error", errors.New("[TMPRL1101] Potential deadlock detected"))
	assert.Empty(t, output.String())
	workerLogger.Error("Workflow panic", "Error", errors.New("index out of range"))
	assert.Contains(t, output.String(), "index out of range")
}
