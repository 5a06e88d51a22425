package launch

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// placeholders are empty settings that exist only during a run, because a mount namespace can protect only a path that exists.
// Deleting one would also remove its mount from a concurrent run, so each run holds a shared lock on every protected path.
type placeholders struct {
	locked, created []*os.File
}

// getEmptyContent returns the content of a settings file without settings, and false if path names a directory.
func getEmptyContent(path string) (content string, isFile bool) {
	switch filepath.Ext(strings.TrimPrefix(filepath.Base(path), ".")) {
	case ".json":
		return "{}\n", true
	case ".toml":
		return "", true
	}
	return "", false
}

// createEmpty creates path as empty settings. It returns fs.ErrExist if path exists.
func createEmpty(path string) error {
	content, isFile := getEmptyContent(path)
	if !isFile {
		return os.Mkdir(path, 0o755)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	return errors.Join(err, file.Close())
}

// acquire locks path, and creates it if it is missing. If that fails, the sandbox protects path by denying new entries in its directory.
func (p *placeholders) acquire(path string) {
	createErr := createEmpty(path)
	if createErr != nil && !errors.Is(createErr, fs.ErrExist) {
		return
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return
	}
	_ = unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) // where locks are unsupported, release deletes nothing
	if p.locked = append(p.locked, file); createErr == nil {
		p.created = append(p.created, file)
	}
}

// release deletes the placeholders that are still empty, unless another run uses them.
func (p *placeholders) release() {
	for _, file := range p.locked {
		if slices.Contains(p.created, file) && unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			expected, isFile := getEmptyContent(file.Name())
			if content, _ := os.ReadFile(file.Name()); !isFile || string(content) == expected {
				_ = os.Remove(file.Name()) // fails for a directory that has entries
			}
		}
		_ = file.Close()
	}
}
