package vault_test

import (
	"bytes"
	"encoding/json/jsontext"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestSealAuthenticatesDataAndHashesAreKeyed(t *testing.T) {
	keys := testdb.OpenKeys(t, testdb.NewPool(t))
	sealed := keys.Seal("aad", []byte("canary"))
	assert.NotContains(t, string(sealed), "canary")
	assert.NotEqual(t, sealed, keys.Seal("aad", []byte("canary")))
	plaintext, err := keys.Unseal("aad", sealed)
	require.NoError(t, err)
	assert.Equal(t, "canary", string(plaintext))

	_, err = keys.Unseal("other aad", sealed)
	assert.Error(t, err)
	for i := range sealed {
		changed := bytes.Clone(sealed)
		changed[i] ^= 1
		_, err = keys.Unseal("aad", changed)
		assert.Error(t, err, "byte %d changed", i)
		_, err = keys.Unseal("aad", sealed[:i])
		assert.Error(t, err, "truncated to %d bytes", i)
	}

	assert.NotEqual(t, keys.HashStrings("ab", "c"), keys.HashStrings("a", "bc"))
	assert.NotEqual(t, keys.HashStrings("a"), testdb.OpenKeys(t, testdb.NewPool(t)).HashStrings("a"), "each ledger has its own keys")
	company := ids.New()
	hash := func(company ids.UUID, arguments string) string {
		sum, err := keys.HashArguments(company, jsontext.Value(arguments))
		require.NoError(t, err)
		return sum
	}
	assert.Equal(t, hash(company, `{"a":1,"b":2}`), hash(company, `{"b": 2, "a": 1}`))
	assert.NotEqual(t, hash(company, `{"a":9007199254740993}`), hash(company, `{"a":9007199254740992}`))
	assert.NotEqual(t, hash(company, `{}`), hash(ids.New(), `{}`))
}

// listAcceptedKeys runs operation concurrently for each key, and returns the keys for which it succeeded. Any error must be ErrWrongMasterKey.
func listAcceptedKeys(t *testing.T, keys []vault.MasterKey, operation func(vault.MasterKey) error) (accepted []vault.MasterKey) {
	errs := make([]error, len(keys))
	var operations sync.WaitGroup
	for i, key := range keys {
		operations.Go(func() { errs[i] = operation(key) })
	}
	operations.Wait()
	for i, err := range errs {
		if err == nil {
			accepted = append(accepted, keys[i])
		} else {
			assert.ErrorIs(t, err, vault.ErrWrongMasterKey)
		}
	}
	return accepted
}

func TestConcurrentRotationLeavesOneMasterKeyAndSameWorkingKeys(t *testing.T) {
	pool, ctx := testdb.NewPool(t), t.Context()
	masters := []vault.MasterKey{{1}, {2}, {3}, {4}, {5}, {6}}
	open := func(key vault.MasterKey) error { _, err := vault.Open(ctx, pool, key); return err }
	first := listAcceptedKeys(t, masters, open)
	require.Len(t, first, 1)
	before, err := vault.Open(ctx, pool, first[0])
	require.NoError(t, err)

	assert.ErrorIs(t, vault.AddMasterKey(ctx, pool, vault.MasterKey{9}, vault.MasterKey{9}), vault.ErrWrongMasterKey)
	for _, next := range masters {
		require.NoError(t, vault.AddMasterKey(ctx, pool, first[0], next))
	}
	assert.Equal(t, masters, listAcceptedKeys(t, masters, open))
	var storedKeys []vault.MasterKey
	retire := func(key vault.MasterKey) error {
		_, err := vault.RetireOtherMasterKeys(ctx, pool, key, func() error { storedKeys = append(storedKeys, key); return nil })
		return err
	}
	assert.ErrorContains(t, retire(masters[0]), masters[5].GetID()+" was added after", "the old key must not retire the new one")
	_, err = vault.RetireOtherMasterKeys(ctx, pool, masters[5], func() error { return os.ErrPermission })
	assert.ErrorIs(t, err, os.ErrPermission)
	assert.Equal(t, masters, listAcceptedKeys(t, masters, open), "no key may be retired if store fails")

	require.NoError(t, vault.AddMasterKey(ctx, pool, masters[0], masters[0]))
	require.NoError(t, retire(masters[0]))
	assert.ErrorIs(t, retire(masters[5]), vault.ErrWrongMasterKey)
	require.Equal(t, masters[:1], storedKeys, "retiring with a retired key must not call store")
	assert.Equal(t, storedKeys, listAcceptedKeys(t, masters, open))

	after, err := vault.Open(ctx, pool, storedKeys[0])
	require.NoError(t, err)
	assert.Equal(t, before.HashStrings("a"), after.HashStrings("a"))
	_, err = after.Unseal("aad", before.Seal("aad", nil))
	assert.NoError(t, err)
}

func TestLoadMasterKeyCreatesFileOnlyForEmptyDatabase(t *testing.T) {
	pool, path := testdb.NewPool(t), filepath.Join(t.TempDir(), "master.key")
	created, err := vault.LoadMasterKey(t.Context(), pool, path)
	require.NoError(t, err)
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	line := strings.TrimSpace(string(text))
	for _, saved := range []string{line, line + "\r\n", "\ufeff" + line + "\n\n"} {
		read, err := vault.ParseMasterKey(saved)
		require.NoError(t, err)
		assert.Equal(t, created, read)
	}
	for _, malformed := range []string{"", line[4:], line + line, "not base64"} {
		_, err := vault.ParseMasterKey(malformed)
		assert.ErrorContains(t, err, "32 bytes in base64")
	}

	testdb.OpenKeys(t, pool)
	require.NoError(t, os.Remove(path))
	_, err = vault.LoadMasterKey(t.Context(), pool, path)
	assert.ErrorContains(t, err, "the master key is missing")
	assert.NoFileExists(t, path)
}
