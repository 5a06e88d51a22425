package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

const maxProxyResponseBytes = 64 << 10

// Proxy is an outbound HTTP proxy. Every request uses a CONNECT tunnel, so the proxy cannot retry a request.
type Proxy struct {
	url            *url.URL
	directRanges   []netip.Prefix
	directDomains  []string
	connectsByName bool
}

// NewProxy parses the proxy URL address, and the domains, IP addresses and ranges in direct, which bypass the proxy.
// If connectsByName is set, CONNECT uses the host name instead of the IP address that the rules allowed.
func NewProxy(address string, direct []string, connectsByName bool) (*Proxy, error) {
	parsed, err := url.Parse(address)
	if err != nil || !isProxyURL(parsed) {
		// The error omits both the URL and the parser's message, because they may contain a password.
		return nil, errors.New("--proxy must be an http or https URL with a port and no path, such as http://proxy.example.com:3128; " +
			"percent-encode any / ? # or % in its password")
	}
	p := &Proxy{url: parsed, connectsByName: connectsByName}
	for _, text := range direct {
		text = strings.ToLower(strings.TrimSpace(text))
		if prefix, err := netip.ParsePrefix(text); err == nil {
			p.directRanges = append(p.directRanges, prefix)
		} else if addr, err := netip.ParseAddr(text); err == nil {
			p.directRanges = append(p.directRanges, netip.PrefixFrom(addr, addr.BitLen()))
		} else if domain := strings.Trim(text, "."); domain != "" && !strings.ContainsAny(domain, "*/: ") {
			p.directDomains = append(p.directDomains, domain)
		} else {
			return nil, fmt.Errorf("--no-proxy has %q; specify a domain, an address or a range, with no port or wildcard", text)
		}
	}
	return p, nil
}

// isProxyURL rejects a URL such as http://user:12/34@proxy:3128, whose user name and partial password would be dialed and appear in errors.
func isProxyURL(u *url.URL) bool {
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	return (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != "" && err == nil && port != 0 &&
		strings.TrimPrefix(u.Path, "/")+u.RawQuery+u.Fragment == ""
}

func (p *Proxy) isDirectHost(host string) bool {
	host = "." + strings.TrimSuffix(strings.ToLower(host), ".")
	return slices.ContainsFunc(p.directDomains, func(domain string) bool { return strings.HasSuffix(host, "."+domain) })
}

// isDirectAddr also returns true for a loopback address if the proxy is remote, because the proxy would connect to its own host.
func (p *Proxy) isDirectAddr(addr netip.Addr) bool {
	host := p.url.Hostname()
	return containsAddr(p.directRanges, addr) || addr.IsLoopback() && !IsLoopbackName(host)
}

// proxyDialer checks target addresses itself, because the only address that it dials for a tunnel is the proxy's.
type proxyDialer struct {
	*Proxy
	encrypted       bool
	checkAddress    func(netip.AddrPort) error
	lookup          func(ctx context.Context, network, host string) ([]netip.Addr, error)
	direct          dialer // checks the rules
	proxyHostDialer dialer
}

func newProxyDialer(rules Rules, encrypted bool) *proxyDialer {
	var proxyHostDialer dialer = &net.Dialer{}
	if rules.Proxy.url.Scheme == "https" {
		proxyHostDialer = &tls.Dialer{Config: &tls.Config{RootCAs: rules.RootCAs}}
	}
	return &proxyDialer{
		Proxy: rules.Proxy, encrypted: encrypted, checkAddress: rules.newAddressCheck(encrypted), lookup: net.DefaultResolver.LookupNetIP,
		direct: newGuardedDialer(rules, encrypted), proxyHostDialer: proxyHostDialer,
	}
}

func (d *proxyDialer) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	host, portText, _ := net.SplitHostPort(address) // net/http passes a valid host:port
	if d.isDirectHost(host) {
		return d.direct.DialContext(ctx, network, address)
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	addrs, err := d.lookup(ctx, "ip", host)
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok && dnsErr.IsNotFound && d.connectsByName && d.encrypted && isPublicName(host) {
		return d.openTunnel(ctx, address) // only the proxy can resolve external names
	} else if err != nil {
		return nil, err
	}

	// The proxy may connect to any address of the host, so all of them must be allowed.
	for _, addr := range addrs {
		if err := d.checkAddress(netip.AddrPortFrom(addr, uint16(port))); err != nil {
			return nil, err
		}
	}
	for _, addr := range addrs {
		switch target := netip.AddrPortFrom(normalizeAddr(addr), uint16(port)); {
		case d.isDirectAddr(target.Addr()):
			conn, err = d.direct.DialContext(ctx, network, target.String())
		case d.connectsByName:
			return d.openTunnel(ctx, address)
		default:
			conn, err = d.openTunnel(ctx, target.String())
		}
		if err == nil {
			break
		}
	}
	return conn, err
}

// isPublicName returns false for a name that a proxy could resolve to a host on its own network, or parse as an address such as 0x7f.1.
func isPublicName(host string) bool {
	labels := strings.Split(strings.TrimSuffix(strings.ToLower(host), "."), ".")
	topLevelDomain := labels[len(labels)-1]
	return len(labels) > 1 && topLevelDomain >= "a" && !slices.Contains([]string{"localhost", "localdomain", "local", "internal"}, topLevelDomain)
}

func (d *proxyDialer) openTunnel(ctx context.Context, target string) (net.Conn, error) {
	conn, err := d.proxyHostDialer.DialContext(ctx, "tcp", d.url.Host)
	if err != nil {
		return nil, fmt.Errorf("connect to the proxy: %w", err)
	}
	stopClose := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err = d.sendConnect(conn, target)
	if !stopClose() {
		err = errors.New("the proxy did not respond before the timeout")
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// sendConnect requests a tunnel to target. Its buffered read cannot consume tunnel data, because in HTTP and TLS the client sends first.
func (d *proxyDialer) sendConnect(conn net.Conn, target string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target, Header: http.Header{"User-Agent": {"Toolgate"}}}
	if user := d.url.User; user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(conn); err != nil {
		return fmt.Errorf("write to the proxy: %w", err)
	}
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxProxyResponseBytes)), request) //nolint:bodyclose // the body is the tunnel
	if err != nil {
		return errors.New("the proxy returned no valid HTTP response") // the parser's error would quote the received bytes
	}
	if response.StatusCode/100 != 2 {
		return fmt.Errorf("the proxy returned HTTP %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	return nil
}
