//go:build !linux

package postgres

import "syscall"

const unicodeLocale = "en_US.UTF-8"

// setParentDeathSignal does nothing, because only Linux has that signal. The next start stops an orphaned postmaster, in lockHomeDir.
func setParentDeathSignal(*syscall.SysProcAttr) {}

// getChildHomePath returns the path by which PostgreSQL accesses the home directory.
func (c *cluster) getChildHomePath() string { return c.home }
