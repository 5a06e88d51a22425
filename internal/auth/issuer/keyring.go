package issuer

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"golang.org/x/sync/singleflight"

	"toolgate/internal/platform/apierror"
)

const (
	// refreshAge is the age at which a lookup triggers a background refresh of the keys.
	refreshAge = 5 * time.Minute
	// maxKeyAge is how long cached keys stay usable while the issuer is unreachable.
	maxKeyAge = time.Hour
	// minFetchInterval rate-limits the fetches that tokens with unknown key IDs trigger.
	minFetchInterval = 5 * time.Second
)

var errUnavailable = apierror.New(apierror.KindUnavailable, "issuer_unavailable",
	"The keys of the gateway's issuer could not be fetched. The server's log has the cause").WithRetryAfter(minFetchInterval)

// Keyring caches issuers' public keys in memory. It fetches only from a gateway's configured issuer, never from a token's iss claim.
type Keyring struct {
	Fetch func(ctx context.Context, issuer string) ([]jose.JSONWebKey, error)
	Log   *slog.Logger

	sets    sync.Map // maps an issuer URL to its keySet
	fetches singleflight.Group
}

type keySet struct {
	keys                   []jose.JSONWebKey
	fetchedAt, attemptedAt time.Time
}

// filterByKeyID returns the keys with keyID, or all keys if keyID is empty. It returns none after maxKeyAge.
func (s keySet) filterByKeyID(keyID string) []jose.JSONWebKey {
	if time.Since(s.fetchedAt) > maxKeyAge {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.keys), func(key jose.JSONWebKey) bool { return keyID != "" && key.KeyID != keyID })
}

func (k *Keyring) getCachedSet(issuer string) keySet {
	stored, _ := k.sets.Load(issuer)
	set, _ := stored.(keySet)
	return set
}

// getKeys returns the issuer's keys that match keyID. It blocks on a fetch only if no cached key matches.
func (k *Keyring) getKeys(ctx context.Context, issuer, keyID string) ([]jose.JSONWebKey, error) {
	set := k.getCachedSet(issuer)
	if keys := set.filterByKeyID(keyID); len(keys) > 0 {
		if time.Since(set.fetchedAt) > refreshAge {
			k.refresh(issuer)
		}
		return keys, nil
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-k.refresh(issuer):
	}
	set = k.getCachedSet(issuer)
	keys := set.filterByKeyID(keyID)
	if len(keys) == 0 && set.attemptedAt.After(set.fetchedAt) {
		return nil, errUnavailable
	}
	return keys, nil
}

func (k *Keyring) refresh(issuer string) <-chan singleflight.Result {
	return k.fetches.DoChan(issuer, func() (any, error) {
		set := k.getCachedSet(issuer)
		if time.Since(set.attemptedAt) < minFetchInterval {
			return nil, nil
		}
		keys, err := k.Fetch(context.Background(), issuer)
		if set.attemptedAt = time.Now(); err == nil {
			set.keys, set.fetchedAt = keys, set.attemptedAt
		} else {
			k.Log.Warn("issuer's keys not fetched", "issuer", issuer, "error", err)
		}
		k.sets.Store(issuer, set)
		return nil, nil
	})
}
