package temporalconn_test

import (
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/temporalconn"
)

func TestServicesFileRoundTripsThroughParserAndShell(t *testing.T) {
	expected := temporalconn.Endpoints{
		DatabaseURL: "postgres:///toolgate?host=/data&user=toolgate",
		Temporal: temporalconn.Settings{
			Address: "127.0.0.1:7233", Namespace: "other", TLS: true,
			CAFile: "/it's a $(dir) `with` \\ \"quotes\"'\nand a second line/ca.pem",
		},
	}
	dir := t.TempDir()
	file := filepath.Join(dir, temporalconn.ServicesFile)
	require.NoError(t, os.WriteFile(file, []byte(expected.FormatShellExports()), 0o600))

	actual, err := temporalconn.ReadEndpoints(dir)
	require.NoError(t, err)
	assert.Equal(t, expected, actual)

	out, err := exec.Command("sh", "-c", `. "$0" && printenv TOOLGATE_TEMPORAL_TLS_CA`, file).Output()
	require.NoError(t, err)
	assert.Equal(t, expected.Temporal.CAFile+"\n", string(out))
}

func TestAPIKeyEnablesTLS(t *testing.T) {
	plain, err := temporalconn.Settings{}.BuildClientOptions(slog.Default())
	require.NoError(t, err)
	assert.Nil(t, plain.ConnectionOptions.TLS)

	withAPIKey, err := temporalconn.Settings{APIKey: "key"}.BuildClientOptions(slog.Default())
	require.NoError(t, err)
	assert.NotNil(t, withAPIKey.ConnectionOptions.TLS)
	assert.NotNil(t, withAPIKey.Credentials)
}

func TestInvalidTLSSettingErrorNamesFlag(t *testing.T) {
	for expected, settings := range map[string]temporalconn.Settings{
		"--temporal-tls-ca: open":     {CAFile: "missing.pem"},
		"contains no PEM certificate": {CAFile: os.DevNull},
		"must be given together":      {CertFile: "cert.pem"},
		"--temporal-tls-key: open":    {CertFile: "missing.pem", KeyFile: "missing.pem"},
	} {
		_, err := settings.BuildClientOptions(slog.Default())
		assert.ErrorContains(t, err, expected)
	}
}
