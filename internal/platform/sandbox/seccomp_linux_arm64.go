package sandbox

import "golang.org/x/sys/unix"

const auditArchitecture = unix.AUDIT_ARCH_AARCH64

// openFlagsIndexes maps each system call that opens a path to the index of its flags argument.
var openFlagsIndexes = map[uint32]uint32{unix.SYS_OPENAT: 2}
