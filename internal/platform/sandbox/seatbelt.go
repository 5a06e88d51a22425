package sandbox

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// seatbeltBase allows sysctl-read only by name, because kern.procargs2 returns another process's environment.
const seatbeltBase = `(version 1)
(deny default)
(allow process-fork process-exec)
(allow signal (target same-sandbox))
(allow process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os") (sysctl-name-prefix "net.routetable.")
  (sysctl-name "kern.argmax" "kern.boottime" "kern.hostname" "kern.maxfilesperproc" "kern.usrstack64" "kern.version" "sysctl.proc_cputype" "vm.loadavg"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo" "com.apple.system.logger" "com.apple.system.notification_center"))
(allow ipc-posix-sem)
(allow file-read-metadata)
(allow file-read-data (literal "/"))
(allow file-read-data file-write-data (subpath "/dev/fd"))
`

// seatbeltNetwork allows IP traffic, name resolution and certificate verification.
const seatbeltNetwork = `(allow system-socket)
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name "com.apple.SystemConfiguration.configd" "com.apple.SystemConfiguration.DNSConfiguration" "com.apple.trustd" "com.apple.trustd.agent"))
`

// buildSeatbeltProfile returns a profile for sandbox-exec, and the NAME=value parameters that it refers to.
// Paths are passed as parameters, so they need no escaping.
func buildSeatbeltProfile(rules []pathRule, network bool, blocked []Service) (profile string, parameters []string) {
	var paths, ancestors []string
	addParameter := func(path string) string {
		if !slices.Contains(paths, path) {
			parameters, paths = append(parameters, fmt.Sprintf("P%d=%s", len(paths), path)), append(paths, path)
		}
		return fmt.Sprintf(`(param "P%d")`, slices.Index(paths, path))
	}
	var text strings.Builder
	text.WriteString(seatbeltBase)
	for _, rule := range rules {
		operations, filter := "file-read* file-map-executable", "(subpath "+addParameter(rule.root)+")"
		for _, path := range rule.excluded {
			filter += " (require-not (subpath " + addParameter(path) + "))"
			for dir := filepath.Dir(path); rule.writable && dir != "/" && Contains(rule.root, dir); dir = filepath.Dir(dir) {
				ancestors = append(ancestors, dir)
			}
		}
		if rule.writable {
			operations += " file-write* network-bind network-outbound" // the last two match Unix sockets by path
		}
		fmt.Fprintf(&text, "(allow %s (require-all %s))\n", operations, filter)
	}
	// Seatbelt matches paths, so renaming an ancestor would move an excluded path out of its filter.
	for _, dir := range sortUnique(ancestors) {
		fmt.Fprintf(&text, "(deny file-write-unlink (literal %s))\n", addParameter(dir))
	}
	if network {
		text.WriteString(seatbeltNetwork)
	}
	for _, service := range blocked {
		fmt.Fprintf(&text, "(deny network-outbound (remote ip \"*:%d\"))\n", service.Port)
	}
	return text.String(), parameters
}
