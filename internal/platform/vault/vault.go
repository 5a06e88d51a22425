// Package vault provides authenticated encryption and keyed hashes, so that a database dump alone reveals no secret and allows no offline guessing.
package vault

import (
	"crypto/cipher"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json/jsontext"
	"errors"
	"fmt"

	"golang.org/x/crypto/chacha20poly1305"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// sealFormat is the first byte of every sealed value. Format 1 is XChaCha20-Poly1305, whose 192-bit
// nonces can be random for any number of values under one key.
const sealFormat = 1

// ErrUnreadable is wrapped by every error of Unseal.
var ErrUnreadable = errors.New("the stored value cannot be decrypted")

// Keys are the working keys. The master key only wraps them, so rotating it changes no sealed value or hash.
type Keys struct {
	aead    cipher.AEAD
	hmacKey []byte
}

func newAEAD(key []byte) cipher.AEAD {
	aead, err := chacha20poly1305.NewX(key)
	if err != nil {
		panic(err) // only for a key of the wrong length
	}
	return aead
}

// Seal encrypts plaintext and binds it to aad, such as a row's ID and column name, so that a copy in another row fails to decrypt.
func (k *Keys) Seal(aad string, plaintext []byte) []byte {
	headerLength := 1 + k.aead.NonceSize()
	sealed := make([]byte, headerLength, headerLength+len(plaintext)+k.aead.Overhead())
	sealed[0] = sealFormat
	_, _ = rand.Read(sealed[1:]) // never fails
	return k.aead.Seal(sealed, sealed[1:], plaintext, []byte(aad))
}

// Unseal decrypts the output of Seal. aad must be the same.
func (k *Keys) Unseal(aad string, sealed []byte) ([]byte, error) {
	headerLength := 1 + k.aead.NonceSize()
	if len(sealed) < headerLength || sealed[0] != sealFormat {
		return nil, fmt.Errorf("unseal %s: %w: not a sealed value", aad, ErrUnreadable)
	}
	plaintext, err := k.aead.Open(nil, sealed[1:headerLength], sealed[headerLength:], []byte(aad))
	if err != nil {
		return nil, fmt.Errorf("unseal %s: %w: %w", aad, ErrUnreadable, err)
	}
	return plaintext, nil
}

// Hash returns the HMAC-SHA256 of parts, in hex. Each part is length-prefixed, so different lists never have the same input.
func (k *Keys) Hash(parts ...[]byte) string {
	mac := hmac.New(sha256.New, k.hmacKey)
	for _, part := range parts {
		mac.Write(binary.BigEndian.AppendUint64(nil, uint64(len(part))))
		mac.Write(part)
	}
	return hex.EncodeToString(mac.Sum(nil))
}

// HashStrings is Hash for strings.
func (k *Keys) HashStrings(parts ...string) string {
	raw := make([][]byte, len(parts))
	for i, part := range parts {
		raw[i] = []byte(part)
	}
	return k.Hash(raw...)
}

// HashArguments hashes the canonical form of arguments. It includes companyID, so that one
// company cannot test guesses against another's hashes.
func (k *Keys) HashArguments(companyID ids.UUID, arguments jsontext.Value) (string, error) {
	canonical, err := jsonapi.Canonicalize(arguments)
	if err != nil {
		return "", err
	}
	return k.Hash([]byte("arguments"), []byte(companyID), canonical), nil
}
