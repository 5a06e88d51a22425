package osservice

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// CheckSystemProgram returns an error unless every user can execute the program at path, and only root can replace it.
// A user who can replace a program of the system-wide service can read its keys.
func CheckSystemProgram(path string) error {
	for _, entry := range []string{path, resolveLinks(path)} {
		for ; entry != filepath.Dir(entry); entry = filepath.Dir(entry) {
			info, err := os.Stat(entry)
			if err != nil {
				return err
			}
			if err := checkPermissions(info.Mode(), info.Sys().(*syscall.Stat_t).Uid); err != nil {
				return fmt.Errorf("a system-wide service cannot run %s, because %s %w", path, entry, err)
			}
		}
	}
	return nil
}

func checkPermissions(mode os.FileMode, ownerUID uint32) error {
	isStickyDir := mode.IsDir() && mode&os.ModeSticky != 0
	switch {
	case ownerUID != 0 || mode&0o022 != 0 && !isStickyDir:
		return fmt.Errorf("is writable by a user other than root (owner %d, mode %04o)", ownerUID, mode.Perm())
	case mode&0o001 == 0:
		return fmt.Errorf("is not accessible to other users (mode %04o)", mode.Perm())
	}
	return nil
}

// resolveLinks returns the target of path, or path if it cannot be resolved.
func resolveLinks(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}
