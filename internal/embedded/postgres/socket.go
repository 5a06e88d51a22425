package postgres

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"regexp"
)

// shortPathPattern matches a directory that needs no escaping in a connection URL, and whose socket path
// fits into 104 bytes, the lowest limit among the supported systems.
var shortPathPattern = regexp.MustCompile(`^[\w./-]{1,88}$`)

// socketDir is the directory through which clients connect: the home directory or, if that does not match
// shortPathPattern, a short symbolic link to it. The home directory's mode restricts access in both cases.
type socketDir struct{ path, home string }

// prepareSocketDir reuses the short link's name from the previous start, so that other processes can reconnect after a restart.
func prepareSocketDir(home string) (*socketDir, error) {
	if shortPathPattern.MatchString(home) {
		return &socketDir{home, home}, nil
	}
	recordPath := home + ".link" // a symbolic link that stores the short link's name
	if previousPath, err := os.Readlink(recordPath); err == nil {
		// Creating the link again proves that no other user or data directory owns the name.
		if dir := (&socketDir{previousPath, home}); dir.remove() == nil && os.Symlink(home, dir.path) == nil {
			return dir, nil
		}
		_ = os.Remove(recordPath) // a failure is reported by os.Symlink below
	}
	// os.TempDir is not used, because its path can also be too long.
	dir := &socketDir{"/tmp/toolgate-" + rand.Text(), home}
	if err := errors.Join(os.Symlink(dir.path, recordPath), os.Symlink(home, dir.path)); err != nil {
		return nil, fmt.Errorf("create a short path to PostgreSQL's socket: %w", err)
	}
	return dir, nil
}

// remove deletes the short link, if there is one and it points to home.
func (d *socketDir) remove() error {
	if target, _ := os.Readlink(d.path); target != d.home {
		return nil
	}
	return os.Remove(d.path)
}
