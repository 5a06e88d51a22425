package httpapi

import (
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const testOrigin = "https://wiki.example.test"

var (
	normalizedURLs = map[string]string{
		"HTTPS://Wiki.Example.TEST:443":         testOrigin + "/",
		testOrigin + ":0443/api/%70age#top":     testOrigin + "/api/page",
		testOrigin + "/api/two words/é/%c3%a9/": testOrigin + "/api/two%20words/%C3%A9/%C3%A9/",
		testOrigin + "/api/a%3fb/100%25/a..b?":  testOrigin + "/api/a%3Fb/100%25/a..b",
		testOrigin + "/api?q=a+b%26%61 /../[]%": testOrigin + "/api?q=a+b%26a%20/../[]%25",
		"http://[0:0::1]:8080/a(b),c":           "http://[::1]:8080/a(b),c",
	}
	unsafeURLs = []string{
		"", "/api", "//wiki.example.test/api", "ftp://wiki.example.test/api", "https:wiki.example.test/api", "https://wíki.example.test/api",
		testOrigin + "@other.test/api", "https://u:p@wiki.example.test/api", "https://@wiki.example.test/api", testOrigin + `\@other.test/api`,
		testOrigin + ":99999/api", testOrigin + "/api/../admin", testOrigin + "/api/./x", testOrigin + "/api/..", testOrigin + "/api/%2e%2E/admin", testOrigin + "/api/.%2e/admin",
		testOrigin + "/api/%252e%252e/admin", testOrigin + "/api/%2525252e%2525252e/admin", testOrigin + "/api/..%2fadmin", testOrigin + "/api/a%2Fb", testOrigin + "/api/a%2Fb c",
		testOrigin + "/api/a%252Fb%25", testOrigin + `/api/..\admin`, testOrigin + "/api/%5cadmin", testOrigin + "/api/..;/admin", testOrigin + "/api/..%3Bx/admin", testOrigin + "/api;x/y",
		testOrigin + "/api/..%20/admin", testOrigin + "/api//x", testOrigin + "/api/%00", testOrigin + "/api/a\r\nb", testOrigin + "/api/%c0%ae%c0%ae/admin", testOrigin + "/api/．．/admin",
		testOrigin + "/api/a／b", testOrigin + "/api/%zz", testOrigin + "/api?%5Fmethod=DELETE",
	}
	disallowedURLs = []string{
		testOrigin + "/", testOrigin + "/apix", testOrigin + "/API", testOrigin + "/admin?/api/", testOrigin + ".other.test/api", testOrigin + "./api", testOrigin + ":8443/api",
		"http://wiki.example.test/api", "https://other.test/wiki.example.test/api", "https://all.test.other.test/", "https://all.test:444/",
	}
)

func TestNormalizeURL(t *testing.T) {
	for input, expected := range normalizedURLs {
		actual, err := normalizeURL(input)
		require.NoError(t, err, input)
		assert.Equal(t, expected, actual)
	}
	for _, input := range append(unsafeURLs, testOrigin+"/"+strings.Repeat("a", maxURLBytes)) {
		_, err := normalizeURL(input)
		assert.Error(t, err, input)
	}
}

func TestAllowlistMatchesWholeSegments(t *testing.T) {
	allow := allowlist{testOrigin + "/api", "https://all.test"}
	for _, target := range []string{testOrigin + "/api", testOrigin + "/api/", testOrigin + "/api?x=1", testOrigin + "/api/page/42", "https://all.test/"} {
		assert.NoError(t, allow.checkURL(target), target)
	}
	for _, target := range append(disallowedURLs, unsafeURLs...) {
		assert.Error(t, allow.checkURL(target), target)
	}
}

func FuzzAllowlist(f *testing.F) {
	for input := range normalizedURLs {
		f.Add(input)
	}
	for _, input := range append(disallowedURLs, unsafeURLs...) {
		f.Add(input)
	}
	f.Fuzz(func(t *testing.T, input string) {
		normalized, err := normalizeURL(input)
		if err != nil {
			return
		}
		renormalized, err := normalizeURL(normalized)
		require.NoError(t, err)
		require.Equal(t, normalized, renormalized)
		req, err := http.NewRequest("GET", normalized, nil) // only inspected, never sent
		require.NoError(t, err)
		require.Equal(t, normalized, req.URL.Scheme+"://"+req.Host+req.URL.RequestURI(), "the validated URL must equal the URL on the wire")
		if (allowlist{testOrigin + "/api"}).checkURL(normalized) == nil {
			require.Equal(t, "wiki.example.test", req.URL.Host)
			resolved := path.Clean(strings.ReplaceAll(req.URL.Path, `\`, "/"))
			require.True(t, strings.HasPrefix(resolved+"/", "/api/"), resolved)
		}
	})
}
