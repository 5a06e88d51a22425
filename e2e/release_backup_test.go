package e2e

import (
	"encoding/json/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// releasesDir has a directory for each released commit, with a backup that the commit wrote and its releaseState.
const releasesDir = "testdata/releases"

func listReleases(t *testing.T) (commits []string) {
	t.Helper()
	entries, err := os.ReadDir(releasesDir)
	require.NoError(t, err)
	require.NotEmpty(t, entries)
	for _, entry := range entries {
		commits = append(commits, entry.Name())
	}
	return commits
}

// serveReleaseProvider serves newReleaseProvider at providerURL, which the connections in a backup reference.
func serveReleaseProvider(t *testing.T, providerURL string) *fakeUpstream {
	t.Helper()
	address, err := url.Parse(providerURL)
	require.NoError(t, err)
	var listener net.Listener
	waitUntil(t, address.Host+" was free", func() bool {
		listener, err = net.Listen("tcp", address.Host)
		return err == nil
	})
	provider := newFakeUpstream(t, newReleaseProvider(t))
	fixedPortServer := &httptest.Server{Listener: listener, Config: &http.Server{Handler: provider.Config.Handler}}
	fixedPortServer.Start()
	t.Cleanup(fixedPortServer.Close)
	provider.URL = providerURL
	return provider
}

func TestEveryReleasedBackupRestores(t *testing.T) {
	t.Parallel()
	for _, commit := range listReleases(t) {
		t.Run(commit, func(t *testing.T) {
			text, err := os.ReadFile(filepath.Join(releasesDir, commit, "state.json"))
			require.NoError(t, err)
			var state releaseState
			require.NoError(t, json.Unmarshal(text, &state))
			provider := serveReleaseProvider(t, state.ProviderURL)

			s, _ := startRestoredServer(t, filepath.Join(releasesDir, commit, "backup"), state.MasterKey)
			state.requireIntact(t, s, provider)
		})
	}
}
