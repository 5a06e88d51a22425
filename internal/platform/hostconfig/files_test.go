package hostconfig

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func encodePEMWithBOMAndCRLF(kind string, der []byte) string {
	return "\ufeff" + strings.ReplaceAll(string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})), "\n", "\r\n")
}

func TestConcatenatedPEMFilesWithBOMAndCRLFAreParsed(t *testing.T) {
	expected := x509.NewCertPool()
	var chain string
	var keys []string
	for range 2 {
		public, private, err := ed25519.GenerateKey(nil)
		require.NoError(t, err)
		der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
		require.NoError(t, err)
		certificate, err := x509.ParseCertificate(der)
		require.NoError(t, err)
		expected.AddCert(certificate)
		key, err := x509.MarshalPKCS8PrivateKey(private)
		require.NoError(t, err)
		chain, keys = chain+encodePEMWithBOMAndCRLF("CERTIFICATE", der), append(keys, encodePEMWithBOMAndCRLF("PRIVATE KEY", key))
	}
	chainPath, keyPath := filepath.Join(t.TempDir(), "chain.pem"), filepath.Join(t.TempDir(), "key.pem")
	require.NoError(t, os.WriteFile(chainPath, []byte(chain), 0o600))
	require.NoError(t, os.WriteFile(keyPath, []byte(keys[0]), 0o600))

	pair, err := LoadKeyPair(chainPath, keyPath)
	require.NoError(t, err)
	assert.Len(t, pair.Certificate, 2)
	pool := x509.NewCertPool()
	require.NoError(t, AppendCertificates(pool, chainPath))
	assert.True(t, expected.Equal(pool))

	assert.ErrorContains(t, AppendCertificates(pool, keyPath), "contains no PEM certificate")
	_, err = LoadKeyPair(chainPath, keyPath+".absent")
	assert.ErrorIs(t, err, os.ErrNotExist)
}
