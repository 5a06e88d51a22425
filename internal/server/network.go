package server

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/spf13/pflag"

	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/hostconfig"
)

// certificateReloadInterval is the minimum time between two reads of --tls-cert and --tls-key.
const certificateReloadInterval = time.Second

// networkFlags configure inbound TLS, and the proxy and trusted CAs of outbound requests.
type networkFlags struct {
	certFile, keyFile string
	upstreamCA        string
	proxy             string
	noProxy           []string
	proxyByName       bool
}

func (f *networkFlags) registerFlags(flags *pflag.FlagSet) {
	flags.StringVar(&f.certFile, "tls-cert", "", "PEM `file` of the certificate chain to serve HTTPS with; read again when it is renewed")
	flags.StringVar(&f.keyFile, "tls-key", "", "PEM `file` of that certificate's key")
	flags.StringVar(&f.upstreamCA, "upstream-ca", "", "PEM `file` of CA certificates to trust for outbound requests, in addition to the system's")
	flags.StringVar(&f.proxy, "proxy", "", "`URL` of an HTTP proxy for outbound requests; if it contains a password, prefer the environment variable")
	flags.StringSliceVar(&f.noProxy, "no-proxy", nil, "`domains` and ranges to reach without the proxy")
	flags.BoolVar(&f.proxyByName, "proxy-by-name", false, "send the proxy host names instead of validated IP addresses, and trust it to resolve them")
}

func (f *networkFlags) getScheme() string {
	if f.certFile != "" {
		return "https"
	}
	return "http"
}

// configureEgress adds the --upstream-ca certificates and the proxy to rules.
func (f *networkFlags) configureEgress(rules *egress.Rules) (err error) {
	if f.upstreamCA != "" {
		if rules.RootCAs, err = x509.SystemCertPool(); err == nil {
			err = hostconfig.AppendCertificates(rules.RootCAs, f.upstreamCA)
		}
		if err != nil {
			return fmt.Errorf("--upstream-ca: %w", err)
		}
	}
	if f.proxy != "" {
		rules.Proxy, err = egress.NewProxy(f.proxy, f.noProxy, f.proxyByName)
	}
	return err
}

// listen listens on address, with TLS if --tls-cert is set. It offers only HTTP/1.1, in which a flushed response has been written to the socket.
func (f *networkFlags) listen(address string, log *slog.Logger) (net.Listener, error) {
	if (f.certFile == "") != (f.keyFile == "") {
		return nil, errors.New("--tls-cert and --tls-key must be given together")
	} else if f.certFile == "" {
		return net.Listen("tcp", address)
	}
	initial, err := hostconfig.LoadKeyPair(f.certFile, f.keyFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	var mu sync.Mutex
	current, readAt := &initial, time.Now()
	return tls.Listen("tcp", address, &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(readAt) > certificateReloadInterval {
			readAt = time.Now()
			if renewed, err := hostconfig.LoadKeyPair(f.certFile, f.keyFile); err == nil {
				current = &renewed
			} else {
				log.Warn("serving the certificate that was last read", "error", err)
			}
		}
		return current, nil
	}})
}
