package issuer

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestKeyringHandlesRotationAndIssuerOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		published, fetches := "first", 0
		keyring := &Keyring{Log: slog.New(slog.DiscardHandler), Fetch: func(context.Context, string) ([]jose.JSONWebKey, error) {
			if fetches++; published == "" {
				return nil, errors.New("down")
			}
			return []jose.JSONWebKey{{KeyID: published}}, nil
		}}
		hasKey := func(keyID string) bool {
			keys, err := keyring.getKeys(t.Context(), "issuer", keyID)
			require.NoError(t, err)
			synctest.Wait()
			return len(keys) > 0
		}
		for range 10 {
			assert.True(t, hasKey("first"))
			assert.False(t, hasKey("unknown"))
		}
		assert.Equal(t, 1, fetches)

		published = "second"
		time.Sleep(minFetchInterval)
		assert.True(t, hasKey("second"))
		assert.False(t, hasKey("first"))

		published = "third"
		time.Sleep(refreshAge + time.Second)
		assert.True(t, hasKey("second"), "the call that triggers the refresh must not wait for it")
		assert.False(t, hasKey("second"))

		published = ""
		time.Sleep(maxKeyAge - time.Second)
		assert.True(t, hasKey("third"))
		time.Sleep(time.Minute)
		_, err := keyring.getKeys(t.Context(), "issuer", "third")
		assert.ErrorIs(t, err, errUnavailable)
	})
}
