//go:build amd64 || arm64

package sandbox

import (
	"math"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Offsets in struct seccomp_data. Both architectures are little-endian, so an argument's low 32 bits come first.
const (
	syscallNumberOffset = 0
	architectureOffset  = 4
	argumentsOffset     = 16
)

const (
	x32SyscallBit  = 0x40000000
	socketTypeMask = 0xf // excludes SOCK_CLOEXEC and SOCK_NONBLOCK
)

// syscallRule fails a system call with errno if all of its conditions hold.
type syscallRule struct {
	number     uint32
	errno      unix.Errno
	conditions []condition
}

// condition compares the masked low 32 bits of an argument with a value.
type condition struct {
	argIndex    uint32
	mask, value uint32
	test        bpf.JumpTest
}

func matchBits(argIndex, mask, value uint32) condition {
	return condition{argIndex, mask, value, bpf.JumpEqual}
}

func matchEqual(argIndex, value uint32) condition { return matchBits(argIndex, math.MaxUint32, value) }

func matchNotEqual(argIndex, value uint32) condition {
	return condition{argIndex, math.MaxUint32, value, bpf.JumpNotEqual}
}

// listSyscallRules returns the rules for operations that Landlock does not restrict at the given ABI version.
func listSyscallRules(abi int, policy Policy, parentPID int) (rules []syscallRule) {
	deny := func(number uint32, errno unix.Errno, conditions ...condition) {
		rules = append(rules, syscallRule{number, errno, conditions})
	}
	for _, number := range []uint32{
		unix.SYS_IO_URING_SETUP, unix.SYS_OPENAT2, // seccomp cannot inspect their arguments; callers fall back after ENOSYS
		unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN,
		// Kernel keyrings and System V IPC are shared by all processes of a user, including PostgreSQL.
		unix.SYS_KEYCTL, unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY,
		unix.SYS_SHMGET, unix.SYS_SHMAT, unix.SYS_SHMCTL, unix.SYS_SEMGET, unix.SYS_SEMOP, unix.SYS_SEMTIMEDOP, unix.SYS_SEMCTL,
		unix.SYS_MSGGET, unix.SYS_MSGSND, unix.SYS_MSGRCV, unix.SYS_MSGCTL,
	} {
		deny(number, unix.ENOSYS)
	}
	deny(unix.SYS_PRLIMIT64, unix.EPERM, matchNotEqual(0, 0))     // another process's limits
	deny(unix.SYS_IOCTL, unix.EPERM, matchEqual(1, unix.TIOCSTI)) // input injection into an inherited terminal

	for number, flagsIndex := range openFlagsIndexes {
		// Access mode 3 requests neither reading nor writing, so Landlock allows it on any file.
		deny(number, unix.EACCES, matchBits(flagsIndex, unix.O_ACCMODE, unix.O_ACCMODE))
		if abi < abiTruncate {
			deny(number, unix.EACCES, matchBits(flagsIndex, unix.O_ACCMODE|unix.O_TRUNC, unix.O_RDONLY|unix.O_TRUNC))
		}
	}
	if abi < abiTruncate {
		deny(unix.SYS_TRUNCATE, unix.EACCES) // ftruncate remains, and requires a descriptor that is open for writing
	}

	if abi < abiScopes {
		// A filter cannot identify the command's descendants, so it protects only the parent's PID and rejects kill(-1).
		for _, number := range []uint32{unix.SYS_KILL, unix.SYS_TKILL, unix.SYS_TGKILL, unix.SYS_RT_SIGQUEUEINFO, unix.SYS_RT_TGSIGQUEUEINFO, unix.SYS_PIDFD_OPEN} {
			deny(number, unix.EPERM, matchEqual(0, uint32(parentPID)))
		}
		deny(unix.SYS_KILL, unix.EPERM, matchEqual(0, math.MaxUint32))
	}

	otherFamily := []condition{matchNotEqual(0, unix.AF_NETLINK)} // getifaddrs uses NETLINK_ROUTE
	if policy.Network {
		otherFamily = append(otherFamily, matchNotEqual(0, unix.AF_INET), matchNotEqual(0, unix.AF_INET6))
	}
	if abi >= abiUnixSockets {
		otherFamily = append(otherFamily, matchNotEqual(0, unix.AF_UNIX))
	} else if policy.MountNamespace {
		// The C library opens a datagram socket to look up a network interface. The system's datagram sockets are outside the namespace.
		otherFamily = append(otherFamily, matchNotEqual(0, unix.AF_UNIX))
		deny(unix.SYS_SOCKET, unix.EACCES, matchEqual(0, unix.AF_UNIX), condition{1, socketTypeMask, unix.SOCK_DGRAM, bpf.JumpNotEqual})
	} else {
		// Unlike a stream pair, a datagram pair can send to any pathname socket. AF_UNIX treats SOCK_RAW as SOCK_DGRAM.
		deny(unix.SYS_SOCKETPAIR, unix.EACCES, matchBits(1, socketTypeMask, unix.SOCK_DGRAM))
		deny(unix.SYS_SOCKETPAIR, unix.EACCES, matchBits(1, socketTypeMask, unix.SOCK_RAW))
	}
	deny(unix.SYS_SOCKET, unix.EACCES, otherFamily...)
	deny(unix.SYS_SOCKET, unix.EACCES, matchEqual(0, unix.AF_NETLINK), matchNotEqual(2, unix.NETLINK_ROUTE))
	deny(unix.SYS_SOCKETPAIR, unix.EACCES, matchNotEqual(0, unix.AF_UNIX))

	// MPTCP, SMC (both above IPPROTO_RAW) and TCP Fast Open open TCP connections without Landlock's port check.
	deny(unix.SYS_SOCKET, unix.EPROTONOSUPPORT, condition{2, math.MaxUint32, unix.IPPROTO_RAW, bpf.JumpGreaterThan})
	deny(unix.SYS_SENDTO, unix.EOPNOTSUPP, matchBits(3, unix.MSG_FASTOPEN, unix.MSG_FASTOPEN))
	deny(unix.SYS_SENDMSG, unix.EOPNOTSUPP, matchBits(2, unix.MSG_FASTOPEN, unix.MSG_FASTOPEN))
	deny(unix.SYS_SENDMMSG, unix.EOPNOTSUPP, matchBits(3, unix.MSG_FASTOPEN, unix.MSG_FASTOPEN))
	return rules
}

// compileFilter returns a BPF program that applies the rules. It rejects the i386, x32 and AArch32 ABIs, whose system call numbers differ.
func compileFilter(rules []syscallRule) []bpf.Instruction {
	loadNumber := bpf.LoadAbsolute{Off: syscallNumberOffset, Size: 4}
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: architectureOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: auditArchitecture, SkipTrue: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS},
		loadNumber,
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: x32SyscallBit, SkipTrue: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
	}
	for _, rule := range rules {
		// A failed test skips the remaining conditions, of three instructions each, and the return instruction.
		remaining := uint8(3*len(rule.conditions) + 1)
		program = append(program, loadNumber, bpf.JumpIf{Cond: bpf.JumpEqual, Val: rule.number, SkipFalse: remaining})
		for _, c := range rule.conditions {
			remaining -= 3
			program = append(program,
				bpf.LoadAbsolute{Off: argumentsOffset + 8*c.argIndex, Size: 4},
				bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: c.mask},
				bpf.JumpIf{Cond: c.test, Val: c.value, SkipFalse: remaining})
		}
		program = append(program, bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(rule.errno)})
	}
	return append(program, bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW})
}

// applySeccomp installs the rules on the calling thread.
func applySeccomp(rules []syscallRule) error {
	assembled, err := bpf.Assemble(compileFilter(rules))
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(assembled))
	for index, instruction := range assembled {
		filter[index] = unix.SockFilter{Code: instruction.Op, Jt: instruction.Jt, Jf: instruction.Jf, K: instruction.K}
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}
