package route

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/platform/limits"
)

func TestDisconnectedClientLeavesAuthenticationQueue(t *testing.T) {
	guard := &Guard{Database: limits.NewCircuitBreaker("test", func(context.Context) error { return nil }, slog.Default()), Limits: limits.NewDefault()}
	guard.Mount(gin.New(), nil)
	release, bodies := make(chan struct{}), make(chan string, permitsPerShard+2)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, httpRequest *http.Request) {
		c, _ := gin.CreateTestContext(w)
		c.Request = httpRequest
		r := &Request{Gin: c, guard: guard}
		r.installMeters()
		if r.AuthenticateWith(func(context.Context) (access.Actor, error) { <-release; return access.Actor{}, nil }) == nil {
			body, _ := io.ReadAll(r.Gin.Request.Body)
			bodies <- string(body)
		}
	}))
	defer server.Close()
	releaseAll := sync.OnceFunc(func() { close(release) })
	defer releaseAll()

	var clients sync.WaitGroup
	startRequest := func(ctx context.Context, body string) {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, strings.NewReader(body))
		require.NoError(t, err)
		clients.Go(func() {
			if response, err := server.Client().Do(request); err == nil {
				_ = response.Body.Close()
			}
		})
	}
	waitForQueueLength := func(expected int) {
		require.Eventually(t, func() bool { return guard.authLimiter.getShard("").queueLength.Load() == int64(expected) }, time.Minute, time.Millisecond)
	}
	for i := range permitsPerShard + 1 {
		startRequest(t.Context(), "connected")
		waitForQueueLength(i + 1)
	}
	ctx, disconnect := context.WithCancel(t.Context())
	startRequest(ctx, "disconnected")
	waitForQueueLength(permitsPerShard + 2)
	disconnect()
	waitForQueueLength(permitsPerShard + 1)

	releaseAll()
	clients.Wait()
	require.Len(t, bodies, permitsPerShard+1)
	for range permitsPerShard + 1 {
		assert.Equal(t, "connected", <-bodies)
	}
}
