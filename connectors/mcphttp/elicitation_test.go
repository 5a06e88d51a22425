package mcphttp

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/connectors/mcpwire"
)

func TestFailingStandaloneStreamIsNotOpenedForEveryCall(t *testing.T) {
	var getCount atomic.Int64
	f := newFixture(t, newTestKind(smallLimits), newLegacyServer(func(w http.ResponseWriter, r *http.Request, m mcpwire.Message) {
		if r.Method == http.MethodGet {
			getCount.Add(1)
			http.Error(w, "Internal Server Error", http.StatusInternalServerError)
			return
		}
		writeResult(w, m, `{"content":[]}`)
	}), `,"sessionScope":"shared"`)
	const callCount = 20
	for range callCount {
		f.requireSuccess(testCall)
	}
	assert.GreaterOrEqual(t, getCount.Load(), int64(maxStandaloneFailures))
	assert.Less(t, getCount.Load(), int64(callCount/2))
}
