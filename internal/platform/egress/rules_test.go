package egress

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// These tests call only the address classifier, and open no socket.

func newAddrPort(addr string, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr(addr), port)
}

func TestForbiddenAddressesAreRejectedUnderEverySetting(t *testing.T) {
	permissiveRules := Rules{Local: true, AllowPrivate: mustParsePrefixes("0.0.0.0/0", "::/0")}
	for _, addr := range strings.Fields(`169.254.0.0 169.254.169.254 169.254.255.255 ::ffff:169.254.169.254 fe80::1 fe80::1%eth0
		64:ff9b::a9fe:a9fe 64:ff9b::7f00:1 64:ff9b::a00:1 64:ff9b:1::1 2002:a9fe:a9fe:: 2002:7f00:1:: 2001::1 ::7f00:1 ::ffff:0:7f00:1
		0.0.0.0 0.1.2.3 :: ::ffff:0.0.0.0 224.0.0.1 ff02::1 255.255.255.255 240.0.0.0
		100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 fd00:ec2::254%1 fd20:ce::254 fd00:c1::a9fe:a9fe`) {
		assert.ErrorContains(t, permissiveRules.checkAddress(newAddrPort(addr, 443), true, nil), "no setting allows", addr)
	}
}

func TestPrivateAddressesRequireLocalOrAllowPrivate(t *testing.T) {
	for _, addr := range strings.Fields(`127.0.0.1 127.255.255.254 ::1 10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255
		192.168.0.1 100.64.0.0 100.127.255.255 198.18.0.1 fc00::1 fec0::1 ::ffff:10.0.0.1`) {
		target := newAddrPort(addr, 80)
		prefix := netip.PrefixFrom(normalizeAddr(target.Addr()), normalizeAddr(target.Addr()).BitLen())
		assert.ErrorContains(t, Rules{}.checkAddress(target, true, nil), "--allow-private "+prefix.String())
		assert.Error(t, Rules{AllowPrivate: mustParsePrefixes("192.168.7.0/24")}.checkAddress(target, true, nil), addr)
		assert.NoError(t, Rules{AllowPrivate: []netip.Prefix{prefix}}.checkAddress(target, false, nil), addr)
		assert.NoError(t, Rules{Local: true}.checkAddress(target, false, nil), addr)
	}
}

func TestPublicAddressesRequireHTTPS(t *testing.T) {
	for _, addr := range strings.Fields(`9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 169.253.255.255 169.255.0.0 100.63.255.255
		100.128.0.0 2001:db8::1 ::ffff:203.0.113.1 64:ff9b::cb00:7101 2002:cb00:7101::`) {
		assert.NoError(t, Rules{}.checkAddress(newAddrPort(addr, 443), true, nil), addr)
		assert.ErrorContains(t, Rules{Local: true}.checkAddress(newAddrPort(addr, 80), false, nil), "must use https", addr)
	}
}

func TestInternalServicePortsAreRejectedOnEveryHostAddress(t *testing.T) {
	rules := Rules{Local: true, InternalServices: []netip.AddrPort{newAddrPort("127.0.0.1", 7233), newAddrPort("10.0.0.5", 5432)}}
	host := []netip.Addr{netip.MustParseAddr("192.168.1.2")}
	for _, target := range []netip.AddrPort{
		newAddrPort("127.0.0.1", 7233), newAddrPort("127.9.9.9", 7233), newAddrPort("::1", 7233), newAddrPort("::ffff:127.0.0.1", 7233), newAddrPort("192.168.1.2", 7233), newAddrPort("10.0.0.5", 5432),
	} {
		assert.ErrorContains(t, rules.checkAddress(target, true, host), "Toolgate's own", target)
	}
	for _, target := range []netip.AddrPort{newAddrPort("127.0.0.1", 7234), newAddrPort("192.168.1.3", 7233), newAddrPort("10.0.0.5", 443)} {
		assert.NoError(t, rules.checkAddress(target, true, host), target)
	}
}
