package cli

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/management/sandboxedrun"
)

func TestRenewRunTokensRetriesBeforeExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		expiresAt, requestCount := time.Now().Add(sandboxedrun.TokenLifetime), 0
		renewRunTokens(ctx, func(ctx context.Context) error {
			if requestCount++; requestCount <= 3 { // the instance does not respond
				<-ctx.Done()
				return ctx.Err()
			}
			assert.True(t, time.Now().Before(expiresAt), "request %d precedes the expiry", requestCount)
			expiresAt = time.Now().Add(sandboxedrun.TokenLifetime)
			return nil
		})
		assert.True(t, time.Now().Before(expiresAt))
		assert.Less(t, requestCount, 20)
	})
}
