package embedded

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"time"

	"go.temporal.io/server/common/rpc/encryption"
)

// certificate is a self-signed certificate for mutual TLS, which prevents other local programs from using Temporal's ports.
// Both the client and the server of every connection present it.
type certificate struct {
	certPEM, keyPEM []byte
	config          *tls.Config // valid for both client and server
}

func newCertificate() (*certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "Toolgate's embedded Temporal"},
		IPAddresses: []net.IP{loopback.AsSlice()},
		// The validity period must cover the process's lifetime, even if the clock changes.
		NotBefore:   time.Unix(0, 0),
		NotAfter:    time.Now().AddDate(100, 0, 0),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return parseCertificate(
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
}

// loadOrCreateCertificate returns the certificate in certFile and keyFile, or a new one if they are missing or invalid.
func loadOrCreateCertificate(certFile, keyFile string) (*certificate, error) {
	certPEM, _ := os.ReadFile(certFile)
	keyPEM, _ := os.ReadFile(keyFile)
	if stored, err := parseCertificate(certPEM, keyPEM); err == nil {
		return stored, nil
	}
	return newCertificate()
}

func parseCertificate(certPEM, keyPEM []byte) (*certificate, error) {
	c := &certificate{certPEM: certPEM, keyPEM: keyPEM}
	pair, err := tls.X509KeyPair(c.certPEM, c.keyPEM)
	if err != nil {
		return nil, err
	}
	authority := x509.NewCertPool()
	authority.AddCert(pair.Leaf)
	c.config = &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{pair},
		RootCAs:      authority,
		ClientCAs:    authority,
		ClientAuth:   tls.RequireAndVerifyClientCert,
	}
	return c, nil
}

var _ encryption.TLSConfigProvider = (*certificate)(nil)

func (c *certificate) GetInternodeServerConfig() (*tls.Config, error) { return c.config, nil }
func (c *certificate) GetInternodeClientConfig() (*tls.Config, error) { return c.config, nil }
func (c *certificate) GetFrontendServerConfig() (*tls.Config, error)  { return c.config, nil }
func (c *certificate) GetFrontendClientConfig() (*tls.Config, error)  { return c.config, nil }

func (c *certificate) GetRemoteClusterClientConfig(string) (*tls.Config, error) {
	return c.config, nil
}

func (c *certificate) GetExpiringCerts(time.Duration) (expiring, expired encryption.CertExpirationMap, err error) {
	return nil, nil, nil
}
