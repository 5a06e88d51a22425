package sandbox

import (
	"fmt"
	"os/exec"
)

const sandboxExecPath = "/usr/bin/sandbox-exec"

func buildCommand(policy Policy, path string, args, env []string) (*exec.Cmd, error) {
	if !fileExists(sandboxExecPath) {
		return nil, fmt.Errorf("%w: %s does not exist", ErrUnsupported, sandboxExecPath)
	}
	profile, parameters := buildSeatbeltProfile(buildPathRules(policy), policy.Network, policy.listBlockedServices())
	if policy.Interactive {
		profile += seatbeltTerminal
	}
	cmd := exec.Command(sandboxExecPath, "-p", profile)
	for _, parameter := range parameters {
		cmd.Args = append(cmd.Args, "-D", parameter)
	}
	cmd.Args = append(append(cmd.Args, path), args...)
	cmd.Env = append([]string{}, env...) // a nil Env would inherit this process's variables
	return cmd, nil
}

// CheckMountNamespace returns nil: Seatbelt has deny rules, so it ignores Policy.MountNamespace.
func CheckMountNamespace(Policy) error { return nil }

// seatbeltTerminal allows controlling the inherited terminal, and using the pseudoterminals that the command creates.
const seatbeltTerminal = `(allow pseudo-tty)
(allow file-read* file-write* file-ioctl (literal "/dev/tty") (literal "/dev/ptmx"))
(allow file-read* file-write* (require-all (regex #"^/dev/ttys[0-9]+") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+"))
`
