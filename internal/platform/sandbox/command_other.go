//go:build !darwin && !(linux && (amd64 || arm64))

package sandbox

import (
	"fmt"
	"os/exec"
	"runtime"
)

func buildCommand(Policy, string, []string, []string) (*exec.Cmd, error) {
	return nil, fmt.Errorf("%w: it requires macOS, or Linux on amd64 or arm64, and this is %s/%s", ErrUnsupported, runtime.GOOS, runtime.GOARCH)
}

// CheckMountNamespace returns ErrUnsupported.
func CheckMountNamespace(Policy) error { return ErrUnsupported }
