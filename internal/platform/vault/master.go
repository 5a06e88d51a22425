package vault

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/hostconfig"
)

// MasterKey wraps the working keys. It is never stored in the database.
type MasterKey [32]byte

// ErrWrongMasterKey means that the database's working keys are not wrapped with the given master key.
var ErrWrongMasterKey = errors.New("the master key is not the one that this database was sealed with: " +
	"restore the original master.key, or set TOOLGATE_MASTER_KEY to its contents")

// NewMasterKey returns a random key.
func NewMasterKey() (key MasterKey) {
	_, _ = rand.Read(key[:]) // never fails
	return key
}

// ParseMasterKey decodes a 32-byte key from base64.
func ParseMasterKey(text string) (MasterKey, error) {
	raw, err := base64.StdEncoding.DecodeString(strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")))
	if err != nil || len(raw) != len(MasterKey{}) {
		return MasterKey{}, errors.New("a master key is 32 bytes in base64, as printed by: openssl rand -base64 32")
	}
	return MasterKey(raw), nil
}

// GetID returns an identifier from which the key cannot be derived.
func (m MasterKey) GetID() string {
	return (&Keys{hmacKey: m[:]}).HashStrings("master key ID")[:16]
}

// Seal is Keys.Seal for data that must be decryptable with only the master key: the working keys, and backups.
func (m MasterKey) Seal(aad string, plaintext []byte) []byte {
	return (&Keys{aead: newAEAD(m[:])}).Seal(aad, plaintext)
}

// Unseal decrypts the output of Seal. aad must be the same.
func (m MasterKey) Unseal(aad string, sealed []byte) ([]byte, error) {
	return (&Keys{aead: newAEAD(m[:])}).Unseal(aad, sealed)
}

// Write stores the key at path, with mode 0600.
func (m MasterKey) Write(path string) error {
	return hostconfig.WritePrivateFile(path, base64.StdEncoding.EncodeToString(m[:])+"\n")
}

// LoadMasterKey reads the key file at path. If the file is missing, it creates one only if the database has no working keys yet.
func LoadMasterKey(ctx context.Context, q db.Querier, path string) (MasterKey, error) {
	key, err := ReadMasterKey(path)
	if errors.Is(err, fs.ErrNotExist) {
		return createMasterKey(ctx, q, path)
	}
	return key, err
}

// ReadMasterKey reads the key file at path.
func ReadMasterKey(path string) (MasterKey, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return MasterKey{}, err
	}
	key, err := ParseMasterKey(string(text))
	if err != nil {
		return key, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}

func createMasterKey(ctx context.Context, q db.Querier, path string) (MasterKey, error) {
	key := NewMasterKey()
	hasWorkingKeys, err := db.QueryValue[bool](ctx, q, `SELECT EXISTS (SELECT FROM vault_keys)`)
	if err != nil {
		return key, err
	}
	if hasWorkingKeys {
		return key, fmt.Errorf("the master key is missing, and this database contains data sealed with it: "+
			"restore %s, or set TOOLGATE_MASTER_KEY to its contents", path)
	}
	return key, key.Write(path)
}
