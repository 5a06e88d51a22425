// Package sandbox starts a command that can use only the paths and the network access that a Policy grants.
// It uses Landlock and seccomp on Linux and Seatbelt on macOS. It returns an error if it cannot enforce the policy.
package sandbox

import (
	"errors"
	"os/exec"
	"path/filepath"
	"slices"
)

// ErrUnsupported is wrapped by the error for a policy that this host cannot enforce.
var ErrUnsupported = errors.New("the sandbox is unavailable")

// Policy is everything that a command may access, in addition to the system directories. All paths are absolute.
type Policy struct {
	Grants
	Protection
	// PrivateDirs are writable even if they are inside SecretPaths.
	PrivateDirs []string
	// PrivateReadOnlyDirs are readable even if they are inside SecretPaths.
	PrivateReadOnlyDirs []string
	// Interactive is for a command that a user runs in a terminal, with access to much of the home directory. It allows terminal control.
	// On Linux it denies Unix stream sockets at every Landlock ABI, because programs outside the sandbox listen on sockets in those directories.
	Interactive bool
	// MountNamespace enforces the path rules on Linux with a mount namespace instead of Landlock. The command then has its own /tmp, /dev/shm
	// and /dev/pts, can read /proc, and can create files next to a protected path. It requires Interactive, and that CheckMountNamespace succeeds.
	MountNamespace bool
}

// Grants are the permissions of one command. A path covers its subtree, and the most specific path takes precedence.
// A path that does not exist is ignored.
type Grants struct {
	ReadOnly []string
	Writable []string
	Network  bool
	// AllowedPorts exempts ports from Protection.Services, if the service authenticates its clients.
	AllowedPorts []uint16
}

// Protection lists the resources that no grant can expose.
type Protection struct {
	SecretPaths  []string // neither readable nor writable
	ProgramPaths []string // not writable, because they are executed outside the sandbox
	// PrivateFiles are results of earlier calls to ListPrivateConfigFiles. Only a grant that names one makes it readable.
	PrivateFiles []string
	Services     []Service
	// MaxLandlockABI, if set, restricts the sandbox to the features of an older kernel.
	MaxLandlockABI *int
}

// AddLinkTargets returns p with the current targets of its paths added.
// A command can make a link unresolvable by changing its directory's mode, which must not leave the target unprotected.
func (p Protection) AddLinkTargets() Protection {
	secrets, _ := resolvePaths(p.SecretPaths)
	programs, _ := resolvePaths(p.ProgramPaths)
	p.SecretPaths, p.ProgramPaths = sortUnique(append(secrets, p.SecretPaths...)), sortUnique(append(programs, p.ProgramPaths...))
	return p
}

// Service is a TCP service that the command must not use. Its port is blocked for every host, because Landlock cannot match addresses.
type Service struct {
	Name string `json:"name"`
	Port uint16 `json:"port"`
	// Authenticated means that the service rejects a client without credentials, so blocking its port is optional.
	Authenticated bool `json:"authenticated"`
}

// Command returns a command that runs program under the policy, with exactly the variables in env.
// The caller may set Dir and the standard streams, and SysProcAttr unless the policy has MountNamespace. It must not set Env or ExtraFiles.
// The started process has the program's PID. If the policy cannot be applied, it prints the cause and exits with status 126.
func Command(policy Policy, program string, args, env []string) (*exec.Cmd, error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return nil, err
	}
	if path, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	return buildCommand(policy, path, args, env)
}

// listBlockedServices returns the services whose ports the policy blocks. With the network off, no port rule is needed.
func (p Policy) listBlockedServices() []Service {
	return slices.DeleteFunc(slices.Clone(p.Services), func(service Service) bool {
		return !p.Network || service.Authenticated && slices.Contains(p.AllowedPorts, service.Port)
	})
}
