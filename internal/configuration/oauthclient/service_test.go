package oauthclient

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
)

func TestStartRequiresPublicURL(t *testing.T) {
	_, err := (&Service{TokenStore: &TokenStore{Provider: NewProviderClient(nil, "")}}).Start(t.Context(), access.Actor{}, NewAuthorization{})
	assert.EqualError(t, err, "OAuth connections require PAPERCLIP_PUBLIC_URL or an auth public base URL")
	assert.Equal(t, apierror.KindUnprocessable, apierror.From(err).Kind)
}

func TestReturnToRejectsOtherOrigins(t *testing.T) {
	const publicURL = "https://tools.example.com"
	s := &Service{TokenStore: &TokenStore{Provider: NewProviderClient(nil, publicURL)}}
	for returnTo, expected := range map[string]string{
		"": publicURL + "/", "/a?b=c": publicURL + "/a?b=c", publicURL + "/a": publicURL + "/a", "//example.org": publicURL + "/example.org",
		publicURL + ".example.org/": "", publicURL + "@example.org/": "", publicURL + ":1/": "", "https://example.org/": "", "a": "", "/a\nb": "",
	} {
		actual, err := s.resolveReturnURL(returnTo)
		assert.Equal(t, expected, actual, returnTo)
		assert.Equal(t, expected == "", err != nil, returnTo)
	}
}
