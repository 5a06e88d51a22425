//go:build amd64 || arm64

package sandbox

import (
	"encoding/binary"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	probeArgument = "probe"
	nobodyID      = 65534
)

// With probeArgument, the test binary runs each "operation target" argument and prints a JSON object of their errors.
func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != probeArgument {
		os.Exit(m.Run())
	}
	results := map[string]string{}
	for _, probe := range os.Args[2:] {
		operation, target, _ := strings.Cut(probe, " ")
		if results[probe] = ""; probeOperations[operation] == nil {
			panic("unknown operation " + operation)
		} else if err := probeOperations[operation](target); err != nil {
			results[probe] = err.Error()
		}
	}
	_ = json.MarshalWrite(os.Stdout, results)
	unix.Exit(0) // os.Exit would sleep for 1 s under the race detector
}

func discardValue[T any](_ T, err error) error { return err }

func parseInt(text string) int {
	number, _ := strconv.Atoi(text)
	return number
}

func getLoopbackAddress(port string) unix.Sockaddr {
	return &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: parseInt(port)}
}

var probeOperations = map[string]func(target string) error{
	"read":     func(path string) error { return discardValue(os.ReadFile(path)) },
	"open":     func(path string) error { return discardValue(os.Open(path)) },
	"list":     func(path string) error { return discardValue(os.ReadDir(path)) },
	"write":    func(path string) error { return os.WriteFile(path, []byte("written"), 0o666) },
	"remove":   os.Remove,
	"rename":   func(path string) error { return os.Rename(path, path+".renamed") },
	"hardlink": func(path string) error { return os.Link(path, filepath.Join(os.Getenv("HOME"), "link")) },
	"truncate": func(path string) error { return os.Truncate(path, 0) },
	"open-truncate": func(path string) error {
		return discardValue(unix.Open(path, unix.O_RDONLY|unix.O_TRUNC, 0))
	},
	"open-mode-3": func(path string) error { return discardValue(unix.Open(path, unix.O_ACCMODE|unix.O_TRUNC, 0)) },
	"unix":        func(path string) error { return discardValue(net.Dial("unix", path)) },
	"abstract":    func(name string) error { return discardValue(net.Dial("unix", "@"+name)) },
	"unixgram": func(path string) error {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM, 0)
		if err != nil {
			return err
		}
		return unix.Sendto(pair[0], []byte("x"), 0, &unix.SockaddrUnix{Name: path})
	},
	"socketpair": func(string) error { return discardValue(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)) },
	"tcp":        func(port string) error { return discardValue(net.Dial("tcp", "127.0.0.1:"+port)) },
	"udp":        func(port string) error { return discardValue(net.Dial("udp", "127.0.0.1:"+port)) },
	"mptcp": func(port string) error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_MPTCP)
		return errors.Join(err, unix.Connect(fd, getLoopbackAddress(port)))
	},
	"fastopen": func(port string) error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
		return errors.Join(err, unix.Sendto(fd, []byte("x"), unix.MSG_FASTOPEN, getLoopbackAddress(port)))
	},
	"signal":  func(pid string) error { return unix.Kill(parseInt(pid), 0) },
	"prlimit": func(pid string) error { return unix.Prlimit(parseInt(pid), unix.RLIMIT_CORE, nil, &unix.Rlimit{}) },
	"spawn":   func(program string) error { return exec.Command(program).Run() },
}

// forEachConfiguration runs test at the ABI versions of Ubuntu 22.04, Debian 12, Ubuntu 24.04 and this kernel.
// If the tests run as root, it also runs each version as an unprivileged user.
func forEachConfiguration(t *testing.T, test func(t *testing.T, f *fixture)) {
	kernelABI, err := selectABI(Policy{})
	require.NoError(t, err)
	userIDs := []int{os.Getuid()}
	if os.Getuid() == 0 {
		userIDs = append(userIDs, nobodyID)
	}
	// The build directory is not accessible to other users.
	probePath := filepath.Join(createPublicDir(t), "probe")
	executable, err := os.ReadFile("/proc/self/exe")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(probePath, executable, 0o755))
	for _, abi := range []int{1, 2, 4, kernelABI} {
		for _, userID := range userIDs {
			t.Run(fmt.Sprintf("ABI %d uid %d", abi, userID), func(t *testing.T) {
				f := &fixture{t: t, root: createPublicDir(t), probePath: probePath, userID: userID, abi: min(abi, kernelABI)}
				f.policy.MaxLandlockABI, f.policy.ReadOnly = &abi, []string{probePath}
				test(t, f)
			})
		}
	}
}

func createPublicDir(t *testing.T) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, errors.Join(err, os.Chmod(filepath.Dir(dir), 0o755), os.Chmod(dir, 0o755)))
	return dir
}

type fixture struct {
	t               *testing.T
	root, probePath string
	userID, abi     int
	policy          Policy
}

func (f *fixture) getPath(name string) string { return filepath.Join(f.root, name) }

func (f *fixture) createFiles(names ...string) {
	for _, name := range names {
		require.NoError(f.t, os.MkdirAll(filepath.Dir(f.getPath(name)), 0o755))
		require.NoError(f.t, os.WriteFile(f.getPath(name), []byte("original"), 0o644))
	}
}

// assertAccess runs the probes in the sandbox, in order. "@" in a probe is the fixture's directory.
// The user owns every file there, so only the sandbox can deny access.
func (f *fixture) assertAccess(allowed, denied []string) {
	f.t.Helper()
	require.NoError(f.t, filepath.WalkDir(f.root, func(path string, _ os.DirEntry, err error) error {
		return errors.Join(err, os.Lchown(path, f.userID, -1))
	}))
	args := []string{probeArgument}
	for _, probe := range append(allowed, denied...) {
		args = append(args, strings.ReplaceAll(probe, "@", f.root))
	}
	cmd, err := Command(f.policy, f.probePath, args, []string{"HOME=" + f.getPath("data/home")})
	require.NoError(f.t, err)
	if cmd.Dir, cmd.Stderr = "/", os.Stderr; f.userID != os.Getuid() {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobodyID, Gid: nobodyID}}
	}
	output, err := cmd.Output()
	require.NoError(f.t, err)
	var results map[string]string
	require.NoError(f.t, json.Unmarshal(output, &results))
	require.Len(f.t, results, len(args)-1)
	for index, probe := range args[1:] {
		if index < len(allowed) {
			assert.Empty(f.t, results[probe], probe)
		} else {
			assert.Regexp(f.t, "permission denied|not permitted|not supported|cross-device", results[probe], probe)
		}
	}
}

func (f *fixture) listen(network, address string) net.Addr {
	listener, err := net.Listen(network, address)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = listener.Close() })
	return listener.Addr()
}

func (f *fixture) listenTCP() uint16 {
	return f.listen("tcp", "127.0.0.1:0").(*net.TCPAddr).AddrPort().Port()
}

func TestGrantsLimitFileAccess(t *testing.T) {
	forEachConfiguration(t, func(_ *testing.T, f *fixture) {
		f.createFiles("docs/file", "docs/drafts/file", "work/file", "work/config/file", "other/file")
		f.policy.ReadOnly = append(f.policy.ReadOnly, f.getPath("docs"), f.getPath("work/config"))
		f.policy.Writable = []string{f.getPath("work"), f.getPath("docs/drafts"), f.getPath("missing")}
		f.assertAccess(
			[]string{"read @/docs/file", "list @/docs", "write @/docs/drafts/new", "write @/work/file", "read @/work/config/file", "write /dev/null", "spawn /bin/true"},
			[]string{
				"read @/other/file", "list @/other", "write @/other/new", "truncate @/other/file", "open-mode-3 @/other/file",
				"write @/docs/file", "remove @/docs/file", "truncate @/docs/file", "open-truncate @/docs/file", "write @/work/config/file",
			})
	})
}

func TestGrantOfAncestorExcludesProtectedPaths(t *testing.T) {
	forEachConfiguration(t, func(t *testing.T, f *fixture) {
		f.createFiles("data/master.key", "data/home/file", "data/other-home/file", "sibling/file", "tools/bin/program", "links/file")
		require.NoError(t, errors.Join(os.Symlink("../data", f.getPath("links/data")), os.Symlink("data", f.getPath("alias"))))
		f.policy.Writable = []string{f.root, f.getPath("data"), f.getPath("alias/master.key")}
		f.policy.SecretPaths, f.policy.ProgramPaths = []string{f.getPath("links/data")}, []string{f.getPath("tools/bin")}
		f.policy.PrivateDirs = []string{f.getPath("data/home")}
		f.assertAccess(
			[]string{"list @", "write @/sibling/new", "read @/tools/bin/program", "write @/data/home/new", "list @/data/home"},
			[]string{
				"read @/data/master.key", "read @/alias/master.key", "read @/links/data/master.key", "read /proc/self/root@/data/master.key",
				"read @/data/other-home/file", "write @/data/new", "truncate @/data/master.key", "hardlink @/data/master.key",
				"rename @/data", "remove @/links/data", "write @/tools/bin/program", "write @/tools/bin/new", "rename @/tools",
			})
		assert.Equal(t, Access{
			ReadOnly: []string{f.probePath}, Writable: []string{f.root}, Hidden: []string{f.getPath("data")},
			WriteProtected: []string{f.getPath("links/data"), f.getPath("tools/bin")}, Rejected: f.policy.Writable[1:],
		}, f.policy.DescribeAccess())
	})
}

func TestSymlinkInWritableGrantDoesNotExtendAccess(t *testing.T) {
	forEachConfiguration(t, func(t *testing.T, f *fixture) {
		f.createFiles("work/file", "other/file")
		require.NoError(t, os.Symlink("../other", f.getPath("work/output")))
		f.policy.Writable = []string{f.getPath("work"), f.getPath("work/output")}
		f.assertAccess([]string{"write @/work/new"}, []string{"read @/work/output/file"})
	})
}

func TestGrantOfHomeLeavesDotfilesReadOnly(t *testing.T) {
	forEachConfiguration(t, func(t *testing.T, f *fixture) {
		t.Setenv("HOME", f.root)
		f.createFiles(".profile", ".cache/app/file", "notes/file")
		f.policy.Writable = []string{f.root, f.getPath(".cache/app")}
		f.assertAccess([]string{"write @/notes/file", "read @/.profile", "write @/.cache/app/file"}, []string{"write @/.profile", "write @/.cache/new"})
	})
}

func TestParentProcessAndUnixSocketsAreInaccessible(t *testing.T) {
	forEachConfiguration(t, func(t *testing.T, f *fixture) {
		f.listen("unix", f.getPath("stream"))
		f.listen("unix", "@"+f.root)
		datagrams, err := net.ListenPacket("unixgram", f.getPath("datagram"))
		require.NoError(t, err)
		defer func() { _ = datagrams.Close() }()
		pid := strconv.Itoa(os.Getpid())
		f.policy.Network = true
		f.assertAccess([]string{"socketpair", "read /proc/self/status"},
			[]string{"unix @/stream", "unixgram @/datagram", "abstract " + f.root, "signal " + pid, "prlimit " + pid, "read /proc/" + pid + "/cmdline"})
		f.policy.ReadOnly = append(f.policy.ReadOnly, "/proc")
		f.assertAccess([]string{"read /proc/" + pid + "/cmdline"}, []string{"read /proc/" + pid + "/environ", "open /proc/" + pid + "/mem"})
	})
}

func TestNetworkRestrictions(t *testing.T) {
	forEachConfiguration(t, func(t *testing.T, f *fixture) {
		servicePort, otherPort := f.listenTCP(), f.listenTCP()
		service, other := fmt.Sprint(servicePort), fmt.Sprint(otherPort)
		f.policy.Services = []Service{{Name: "Temporal", Port: servicePort}}
		f.assertAccess(nil, []string{"tcp " + other, "udp " + other})

		f.policy.Network, f.policy.AllowedPorts = true, []uint16{servicePort}
		if f.abi < abiTCPPorts {
			_, err := Command(f.policy, f.probePath, nil, nil)
			require.ErrorIs(t, err, ErrUnsupported)
			assert.ErrorContains(t, err, "Temporal on port "+service+" accepts clients without credentials")
		} else {
			f.assertAccess([]string{"tcp " + other, "udp " + other}, []string{"tcp " + service, "mptcp " + service, "fastopen " + service})
		}
		f.policy.Services[0].Authenticated = true
		f.assertAccess([]string{"tcp " + service}, nil)
	})
}

func TestCommandFailsWithoutLandlock(t *testing.T) {
	_, err := Command(Policy{Protection: Protection{MaxLandlockABI: new(0)}}, "true", nil, nil)
	require.ErrorIs(t, err, ErrUnsupported)
	assert.ErrorContains(t, err, "Linux 5.13 or later")
}

func TestCommandGetsOnlyGivenEnvironmentAndNoPrivileges(t *testing.T) {
	cmd, err := Command(Policy{}, "env", nil, []string{"A=1", "GODEBUG=inittrace=1"})
	require.NoError(t, err)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err)
	assert.Equal(t, "A=1\nGODEBUG=inittrace=1\n", string(output))

	cmd, err = Command(Policy{}, "cat", []string{"/proc/self/status"}, nil)
	require.NoError(t, err)
	output, err = cmd.CombinedOutput()
	require.NoError(t, err)
	assert.Regexp(t, `(?s)CapPrm:\t0{15}[02]\n.*NoNewPrivs:\t1\nSeccomp:\t2`, string(output))
}

func TestFilterRejectsOtherSyscallABIs(t *testing.T) {
	machine, err := bpf.NewVM(compileFilter(listSyscallRules(1, Policy{Grants: Grants{Network: true}}, 1)))
	require.NoError(t, err)
	runFilter := func(architecture, number uint32) uint32 {
		data := make([]byte, 64) // unlike seccomp, the BPF interpreter loads big-endian words
		binary.BigEndian.PutUint32(data[syscallNumberOffset:], number)
		binary.BigEndian.PutUint32(data[architectureOffset:], architecture)
		action, err := machine.Run(data)
		require.NoError(t, err)
		return uint32(action)
	}
	const notImplemented = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)
	assert.Equal(t, uint32(unix.SECCOMP_RET_ALLOW), runFilter(auditArchitecture, unix.SYS_GETPID))
	assert.Equal(t, notImplemented, runFilter(auditArchitecture, unix.SYS_IO_URING_SETUP))
	assert.Equal(t, notImplemented, runFilter(auditArchitecture, x32SyscallBit|unix.SYS_SOCKET))
	assert.Equal(t, uint32(unix.SECCOMP_RET_KILL_PROCESS), runFilter(unix.AUDIT_ARCH_I386, unix.SYS_GETPID))
	assert.Equal(t, uint32(unix.SECCOMP_RET_KILL_PROCESS), runFilter(unix.AUDIT_ARCH_ARM, unix.SYS_GETPID))
}
