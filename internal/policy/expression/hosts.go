package expression

import (
	"net/netip"
	"strings"

	"golang.org/x/net/idna"
)

const (
	maxHostLength  = 253
	hostCharacters = "abcdefghijklmnopqrstuvwxyz0123456789-_."
	errInvalidHost = valueFreeError("a host must be a domain name, or an IP address in its standard form")
)

// hostProfile is idna.Lookup, except that it accepts names such as my_host.example.com and r3---a.example.com, as browsers do.
var hostProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))

// normalizeHost returns an IP address in canonical form, or a domain name in lower-case ASCII without a final dot.
func normalizeHost(host string) (string, error) {
	if address, err := netip.ParseAddr(host); err == nil && address.Zone() == "" {
		return address.Unmap().String(), nil
	}
	if len(host) > maxHostLength {
		return "", errInvalidHost
	}
	name, err := hostProfile.ToASCII(host)
	name = strings.TrimSuffix(name, ".")
	lastLabel := name[strings.LastIndexByte(name, '.')+1:]
	// Resolvers read a name that ends in a number, such as 0x7f.1, as an IPv4 address.
	if err != nil || strings.Trim(name, hostCharacters) != "" || strings.Contains("."+name+".", "..") || strings.Trim(lastLabel, "0123456789") == "" || strings.HasPrefix(lastLabel, "0x") {
		return "", errInvalidHost
	}
	return name, nil
}

// hostPattern is a host, or "*." and a domain, which matches only its subdomains.
type hostPattern struct {
	host              string
	matchesSubdomains bool
}

func parseHostPattern(text string) (hostPattern, error) {
	text, matchesSubdomains := strings.CutPrefix(text, "*.")
	host, err := normalizeHost(text)
	return hostPattern{host, matchesSubdomains}, err
}

func (p hostPattern) matchesHost(host string) bool {
	if p.matchesSubdomains {
		return strings.HasSuffix(host, "."+p.host)
	}
	return host == p.host
}
