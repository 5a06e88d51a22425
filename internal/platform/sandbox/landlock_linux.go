//go:build amd64 || arm64

package sandbox

import (
	"errors"
	"fmt"
	"math"
	"slices"

	landlock "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"
)

// The Landlock ABI version that introduced each feature.
const (
	abiRefer       = 2
	abiTruncate    = 3
	abiTCPPorts    = 4
	abiDeviceIoctl = 5
	abiScopes      = 6
	abiUnixSockets = 9
)

const (
	readAccess = landlock.AccessFSExecute | landlock.AccessFSReadFile | landlock.AccessFSReadDir
	// fileAccess is the set of rights that a rule on a non-directory may have.
	fileAccess = landlock.AccessFSExecute | landlock.AccessFSReadFile | landlock.AccessFSWriteFile |
		landlock.AccessFSTruncate | landlock.AccessFSIoctlDev | landlock.AccessFSResolveUnix
)

// getHandledAccess returns all file system rights that the ABI version can restrict.
func getHandledAccess(abi int) uint64 {
	access := uint64(landlock.AccessFSRefer - 1) // the rights of version 1
	for version, right := range map[int]uint64{
		abiRefer: landlock.AccessFSRefer, abiTruncate: landlock.AccessFSTruncate,
		abiDeviceIoctl: landlock.AccessFSIoctlDev, abiUnixSockets: landlock.AccessFSResolveUnix,
	} {
		if abi >= version {
			access |= right
		}
	}
	return access
}

// applyLandlock restricts the calling thread. It makes the system calls directly, because go-landlock's rules follow symbolic links.
// With Policy.MountNamespace, it restricts only ports and signals: Landlock's path rules would prevent the command from creating a sandbox of its own.
func applyLandlock(policy Policy, abi int) error {
	var attributes landlock.RulesetAttr
	var rules []pathRule
	if !policy.MountNamespace {
		attributes.HandledAccessFS, rules = getHandledAccess(abi), buildPathRules(policy)
	}
	blocked := policy.listBlockedServices()
	if abi >= abiTCPPorts && len(blocked) > 0 {
		attributes.HandledAccessNet = landlock.AccessNetConnectTCP
	}
	if abi >= abiScopes {
		attributes.Scoped = landlock.ScopeAbstractUnixSocket | landlock.ScopeSignal
	}
	if attributes == (landlock.RulesetAttr{}) {
		return nil
	}
	ruleset, err := landlock.LandlockCreateRuleset(&attributes, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(ruleset) }()

	for _, rule := range rules {
		access := uint64(readAccess)
		if rule.writable {
			access = attributes.HandledAccessFS &^ (landlock.AccessFSMakeBlock | landlock.AccessFSMakeChar)
		}
		if rule.listable && len(selectDescendants(rule.root, rule.excluded)) > 0 {
			if err := addPathRule(ruleset, rule.root, landlock.AccessFSReadDir); err != nil {
				return fmt.Errorf("grant listing %s: %w", rule.root, err)
			}
		}
		for _, path := range subtractPaths(rule.root, rule.excluded) {
			if err := addPathRule(ruleset, path, access); err != nil {
				return fmt.Errorf("grant %s: %w", path, err)
			}
		}
	}
	if attributes.HandledAccessNet != 0 {
		if err := allowPortsExcept(ruleset, blocked); err != nil {
			return err
		}
	}
	return landlock.LandlockRestrictSelf(ruleset, 0)
}

// addPathRule skips a path that is inaccessible, or that was removed or replaced by a symbolic link after it was resolved.
func addPathRule(ruleset int, path string, access uint64) error {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.EACCES) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		if access &= fileAccess; access == 0 {
			return nil
		}
	}
	return landlock.LandlockAddPathBeneathRule(ruleset, &landlock.PathBeneathAttr{AllowedAccess: access, ParentFd: fd}, 0)
}

// allowPortsExcept adds one rule for each other port, because Landlock has no port ranges.
func allowPortsExcept(ruleset int, blocked []Service) error {
	for port := range uint64(math.MaxUint16 + 1) {
		if slices.ContainsFunc(blocked, func(service Service) bool { return uint64(service.Port) == port }) {
			continue
		}
		if err := landlock.LandlockAddNetPortRule(ruleset, &landlock.NetPortAttr{AllowedAccess: landlock.AccessNetConnectTCP, Port: port}, 0); err != nil {
			return fmt.Errorf("allow TCP port %d: %w", port, err)
		}
	}
	return nil
}
