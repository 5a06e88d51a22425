package mcpstdio

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"toolgate/connectors"
	"toolgate/internal/platform/ids"
)

// Names of the home directories that do not belong to a single caller.
const (
	discoveryHome = "discovery" // its process never runs a call
	sharedHome    = "shared"
)

const (
	// npxCacheDir contains the packages that npx installed. It has no absolute paths, so it can be copied to another home directory.
	npxCacheDir = ".npm/_npx"
	// readySuffix names a marker file next to a home directory. It exists if the last process there completed its handshake, and therefore its installation.
	readySuffix = ".ready"
)

// PrivateDirs manages the directories of sandboxed processes:
// Root/homes/CONNECTION/IDENTITY/NAME is a persistent HOME, and Root/tmp/RANDOM is one process's TMPDIR.
// Several workers may use the same Root.
type PrivateDirs struct{ Root string }

func (d PrivateDirs) getHomesDir() string { return filepath.Join(d.Root, "homes") }
func (d PrivateDirs) getTempRoot() string { return filepath.Join(d.Root, "tmp") }

// getPrincipalID returns the ID of the caller's gateway token, or otherwise of its agent.
func getPrincipalID(caller connectors.Caller) ids.UUID { return cmp.Or(caller.TokenID, caller.AgentID) }

// formatHomeName returns the name of a caller's home directory, which listHomeDirs parses.
func formatHomeName(caller connectors.Caller) string {
	return fmt.Sprintf("%s.%.8x", getPrincipalID(caller), sha256.Sum256([]byte(caller.GetSessionKey())))
}

// processDirs are the directories of one running process. The pointer is nil for a process without a sandbox.
type processDirs struct {
	home, temp string
	tempLock   *os.File // a flock on temp, which marks it as in use
}

// createProcessDirs creates the process's TMPDIR, and its HOME unless that exists.
func (d PrivateDirs) createProcessDirs(spec launchSpec) (_ *processDirs, err error) {
	identityDir := filepath.Join(d.getHomesDir(), string(spec.connectionID), string(spec.identityID))
	if err := errors.Join(os.MkdirAll(identityDir, 0o700), os.MkdirAll(d.getTempRoot(), 0o700)); err != nil {
		return nil, err
	}
	dirs := &processDirs{home: filepath.Join(identityDir, spec.homeName)}
	if dirs.temp, err = os.MkdirTemp(d.getTempRoot(), ""); err != nil {
		return nil, err
	}
	if dirs.tempLock, err = lockDir(dirs.temp); err != nil {
		return nil, err
	}
	_ = os.Remove(dirs.home + readySuffix) // absent before the first handshake
	if _, err := os.Stat(dirs.home); err != nil {
		dirs.seedHome(filepath.Join(identityDir, discoveryHome))
	}
	if err := os.MkdirAll(dirs.home, 0o700); err != nil {
		return nil, errors.Join(err, dirs.close())
	}
	return dirs, nil
}

// seedHome creates the home directory with a copy of the packages that npx installed in source. After a failure, npx installs them again.
func (dirs *processDirs) seedHome(source string) {
	if _, err := os.Stat(source + readySuffix); err != nil {
		return
	}
	root, err := os.OpenRoot(source) // the discovery process can create symbolic links to files outside source
	if err != nil {
		return
	}
	defer func() { _ = root.Close() }()
	staging := filepath.Join(dirs.temp, "home")
	if cache, err := fs.Sub(root.FS(), npxCacheDir); err == nil && os.CopyFS(filepath.Join(staging, npxCacheDir), cache) == nil {
		_ = os.Chmod(staging, 0o700)
		_ = os.Rename(staging, dirs.home) // fails if another worker created the home first
	}
}

// markReady allows seedHome to copy from a discovery home directory. A failure only slows other callers' first starts.
func (dirs *processDirs) markReady() {
	if dirs != nil && filepath.Base(dirs.home) == discoveryHome {
		_ = os.WriteFile(dirs.home+readySuffix, nil, 0o600)
	}
}

func (dirs *processDirs) close() error {
	if dirs == nil {
		return nil
	}
	return errors.Join(removeTree(dirs.temp), dirs.tempLock.Close())
}

// lockDir acquires an exclusive flock without blocking. Closing the file releases it.
func lockDir(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// homeDir is a caller's home directory, or the parent of all home directories of a connection or an identity.
type homeDir struct {
	path    string
	ownerID ids.UUID // the connection, identity, agent or gateway token
}

// homeLevelCount is the depth of a home directory: CONNECTION/IDENTITY/NAME.
const homeLevelCount = 3

// listHomeDirs returns the directories of all connections, identities and callers under parent, parents before children.
func listHomeDirs(parent string, levelCount int) (dirs []homeDir) {
	entries, _ := os.ReadDir(parent) // absent before the first start
	for _, entry := range entries {
		prefix, _, _ := strings.Cut(entry.Name(), ".")
		if id, err := ids.Parse(prefix); err == nil {
			path := filepath.Join(parent, entry.Name())
			if dirs = append(dirs, homeDir{path, id}); levelCount > 1 {
				dirs = append(dirs, listHomeDirs(path, levelCount-1)...)
			}
		}
	}
	return dirs
}

// isUsedBy reports whether the slot has a process that belongs to the directory's owner.
func (h homeDir) isUsedBy(slot connectors.Slot) bool {
	isOwner := h.ownerID == slot.ConnectionID || h.ownerID == slot.GrantID || h.ownerID == getPrincipalID(slot.GetOwner())
	return isOwner && (slot.StoppedAt == nil || slot.InFlight > 0)
}

// removeStaleTempDirs deletes the temporary directories that remain after a worker was killed.
func (d PrivateDirs) removeStaleTempDirs() (err error) {
	entries, _ := os.ReadDir(d.getTempRoot()) // absent before the first start
	for _, entry := range entries {
		if info, err := entry.Info(); err != nil || time.Since(info.ModTime()) < time.Minute {
			continue // a new directory may not be locked yet
		}
		path := filepath.Join(d.getTempRoot(), entry.Name())
		if lock, lockErr := lockDir(path); lockErr == nil {
			err = errors.Join(err, removeTree(path), lock.Close())
		}
	}
	return err
}

// removeTree is os.RemoveAll that also removes read-only directories, such as those of Go's module cache.
func removeTree(root string) error {
	if os.RemoveAll(root) == nil {
		return nil
	}
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700) // the following RemoveAll reports any error
		}
		return nil
	})
	return os.RemoveAll(root)
}

// privateFilesName is a file in PrivateDirs.Root. It lists, one per line, the configuration files that were not world-readable at any server's start.
// They stay hidden, because a server can make a file that its user owns world-readable and then restart.
const privateFilesName = "private-files"

func (d PrivateDirs) readPrivateFiles() []string {
	content, _ := os.ReadFile(filepath.Join(d.Root, privateFilesName)) // absent before the first start
	return slices.DeleteFunc(strings.Split(string(content), "\n"), func(path string) bool { return !filepath.IsAbs(path) })
}

// recordPrivateFiles adds the paths that are not yet listed. It appends in one write, because several workers may use the same Root.
func (d PrivateDirs) recordPrivateFiles(paths []string) error {
	recorded := d.readPrivateFiles()
	// The sandbox's policy is encoded as JSON, which has no representation for invalid UTF-8.
	paths = slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		return slices.Contains(recorded, path) || strings.Contains(path, "\n") || !utf8.ValidString(path)
	})
	if len(paths) == 0 {
		return nil
	}
	file, err := os.OpenFile(filepath.Join(d.Root, privateFilesName), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err == nil {
		_, err = file.WriteString("\n" + strings.Join(paths, "\n") + "\n") // an earlier write may have been partial
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		return fmt.Errorf("record the private configuration files: %w", err)
	}
	return nil
}
