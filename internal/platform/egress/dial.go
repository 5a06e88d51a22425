package egress

import (
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"
)

const dialTimeout = 10 * time.Second

type dialer interface {
	DialContext(ctx context.Context, network, address string) (net.Conn, error)
}

// newAddressCheck returns a function that returns a CodeDenied error for an address that r does not allow.
func (r Rules) newAddressCheck(encrypted bool) func(netip.AddrPort) error {
	hostAddrs := listHostAddrs()
	return func(target netip.AddrPort) error {
		currentRules := r
		if r.Local && r.ConfirmLocal != nil && classifyAddr(normalizeAddr(target.Addr())) == classPrivate {
			var err error
			if currentRules.Local, err = r.ConfirmLocal(); err != nil {
				return err
			}
		}
		if err := currentRules.checkAddress(target, encrypted, hostAddrs); err != nil {
			return &Error{Code: CodeDenied, Message: err.Error()}
		}
		return nil
	}
}

// newGuardedDialer returns a dialer that checks each address after DNS resolution and immediately before connecting.
func newGuardedDialer(rules Rules, encrypted bool) *net.Dialer {
	checkAddress := rules.newAddressCheck(encrypted)
	return &net.Dialer{Timeout: dialTimeout, Control: func(_, address string, _ syscall.RawConn) error {
		target, _ := netip.ParseAddrPort(address) // after a parse error target is zero, which checkAddress rejects
		return checkAddress(target)
	}}
}

func (r Rules) newDialer(encrypted bool) dialer {
	if r.Proxy != nil {
		return newProxyDialer(r, encrypted)
	}
	return newGuardedDialer(r, encrypted)
}

// tlsDialer performs a TLS handshake with the requested host, over a direct connection or a proxy tunnel.
type tlsDialer struct {
	base   dialer
	config *tls.Config
}

func (d tlsDialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := d.base.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	config := d.config.Clone()
	config.ServerName, _, _ = net.SplitHostPort(address)
	tlsConn := tls.Client(conn, config)
	if err := tlsConn.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return tlsConn, nil
}

func listHostAddrs() []netip.Addr {
	networks, _ := net.InterfaceAddrs() // after an error, the checks of loopback and Rules.InternalServices still apply
	var addrs []netip.Addr
	for _, network := range networks {
		if prefix, err := netip.ParsePrefix(network.String()); err == nil {
			addrs = append(addrs, normalizeAddr(prefix.Addr()))
		}
	}
	return addrs
}

// countingConn counts the bytes written above the TLS layer, so that handshakes and alerts are not counted as request bytes.
type countingConn struct {
	net.Conn
	written atomic.Int64
}

func (c *countingConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.written.Add(int64(n))
	return n, err
}

func newCountingDialFunc(d dialer) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := d.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &countingConn{Conn: conn}, nil
	}
}
