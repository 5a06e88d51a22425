package sandbox

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// systemPaths are readable and executable by every command. Each platform has some of them.
var systemPaths = []string{
	"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/nix/store", "/snap", "/var/lib/ca-certificates",
	// The usual directories of the target of /etc/resolv.conf, which is replaced while a command runs.
	"/run/systemd/resolve", "/run/resolvconf", "/etc/resolv.conf",
	"/home/linuxbrew/.linuxbrew/Cellar", "/home/linuxbrew/.linuxbrew/lib", "/home/linuxbrew/.linuxbrew/etc",
	"/opt/homebrew/Cellar", "/opt/homebrew/opt", "/opt/homebrew/bin", "/opt/homebrew/lib", "/opt/homebrew/etc",
	"/System/Library", "/System/Volumes/Preboot/Cryptexes", "/Library/Apple", "/Library/Frameworks", "/Library/Java",
	"/Library/Developer/CommandLineTools", "/private/var/db/timezone", "/private/var/db/dyld", "/private/var/select",
}

// kernelPaths are the readable parts of /proc and /sys. They exclude other processes, whose command lines can contain credentials.
var kernelPaths = []string{
	"/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/loadavg", "/proc/uptime", "/proc/version", "/proc/filesystems",
	"/proc/sys/vm", "/proc/sys/fs", "/sys/devices/system/cpu", "/sys/fs/cgroup", "/sys/kernel/mm/transparent_hugepage",
}

// devicePaths are readable and writable by every command.
var devicePaths = []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"}

// systemProgramPaths are never writable, because they determine what processes outside the sandbox execute.
var systemProgramPaths = []string{
	"/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/boot", "/proc", "/sys",
	"/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share", "/usr/local/bin", "/usr/local/sbin", "/usr/local/lib",
}

// databaseDirs are where packages and Docker store the files of a PostgreSQL that Toolgate does not manage. Root could read them.
var databaseDirs = []string{"/var/lib/postgresql", "/var/lib/pgsql", "/var/lib/docker"}

// listExplicitReadPaths returns the paths that a grant of an ancestor does not make readable.
func listExplicitReadPaths() []string {
	databases, _ := resolvePaths(slices.DeleteFunc(slices.Clone(databaseDirs), func(dir string) bool { return !fileExists(dir) }))
	return slices.Concat([]string{"/dev", "/proc", "/sys"}, databases, ListPrivateConfigFiles())
}

// ListPrivateConfigFiles returns the system configuration that is not world-readable, such as /etc/shadow or a service's environment file.
// The sandbox cannot deny chmod, so a command can remove a file that its user owns from the next result. See Protection.PrivateFiles.
func ListPrivateConfigFiles() (paths []string) {
	configDirs, _ := resolvePaths([]string{"/etc", "/usr/local/etc"})
	for _, dir := range configDirs {
		paths = append(paths, listPrivateFiles(dir)...)
	}
	return paths
}

// listPrivateFiles returns the files and directories under root that are not world-readable.
func listPrivateFiles(root string) (paths []string) {
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error { // the callback returns no error
		if err != nil || entry.Type() == fs.ModeSymlink {
			return nil //nolint:nilerr // the command cannot read a directory that this process cannot read
		}
		if info, err := entry.Info(); err == nil && info.Mode().Perm()&0o004 != 0 {
			return nil
		}
		if paths = append(paths, path); entry.IsDir() {
			return fs.SkipDir
		}
		return nil
	})
	return paths
}

// listExplicitWritePaths returns the paths that a grant of an ancestor does not make writable,
// because shells, cron and service managers execute files from them.
func listExplicitWritePaths() []string {
	paths := []string{"/usr", "/run", "/var/spool"}
	if home, err := os.UserHomeDir(); err == nil {
		dotfiles, _ := fs.Glob(os.DirFS(home), ".*") // the pattern is valid
		for _, name := range append(dotfiles, "Library") {
			paths = append(paths, filepath.Join(home, name))
		}
	}
	resolved, links := resolvePaths(paths)
	return append(resolved, links...)
}
