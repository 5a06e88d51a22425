package signin

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/access"
)

func TestSSOAcceptsOnlyVerifiedOrChosenEmailClaim(t *testing.T) {
	f := newFixture(t)
	f.startProvider()
	for _, tc := range []struct {
		emailClaim string
		claims     jsonObject
		expected   error
	}{
		{"", jsonObject{"email_verified": nil, "preferred_username": testEmail}, errEmailUnverified},
		{"email", jsonObject{"email_verified": nil, "xms_edov": false}, errEmailUnverified},
		{"email", jsonObject{"email_verified": false, "xms_edov": true}, errEmailUnverified},
		{"preferred_username", nil, errEmailUnverified},
		{"preferred_username", jsonObject{"preferred_username": "other@example.com"}, errNotInvited},
		{"preferred_username", jsonObject{"email": nil, "email_verified": nil, "preferred_username": testEmail}, nil},
		{"email", jsonObject{"email_verified": nil, "xms_edov": true}, nil},
	} {
		f.Provider.EmailClaim = tc.emailClaim
		_, err := f.signInWithSSO(access.Actor{}, tc.claims)
		assert.ErrorIs(t, err, tc.expected, "%+v", tc)
	}
}

func TestCustomEmailClaimRequiresSingleTenantIssuer(t *testing.T) {
	for issuer, expectedValid := range map[string]bool{
		"https://login.microsoftonline.com/72f988bf-86f1-41af-91ab-2d7cd011db47/v2.0": true,
		"https://login.microsoftonline.com/9188040d-6c67-4c5b-b112-36a304b66dad/v2.0": false,
		"https://login.microsoftonline.com/organizations/v2.0":                        false,
		"https://accounts.google.com":                                                 false,
	} {
		assert.Equal(t, expectedValid, Provider{Issuer: issuer, ClientID: "client", EmailClaim: "upn"}.Validate() == nil, issuer)
		assert.NoError(t, Provider{Issuer: issuer, ClientID: "client", EmailClaim: "email"}.Validate())
	}
}
