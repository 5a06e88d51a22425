// Package temporalconn configures and dials Temporal clients, for the embedded server or an external one, and has the
// helpers that clients share with the embedded server. It does not link that server, so tests and benchmarks can use it.
package temporalconn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/pflag"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/sdk/client"

	"toolgate/internal/platform/hostconfig"
)

// DefaultNamespace is the embedded server's namespace, and the default on any other.
const DefaultNamespace = "toolgate"

// Settings are Temporal's address and the client's credentials. Any TLS setting, or an API key, enables TLS.
type Settings struct {
	Address    string
	Namespace  string
	TLS        bool
	CAFile     string
	CertFile   string
	KeyFile    string
	ServerName string
	APIKey     string
}

// RegisterFlags resets the settings to their defaults and binds each to its flag.
func (s *Settings) RegisterFlags(flags *pflag.FlagSet) {
	flags.StringVar(&s.Address, "temporal-address", "", "`host:port` of your own Temporal; needs --database-url")
	flags.StringVar(&s.Namespace, "temporal-namespace", DefaultNamespace, "`namespace` on your own Temporal")
	flags.BoolVar(&s.TLS, "temporal-tls", false, "reach Temporal over TLS; implied by the other TLS flags and by an API key")
	flags.StringVar(&s.CAFile, "temporal-tls-ca", "", "PEM `file` of the CA that signed Temporal's certificate, if not a public one")
	flags.StringVar(&s.CertFile, "temporal-tls-cert", "", "PEM `file` of the client certificate, for mutual TLS")
	flags.StringVar(&s.KeyFile, "temporal-tls-key", "", "PEM `file` of the client certificate's key")
	flags.StringVar(&s.ServerName, "temporal-tls-server-name", "", "`name` in Temporal's certificate, if not the address's host")
	flags.StringVar(&s.APIKey, "temporal-api-key", "", "Temporal API `key`; prefer the environment variable, because other users can read a command line")
}

// BuildClientOptions returns the SDK client's options for these settings.
func (s Settings) BuildClientOptions(log *slog.Logger) (client.Options, error) {
	tlsConfig, err := s.buildTLSConfig()
	if err != nil {
		return client.Options{}, err
	}
	options := client.Options{
		HostPort:  s.Address,
		Namespace: s.Namespace,
		Logger:    sdkLogger{log.With("component", "temporal-sdk")},
		ConnectionOptions: client.ConnectionOptions{
			TLS: tlsConfig,
			// Toolgate's payloads contain only IDs and states, so compression would only add latency.
			GrpcCompression: &client.GrpcCompressionNone{},
		},
	}
	if s.APIKey != "" {
		options.Credentials = client.NewAPIKeyStaticCredentials(s.APIKey)
	}
	return options, nil
}

func (s Settings) buildTLSConfig() (*tls.Config, error) {
	if !s.TLS && s.CAFile+s.CertFile+s.KeyFile+s.ServerName+s.APIKey == "" {
		return nil, nil
	}
	config := &tls.Config{ServerName: s.ServerName}
	if s.CAFile != "" {
		config.RootCAs = x509.NewCertPool()
		if err := hostconfig.AppendCertificates(config.RootCAs, s.CAFile); err != nil {
			return nil, fmt.Errorf("--temporal-tls-ca: %w", err)
		}
	}
	if (s.CertFile == "") != (s.KeyFile == "") {
		return nil, errors.New("--temporal-tls-cert and --temporal-tls-key must be given together")
	}
	if s.CertFile != "" {
		certificate, err := hostconfig.LoadKeyPair(s.CertFile, s.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("--temporal-tls-cert and --temporal-tls-key: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}

// sdkLogger logs the SDK's info messages at debug level.
type sdkLogger struct{ *slog.Logger }

func (l sdkLogger) Info(msg string, keyvals ...any) { l.Debug(msg, keyvals...) }

// namespaceTimeout covers the period in which Temporal's caches report a newly created namespace as not found.
const namespaceTimeout = 5 * time.Second

// Dial connects to Temporal, and returns once the namespace can run a workflow.
func (s Settings) Dial(ctx context.Context, log *slog.Logger, optionFuncs ...func(*client.Options)) (client.Client, error) {
	options, err := s.BuildClientOptions(log)
	if err != nil {
		return nil, err
	}
	for _, applyOption := range optionFuncs {
		applyOption(&options)
	}
	temporal, err := client.DialContext(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("connect to Temporal at %s: %w", s.Address, err)
	}
	if err := s.waitForNamespace(ctx, temporal); err != nil {
		temporal.Close()
		return nil, err
	}
	return temporal, nil
}

// Probe describes a nonexistent workflow, which uses the same components as a workflow start.
// Temporal's health check would bypass its database, and DescribeNamespace would bypass its caches.
func Probe(ctx context.Context, temporal client.Client) error {
	_, err := temporal.DescribeWorkflowExecution(ctx, "namespace-probe", "")
	if _, isNotFound := errors.AsType[*serviceerror.NotFound](err); isNotFound {
		return nil
	}
	return err
}

func (s Settings) waitForNamespace(ctx context.Context, temporal client.Client) error {
	for deadline := time.Now().Add(namespaceTimeout); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		err := Probe(ctx, temporal)
		if err == nil {
			return nil
		}
		if _, missing := errors.AsType[*serviceerror.NamespaceNotFound](err); !missing {
			return fmt.Errorf("use Temporal's namespace %q: %w", s.Namespace, err)
		}
	}
	return fmt.Errorf("there is no namespace %q on the Temporal at %s: create it, or name another with --temporal-namespace", s.Namespace, s.Address)
}
