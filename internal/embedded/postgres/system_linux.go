package postgres

import "syscall"

const unicodeLocale = "C.UTF-8"

// setParentDeathSignal makes the kernel send fastShutdown to the child when this process exits, even by SIGKILL.
func setParentDeathSignal(attr *syscall.SysProcAttr) { attr.Pdeathsig = fastShutdown }

// getChildHomePath returns the path by which PostgreSQL accesses the home directory. If it runs as another user, the path uses
// the inherited descriptor, so that user needs no access to the parent directories, which contain Toolgate's keys.
func (c *cluster) getChildHomePath() string {
	if c.account != nil {
		return "/proc/self/fd/3"
	}
	return c.home
}
