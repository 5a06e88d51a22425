package server

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/temporalconn"
)

func parseConfig(t *testing.T, commandLine string) *Config {
	t.Setenv("PAPERCLIP_PUBLIC_URL", "")
	t.Setenv("TOOLGATE_OIDC_CLIENT_SECRET", "")
	cfg, flags := NewConfig("127.0.0.1:0"), pflag.NewFlagSet("", pflag.ContinueOnError)
	cfg.RegisterFlags(flags)
	require.NoError(t, flags.Parse(strings.Fields(commandLine)))
	return cfg
}

// `toolgate demo` registers no flags, so a default that only a flag sets would not apply to it.
func TestNewConfigHasSameDefaultsAsFlags(t *testing.T) {
	assert.Equal(t, parseConfig(t, ""), NewConfig("127.0.0.1:0"))
}

func TestSandboxHasNoLandlockABILimitWithoutFlags(t *testing.T) {
	cfg := NewConfig("127.0.0.1:0")
	cfg.Backend.DataDir = t.TempDir()
	stdioSandbox, err := configureSandbox(t.Context(), cfg)
	require.NoError(t, err)
	assert.Nil(t, stdioSandbox.Protection.MaxLandlockABI)
}

// fakeListener reports an address without binding it.
type fakeListener struct {
	net.Listener
	address string
}

func (l fakeListener) Addr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(l.address))
}

func TestSiteIsLocalOnlyIfListenerAndPublicURLAreLoopback(t *testing.T) {
	for _, test := range []struct {
		listenAddress, commandLine, expectedRedirectBase string
		expectedLocal                                    bool
	}{
		{"127.0.0.1:80", "", "http://127.0.0.1:80", true},
		{"127.0.0.1:80", "--public-url http://localhost/", "http://localhost", true},
		{"127.0.0.1:80", "--public-url https://tools.example.com", "https://tools.example.com", false},
		{"0.0.0.0:80", "", "", false},
	} {
		actual, err := parseConfig(t, test.commandLine).buildSite(fakeListener{address: test.listenAddress})
		require.NoError(t, err)
		assert.Equal(t, test.expectedLocal, actual.egress.Local, "%+v", test)
		assert.Equal(t, test.expectedRedirectBase, actual.redirectBase, "%+v", test)
	}
}

func TestInvalidFlagsFailBeforeEmbeddedServersStart(t *testing.T) {
	errStartEmbedded := errors.New("StartEmbedded was called")
	for commandLine, expected := range map[string]string{
		"":                                   errStartEmbedded.Error(),
		"--max-calls 0":                      "at least 1",
		"--max-open-runs-per-caller 0":       "--max-open-runs-per-caller",
		"--oidc-client-id client":            "--oidc-issuer",
		"--tls-cert cert.pem":                "--tls-key",
		"--public-url https://example.com/a": "--public-url",
		"--database-url postgres:///ledger":  "--temporal-address",
	} {
		cfg := parseConfig(t, commandLine)
		cfg.Backend.StartEmbedded = func(context.Context, temporalconn.EmbeddedOptions, *slog.Logger) (temporalconn.Servers, error) {
			return temporalconn.Servers{}, errStartEmbedded
		}
		_, err := Start(t.Context(), cfg, io.Discard, slog.New(slog.DiscardHandler))
		assert.ErrorContains(t, err, expected, commandLine)
	}
}
