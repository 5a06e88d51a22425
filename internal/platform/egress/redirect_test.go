package egress

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGetWithRedirectsFollowsBoundedChain(t *testing.T) {
	document := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "application/json", r.Header.Get("Accept"))
	}))
	defer document.Close()
	mux := http.NewServeMux()
	mux.Handle("/moved", http.RedirectHandler(document.URL+"/final", http.StatusFound))
	mux.Handle("/loop", http.RedirectHandler("/loop?token=secret", http.StatusPermanentRedirect))
	server := httptest.NewServer(mux)
	defer server.Close()
	client := NewClient(Rules{Local: true})

	resp, err := client.GetWithRedirects(t.Context(), server.URL+"/moved", http.Header{"Accept": {"application/json"}})
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	assert.Equal(t, document.URL+"/final", resp.Request.URL.String())

	_, err = client.GetWithRedirects(t.Context(), server.URL+"/loop", nil) //nolint:bodyclose // an error has no response
	require.ErrorContains(t, err, "the limit is 5 redirects")
	assert.NotContains(t, err.Error(), "secret")
}

func TestCheckRedirectRejectsDowngradeAndUserInfo(t *testing.T) {
	for location, isRejected := range map[string]bool{"https://b.test": false, "http://a.test": true, "file:///a": true, "https://user@a.test": true} {
		parsed, err := url.Parse(location)
		require.NoError(t, err)
		assert.Equal(t, isRejected, CheckRedirect(&url.URL{Scheme: "https", Host: "a.test"}, parsed, 0) != "", location)
	}
}
