package provider

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json/v2"
	"encoding/pem"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/crypto/ssh"

	"toolgate/internal/platform/apierror"
)

var errCertificateMismatch = apierror.New(apierror.KindUnprocessable, "invalid_secret", "No certificate in the secret config.oauth.keySecretId belongs to its private key")

var errInvalidKey = apierror.New(apierror.KindUnprocessable, "invalid_secret",
	"The secret config.oauth.keySecretId must contain an RSA or P-256 private key in PEM, or for jwt_bearer a service account's JSON key file")

// assertionClaims are the JWT claims of RFC 7523, plus the scope claim that Google requires.
type assertionClaims struct {
	Issuer    string `json:"iss"`
	Subject   string `json:"sub,omitempty"`
	Audience  string `json:"aud"`
	Scope     string `json:"scope,omitempty"`
	ID        string `json:"jti"`
	IssuedAt  int64  `json:"iat"`
	NotBefore int64  `json:"nbf,omitzero"`
	Expires   int64  `json:"exp"`
}

// signAssertion returns a private_key_jwt client assertion for a request to one of server's endpoints.
func (c Client) signAssertion(server Server, endpoint string) (string, error) {
	key, err := parseSigningKey(c.Key)
	if err != nil {
		return "", err
	}
	vendor, audience := server.getVendorDefaults(), cmp.Or(server.Issuer, server.TokenURL)
	if vendor.hasEndpointAudience {
		audience = endpoint
	}
	return key.signJWT(c.KeyID, vendor.certificateAlgorithm, assertionClaims{
		Issuer: c.ID, Subject: c.ID, Audience: cmp.Or(c.AssertionAudience, audience), NotBefore: time.Now().Add(-time.Minute).Unix(),
	})
}

// signServiceAccountAssertion returns a JWT bearer assertion for the service account in keyFile. It ignores the file's token_uri.
func signServiceAccountAssertion(keyFile string, target Target) (string, error) {
	var account struct {
		Email string `json:"client_email"`
		Key   string `json:"private_key"`
		KeyID string `json:"private_key_id"`
	}
	if json.Unmarshal([]byte(strings.TrimPrefix(keyFile, "\ufeff")), &account) != nil || account.Email == "" {
		return "", errInvalidKey
	}
	key, err := parseSigningKey(account.Key)
	if err != nil {
		return "", err
	}
	return key.signJWT(account.KeyID, "", assertionClaims{Issuer: account.Email, Audience: target.Server.TokenURL, Scope: strings.Join(target.Scopes, " ")})
}

// signingKey is a private key, with the DER encoding of its certificate if it has one.
type signingKey struct {
	private     crypto.Signer
	certificate []byte
}

// parseSigningKey parses PEM text that contains a private key and optionally a certificate chain, in any order.
func parseSigningKey(text string) (key signingKey, err error) {
	var certificates []*x509.Certificate
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
			certificates = append(certificates, certificate)
		} else if private, err := ssh.ParseRawPrivateKey(pem.EncodeToMemory(block)); err == nil { // parses PKCS #1, PKCS #8 and SEC 1
			key.private, _ = private.(crypto.Signer)
		}
	}
	if key.private == nil {
		return key, errInvalidKey
	}
	for _, certificate := range certificates {
		if public, ok := certificate.PublicKey.(interface{ Equal(crypto.PublicKey) bool }); ok && public.Equal(key.private.Public()) {
			key.certificate = certificate.Raw
		}
	}
	if certificates != nil && key.certificate == nil {
		return key, errCertificateMismatch
	}
	return key, nil
}

// signJWT signs c. certificateAlgorithm, if it is set, replaces RS256 for a key that has a certificate.
func (key signingKey) signJWT(keyID string, certificateAlgorithm jose.SignatureAlgorithm, c assertionClaims) (string, error) {
	algorithm, options := jose.RS256, new(jose.SignerOptions).WithType("JWT")
	if key.certificate != nil {
		sha1Thumbprint, sha256Thumbprint := sha1.Sum(key.certificate), sha256.Sum256(key.certificate)
		options.WithHeader("x5t", base64.RawURLEncoding.EncodeToString(sha1Thumbprint[:]))
		options.WithHeader("x5t#S256", base64.RawURLEncoding.EncodeToString(sha256Thumbprint[:]))
		algorithm = cmp.Or(certificateAlgorithm, algorithm)
	}
	if _, ok := key.private.(*ecdsa.PrivateKey); ok {
		algorithm = jose.ES256
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: jose.JSONWebKey{Key: key.private, KeyID: keyID}}, options)
	if err != nil {
		return "", errInvalidKey
	}
	now := time.Now()
	c.ID, c.IssuedAt, c.Expires = rand.Text(), now.Unix(), now.Add(5*time.Minute).Unix()
	signed, err := jwt.Signed(signer).Claims(c).Serialize()
	if err != nil {
		return "", errInvalidKey
	}
	return signed, nil
}
