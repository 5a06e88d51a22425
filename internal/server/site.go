package server

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
)

// site holds the instance's URLs and its egress rules.
type site struct {
	address      string // the base URL for clients on this machine
	publicURL    string
	redirectBase string // publicURL, or empty for a public instance without --public-url
	egress       egress.Rules
}

// buildSite derives the site from the flags. An instance is local if both listener and the public URL are on loopback.
func (c *Config) buildSite(listener net.Listener) (site, error) {
	bound := listener.Addr().(*net.TCPAddr).AddrPort()
	s := site{address: c.network.getScheme() + "://" + listener.Addr().String(), egress: egress.Rules{Local: bound.Addr().IsLoopback()}}
	if bound.Addr().IsUnspecified() {
		s.address = fmt.Sprintf("%s://127.0.0.1:%d", c.network.getScheme(), bound.Port())
	}
	s.publicURL = cmp.Or(strings.TrimRight(c.publicURL, "/"), s.address)
	public, err := url.Parse(s.publicURL)
	if err != nil || public.Scheme != "http" && public.Scheme != "https" || public.Host == "" || public.Scheme+"://"+public.Host != s.publicURL {
		return s, fmt.Errorf("--public-url is %q; give only a scheme and a host, such as https://tools.example.com", c.publicURL)
	}
	if !egress.IsLoopbackName(public.Hostname()) {
		s.egress.Local = false
	}
	if s.egress.Local || c.publicURL != "" {
		s.redirectBase = s.publicURL
	}
	for _, text := range c.allowPrivate {
		prefix, err := netip.ParsePrefix(strings.TrimSpace(text))
		if err != nil {
			return s, fmt.Errorf("--allow-private is %q; give a range such as 10.1.0.0/16", text)
		}
		s.egress.AllowPrivate = append(s.egress.AllowPrivate, prefix)
	}
	if c.network.getScheme() == "https" {
		s.address = s.publicURL // the certificate is valid only for this host name
	}
	err = c.network.configureEgress(&s.egress)
	return s, err
}

// syncSite saves a gateway's site in the ledger, or makes a worker use the saved one. A worker listens on loopback even in
// a public instance, so its own flags would allow private addresses that the gateway blocks.
func (p *Process) syncSite(ctx context.Context, ledger db.Querier) error {
	if !p.cfg.IsWorker {
		return identity.Site{PublicURL: p.site.publicURL, Local: p.site.egress.Local}.Save(ctx, ledger)
	}
	p.site.egress.ConfirmLocal = func() (bool, error) {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		gateway, err := identity.LoadSite(ctx, ledger)
		return gateway.Local, err
	}
	gateway, err := identity.LoadSite(ctx, ledger)
	if p.cfg.publicURL == "" {
		p.site.publicURL = cmp.Or(gateway.PublicURL, p.site.publicURL)
	}
	return err
}
