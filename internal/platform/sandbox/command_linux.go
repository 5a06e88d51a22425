//go:build amd64 || arm64

package sandbox

import (
	"encoding/json/v2"
	"fmt"
	"math"
	"os"
	"os/exec"
	"strings"

	landlock "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"
)

// os/exec has no hook between fork and exec. The command therefore starts as a copy of this executable, the launcher,
// which restricts itself and then replaces itself with the program.
const (
	launcherName = "toolgate-sandbox" // the launcher's argv[0]
	// envPrefix hides the program's variables from the launcher, on which LD_PRELOAD or GODEBUG would act before it is restricted.
	envPrefix    = "SANDBOXED_"
	launcherExit = 126
)

// launchSpec is the launcher's first argument. The program's path and its arguments follow it.
type launchSpec struct {
	Policy Policy
	ABI    int
}

// The launcher runs during package initialization, so no importer can omit it, and it runs locked to the main thread.
func init() {
	if len(os.Args) >= 3 && os.Args[0] == launcherName {
		fmt.Fprintln(os.Stderr, "sandbox:", runLauncher(os.Args[1], os.Args[2:]))
		os.Exit(launcherExit)
	}
}

func buildCommand(policy Policy, path string, args, env []string) (*exec.Cmd, error) {
	abi, err := selectABI(policy)
	if err != nil {
		return nil, err
	}
	spec, err := json.Marshal(launchSpec{policy, abi})
	if err != nil {
		return nil, err
	}
	cmd := &exec.Cmd{Path: "/proc/self/exe", Args: append([]string{launcherName, string(spec), path}, args...)}
	cmd.Env = []string{"HOME=" + os.Getenv("HOME")} // for listExplicitWritePaths
	for _, variable := range env {
		cmd.Env = append(cmd.Env, envPrefix+variable)
	}
	if policy.MountNamespace {
		cmd.SysProcAttr = buildNamespaceAttributes(abi)
	}
	return cmd, nil
}

// selectABI returns the Landlock ABI version to use, or an error if that version cannot enforce the policy.
func selectABI(policy Policy) (int, error) {
	abi, err := landlock.LandlockGetABIVersion()
	if policy.MaxLandlockABI != nil && err == nil {
		if abi = min(abi, *policy.MaxLandlockABI); abi < 1 {
			err = unix.ENOSYS
		}
	}
	if err != nil {
		return 0, fmt.Errorf("%w: this kernel does not provide Landlock (%w). Use Linux 5.13 or later with landlock in the lsm= boot parameter, "+
			"and in a container allow the landlock_* system calls", ErrUnsupported, err)
	}
	if policy.Interactive {
		abi = min(abi, abiUnixSockets-1)
	}
	for _, service := range policy.listBlockedServices() {
		if abi < abiTCPPorts && !service.Authenticated {
			return 0, fmt.Errorf("%w: %s on port %d accepts clients without credentials, and Landlock ABI %d cannot block a TCP port. "+
				"Require authentication there, turn the sandbox's network off, or use Linux 6.7 or later", ErrUnsupported, service.Name, service.Port, abi)
		}
	}
	return abi, nil
}

// runLauncher restricts the calling thread and executes argv, which ends all other threads. It returns only on failure.
func runLauncher(encodedSpec string, argv []string) error {
	var spec launchSpec
	if err := json.Unmarshal([]byte(encodedSpec), &spec); err != nil {
		return fmt.Errorf("decode the policy: %w", err)
	}
	var env []string
	for _, variable := range os.Environ() {
		if variable, found := strings.CutPrefix(variable, envPrefix); found {
			env = append(env, variable)
		}
	}
	if spec.Policy.MountNamespace {
		if err := replaceRoot(spec.Policy); err != nil {
			return fmt.Errorf("build the mount namespace: %w", err)
		}
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("set no_new_privs: %w", err)
	}
	if err := applyLandlock(spec.Policy, spec.ABI); err != nil {
		return fmt.Errorf("apply the Landlock ruleset: %w", err)
	}
	if err := dropCapabilities(spec.Policy); err != nil {
		return fmt.Errorf("drop capabilities: %w", err)
	}
	// Landlock does not restrict a descriptor that is already open, such as one inherited from a shell.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("close inherited file descriptors: %w", err)
	}
	if err := applySeccomp(listSyscallRules(spec.ABI, spec.Policy, os.Getppid())); err != nil {
		return fmt.Errorf("apply the seccomp filter: %w", err)
	}
	return fmt.Errorf("execute %s: %w", argv[0], unix.Exec(argv[0], argv, env))
}

// dropCapabilities keeps at most CAP_DAC_OVERRIDE, with which root can use a granted path that another user owns. It does not bypass Landlock.
// With no_new_privs set, execve does not restore the other capabilities.
// In a mount namespace, root also keeps CAP_SETFCAP, without which the command cannot create a user namespace for a sandbox of its own.
func dropCapabilities(policy Policy) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var current [2]unix.CapUserData
	if err := unix.Capget(&header, &current[0]); err != nil {
		return err
	}
	retained := current[0].Effective & (1 << unix.CAP_DAC_OVERRIDE)
	if policy.MountNamespace {
		retained |= current[0].Effective & (1 << unix.CAP_SETFCAP)
	}
	reduced := [2]unix.CapUserData{{Effective: retained, Permitted: retained}}
	return unix.Capset(&header, &reduced[0])
}
