package egress

import (
	"crypto/x509"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Rules determine which addresses an instance may call, and how it connects to them.
type Rules struct {
	Local            bool             // a local instance may call loopback and private addresses
	AllowPrivate     []netip.Prefix   // --allow-private: the private ranges that a public instance may call
	InternalServices []netip.AddrPort // the addresses of Temporal and the database, which are always denied

	// ConfirmLocal, if set, is called before each new connection to a private address. Local applies only if it returns true.
	ConfirmLocal func() (bool, error)

	RootCAs *x509.CertPool // nil for the system's certificate authorities
	Proxy   *Proxy         // nil to connect directly
}

type addressClass uint8

const (
	classForbidden addressClass = iota
	classPrivate
	classPublic
)

var (
	// The cloud metadata services that are not link-local: Alibaba, Azure, AWS, Google and Oracle.
	metadataRanges = mustParsePrefixes("100.100.100.200/32", "168.63.129.16/32", "fd00:ec2::/32", "fd20:ce::254/128", "fd00:c1::a9fe:a9fe/128")
	// These ranges are not assigned to services, or embed an IPv4 address at a position that cannot be determined.
	reservedRanges = mustParsePrefixes("0.0.0.0/8", "192.0.0.0/24", "240.0.0.0/4", "::/8", "2001::/32")
	// These ranges are not reachable from the internet, although RFC 1918 and RFC 4193 do not define them as private.
	internalRanges = mustParsePrefixes("100.64.0.0/10", "198.18.0.0/15", "fec0::/10")

	nat64Prefix     = netip.MustParsePrefix("64:ff9b::/96")
	sixToFourPrefix = netip.MustParsePrefix("2002::/16")
)

// checkAddress returns an error if target may not be dialed. It does no I/O: hostAddrs lists this host's addresses.
func (r Rules) checkAddress(target netip.AddrPort, encrypted bool, hostAddrs []netip.Addr) error {
	addr := normalizeAddr(target.Addr())
	class := classifyAddr(addr)
	isLocalHost := addr.IsLoopback() || slices.Contains(hostAddrs, addr)
	isInternalService := func(internalService netip.AddrPort) bool {
		return internalService.Port() == target.Port() && (isLocalHost || normalizeAddr(internalService.Addr()) == addr)
	}
	switch {
	case class == classForbidden:
		return fmt.Errorf("%s is a link-local, metadata or reserved address, which no setting allows", addr)
	case slices.ContainsFunc(r.InternalServices, isInternalService):
		return fmt.Errorf("%s is Toolgate's own database or Temporal, which no setting allows", target)
	case class == classPrivate && !r.Local && !containsAddr(r.AllowPrivate, addr):
		return fmt.Errorf("%s is a loopback or private address, which a public instance calls only with --allow-private %s",
			addr, netip.PrefixFrom(addr, addr.BitLen()))
	case class == classPublic && !encrypted:
		return fmt.Errorf("%s is a public address, so the URL must use https", addr)
	}
	return nil
}

func classifyAddr(addr netip.Addr) addressClass {
	if embedded, ok := extractEmbeddedIPv4(addr); ok {
		// A NAT64 or 6to4 gateway must not provide access to non-public IPv4 addresses.
		if classifyAddr(embedded) == classPublic {
			return classPublic
		}
		return classForbidden
	}
	switch {
	case addr.IsLoopback():
		return classPrivate
	case !addr.IsGlobalUnicast(), containsAddr(metadataRanges, addr), containsAddr(reservedRanges, addr):
		return classForbidden
	case addr.IsPrivate(), containsAddr(internalRanges, addr):
		return classPrivate
	}
	return classPublic
}

// extractEmbeddedIPv4 returns the IPv4 address that is embedded in a NAT64 or 6to4 address.
func extractEmbeddedIPv4(addr netip.Addr) (netip.Addr, bool) {
	switch {
	case nat64Prefix.Contains(addr):
		return netip.AddrFromSlice(addr.AsSlice()[12:])
	case sixToFourPrefix.Contains(addr):
		return netip.AddrFromSlice(addr.AsSlice()[2:6])
	}
	return addr, false
}

// normalizeAddr removes the zone and the IPv4-mapped form, either of which prevents a prefix match.
func normalizeAddr(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

func containsAddr(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

func mustParsePrefixes(texts ...string) []netip.Prefix {
	parsed := make([]netip.Prefix, len(texts))
	for i, text := range texts {
		parsed[i] = netip.MustParsePrefix(text)
	}
	return parsed
}

// IsLoopbackName reports whether host is "localhost" or a loopback address. It does no DNS lookup.
func IsLoopbackName(host string) bool {
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}
