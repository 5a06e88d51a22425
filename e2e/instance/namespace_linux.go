package instance

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

const namespaceVariable = "E2E_IN_MOUNT_NAMESPACE"

// IsInMountNamespace reports whether NewMountNamespaceCommand started this process.
func IsInMountNamespace() bool { return os.Getenv(namespaceVariable) != "" }

// NewMountNamespaceCommand returns a command that runs this program in its own user and mount namespaces, where any user may mount a tmpfs.
func NewMountNamespaceCommand(ctx context.Context, args ...string) *exec.Cmd {
	const unprivilegedID = 65534 // PostgreSQL cannot run as root
	cmd := exec.CommandContext(ctx, "/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), namespaceVariable+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: cmp.Or(os.Getuid(), unprivilegedID), HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: cmp.Or(os.Getgid(), unprivilegedID), HostID: os.Getgid(), Size: 1}},
		AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN},
		Pdeathsig:   syscall.SIGTERM,
	}
	return cmd
}
